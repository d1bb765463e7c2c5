//! Transformers, Accelerate, Lightning and DeepSpeed on two nodes, plainly and through their launchers.

use std::collections::BTreeSet;
use std::path::Path;

use nix::sys::signal::Signal;

use crate::DEADLINE;
use crate::support::{Process, free_ports, need, path_with, repo, trainit};

/// Trains on two nodes of `procs` ranks until one node is stopped. `SCRIPT` in `command` stands for
/// the example, and `saved` is a file that its checkpoint has.
fn trains_and_saves(procs: usize, command: &str, example: &str, saved: &str) {
    let trainers = need("trainers");
    let (dir, port) = (tempfile::tempdir().unwrap(), free_ports(2));
    let script = format!("{} --until-stopped", repo("examples/frameworks").join(example).display());
    let cluster =
        format!("--hosts 127.0.0.1,127.0.0.1 --gang-port {port} --base-port {}", port + 1);
    let nodes = [0, 1].map(|rank| {
        let args = format!("{cluster} --node-rank {rank} --nproc-per-node {procs} {command}");
        let mut node = trainit();
        node.args(shlex::split(&args.replace("SCRIPT", &script)).unwrap()).current_dir(&dir);
        node.env("PATH", path_with(&trainers))
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", dir.path());
        // DeepSpeed compiles an operator at its first run.
        node.env("TORCH_EXTENSIONS_DIR", trainers.join("extensions"));
        Process::spawn(&mut node).deadline(DEADLINE)
    });
    nodes.iter().for_each(|node| drop(node.wait_for_count("] training", procs)));
    nodes[1].signal(Signal::SIGTERM);
    let ended = nodes.map(|node| node.wait());
    let stdout: String = ended.iter().map(|node| node.assert_code(143).stdout.clone()).collect();
    ended[0].assert_lacks("were independent copies");
    let size = 2 * procs;
    let weights_of = |rank| {
        let label = format!("rank {rank} of {size}: weights ");
        let (_, rest) =
            stdout.split_once(&label).unwrap_or_else(|| panic!("no {label:?}:\n{stdout}"));
        rest.lines().next().unwrap().to_owned()
    };
    assert_eq!((0..size).map(weights_of).collect::<BTreeSet<_>>().len(), 1, "{stdout}");
    assert!(has_file(&dir.path().join("checkpoint"), saved), "no {saved}:\n{stdout}");
}

fn has_file(path: &Path, name: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| has_file(&entry.unwrap().path(), name)),
        Err(_) => path.ends_with(name) && path.metadata().is_ok_and(|file| file.len() > 0),
    }
}

macro_rules! cases {
    ($($name:ident: $procs:literal, $command:literal, $example:expr;)*) => {$(
        #[test]
        #[ignore = "heavy: several processes import a large framework"]
        fn $name() {
            trains_and_saves($procs, $command, $example.0, $example.1);
        }
    )*};
}

const TRANSFORMERS: (&str, &str) = ("hf_trainer.py", "trainer_state.json");
const ACCELERATE: (&str, &str) = ("accelerate_loop.py", "random_states_1.pkl");
const LIGHTNING: (&str, &str) = ("lightning_module.py", "on_exception.ckpt");
const DEEPSPEED: (&str, &str) = ("deepspeed_zero.py", "zero_pp_rank_1_mp_rank_00_optim_states.pt");

cases! {
    transformers_as_a_script: 1, "-- python SCRIPT", TRANSFORMERS;
    transformers_through_torchrun_behind_a_shell: 2, "-- bash -c 'torchrun SCRIPT 2>&1 | tee -a log'", TRANSFORMERS;
    transformers_through_accelerate_behind_a_shell: 1, "-- bash -c 'cd . && accelerate launch SCRIPT'", TRANSFORMERS;
    accelerate_as_a_script: 2, "-- python SCRIPT", ACCELERATE;
    accelerate_through_its_launcher: 2, "-- accelerate launch SCRIPT", ACCELERATE;
    lightning_as_a_script: 2, "-- python SCRIPT", LIGHTNING;
    lightning_as_its_own_launcher: 2, "--launcher node -- python SCRIPT", LIGHTNING;
    deepspeed_as_a_script: 1, "-- python SCRIPT", DEEPSPEED;
    deepspeed_through_its_launcher: 2, "-- deepspeed SCRIPT", DEEPSPEED;
}
