//! Reads a platform's variables into a struct, naming every one that is malformed.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::Probe;
use super::description::Told;
use crate::base::sourced::Origin;
use crate::job::settings::is_service_link;
use crate::job::settings::value::Value;

/// A variable that is parsed as a setting of its type would be.
pub type Var<T> = Option<Parsed<T>>;

#[derive(Debug, Clone)]
pub struct Parsed<T>(pub T);

impl<'de, T: Value> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::parse(&String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

/// `told!(vars.world_size)` is that field's value, with `WORLD_SIZE` as its origin.
macro_rules! told {
    ($vars:ident . $field:ident) => {
        $crate::job::platform::Told::new(
            $vars.$field.clone().map(|parsed| parsed.0),
            $crate::base::sourced::Origin::Variable(stringify!($field).to_ascii_uppercase()),
        )
    };
}
pub(super) use told;

impl Probe<'_> {
    /// Fills a struct whose fields are all `Var`s, each named like its variable in lower case.
    pub fn variables<T: DeserializeOwned + Default>(&mut self) -> T {
        // envy ignores case, but `rank` is not `RANK`.
        let upper = self.facts.vars().filter(|(name, _)| !name.contains(char::is_lowercase));
        let upper = upper.filter(|(name, text)| !is_service_link(name, text));
        let mut pairs: Vec<_> =
            upper.map(|(name, text)| (name.to_owned(), text.to_owned())).collect();
        if let Ok(all) = envy::from_iter(pairs.clone()) {
            return all;
        }
        // It also stops at the first mistake, so try each variable alone.
        pairs.retain(|pair| {
            let problem = envy::from_iter::<_, T>([pair.clone()]).err();
            if let Some(why) = problem.as_ref().filter(|_| !self.overruled.contains(&&*pair.0)) {
                self.problems.add(format!("{}: {why}", pair.0));
            }
            problem.is_none()
        });
        envy::from_iter(pairs).unwrap_or_default()
    }

    /// Whether a setting stands in for the variable.
    pub fn is_overruled(&self, origin: &Origin) -> bool {
        matches!(origin, Origin::Variable(name) if self.overruled.contains(&&**name))
    }

    /// Reports two places that should give the same value and do not.
    pub fn must_agree<T: PartialEq + Display>(&mut self, one: &Told<T>, other: &Told<T>) {
        if let (Some(a), Some(b)) = (&one.value, &other.value)
            && a != b
            && !self.is_overruled(&one.origin)
            && !self.is_overruled(&other.origin)
        {
            self.problems.add(format!("{} gives {a}, but {} gives {b}", one.origin, other.origin));
        }
    }

    /// Reports a variable that the platform always sets, and that no setting can stand in for.
    pub fn require<T>(&mut self, told: Told<T>) -> Option<T> {
        if matches!(&told.origin, Origin::Variable(name) if self.facts.var(name).is_none()) {
            self.problems.add(format!("{} is not set", told.origin));
        }
        told.value
    }

    /// The index that ends this node's name, as in `job-worker-12`, and what comes before it.
    pub fn pod_index(&self) -> Option<(&str, u32)> {
        let (stem, digits) = crate::os::host::first_label(self.name).rsplit_once('-')?;
        let index = digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok());
        Some((stem, index??))
    }

    pub fn told_pod_index(&self) -> Told<u32> {
        let origin = format!("the index that ends the host name `{}`", self.name);
        Told::new(self.pod_index().map(|(_, index)| index), origin)
    }
}
