//! The three places that a setting can come from: flags, over variables, over the job file.

use super::roles::RoleSettings;
use super::text::TextEnv;
use super::value::{Fields, Nproc, Value};
use crate::base::error::Error;
use crate::base::sourced::{Origin, Sourced};

/// A variable that gives a setting.
pub struct Given<'a> {
    pub setting: &'static str,
    pub variable: &'a str,
    pub text: &'a str,
}

pub struct Layers<'a, 'file> {
    /// Each use of a flag, as a setting's name and a value.
    pub flags: &'a [(&'static str, String)],
    pub variables: Vec<Given<'a>>,
    pub file: &'a mut Fields<'file>,
}

impl Layers<'_, '_> {
    /// Every layer is read, so a mistake shows even while a stronger layer covers it.
    pub fn get<T: Value>(&mut self, name: &'static str) -> Option<Sourced<T>> {
        let layers = [self.file.sourced(name), self.in_variable(name), self.in_flags(name)];
        layers.into_iter().flatten().reduce(|mut weaker: Sourced<T>, stronger| {
            weaker.value.overlay(stronger.value);
            Sourced::new(weaker.value, stronger.origin)
        })
    }

    /// A role's values are part of the file, so flags and variables outrank them too.
    pub fn overrule(&mut self, role: &mut RoleSettings) {
        // `get` has reported the mistakes in these flags and variables already.
        let reported = std::mem::take(self.file.problems);
        if self.above_file::<Nproc>("nproc-per-node").next().is_some() {
            role.nproc_per_node = None;
        }
        for given in self.above_file::<TextEnv>("env") {
            role.env.retain(|name, _| !given.contains_key(name));
        }
        *self.file.problems = reported;
    }

    fn above_file<T: Value>(&mut self, name: &str) -> impl Iterator<Item = T> + use<T> {
        [self.in_variable(name), self.in_flags(name)].into_iter().flatten().map(|given| given.value)
    }

    fn in_variable<T: Value>(&mut self, name: &str) -> Option<Sourced<T>> {
        let &Given { variable, text, .. } = self.variables.iter().find(|it| it.setting == name)?;
        self.parse(Origin::Variable(variable.into()), &[text])
    }

    fn in_flags<T: Value>(&mut self, name: &str) -> Option<Sourced<T>> {
        let uses = self.flags.iter().filter(|(given, _)| *given == name);
        let texts: Vec<_> = uses.map(|(_, text)| text.as_str()).collect();
        self.parse(Origin::Flag(name.into()), &texts)
    }

    fn parse<T: Value>(&mut self, origin: Origin, texts: &[&str]) -> Option<Sourced<T>> {
        let parsed = texts.iter().map(|text| T::parse(text).map_err(Error::settings));
        let values = parsed.filter_map(|value| self.file.problems.check_at(&origin, value));
        let value = values.reduce(|mut all, later| {
            all.repeat(later);
            all
        });
        Some(Sourced::new(value?, origin))
    }
}
