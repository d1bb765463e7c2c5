//! Reads a platform's variables into a struct, naming every one that is malformed.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::reader::Reader;
use crate::base::sourced::{Lookup, Origin};
use crate::job::settings::is_service_link;
use crate::job::settings::value::Value;

/// Declares a struct of variables, and its `read`. Each field is named like its variable after the
/// prefix, is parsed as a setting of its type would be, and becomes a `Lookup` of that type.
/// `=> nnodes` names the field of `Settings` that overrules the variable: once the user has
/// given it, the variable may be malformed or contradict another.
macro_rules! variables {
    (struct $name:ident $(in $prefix:literal)? {
        $($(#[$doc:meta])* $field:ident: $type:ty $(=> $setting:ident)?,)*
    }) => {
        struct $name { $($(#[$doc])* $field: $crate::base::sourced::Lookup<$type>,)* }

        impl $name {
            fn read(reader: &mut $crate::job::platform::reader::Reader) -> Self {
                use $crate::job::platform::variables::*;
                #[derive(Default, serde::Deserialize)]
                struct Found { $($field: Option<Parsed<$type>>,)* }

                let (prefix, mut mistakes) = (concat!($($prefix)?), Vec::new());
                let found: Found = deserialize(reader, prefix);
                let all = Self {$($field: {
                    let name = format!("{prefix}{}", stringify!($field).to_ascii_uppercase());
                    let is_overruled = false $(|| reader.settings.$setting.is_some())?;
                    check(reader, name, found.$field, is_overruled, &mut mistakes)
                },)*};
                mistakes.sort();
                mistakes.into_iter().for_each(|mistake| reader.problems.add(mistake));
                all
            }
        }
    };
}
pub(super) use variables;

/// Keeps a mistake as a value, because envy would stop at the first.
pub struct Parsed<T>(Result<T, String>);

impl<'de, T: Value> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(T::parse(&String::deserialize(deserializer)?)))
    }
}

pub fn deserialize<T: DeserializeOwned + Default>(reader: &mut Reader, prefix: &str) -> T {
    // envy would take `rank` for `RANK`, and `SLURM_SLURM_NODEID` for `SLURM_NODEID`.
    let is_exact = |name: &str| {
        name == name.to_lowercase().to_ascii_uppercase()
            && name.strip_prefix(prefix) == Some(name.trim_start_matches(prefix))
    };
    let vars = reader.facts.vars();
    let vars = vars.filter(|(name, text)| is_exact(name) && !is_service_link(name, text));
    let all = envy::prefixed(prefix).from_iter(vars.map(|(name, text)| (name.into(), text.into())));
    all.map_err(|why| reader.problems.add(why.to_string())).unwrap_or_default()
}

/// Adds the variable's mistake to `mistakes`, unless a setting overrules the variable.
pub fn check<T>(
    reader: &mut Reader,
    name: String,
    found: Option<Parsed<T>>,
    is_overruled: bool,
    mistakes: &mut Vec<String>,
) -> Lookup<T> {
    let origin = Origin::Variable(name);
    if is_overruled {
        reader.overruled.push(origin.clone());
    } else if let Some(Parsed(Err(why))) = &found {
        mistakes.push(format!("{origin}: {why}"));
    }
    Lookup::new(found.and_then(|Parsed(value)| value.ok()), origin)
}
