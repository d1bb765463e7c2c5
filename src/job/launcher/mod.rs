//! trainit's launchers: who starts the ranks, and where the user's command runs.

mod rules;

pub use self::rules::{Launcher, StartedBy};

/// Declares each launcher's module, and its place among the values of `--launcher`.
macro_rules! launchers {
    ($($name:ident => $module:ident,)*) => {
        $(mod $module;)*

        impl Launcher {
            $(pub const $name: Self = $module::LAUNCHER;)*
            const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

launchers! {
    PROCESS => process,
    NODE => node,
    MPI => mpi,
    LEADER => leader,
}

impl clap::ValueEnum for Launcher {
    fn value_variants<'a>() -> &'a [Self] {
        Self::ALL
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.name.into())
    }
}
