//! What the user asked for: flags over `TRAINIT_` variables over the job file.
//!
//! `table.rs` defines the settings. The platform's values and the defaults come later, in `plan`.

mod checkpoint;
mod command;
mod environment;
mod expand;
mod flags;
pub mod fleet;
mod hosts;
mod layers;
mod pairs;
mod problems;
mod rehearsal;
mod roles;
pub mod schema;
mod setup;
mod spelling;
mod table;
mod text;
mod transfers;
pub mod value;
mod yaml;

use std::path::{Path, PathBuf};

use self::command::Arguments;
pub use self::command::EnvFlag;
pub use self::environment::{FILE_VARIABLE, given_by_variables, is_service_link, variable_for};
pub use self::expand::{Environment, Expander, Inherited, RESUME_VARIABLE, Variables, into_string};
pub use self::flags::Flags;
pub use self::hosts::{Address, Host};
use self::layers::Layers;
pub use self::problems::Problems;
pub use self::rehearsal::Rehearsal;
pub use self::roles::RoleSettings;
pub use self::setup::{Setup, SetupStep};
pub use self::spelling::{canonical, nearest};
use self::table::VERSION;
pub use self::table::{SPECS, Settings, job_file_schema};
pub use self::text::{Env, Text, TextEnv};
pub use self::transfers::{DEFAULT_DEST, Source, Upload};
pub use self::value::{Ending, HyperparameterStyle, LogFormat, LogLevel, RemoteShell};
use self::value::{Fields, is_off, switchable_path};
use self::yaml::Node;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::{Secret, TOKEN_VARIABLE};
use crate::base::sourced::Sourced;
use crate::os::host::{Facts, read_text};

/// What `results` and `termination-log` hold when they are switched off.
pub const OFF: &str = "off";

impl Settings {
    pub fn load(flags: &Flags, facts: &Facts) -> Result<Self> {
        let mut problems = Problems::default();
        let path = flags.file.clone().or_else(|| facts.var(FILE_VARIABLE).map(PathBuf::from));
        let file = path.and_then(|path| problems.check(read_job_file(&path)));
        let file = file.filter(|file| problems.check(file.entries().map(drop)).is_some());
        let file = file.unwrap_or_else(Node::empty);

        let settings = Fields::read(&file, &mut problems, |file| {
            if file.get("version").is_some_and(|version: u32| version != VERSION) {
                file.problems.add(format!("this trainit reads job files of version {VERSION}"));
            }
            let mut command = file.or_default::<Arguments>("command").0;
            if !flags.command.is_empty() {
                command = flags.command.iter().map(Text::plain).collect();
            }
            let variables = given_by_variables(facts);
            let mut layers = Layers { flags: &flags.given, variables, file };
            let mut settings = Self { command, ..Self::gather(&mut layers) };
            for role in settings.roles.iter_mut().flat_map(|roles| roles.value.values_mut()) {
                role.command.take_if(|_| !flags.command.is_empty());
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

    /// Lets a word such as `false` switch a path off, as in `record: false`.
    fn switch_off_paths(&mut self, problems: &mut Problems) {
        let Self { workdir, token_file, log_dir, run_dir, record, .. } = self;
        let unset = [workdir, token_file, log_dir, run_dir, record].map(|setting| (setting, None));
        // These have a default, so `off` has to be kept to overrule it.
        let off = [&mut self.results, &mut self.termination_log].map(|it| (it, Some(OFF.into())));
        for (setting, when_off) in unset.into_iter().chain(off) {
            problems.check(setting.as_ref().map_or(Ok(()), refuse_variables));
            let Some(Sourced { value, origin }) = setting.take() else { continue };
            let path = switchable_path(value).map_err(Error::settings);
            let path = problems.check_at(&origin, path).flatten().or(when_off);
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
