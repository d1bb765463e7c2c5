//! The ids under which staged data is recorded.

use crate::base::digest::Digest;

/// Names a source, or one version of one of its objects.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Id(pub u128);

impl Id {
    pub fn of<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> Self {
        Self(Digest::over(parts).number())
    }

    pub fn random() -> Self {
        Self(rand::random::<u64>().into())
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
