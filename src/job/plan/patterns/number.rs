//! Reads the whole of a number, given the part of it that a pattern took.

use std::ops::Range;

/// No program prints more of a number in front of the part that a pattern takes.
const LOOK_BACK: usize = 64;

/// The value and where it ends. `group` lies within `matched`, and both within `line`.
pub fn read(line: &[u8], matched: Range<usize>, group: Range<usize>) -> Option<(f64, usize)> {
    let text = str::from_utf8(&line[group.clone()]).ok()?.trim_start();
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let start = group.end - unsigned.len();
    // `[0-9.,]+` also takes the full stop or the comma that follows a number.
    let part = start..start + unsigned.trim_end().trim_end_matches(['.', ',']).len();
    let whole = match line[part.clone()].first()? {
        letter if letter.is_ascii_alphabetic() => part,
        _ => {
            let field = field(line, &matched, &part);
            let within = part.start - field.start..part.end - field.start;
            let whole = complete(&line[field.clone()], within)?;
            field.start + whole.start..field.start + whole.end
        }
    };
    let size: f64 = str::from_utf8(&line[whole.clone()]).ok()?.replace(',', "").parse().ok()?;
    let is_negative = match &line[..whole.start] {
        [.., b'-'] if text.starts_with('-') => true,
        // As in `epoch-3`, `1-5` or `--5`.
        [.., before, b'-'] => !is_word(*before) && *before != b'-',
        before => before == b"-",
    };
    Some((if is_negative { -size } else { size }, whole.end))
}

/// How far the number may reach. A comma that the pattern itself passes over separates two numbers.
fn field(line: &[u8], matched: &Range<usize>, part: &Range<usize>) -> Range<usize> {
    let is_comma = |at: &usize| line[*at] == b',';
    let start = (matched.start..part.start).rfind(is_comma).map_or(0, |comma| comma + 1);
    let end = (part.end..matched.end - 1).find(is_comma).unwrap_or(line.len());
    start.max(part.start.saturating_sub(LOOK_BACK))..end
}

/// The number in `text` that `part` belongs to. `None` if it is no number, or several.
fn complete(text: &[u8], part: Range<usize>) -> Option<Range<usize>> {
    let (mut at, mut own_start) = (0, part.start);
    while at < part.end {
        // The dot in `ckpt.100` is no decimal point.
        let stands_apart = at == 0 || !(is_word(text[at - 1]) || text[at - 1] == b'.');
        let is_point = text[at] == b'.' && (at == part.start || stands_apart);
        if !text.get(at + usize::from(is_point)).is_some_and(u8::is_ascii_digit) {
            at += 1;
            continue;
        }
        let end = end_of_number(text, at);
        if end >= part.end {
            return (at <= own_start).then_some(at..end);
        } else if at < part.start && end > part.start {
            // `5,100` was taken from `0.5,100`.
            own_start = end + 1;
        }
        at = end;
    }
    None
}

fn end_of_number(text: &[u8], start: usize) -> usize {
    let digits = |at: usize| text.iter().skip(at).take_while(|byte| byte.is_ascii_digit()).count();
    let is = |at: usize, any: &[u8]| text.get(at).is_some_and(|byte| any.contains(byte));
    let exponent = |at: usize| {
        let power = at + 1 + usize::from(is(at + 1, b"+-"));
        (is(at, b"eE") && digits(power) > 0).then(|| power + digits(power))
    };
    let joins_numbers = |at: usize| is(at, b",") && digits(at + 1) > 0;

    let mut end = start + digits(start);
    let is_in_list = start >= 2 && digits(start - 2) > 0 && joins_numbers(start - 1);
    if (1..=3).contains(&(end - start)) && !is(start, b"0") && !is_in_list {
        let mut thousands = end;
        while is(thousands, b",") && digits(thousands + 1) == 3 {
            thousands += 4;
        }
        end = if joins_numbers(thousands) { end } else { thousands };
    }
    if is(end, b".") && (digits(end + 1) > 0 || exponent(end + 1).is_some()) {
        end += 1 + digits(end + 1);
    }
    exponent(end).unwrap_or(end)
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}
