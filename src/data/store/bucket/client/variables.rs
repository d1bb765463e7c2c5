//! Reads a cloud's settings from variables.

use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::os::host::Facts;

/// A variable that is on or off.
pub fn is_on(facts: &Facts, name: &str) -> Fallible<bool> {
    match facts.var(name).map(|value| value.trim().to_ascii_lowercase()).as_deref() {
        Some("1" | "true" | "on" | "yes" | "y") => Ok(true),
        None | Some("0" | "false" | "off" | "no" | "n") => Ok(false),
        Some(other) => {
            Err(Error::settings(format!("{name} is `{other}`")).hint("give true or false").into())
        }
    }
}

/// The variables with this prefix that are settings of `object_store`.
pub fn settings<'a, K: std::str::FromStr>(
    facts: &'a Facts,
    prefix: &'a str,
) -> impl Iterator<Item = (K, &'a str)> {
    let named = facts.vars().filter(move |(name, _)| name.starts_with(prefix));
    named.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value.trim())))
}
