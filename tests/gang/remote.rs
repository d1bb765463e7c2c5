//! The `mpi`, `leader` and `node` launchers, with each MPI and each remote shell.

use std::path::Path;

use crate::support::{Process, Signal, need, path_with, repo};
use crate::{Job, all_end};

const VALUE: &str = "a 'b' \"c\" $d\n[e]";

fn start_mpi(job: &Job, mpi: &Path, mode: &str) -> Vec<Process> {
    let start = |rank| {
        let mut node = job.node(rank);
        node.env("PATH", path_with(mpi)).env("ODD-NAME", VALUE).args([
            "--launcher",
            "mpi",
            "--nproc-per-node",
            "2",
        ]);
        node.args(["--run-dir", "run dir", "--", "python3"]).arg(repo("tests/gang/mpi_rank.py"));
        Process::spawn(node.args([mode, "%{rank}", VALUE]))
    };
    vec![start(0), start(1)]
}

fn mpi_ends_truly(flavour: &str, shell: &str) {
    let (mpi, _) = (need(flavour), need("openssh"));
    let job = Job::new(2, &format!("--remote-shell {shell}"), "");

    let ended = all_end(&start_mpi(&job, &mpi, "succeed"), 0, "");
    ended[0].assert_stderr_has(if shell == "sshd" { "through sshd" } else { "control channel" });
    ended[1].assert_stdout_has(":3] sum 6, node 1, 2 on this machine");

    for mode in ["exit", "abort"] {
        all_end(&start_mpi(&job, &mpi, mode), 3, "error: rank 3 on 127.0.0.2 ");
    }

    // A rank that leaves with 0 in mid-job fails it; each MPI has its own code for that.
    let nodes = start_mpi(&job, &mpi, "vanish");
    all_end(&nodes, nodes[0].wait().code, "trainit: error: ");

    let nodes = start_mpi(&job, &mpi, "checkpoint");
    nodes.iter().for_each(|node| drop(node.wait_for_count("training", 2)));
    nodes[0].signal(Signal::SIGUSR1);
    nodes.iter().for_each(|node| drop(node.wait_for_count("warned", 2)));
    let processes: Vec<_> = nodes.iter().flat_map(Process::descendants).collect();
    nodes[1].signal(Signal::SIGTERM);
    for node in all_end(&nodes, 143, "stopped by SIGTERM") {
        assert_eq!(node.stdout.matches("saved after 1 signal").count(), 2, "{node}");
    }
    assert!(processes.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()));
    let mut left = std::fs::read_dir(job.dir.path().join("run dir")).unwrap().flatten();
    assert!(left.all(|entry| !entry.file_name().to_string_lossy().starts_with("trainit-")));
}

#[test]
fn open_mpi_4_over_sshd() {
    mpi_ends_truly("openmpi", "sshd");
}

#[test]
fn open_mpi_5_over_the_control_channel() {
    mpi_ends_truly("openmpi5", "builtin");
}

#[test]
fn mpich_over_sshd() {
    mpi_ends_truly("mpich", "sshd");
}

#[test]
fn a_rank_that_is_slow_to_exit_after_mpi_abort_is_still_the_cause() {
    let job = Job::new(2, "--remote-shell builtin", "");
    let nodes = start_mpi(&job, &need("mpich"), "abort-and-linger");
    all_end(&nodes, 3, "error: rank 3 on 127.0.0.2 called MPI_Abort with code 3");
}

#[test]
fn mpirun_that_is_missing_or_fails_is_named() {
    let mpi = need("openmpi");
    let job = Job::new(2, "--launcher mpi", "true");
    let leader = job.start_with(0, |node| node.env("PATH", "/no/such/folder"));
    all_end(&[leader, job.start(1)], 127, "needs `mpirun`");
    let nodes = [0, 1].map(|rank| {
        job.start_with(rank, |node| node.env("PATH", path_with(&mpi)).arg("--mpi-options=-np 99"))
    });
    all_end(&nodes, 1, "error: mpirun on 127.0.0.1 exited with code 1");
}

#[test]
fn the_users_mpi_options_reach_the_ranks() {
    let mpi = need("openmpi");
    let job = Job::new(2, "--launcher mpi --nproc-per-node 2", "echo $RANK $GREETING $(pwd)");
    let options = "--mpi-options=--map-by node -x GREETING='a b' -wdir /usr";
    let nodes = [0, 1]
        .map(|rank| job.start_with(rank, |node| node.env("PATH", path_with(&mpi)).arg(options)));
    all_end(&nodes, 0, "")[1]
        .assert_stdout_has("] 1 a b /usr\n")
        .assert_stdout_has("] 3 a b /usr\n");
}

#[test]
fn the_death_of_sshd_fails_the_job() {
    let _ = need("openssh");
    let job = Job::new(2, "--launcher leader --remote-shell sshd", "echo up; sleep 600");
    let nodes = job.start_all();
    nodes[0].wait_for("] up");
    let sshd = nodes[1].descendants_named("sshd")[0];
    nix::sys::signal::kill(sshd, Signal::SIGKILL).unwrap();
    all_end(&nodes, 75, "on 127.0.0.2: sshd was killed by SIGKILL");
}

#[test]
fn ssh_reaches_every_node_with_its_streams_and_code() {
    let _ = need("openssh");
    let script = r#"for host in $(cut -d' ' -f1 $TRAINIT_HOSTFILE); do ssh -o BatchMode=yes $host 'echo on $NODE'; done
        ssh -f 127.0.0.2 'exec sleep 600'
        seq 300000 | ssh 127.0.0.2 cat | tail -n 1
        ssh 127.0.0.2 'echo oops >&2; exit 6'"#;
    for shell in ["sshd", "builtin"] {
        let job = Job::new(
            2,
            &format!("--launcher leader --remote-shell {shell} --log-prefix off"),
            script,
        );
        let ended = all_end(&job.start_all(), 6, "  | oops");
        assert_eq!(ended[0].stdout, "on 0\non 1\n300000\n");
    }
}

#[test]
fn a_stop_reaches_the_ranks_of_the_users_own_mpirun_and_spares_it() {
    let (mpi, _) = (need("openmpi"), need("openssh"));
    // Open MPI would use every interface, and hang if another test removed one of them.
    let script = format!(
        "exec mpirun --allow-run-as-root --hostfile $TRAINIT_HOSTFILE --bind-to none \
         --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo python3 {} outlast",
        repo("tests/gang/mpi_rank.py").display()
    );
    let job = Job::new(2, "--launcher leader", &script);
    let nodes = [0, 1].map(|rank| job.start_with(rank, |node| node.env("PATH", path_with(&mpi))));
    nodes[0].wait_for_count("training", 2);
    nodes[0].signal(Signal::SIGTERM);
    let ended = all_end(&nodes, 143, "stopped by SIGTERM");
    assert_eq!(ended[0].stdout.matches("saved after 1 signal").count(), 2, "{}", ended[0]);
}

#[test]
#[ignore = "heavy: installs PyTorch"]
fn a_stop_reaches_torchruns_ranks_once() {
    let torch = need("torch");
    // On one node trainit cannot know how many ranks torchrun will start.
    let mut alone = crate::support::trainit();
    alone.env("PATH", path_with(&torch)).args(["torchrun", "--standalone", "--nproc-per-node=2"]);
    let alone = Process::spawn(alone.arg(repo("tests/gang/mpi_rank.py")).arg("without-mpi"));
    alone.wait_for_count("training", 2);
    alone.signal(Signal::SIGTERM);
    assert_eq!(alone.wait().assert_code(143).stdout.matches("saved after 1 signal").count(), 2);

    let job = Job::new(2, "--nproc-per-node 2", "");
    let nodes = [0, 1].map(|rank| {
        let mut node = job.node(rank);
        node.env("PATH", path_with(&torch)).args(["--", "torchrun"]);
        Process::spawn(node.arg(repo("tests/gang/mpi_rank.py")).arg("without-mpi"))
    });
    nodes.iter().for_each(|node| drop(node.wait_for_count("training", 2)));
    nodes[1].signal(Signal::SIGTERM);
    for node in all_end(&nodes, 143, "stopped by SIGTERM") {
        assert_eq!(node.stdout.matches("saved after 1 signal").count(), 2, "{node}");
    }
}

#[test]
fn nodes_meet_and_log_in_over_ipv6() {
    let _ = need("openssh");
    let script = "ssh $(tail -n 1 $TRAINIT_HOSTFILE | cut -d' ' -f1) 'echo on $NODE'";
    let job = Job {
        hosts: "::1,[::1]".into(),
        ..Job::new(2, "--launcher leader --remote-shell sshd", script)
    };
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        crate::support::cannot_run("an IPv6 loopback is needed");
    }
    all_end(&job.start_all(), 0, "")[0].assert_stdout_has("] on 1\n");

    let mpi = need("openmpi");
    let job = Job { hosts: job.hosts, ..Job::new(2, "", "") };
    all_end(&start_mpi(&job, &mpi, "succeed"), 0, "")[1].assert_stdout_has("sum 6");
}

#[test]
fn mpi_gets_the_interface_that_reached_the_peers_unless_the_user_chose() {
    let mpi = need("openmpi");
    let job = Job::new(2, "--launcher mpi", "echo if=$OMPI_MCA_btl_tcp_if_include.");
    let expect = |variables: &[(&str, &str)], shown: &str| {
        let start = |rank| {
            job.start_with(rank, |node| {
                node.env("PATH", path_with(&mpi))
                    .env("HOME", job.dir.path())
                    .envs(variables.to_vec())
            })
        };
        all_end(&[0, 1].map(start), 0, "")[1].assert_stdout_has(shown);
    };
    let file = job.dir.path().join(".openmpi/mca-params.conf");
    std::fs::create_dir(file.parent().unwrap()).unwrap();
    std::fs::write(&file, "# btl_tcp_if_exclude = docker0\n").unwrap();
    expect(&[], "if=lo.");
    expect(&[("OMPI_MCA_btl_tcp_if_exclude", "docker0")], "if=.");
    std::fs::write(&file, "btl_tcp_if_exclude = docker0\n").unwrap();
    expect(&[], "if=.");
}

#[test]
fn odd_arguments_stay_whole_under_the_node_and_leader_launchers() {
    for launcher in ["node", "leader"] {
        let job = Job::new(2, &format!("--launcher {launcher} --log-prefix off"), "");
        let command = ["--", "printf", "%s|", VALUE, "", "*"];
        let nodes = [0, 1].map(|rank| Process::spawn(job.node(rank).args(command)));
        assert_eq!(all_end(&nodes, 0, "")[0].stdout.trim_end(), format!("{VALUE}||*|"));
    }
}
