//! What nodes are told of each other, and who waits for whose port. Where addresses matter, the
//! nodes are two network namespaces that reach only each other.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use crate::support::{
    Process, Signal, binary, free_ports, need, path_with, repo, run, trainit, wait_until,
};
use crate::{Job, all_end};

const TELL: &str =
    "echo told $MASTER_ADDR $JAX_COORDINATOR_ADDRESS $GLOO_SOCKET_IFNAME %{endpoints.worker}.";
const TOLD: &str = "told 10.9.0.1 10.9.0.1:29500 eth0 10.9.0.1:29500,10.9.0.2:29501.";

/// 10.9.0.1 and 10.9.0.2, which are also fd09::1 and fd09::2.
struct Machines {
    tools: PathBuf,
    holders: Vec<Process>,
}

impl Machines {
    fn new() -> Self {
        let mut machines = Self { tools: need("namespaces"), holders: Vec::new() };
        let hold = |command: &mut Command, name: &str| {
            let script = format!("hostname {name}; echo held; exec sleep 600");
            let holder = Process::spawn(command.args(["--net", "--uts", "sh", "-c", &script]));
            holder.wait_for("held");
            holder
        };
        let first = hold(Command::new(machines.tools.join("bin/unshare")).arg("-r"), "one");
        machines.holders.push(first);
        let second = hold(machines.enter(0).arg("unshare"), "two");
        let cable = format!("ip link add eth0 type veth peer name eth0 netns {}", second.pid());
        machines.holders.push(second);
        machines.shell(0, &cable);
        for (machine, last) in [(0, 1), (1, 2)] {
            let up = "ip link set lo up && ip link set eth0 up";
            machines.shell(machine, &format!("{up} && ip addr add 10.9.0.{last}/24 dev eth0"));
        }
        machines
    }

    fn enter(&self, machine: usize) -> Command {
        let mut command = Command::new(self.tools.join("bin/nsenter"));
        command.env_clear().env("PATH", path_with(&self.tools)).env("HOME", &self.tools);
        command.args(["--user", "--net", "--uts", "--preserve-credentials", "--target"]);
        command.arg(self.holders[machine].pid().to_string());
        command
    }

    fn shell(&self, machine: usize, script: &str) {
        run(self.enter(machine).args(["sh", "-c", script])).assert_success();
    }

    /// `vars` is `A=1 B=2`.
    fn node(&self, machine: usize, vars: &str, options: &str) -> Command {
        let mut command = self.enter(machine);
        command.envs(vars.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        command.arg(binary()).args(options.split_whitespace());
        command
    }

    fn start(&self, machine: usize, vars: &str, options: &str, script: &str) -> Process {
        Process::spawn(self.node(machine, vars, options).args(["--", "sh", "-c", script]))
    }
}

#[track_caller]
fn all_say(nodes: &[Process], text: &str) {
    all_end(nodes, 0, "").iter().for_each(|node| _ = node.assert_stdout_has(text));
}

#[test]
fn a_leader_that_is_told_loopback_hands_out_its_real_address() {
    let machines = Machines::new();
    for own in ["localhost", "127.0.0.1", "0.0.0.0"] {
        let pod = |rank, master| {
            let vars = format!("MASTER_ADDR={master} RANK={rank} WORLD_SIZE=2");
            machines.start(rank, &vars, "", TELL)
        };
        all_say(&[pod(0, own), pod(1, "10.9.0.1")], TOLD);
    }
}

#[test]
fn a_name_that_only_the_leader_knows_stays_with_it() {
    let machines = Machines::new();
    let nodes = [(0, "one"), (1, "10.9.0.1")].map(|(rank, leader)| {
        machines.start(rank, "", &format!("--leader {leader} --nnodes 2 --node-rank {rank}"), TELL)
    });
    all_end(&nodes, 0, "")[1].assert_stdout_has(TOLD);
}

#[test]
fn a_node_on_the_leaders_machine_is_not_handed_out_as_loopback() {
    let machines = Machines::new();
    let places = [(0, 0, "localhost"), (1, 1, "10.9.0.1"), (2, 0, "localhost")];
    let nodes = places.map(|(rank, machine, leader)| {
        let options = format!("--leader {leader} --nnodes 3 --node-rank {rank}");
        machines.start(machine, "", &options, TELL)
    });
    all_say(&nodes, &TOLD.replace("29501.", "29501,10.9.0.1:29502."));
}

#[test]
fn a_sidecars_address_is_not_taken_for_the_nodes() {
    let machines = Machines::new();
    for (source, target) in
        [("127.0.0.6", "10.9.0.1"), ("127.0.0.1", "127.0.0.1"), ("10.9.0.1", "10.9.0.1")]
    {
        let mut sidecar = machines.enter(0);
        sidecar.arg("python3").arg(repo("tests/gang/sidecar.py"));
        let _sidecar = Process::spawn(sidecar.args(["7001", source, target, "7000"]));
        let nodes = [(0, ""), (1, "--leader 10.9.0.1")].map(|(rank, leader)| {
            let options = format!("{leader} --nnodes 2 --node-rank {rank} --gang-port 700{rank}");
            machines.start(rank, "", &options, TELL)
        });
        all_say(&nodes, TOLD);
    }
}

#[test]
fn loopback_among_real_hosts_works_or_is_refused_on_every_node() {
    let machines = Machines::new();
    let job = |vars, options| [0, 1].map(|machine| machines.start(machine, vars, options, TELL));
    all_say(&job("", "--hosts 10.9.0.1,localhost"), TOLD);
    all_say(&job("MASTER_ADDR=localhost TRAINIT_HOSTS=10.9.0.1,10.9.0.2", ""), TOLD);
    all_end(&job("", "--hosts 127.0.0.1,10.9.0.2"), 2, "where `10.9.0.2` cannot reach it");

    let cluster = r#""cluster":{"worker":["10.9.0.1:7","localhost:7"]}"#;
    let nodes = [0, 1].map(|index| {
        let config =
            format!(r#"TF_CONFIG={{{cluster},"task":{{"type":"worker","index":{index}}}}}"#);
        machines.start(index, &config, "", "echo $TF_CONFIG")
    });
    all_say(&nodes, r#"["10.9.0.1:7","10.9.0.2:7"]"#);
}

#[test]
fn paddle_and_mpich_refuse_an_ipv6_address_that_only_the_join_shows() {
    let (machines, mpi) = (Machines::new(), need("mpich"));
    machines.shell(0, "ip addr add fd09::1/64 dev eth0 nodad");
    machines.shell(1, "ip addr add fd09::2/64 dev eth0 nodad");
    let leader = "--nnodes 2 --node-rank 0 --trust-network";
    let worker = "--nnodes 2 --node-rank 1 --trust-network --leader fd09::1";
    let nodes = [(0, leader), (1, worker)].map(|(machine, options)| {
        let mut node = machines.node(machine, "", options);
        Process::spawn(node.env("PATH", path_with(&mpi)).args(["--launcher=mpi", "true"]))
    });
    all_end(&nodes, 2, "MPICH cannot use IPv6, and the leader is at fd09::1");

    // A listed address needs no join.
    let mut alone =
        machines.node(0, "", "--hosts fd09::1,fd09::2 --peer-timeout 2s --launcher mpi true");
    run(alone.env("PATH", path_with(&mpi)))
        .assert_code(2)
        .assert_stderr_has("MPICH cannot use IPv6");

    // A worker that knows the address refuses by itself, so this one is told nothing of Paddle.
    let paddle = machines.start(0, "", &format!("{leader} --framework paddle"), "true");
    all_end(&[paddle, machines.start(1, "", worker, "sleep 600")], 2, "Paddle cannot use IPv6");
}

#[test]
fn mpirun_needs_no_srun_under_slurm() {
    let machines = Machines::new();
    // The last three are what Slurm has set since 23.11.
    let step = "SLURM_JOB_ID=7 SLURM_JOBID=7 SLURM_STEP_NODELIST=10.9.0.[1-2] \
        SLURM_NODELIST=10.9.0.[1-2] SLURM_TASKS_PER_NODE=1(x2) SLURM_JOB_CPUS_PER_NODE=1(x2) \
        SLURM_NNODES=2 TRAINIT_TOKEN=a-token-for-a-test OMPI_MCA_plm_slurm_args=--external-launcher \
        HYDRA_BOOTSTRAP=slurm HYDRA_LAUNCHER_EXTRA_ARGS=--external-launcher";
    // One write: the ranks of one's own mpirun share a stream, and print() sends each word apart.
    let gather = r#"python3 -c 'from mpi4py import MPI; import os, socket
names = " ".join(MPI.COMM_WORLD.allgather(socket.gethostname()))
os.write(1, f"{names}\n".encode())'"#;
    let open_mpi = "mpirun --allow-run-as-root --hostfile $TRAINIT_HOSTFILE";
    // Nothing here resolves the leader's host name, which MPICH would give to its proxies.
    let mpich = "mpirun -n 2 -hosts 10.9.0.1,10.9.0.2 -localhost 10.9.0.1";
    for (flavour, mpirun) in [("openmpi", open_mpi), ("openmpi5", open_mpi), ("mpich", mpich)] {
        let mpi = need(flavour);
        let own = format!("{mpirun} {gather}");
        for (launcher, script) in [("leader", own.as_str()), ("mpi", gather)] {
            let nodes = [0, 1].map(|rank| {
                let options = format!("--launcher {launcher} --remote-shell builtin");
                let mut node =
                    machines.node(rank, &format!("{step} SLURM_NODEID={rank}"), &options);
                Process::spawn(node.env("PATH", path_with(&mpi)).args(["sh", "-c", script]))
            });
            let ended = all_end(&nodes, 0, "");
            let lines = ended.iter().map(|node| node.stdout.matches("] one two\n").count());
            assert_eq!(lines.sum::<usize>(), 2, "{flavour}, {launcher}: {}", ended[0]);
        }
    }
}

#[test]
fn volcanos_master_answers_on_its_port_until_the_workers_have_come() {
    let port = free_ports(2);
    // Without SO_REUSEADDR, so that even a closing connection would be in the way.
    let binds = "import os, socket, time\n\
                 if os.environ['RANK'] == '0': socket.socket().bind(('', int(os.environ['MASTER_PORT'])))\n\
                 print('bound in', os.environ['TRAINIT_ATTEMPT'])\n\
                 if os.environ['TRAINIT_ATTEMPT'] == '0': time.sleep(600)";
    let pod = |rank: &str| {
        let mut pod = trainit();
        pod.envs([("VC_TASK_INDEX", "0"), ("MASTER_ADDR", "127.0.0.1"), ("WORLD_SIZE", "2")]);
        pod.env("RANK", rank).env("MASTER_PORT", port.to_string());
        pod.args([
            "--max-restarts=1",
            &format!("--gang-port={}", port + 1),
            "python3",
            "-c",
            binds,
        ]);
        Process::spawn(&mut pod)
    };
    let held_back_worker = || {
        wait_until("the master answers", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        pod("1")
    };
    let (master, worker) = (pod("0"), held_back_worker());
    master.wait_for("bound in 0");
    // Its replacement is held back like the first.
    drop(worker);
    let worker = held_back_worker();
    all_say(&[master, worker], "bound in 1");
}

/// A trainer, and a server whose port the test itself opens.
fn with_a_server(options: &str, server: &str) -> (Job, [Process; 2]) {
    let mut job = Job::new(2, options, "echo trainer started");
    job.hosts = "127.0.0.1,ps=127.0.0.2".into();
    let mut node = job.node(0);
    let server = Process::spawn(node.args(["--role=ps", "--", "sh", "-c", server]));
    let trainer = job.start(0);
    (job, [trainer, server])
}

#[test]
fn trainers_start_once_their_server_listens() {
    // gRPC listens on an IPv6 socket wherever there is one.
    let mapped = TcpListener::bind("[::1]:0").ok().map(|_| "::ffff:127.0.0.2");
    for address in ["127.0.0.2"].into_iter().chain(mapped) {
        let (job, nodes) = with_a_server("--peer-timeout 10m", "sleep 600");
        nodes[0].wait_for("waiting for a server to listen on `127.0.0.2`");
        assert_eq!(nodes[0].stdout(), "");
        let server = TcpListener::bind((address, job.port + 1)).unwrap();
        all_end(&nodes, 0, "")[0].assert_stdout_has("trainer started").assert_lacks("gave up");
        server.set_nonblocking(true).unwrap();
        assert!(server.accept().is_err(), "the server was called");
    }
}

#[test]
fn the_wait_for_a_server_ends_at_a_stop_a_failure_or_its_deadline() {
    let (_job, nodes) = with_a_server("--peer-timeout 10m", "echo up; sleep 600");
    nodes[1].wait_for("] up");
    nodes[0].signal(Signal::SIGTERM);
    all_end(&nodes, 143, "stopped by SIGTERM")[0].assert_lacks("trainer started");

    let (_job, nodes) = with_a_server("--peer-timeout 10m --max-restarts 1", "exit 3");
    all_end(&nodes, 3, "ps0")[0].assert_lacks("trainer started");

    let (_job, nodes) = with_a_server("--peer-timeout 8s", "sleep 600");
    all_end(&nodes, 0, "gave up waiting for a server")[0].assert_stdout_has("trainer started");
}
