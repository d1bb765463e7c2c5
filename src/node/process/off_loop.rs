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

const SEARCH_DEADLINE: Duration = Duration::from_secs(60);

/// For work that may start a program. It goes on if the caller stops waiting.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    Ok(tokio::task::spawn_blocking(work).await?)
}

pub async fn helper_output(command: Command, deadline: Duration) -> io::Result<Output> {
    // The runner's own deadline does not cover starting the program.
    let output = run(move || runner::blocking_output(command, deadline));
    tokio::time::timeout(deadline, output).await??
}

/// Every program of that name on the `PATH` of `env`, in order.
pub async fn programs(env: &Environment, name: &str) -> Result<Vec<PathBuf>> {
    let (env, wanted) = (env.clone(), name.to_owned());
    let search = Task::start(move || env.programs(&wanted).collect());
    search.within(SEARCH_DEADLINE).await.or_infrastructure(format!("looking for {name} on PATH"))
}
