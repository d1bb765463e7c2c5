//! Python's `json.loads`. `serde_json` cannot stand in: it has no `NaN`, no `Infinity`, no lone
//! surrogates and no integers beyond 128 bits.

use std::fmt::{self, Display};

use super::value::{Object, Value};

/// How deep lists and objects may nest. Python itself gives up near 1000.
const MAX_DEPTH: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    Syntax { expected: &'static str, line: usize, column: usize },
    TooDeep,
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Syntax { expected, line, column } => {
                write!(f, "expected {expected} at line {line}, column {column}")
            }
            Self::TooDeep => write!(f, "lists and objects nest more than {MAX_DEPTH} deep"),
        }
    }
}

/// Accepts exactly what Python accepts.
pub fn parse(text: &str) -> Result<Value, Fault> {
    Parser { text, at: 0, trailing_commas: false }.document()
}

/// Also accepts trailing commas, which people leave in files that they write by hand.
pub fn parse_file(text: &str) -> Result<Value, Fault> {
    Parser { text, at: 0, trailing_commas: true }.document()
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    trailing_commas: bool,
}

impl<'a> Parser<'a> {
    fn document(mut self) -> Result<Value, Fault> {
        let value = self.value(0)?;
        self.skip_space();
        if self.rest().is_empty() { Ok(value) } else { Err(self.expected("the end")) }
    }

    fn value(&mut self, depth: usize) -> Result<Value, Fault> {
        self.skip_space();
        let words = [
            ("null", Value::Null),
            ("true", Value::Bool(true)),
            ("false", Value::Bool(false)),
            ("NaN", Value::Float(f64::NAN)),
            ("Infinity", Value::Float(f64::INFINITY)),
            ("-Infinity", Value::Float(f64::NEG_INFINITY)),
        ];
        if let Some((_, value)) = words.into_iter().find(|(word, _)| self.eat(word)) {
            Ok(value)
        } else if self.eat("\"") {
            self.string()
        } else if self.eat("[") {
            self.list(depth + 1)
        } else if self.eat("{") {
            self.object(depth + 1)
        } else {
            self.number()
        }
    }

    fn list(&mut self, depth: usize) -> Result<Value, Fault> {
        let mut items = Vec::new();
        while self.another_item("]", items.is_empty(), depth)? {
            items.push(self.value(depth)?);
        }
        Ok(Value::List(items))
    }

    fn object(&mut self, depth: usize) -> Result<Value, Fault> {
        let mut fields = Object::new();
        while self.another_item("}", fields.is_empty(), depth)? {
            if !self.eat("\"") {
                return Err(self.expected("a name in double quotes"));
            }
            let Value::Text(name) = self.string()? else {
                return Err(self.expected("a name without half of a surrogate pair"));
            };
            self.skip_space();
            if !self.eat(":") {
                return Err(self.expected("`:`"));
            }
            fields.insert(name, self.value(depth)?);
        }
        Ok(Value::Object(fields))
    }

    /// Moves to the next item of a list or object, or past its end.
    fn another_item(&mut self, close: &str, first: bool, depth: usize) -> Result<bool, Fault> {
        if depth > MAX_DEPTH {
            return Err(Fault::TooDeep);
        }
        self.skip_space();
        if self.eat(close) {
            return Ok(false);
        }
        if !first && !self.eat(",") {
            return Err(self.expected("`,` or a closing bracket"));
        }
        self.skip_space();
        Ok(!(self.trailing_commas && self.eat(close)))
    }

    fn number(&mut self) -> Result<Value, Fault> {
        let start = self.at;
        self.eat("-");
        if !self.eat("0") {
            self.digits("a value")?;
        }
        let integer_end = self.at;
        if self.eat(".") {
            self.digits("a digit")?;
        }
        if self.eat("e") || self.eat("E") {
            let _signed = self.eat("+") || self.eat("-");
            self.digits("a digit")?;
        }
        match &self.text[start..self.at] {
            "-0" => Ok(Value::from(0)),
            digits if self.at == integer_end => Ok(Value::Integer(digits.to_owned())),
            number => number.parse().map(Value::Float).map_err(|_| self.expected("a number")),
        }
    }

    fn digits(&mut self, expected: &'static str) -> Result<(), Fault> {
        let count = self.rest().bytes().take_while(u8::is_ascii_digit).count();
        self.at += count;
        if count > 0 { Ok(()) } else { Err(self.expected(expected)) }
    }

    /// Starts just after the opening quote.
    fn string(&mut self) -> Result<Value, Fault> {
        let mut points = Vec::new();
        while !self.eat("\"") {
            match self.rest().chars().next() {
                None | Some('\0'..' ') => return Err(self.expected("a closing quote")),
                Some('\\') => points.push(self.escape()?),
                Some(plain) => {
                    self.at += plain.len_utf8();
                    points.push(plain.into());
                }
            }
        }
        let text: Option<String> = points.iter().copied().map(char::from_u32).collect();
        Ok(text.map_or(Value::BrokenText(points), Value::Text))
    }

    fn escape(&mut self) -> Result<u32, Fault> {
        const SHORT: [(&str, char); 8] = [
            ("\\\"", '"'),
            ("\\\\", '\\'),
            ("\\/", '/'),
            ("\\b", '\x08'),
            ("\\f", '\x0c'),
            ("\\n", '\n'),
            ("\\r", '\r'),
            ("\\t", '\t'),
        ];
        if let Some((_, meaning)) = SHORT.into_iter().find(|(escape, _)| self.eat(escape)) {
            return Ok(meaning.into());
        }
        let unit = self.peek_unit().ok_or_else(|| self.expected("a valid escape"))?;
        self.at += r"\u0000".len();
        match (unit, self.peek_unit()) {
            (0xd800..0xdc00, Some(low @ 0xdc00..0xe000)) => {
                self.at += r"\u0000".len();
                Ok(0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00))
            }
            _ => Ok(unit),
        }
    }

    fn peek_unit(&self) -> Option<u32> {
        let hex = self.rest().strip_prefix("\\u")?.get(..4)?;
        hex.chars().try_fold(0, |unit, digit| Some(unit * 16 + digit.to_digit(16)?))
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn eat(&mut self, word: &str) -> bool {
        let found = self.rest().starts_with(word);
        if found {
            self.at += word.len();
        }
        found
    }

    fn skip_space(&mut self) {
        self.at = self.text.len() - self.rest().trim_start_matches([' ', '\t', '\r', '\n']).len();
    }

    fn expected(&self, expected: &'static str) -> Fault {
        let before = &self.text[..self.at];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        Fault::Syntax { expected, line, column }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_misses_are_not_json() {
        let texts = [
            "",
            "007",
            ".5",
            "5.",
            "+3",
            "1e",
            "-",
            "-NaN",
            "True",
            "[1,]",
            "{\"a\":1,}",
            "[,]",
            "\"\t\"",
            "\"\\x41\"",
            "\"\\u+123\"",
            "\u{feff}1",
            "1 2",
            "\u{a0}1",
            "{1:2}",
        ];
        for text in texts {
            assert!(parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_file_may_have_trailing_commas() {
        assert_eq!(parse_file("{\r\n\"a\": [1, ],\r\n}\r\n"), parse(r#"{"a":[1]}"#));
    }

    #[test]
    fn a_fault_has_its_place() {
        let fault = parse_file("{\n \"é\" 1}").unwrap_err();
        assert_eq!(fault.to_string(), "expected `:` at line 2, column 6");
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse(&nested(MAX_DEPTH)).is_ok());
        assert_eq!(parse(&nested(1_000_000)), Err(Fault::TooDeep));
    }
}
