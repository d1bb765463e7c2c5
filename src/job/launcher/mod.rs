//! trainit's launchers: who starts the ranks, and where the user's command runs.

mod rules;

use std::fmt;

use self::rules::Rules;
pub use self::rules::StartedBy;

/// Declares each launcher's module, whose name is its word in `--launcher`.
macro_rules! launchers {
    ($($name:ident => $module:ident::$rules:ident,)*) => {
        $(mod $module;)*

        impl Launcher {
            $(pub const $name: Self = Self { name: stringify!($module), rules: &$module::$rules };)*
            const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

launchers! {
    PROCESS => process::Process,
    NODE => node::Node,
    MPI => mpi::Mpi,
    LEADER => leader::Leader,
}

#[derive(Clone, Copy)]
pub struct Launcher {
    pub name: &'static str,
    rules: &'static dyn Rules,
}

impl Launcher {
    pub fn is(self, started_by: StartedBy) -> bool {
        self.ranks_started_by() == started_by
    }

    /// Whether the command runs on every node, and starts the ranks of that node alone.
    pub fn runs_once_a_node(self) -> bool {
        self.is(StartedBy::Command) && !self.needs_remote_shell()
    }
}

impl std::ops::Deref for Launcher {
    type Target = dyn Rules;

    fn deref(&self) -> &Self::Target {
        self.rules
    }
}

impl fmt::Debug for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl clap::ValueEnum for Launcher {
    fn value_variants<'a>() -> &'a [Self] {
        Self::ALL
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.name.into())
    }
}
