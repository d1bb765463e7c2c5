//! The values that the job file's variables have on this node, and in each of its processes.

use std::cell::LazyCell;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::Attempt;
use super::job::Job;
use super::placeholders::{Values, names_in};
use super::program::Arg;
use crate::base::error::Result;
use crate::base::sourced::{Sourced, Vars};
use crate::job::framework::Scope;
use crate::job::programs::HOSTFILE;
use crate::job::settings::{Expander, Launcher, Problems, Text, into_string};

impl Job {
    /// The user's variables that have one value for the whole node.
    pub(super) fn node_user_vars(&self, values: &Values) -> Vars {
        self.expanding(values, &|_| None, |expander| {
            let expand = |(name, given): (&String, &Sourced<String>)| {
                let value = expander.entry(name).and_then(into_string).ok()?;
                Some((name.clone(), Sourced::new(value, &given.origin)))
            };
            self.decided.user_vars.iter().filter_map(expand).collect()
        })
    }

    /// Lays the user's variables over `env`, which the frameworks have filled, and returns the
    /// process's arguments.
    pub(super) fn expand_process(
        &self,
        values: &Values,
        attempt: &Attempt,
        node_env: &Vars,
        env: &mut Vars,
        problems: &mut Problems,
    ) -> Vec<OsString> {
        let Self { decided, program, .. } = self;
        let of_frameworks = env.clone();
        let own = |name: &str| {
            // Beneath a variable of the user's does not lie that variable once more.
            let of_node = node_env.get(name).filter(|_| !decided.user_vars.contains_key(name));
            let set = of_frameworks.get(name).or(of_node).map(|set| (&set.value).into());
            set.or_else(|| self.set_at_launch(name, attempt, values.scope))
        };
        let for_node =
            LazyCell::new(|| self.node_user_vars(&Values { scope: Scope::Node, ..*values }));
        self.expanding(values, &own, |expander| {
            for (name, given) in &decided.user_vars {
                env.shift_remove(name);
                let plain = decided.variables.entry(name).and_then(|entry| entry.text.as_plain());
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
            let command = program.command.iter().map(|arg| match arg {
                Arg::Template(text) => values.expand(text).map(Some),
                Arg::Literal(text) => Ok(Some(text.clone())),
                Arg::WithVariables { text, .. } => word(text),
            });
            let role = &decided.role;
            let first = role.first_args.iter().filter(|_| values.task.index == 0);
            let added = role.args.iter().chain(first).filter(|_| !program.command.is_empty());
            command.chain(added.map(word)).filter_map(|word| problems.check(word)?).collect()
        })
    }

    /// Text that is expanded once for the node. `name` is the variable that it is the value of.
    pub(super) fn expand_for_node(&self, name: Option<&str>, text: &Text) -> Result<String> {
        let plan =
            LazyCell::new(|| self.plan(&self.provisional_roster(), &Attempt::default()).ok());
        // What trainit sets counts if all of the node's processes get the same.
        let shared = |name: &str| {
            let plan = plan.as_ref()?;
            let processes = plan.processes.iter().filter(|process| !process.sidecar);
            let mut values = processes.map(|it| it.env.get(name).or(plan.node_env.get(name)));
            let first = values.next()??;
            // `<worker0>` stands for an address that only the join will tell.
            let is_known = !first.value.contains('<') && !self.decided.user_vars.contains_key(name);
            (is_known && values.all(|other| other == Some(first))).then(|| (&first.value).into())
        };
        let expanded = self.with_node_values(|values| {
            self.expanding(values, &shared, |expander| match name {
                Some(name) => expander.value(name, text),
                None => expander.text(text),
            })
        });
        expanded.map_or_else(|| Ok(text.to_string()), |text| into_string(text?))
    }

    fn expanding<T>(
        &self,
        values: &Values,
        own: &dyn Fn(&str) -> Option<OsString>,
        read: impl FnOnce(&Expander) -> T,
    ) -> T {
        let variables = &self.decided.variables;
        let beneath = |name: &str| {
            let of_platform = || self.program.vars.get(name).map(|set| (&set.value).into());
            own(name).or_else(of_platform).or_else(|| variables.inherited(name, &self.facts))
        };
        let fill = |text: &OsStr| values.expand(text);
        read(&Expander::new(&variables.entries, &fill, &beneath))
    }

    /// The variables that no plan lists, because `launch` or mpirun adds them.
    fn set_at_launch(&self, name: &str, attempt: &Attempt, scope: Scope) -> Option<OsString> {
        let file =
            |path: Option<PathBuf>, name| path.map_or(format!("<{name}>").into(), Into::into);
        let number = match (name, scope) {
            ("TRAINIT_ATTEMPT", _) => attempt.number,
            ("TRAINIT_HOSTFILE", _) if self.launcher.needs_remote_shell() => {
                return Some(file(
                    attempt.run_dir.as_ref().map(|dir| dir.join(HOSTFILE)),
                    HOSTFILE,
                ));
            }
            ("TRAINIT_HEARTBEAT_FILE", _) if self.limits.stall_timeout.is_some() => {
                return Some(file(attempt.heartbeat_file.clone(), "heartbeat"));
            }
            (_, Scope::Rank(at)) if self.launcher == Launcher::Mpi => match name {
                "OMPI_COMM_WORLD_RANK" | "PMI_RANK" => at.rank,
                "OMPI_COMM_WORLD_SIZE" | "PMI_SIZE" => at.world_size,
                "OMPI_COMM_WORLD_LOCAL_RANK" | "MPI_LOCALRANKID" => at.local_rank,
                "OMPI_COMM_WORLD_LOCAL_SIZE" | "MPI_LOCALNRANKS" => at.local_size,
                _ => return None,
            },
            _ => return None,
        };
        Some(number.to_string().into())
    }
}
