//! PyTorch, beside real torchrun and under every platform.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::fixtures::{self, Fixture, Texts};
use crate::support::{Process, Rig, free_ports, need, repo};
use crate::{DEADLINE, assert_trained_together, in_examples, run};

#[test]
fn ddp_trains_on_two_nodes() {
    let torch = need("torch");
    let finished = run(&mut in_examples(&torch, "local -n 2 -- python torch_ddp.py"));
    assert_trained_together(&finished.assert_success().stdout, 2);
}

#[test]
#[ignore = "heavy: six processes import PyTorch"]
fn torchrun_as_the_command_needs_no_options() {
    let torch = need("torch");
    let job = "local -n 2 --nproc-per-node 2 -- torchrun torch_ddp.py";
    assert_trained_together(&run(&mut in_examples(&torch, job)).assert_success().stdout, 4);
}

/// Every rank's variables, when `launcher(node)` starts two ranks on node 0 and three on node 1.
fn variables_under(launcher: impl Fn(u32, u32) -> Command) -> Vec<Texts> {
    let folder = tempfile::tempdir().unwrap();
    let nodes = [(0, 2), (1, 3)].map(|(node, procs)| {
        let mut command = launcher(node, procs);
        // Without a locale, Python sets one for its children.
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("LC_ALL", "C.UTF-8")
            .current_dir(folder.path());
        Process::spawn(command.args(["sh", "-c", "env > $RANK"])).deadline(DEADLINE)
    });
    for node in &nodes {
        node.wait().assert_success();
    }
    let read = |rank: u32| -> Texts {
        let text = std::fs::read_to_string(folder.path().join(rank.to_string())).unwrap();
        text.lines()
            .filter_map(|line| line.split_once('='))
            .map(|(k, v)| (k.into(), v.into()))
            .collect()
    };
    (0..5).map(read).collect()
}

#[test]
fn the_variables_are_torchruns() {
    let torch = need("torch");
    let port = free_ports(2);
    let command = |program: &Path, args: String| {
        let mut command = Command::new(program);
        command.args(args.split(' '));
        command
    };
    let theirs = variables_under(|node, procs| {
        let cluster =
            format!("--nnodes=2 --master-addr=127.0.0.1 --master-port={port} --no-python");
        command(
            &torch.join("bin/torchrun"),
            format!("--node-rank={node} --nproc-per-node={procs} {cluster}"),
        )
    });
    let ours = variables_under(|node, procs| {
        let cluster =
            format!("--hosts=127.0.0.1,127.0.0.1 --base-port={port} --gang-port={} --", port + 1);
        command(
            crate::support::binary(),
            format!("--node-rank={node} --nproc-per-node={procs} {cluster}"),
        )
    });

    let differences = BTreeMap::from([
        ("TORCHELASTIC_USE_AGENT_STORE", "rank 0 hosts the store"),
        ("TORCHELASTIC_ERROR_FILE", "each has its own folder"),
        ("OMP_NUM_THREADS", "a fair share of this machine's CPUs, where torchrun says 1"),
    ]);
    // The second is an option of torchrun's own agent, which its ranks merely inherit.
    let not_for_ranks = ["PWD", "TORCHELASTIC_SIGNALS_TO_HANDLE"];
    for (theirs, ours) in theirs.iter().zip(&ours) {
        for (name, value) in
            theirs.iter().filter(|(name, _)| !not_for_ranks.contains(&name.as_str()))
        {
            assert!(ours.contains_key(name), "torchrun sets {name}={value}");
            if !differences.contains_key(name.as_str()) {
                assert_eq!(&ours[name], value, "{name}");
            }
        }
    }
}

#[test]
#[ignore = "heavy: a PyTorch job in containers for each platform"]
fn one_script_trains_under_every_platforms_variables() {
    let (torch, rig) = (need("torch"), Rig::new("image-base"));
    // The containers cannot write Python's byte code, and would each compile PyTorch anew.
    run(in_examples(&torch, "--framework torch --base-port")
        .arg(free_ports(1).to_string())
        .args(["python", "torch_ddp.py"]))
    .assert_success();
    for name in fixtures::names() {
        let job = Fixture::load(&name, |dns| rig.address(dns).to_string());
        if job.platform != name && name != "slurm-tasks" {
            continue;
        }
        let nodes = job.start(&rig, |_, spec| {
            let spec = spec.with_prefix(&torch).mount(repo("examples/frameworks"), "/code");
            spec.args(["--", "python", "/code/torch_ddp.py"])
        });
        // Longer than one wait's usual deadline, as containers get little CPU on a busy machine.
        let began = Instant::now();
        while nodes.iter().any(|node| node.is_running()) && began.elapsed() < DEADLINE {
            std::thread::sleep(Duration::from_millis(200));
        }
        eprintln!("{name} has ended");
        let stdout: String =
            nodes.iter().map(|node| node.wait().assert_success().stdout.clone()).collect();
        assert_trained_together(&stdout, job.nodes.len());
    }
}
