//! Jobs whose nodes come and go. Each node has a folder of its own, and no rank.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;

use crate::all_end;
use crate::support::{Process, Signal, free_ports, run, trainit, unique, wait_until};

const SAY: &str = "echo attempt $TRAINIT_ATTEMPT: $RANK of $WORLD_SIZE";
const WAIT: &str = "until [ -e ../end ]; do sleep 0.05; done";

struct Job {
    id: String,
    port: u16,
    options: Vec<String>,
    script: String,
    dir: tempfile::TempDir,
}

impl Job {
    fn new(options: &str, script: &str) -> Self {
        let (script, dir) = (script.into(), tempfile::tempdir().unwrap());
        let options = options.replace("STORE", dir.path().join("store").to_str().unwrap());
        let options = options.split_whitespace().map(String::from).collect();
        Self { id: unique("elastic"), port: free_ports(2), options, script, dir }
    }

    fn idle(options: &str) -> Self {
        Self::new(options, &format!("{SAY}; {WAIT}"))
    }

    fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    fn write(&self, path: &str, content: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    fn start_with(&self, name: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Process {
        fs::create_dir_all(self.path(name)).unwrap();
        let mut node = trainit();
        node.current_dir(self.path(name))
            .env("NODE", name)
            .env("TRAINIT_TOKEN", "a long enough token");
        node.args(["--leader=127.0.0.1", "--node-name", name, "--job-id", &self.id]);
        node.args([format!("--gang-port={}", self.port), format!("--base-port={}", self.port + 1)]);
        Process::spawn(adjust(node.args(&self.options)).args(["--", "sh", "-c", &self.script]))
            .label(name)
    }

    fn start(&self, name: &str) -> Process {
        self.start_with(name, |node| node)
    }

    /// All nodes have the leader's address, and the first to start leads.
    fn start_all<const N: usize>(&self, names: [&str; N]) -> [Process; N] {
        let mut joined = 0;
        names.map(|name| {
            let node = self.start(name);
            joined += 1;
            let has_joined =
                |it: &Value| it["nodes"].as_array().is_some_and(|all| all.len() == joined);
            wait_until("it has joined", || !node.is_running() || has_joined(&self.status()));
            node
        })
    }

    fn status(&self) -> Value {
        let text = run(trainit().args(["status", "--json", "--job-id", &self.id])).stdout;
        let all = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        all.into_iter().find(|status| status["complete"] == true).unwrap_or_default()
    }

    fn finish(&self, nodes: &[Process]) -> Vec<crate::support::Finished> {
        self.write("end", "");
        all_end(nodes, 0, "")
    }
}

#[test]
fn a_spare_takes_the_lost_nodes_rank_and_the_others_keep_theirs() {
    let job = Job::idle("--nnodes 3:3 --record ../record");
    let [a, b, c, d, e] = job.start_all(["a", "b", "c", "d", "e"]);
    b.wait_for("attempt 0: 1 of 3");
    [&d, &e].iter().for_each(|spare| drop(spare.wait_for("this node is a spare")));
    b.signal(Signal::SIGKILL);
    c.wait_for("attempt 1: 2 of 3");
    d.wait_for("attempt 1: 1 of 3");

    let status = job.status();
    let spares = status["nodes"].as_array().unwrap().iter().map(|node| node["spare"] == true);
    assert_eq!(Vec::from_iter(spares), [false, false, false, true], "{status}");
    let text = run(trainit().args(["status", "--job-id", &job.id])).stdout;
    assert!(text.contains("nodes: 3 to 3") && text.contains("\nspare "), "{text}");
    assert!(text.contains("ago, attempt 1 has 3 nodes and 1 spare: lost node"), "{text}");

    let ends = job.finish(&[a, c, d, e]);
    for end in &ends {
        assert_eq!(
            end.stderr.matches("attempt 1 has 3 nodes and 1 spare: lost node").count(),
            1,
            "{end}"
        );
    }
    assert_eq!(ends[3].stdout, "");
    let record: Value =
        serde_json::from_slice(&fs::read(job.path("record/worker-0/node.json")).unwrap()).unwrap();
    assert_eq!(record["membership"]["changes"][1]["attempt"], 1);
    assert_eq!(fs::read_dir(job.path("record")).unwrap().count(), 5);
    let report = run(trainit().args(["report", "-o", "-"]).arg(job.path("record")));
    report.assert_stdout_has("succeeded").assert_stdout_has("Changes of members");
    report.assert_stdout_has("Nodes recorded</dt><dd>5");
}

#[test]
fn spares_exit_with_the_jobs_code() {
    let job = Job::new("--nnodes 2:2", &format!("{WAIT}; exit 7"));
    let nodes = job.start_all(["a", "b", "c"]);
    nodes[2].wait_for("this node is a spare");
    job.write("end", "");
    all_end(&nodes, 7, "exited with code 7");
}

#[test]
fn it_shrinks_to_min_waits_below_it_and_grows_again_under_each_launcher() {
    for launcher in ["process", "node"] {
        let script =
            format!("echo attempt $TRAINIT_ATTEMPT: $PET_NODE_RANK of $PET_NNODES; {WAIT}");
        let job =
            Job::new(&format!("--nnodes 2:3 --launcher {launcher} --nproc-per-node 1"), &script);
        let [a, b, c] = job.start_all(["a", "b", "c"]);
        c.wait_for("attempt 0: 2 of 3");
        b.signal(Signal::SIGKILL);
        c.wait_for("attempt 1: 1 of 2");
        let d = job.start("d");
        d.wait_for("attempt 2: 2 of 3");
        [c, d].iter().for_each(|node| node.signal(Signal::SIGKILL));
        a.wait_for("1 of 2 to 3 nodes have joined; waiting for more");
        let [e, f] = ["e", "f"].map(|name| job.start(name));
        e.wait_for(" of 3");
        let ends = job.finish(&[a, e, f]);
        ends[0]
            .assert_stderr_has("attempt 1 has 2 nodes, after 3: lost node")
            .assert_lacks("restart");
        ends[0].assert_stderr_has("stopping: the job grows by 1 node");
    }
}

#[test]
fn the_last_call_and_the_join_timeout_end_the_wait() {
    let job = Job::new("--nnodes 1:2 --last-call 4s", SAY);
    let end = job.start("a").wait();
    end.assert_success()
        .assert_stdout_has("0 of 1")
        .assert_stderr_has("1 of 1 to 2 nodes have joined; waiting");
    let job = Job::new("--nnodes 2:4 --join-timeout 1s", SAY);
    job.start("a").wait().assert_code(75).assert_stderr_has("1 of 2 to 4 nodes joined within 1s");
}

#[test]
fn ranks_that_crash_because_a_node_has_gone_spend_no_restart() {
    // The leader's rank dies at once, as in a collective, and long before the loss is certain.
    let script = format!(
        "[ $TRAINIT_ATTEMPT = 1 ] && exit 0; [ $RANK = 1 ] && echo $PPID >../supervisor; {SAY}
         until [ -e ../crash ] && [ $RANK = 0 ]; do sleep 0.01; done; exit 1"
    );
    let job = Job::new("--nnodes 1:2", &script);
    let [a, b] = job.start_all(["a", "b"]);
    b.wait_for("1 of 2");
    let supervisor =
        Pid::from_raw(fs::read_to_string(job.path("supervisor")).unwrap().trim().parse().unwrap());
    kill(supervisor, Signal::SIGSTOP).unwrap();
    job.write("crash", "");
    a.wait_for("stopping: rank 0");
    kill(supervisor, Signal::SIGKILL).unwrap();
    a.wait().assert_success().assert_stderr_has("attempt 1 has 1 node, after 2: lost node");
}

#[test]
fn a_notice_lets_every_rank_save_and_the_leavers_files_reach_the_rest() {
    let script = format!(
        "trap 'mkdir -p out/step-7; echo $NODE >out/step-7/rank-$RANK.pt; exit 0' TERM
         [ -n \"$TRAINIT_RESUME_FROM\" ] && echo found $(cat $TRAINIT_RESUME_FROM/*); {SAY}; {WAIT}"
    );
    let job = Job::new("--nnodes 2:3 --checkpoint out=STORE", &script);
    let [a, b, c] = job.start_all(["a", "b", "c"]);
    [&a, &b, &c].iter().for_each(|node| drop(node.wait_for(" of 3")));
    b.signal(Signal::SIGTERM);
    b.wait().assert_code(143).assert_stderr_has("got SIGTERM, and leaves the job");
    c.wait_for("attempt 1: 1 of 2");
    for end in job.finish(&[a, c]) {
        end.assert_stdout_has("found a b c");
    }
}

#[test]
fn sigterm_to_the_leader_stops_the_job_and_to_a_spare_only_that() {
    let job = Job::idle("--nnodes 2:2");
    let [a, b, c, d] = job.start_all(["a", "b", "c", "d"]);
    b.wait_for("1 of 2");
    c.wait_for("this node is a spare");
    c.signal(Signal::SIGTERM);
    c.wait().assert_code(143);
    a.wait_for("got SIGTERM, and leaves the job");
    a.signal(Signal::SIGTERM);
    for end in all_end(&[a, b, d], 143, "the job was stopped by SIGTERM") {
        end.assert_lacks("attempt 1");
    }
}

#[test]
fn a_job_with_checkpoints_grows_only_after_a_save_also_in_a_shared_folder() {
    for folder in ["out=STORE", "../shared=STORE", "../shared"] {
        let dir = folder.split('=').next().unwrap();
        let script = format!(
            "{SAY} from ${{TRAINIT_RESUME_FROM##*/}}; [ $TRAINIT_ATTEMPT$RANK = 00 ] && {{
             until [ -e ../save ]; do sleep 0.05; done; mkdir {dir}/step-5; echo w >{dir}/step-5/model.pt; }}; {WAIT}"
        );
        let job = Job::new(&format!("--nnodes 2:3 --last-call 0s --checkpoint {folder}"), &script);
        let [a, b] = job.start_all(["a", "b"]);
        b.wait_for("1 of 2");
        let c = job.start("c");
        c.wait_for("the job grows after its next save");
        assert_eq!(job.status()["attempt"], 0);
        job.write("save", "");
        c.wait_for("attempt 1: 2 of 3 from step-5");
        job.finish(&[a, b, c]);
    }
}

#[test]
fn shards_are_dealt_again_and_only_the_difference_is_fetched() {
    let script = format!(
        "echo size $WORLD_SIZE has $(ls data) and $(cat count) and $(ls whole | wc -l); {WAIT}"
    );
    let job = Job::new("--nnodes 2:3 -f ../job.yaml", &script);
    (0..6).for_each(|file| job.write(&format!("set/{file}"), "x"));
    job.write(
        "job.yaml",
        "data: [{source: ../set, dest: data, shard: true}, {source: ../set, dest: whole}]\nsetup: ['ls data | wc -l >count']",
    );
    let [a, b, c] = job.start_all(["a", "b", "c"]);
    for (node, share) in [(&a, "0 3"), (&b, "1 4"), (&c, "2 5")] {
        node.wait_for(&format!("size 3 has {share} and 2 and 6"));
    }
    b.signal(Signal::SIGKILL);
    a.wait_for("size 2 has 0 2 4 and 3 and 6");
    c.wait_for("size 2 has 1 3 5 and 3 and 6");
    for end in job.finish(&[a, c]) {
        end.assert_stderr_has("1 reused");
        assert_eq!(end.stderr.matches(": 6 files").count(), 1, "{end}");
    }
}

#[test]
fn a_shard_on_a_shared_volume_passes_to_the_node_that_takes_the_rank() {
    let script = format!("echo $RANK of $WORLD_SIZE has $(ls ../data-$RANK); {WAIT}");
    let job = Job::new("--nnodes 2:3 -f ../job.yaml --peer-timeout 3s", &script);
    (0..6).for_each(|file| job.write(&format!("set/{file}"), "x"));
    job.write("job.yaml", "data: [{source: ../set, dest: '../data-%{node_rank}', shard: true}]");
    let [a, b, c] = job.start_all(["a", "b", "c"]);
    b.wait_for("1 of 3 has 1 4");
    // It keeps its claim for as long as it is frozen.
    let frozen = b.descendants_named("trainit");
    frozen.iter().for_each(|&pid| kill(pid, Signal::SIGSTOP).unwrap());
    c.wait_for("waiting for its last user to let go");
    b.signal(Signal::SIGTERM);
    frozen.iter().for_each(|&pid| kill(pid, Signal::SIGCONT).unwrap());
    c.wait_for("1 of 2 has 1 3 5");
    job.finish(&[a, c]);
}

#[test]
fn results_go_up_under_the_last_ranks_and_a_spare_has_none() {
    let script = format!("mkdir -p out; echo $NODE >out/who; {SAY}; {WAIT}");
    let job = Job::new("--nnodes 3:3 --output out=../kept/%{node_rank}", &script);
    let [a, b, c, d, e] = job.start_all(["a", "b", "c", "d", "e"]);
    b.wait_for("1 of 3");
    e.wait_for("this node is a spare");
    b.signal(Signal::SIGKILL);
    d.wait_for("1 of 3");
    job.finish(&[a, c, d, e]);
    let who = ["0", "1", "2"]
        .map(|rank| fs::read_to_string(job.path(&format!("kept/{rank}/who"))).unwrap());
    assert_eq!(who.concat(), "a\nd\nc\n");
}

#[test]
fn a_node_that_keeps_failing_gives_its_place_to_a_spare() {
    let script =
        format!("until [ -e ../go ]; do sleep 0.05; done; [ $NODE = b ] && exit 9; {SAY}; {WAIT}");
    let job = Job::new("--nnodes 2:2 --max-restarts 1", &script);
    let nodes = job.start_all(["a", "b", "c"]);
    nodes[2].wait_for("this node is a spare");
    job.write("go", "");
    nodes[2].wait_for("attempt 2: 1 of 2");
    job.finish(&nodes)[1].assert_stderr_has("keeps failing, and gives up its place");
}

#[test]
fn a_node_that_flaps_is_left_out_or_ends_a_job_that_needs_it() {
    let job = Job::idle("--nnodes 1:2");
    let [a, mut b] = job.start_all(["a", "b"]);
    for attempt in [0, 2] {
        b.wait_for(&format!("attempt {attempt}: 1 of 2"));
        b.signal(Signal::SIGKILL);
        a.wait_for(&format!("attempt {}: 0 of 1", attempt + 1));
        b = job.start("b");
    }
    b.wait_for("has to stay for a while before the job takes it");
    job.finish(&[a, b]);

    let job = Job::new("--nnodes 2:2", &format!("[ $RANK = 1 ] && kill -9 $PPID; {WAIT}"));
    let [a] = job.start_all(["a"]);
    let mut lives = 0;
    while a.is_running() && !a.stderr().contains("error: ") {
        lives += 1;
        assert!(lives < 20, "{a}");
        job.start_with("b", |node| node.args(["--node-rank=1", "--join-timeout=2s"])).wait();
    }
    a.wait().assert_code(75);
    assert!(lives > 12, "{a}");
}

#[test]
fn the_leader_comes_back_and_every_node_has_its_rank_again() {
    let job = Job::idle("--nnodes 2:4 --last-call 3s --peer-timeout 1h");
    let [a, b, c] = job.start_all(["a", "b", "c"]);
    c.wait_for("2 of 3");
    b.wait_for("1 of 3");
    a.signal(Signal::SIGKILL);
    b.wait_for("waiting for it to come back");
    a.wait();
    let a = job.start_with("a", |node| node.arg("--node-rank=0"));
    b.wait_for_count("1 of 3", 2);
    c.wait_for_count("2 of 3", 2);
    job.finish(&[a, b, c])[0].assert_stderr_has("has 3 nodes: the leader is back");
}

#[test]
fn newcomers_are_admitted_as_strictly_as_the_first_and_a_bad_one_harms_nobody() {
    let job = Job::idle("--nnodes 2:3 --last-call 0s");
    let nodes = job.start_all(["a", "b"]);
    nodes[1].wait_for("1 of 2");
    let stranger = job.start_with("c", |node| node.env("TRAINIT_TOKEN", "another token"));
    stranger.wait().assert_code(2).assert_stderr_has("do not have the same token");
    let misfit = job.start_with("c", |node| node.arg("--peer-timeout=1h"));
    misfit.wait().assert_code(2).assert_stderr_has("describe different jobs");
    job.start_with("c", |node| node.arg("--data=./missing")).wait().assert_code(65);
    nodes[0].wait_for("leaves the job");
    assert_eq!(job.status()["attempt"], 0);
    job.start_with("c", |node| node.env("PATH", "/nowhere")).wait().assert_code(127);
    nodes[1].wait_for("attempt 2: 1 of 2");
    job.finish(&nodes);
}

#[test]
fn a_newcomer_that_cannot_get_the_checkpoint_leaves_alone() {
    let script = format!(
        "mkdir -p out/step-$TRAINIT_ATTEMPT; echo w >out/step-$TRAINIT_ATTEMPT/$RANK.pt; {SAY}; {WAIT}"
    );
    let job = Job::new("--nnodes 1:2 --checkpoint out=STORE", &script);
    let [a, b] = job.start_all(["a", "b"]);
    a.wait_for("is safe at");
    let c = job.start_with("c", |node| node.arg("--checkpoint=out=./elsewhere"));
    c.wait_for("this node is a spare");
    b.signal(Signal::SIGKILL);
    c.wait().assert_code(2).assert_stderr_has("give every node the same URL");
    a.wait_for("attempt 2: 0 of 1");
    job.finish(&[a])[0].assert_stderr_has("resuming from");
}

#[test]
fn a_mistake_ends_a_job_that_has_not_begun() {
    let job = Job::idle("--nnodes 2:3");
    let [a] = job.start_all(["a"]);
    all_end(&[a, job.start_with("b", |node| node.arg("--data=./missing"))], 65, "missing");
}

#[test]
fn restarts_with_no_new_checkpoint_are_pointed_out() {
    let job = Job::new("--nnodes 2 --max-restarts 3 --checkpoint ../out", "exit 1");
    let nodes =
        ["0", "1"].map(|rank| job.start_with(rank, |node| node.args(["--node-rank", rank])));
    all_end(&nodes, 1, "not getting anywhere: 3 restarts in a row");
}

#[test]
fn the_platforms_range_is_followed() {
    let (port, dir) = (free_ports(2), tempfile::tempdir().unwrap());
    let script = "echo $RANK of $WORLD_SIZE as $PET_NNODES $PET_RDZV_ENDPOINT.; [ $WORLD_SIZE = 2 ] || exec sleep 600";
    let [a, b, c] = [0, 1, 2].map(|index| {
        let mut pod = trainit();
        pod.env("PET_NNODES", "2:3").env("PET_RDZV_ENDPOINT", format!("127.0.0.1:{}", port + 1));
        pod.args([format!("--node-name=job-worker-{index}"), format!("--gang-port={port}")]);
        Process::spawn(pod.current_dir(&dir).args(["--", "sh", "-c", script]))
    });
    b.wait_for("1 of 3 as 3 .");
    b.signal(Signal::SIGKILL);
    all_end(&[a, c], 0, "")[1].assert_stdout_has("1 of 2 as 2 .");
}

#[test]
fn a_rehearsal_outlives_a_node() {
    let script = "echo size $WORLD_SIZE; [ $WORLD_SIZE = 2 ] || exec sleep 600";
    let local = Process::spawn(trainit().args([
        "local",
        "-n",
        "4",
        "--nnodes=2:3",
        "--",
        "sh",
        "-c",
        script,
    ]));
    let line = local.wait_for("kill one of these processes: ");
    let mut pids = line.rsplit(": ").next().unwrap().split(' ').map(|pid| pid.parse().unwrap());
    local.wait_for("this node is a spare");
    local.wait_for_count("size 3", 3);
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        kill(Pid::from_raw(pids.next().unwrap()), signal).unwrap();
    }
    assert_eq!(local.wait().assert_success().stdout.matches("size 2").count(), 2);
}
