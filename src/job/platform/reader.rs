//! What a platform's module reads from, and where it reports what is wrong.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::base::cluster::Role;
use crate::base::sourced::{Lookup, Origin, Sourced};
use crate::job::settings::value::Value;
use crate::job::settings::{Problems, Settings, is_service_link};
use crate::os::host::{Facts, first_label};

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
                #[derive(Default, serde::Deserialize)]
                struct Found { $($field: Option<$crate::job::platform::reader::Parsed<$type>>,)* }

                let (prefix, mut mistakes) = (concat!($($prefix)?), Vec::new());
                let found: Found = reader.deserialize(prefix);
                let all = Self {$($field: {
                    let name = format!("{prefix}{}", stringify!($field).to_ascii_uppercase());
                    let is_overruled = false $(|| reader.settings.$setting.is_some())?;
                    reader.check(name, found.$field, is_overruled, &mut mistakes)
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

pub struct Reader<'a> {
    pub facts: &'a Facts,
    /// A port in `leader` counts as `base_port` here.
    pub settings: Settings,
    /// The user's node count, or the MAX of a range, for platforms that need it to make sense of their other figures.
    pub nnodes: Option<u32>,
    /// The user's name for this node, else its host name.
    pub name: &'a str,
    /// The variables read so far that a setting overrules.
    pub overruled: Vec<Origin>,
    pub problems: Problems,
    /// Mistakes in what the platform asks to download, which a host list does not cure.
    pub data_problems: Problems,
}

/// The framework's port, if the user gave it by `--base-port` or as part of `--leader`.
pub fn chosen_port(settings: &Settings) -> Option<Sourced<u16>> {
    let in_leader = Lookup::from(&settings.leader).and_then(|leader| leader.port);
    Lookup::from(&settings.base_port).or(in_leader).sourced()
}

pub fn any_is_set(facts: &Facts, names: &[&str]) -> bool {
    names.iter().any(|name| facts.var(name).is_some())
}

impl<'a> Reader<'a> {
    pub fn new(settings: &'a Settings, facts: &'a Facts) -> Self {
        let name = settings.node_name.as_ref().map_or(&facts.hostname, |name| &name.value);
        let nnodes = settings.nnodes.as_ref().map(|nnodes| nnodes.value.max);
        let base_port = chosen_port(settings);
        let settings = Settings { base_port, ..settings.clone() };
        let (overruled, problems, data_problems) = Default::default();
        Self { facts, settings, nnodes, name, overruled, problems, data_problems }
    }

    pub fn deserialize<T: DeserializeOwned + Default>(&mut self, prefix: &str) -> T {
        // envy would take `rank` for `RANK`, and `SLURM_SLURM_NODEID` for `SLURM_NODEID`.
        let is_exact = |name: &str| {
            name == name.to_lowercase().to_ascii_uppercase()
                && name.strip_prefix(prefix) == Some(name.trim_start_matches(prefix))
        };
        let vars = self.facts.vars();
        let vars = vars.filter(|(name, text)| is_exact(name) && !is_service_link(name, text));
        let all =
            envy::prefixed(prefix).from_iter(vars.map(|(name, text)| (name.into(), text.into())));
        all.map_err(|why| self.problems.add(why.to_string())).unwrap_or_default()
    }

    /// Adds the variable's mistake to `mistakes`, unless a setting overrules the variable.
    pub fn check<T>(
        &mut self,
        name: String,
        found: Option<Parsed<T>>,
        is_overruled: bool,
        mistakes: &mut Vec<String>,
    ) -> Lookup<T> {
        let origin = Origin::Variable(name);
        if is_overruled {
            self.overruled.push(origin.clone());
        } else if let Some(Parsed(Err(why))) = &found {
            mistakes.push(format!("{origin}: {why}"));
        }
        Lookup::new(found.and_then(|Parsed(value)| value.ok()), origin)
    }

    /// For text that `variables!` cannot declare, such as a file's.
    pub fn parse<T: Value>(&mut self, text: &str, origin: &Origin) -> Option<T> {
        T::parse(text).map_err(|why| self.problems.add(format!("{origin}: {why}"))).ok()
    }

    /// A variable that stands alone, or whose name is not fixed.
    pub fn variable<T: Value>(&mut self, name: &str) -> Lookup<T> {
        let origin = Origin::variable(name);
        Lookup::new(self.facts.var(name).and_then(|text| self.parse(text, &origin)), origin)
    }

    /// True also for a variable that is malformed.
    pub fn is_set<T>(&self, variable: &Lookup<T>) -> bool {
        matches!(&variable.origin, Origin::Variable(name) if self.facts.var(name).is_some())
    }

    /// Reports a missing variable that the platform always sets, and that no setting can replace.
    pub fn require<T>(&mut self, variable: &Lookup<T>) {
        if !self.is_set(variable) {
            self.problems.add(format!("{} is not set", variable.origin));
        }
    }

    /// Reports two places that should give the same value and do not.
    pub fn must_agree<T: PartialEq + Display>(&mut self, one: &Lookup<T>, other: &Lookup<T>) {
        if let (Some(a), Some(b)) = (&one.value, &other.value)
            && a != b
            && !self.overruled.contains(&one.origin)
            && !self.overruled.contains(&other.origin)
        {
            self.problems.add(format!("{} gives {a}, but {} gives {b}", one.origin, other.origin));
        }
    }

    /// The index that ends this node's name, as in `job-worker-12`, and what comes before it.
    pub fn pod_index(&self) -> Option<(&'a str, u32)> {
        let (stem, digits) = first_label(self.name).rsplit_once('-')?;
        Some((stem, digits.parse().ok().filter(|_| !digits.starts_with('+'))?))
    }

    pub fn pod_rank(&self) -> Lookup<u32> {
        let origin = format!("the index that ends the host name `{}`", self.name);
        Lookup::new(self.pod_index().map(|(_, index)| index), origin)
    }

    /// Whether a worker's command, or a shell script given in it, starts sshd. Nothing else marks
    /// the workers of some platforms' MPI jobs.
    pub fn runs_sshd(&self) -> bool {
        let of_role = self.settings.of_role(Role::Worker).command;
        let command = of_role.as_ref().unwrap_or(&self.settings.command);
        let is_sshd = |word: &str| word.rsplit('/').next() == Some("sshd");
        command.iter().any(|text| text.to_string().split([' ', ';', '&', '\n']).any(is_sshd))
    }
}
