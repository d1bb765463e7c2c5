//! A delegation token, and the forms in which Hadoop stores it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;

const MAGIC: &[u8] = b"HDTS";
pub const RPC_KIND: &str = "HDFS_DELEGATION_TOKEN";
/// A NameNode takes each of these at either of its ports.
const KINDS: [&str; 3] = [RPC_KIND, "WEBHDFS delegation", "SWEBHDFS delegation"];

/// Also Hadoop's `TokenProto`.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Token {
    #[prost(bytes = "vec", required, tag = "1")]
    identifier: Vec<u8>,
    #[prost(bytes = "vec", required, tag = "2")]
    password: Vec<u8>,
    #[prost(string, required, tag = "3")]
    pub kind: String,
    #[prost(string, required, tag = "4")]
    pub service: String,
}

#[derive(Message)]
#[prost(skip_debug)]
struct Entry {
    #[prost(string, required, tag = "1")]
    alias: String,
    #[prost(message, optional, tag = "2")]
    token: Option<Token>,
}

#[derive(Message)]
#[prost(skip_debug)]
struct Entries {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Entry>,
}

impl Token {
    pub fn from_url(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()?;
        Fields(&bytes).token().filter(|token| token.end_of_life().is_some())
    }

    pub fn for_url(&self) -> String {
        let mut bytes = Vec::new();
        for field in
            [&self.identifier, &self.password, self.kind.as_bytes(), self.service.as_bytes()]
        {
            match u8::try_from(field.len()) {
                Ok(short @ ..128) => bytes.push(short),
                _ => bytes
                    .extend([&[-116_i8 as u8][..], &(field.len() as u32).to_be_bytes()].concat()),
            }
            bytes.extend(field);
        }
        URL_SAFE_NO_PAD.encode(bytes)
    }

    /// No renewal takes it beyond this. `None` if it is no token of HDFS, or is malformed, on
    /// which the library would panic.
    pub fn end_of_life(&self) -> Option<SystemTime> {
        let mut fields = Fields(self.identifier.strip_prefix(&[0])?);
        let (_owner, _renewer, _real_user) = (fields.text()?, fields.text()?, fields.text()?);
        let (_issued, end) = (fields.number()?, fields.number()?);
        let is_small = |number: i64| number.unsigned_abs() < i32::MAX as u64;
        let (sequence, key) = (fields.number()?, fields.number()?);
        (KINDS.contains(&&*self.kind) && is_small(sequence) && is_small(key)).then(|| time(end))
    }
}

/// From Java's milliseconds, and kept within what can be printed.
pub fn time(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.clamp(0, 1 << 47) as u64)
}

/// The tokens for HDFS in a file of either format.
pub fn read_file(bytes: &[u8]) -> Option<Vec<Token>> {
    let mut tokens: Vec<_> = match bytes.strip_prefix(MAGIC)?.split_first()? {
        (0, rest) => {
            let mut fields = Fields(rest);
            let count = fields.number()?;
            (0..count)
                .map(|_| fields.bytes().and_then(|_alias| fields.token()))
                .collect::<Option<_>>()?
        }
        (1, rest) => {
            let entries = Entries::decode_length_delimited(rest).ok()?;
            entries.all.into_iter().filter_map(|entry| entry.token).collect()
        }
        _ => return None,
    };
    tokens.retain(|token| token.end_of_life().is_some());
    Some(tokens)
}

pub fn write_file(tokens: &[Token]) -> Vec<u8> {
    let entry = |it: &Token| Entry { alias: it.service.clone(), token: Some(it.clone()) };
    let entries = Entries { all: tokens.iter().map(entry).collect() };
    [MAGIC, &[1], &entries.encode_length_delimited_to_vec()].concat()
}

/// Reads Hadoop's `Writable` encoding.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// A first byte below -112 gives the sign, and how many bytes follow.
    fn number(&mut self) -> Option<i64> {
        let first = i64::from(*self.0.split_off_first()? as i8);
        let (length, sign) = match first {
            -112.. => return Some(first),
            -120.. => (-112 - first, 0),
            _ => (-120 - first, -1),
        };
        let digits = self.0.split_off(..length as usize)?;
        Some(digits.iter().fold(0, |sum, &digit| sum << 8 | i64::from(digit)) ^ sign)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length: usize = self.number()?.try_into().ok()?;
        self.0.split_off(..length)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?.into()).ok()
    }

    fn token(&mut self) -> Option<Token> {
        let (identifier, password) = (self.bytes()?.into(), self.bytes()?.into());
        Some(Token { identifier, password, kind: self.text()?, service: self.text()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From a throwaway Hadoop 2.7.3.
    const ISSUED: &str = "IgAHdHJhaW5lcgd0cmFpbmVyAIoBouGnuf6KAaMFtD3-AQIUBP_4tLQlVGmGgaMBxls9Gcc5\
                          CxwSV0VCSERGUyBkZWxlZ2F0aW9uDzEyNy4wLjAuMToyMzExMA";

    #[test]
    fn a_token_survives_each_form_and_a_cut_one_is_refused() {
        let token = Token::from_url(ISSUED).unwrap();
        assert_eq!((&*token.kind, &*token.service), ("WEBHDFS delegation", "127.0.0.1:23110"));
        assert_eq!(token.end_of_life(), Some(time(0x01a3_05b4_3dfe)));
        assert_eq!(token.for_url(), ISSUED);
        let long = Token { service: "n".repeat(300), ..token.clone() };
        assert!(Token::from_url(&long.for_url()) == Some(long));

        let old = [b"HDTS\0\x01\x01a", &URL_SAFE_NO_PAD.decode(ISSUED).unwrap()[..]].concat();
        let tokens = vec![token];
        for file in [old, write_file(&tokens)] {
            assert!(read_file(&file).as_ref() == Some(&tokens));
            assert!((0..file.len()).all(|length| read_file(&file[..length]).is_none()));
        }
    }
}
