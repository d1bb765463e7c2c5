//! The file whose creation commits a generation. Its format is stored, and has a version.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::snapshot::{Kind, Snapshot};
use crate::base::digest::Digest;
use crate::base::error::{Context, Error, Result};
use crate::data::fault::shown;
use crate::data::names::{Name, is_plain, path_of};

const VERSION: u32 = 1;
/// Holds all that trainit keeps at a checkpoint's URL, besides plain copies of the saves.
pub const BOOKKEEPING: &str = ".trainit-checkpoints";
pub const MANIFESTS: &str = ".trainit-checkpoints/generations";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub number: u64,
    /// Tells the leader that committed it from all others.
    pub run: String,
    /// It adds only logs or older saves to the one before, and does not count towards those kept.
    pub is_supplement: bool,
    pub snapshot: Snapshot,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    version: u32,
    #[serde(default)]
    checksum: String,
    #[serde(borrow, default)]
    generation: Option<&'a RawValue>,
}

pub fn manifest_key(number: u64) -> Name {
    format!("{MANIFESTS}/{number:08}.json")
}

/// The number in a manifest's last name.
pub fn number_of(file_name: &str) -> Option<u64> {
    file_name.strip_suffix(".json")?.parse().ok()
}

impl Generation {
    /// `None` makes a void manifest. That takes a number, so that a stale job cannot commit it.
    pub fn encode(generation: Option<&Self>) -> Result<Vec<u8>> {
        // Written by hand around the body, which may be tens of megabytes.
        let mut bytes = format!(r#"{{"version":{VERSION},"generation":"#).into_bytes();
        let start = bytes.len();
        serde_json::to_writer(&mut bytes, &generation)
            .or_infrastructure("cannot write a manifest")?;
        let checksum = Digest::of([&bytes[start..]]);
        bytes.extend(format!(r#","checksum":"{checksum}"}}"#).bytes());
        Ok(bytes)
    }

    /// Damage is an error of the data. A newer format is one of the settings.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>> {
        let damaged = |why: String| Error::data(format!("its manifest {why}"));
        let unreadable = |why| damaged(format!("cannot be read: {why}"));
        let envelope: Envelope = serde_json::from_slice(bytes).map_err(unreadable)?;
        if envelope.version != VERSION {
            let found = envelope.version;
            let cause =
                format!("its manifest has format {found}, and this trainit reads {VERSION}");
            return Err(Error::settings(cause).hint("use the version of trainit that wrote it"));
        }
        let body = envelope.generation.map_or("null", RawValue::get);
        if Digest::of([body]) != envelope.checksum {
            return Err(damaged("does not match its checksum".into()));
        }
        let generation: Option<Self> = serde_json::from_str(body).map_err(unreadable)?;
        match generation.as_ref().and_then(|it| unsafe_name(&it.snapshot)) {
            Some(name) => Err(damaged(format!("has the unusable path {}", shown(&path_of(name))))),
            None => Ok(generation),
        }
    }
}

/// A name or key that leads outside its folder, or through a file or link.
fn unsafe_name(snapshot: &Snapshot) -> Option<&str> {
    let leaves = snapshot.entries.iter().filter(|entry| entry.kind != Kind::Folder);
    let leaves: HashSet<_> = leaves.map(|entry| path_of(&entry.name)).collect();
    let found = snapshot.entries.iter().find(|entry| {
        let path = path_of(&entry.name);
        let has_key = entry.stored.as_ref().is_some_and(|stored| is_plain(&path_of(&stored.key)));
        !is_plain(&path)
            || path.ancestors().skip(1).any(|folder| leaves.contains(folder))
            || has_key != (entry.kind == Kind::File)
    });
    found.map(|entry| entry.name.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::ErrorKind;
    use crate::data::generation::snapshot::{Entry, Stored};

    fn with(entries: &[(&str, Kind, &str)]) -> Generation {
        let entries = entries.iter().map(|(name, kind, key)| Entry {
            name: (*name).into(),
            kind: kind.clone(),
            stored: (!key.is_empty()).then(|| Stored { key: (*key).into(), checksum: u64::MAX }),
            ..Entry::default()
        });
        let snapshot = Snapshot { entries: entries.collect(), ..Snapshot::default() };
        Generation { number: 7, snapshot, ..Generation::default() }
    }

    #[test]
    fn no_changed_byte_gives_another_generation() {
        let generation = with(&[("a", Kind::Folder, ""), ("a/b", Kind::File, "a/b")]);
        let bytes = Generation::encode(Some(&generation)).unwrap();
        assert_eq!(Generation::decode(&bytes), Ok(Some(generation)));
        assert_eq!(Generation::decode(&Generation::encode(None).unwrap()), Ok(None));
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(Generation::decode(&changed).is_err(), "byte {at}");
            assert!(Generation::decode(&bytes[..at]).is_err(), "cut at {at}");
        }
    }

    #[test]
    fn paths_that_lead_outside_are_refused() {
        for entries in [
            &[("../x", Kind::File, "x")][..],
            &[("%2Fetc/x", Kind::File, "x")],
            &[("x", Kind::File, "../other/x")],
            &[("x", Kind::File, "")],
            &[("a", Kind::Link("/etc".into()), ""), ("a/x", Kind::File, "x")],
        ] {
            let bytes = Generation::encode(Some(&with(entries))).unwrap();
            assert_eq!(Generation::decode(&bytes).unwrap_err().kind, ErrorKind::Data);
        }
    }
}
