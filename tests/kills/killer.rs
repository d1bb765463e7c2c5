//! Holds the next kill, and strikes on the thread that meets its moment, so that the moment waits.

use std::sync::{Arc, Mutex};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::diary::Diary;
use crate::layout::Layout;
use crate::scenario::{Aim, Kill, Victim};
use crate::support::Signal;

pub struct Killer {
    layout: Layout,
    diary: Arc<Diary>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each living node's process, and the number of that life.
    nodes: Vec<Option<(Pid, u64)>>,
    ranks: Vec<(usize, Pid)>,
    armed: Option<Kill>,
    landed: Option<Landed>,
}

#[derive(Debug, Clone, Copy)]
pub struct Landed {
    pub phase: Aim,
    pub victim: Victim,
    pub all_ranks_ran: bool,
}

impl Killer {
    pub fn new(layout: Layout, diary: Arc<Diary>) -> Self {
        let state = State { nodes: vec![None; layout.nodes], ..State::default() };
        Self { layout, diary, state: Mutex::new(state) }
    }

    /// Starts a node, so that none of its ranks can report before it is known.
    pub fn add_node(&self, node: usize, life: u64, start: impl FnOnce() -> Pid) {
        let mut state = self.state.lock().unwrap();
        state.nodes[node] = Some((start(), life));
    }

    /// Returns false for a rank that was only just starting when its node was killed.
    pub fn add_rank(&self, rank: usize, life: u64, pid: Pid) -> bool {
        let mut state = self.state.lock().unwrap();
        let lives = state.nodes[self.layout.node_of(rank)].is_some_and(|node| node.1 == life);
        state.ranks.extend(lives.then_some((rank, pid)));
        lives
    }

    pub fn remove_rank(&self, pid: Pid) {
        self.state.lock().unwrap().ranks.retain(|rank| rank.1 != pid);
    }

    pub fn has_ranks(&self) -> bool {
        !self.state.lock().unwrap().ranks.is_empty()
    }

    pub fn arm(&self, kill: Option<Kill>) {
        self.state.lock().unwrap().armed = kill;
    }

    pub fn armed(&self) -> Option<Kill> {
        self.state.lock().unwrap().armed
    }

    /// For a kill whose moment has not come.
    pub fn aim_at_a_save(&self) {
        if let Some(kill) = &mut self.state.lock().unwrap().armed {
            (kill.aim, kill.after_saves) = (Aim::Saving, 0);
        }
    }

    pub fn take_landed(&self) -> Option<Landed> {
        self.state.lock().unwrap().landed.take()
    }

    pub fn count_save(&self) {
        if let Some(kill) = &mut self.state.lock().unwrap().armed {
            kill.after_saves = kill.after_saves.saturating_sub(1);
        }
    }

    pub fn pass(&self, moment: Aim) {
        if let Some(kill) = self.take_if_due(moment) {
            self.strike(kill);
        }
    }

    /// The caller must `strike` with it.
    pub fn take_if_due(&self, moment: Aim) -> Option<Kill> {
        let armed = &mut self.state.lock().unwrap().armed;
        let kill = armed.as_mut().filter(|kill| kill.aim == moment && kill.after_saves == 0)?;
        if kill.skip == 0 {
            return armed.take();
        }
        kill.skip -= 1;
        None
    }

    pub fn strike(&self, Kill { aim, victim, .. }: Kill) {
        let mut state = self.state.lock().unwrap();
        let all_ranks_ran = state.ranks.len() == self.layout.ranks();
        let victim = match victim {
            Victim::Rank(rank) if !all_ranks_ran => Victim::Node(self.layout.node_of(rank)),
            victim => victim,
        };
        let is_ended = |node| match victim {
            Victim::Node(own) => node == own,
            Victim::AllNodes => true,
            Victim::Rank(_) => false,
            // Nodes that have not met cannot pass a stop on.
            Victim::Stop(own) => node == own || !all_ranks_ran,
        };
        let mut doomed = Vec::new();
        for (_, slot) in state.nodes.iter_mut().enumerate().filter(|(node, _)| is_ended(*node)) {
            match (victim, *slot) {
                (_, None) => {}
                (Victim::Stop(_), Some((init, _))) => _ = kill(init, Signal::SIGTERM),
                (_, Some((init, _))) => {
                    doomed.extend(children(init).into_iter().chain([init]));
                    *slot = None;
                }
            }
        }
        let State { nodes, ranks, .. } = &mut *state;
        let dies = |&mut (rank, _): &mut (usize, Pid)| {
            victim == Victim::Rank(rank) || nodes[self.layout.node_of(rank)].is_none()
        };
        doomed.extend(ranks.extract_if(.., dies).map(|(_, pid)| pid));
        // All stop first, so that none can act on another's death. Some may have ended already.
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            doomed.iter().for_each(|&pid| _ = kill(pid, signal));
        }
        self.diary.note(format!("KILL {victim:?} while {aim:?}"));
        state.landed = Some(Landed { phase: aim, victim, all_ranks_ran });
    }
}

/// A walk through all of `/proc` would let the moment pass.
fn children(parent: Pid) -> Vec<Pid> {
    let listed = std::fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"));
    let listed = listed.unwrap_or_default();
    listed.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
}
