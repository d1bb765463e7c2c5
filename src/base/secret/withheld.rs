//! Secrets that a job file has put where no name marks them, as in `train.py $HF_TOKEN`.

use parking_lot::RwLock;

use super::names::is_secret_name;
use super::opaque::HIDDEN;

/// A shorter value would match by chance.
const SHORTEST: usize = 4;

/// The longest comes first, as it may contain a shorter one.
static WITHHELD: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// From now on this process hides the value wherever it shows, if the name is that of a secret.
pub fn withhold(name: &str, value: &str) {
    let value = value.trim();
    if value.len() < SHORTEST || !is_secret_name(name) {
        return;
    }
    let mut withheld = WITHHELD.write();
    if !withheld.iter().any(|known| known == value) {
        withheld.push(value.into());
        withheld.sort_by_key(|known| std::cmp::Reverse(known.len()));
    }
}

pub fn redact_withheld(text: &str) -> String {
    WITHHELD.read().iter().fold(text.into(), |text, secret| text.replace(secret, HIDDEN))
}
