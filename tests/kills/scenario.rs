//! All that a seed decides about a job.

use std::time::Duration;

use crate::layout::{Layout, Style};
use crate::support::Random;

pub const KILLS_PER_JOB: usize = 4;

#[derive(Debug, Clone)]
pub struct Scenario {
    pub seed: u64,
    pub layout: Layout,
    pub place: Place,
    pub shared_disk: bool,
    pub keep_generations: usize,
    pub habits: Habits,
    pub kills: Vec<Kill>,
}

/// Where the saves are kept safe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Bucket,
    LocalPath,
    NoUrl,
    /// The job runs without `--checkpoint`.
    Nowhere,
}

/// How the script behaves.
#[derive(Debug, Clone, Copy)]
pub struct Habits {
    /// From the end of one save to the start of the next.
    pub interval: Duration,
    /// The longest pause within and between files.
    pub pause_ms: u64,
    /// How long a rank may start its save after the others.
    pub lag_ms: u64,
    pub keep_saves: usize,
    /// Otherwise the leader alone deletes old folders.
    pub every_node_rotates: bool,
    pub pointer_in_place: bool,
    pub appends_to_log: bool,
    pub saves_on_sigterm: bool,
    pub on_lost_peer: OnLostPeer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnLostPeer {
    Crash,
    Hang,
    /// If it has a handler, it writes its own files of one more save and exits 0.
    SaveAlone,
}

#[derive(Debug, Clone, Copy)]
pub struct Kill {
    /// How many saves finish before it is aimed.
    pub after_saves: u64,
    pub aim: Aim,
    /// How many moments of that kind it lets pass.
    pub skip: u64,
    pub victim: Victim,
    /// A bit for each node that comes back with an empty disk, if it was ended.
    pub fresh_disks: u64,
    pub request: Fate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Aim {
    /// Between two system calls of a save.
    Saving,
    /// Between two of the script's deletions.
    Rotating,
    /// While the bucket is asked to take a file or a manifest.
    Uploading,
    /// While the bucket is asked to delete one.
    Pruning,
    /// While the bucket is asked for a file.
    Restoring,
    /// Right after a change below a URL that is a local path.
    ChangingUrl,
    /// Right after a change on a node's disk while no rank runs.
    Preparing,
    /// At some time between two saves.
    Training,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Victim {
    Node(usize),
    AllNodes,
    Rank(usize),
    /// SIGTERM to a node. The others are SIGKILL.
    Stop(usize),
}

/// What becomes of the request at which a kill lands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Lost,
    /// The store has done it, but not yet said so.
    Unanswered,
    /// It reaches the store this long after the kill.
    Late(Duration),
}

impl Scenario {
    /// Styles, places and aims take turns, so that a few seeds in a row cover them all.
    pub fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let style = Style::ALL[seed as usize % Style::ALL.len()];
        let place = match seed % 10 {
            3 | 7 => Place::LocalPath,
            // With no URL, nothing can bring back a file that was overwritten.
            9 if style.stem().is_some() => Place::NoUrl,
            _ => Place::Bucket,
        };
        let nodes = random.pick(&[2, 2, 3]);
        let ranks_per_node = if nodes == 2 { random.pick(&[1, 1, 2]) } else { 1 };
        let in_parts = random.one_in(16);
        let largest = if in_parts { 9 << 20 } else { random.within(200..200_000) as usize };
        let is_fast = style.has_marked_steps() && !in_parts && random.one_in(2);
        let habits = Habits {
            interval: Duration::from_millis(random.within(match is_fast {
                true => 100..400,
                false => 2500..3000,
            })),
            pause_ms: if is_fast { random.pick(&[0, 5]) } else { random.pick(&[0, 10, 50]) },
            lag_ms: if is_fast { random.pick(&[0, 100]) } else { random.pick(&[0, 100, 400]) },
            // With no URL, nothing can bring back a save that the script has deleted either.
            keep_saves: if place == Place::NoUrl { 3 } else { random.pick(&[1, 2, 2, 3]) },
            every_node_rotates: random.one_in(3),
            pointer_in_place: random.one_in(2),
            appends_to_log: random.one_in(4),
            saves_on_sigterm: random.one_in(2),
            on_lost_peer: random.pick(&[
                OnLostPeer::Crash,
                OnLostPeer::Hang,
                OnLostPeer::SaveAlone,
            ]),
        };
        let mut scenario = Self {
            seed,
            layout: Layout { style, nodes, ranks_per_node, largest },
            place,
            shared_disk: place == Place::NoUrl || (style != Style::SamePath && random.one_in(3)),
            keep_generations: random.pick(&[1, 1, 2, 3]),
            habits,
            kills: Vec::new(),
        };
        for aim in scenario.aims() {
            scenario.add_kill(aim, is_fast, &mut random);
        }
        scenario
    }

    /// What needs an earlier generation comes late in the job.
    fn aims(&self) -> [Aim; KILLS_PER_JOB] {
        use Aim::*;
        let rotating = if self.layout.style.stem().is_some() { Rotating } else { Saving };
        let choices: &[_] = match self.place {
            Place::Bucket => &[
                [Saving, Uploading, Pruning, Restoring],
                [Uploading, rotating, Pruning, Restoring],
                [Training, Uploading, Restoring, Saving],
                [Saving, Preparing, Pruning, Restoring],
            ],
            Place::LocalPath => &[
                [Saving, ChangingUrl, ChangingUrl, Preparing],
                [ChangingUrl, rotating, Preparing, ChangingUrl],
            ],
            Place::NoUrl | Place::Nowhere => &[[Saving, Training, rotating, Preparing]],
        };
        choices[(self.seed + self.seed / 10) as usize % choices.len()]
    }

    fn add_kill(&mut self, aim: Aim, is_fast: bool, random: &mut Random) {
        let node = random.within(0..self.layout.nodes as u64) as usize;
        let rank = random.within(0..self.layout.ranks() as u64) as usize;
        let victim = match random.within(0..10) {
            0..2 => Victim::Node(0),
            2..5 => Victim::Node(node),
            5..7 => Victim::AllNodes,
            7 => Victim::Rank(rank),
            _ => Victim::Stop(node),
        };
        let files = self.layout.parts(1).len() as u64;
        let (saves, moments) = match aim {
            Aim::Saving => (3, 3 * files),
            Aim::Uploading => (2, files + 1),
            Aim::Rotating | Aim::Restoring => (1, files),
            Aim::Pruning => (1, 3),
            Aim::ChangingUrl => (2, 3 * files + 6),
            Aim::Preparing => (1, 3 * files),
            Aim::Training => (2, 1),
        };
        let comes_at_once = matches!(aim, Aim::Restoring | Aim::Preparing);
        if aim == Aim::Restoring {
            // Something must be missing for there to be a restore.
            let before = self.kills.last_mut().unwrap();
            before.fresh_disks = u64::MAX;
            if self.shared_disk || matches!(before.victim, Victim::Rank(_)) {
                before.victim = Victim::AllNodes;
            }
        }
        let late = Fate::Late(Duration::from_millis(random.within(0..400)));
        self.kills.push(Kill {
            after_saves: random.within(0..if is_fast && !comes_at_once { 8 } else { saves }),
            aim,
            skip: random.within(0..moments),
            victim,
            fresh_disks: random.any(),
            request: random.pick(&[Fate::Lost, Fate::Unanswered, late]),
        });
    }
}
