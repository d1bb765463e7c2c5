//! The processes of the current attempt, as `trainit status` shows them.

use std::cell::Cell;
use std::rc::Rc;

use nix::unistd::Pid;

use crate::base::outcome::Exit;
use crate::gang::ProcessStatus;
use crate::node::logs::Activity;

#[derive(Default)]
pub struct Watched(Vec<Rc<Entry>>);

pub struct Entry {
    pub name: String,
    pub rank: Option<u32>,
    pub pid: Pid,
    pub activity: Activity,
    pub exit: Cell<Option<Exit>>,
}

impl Watched {
    pub fn add(&mut self, entry: Entry) -> Rc<Entry> {
        let entry = Rc::new(entry);
        self.0.push(entry.clone());
        entry
    }

    pub fn describe(&self) -> Vec<ProcessStatus> {
        let describe = |entry: &Rc<Entry>| ProcessStatus {
            name: entry.name.clone(),
            rank: entry.rank,
            pid: entry.pid.as_raw(),
            exit: entry.exit.get(),
            seconds_since_output: entry.activity.since_output().map(|idle| idle.as_secs()),
        };
        let mut all: Vec<_> = self.0.iter().map(describe).collect();
        all.sort_by_key(|process| process.rank);
        all
    }
}
