//! The training script. Each rank is a real process, rank.py, that a thread here leads from one
//! system call to the next. So a kill can land between any two, and the barrier needs no file.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::attempt::{Attempt, Met};
use crate::diary::{Checked, Diary};
use crate::judge::{Judge, agreed};
use crate::killer::Killer;
use crate::layout::{LOG, POINTER, Stamp, Style};
use crate::scenario::{Aim, OnLostPeer, Scenario};
use crate::support::Random;
use crate::view::View;

/// Nearly the quiet after which trainit may take a save for finished.
const TOO_LONG: Duration = Duration::from_millis(1700);

pub struct Script {
    pub scenario: Scenario,
    /// Each node's checkpoint folder.
    pub dirs: Vec<PathBuf>,
    pub diary: Arc<Diary>,
    pub killer: Arc<Killer>,
    pub judge: Mutex<Judge>,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    /// Those that ranks may still join, by `TRAINIT_ATTEMPT`.
    pub attempts: Mutex<HashMap<String, Arc<Attempt>>>,
    nonces: AtomicU64,
    pub starts: AtomicU64,
    /// Starts that had a save to go on from.
    pub resumes: AtomicU64,
    pub saves: AtomicU64,
    /// The next save is the last.
    pub should_finish: AtomicBool,
    /// The save after which all ranks exited 0.
    pub ended_with: Mutex<Option<Stamp>>,
    /// A busy machine stretched a pause within a save beyond what trainit allows for.
    pub stalled: AtomicBool,
}

/// Why a rank cannot go on.
enum Halt {
    Dead,
    LostPeer,
}

type Going<T = ()> = Result<T, Halt>;

struct Rank<'a> {
    script: &'a Script,
    attempt: Arc<Attempt>,
    rank: usize,
    dir: &'a Path,
    link: BufReader<TcpStream>,
    random: Random,
    got_sigterm: bool,
    /// The step of the last save that it began or resumed from.
    step: Option<u64>,
    /// What its system calls are part of.
    doing: Option<Aim>,
}

impl Script {
    /// Leads the rank that has connected, to its end.
    pub fn lead(&self, link: TcpStream) {
        let (mut link, mut hello) = (BufReader::new(link), String::new());
        let _ = link.read_line(&mut hello);
        let hello: Vec<_> = hello.trim_end_matches('\n').split('\t').collect();
        let [pid, rank, life, attempt, resume_from] = hello[..] else { return };
        let (pid, rank) = (Pid::from_raw(pid.parse().unwrap()), rank.parse().unwrap());
        let layout = self.scenario.layout;
        let mut attempts = self.progress.attempts.lock().unwrap();
        if !self.killer.add_rank(rank, life.parse().unwrap(), pid) {
            return;
        }
        let new =
            || Arc::new(Attempt::new(layout.ranks(), self.progress.nonces.fetch_add(1, SeqCst)));
        let attempt = attempts.entry(attempt.into()).or_insert_with(new).clone();
        drop(attempts);
        let mut rank = Rank {
            script: self,
            random: Random(self.scenario.seed << 32 | attempt.nonce << 8 | rank as u64),
            attempt,
            rank,
            dir: &self.dirs[layout.node_of(rank)],
            link,
            got_sigterm: false,
            step: None,
            doing: None,
        };
        let ended = rank.start(resume_from).and_then(|()| rank.train());
        rank.attempt.leave();
        rank.doing = None;
        let code = match ended {
            Err(Halt::LostPeer) => rank.go_on_alone(),
            other => other.map(|()| 0),
        };
        self.killer.remove_rank(pid);
        let _ = code.and_then(|code| rank.order(&format!("exit\t{code}"), &[]));
    }
}

impl Rank<'_> {
    fn start(&mut self, resume_from: &str) -> Going {
        let script = self.script;
        let found = self.look(resume_from);
        // Once the rank is dead, its folder may change.
        self.order("sleep\t0", &[])?;
        match found {
            Ok(saves) => self.attempt.seen.lock().unwrap().push(saves),
            Err(why) => return Err(self.fail(format!("rank {} sees {why}", self.rank))),
        }
        self.barrier()?;
        let newest = agreed(&self.attempt.seen.lock().unwrap());
        let newest = newest.map_err(|why| self.fail(format!("the ranks see {why}")))?;
        if self.rank == 0 {
            script.diary.note(format!("attempt {} starts from {newest:?}", self.attempt.nonce));
            let checked = script.judge.lock().unwrap().check_start(newest);
            checked.map_err(|why| self.fail(why))?;
            script.progress.starts.fetch_add(1, SeqCst);
            script.progress.resumes.fetch_add(newest.is_some().into(), SeqCst);
        }
        self.barrier()?;
        self.step = Some(newest.map_or(0, |save| save.step));
        Ok(())
    }

    fn look(&self, resume_from: &str) -> Checked<Vec<Stamp>> {
        let layout = &self.script.scenario.layout;
        let saves = View::of(self.dir).whole_saves(layout, layout.node_of(self.rank))?;
        let newest = saves.last().map(|save| self.dir.join(layout.save_name(save.step)));
        if newest.unwrap_or_default() != Path::new(resume_from) {
            return Err(format!("TRAINIT_RESUME_FROM={resume_from}, and the saves {saves:?}"));
        }
        Ok(saves)
    }

    /// The rank stays, as a restart would change the evidence.
    fn fail(&mut self, why: String) -> Halt {
        self.script.diary.fail(why);
        let _ = self.order("sleep\t600", &[]);
        Halt::Dead
    }

    /// Saves until it is told to finish, or gets SIGTERM. The first save comes soon.
    fn train(&mut self) -> Going {
        let Script { scenario, progress, killer, diary, .. } = self.script;
        let mut interval = scenario.habits.interval.min(Duration::from_millis(300));
        loop {
            self.compute(interval)?;
            interval = scenario.habits.interval;
            let is_last = self.meet(self.got_sigterm || progress.should_finish.load(SeqCst))?;
            // A file that is open as the signal comes, and not written again, counts as cut off.
            while is_last && !self.got_sigterm && !progress.should_finish.load(SeqCst) {
                self.order("train\t0.1", &[])?;
            }
            let stamp = self.save()?;
            self.rotate()?;
            if self.attempt.finish_save() {
                diary.note(format!("saved {stamp:?}"));
                progress.saves.fetch_add(1, SeqCst);
                killer.count_save();
            }
            if is_last {
                self.barrier()?;
                *progress.ended_with.lock().unwrap() = Some(stamp);
                return Ok(());
            }
        }
    }

    fn compute(&mut self, interval: Duration) -> Going {
        let before = interval.mul_f64(self.random.within(0..1000) as f64 / 1000.0);
        self.order(&format!("train\t{}", before.as_secs_f32()), &[])?;
        if self.rank == 0 {
            self.script.killer.pass(Aim::Training);
            if self.script.scenario.habits.appends_to_log {
                self.order(&format!("open\t{}\tab", self.dir.join(LOG).display()), &[])?;
                self.order("write\t5", b"loss\n")?;
                self.order("close", &[])?;
            }
        }
        self.order(&format!("train\t{}", (interval - before).as_secs_f32()), &[])
    }

    fn save(&mut self) -> Going<Stamp> {
        let Scenario { layout, habits, .. } = self.script.scenario;
        let stamp = Stamp { step: self.step.unwrap() + 1, nonce: self.attempt.nonce };
        self.step = Some(stamp.step);
        self.pause(habits.lag_ms)?;
        for part in layout.parts(stamp.step) {
            if part.after_barrier {
                self.barrier()?;
            }
            if part.rank == self.rank {
                self.write(&part.path, part.draft.as_deref(), &part.bytes(stamp))?;
            }
        }
        if layout.style == Style::DeepSpeed && self.rank == 0 {
            let draft = (!habits.pointer_in_place).then_some("latest.tmp");
            self.write(POINTER, draft, layout.save_name(stamp.step).as_bytes())?;
        }
        self.doing = None;
        // The Trainer rotates while other ranks may still be writing.
        if layout.style != Style::Trainer && !self.attempt.is_broken() {
            self.barrier()?;
        }
        Ok(stamp)
    }

    fn write(&mut self, path: &str, draft: Option<&str>, bytes: &[u8]) -> Going {
        let written = self.dir.join(draft.unwrap_or(path));
        self.change(Aim::Saving, &format!("open\t{}\twb", written.display()), &[])?;
        for half in bytes.chunks(bytes.len().div_ceil(2)) {
            self.change(Aim::Saving, &format!("write\t{}", half.len()), half)?;
        }
        self.change(Aim::Saving, "close", &[])?;
        if draft.is_some() {
            let order = format!("rename\t{}\t{}", written.display(), self.dir.join(path).display());
            self.change(Aim::Saving, &order, &[])?;
        }
        Ok(())
    }

    /// Deletes old saves a file at a time, in an order that may leave the marker for last.
    fn rotate(&mut self) -> Going {
        let Scenario { layout, habits, shared_disk, .. } = self.script.scenario;
        let is_flat = layout.style == Style::FlatFiles;
        let leads_node = self.rank.is_multiple_of(layout.ranks_per_node);
        let has_own_turn = habits.every_node_rotates && leads_node && !shared_disk;
        if !(is_flat || self.rank == 0 || has_own_turn) || self.attempt.is_broken() {
            return Ok(());
        }
        let View { files, folders } = View::of(self.dir);
        let mut files: Vec<_> = files.into_keys().collect();
        files.retain(|path| !is_flat || path.ends_with(&format!("-{}.pt", self.rank)));
        files.sort_by_cached_key(|_| self.random.within(0..1000));
        let paths = || files.iter().chain(&folders);
        let steps: BTreeSet<_> = paths().filter_map(|path| layout.style.step_in(path)).collect();
        for &step in steps.iter().take(steps.len().saturating_sub(habits.keep_saves)) {
            for path in paths().filter(|path| layout.style.step_in(path) == Some(step)) {
                let order = format!("remove\t{}", self.dir.join(path).display());
                self.change(Aim::Rotating, &order, &[])?;
                if is_flat {
                    // It has only this file to delete, but the other ranks have theirs.
                    self.script.killer.pass(Aim::Rotating);
                }
            }
        }
        self.doing = None;
        Ok(())
    }

    /// Returns the exit code.
    fn go_on_alone(&mut self) -> Going<u8> {
        let habit = self.script.scenario.habits.on_lost_peer;
        while habit != OnLostPeer::Crash && !self.got_sigterm {
            self.order("train\t60", &[])?;
        }
        if habit == OnLostPeer::SaveAlone && self.step.is_some() {
            self.script.diary.note(format!("rank {} saves alone", self.rank));
            return Ok(self.save().is_err().into());
        }
        Ok(1)
    }

    /// One system call of a save or a rotation. A kill may land before any but the first.
    fn change(&mut self, phase: Aim, order: &str, bytes: &[u8]) -> Going {
        let Script { scenario, killer, progress, .. } = self.script;
        if self.doing.replace(phase) == Some(phase) {
            killer.pass(phase);
            self.pause(scenario.habits.pause_ms)?;
        }
        self.order(order, bytes)?;
        if self.attempt.changed(Instant::now()) > TOO_LONG {
            progress.stalled.store(true, SeqCst);
        }
        Ok(())
    }

    fn pause(&mut self, longest_ms: u64) -> Going {
        match self.random.within(0..longest_ms + 1) {
            0 => Ok(()),
            ms => self.order(&format!("sleep\t{}", ms as f32 / 1000.0), &[]),
        }
    }

    fn barrier(&mut self) -> Going {
        self.meet(false).map(drop)
    }

    /// A barrier that also says whether any rank voted for something.
    fn meet(&mut self, vote: bool) -> Going<bool> {
        let round = self.attempt.arrive(vote);
        loop {
            match self.attempt.wait(round) {
                Met::All { any_vote } => return Ok(any_vote),
                Met::Never => return Err(Halt::LostPeer),
                // A rank that never started cannot be missed in any other way.
                Met::NotYet if self.got_sigterm && self.step.is_none() => {
                    return Err(Halt::LostPeer);
                }
                Met::NotYet => self.order("sleep\t0", &[])?,
            }
        }
    }

    fn order(&mut self, order: &str, bytes: &[u8]) -> Going {
        let mut answer = [0];
        let sent = self.link.get_ref().write_all(&[order.as_bytes(), b"\n", bytes].concat());
        sent.and_then(|()| self.link.read_exact(&mut answer)).map_err(|_| Halt::Dead)?;
        self.got_sigterm = answer == *b"S";
        Ok(())
    }
}
