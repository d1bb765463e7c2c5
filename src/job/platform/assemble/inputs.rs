//! What every step of the assembly reads, and where it reports what is wrong or missing.

use crate::base::sourced::{Lookup, Origin};
use crate::job::platform::description::{Description, Task};
use crate::job::settings::{Problems, Settings};
use crate::os::host::Facts;

pub struct Inputs<'a> {
    pub platform: &'a Description,
    pub settings: &'a Settings,
    pub facts: &'a Facts,
    /// The user's list of nodes, else the platform's.
    pub list: &'a Lookup<Vec<Task>>,
    pub problems: Problems,
}

impl<'a> Inputs<'a> {
    /// The most reliable name comes first.
    pub fn own_names(&self) -> Vec<&'a str> {
        let given = self.settings.node_name.as_ref().map(|name| name.value.as_str());
        let names = [given, self.platform.node_name.value.as_deref(), Some(&self.facts.hostname)];
        names.into_iter().flatten().collect()
    }

    /// Reports that `what` is unknown, where it should have come from, and the flag that gives it.
    pub fn gap(&mut self, what: &str, place: &Origin, flag: &str) {
        let why = match place {
            Origin::Nowhere => String::new(),
            // The variable is malformed, which has been reported already.
            Origin::Variable(name)
                if self.facts.var(name).is_some() && !self.problems.is_empty() =>
            {
                return;
            }
            Origin::Variable(name) => format!(": {name} is not set"),
            _ => format!(": it should come from {place}"),
        };
        let hint = match self.platform.platform {
            Some(_) => format!("pass {flag}, or --platform none to run this node alone"),
            None => format!("pass {flag}"),
        };
        self.problems.advise(format!("{what} is unknown{why}"), hint);
    }
}
