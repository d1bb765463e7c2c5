//! Values that know where they came from.

use indexmap::IndexMap;

/// A value and where it came from, in words for `trainit plan`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sourced<T> {
    pub value: T,
    pub origin: String,
}

impl<T> Sourced<T> {
    pub fn new(value: T, origin: impl Into<String>) -> Self {
        Self { value, origin: origin.into() }
    }

    pub fn is_from_flag(&self) -> bool {
        self.origin.starts_with("--")
    }

    pub fn is_from_job_file(&self) -> bool {
        self.origin.starts_with('`')
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Sourced<U> {
        Sourced { value: convert(self.value), origin: self.origin }
    }
}

/// Variables that trainit sets on top of the inherited ones.
pub type Vars = IndexMap<String, Sourced<String>>;
