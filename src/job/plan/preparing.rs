//! What a node needs from its job while it prepares, when it knows no assignment yet.

use std::cell::LazyCell;

use super::assignment::Assignment;
use super::command::{Calls, Command, lossy};
use super::expansion::Expansion;
use super::job::Job;
use super::planner::Plan;
use crate::base::error::Result;
use crate::base::sourced::Vars;
use crate::job::framework::Scope;
use crate::job::launcher::Launcher;
use crate::job::settings::{Expander, Text, into_string};

impl Job {
    /// For scripts that prepare the job: the platform's variables and the user's `env`.
    pub fn script_env(&self, command: &Command) -> Vars {
        command.vars.clone().into_iter().chain(self.user_env(command)).collect()
    }

    pub fn user_env(&self, command: &Command) -> Vars {
        self.for_node(command, |node| Ok(node.node_vars())).unwrap_or_default()
    }

    /// Fills in the placeholders that have one value for the whole node.
    pub fn expand(&self, text: &str) -> Result<String> {
        let expanded = self.for_node(&self.command, |node| node.values.expand(text.as_ref()))?;
        Ok(expanded.to_string_lossy().into_owned())
    }

    /// Fills in variables too. `name` is the variable that `text` is the value of.
    pub(super) fn expand_text(&self, name: Option<&str>, text: &Text) -> Result<String> {
        let plan = LazyCell::new(|| Plan::provisional(self).ok());
        // A variable that trainit sets can be used here only if all of the node's processes share it.
        let shared = |name: &str| {
            let plan = plan.as_ref()?;
            let processes = plan.processes.iter().filter(|process| !process.sidecar);
            let mut values = processes.map(|it| it.env.get(name).or(plan.node_env.get(name)));
            let first = values.next()??;
            // `<worker0>` stands for an address that only the join will tell.
            let is_known = !first.value.contains('<') && !self.user.previews.contains_key(name);
            (is_known && values.all(|other| other == Some(first))).then(|| (&first.value).into())
        };
        let expand = |expander: &Expander| match name {
            Some(name) => expander.value(name, text),
            None => expander.text(text),
        };
        into_string(self.for_node(&self.command, |node| node.with_expander(&shared, expand))?)
    }

    /// Whether staging or set-up may bring a file that `reread_scripts` would read.
    pub fn may_get_new_scripts(&self) -> bool {
        self.ranks.fits_programs && !(self.data.is_empty() && self.setup.is_empty())
    }

    /// Looks again for the known programs that the command calls. It may block on a slow volume.
    pub fn reread_scripts(&self, mut command: Command) -> Command {
        let plan = Plan::new(self, &Assignment::provisional(self, &command));
        if let Some(process) = plan.as_ref().ok().and_then(|plan| plan.processes.first()) {
            let (env, dir) = (self.script_env(&command), self.workdir.as_deref());
            let given = &|name: &str| self.given(&env, name);
            command.calls = Calls::of(&lossy(&process.argv), dir.unwrap_or(".".as_ref()), given);
            if command.launcher_follows_script {
                let call = command.calls.hidden_for_one_node();
                command.launcher = call.map_or(Launcher::PROCESS, |_| Launcher::NODE);
            }
        }
        command
    }

    fn for_node<T>(&self, command: &Command, read: impl Fn(Expansion) -> Result<T>) -> Result<T> {
        let assignment = &Assignment::provisional(self, command);
        read(Expansion::new(self, assignment, &assignment.layout(self), Scope::Node)?)
    }
}
