//! The environment, the host name and the interfaces, and the way to system files.
//!
//! The fields are read at start-up. Everything else is a method that probes when it is called, so
//! that a plain init pays for none of it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::{inherited, token};
use crate::base::secret::TOKEN_VARIABLE;

/// Names a folder that stands in for `/` when `/dev`, `/sys`, `/proc` and `/etc` are read.
pub const SYSROOT: &str = "TRAINIT_SYSROOT";
/// No file that describes a job is larger.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// What is true of this machine or container when trainit starts.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub env: BTreeMap<OsString, OsString>,
    pub hostname: String,
    pub interfaces: Vec<Interface>,
    /// Whether questions may go to DNS. `trainit plan` asks none.
    pub online: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

impl Facts {
    pub fn probe() -> Self {
        let env = inherited::variables().chain(token::variable()).collect();
        let mut facts = Self { env, interfaces: interfaces(), online: true, ..Self::default() };
        let stand_in = facts.var(SYSROOT).and_then(|_| facts.read("/proc/sys/kernel/hostname"));
        let kernel = || nix::unistd::gethostname().ok()?.into_string().ok();
        facts.hostname = stand_in.or_else(kernel).unwrap_or_else(|| "localhost".into());
        facts
    }

    /// The same facts, with these variables laid over the inherited ones.
    pub fn with_env(&self, env: &[(String, String)]) -> Self {
        let mut facts = self.clone();
        facts.env.extend(env.iter().map(|(name, value)| (name.into(), value.into())));
        facts
    }

    /// The variables that another program may be given.
    pub fn heritable_env(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.env.iter().filter(|(name, _)| *name != TOKEN_VARIABLE)
    }

    /// A variable's text. An empty variable counts as unset.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.var_or_empty(name).filter(|value| !value.is_empty())
    }

    /// For the few variables that mean something when they are empty.
    pub fn var_or_empty(&self, name: &str) -> Option<&str> {
        self.env.get(std::ffi::OsStr::new(name))?.to_str()
    }

    /// Every variable that is text and not empty.
    pub fn vars(&self) -> impl Iterator<Item = (&str, &str)> {
        let text = self.env.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str()));
        text.filter(|(_, value)| !value.is_empty())
    }

    /// A system file's text without the space around it, if it can be read.
    pub fn read(&self, path: &str) -> Option<String> {
        Some(read_text(&self.system_path(path)).ok()?.trim().to_owned())
    }

    /// The sorted names in a system folder; none if it cannot be read.
    pub fn list(&self, path: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.system_path(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    pub fn exists(&self, path: &str) -> bool {
        self.system_path(path).exists()
    }

    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name == name)
    }

    /// The size of `/dev/shm`, where it has one.
    pub fn shm_bytes(&self) -> Option<u64> {
        let stat = nix::sys::statvfs::statvfs(&self.system_path("/dev/shm")).ok()?;
        Some(stat.blocks() * stat.fragment_size()).filter(|&bytes| bytes > 0)
    }

    /// How much memory a process may lock; `None` is no limit.
    pub fn memlock_bytes(&self) -> Option<u64> {
        let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
        (soft != RLIM_INFINITY).then_some(soft)
    }

    pub fn system_path(&self, path: &str) -> PathBuf {
        Path::new(self.var(SYSROOT).unwrap_or("/")).join(path.trim_start_matches('/'))
    }
}

/// A small text file, without its byte order mark. Windows tools may have saved it as UTF-16.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    let (text, encoding, is_damaged) = UTF_8.decode(&bytes);
    if is_damaged {
        let sound = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = sound.split('\n').count();
        return Err(io::Error::other(format!("line {line} is not {}", encoding.name())));
    }
    Ok(text.into_owned())
}

/// Decodes like `read_text`, for another tool's file, where a stray byte must do no harm.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// The interfaces as they are now: a pod's network may come up after its first process.
pub fn interfaces() -> Vec<Interface> {
    let mut found: indexmap::IndexMap<String, Vec<IpAddr>> = indexmap::IndexMap::new();
    // A sandbox may forbid the question; the node is then identified by name alone.
    for entry in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let v4 = entry.address.and_then(|a| a.as_sockaddr_in().map(|a| IpAddr::from(a.ip())));
        let v6 = entry.address.and_then(|a| a.as_sockaddr_in6().map(|a| IpAddr::from(a.ip())));
        found.entry(entry.interface_name).or_default().extend(v4.or(v6));
    }
    found.into_iter().map(|(name, addresses)| Interface { name, addresses }).collect()
}
