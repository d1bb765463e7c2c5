//! Keeps the event loop away from users' paths. `PATH` and the working directory may lie on a
//! slow volume, and a loop that waited for it would miss its heartbeats and look dead.

use std::io;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use super::environment::Environment;
use crate::base::error::{Context, Result};
use crate::node::logs::volume::Task;
use crate::os::runner;

const READ_DEADLINE: Duration = Duration::from_secs(60);

/// For work that may start a program. It goes on if the caller stops waiting.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    Ok(tokio::task::spawn_blocking(work).await?)
}

pub async fn helper_output(command: Command, deadline: Duration) -> io::Result<Output> {
    // The runner's own deadline does not cover starting the program.
    let output = run(move || runner::blocking_output(command, deadline));
    tokio::time::timeout(deadline, output).await??
}

/// For work that only reads, under the rules of `Task::start`.
pub async fn read<T: Send + 'static>(
    doing: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    Task::start(work).within(READ_DEADLINE).await.or_infrastructure(doing)
}

/// The first program of that name on the `PATH` of `env`. Later folders are not touched.
pub async fn program(env: &Environment, name: &str) -> Result<Option<PathBuf>> {
    let (env, wanted) = (env.clone(), name.to_owned());
    read(&format!("looking for {name} on PATH"), move || env.programs(&wanted).next()).await
}
