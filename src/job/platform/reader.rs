//! What a platform's module reads from, and where it reports what is wrong.

use std::fmt::Display;

use crate::base::cluster::Role;
use crate::base::sourced::{Lookup, Origin, Sourced};
use crate::job::settings::value::Value;
use crate::job::settings::{Problems, Settings};
use crate::os::host::{Facts, first_label};

pub struct Reader<'a> {
    pub facts: &'a Facts,
    /// A port in `leader` counts as `base_port` here.
    pub settings: Settings,
    /// The user's node count, for platforms that need it to make sense of their other figures.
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
        let nnodes = settings.nnodes.as_ref().map(|nnodes| nnodes.value);
        let base_port = chosen_port(settings);
        let settings = Settings { base_port, ..settings.clone() };
        let (overruled, problems, data_problems) = Default::default();
        Self { facts, settings, nnodes, name, overruled, problems, data_problems }
    }

    /// For text that `variables!` cannot declare, such as a file's.
    pub fn parse<T: Value>(&mut self, text: &str, origin: &Origin) -> Option<T> {
        T::parse(text).map_err(|why| self.problems.add(format!("{origin}: {why}"))).ok()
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
        let index = digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok());
        Some((stem, index??))
    }

    pub fn pod_rank(&self) -> Lookup<u32> {
        let origin = format!("the index that ends the host name `{}`", self.name);
        Lookup::new(self.pod_index().map(|(_, index)| index), origin)
    }

    /// Whether a worker's command, or a shell script given in it, starts sshd. Nothing else marks
    /// the workers of some platforms' MPI jobs.
    pub fn runs_sshd(&self) -> bool {
        let Settings { roles, command, .. } = &self.settings;
        let of_role = roles.as_ref().and_then(|roles| roles.value.get(&Role::Worker));
        let command = of_role.and_then(|role| role.command.as_ref()).unwrap_or(command);
        let is_sshd = |word: &str| word.rsplit('/').next() == Some("sshd");
        command.iter().any(|text| text.to_string().split([' ', ';', '&', '\n']).any(is_sshd))
    }
}
