//! Values that must never reach a log.

mod names;
mod urls;
mod values;
mod withheld;

use std::fmt;

pub use self::names::is_secret_name;
pub use self::urls::{has_unencoded_password, public_url, redact_credentials, redact_url};
pub use self::values::{redact_args, redact_labels, redact_script, redact_value};
pub use self::withheld::{redact_withheld, withhold};

/// Holds the job's token, which no program but trainit may inherit.
pub const TOKEN_VARIABLE: &str = "TRAINIT_TOKEN";
/// What stands in for a secret.
pub const HIDDEN: &str = "***";

/// A secret that prints as `***`; only `expose` gives its text.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}
