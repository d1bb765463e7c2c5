//! What the user asked for: flags over `TRAINIT_` variables over the job file.
//!
//! `table.rs` defines the settings. The platform's values and the defaults come later, in `plan`.

mod choices;
mod command;
mod environment;
mod expand;
mod flags;
pub mod fleet;
mod pairs;
mod problems;
mod rehearsal;
pub mod schema;
mod sections;
mod table;
mod text;
pub mod value;
pub mod yaml;

use std::path::{Path, PathBuf};

pub use self::choices::*;
use self::command::Arguments;
use self::environment::Given;
pub use self::environment::{FILE_VARIABLE, given_by_variables, is_service_link, variable_for};
pub use self::expand::{Expander, Inherited, Variables, into_string};
pub use self::flags::Flags;
pub use self::problems::{Problems, excerpt, nearest};
pub use self::rehearsal::Rehearsal;
pub use self::sections::*;
pub use self::table::{SPECS, Settings};
pub use self::text::Text;
use self::value::{Value, is_off, switchable_path};
use self::yaml::{Fields, Node};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::{Secret, TOKEN_VARIABLE};
use crate::base::sourced::{Origin, Sourced};
use crate::os::host::{Facts, read_text};

/// The only version of the job file so far, and what a file with no `version` is taken to be.
const FILE_VERSION: u32 = 1;

/// One setting as the command line shows it.
pub struct Spec {
    pub name: &'static str,
    pub value_name: &'static str,
    pub heading: &'static str,
    pub help: &'static str,
    pub switch: bool,
    pub schema: fn() -> schema::Schema,
}

/// What `results` and `termination-log` hold when they are switched off.
pub const OFF: &str = "off";

/// A name or a choice as trainit spells it: `join-timeout` for `JOIN_TIMEOUT`.
pub fn canonical(word: &str) -> String {
    word.trim().to_ascii_lowercase().replace('_', "-")
}

impl Settings {
    pub fn load(flags: &Flags, facts: &Facts) -> Result<Self> {
        let mut problems = Problems::default();
        let path = flags.file.clone().or_else(|| facts.var(FILE_VARIABLE).map(PathBuf::from));
        let file = path.and_then(|path| problems.check(read_job_file(&path)));
        let file = file.filter(|file| problems.check(file.entries().map(drop)).is_some());
        let file = file.unwrap_or_else(Node::empty);

        let settings = file.fields(&mut problems, |file| {
            if file.get("version").is_some_and(|version: u32| version != FILE_VERSION) {
                file.problems
                    .add(format!("this trainit reads job files of version {FILE_VERSION}"));
            }
            let mut command = file.or_default::<Arguments>("command").0;
            if !flags.command.is_empty() {
                command = flags.command.iter().map(Text::plain).collect();
            }
            let mut layers = Layers { flags, variables: given_by_variables(facts), file };
            let mut settings = Self { command, ..Self::gather(&mut layers) };
            for role in settings.roles.iter_mut().flat_map(|roles| roles.value.values_mut()) {
                layers.overrule(role);
            }
            settings
        });
        let mut settings = settings.unwrap_or_default();
        settings.switch_off_paths(&mut problems);
        if let Some(Sourced { value: name, .. }) = &mut settings.platform {
            *name = if is_off(name) { "none".into() } else { canonical(name) };
        }
        settings.token = problems.check(settings.read_token(facts)).flatten();
        if let Some(rehearsal) = Rehearsal::inherited(facts) {
            problems.check(rehearsal.apply(&mut settings));
        }
        for timeout in [&settings.join_timeout, &settings.peer_timeout].into_iter().flatten() {
            if timeout.value.is_zero() {
                problems.add(format!("{}: a timeout must be longer than zero", timeout.origin));
            }
        }
        problems.finish().map(|()| settings)
    }

    /// `record: false` names no folder.
    fn switch_off_paths(&mut self, problems: &mut Problems) {
        let Self { workdir, token_file, log_dir, run_dir, record, .. } = self;
        let unset = [workdir, token_file, log_dir, run_dir, record].map(|setting| (setting, None));
        // These have a default to overrule.
        let off = [&mut self.results, &mut self.termination_log].map(|it| (it, Some(OFF.into())));
        for (setting, when_off) in unset.into_iter().chain(off) {
            problems.check(setting.as_ref().map_or(Ok(()), refuse_variables));
            let Some(Sourced { value, origin }) = setting.take() else { continue };
            let path = switchable_path(value).map_err(|why| Error::settings(why).context(&origin));
            let path = problems.check(path).flatten().or(when_off);
            *setting = path.map(|path| Sourced::new(path, origin));
        }
    }

    fn read_token(&self, facts: &Facts) -> Result<Option<Secret>> {
        let variable = facts.var(TOKEN_VARIABLE).map(str::trim).filter(|token| !token.is_empty());
        let file = match &self.token_file {
            Some(file) if variable.is_none() || file.is_from_flag() => file,
            _ => return Ok(variable.map(Secret::new)),
        };
        let doing = format!("{}: cannot use {}", file.origin, file.value.display());
        match read_text(&file.value).or_error(ErrorKind::Settings, &doing)?.trim() {
            "" => Err(Error::settings(format!("{doing}: it is empty"))),
            token => Ok(Some(Secret::new(token))),
        }
    }
}

/// `record: $HOME/runs` would make a folder called `$HOME`.
fn refuse_variables(path: &Sourced<PathBuf>) -> Result<()> {
    let is_name = |rest: &str| rest.starts_with(|c: char| c == '{' || c.is_ascii_uppercase());
    match path.is_from_job_file() && path.value.to_string_lossy().split('$').skip(1).any(is_name) {
        true => Err(Error::settings(format!("{} expands no variable", path.origin))
            .hint("give it as a flag or a TRAINIT_ variable")),
        false => Ok(()),
    }
}

fn read_job_file(path: &Path) -> Result<Node> {
    let name = path.display().to_string();
    let doing = format!("cannot read the job file {name}");
    yaml::parse(&name, &read_text(path).or_error(ErrorKind::Settings, doing)?)
}

/// The three places that a setting can come from.
struct Layers<'a, 'file> {
    flags: &'a Flags,
    variables: Vec<Given<'a>>,
    file: &'a mut Fields<'file>,
}

impl Layers<'_, '_> {
    /// Every layer is read, so a mistake shows even while a stronger layer covers it.
    fn get<T: Value>(&mut self, name: &'static str) -> Option<Sourced<T>> {
        let layers = [self.in_file(name), self.in_variable(name), self.in_flags(name)];
        layers.into_iter().flatten().reduce(|mut weaker: Sourced<T>, stronger| {
            weaker.value.overlay(stronger.value);
            Sourced::new(weaker.value, stronger.origin)
        })
    }

    /// A role's values are part of the file, so flags and variables outrank them too.
    fn overrule(&mut self, role: &mut RoleSettings) {
        if !self.flags.command.is_empty() {
            role.command = None;
        }
        // Their mistakes have been reported once already.
        let reported = std::mem::take(self.file.problems);
        if self.above_file::<value::Nproc>("nproc-per-node").next().is_some() {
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

    fn in_file<T: Value>(&mut self, name: &'static str) -> Option<Sourced<T>> {
        let node = self.file.node(name)?;
        let origin = Origin::JobFile { key: name, place: node.origin() };
        Some(Sourced::new(T::read(node, name, self.file.problems)?, origin))
    }

    fn in_variable<T: Value>(&mut self, name: &str) -> Option<Sourced<T>> {
        let &Given { variable, text, .. } = self.variables.iter().find(|it| it.setting == name)?;
        self.parse(Origin::Variable(variable.into()), [text])
    }

    fn in_flags<T: Value>(&mut self, name: &str) -> Option<Sourced<T>> {
        let uses = self.flags.given.iter().filter(|(given, _)| *given == name);
        let texts: Vec<_> = uses.map(|(_, text)| text.as_str()).collect();
        if texts.is_empty() { None } else { self.parse(Origin::Flag(name.into()), texts) }
    }

    fn parse<'t, T: Value>(
        &mut self,
        origin: Origin,
        texts: impl IntoIterator<Item = &'t str>,
    ) -> Option<Sourced<T>> {
        let parse = |text| T::parse(text).map_err(|why| Error::settings(why).context(&origin));
        let values = texts.into_iter().filter_map(|text| self.file.problems.check(parse(text)));
        let value = values.reduce(|mut all, later| {
            all.repeat(later);
            all
        });
        Some(Sourced::new(value?, origin))
    }
}
