//! The variables that each framework reads, worked out from the roster alone.

mod context;
mod layout;

pub use self::context::{Context, Given, IsSet, Out, Scope, Tuning};
pub use self::layout::{Layout, Task, endpoint, joined};
use crate::base::error::Result;
use crate::base::sourced::Vars;

/// Declares each framework's module, and its name in `--framework`.
macro_rules! frameworks {
    ($($variant:ident => $module:ident $(or $alias:literal)?,)*) => {
        $(mod $module;)*

        #[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
        pub enum Framework {
            $($(#[value(alias = $alias)])? $variant,)*
        }

        impl Framework {
            pub fn set_vars(self, context: &Context, vars: &mut Vars) -> Result<()> {
                let out = |vars, origin| Out { vars, origin, given: context.given };
                match self {
                    $(Self::$variant => $module::set_vars(context, &mut out(vars, stringify!($module))),)*
                }
            }
        }
    };
}

frameworks! {
    Torch => torch or "pytorch",
    Jax => jax,
    Tensorflow => tensorflow or "tf",
    Paddle => paddle or "paddlepaddle",
}
