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
    /// How long to go on retrying without gaining a byte. The default outlasts a NameNode
    /// failover and the start of a mesh sidecar.
    pub retry_timeout: Duration,
    pub connections: usize,
}

impl LimitSettings {
    /// As variables, which overrule the inherited ones and yield to a source's own.
    pub(super) fn variables(&self) -> Vec<(String, String)> {
        let seconds = |time: Duration| time.as_secs_f64().to_string();
        let values = [
            (MAX_ENTRIES, self.max_entries.map(|count| count.to_string())),
            (MAX_UNPACKED_SIZE, self.max_unpacked_size.map(|bytes| bytes.to_string())),
            (IDLE_TIMEOUT, self.idle_timeout.map(seconds)),
            (RETRY_TIMEOUT, self.retry_timeout.map(seconds)),
            (CONNECTIONS, self.connections.map(|count| count.to_string())),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

impl Limits {
    pub(super) fn of(facts: &Facts) -> Result<Self> {
        let time = |text: &str| {
            duration::parse(text).ok_or_else(|| format!("expected {}", duration::EXPECTED))
        };
        let limits = Self {
            max_entries: parsed(facts, MAX_ENTRIES, "50000000", u64::from_str)?,
            max_unpacked_size: parsed(facts, MAX_UNPACKED_SIZE, "16TiB", ByteSize::from_str)?.0,
            idle_timeout: parsed(facts, IDLE_TIMEOUT, "30s", time)?,
            retry_timeout: parsed(facts, RETRY_TIMEOUT, "3m", time)?,
            connections: parsed(facts, CONNECTIONS, "32", NonZeroU8::from_str)?.get().into(),
        };
        if limits.idle_timeout.is_zero() {
            return Err(Error::settings(format!("{IDLE_TIMEOUT} is zero"))
                .hint("give a duration such as `30s`"));
        }
        Ok(limits)
    }
}

fn parsed<T, E: Display>(
    facts: &Facts,
    name: &str,
    default: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<T> {
    let text = facts.var(name).unwrap_or(default).trim();
    parse(text).map_err(|cause| {
        Error::settings(format!("{name} is `{text}`: {cause}"))
            .hint(format!("the default is `{default}`"))
    })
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
