//! Flags as people type them: `--max_restarts` and `--Max-Restarts` are `--max-restarts`.

use std::ffi::{OsStr, OsString};

use clap::builder::{PossibleValue, TypedValueParser};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Command, CommandFactory, FromArgMatches, ValueEnum};

use super::args::Cli;
use crate::data::{Unpack, UnsafeEntries};
use crate::job::settings::canonical;
use crate::job::settings::value::Value;

/// Only the parser knows which words are trainit's flags and which the command's, so a word is
/// respelt only once it has been refused.
pub fn parse(mut args: Vec<OsString>) -> Result<Cli, clap::Error> {
    let mut command = Cli::command().mut_subcommand("fetch", |fetch| {
        let fetch = fetch.mut_arg("unpack", |arg| arg.value_parser(Choice(Unpack::parse)));
        fetch.mut_arg("unsafe_entries", |arg| arg.value_parser(Choice(UnsafeEntries::parse)))
    });
    loop {
        match command.try_get_matches_from_mut(&args) {
            Ok(matches) => return Cli::from_arg_matches(&matches),
            Err(error) if respell(&mut args, &error).is_none() => return Err(error),
            Err(_) => {}
        }
    }
}

/// `None` if the error is about something else.
fn respell(args: &mut [OsString], error: &clap::Error) -> Option<()> {
    let is_unknown = error.kind() == ErrorKind::UnknownArgument;
    let flag = error.get(ContextKind::InvalidArg).filter(|_| is_unknown)?.to_string();
    let meant = Some(canonical(&flag)).filter(|meant| flag.starts_with("--") && *meant != flag)?;
    args.iter_mut().find_map(|arg| {
        let rest = arg.to_str()?.strip_prefix(&flag)?;
        let respelt = (rest.is_empty() || rest.starts_with('=')).then(|| meant.clone() + rest)?;
        *arg = respelt.into();
        Some(())
    })
}

/// Parses an option of `fetch` like the setting of the same name, because they share a variable.
#[derive(Clone)]
struct Choice<T>(fn(&str) -> Result<T, String>);

impl<T: ValueEnum + Send + Sync + 'static> TypedValueParser for Choice<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        text: &OsStr,
    ) -> Result<T, clap::Error> {
        self.0.parse_ref(command, arg, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(T::value_variants().iter().filter_map(T::to_possible_value)))
    }
}
