//! Follows a run on all hosts: its output, its table of processes, and Ctrl-C.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use parking_lot::Mutex;
use tracing::info;

use super::hosts::{Host, Hosts};
use crate::base::outcome::Outcome;
use crate::base::table::table;
use crate::base::words::shell_line;
use crate::fleet::console::Style;
use crate::fleet::interrupt::{self, Registered};
use crate::fleet::protocol::{Reply, Request, RunStatus, Sender, Until};
use crate::record::Node;

pub struct Watch {
    stopper: Arc<Stopper>,
    style: Style,
    /// Each host's nodes as they launch, by its position, if a table of them is wanted.
    launched: Option<Mutex<BTreeMap<usize, Vec<Node>>>>,
    _diverted: Option<Registered>,
}

#[derive(Default)]
struct Stopper {
    job: String,
    /// The run's id, because a later run of the same job is not ours to stop.
    id: String,
    senders: Vec<Sender>,
    stopping: AtomicBool,
    /// The operator's first signal, or zero.
    signal: AtomicU8,
    killing: AtomicBool,
}

impl Watch {
    /// Ctrl-C ends the command and leaves the job alone.
    pub fn observing(hosts: &Hosts, id: &str) -> Self {
        let links = hosts.all.iter().filter(|it| it.failure.is_none()).flat_map(|it| &it.link);
        let (job, senders) = (hosts.key.clone(), links.map(|link| link.sender.clone()).collect());
        let stopper = Arc::new(Stopper { job, id: id.into(), senders, ..Stopper::default() });
        let style = if hosts.job.hosts.len() == 1 { Style::Alone } else { Style::Job };
        Self { stopper, style, launched: None, _diverted: None }
    }

    /// Ctrl-C stops the job, a second kills it, and a third ends the command.
    pub fn controlling(hosts: &Hosts, id: &str) -> Self {
        let watch = Self::observing(hosts, id);
        let stopper = watch.stopper.clone();
        let diverted = interrupt::divert(move |signal| {
            let kill = stopper.signal.compare_exchange(0, signal, SeqCst, SeqCst).is_err();
            if kill && stopper.killing.swap(true, SeqCst) {
                return false;
            }
            let stopper = stopper.clone();
            // The terminal or a connection may be blocked, and the next signal must get through.
            std::thread::spawn(move || {
                stopper.stop(kill);
                match kill {
                    false => info!("stopping the job on every host; press Ctrl-C again to kill it"),
                    true => info!("killing the job"),
                }
            });
            true
        });
        Self { launched: Some(Mutex::default()), _diverted: Some(diverted), ..watch }
    }

    pub fn follow(&self, host: &mut Host, until: Until, last_lines: Option<usize>) -> Outcome {
        let index = host.plan.target.index;
        let link = host.link()?;
        link.console.style = self.style;
        // The stop may have come before this host had a run to stop.
        if self.is_stopping() {
            link.send(&self.stopper.request(self.stopper.killing.load(SeqCst)))?;
        }
        let (job, id) = (self.stopper.job.clone(), self.stopper.id.clone());
        let mut reply = link.ask(&Request::Logs { job, id, until, last_lines })?;
        if let Reply::Launched(nodes) = reply {
            self.note_launch(index, nodes);
            reply = link.reply()?;
        }
        host.accept(reply)
    }

    fn note_launch(&self, host: usize, nodes: Vec<Node>) {
        let Some(launched) = &self.launched else { return };
        let mut launched = launched.lock();
        launched.insert(host, nodes);
        if launched.len() == self.stopper.senders.len() {
            info!("started\n{}", process_table(launched.values().flatten()).trim_end());
        }
    }

    /// Once the nodes have met, they tell each other of a failure, with its cause. Before that,
    /// the others would wait out the join timeout.
    pub fn stop_others_if_uninformed(&self, host: &Host, followed: &Outcome) {
        let has_met = |it: &RunStatus| it.nodes.iter().any(|node| node.launches > 0);
        let has_told = |it: &RunStatus| it.is_healthy() || (it.end().is_some() && has_met(it));
        let is_uninformed = followed.is_err() || !host.status.as_ref().is_some_and(has_told);
        if is_uninformed && !host.plan.is_expendable() {
            self.stopper.stop(false);
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopper.stopping.load(SeqCst) || self.stopper.signal.load(SeqCst) != 0
    }

    /// The signal with which the operator stopped the job.
    pub fn into_signal(self) -> Option<u8> {
        Some(self.stopper.signal.load(SeqCst)).filter(|signal| *signal != 0)
    }
}

impl Stopper {
    fn request(&self, kill: bool) -> Request {
        Request::Signal { job: self.job.clone(), id: self.id.clone(), kill }
    }

    fn stop(&self, kill: bool) {
        if !self.stopping.swap(true, SeqCst) || kill {
            for host in &self.senders {
                // A lost host is reported by whoever reads from it, and stops by itself.
                let _ = host.message(&self.request(kill));
            }
        }
    }
}

/// The processes of each node's latest attempt.
pub fn process_table<'a>(nodes: impl Iterator<Item = &'a Node>) -> String {
    let rows = nodes.flat_map(|node| {
        let latest = node.processes.last().map(|process| process.attempt);
        node.processes.iter().filter(move |p| Some(p.attempt) == latest).map(|process| {
            let pid = process.pid.to_string();
            let command = shell_line(&process.argv);
            [node.host.clone(), node.role.to_string(), node.index.to_string(), pid, command]
        })
    });
    table(["HOST", "ROLE", "INDEX", "PID", "COMMAND"], rows)
}
