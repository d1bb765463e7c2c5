//! The variables that each framework reads, worked out from the roster alone.

mod context;
mod layout;
mod trainers;

pub use self::context::{Context, Out, Scope};
pub use self::layout::{Layout, Task, endpoint, joined};
use crate::base::error::Result;
use crate::base::sourced::Vars;
use crate::job::settings::Framework;
use crate::job::settings::value::choice_name;

/// Declares each framework's module, and ties it to its variant.
macro_rules! frameworks {
    ($($variant:ident => $module:ident,)*) => {
        $(mod $module;)*

        impl Framework {
            pub fn set_vars(self, context: &Context, vars: &mut Vars) -> Result<()> {
                let mut out = Out { vars, origin: &choice_name(&self), given: context.given };
                match self {
                    $(Self::$variant => $module::set_vars(context, &mut out),)*
                }
            }
        }
    };
}

frameworks! {
    Torch => torch,
    Jax => jax,
    Tensorflow => tensorflow,
    Paddle => paddle,
}
