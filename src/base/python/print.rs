//! Python's `str`, `repr` and `json.dumps`.

use icu_properties::CodePointMapData;
use icu_properties::props::{GeneralCategory, GeneralCategoryGroup};

use super::value::{Object, Value};

impl Value {
    /// `str(value)`.
    pub fn to_str(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            other => other.repr(),
        }
    }

    pub fn repr(&self) -> String {
        match self {
            Self::Null => "None".into(),
            Self::Bool(true) => "True".into(),
            Self::Bool(false) => "False".into(),
            Self::Integer(digits) => digits.clone(),
            Self::Float(number) => float(*number),
            Self::Text(text) => repr_string(&points(text)),
            Self::BrokenText(points) => repr_string(points),
            Self::List(items) => format!("[{}]", join(items.iter().map(Self::repr), ", ")),
            Self::Object(fields) => {
                let pairs = fields.iter().map(|(name, value)| {
                    format!("{}: {}", repr_string(&points(name)), value.repr())
                });
                format!("{{{}}}", join(pairs, ", "))
            }
        }
    }

    /// `json.dumps(value, sort_keys=True, separators=(",", ":"))`.
    pub fn to_json(&self) -> String {
        self.dump(",", ":")
    }

    /// `json.dumps(value, sort_keys=True)`.
    pub fn to_spaced_json(&self) -> String {
        self.dump(", ", ": ")
    }

    fn dump(&self, comma: &str, colon: &str) -> String {
        match self {
            Self::Null => "null".into(),
            Self::Bool(value) => value.to_string(),
            Self::Integer(digits) => digits.clone(),
            Self::Float(number) => float(*number).replace("nan", "NaN").replace("inf", "Infinity"),
            Self::Text(text) => json_string(&points(text)),
            Self::BrokenText(points) => json_string(points),
            Self::List(items) => {
                format!("[{}]", join(items.iter().map(|item| item.dump(comma, colon)), comma))
            }
            Self::Object(fields) => {
                let pairs = sorted(fields).map(|(name, value)| {
                    format!("{}{colon}{}", json_string(&points(name)), value.dump(comma, colon))
                });
                format!("{{{}}}", join(pairs, comma))
            }
        }
    }
}

/// The fields in Python's order, by code point. UTF-8 bytes sort in the same way.
pub fn sorted(fields: &Object) -> impl Iterator<Item = (&String, &Value)> {
    let mut pairs: Vec<_> = fields.iter().collect();
    pairs.sort_by_key(|(name, _)| *name);
    pairs.into_iter()
}

pub fn join(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}

fn points(text: &str) -> Vec<u32> {
    text.chars().map(u32::from).collect()
}

fn float(number: f64) -> String {
    let sign = if number.is_sign_negative() { "-" } else { "" };
    // Where two shortest spellings are equally near, serde_json takes the even one, as Python
    // does. The standard library rounds up: 2^-25 would end in 13, not 12.
    let Some(shortest) = serde_json::Number::from_f64(number.abs()) else {
        return if number.is_nan() { "nan".into() } else { format!("{sign}inf") };
    };
    let (digits, exponent) = scientific(&shortest.to_string());
    let magnitude = exponent.unsigned_abs() as usize;
    match exponent {
        -4..0 => format!("{sign}0.{}{digits}", "0".repeat(magnitude - 1)),
        0..16 => {
            let padded = format!("{digits:0<width$}", width = magnitude + 2);
            let (whole, fraction) = padded.split_at(magnitude + 1);
            format!("{sign}{whole}.{fraction}")
        }
        _ => {
            let (first, rest) = digits.split_at(1);
            let point = if rest.is_empty() { "" } else { "." };
            format!("{sign}{first}{point}{rest}e{exponent:+03}")
        }
    }
}

/// The significant digits of an unsigned decimal, and the power of ten of the first.
fn scientific(decimal: &str) -> (String, i32) {
    let (mantissa, exponent) = decimal.split_once('e').unwrap_or((decimal, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{whole}{fraction}");
    let Some(first) = digits.find(|digit| digit != '0') else { return ("0".into(), 0) };
    let shift = whole.len() as i32 - 1 - first as i32;
    (digits.trim_matches('0').to_owned(), exponent.parse().unwrap_or(0) + shift)
}

fn repr_string(points: &[u32]) -> String {
    let has = |wanted: char| points.contains(&wanted.into());
    let quote = if has('\'') && !has('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for &point in points {
        match char::from_u32(point) {
            Some(c) if c == quote || c == '\\' => out.extend(['\\', c]),
            Some(c @ ('\n' | '\r' | '\t')) => out.extend(c.escape_default()),
            Some(c) if is_printable(c) => out.push(c),
            _ if point <= 0xff => out.push_str(&format!("\\x{point:02x}")),
            _ if point <= 0xffff => out.push_str(&format!("\\u{point:04x}")),
            _ => out.push_str(&format!("\\U{point:08x}")),
        }
    }
    out.push(quote);
    out
}

fn is_printable(c: char) -> bool {
    let hidden = GeneralCategoryGroup::Other.union(GeneralCategoryGroup::Separator);
    c == ' ' || !hidden.contains(CodePointMapData::<GeneralCategory>::new().get(c))
}

fn json_string(points: &[u32]) -> String {
    let unit = |unit: u32| format!("\\u{unit:04x}");
    let mut out = String::from('"');
    for &point in points {
        match char::from_u32(point) {
            Some(c @ ('"' | '\\' | '\n' | '\r' | '\t')) => out.extend(c.escape_default()),
            Some('\x08') => out.push_str("\\b"),
            Some('\x0c') => out.push_str("\\f"),
            Some(c @ ' '..='~') => out.push(c),
            Some(c) => out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|&it| unit(it.into()))),
            None => out.push_str(&unit(point)),
        }
    }
    out.push('"');
    out
}

#[cfg(test)]
mod tests {
    use super::super::parse::parse;

    #[test]
    fn floats_are_spelled_as_python_spells_them() {
        let cases = [
            ("0.0", "0.0"),
            ("-0.0", "-0.0"),
            ("1e-4", "0.0001"),
            ("0.00009", "9e-05"),
            ("123e4", "1230000.0"),
            ("9999999999999998.0", "9999999999999998.0"),
            ("1e16", "1e+16"),
            ("1.5e300", "1.5e+300"),
            ("5e-324", "5e-324"),
            ("2.98023223876953125e-8", "2.9802322387695312e-08"),
            ("-1e999", "-inf"),
        ];
        for (written, printed) in cases {
            assert_eq!(parse(written).unwrap().repr(), printed);
        }
    }

    #[test]
    fn half_of_a_surrogate_pair_survives_inside_a_list() {
        let value = parse(r#"["\ud83d\ude80", "\ud83d!"]"#).unwrap();
        assert_eq!(value.repr(), r"['🚀', '\ud83d!']");
        assert_eq!(value.to_json(), r#"["\ud83d\ude80","\ud83d!"]"#);
    }
}
