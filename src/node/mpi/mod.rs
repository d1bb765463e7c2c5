//! The MPI launcher. mpirun starts a shim for each rank, and the shim has its own node's supervisor
//! start the real one. So a rank is signalled, logged and waited for as under any other launcher.

mod command;
mod shim;
pub mod variables;

use std::io::ErrorKind::TimedOut;
use std::time::Duration;

pub use self::command::{Flavour, Layout};
pub use self::shim::{LOST_PEER, PMI_FD, abandoned, aborted_with, placement, run as run_shim};
use super::process::environment::Environment;
use super::process::off_loop;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::os::runner;

const VERSION_DEADLINE: Duration = Duration::from_secs(60);

pub struct Mpirun {
    /// A bare name: given a path, Open MPI would look for its daemon beside it on every node.
    pub program: &'static str,
    pub flavour: Flavour,
}

impl Mpirun {
    pub async fn find(env: &Environment) -> Result<Self> {
        for program in ["mpirun", "mpiexec"] {
            if off_loop::program(env, program).await?.is_some() {
                return Self::identify(program, env).await;
            }
        }
        let missing = "the MPI launcher needs `mpirun`, which is not on PATH";
        Err(Error::new(ErrorKind::CommandNotFound, missing)
            .hint("install Open MPI or MPICH in the image, or use --launcher process"))
    }

    async fn identify(program: &'static str, env: &Environment) -> Result<Self> {
        let doing = format!("running `{program} --version`");
        let mut version = runner::command(program, env.iter());
        version.arg("--version");
        let output = match off_loop::helper_output(version, VERSION_DEADLINE).await {
            Err(late) if late.kind() == TimedOut => Err(late).or_infrastructure(&doing),
            output => output.or_error(ErrorKind::NotExecutable, &doing),
        }?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let flavour = Flavour::from_version(&text).ok_or_else(|| {
            let said = text.lines().next().unwrap_or_default();
            Error::settings(format!("`{program}` is no MPI that trainit knows; it says: {said}"))
                .hint(
                    "use Open MPI, MPICH or Intel MPI, or call it yourself under --launcher leader",
                )
        })?;
        Ok(Self { program, flavour })
    }
}
