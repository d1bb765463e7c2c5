//! Values that must never reach a log.

mod names;
mod opaque;
mod urls;
mod values;
mod withheld;

pub use self::names::is_secret_name;
pub use self::opaque::{HIDDEN, Secret};
pub use self::urls::{has_unencoded_password, public_url, redact_credentials, redact_url};
pub use self::values::{redact_args, redact_labels, redact_script, redact_value};
pub use self::withheld::{redact_withheld, withhold};

/// Holds the job's token, which no program but trainit may inherit.
pub const TOKEN_VARIABLE: &str = "TRAINIT_TOKEN";
