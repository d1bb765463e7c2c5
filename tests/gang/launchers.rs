//! Launchers that the command hides, ranks that never meet, and nodes of another job.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::{Process, free_ports, need, path_with, trainit, wait_until, write_program};
use crate::{Job, all_end};

/// A launcher that shows its arguments, and then stays for as long as `$STAY` says.
fn fake(job: &Job, name: &str) {
    std::fs::create_dir_all(job.dir.path().join("bin")).unwrap();
    let text = "#!/bin/sh\necho \"$PET_NODE_RANK/$PET_NNODES*$PET_NPROC_PER_NODE: $*\"\n\
                sleep ${STAY:-0}\n";
    write_program(&job.dir.path().join("bin").join(name), text, 0o755);
}

fn start(job: &Job, prefix: &Path) -> Vec<Process> {
    (0..2).map(|rank| job.start_with(rank, |node| node.env("PATH", path_with(prefix)))).collect()
}

#[test]
fn a_hidden_launcher_is_given_the_job() {
    for (options, name, script, expected) in [
        ("", "torchrun", "true && torchrun t.py", "1/2*1: t.py"),
        ("--nproc-per-node 3", "torchrun", "true && torchrun t.py", "1/2*3: t.py"),
        ("", "torchrun", "torchrun t.py; torchrun --standalone e.py", "0/1*1: --standalone e.py"),
        // Nothing shows this one before it runs, so each rank is a node to it.
        ("--nproc-per-node 2", "torchrun", "x=torch; ${x}run t.py", "3/4*1: t.py"),
        ("", "accelerate", "cd . && accelerate launch t.py", "--num_machines 2 --machine_rank 1"),
        ("--nproc-per-node 2", "deepspeed", "true; deepspeed t.py", "--no_ssh --node_rank 1"),
    ] {
        let job = Job::new(2, options, script);
        fake(&job, name);
        all_end(&start(&job, job.dir.path()), 0, "")[1].assert_stdout_has(expected);
    }
}

#[test]
fn deepspeed_can_read_its_hostfile_after_dropping_root() {
    let job = Job::new(2, "--nproc-per-node 2", "");
    let show = "#!/bin/sh\ncat \"$2\"\n";
    write_program(&job.dir.path().join("deepspeed"), show, 0o755);
    std::fs::set_permissions(&job.dir, PermissionsExt::from_mode(0o755)).unwrap();
    let as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    let wrapper = if nix::unistd::geteuid().is_root() { &as_nobody[..] } else { &[] };
    let nodes = [0, 1].map(|rank| {
        Process::spawn(job.node(rank).arg("--").args(wrapper).args(["./deepspeed", "t.py"]))
    });
    all_end(&nodes, 0, "")[1].assert_stdout_has("node0 slots=2").assert_stdout_has("node1 slots=2");
}

#[test]
fn a_script_that_arrives_with_the_data_is_read_too() {
    let job = Job::new(2, "--nproc-per-node 2 --data code=source", "sh code/run.sh");
    fake(&job, "torchrun");
    std::fs::create_dir(job.dir.path().join("source")).unwrap();
    std::fs::write(job.dir.path().join("source/run.sh"), "torchrun t.py\n").unwrap();
    let start = |rank| job.start_with(rank, |node| node.env("PATH", path_with(job.dir.path())));
    let first = start(0);
    // The second finds it there from its start.
    wait_until("the script is staged", || job.dir.path().join("code/run.sh").exists());
    let ended = all_end(&[first, start(1)], 0, "");
    ended[0].assert_stdout_has("0/2*2: t.py");
    ended[1].assert_stdout_has("1/2*2: t.py");
}

#[test]
fn a_hidden_launcher_that_would_run_copies_ends_the_job() {
    for (name, script, why) in [
        ("torchrun", "true; torchrun --standalone t.py", "is given `--standalone`"),
        ("torchrun", "STAY=600 bin/torchrun --standalone t.py", "is given `--standalone`"),
        ("torchrun", "STAY=600 torchrun --node-rank 0 t.py", "but this is node 1"),
        ("accelerate", "STAY=600 bin/accelerate launch t.py", "without `--num_machines 2"),
        ("deepspeed", "STAY=600 bin/deepspeed t.py", "--no_ssh"),
        ("mpirun", "true; mpirun python t.py", "pass --launcher leader"),
        ("mpirun", "mpirun --version; mpirun python t.py", "pass --launcher leader"),
        ("horovodrun", "STAY=600 bin/horovodrun -np 2 python t.py", "pass --launcher leader"),
    ] {
        let job = Job::new(2, "", script);
        fake(&job, name);
        all_end(&start(&job, job.dir.path()), 2, why);
    }
}

#[test]
fn a_flag_that_is_wrong_on_one_node_ends_all() {
    let job = Job::new(2, "", "");
    fake(&job, "torchrun");
    let nodes = [0, 1].map(|rank| {
        let mut node = job.node(rank);
        node.env("PATH", path_with(job.dir.path())).env("STAY", "600");
        Process::spawn(node.args(["--", "torchrun", "--node-rank=0", "t.py"]))
    });
    all_end(&nodes, 2, "but this is node 1");
}

#[test]
fn a_script_that_starts_its_own_ranks_is_not_told_of_slurms_tasks() {
    for (launcher, expected) in [("node", "tasks: none"), ("process", "tasks: 1")] {
        let mut node = trainit();
        node.env("SLURM_NTASKS", "1").args(["--launcher", launcher, "--nproc-per-node", "2"]);
        let ended =
            Process::spawn(node.args(["sh", "-c", "echo tasks: ${SLURM_NTASKS:-none}"])).wait();
        ended.assert_success().assert_stdout_has(expected);
    }
}

const MPI_RANK: &str =
    "echo rank ${OMPI_COMM_WORLD_RANK:-$PMI_RANK} of ${OMPI_COMM_WORLD_SIZE:-$PMI_SIZE}";

fn bare_mpirun_spans_the_nodes(recipe: &str) {
    let mpi = need(recipe);
    for command in [&["mpirun", "sh", "rank.sh"][..], &["sh", "-c", "true; mpirun sh rank.sh"]] {
        let hidden = if command[0] == "sh" { "--launcher leader" } else { "" };
        let job = Job::new(2, &format!("--nproc-per-node 2 {hidden}"), "");
        // Only the second node has this variable. Open MPI 5 can hang after ranks that end at once.
        std::fs::write(
            job.dir.path().join("rank.sh"),
            format!("{MPI_RANK} ${{MASTER_PORT:+$SECOND}}; sleep 1"),
        )
        .unwrap();
        let nodes = [0, 1].map(|rank| {
            let mut node = job.node(rank);
            node.envs((rank == 1).then_some(("SECOND", "there"))).env("PATH", path_with(&mpi));
            Process::spawn(node.arg("--").args(command))
        });
        let ended = all_end(&nodes, 0, "");
        for line in ["rank 0 of 4\n", "rank 1 of 4\n", "rank 2 of 4 there", "rank 3 of 4 there"] {
            ended[0].assert_stdout_has(line);
        }
    }
}

#[test]
fn bare_open_mpi_4_spans_the_nodes() {
    bare_mpirun_spans_the_nodes("openmpi");
}

#[test]
fn bare_open_mpi_5_spans_the_nodes() {
    bare_mpirun_spans_the_nodes("openmpi5");
}

#[test]
fn bare_mpich_spans_the_nodes() {
    bare_mpirun_spans_the_nodes("mpich");
}

#[test]
fn ranks_that_never_meet_are_called_copies() {
    let alone = Job::new(2, "--nproc-per-node 2", "true");
    all_end(&alone.start_all(), 0, "")[0]
        .assert_stderr_has("no rank ever opened the rendezvous port")
        .assert_stderr_has("these 4 ranks were independent copies");

    let meet = "import os, socket as s; at = '127.0.0.1', int(os.environ['MASTER_PORT']); \
                door = s.create_server(at); s.create_connection(at); door.accept()[0].close()";
    let together = Job::new(2, "", &format!("[ $RANK != 0 ] || python3 -c \"{meet}\""));
    all_end(&together.start_all(), 0, "")[0].assert_lacks("copies");
    all_end(&Job::new(2, "--framework none", "true").start_all(), 0, "")[0].assert_lacks("copies");
}

#[test]
fn a_node_that_runs_another_script_is_turned_away() {
    let (dir, port) = (tempfile::tempdir().unwrap(), free_ports(2));
    for name in ["a.py", "b.py"] {
        std::fs::write(dir.path().join(name), format!("print('ran {name}')")).unwrap();
    }
    let node = |rank: u32, more: &str| {
        let cluster = format!("--leader 127.0.0.1:{} --gang-port {port} --nnodes 2", port + 1);
        let args = format!("{cluster} --node-rank {rank} {more}");
        Process::spawn(trainit().current_dir(&dir).args(args.split_whitespace()))
    };
    let leader = node(0, "-- python3 a.py --lr 1");
    for stranger in
        ["python3 b.py", "python3 -m cProfile b.py", "python3 -m a", "cat a.py", "torchrun b.py"]
    {
        let ended = node(1, &format!("--launcher process -- {stranger}")).wait();
        ended.assert_code(2);
        ended.assert_stderr_has("different programs or scripts").assert_lacks("ran ");
    }
    let own = node(1, &format!("-- python3 -u {}/a.py --lr 2", dir.path().display()));
    all_end(&[leader, own], 0, "");
    let shell = |rank, module| {
        let cluster = format!("--leader 127.0.0.1:{} --gang-port {port} --nnodes 2", port + 1);
        let mut node = trainit();
        node.current_dir(&dir).args(format!("{cluster} --node-rank {rank}").split(' '));
        Process::spawn(node.args(["sh", "-c", &format!("python3 -m {module} -c x")]))
    };
    let leader = shell(0, "a");
    shell(1, "b").wait().assert_code(2).assert_stderr_has("different programs or scripts");
    all_end(&[leader, shell(1, "a")], 0, "");
    let named = [node(0, "--job-id j -- python3 a.py"), node(1, "--job-id j -- python3 b.py")];
    all_end(&named, 0, "")[1].assert_stdout_has("ran b.py");
}
