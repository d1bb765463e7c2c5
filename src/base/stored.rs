//! JSON files that carry the version of their format and are replaced whole or not at all.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Error, ErrorKind, Result};

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    content: &'a T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    let doing = format!("cannot read {}", path.display());
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.or_infrastructure(&doing)?,
    };
    let header: Header = serde_json::from_slice(&bytes).or_error(ErrorKind::Data, &doing)?;
    if header.version != version {
        let found = header.version;
        let message = format!("{doing}: it has format {found}, and this trainit reads {version}");
        return Err(Error::data(message).hint("use the version of trainit that wrote it"));
    }
    serde_json::from_slice(&bytes).map(Some).or_error(ErrorKind::Data, doing)
}

pub fn encode<T: Serialize>(version: u32, content: &T) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(&Versioned { version, content })?;
    bytes.push(b'\n');
    Ok(bytes)
}

pub fn write<T: Serialize>(path: &Path, version: u32, content: &T) -> Result<()> {
    encode(version, content)
        .and_then(|bytes| replace(path, &bytes))
        .or_infrastructure(format_args!("cannot write {}", path.display()))
}

pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    // The umask narrows this, as for any new file.
    let usual = fs::Permissions::from_mode(0o666);
    let mut file =
        tempfile::Builder::new().prefix(".trainit").permissions(usual).tempfile_in(folder)?;
    file.as_file_mut().write_all(bytes)?;
    file.persist(path).map(drop).map_err(|failed| failed.error)
}

/// Takes the file's lock, unless another process holds it. Succeeds on a file system with no locks.
pub fn try_lock(file: &fs::File) -> bool {
    !matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock))
}
