//! Logs where a stalled job's processes are, before they are stopped.

use std::io::ErrorKind::TimedOut;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;

use super::step::{Node, Step};
use crate::base::outcome::{Cause, Failure};
use crate::node::process::environment::Environment;
use crate::node::process::off_loop;
use crate::os::init::tree::Entry;
use crate::os::runner;

/// py-spy pauses the process it reads, and can itself hang on one that is stuck in a driver.
const STACK_DEADLINE: Duration = Duration::from_secs(5);
const MAX_PROCESSES: usize = 64;

pub struct ReportStall;

#[async_trait(?Send)]
impl Step for ReportStall {
    async fn before_halt(&self, node: &Node, because: &Failure) {
        if because.cause == Cause::Stalled {
            log(&node.spawner.tree.workers(), &Environment::inherited(&node.job.facts)).await;
        }
    }
}

async fn log(workers: &[Entry], env: &Environment) {
    // The stall may be that of a volume on PATH.
    let found = tokio::time::timeout(STACK_DEADLINE, off_loop::program(env, "py-spy")).await;
    let py_spy = found.into_iter().flatten().flatten().next();
    let accounts =
        workers.iter().take(MAX_PROCESSES).map(|worker| describe(worker, py_spy.as_deref(), env));
    for account in join_all(accounts).await {
        tracing::warn!("stalled: {account}");
    }
    if py_spy.is_none() && workers.iter().any(is_python) {
        tracing::info!("with py-spy in the image, a stall also shows each Python stack");
    }
}

fn is_python(process: &Entry) -> bool {
    process.arguments().first().is_some_and(|program| program.contains("python"))
}

async fn describe(process: &Entry, py_spy: Option<&Path>, env: &Environment) -> String {
    let state = match process.state {
        'R' => "running",
        'D' => "blocked in the kernel",
        'T' | 't' => "suspended",
        _ => "sleeping",
    };
    let place = process.waiting_in().map(|function| format!(" in {function}")).unwrap_or_default();
    let mut account = format!("process {} ({}) is {state}{place}", process.pid, process.name);
    if let Some(py_spy) = py_spy.filter(|_| is_python(process)) {
        let mut dump = runner::command(py_spy, env.iter());
        dump.args(["dump", "--pid", &process.pid.to_string()]);
        let stack = match off_loop::helper_output(dump, STACK_DEADLINE).await {
            Ok(output) => String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
            Err(error) if error.kind() == TimedOut => "py-spy did not answer".to_owned(),
            Err(error) => format!("py-spy failed: {error}"),
        };
        // Its first line repeats the command line, which may hold a secret.
        let lines = stack.lines().filter(|line| !line.is_empty() && !line.starts_with("Process "));
        account.extend(lines.map(|line| format!("\n  | {line}")));
    }
    account
}
