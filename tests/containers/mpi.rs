//! MPI in images and networks that nobody prepared for it.

use crate::faults::stop_with_rank_0_leaving_at_once;
use crate::job::{Job, LEADER, WORKER, assert_ends, assert_fails};
use crate::support::{Node, NodeSpec, Rig, Signal, need, repo};

fn locked_down(node: NodeSpec) -> NodeSpec {
    let powers = ["--user=12345:54321", "--cap-drop=ALL", "--security-opt=no-new-privileges"];
    node.options(powers).options(["--read-only", "--tmpfs=/tmp"])
}

#[test]
fn it_needs_no_ssh_no_known_user_no_writable_root_and_no_capabilities() {
    let job = Job::new("mpi", "image-mpi-no-ssh");
    let nodes = job.train(|job, name| locked_down(job.node(name)));
    nodes[1].exec(["sh", "-c", "command -v ssh || command -v sshd"]).assert_code(127);
    job.assert_succeeds(&nodes);
}

/// Docker always mounts /dev/shm, so that is the one place left to write.
#[test]
fn it_needs_no_writable_tmp() {
    let job = Job::new("mpi", "image-mpi");
    let options = ["--user=12345", "--cap-drop=ALL", "--read-only"];
    job.assert_succeeds(&job.train(|job, name| job.node(name).options(options)));
}

/// Root's sshd cannot work without capabilities, though it is there and starts.
#[test]
fn an_sshd_that_cannot_log_anyone_in_is_passed_over() {
    let job = Job::new("mpi", "image-mpi");
    job.assert_succeeds(&job.train(|job, name| job.node(name).option("--cap-drop=ALL")));
}

#[test]
fn insisting_on_a_missing_sshd_fails_at_once_and_names_it() {
    let job = Job::new("mpi", "image-mpi-no-ssh");
    let job = job.set("--remote-shell=sshd");
    for node in &[LEADER, WORKER].map(|name| job.node(name).start()) {
        assert_fails(node, 2, &["sshd"]);
    }
}

#[test]
fn insisting_on_an_sshd_that_cannot_work_names_the_cause() {
    for (option, cause) in [("--cap-drop=ALL", "test login"), ("--user=12345", "passwd")] {
        let job = Job::new("mpi", "image-mpi");
        let job = job.set("--remote-shell=sshd");
        for node in &[LEADER, WORKER].map(|name| job.node(name).option(option).start()) {
            assert_fails(node, 2, &[cause]);
        }
    }
}

#[test]
fn sshd_works_whatever_pam_and_the_mounted_keys_say() {
    let job = Job::new("mpi", "image-mpi");
    let job = job.set("--remote-shell=sshd");
    let pam = job.rig.write("pam", "account required pam_deny.so\n");
    for name in ["config", "id_ed25519", "known_hosts", "authorized_keys"] {
        job.rig.write(&format!("ssh/{name}"), "not what ssh expects\n");
    }
    let keys = job.rig.shared().join("ssh");
    job.assert_succeeds(&job.train(|job, name| {
        job.node(name).mount(&pam, "/etc/pam.d/sshd").mount(&keys, "/root/.ssh")
    }));
}

/// A message this large would be copied straight between the processes, if that were allowed.
#[test]
fn one_node_needs_no_ssh_and_shares_memory_without_the_right_to_trace() {
    let rig = Rig::new("image-mpi-no-ssh");
    let program = "import os; from mpi4py import MPI; MPI.COMM_WORLD.Bcast(bytearray(2**24))\n\
                   print('single copy:', os.environ['OMPI_MCA_btl_vader_single_copy_mechanism'])";
    let job = ["--launcher=mpi", "--nproc-per-node=2", "--", "python3", "-c", program];
    let end = locked_down(rig.node("a")).args(job).start().wait();
    end.assert_success().assert_stdout_has("single copy: none").assert_lacks("errno");
}

#[test]
fn the_job_notices_when_its_sshd_dies() {
    let job = Job::new("mpi", "image-mpi");
    let job = job.set("--remote-shell=sshd");
    let nodes = job.train(Job::watched);
    // Rank 2 is on the worker. An `exec` would itself look like a process left behind.
    job.order(
        2,
        "names = [path for path in Path('/proc').glob('[0-9]*/comm') if path.read_text() == 'sshd\\n']\n\
         os.kill(min(int(path.parent.name) for path in names), signal.SIGKILL)",
    );
    for node in &nodes {
        assert_ends(node, 75, &["sshd", WORKER]);
    }
}

/// Ranks that took each other for neighbours would try to share memory across containers.
#[test]
fn all_nodes_may_have_the_same_host_name() {
    let job = Job::new("mpi", "image-mpi");
    let nodes = job.train(|job, name| {
        let rank = u8::from(name == WORKER);
        job.node(name).option("--hostname=localhost").env("TRAINIT_NODE_RANK", rank)
    });
    job.assert_succeeds(&nodes);
}

#[test]
fn two_jobs_of_two_nodes_share_one_network_namespace() {
    let jobs = [(); 2].map(|()| Job::new("mpi", "image-mpi"));
    let [failing, healthy] = &jobs;
    let machine = failing.rig.node("machine").entrypoint("sleep").args(["600"]).start();
    let train = |job: &Job, port: u16| {
        job.train(|job, name| {
            job.node(name)
                .beside(&machine)
                .env("TRAINIT_HOSTS", "machine,machine")
                .env("TRAINIT_NODE_RANK", u8::from(name == WORKER))
                .env("TRAINIT_GANG_PORT", port)
        })
    };
    let (doomed, others) = (train(failing, 29300), train(healthy, 29400));
    failing.order(3, "die(3)");
    for node in &doomed {
        assert_fails(node, 3, &["rank 3"]);
    }
    healthy.assert_succeeds(&others);
}

/// Under mpirun, USR1 could arrive twice: from mpirun, and from the node's own trainit.
#[test]
fn a_warning_to_one_node_reaches_every_rank_once() {
    let job = Job::new("mpi", "image-mpi");
    let nodes = job.train(Job::node);
    let warned =
        || nodes.iter().map(|node| node.stdout().matches("was warned").count()).sum::<usize>();
    nodes[1].signal(Signal::SIGUSR1);
    crate::support::wait_until("every rank is warned", || warned() >= 4);
    job.assert_succeeds(&nodes);
    assert_eq!(warned(), 4);
}

#[test]
fn a_remote_rank_gets_its_own_containers_environment_byte_for_byte() {
    let awkward = "two words 'single' \"double\" $HOME `id` [1, {\"a\": 2}]\nsecond line";
    for image in ["image-mpi", "image-mpi-no-ssh"] {
        let rig = Rig::new(image);
        let record = r#"printf '%s|' "$MINE" "$LD_LIBRARY_PATH" "$CUDA_VISIBLE_DEVICES" "$AWKWARD" "$PWD" "$1" "$2" >/shared/$OMPI_COMM_WORLD_RANK"#;
        let nodes = ["a", "b"].map(|name| {
            let node = rig.node(name).env("MINE", name).env("AWKWARD", awkward);
            let node = node
                .env("LD_LIBRARY_PATH", format!("/lib/{name}"))
                .env("CUDA_VISIBLE_DEVICES", format!("GPU-{name}"));
            let node = node.option(format!("--workdir=/home/{name}"));
            node.args([
                "--hosts=a,b",
                "--launcher=mpi",
                "--",
                "sh",
                "-c",
                record,
                "sh",
                awkward,
                "",
            ])
            .start()
        });
        for (rank, node) in nodes.iter().enumerate() {
            node.wait().assert_success();
            let seen = std::fs::read_to_string(rig.shared().join(rank.to_string())).unwrap();
            assert_eq!(
                seen,
                format!("{0}|/lib/{0}|GPU-{0}|{awkward}|/home/{0}|{awkward}||", node.name),
                "{image}"
            );
        }
    }
}

fn run_on_the_leader(image: &str, prepare: fn(NodeSpec) -> NodeSpec) {
    let rig = Rig::new(image);
    rig.write("finish", "");
    let script = "set -e
        echo piped | ssh b 'echo $(cat) to $MINE in $(pwd)'
        ssh b exit 9 || echo status $?
        mpirun --allow-run-as-root --bind-to none --host a:1,b:1 python3 /tests/rank.py --collective mpi
        exit 6";
    let [leader, worker] = ["a", "b"].map(|name| {
        let node = rig.node(name).env("MINE", name).mount(repo("tests/containers"), "/tests");
        let node = prepare(node).option("--workdir=/tests");
        node.args(["--hosts=a,b", "--launcher=leader", "--", "sh", "-c", script]).start()
    });
    let end = assert_fails(&leader, 6, &["code 6"]);
    for line in ["piped to b in /tests", "status 9", "rank 1 finished"] {
        end.assert_stdout_has(line);
    }
    assert_fails(&worker, 6, &["code 6"]);
}

#[test]
fn the_leaders_own_tools_reach_workers_through_sshd() {
    run_on_the_leader("image-mpi", |node| node.env("TRAINIT_REMOTE_SHELL", "sshd"));
}

#[test]
fn the_leaders_own_tools_reach_workers_in_a_locked_down_image_with_no_ssh() {
    run_on_the_leader("image-mpi-no-ssh", locked_down);
}

/// Success, a failure and a stop, each with this flavour's mpirun and library.
fn check_flavour(recipe: &str, library: &str) {
    let prefix = need(recipe);
    let train = |image, option| -> (Job, [Node; 2]) {
        let job = Job::new("mpi", image).pass(option);
        let nodes = job.train(|job, name| job.watched(name).with_prefix(&prefix));
        (job, nodes)
    };

    let (job, nodes) = train("image-mpi-no-ssh", "--stray");
    job.order(0, "say(MPI.Get_library_version())");
    nodes[0].wait_for(library);
    job.assert_succeeds(&nodes);

    let (job, nodes) = train("image-mpi", "--stray");
    job.order(3, "die(3)");
    for node in &nodes {
        assert_ends(node, 3, &["rank 3", WORKER, "the loss is NaN"]);
    }

    let (job, nodes) = train("image-mpi", "--checkpoint=2");
    stop_with_rank_0_leaving_at_once(&job, &nodes);
}

#[test]
fn open_mpi_5_works() {
    check_flavour("openmpi5", "Open MPI v5.");
}

#[test]
fn mpich_works() {
    check_flavour("mpich", "MPICH Version");
}

/// A container of the test's own that is no part of the job tries the job's ports.
#[test]
fn a_stranger_gets_no_shell_and_does_not_disturb_the_job() {
    let job = Job::new("mpi", "image-mpi");
    let job = job.set("--remote-shell=sshd");
    let nodes = job.train(Job::node);
    let hex = |node: &Node| node.exec(["cat", "/proc/net/tcp", "/proc/net/tcp6"]).stdout;
    let listeners = r#"for p in /proc/[0-9]*; do grep -qs ^sshd $p/comm && ls -l $p/fd; done"#;
    let sockets = nodes[1].exec(["sh", "-c", listeners]).stdout;
    let table = hex(&nodes[1]);
    let port = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .find(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9])))
        .map(|row| u16::from_str_radix(row[1].rsplit(':').next().unwrap(), 16).unwrap())
        .expect("the worker's sshd listens");

    let script = format!(
        "exec 3<>/dev/tcp/{WORKER}/{port}
         echo 'GET / HTTP/1.0' >/dev/tcp/{WORKER}/{port}
         ssh-keygen -q -t ed25519 -N '' -f /key
         ssh -i /key -p {port} -o BatchMode=yes -o StrictHostKeyChecking=no {WORKER} touch /shared/entered
         echo ssh said $?; sleep 600"
    );
    let stranger = job.rig.node("stranger").entrypoint("bash").args(["-c", &script]).start();
    assert_eq!(stranger.wait_for("ssh said"), "ssh said 255");
    stranger.wait_for("Permission denied (publickey)");
    assert!(!job.rig.shared().join("entered").exists());
    job.assert_succeeds(&nodes);
}
