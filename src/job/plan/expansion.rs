//! The values that the job file's variables have on this node, and in each of its processes.

use std::cell::LazyCell;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::assignment::Assignment;
use super::job::Job;
use super::placeholders::{Values, names_in};
use crate::base::error::{Error, Result};
use crate::base::sourced::{Sourced, Vars};
use crate::job::framework::{Layout, Scope};
use crate::job::programs::HOSTFILE;
use crate::job::settings::{Environment, Expander, Problems, Text, into_string};

/// For one process, or with `Scope::Node` for the whole node.
pub struct Expansion<'a> {
    job: &'a Job,
    assignment: &'a Assignment,
    pub values: Values<'a>,
}

impl<'a> Expansion<'a> {
    pub fn new(
        job: &'a Job,
        assignment: &'a Assignment,
        layout: &'a Layout,
        scope: Scope,
    ) -> Result<Self> {
        // mpirun may oversubscribe, and then a rank has no task of its own.
        let of_rank = scope.placement().and_then(|at| layout.trainers().nth(at.rank as usize));
        let no_task = || Error::infrastructure("the roster gives this node no process");
        let task = of_rank.or(layout.own_task()).ok_or_else(no_task)?;
        let values = Values { layout, scope, task, host_vars: &job.user.of_host };
        Ok(Self { job, assignment, values })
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
    pub fn apply(&self, node_env: &Vars, env: &mut Vars, problems: &mut Problems) -> Vec<OsString> {
        let (user, command) = (&self.job.user, &self.assignment.command);
        let of_frameworks = env.clone();
        let own = |name: &str| {
            // In the user's `PATH: $PATH:/x`, the inner one must not be the user's again.
            let of_node = node_env.get(name).filter(|_| !user.previews.contains_key(name));
            let set = of_frameworks.get(name).or(of_node).map(|set| (&set.value).into());
            set.or_else(|| self.set_at_launch(name))
        };
        let of_node = Self { values: Values { scope: Scope::Node, ..self.values }, ..*self };
        let for_node = LazyCell::new(|| of_node.node_vars());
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
            let has_value = |name: &String| expander.entry(name).is_ok_and(|it| !it.is_empty());
            let args = command.args.iter().filter(|arg| arg.only_with.iter().all(has_value));
            let args = args.map(|arg| match &arg.template {
                Some(text) => word(text),
                None => Ok(Some(arg.text().into())),
            });
            let role = &user.role;
            let first = role.first_args.iter().filter(|_| self.values.task.index == 0);
            let added = role.args.iter().chain(first).filter(|_| !command.args.is_empty());
            args.chain(added.map(word)).filter_map(|word| problems.check(word)?).collect()
        })
    }

    /// `own` gives the variables that trainit sets, which outrank the inherited ones.
    pub fn with_expander<T>(&self, own: Environment, read: impl FnOnce(&Expander) -> T) -> T {
        let variables = &self.job.user.variables;
        let beneath = |name: &str| {
            if variables.is_resume_variable(name) {
                return self.assignment.resume_from.clone().map(Into::into);
            }
            let of_platform = || Some((&self.assignment.command.vars.get(name)?.value).into());
            own(name).or_else(of_platform).or_else(|| variables.inherited(name, &self.job.facts))
        };
        let fill = |text: &OsStr| self.values.expand(text);
        read(&Expander::new(&variables.entries, &fill, &beneath))
    }

    /// The variables that no plan lists, because the node or mpirun adds them.
    fn set_at_launch(&self, name: &str) -> Option<OsString> {
        let Assignment { attempt, command, files, .. } = self.assignment;
        let number = |number: u32| number.to_string().into();
        let file =
            |path: Option<PathBuf>, name| Some(path.map_or(format!("<{name}>").into(), Into::into));
        match name {
            "TRAINIT_ATTEMPT" => Some(number(*attempt)),
            "TRAINIT_HOSTFILE" if self.job.needs_remote_shell() => {
                file(files.run_dir.as_ref().map(|dir| dir.join(HOSTFILE)), HOSTFILE)
            }
            "TRAINIT_HEARTBEAT_FILE" if self.job.limits.stall_timeout.is_some() => {
                file(files.heartbeat.clone(), "heartbeat")
            }
            _ => (command.launcher.rank_variable)(name, self.values.scope.placement()?).map(number),
        }
    }
}
