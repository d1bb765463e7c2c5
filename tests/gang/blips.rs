//! A control link that breaks is dialled again, and the ranks never notice.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::support::{Process, Signal, wait_until};
use crate::{Job, all_end};

const UNTIL_END: &str = "echo up $TRAINIT_ATTEMPT; until [ -e end ]; do sleep 0.05; done";

/// Stands between a worker and the leader's control port.
#[derive(Default)]
struct Relay {
    /// The worker's side, the leader's, and whether bytes still pass between them.
    pairs: Mutex<Vec<([TcpStream; 2], Arc<AtomicBool>)>>,
    is_cut: AtomicBool,
    /// This many of the first connections carry nothing from the worker, and then from the leader.
    muted: [AtomicUsize; 2],
    /// Each connection is broken after it has carried this many bytes one way, unless it is zero.
    allowance: AtomicUsize,
}

impl Relay {
    fn start(leader: u16) -> (Arc<Self>, u16) {
        let (relay, listener) = (Arc::<Self>::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (own, port) = (relay.clone(), listener.local_addr().unwrap().port());
        std::thread::spawn(move || {
            for worker in listener.incoming().flatten() {
                let Ok(leader) = TcpStream::connect(("127.0.0.1", leader)) else { continue };
                let passes = Arc::new(AtomicBool::new(!own.is_cut.load(SeqCst)));
                let number = own.pairs.lock().unwrap().len();
                for (side, ends) in [(0, [&worker, &leader]), (1, [&leader, &worker])] {
                    let (ends, passes) = (ends.map(|it| it.try_clone().unwrap()), passes.clone());
                    let own = own.clone();
                    std::thread::spawn(move || own.pump(ends, &passes, side, number));
                }
                own.pairs.lock().unwrap().push(([worker, leader], passes));
            }
        });
        (relay, port)
    }

    fn pump(
        &self,
        [mut from, mut to]: [TcpStream; 2],
        passes: &AtomicBool,
        side: usize,
        number: usize,
    ) {
        let (mut buffer, mut carried) = ([0; 4096], 0);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if number < self.muted[side].load(SeqCst) {
                continue;
            }
            carried += count;
            let is_spent = (1..carried).contains(&self.allowance.load(SeqCst));
            if is_spent || (passes.load(SeqCst) && to.write_all(&buffer[..count]).is_err()) {
                break;
            }
        }
        if passes.load(SeqCst) {
            [from, to].iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
        }
    }

    /// Nothing passes the present connections any more, and only these sides are told.
    fn sever(&self, sides: &[usize]) {
        for (ends, passes) in self.pairs.lock().unwrap().iter() {
            passes.store(false, SeqCst);
            sides.iter().for_each(|&side| drop(ends[side].shutdown(Shutdown::Both)));
        }
    }
}

fn start(job: &mut Job) -> (Arc<Relay>, [Process; 2]) {
    let (leader, (relay, port)) = (job.start(0), Relay::start(job.port));
    let mut worker = crate::support::trainit();
    worker.current_dir(&job.dir).env("NODE", "1").args(["--hosts", &job.hosts, "--node-rank=1"]);
    worker.args([format!("--gang-port={port}"), format!("--base-port={}", job.port + 1)]);
    worker.args(&job.options).args(["--", "sh", "-c", &job.script]);
    let nodes = [leader, Process::spawn(&mut worker)];
    nodes.iter().for_each(|node| drop(node.wait_for("] up")));
    (relay, nodes)
}

fn finish(job: &Job, nodes: &[Process]) {
    std::fs::write(job.dir.path().join("end"), "").unwrap();
    for end in all_end(nodes, 0, "") {
        assert_eq!(end.stdout.matches("] up").count(), 1, "{end}");
    }
}

#[test]
fn a_reset_at_either_end_or_both_costs_nothing() {
    let mut job = Job::new(2, "", UNTIL_END);
    let (relay, nodes) = start(&mut job);
    for (round, sides) in [&[0, 1][..], &[0], &[0, 1]].into_iter().enumerate() {
        relay.sever(sides);
        nodes[1].wait_for_count("the link to the leader is back", round + 1);
    }
    // The worker hears nothing of this one, and has to miss the leader's pulses.
    let before = nodes[0].stderr().matches("is back").count();
    relay.sever(&[1]);
    nodes[0].wait_for_count("the link to node 127.0.0.2 is back", before + 1);
    finish(&job, &nodes);
}

/// After a cut, TCP tries each direction again in its own time.
#[test]
fn a_connection_that_works_only_one_way_is_replaced() {
    for side in [0, 1] {
        let mut job =
            Job::new(2, "--peer-timeout 10s", &format!("trap 'echo warned' USR1; {UNTIL_END}"));
        let (relay, nodes) = start(&mut job);
        relay.muted[side].store(relay.pairs.lock().unwrap().len(), SeqCst);
        nodes[1].signal(Signal::SIGUSR1);
        nodes.iter().for_each(|node| drop(node.wait_for("warned")));
        finish(&job, &nodes);
    }
}

#[test]
fn what_is_said_during_a_cut_arrives_once_afterwards() {
    let script = format!("trap 'echo warned' USR1; {UNTIL_END}");
    let mut job = Job::new(2, "--peer-timeout 1m", &script);
    let (relay, nodes) = start(&mut job);
    relay.is_cut.store(true, SeqCst);
    relay.sever(&[]);
    nodes[1].signal(Signal::SIGUSR1);
    let calls = relay.pairs.lock().unwrap().len();
    wait_until("the worker has dialled in vain", || relay.pairs.lock().unwrap().len() > calls + 2);
    assert!(!nodes[0].stdout().contains("warned"));
    relay.is_cut.store(false, SeqCst);
    nodes.iter().for_each(|node| drop(node.wait_for("warned")));
    finish(&job, &nodes);
    nodes.iter().for_each(|node| assert_eq!(node.stdout().matches("warned").count(), 1));
}

#[test]
fn an_upload_is_directed_over_a_link_that_keeps_breaking() {
    let script = format!(
        "mkdir -p out$NODE; for i in $(seq 200); do echo $i >out$NODE/$NODE-$i; done; {UNTIL_END}"
    );
    let mut job = Job::new(2, "--output out%{node_rank}=./kept", &script);
    let (relay, nodes) = start(&mut job);
    // The listing of 200 files alone is longer than half of this.
    relay.allowance.store(48 << 10, SeqCst);
    relay.sever(&[0, 1]);
    finish(&job, &nodes);
    assert_eq!(std::fs::read_dir(job.dir.path().join("kept")).unwrap().count(), 400);
}

#[test]
fn a_cut_that_outlasts_the_peer_timeout_still_ends_the_job() {
    let mut job = Job::new(2, "--peer-timeout 3s", UNTIL_END);
    let (relay, nodes) = start(&mut job);
    relay.is_cut.store(true, SeqCst);
    relay.sever(&[]);
    all_end(&nodes, 75, "nothing heard for 3s");
}
