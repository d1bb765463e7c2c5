//! The bounds and deadlines of a transfer.

use std::fmt::Display;
use std::num::NonZeroU8;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::base::duration;
use crate::base::error::{Error, Result};
use crate::data::fault::Fallible;
use crate::os::host::Facts;

pub const MAX_ENTRIES: &str = "TRAINIT_MAX_ENTRIES";
pub const MAX_UNPACKED_SIZE: &str = "TRAINIT_MAX_UNPACKED_SIZE";
pub const IDLE_TIMEOUT: &str = "TRAINIT_IDLE_TIMEOUT";
pub const RETRY_TIMEOUT: &str = "TRAINIT_RETRY_TIMEOUT";
pub const CONNECTIONS: &str = "TRAINIT_CONNECTIONS";

/// Outlasts a NameNode failover and the start of a mesh sidecar.
pub const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_secs(180);

/// Unless the user has set a bound. It carries 5 GB/s from S3, and fits the memory budget.
const MOST_CONNECTIONS: usize = 64;

/// The limits that the user has chosen. For the others, variables or defaults apply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimitSettings {
    pub max_entries: Option<u64>,
    pub max_unpacked_size: Option<u64>,
    pub idle_timeout: Option<Duration>,
    pub retry_timeout: Option<Duration>,
    pub connections: Option<u32>,
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_entries: u64,
    pub max_unpacked_size: u64,
    /// How long a connection may be silent before it is replaced.
    pub idle_timeout: Duration,
    /// How long to go on retrying without gaining a byte.
    pub retry_timeout: Duration,
    pub connections: usize,
    /// How many a download of large objects may grow to.
    pub most_connections: usize,
    /// Whether retries go unlogged, as the caller reports failures in its own way.
    pub retries_quietly: bool,
}

impl LimitSettings {
    /// A source's `own` variables, which `facts` include, overrule the settings. Those overrule
    /// the inherited variables.
    pub(super) fn resolve(&self, facts: &Facts, own: &[(String, String)]) -> Result<Limits> {
        let Self { max_entries, max_unpacked_size, idle_timeout, retry_timeout, connections } =
            *self;
        let vars = Vars { facts, own };
        let time = |text: &str| {
            duration::parse(text).ok_or_else(|| format!("expected {}", duration::EXPECTED))
        };
        let size = |text: &str| ByteSize::from_str(text).map(|size| size.0);
        let count = |text: &str| NonZeroU8::from_str(text).map(|count| count.get().into());
        let usual_retries = humantime::format_duration(DEFAULT_RETRY_TIMEOUT).to_string();
        let is_bounded = connections.is_some() || facts.var(CONNECTIONS).is_some();
        let connections = vars.get(CONNECTIONS, connections, "32", count)? as usize;
        let limits = Limits {
            max_entries: vars.get(MAX_ENTRIES, max_entries, "50000000", u64::from_str)?,
            max_unpacked_size: vars.get(MAX_UNPACKED_SIZE, max_unpacked_size, "16TiB", size)?,
            idle_timeout: vars.get(IDLE_TIMEOUT, idle_timeout, "30s", time)?,
            retry_timeout: vars.get(RETRY_TIMEOUT, retry_timeout, &usual_retries, time)?,
            connections,
            most_connections: if is_bounded { connections } else { MOST_CONNECTIONS },
            retries_quietly: false,
        };
        if !(1..=u8::MAX.into()).contains(&limits.connections) {
            return Err(Error::settings(format!("{CONNECTIONS} is `{}`", limits.connections))
                .hint("give a number from 1 to 255"));
        }
        if limits.idle_timeout.is_zero() {
            return Err(Error::settings(format!("{IDLE_TIMEOUT} is zero"))
                .hint("give a duration such as `30s`"));
        }
        Ok(limits)
    }
}

struct Vars<'a> {
    facts: &'a Facts,
    own: &'a [(String, String)],
}

impl Vars<'_> {
    fn get<T, E: Display>(
        &self,
        name: &str,
        chosen: Option<T>,
        default: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T> {
        if let Some(value) = chosen.filter(|_| self.own.iter().all(|(own, _)| own != name)) {
            return Ok(value);
        }
        let text = self.facts.var(name).unwrap_or(default).trim();
        parse(text).map_err(|cause| {
            Error::settings(format!("{name} is `{text}`: {cause}"))
                .hint(format!("the default is `{default}`"))
        })
    }
}

/// What one source's archives have unpacked so far, held against its limits.
#[derive(Default)]
pub struct Tally {
    entries: AtomicU64,
    bytes: AtomicU64,
}

impl Tally {
    pub fn add(&self, entries: u64, bytes: u64, limits: &Limits) -> Fallible<()> {
        let exceeds = |sum: &AtomicU64, more: u64, most: u64| {
            more > most || sum.fetch_add(more, Relaxed).saturating_add(more) > most
        };
        let (what, setting) = if exceeds(&self.entries, entries, limits.max_entries) {
            (format!("{} entries", limits.max_entries), MAX_ENTRIES)
        } else if exceeds(&self.bytes, bytes, limits.max_unpacked_size) {
            (ByteSize(limits.max_unpacked_size).to_string(), MAX_UNPACKED_SIZE)
        } else {
            return Ok(());
        };
        Err(Error::data(format!("it unpacks to more than {what}"))
            .hint(format!("if that is expected, raise {setting}"))
            .into())
    }
}
