//! What the file behind a link is called.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use url::Url;

use crate::data::names;

/// These name the program that serves the file, and say nothing of the file.
const PROGRAM_ENDINGS: [&str; 8] = ["php", "asp", "aspx", "ashx", "jsp", "cgi", "do", "action"];
const LONGEST_NAME: usize = 255;

pub fn in_url(url: &Url) -> PathBuf {
    let last = url.path().rsplit('/').next().unwrap_or_default();
    let name = percent_decode_str(last).decode_utf8_lossy().replace(['/', '\0'], "_");
    usable(name).unwrap_or_else(|| "download".into())
}

/// `2401.12345` has none.
pub fn has_extension(name: &Path) -> bool {
    let ending = name.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    ending.contains(char::is_alphabetic) && !PROGRAM_ENDINGS.contains(&&*ending)
}

/// The name in a `Content-Disposition` header (RFC 6266), without any folders.
pub fn offered(header: &[u8]) -> Option<PathBuf> {
    let parameters = parameters(&utf8_or_latin1(header));
    let value = |wanted: &str| {
        parameters.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, it)| it)
    };
    // CHARSET'LANGUAGE'NAME, where the charset is one of these two.
    let extended = value("filename*").and_then(|value| value.splitn(3, '\'').last());
    let extended = extended.map(|name| utf8_or_latin1(&Vec::from_iter(percent_decode_str(name))));
    [extended.as_ref(), value("filename")].into_iter().flatten().find_map(|path| {
        let name = path.rsplit(['/', '\\']).next()?.trim().replace(char::is_control, "_");
        Some(name).filter(|name| name.len() <= LONGEST_NAME).and_then(usable)
    })
}

fn usable(name: String) -> Option<PathBuf> {
    Some(PathBuf::from(name)).filter(|name| names::is_plain(name) && !names::is_bookkeeping(name))
}

fn utf8_or_latin1(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| encoding_rs::mem::decode_latin1(bytes).into(), Into::into)
}

fn parameters(header: &str) -> Vec<(String, String)> {
    let (mut fields, mut field, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = header.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            // Any other backslash is one of a Windows path, which servers do not escape.
            '\\' if quoted => {
                field.push(characters.next_if(|&c| "\"\\".contains(c)).unwrap_or('\\'))
            }
            ';' if !quoted => fields.push(std::mem::take(&mut field)),
            other => field.push(other),
        }
    }
    fields.push(field);
    let pairs = fields.iter().filter_map(|field| field.split_once('='));
    pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offered_name_is_decoded_and_is_never_a_path() {
        for (header, name) in [
            (&b"attachment; filename=a.csv"[..], Some("a.csv")),
            (br#"attachment;FILENAME = "a; \"b\".csv"; size=3"#, Some(r#"a; "b".csv"#)),
            (b"inline; filename=e.csv; filename*=UTF-8'en'%C3%A9%20.csv", Some("é .csv")),
            (b"attachment; filename*=iso-8859-1''%E9.csv", Some("é.csv")),
            ("attachment; filename=\"数据.csv\"".as_bytes(), Some("数据.csv")),
            (b"attachment; filename*=UTF-8''; filename=b.csv", Some("b.csv")),
            (b"attachment; filename*=UTF-8''..%2F..%2Fa%00%0Ab", Some("a__b")),
            (br#"attachment; filename="C:\data\a.csv""#, Some("a.csv")),
            (b"attachment; filename=/etc/a.csv", Some("a.csv")),
            (b"attachment; filename=..", None),
            (b"attachment; filename=a/", None),
            (b"attachment; filename=.trainit-record", None),
            (b"attachment", None),
        ] {
            assert_eq!(offered(header), name.map(PathBuf::from), "{}", header.escape_ascii());
        }
    }
}
