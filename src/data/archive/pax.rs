//! The extended headers of a tar entry.

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;

#[derive(Debug, Clone, Default)]
pub struct Pax {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub mtime: Option<Time>,
    pub sparse_name: Option<Vec<u8>>,
    pub sparse_size: Option<u64>,
    /// Offsets and lengths in turn.
    pub sparse_map: Vec<u64>,
    /// Version 1.0 of GNU's sparse format.
    pub map_precedes_content: bool,
}

impl Pax {
    /// Takes in records of the form `LENGTH KEY=VALUE\n`. A value may hold any byte.
    pub fn read(&mut self, mut text: &[u8]) -> Fallible<()> {
        while text.first().is_some_and(|&byte| byte != 0) {
            let space = memchr::memchr(b' ', text).ok_or_else(damaged)?;
            let length = usize::try_from(number(&text[..space])?).map_err(|_| damaged())?;
            let record = text.get(space + 1..length).and_then(|record| record.strip_suffix(b"\n"));
            let record = record.ok_or_else(damaged)?;
            let equals = memchr::memchr(b'=', record).ok_or_else(damaged)?;
            self.set(&record[..equals], &record[equals + 1..])?;
            text = &text[length..];
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Fallible<()> {
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.link = Some(value.into()),
            b"size" => self.size = Some(number(value)?),
            b"mtime" => self.mtime = time(value),
            b"GNU.volume.filename" => return Err(multi_volume()),
            b"GNU.sparse.name" => self.sparse_name = Some(value.into()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(number(value)?),
            b"GNU.sparse.major" => self.map_precedes_content = value == b"1",
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for digits in value.split(|&byte| byte == b',') {
                    self.sparse_map.push(number(digits)?);
                }
                if self.sparse_map.len() > 2 << 20 {
                    return Err(damaged());
                }
            }
            _ => {}
        }
        Ok(())
    }
}

pub fn number(digits: &[u8]) -> Fallible<u64> {
    str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).ok_or_else(damaged)
}

fn time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(match text.starts_with('-') && nanos > 0 {
        true => Time { seconds: seconds.checked_sub(1)?, nanos: 1_000_000_000 - nanos },
        false => Time { seconds, nanos },
    })
}

pub fn multi_volume() -> Fault {
    Error::data("it is one volume of a multi-volume tar, which trainit cannot unpack")
        .hint("pack it again without `tar -M`, or copy it as it is with `unpack: never`")
        .into()
}

fn damaged() -> Fault {
    Fault::corrupt("an extended header is damaged")
}
