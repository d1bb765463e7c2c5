//! The settings as command-line flags, and the command that follows them.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::table::SPECS;

const FILE: &str = "file";
const COMMAND: &str = "command";

/// What was typed. Values stay text until `Settings::load`, which reports every mistake at once.
#[derive(Debug, Clone, Default)]
pub struct Flags {
    pub file: Option<PathBuf>,
    /// Each setting's name and value. Uses of one flag are in the order given.
    pub given: Vec<(&'static str, String)>,
    pub command: Vec<OsString>,
}

impl Flags {
    /// Replaces whatever was given for a setting.
    pub fn set(&mut self, name: &'static str, value: impl ToString) {
        self.given.retain(|(given, _)| *given != name);
        self.given.push((name, value.to_string()));
    }

    /// The arguments that give `trainit run` these same flags.
    pub fn to_args(&self) -> Vec<OsString> {
        let mut args = Vec::new();
        if let Some(file) = &self.file {
            args.extend(["--file".into(), file.into()]);
        }
        args.extend(self.given.iter().map(|(name, value)| format!("--{name}={value}").into()));
        if !self.command.is_empty() {
            args.push("--".into());
            args.extend(self.command.iter().cloned());
        }
        args
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new(FILE)
            .short('f')
            .long(FILE)
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("The job file, in YAML");
        let words = Arg::new(COMMAND)
            .value_name("COMMAND")
            .num_args(1..)
            .trailing_var_arg(true)
            .value_parser(value_parser!(OsString))
            .help("The program and its arguments, which may hold placeholders such as %{rank}");
        let settings = SPECS.iter().map(|spec| {
            let flag = Arg::new(spec.name)
                .long(spec.name)
                .value_name(spec.value_name)
                .help(spec.help.trim_start())
                .help_heading(spec.heading)
                .action(ArgAction::Append);
            if spec.switch {
                flag.num_args(0..=1).require_equals(true).default_missing_value("true")
            } else {
                flag.allow_hyphen_values(spec.name.ends_with("-options"))
                    .allow_negative_numbers(true)
            }
        });
        command.arg(file).arg(words).args(settings)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let uses = |name: &'static str| {
            let values = matches.get_many::<String>(name).into_iter().flatten();
            values.map(move |value| (name, value.clone()))
        };
        Ok(Self {
            file: matches.get_one(FILE).cloned(),
            given: SPECS.iter().flat_map(|spec| uses(spec.name)).collect(),
            command: matches.get_many(COMMAND).into_iter().flatten().cloned().collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
