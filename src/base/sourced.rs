//! Values that know where they came from.

use std::fmt::{self, Display};

use indexmap::IndexMap;

use super::cluster::Role;

/// Where a value came from. Code decides by the variant; the text is only for people.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Origin {
    /// There is no place that could have given such a value.
    #[default]
    Nowhere,
    Default,
    /// A flag, by its name without the dashes.
    Flag(String),
    Variable(String),
    /// A key of the job file, with the file's name and the line.
    JobFile {
        key: &'static str,
        place: String,
    },
    /// The user's `env`, for all nodes or for those of one role.
    Env(Option<Role>),
    /// This node is not named in a list of one host, and is taken to be that host.
    OnlyHost,
    /// Anything else, in words.
    Described(String),
}

impl Origin {
    pub fn variable(name: impl Into<String>) -> Self {
        Self::Variable(name.into())
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nowhere => Ok(()),
            Self::Default => f.write_str("the default"),
            Self::Flag(name) => write!(f, "--{name}"),
            Self::JobFile { key, place } => write!(f, "`{key}` at {place}"),
            Self::Env(None) => f.write_str("env"),
            Self::Env(Some(role)) => write!(f, "env of role {role}"),
            Self::OnlyHost => f.write_str("the only host listed"),
            Self::Variable(text) | Self::Described(text) => f.write_str(text),
        }
    }
}

impl From<String> for Origin {
    fn from(words: String) -> Self {
        Self::Described(words)
    }
}

impl From<&str> for Origin {
    fn from(words: &str) -> Self {
        Self::Described(words.to_owned())
    }
}

impl From<&Origin> for Origin {
    fn from(origin: &Origin) -> Self {
        origin.clone()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sourced<T> {
    pub value: T,
    pub origin: Origin,
}

impl<T> Sourced<T> {
    pub fn new(value: T, origin: impl Into<Origin>) -> Self {
        Self { value, origin: origin.into() }
    }

    pub fn is_from_flag(&self) -> bool {
        matches!(self.origin, Origin::Flag(_))
    }

    pub fn is_from_job_file(&self) -> bool {
        matches!(self.origin, Origin::JobFile { .. })
    }
}

/// What was found in one place. The place is kept even if it had no value, for the message.
pub type Lookup<T> = Sourced<Option<T>>;

impl<T> Lookup<T> {
    pub fn known(value: T, origin: impl Into<Origin>) -> Self {
        Self::new(Some(value), origin)
    }

    /// The first that has a value; if neither has one, the first that names a place.
    pub fn or(self, other: Self) -> Self {
        let keep =
            self.value.is_some() || (other.value.is_none() && self.origin != Origin::Nowhere);
        if keep { self } else { other }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Lookup<U> {
        Lookup { value: self.value.map(convert), origin: self.origin }
    }

    /// Another value from the same place, or none.
    pub fn and_then<U>(self, convert: impl FnOnce(T) -> Option<U>) -> Lookup<U> {
        Lookup { value: self.value.and_then(convert), origin: self.origin }
    }

    pub fn or_default(self, default: T) -> Sourced<T> {
        self.sourced().unwrap_or_else(|| Sourced::new(default, Origin::Default))
    }

    pub fn sourced(self) -> Option<Sourced<T>> {
        Some(Sourced::new(self.value?, self.origin))
    }
}

impl<T: Clone> From<&Option<Sourced<T>>> for Lookup<T> {
    fn from(setting: &Option<Sourced<T>>) -> Self {
        setting.clone().map_or_else(Self::default, |given| Self::known(given.value, given.origin))
    }
}

pub fn value<T: Clone>(setting: &Option<Sourced<T>>) -> Option<T> {
    setting.as_ref().map(|setting| setting.value.clone())
}

/// Variables that trainit sets on top of the inherited ones.
pub type Vars = IndexMap<String, Sourced<String>>;
