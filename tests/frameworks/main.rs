//! The examples in `examples/frameworks` and `examples/checkpoints`, trained by the real frameworks.

#[path = "../support/mod.rs"]
mod support;

mod checkpoints;
#[path = "../plan/fixtures.rs"]
mod fixtures;
mod others;
mod torch;
mod trainers;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use support::{Finished, Process, path_with, repo, trainit};

/// A framework's first import compiles all its byte code, which takes minutes on a busy machine.
const DEADLINE: Duration = Duration::from_secs(600);

#[track_caller]
fn run(command: &mut Command) -> Finished {
    Process::spawn(command).deadline(DEADLINE).wait()
}

/// trainit in the examples' folder, with a framework's `python` first on PATH.
fn in_examples(framework: &Path, args: &str) -> Command {
    let mut command = trainit();
    command.env("PATH", path_with(framework)).current_dir(repo("examples/frameworks"));
    command.args(args.split_whitespace());
    command
}

/// Every rank draws its own data, so equal weights show that the gradients were exchanged.
#[track_caller]
fn assert_trained_together(stdout: &str, ranks: usize) {
    let weights_of = |rank| weights(stdout, &format!("rank {rank} of {ranks}: "));
    for rank in 1..ranks {
        assert_eq!(weights_of(rank), weights_of(0), "{stdout}");
    }
    assert_learned(&weights_of(0));
}

#[track_caller]
fn weights(stdout: &str, label: &str) -> Vec<f64> {
    let line = stdout.lines().find(|line| line.contains(label));
    let line = line.unwrap_or_else(|| panic!("no line has {label:?}:\n{stdout}"));
    let numbers = line.split_once("weights ").unwrap().1.split(' ').map(str::parse);
    numbers.collect::<Result<_, _>>().unwrap_or_else(|error| panic!("{error}: {line:?}"))
}

#[track_caller]
fn assert_learned(weights: &[f64]) {
    assert_eq!(weights.len(), 3);
    let close = weights.iter().zip([1.0, -2.0, 3.0]).all(|(got, truth)| (got - truth).abs() < 0.1);
    assert!(close, "{weights:?}");
}
