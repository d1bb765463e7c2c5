//! Jobs of several nodes on loopback, each node a real trainit. tests/containers has the faults
//! that need separate machines.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)] // tests/data uses all of it.
#[path = "../data/servers.rs"]
mod servers;

mod addresses;
mod blips;
mod downloads;
mod elastic;
mod endings;
mod fuzzing;
mod launchers;
mod logs;
mod preload;
mod remote;
mod restarts;
mod secrets;
mod stops;
mod trust;
mod uploads;
mod volumes;

use std::process::Command;

use support::{Finished, Process, free_ports, trainit};

/// Ranks that say `up RANK` and then wait, without ever delaying a trap.
const IDLE: &str = "echo up $RANK; while :; do sleep 0.05; done";

struct Job {
    hosts: String,
    port: u16,
    options: Vec<String>,
    script: String,
    dir: tempfile::TempDir,
}

impl Job {
    fn new(nodes: usize, options: &str, script: &str) -> Self {
        Self {
            hosts: (1..=nodes).map(|node| format!("127.0.0.{node}")).collect::<Vec<_>>().join(","),
            port: free_ports(2),
            options: options.split_whitespace().map(String::from).collect(),
            script: script.to_owned(),
            dir: tempfile::tempdir().unwrap(),
        }
    }

    /// A node's command line up to, but not including, the command.
    fn node(&self, rank: usize) -> Command {
        let mut command = trainit();
        command.current_dir(&self.dir).env("NODE", rank.to_string());
        command.args(["--hosts", &self.hosts, "--node-rank", &rank.to_string()]);
        command.args([
            "--gang-port",
            &self.port.to_string(),
            "--base-port",
            &(self.port + 1).to_string(),
        ]);
        command.args(&self.options);
        command
    }

    fn start_with(
        &self,
        rank: usize,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Process {
        Process::spawn(adjust(&mut self.node(rank)).args(["--", "sh", "-c", &self.script]))
    }

    fn start(&self, rank: usize) -> Process {
        self.start_with(rank, |command| command)
    }

    fn start_all(&self) -> Vec<Process> {
        (0..self.hosts.split(',').count()).map(|rank| self.start(rank)).collect()
    }
}

#[track_caller]
fn all_end(nodes: &[Process], code: i32, saying: &str) -> Vec<Finished> {
    let ended: Vec<_> = nodes.iter().map(Process::wait).collect();
    for node in &ended {
        node.assert_code(code).assert_stderr_has(saying);
    }
    ended
}
