//! The values that the job file's variables have on this node, and in each of its processes.

use std::cell::LazyCell;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::assignment::Assignment;
use super::command::Arg;
use super::job::Job;
use super::placeholders::{Values, names_in};
use crate::base::error::Result;
use crate::base::sourced::{Sourced, Vars};
use crate::job::framework::{Layout, Scope, Task};
use crate::job::programs::HOSTFILE;
use crate::job::settings::{Expander, Problems, Text, into_string};

/// For one process, or with `Scope::Node` for the whole node.
#[derive(Clone, Copy)]
pub struct Expansion<'a> {
    pub job: &'a Job,
    pub assignment: &'a Assignment,
    pub layout: &'a Layout<'a>,
    pub scope: Scope,
    pub task: &'a Task<'a>,
}

impl Expansion<'_> {
    pub fn fill_placeholders(&self, text: &OsStr) -> Result<OsString> {
        let Self { job, layout, scope, task, .. } = *self;
        Values { layout, scope, task, host_vars: &job.user.of_host }.expand(text)
    }

    /// The user's variables that have one value for the whole node.
    pub fn node_vars(&self) -> Vars {
        self.with_expander(&|_| None, |expander| {
            let expand = |(name, given): (&String, &Sourced<String>)| {
                let value = expander.entry(name).and_then(into_string).ok()?;
                Some((name.clone(), Sourced::new(value, &given.origin)))
            };
            self.job.user.previews.iter().filter_map(expand).collect()
        })
    }

    /// Lays the user's variables over `env`, which the frameworks have filled, and returns the
    /// process's arguments.
    pub fn process(
        &self,
        node_env: &Vars,
        env: &mut Vars,
        problems: &mut Problems,
    ) -> Vec<OsString> {
        let (user, command) = (&self.job.user, &self.assignment.command);
        let of_frameworks = env.clone();
        let own = |name: &str| {
            // In the user's `PATH: $PATH:/x`, the inner one must not be the user's again.
            let of_node = node_env.get(name).filter(|_| !user.previews.contains_key(name));
            let set = of_frameworks.get(name).or(of_node).map(|set| (&set.value).into());
            set.or_else(|| self.set_at_launch(name))
        };
        let for_node = LazyCell::new(|| Self { scope: Scope::Node, ..*self }.node_vars());
        self.with_expander(&own, |expander| {
            for (name, given) in &user.previews {
                env.shift_remove(name);
                let plain = user.variables.entry(name).and_then(|entry| entry.text.as_plain());
                if plain.is_some_and(|text| names_in(text).is_empty()) {
                    continue;
                }
                let value = problems.check(expander.entry(name).and_then(into_string));
                let is_own = |value: &String| {
                    plain.is_some() || for_node.get(name).is_none_or(|set| set.value != *value)
                };
                if let Some(value) = value.filter(is_own) {
                    env.insert(name.clone(), Sourced::new(value, &given.origin));
                }
            }

            let word = |text: &Text| {
                let word = expander.text(text).map_err(|why| match text.as_plain() {
                    Some(_) => why,
                    None => why.context("the command"),
                })?;
                // As in a shell, `${EXTRA:-}` is no argument at all.
                Ok(Some(word).filter(|word| !(word.is_empty() && text.is_only_variables())))
            };
            let args = command.args.iter().map(|arg| match arg {
                Arg::Template(text) => self.fill_placeholders(text).map(Some),
                Arg::Literal(text) => Ok(Some(text.clone())),
                Arg::WithVariables { text, .. } => word(text),
            });
            let role = &user.role;
            let first = role.first_args.iter().filter(|_| self.task.index == 0);
            let added = role.args.iter().chain(first).filter(|_| !command.args.is_empty());
            args.chain(added.map(word)).filter_map(|word| problems.check(word)?).collect()
        })
    }

    /// `own` gives the variables that trainit sets, which outrank the inherited ones.
    pub fn with_expander<T>(
        &self,
        own: &dyn Fn(&str) -> Option<OsString>,
        read: impl FnOnce(&Expander) -> T,
    ) -> T {
        let variables = &self.job.user.variables;
        let beneath = |name: &str| {
            let of_platform = || Some((&self.assignment.command.vars.get(name)?.value).into());
            own(name).or_else(of_platform).or_else(|| variables.inherited(name, &self.job.facts))
        };
        let fill = |text: &OsStr| self.fill_placeholders(text);
        read(&Expander::new(&variables.entries, &fill, &beneath))
    }

    /// The variables that no plan lists, because the node or mpirun adds them.
    fn set_at_launch(&self, name: &str) -> Option<OsString> {
        let Assignment { attempt, command, files, .. } = self.assignment;
        let file =
            |path: Option<PathBuf>, name| Some(path.map_or(format!("<{name}>").into(), Into::into));
        match name {
            "TRAINIT_ATTEMPT" => Some(attempt.to_string().into()),
            "TRAINIT_HOSTFILE" if self.job.needs_remote_shell() => {
                file(files.run_dir.as_ref().map(|dir| dir.join(HOSTFILE)), HOSTFILE)
            }
            "TRAINIT_HEARTBEAT_FILE" if self.job.limits.stall_timeout.is_some() => {
                file(files.heartbeat.clone(), "heartbeat")
            }
            _ => Some(
                command.launcher.rank_variable(name, self.scope.placement()?)?.to_string().into(),
            ),
        }
    }
}
