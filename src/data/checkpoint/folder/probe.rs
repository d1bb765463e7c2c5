//! Reads just enough of a file to tell whether it is cut short, or which save it names.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::de::IgnoredAny;

use crate::data::checkpoint::naming::{POINTER, TRAINER_STATE, WEIGHTS, last_name};
use crate::data::checkpoint::sight::Check;
use crate::data::names::{Name, name_of};

const LONGEST_POINTER: u64 = 1024;
/// Of other JSON files than the Trainer's marker, and of a safetensors header.
const LONGEST_JSON: u64 = 16 << 20;
/// A zip file's end record may be followed by a comment of this length.
const ZIP_END: u64 = 22 + 65_535;

/// It never waits, even if a pipe has taken the file's name.
pub fn open(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)
}

pub fn check(path: &Path, name: &str, size: u64) -> Check {
    let is_json =
        name.ends_with(".json") && (size <= LONGEST_JSON || last_name(name) == TRAINER_STATE);
    let is_intact = || {
        let file = open(path).ok()?;
        if is_json {
            // Python writes `NaN` and `Infinity`, so only the end is looked at.
            return ends_as_json(&file, size).then_some(true);
        }
        let mut head = [0; 9];
        match file.read_exact_at(&mut head, 0) {
            Ok(()) if head.starts_with(b"PK\x03\x04") => has_zip_end(&file, size),
            Ok(()) if name.ends_with(".safetensors") && head[8] == b'{' => {
                holds_its_tensors(&file, u64::from_le_bytes(*head.first_chunk()?), size)
            }
            _ => (size == 0).then_some(false),
        }
    };
    match (is_json || WEIGHTS.matches(name)).then(is_intact).flatten() {
        Some(true) => Check::Intact,
        Some(false) => Check::CutShort,
        None => Check::Unknown,
    }
}

/// Whether its brackets close, outside strings.
fn ends_as_json(file: &File, size: u64) -> bool {
    let (mut depth, mut in_string, mut is_escaped, mut has_closed) = (0i64, false, false, false);
    for byte in std::io::BufReader::new(file.take(size)).bytes().map_while(Result::ok) {
        match (byte, in_string) {
            _ if std::mem::take(&mut is_escaped) => {}
            (b'\\', true) => is_escaped = true,
            (b'"', _) => in_string = !in_string,
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => (depth, has_closed) = (depth - 1, true),
            _ => {}
        }
    }
    has_closed && depth == 0 && !in_string
}

fn has_zip_end(file: &File, size: u64) -> Option<bool> {
    let mut tail = vec![0; size.min(ZIP_END) as usize];
    file.read_exact_at(&mut tail, size - size.min(ZIP_END)).ok()?;
    let is_last = |at: usize| {
        let comment = tail.get(at + 20..at + 22).map(|it| u16::from_le_bytes([it[0], it[1]]));
        comment.is_some_and(|length| at + 22 + usize::from(length) <= tail.len())
    };
    Some(memchr::memmem::rfind_iter(&tail, b"PK\x05\x06").any(is_last))
}

fn holds_its_tensors(file: &File, header_length: u64, size: u64) -> Option<bool> {
    #[derive(serde::Deserialize)]
    struct Tensor {
        data_offsets: Option<(IgnoredAny, u64)>,
    }
    let mut header = vec![0; Some(header_length).filter(|&it| it <= LONGEST_JSON)? as usize];
    if file.read_exact_at(&mut header, 8).is_err() {
        return Some(false);
    }
    let tensors: std::collections::HashMap<String, Tensor> =
        serde_json::from_slice(&header).ok()?;
    let end = tensors.values().filter_map(|tensor| Some(tensor.data_offsets?.1)).max();
    // The library sizes the file first, so a full length proves nothing.
    (size - 8 - header_length < end.unwrap_or(0)).then_some(false)
}

/// The last name on the first line, which TensorFlow writes as `key: "folder/name"`.
pub fn pointer_text(path: &Path, name: &str, size: u64) -> Option<Name> {
    if !POINTER.matches(last_name(name)) || size > LONGEST_POINTER {
        return None;
    }
    let text = std::io::read_to_string(open(path).ok()?.take(LONGEST_POINTER)).ok()?;
    let line = text.lines().next().unwrap_or_default();
    let last = line.split(['"', '/']).rfind(|part| !part.trim().is_empty()).unwrap_or_default();
    let is_name = !last.contains(['{', '}', '\0']);
    is_name.then(|| name_of(Path::new(last.trim())))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn checked(name: &str, bytes: &[u8]) -> Check {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        check(file.path(), name, bytes.len() as u64)
    }

    #[test]
    fn no_start_of_a_file_passes_for_all_of_it() {
        let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        zip.start_file("data.pkl", zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(b"weights").unwrap();
        let zip = zip.finish().unwrap().into_inner();
        let json = br#"{"loss": NaN, "note": "}\"}", "history": [{}]}"#;
        for (name, whole) in [("last.pt", &zip[..]), (TRAINER_STATE, json)] {
            assert_eq!(checked(name, whole), Check::Intact);
            (0..whole.len())
                .for_each(|end| assert_ne!(checked(name, &whole[..end]), Check::Intact));
        }
        assert_eq!(checked("last.pt", &zip[..zip.len() - 1]), Check::CutShort);
        assert_eq!(checked("last.pt", b"an older pickle"), Check::Unknown);
    }

    #[test]
    fn safetensors_say_how_long_they_are() {
        let header = br#"{"__metadata__":{},"w":{"dtype":"F32","data_offsets":[0,4]}}"#;
        let whole = [&(header.len() as u64).to_le_bytes()[..], header, b"1234"].concat();
        assert_eq!(checked("m.safetensors", &whole), Check::Unknown);
        assert_eq!(checked("m.safetensors", &whole[..whole.len() - 1]), Check::CutShort);
        assert_eq!(checked("m.safetensors", &whole[..20]), Check::CutShort);
    }
}
