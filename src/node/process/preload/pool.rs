//! The node's standbys: one for each local rank, replaced while that rank trains.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::PipeWriter;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::OwnedReadHalf;
use tokio::process::Child;
use tokio::task::{JoinHandle, spawn_local};

use super::standby::{self, Standby};
use crate::base::crypto::random_hex;
use crate::base::error::Result;
use crate::job::plan::Job;
use crate::job::programs::PythonCall;
use crate::node::process::command::Command;
use crate::node::process::run_dir::RunDir;
use crate::node::process::stop::Tree;
use crate::os::host::read_text;

/// Where cores are few, the next imports leave them to the ranks' own start for this long.
const HEAD_START: Duration = Duration::from_secs(2);
const LAST_LINES: usize = 20;
const CORES_A_RANK_WITH_NO_WAIT: u32 = 3;

pub struct Pool {
    job: Arc<Job>,
    tree: Rc<Tree>,
    /// Set once the node has begun to prepare, and only under `--preload`.
    hook_dir: OnceCell<PathBuf>,
    /// By local rank, each with the task that listens to it until it has become that rank.
    waiting: RefCell<HashMap<u32, (Standby, JoinHandle<()>)>>,
    /// The latest attempt whose ranks have been started.
    attempt: Cell<u32>,
    /// How long the last standby took to import.
    import_time: Cell<Duration>,
    is_probed: Cell<bool>,
    is_closed: Cell<bool>,
    /// Modules that have turned out not to be importable ahead.
    skip: RefCell<BTreeSet<String>>,
    /// Every rank would say the same.
    said: RefCell<HashSet<String>>,
}

#[derive(Deserialize)]
struct News {
    say: Option<String>,
    skip: Option<String>,
    /// The packages that it has imported.
    ready: Option<String>,
}

impl Pool {
    pub fn new(job: Arc<Job>, tree: Rc<Tree>) -> Self {
        let (hook_dir, waiting, is_probed, is_closed, skip, said) = Default::default();
        let (attempt, import_time) = Default::default();
        Self {
            job,
            tree,
            hook_dir,
            waiting,
            attempt,
            import_time,
            is_probed,
            is_closed,
            skip,
            said,
        }
    }

    pub fn open(&self, dir: &RunDir) -> Result<()> {
        dir.write("sitecustomize.py", include_str!("sitecustomize.py"))?;
        dir.write("trainit_imports.py", include_str!("trainit_imports.py"))?;
        self.hook_dir.get_or_init(|| dir.path().to_owned());
        Ok(())
    }

    pub fn close(&self) {
        self.is_closed.set(true);
        self.waiting.take();
    }

    /// Starts a standby for the rank that `expected` describes. The error says why there is none.
    pub async fn warm(self: &Rc<Self>, expected: Command) -> Result<(), String> {
        let Some((slot, dir)) = expected.local_rank.zip(self.hook_dir.get()) else { return Ok(()) };
        let call = PythonCall::of(&expected.argv)
            .ok_or("the command is not `python SCRIPT` or `python -m MODULE`")?;
        let cannot_run = |error| format!("Python cannot be started ahead: {error}");
        if !self.is_probed.get() {
            if !standby::runs_hook(&expected, call, dir).await.map_err(cannot_run)? {
                return Err("this Python is older than 3.8, or ignores PYTHONPATH".into());
            }
            self.is_probed.set(true);
        }
        if self.is_closed.get() || self.waiting.borrow().contains_key(&slot) {
            return Ok(());
        }
        let (skip, tree) = (self.skip.borrow().clone(), self.tree.clone());
        // Other users may enter that folder, but not list it.
        let name = random_hex().map_err(|error| error.message)?;
        let printed = ["stdout", "stderr"].map(|stream| dir.join(format!("{name}.{stream}")));
        let started =
            Standby::start(expected, call, &self.job.preload, &skip, dir, &printed, tree).await;
        let (standby, news) = started.map_err(cannot_run)?;
        if !self.is_closed.get() {
            let listening = spawn_local(self.clone().listen(news, printed));
            self.waiting.borrow_mut().insert(slot, (standby, listening));
        }
        Ok(())
    }

    /// The process for `command`, if one is waiting that can be it. `attempt` is the current one.
    pub fn take(
        self: &Rc<Self>,
        command: &Command,
        attempt: u32,
        streams: [&Option<PipeWriter>; 2],
    ) -> Option<Child> {
        let slot = command.local_rank.filter(|_| self.hook_dir.get().is_some())?;
        let (standby, listening) = self.waiting.borrow_mut().remove(&slot).unzip();
        let child = standby.and_then(|standby| {
            standby.hand_over(command, streams).map_err(|why| self.start_cold(&why)).ok()
        });
        self.attempt.set(attempt);
        if self.job.cluster.elastic.is_some() || attempt < self.job.limits.max_restarts {
            let listening = listening.filter(|_| child.is_some());
            spawn_local(self.clone().replace(successor(command, attempt + 1), attempt, listening));
        }
        child
    }

    pub fn start_cold(&self, why: &str) {
        self.say_once(format!("starting cold: {why}"), true);
    }

    async fn replace(
        self: Rc<Self>,
        next: Command,
        attempt: u32,
        listening: Option<JoinHandle<()>>,
    ) {
        if self.job.facts.cpus() < self.job.ranks.count.max(1) * CORES_A_RANK_WITH_NO_WAIT {
            match listening {
                // It ends with the rank's imports.
                Some(listening) => drop(listening.await),
                None => tokio::time::sleep(self.import_time.get()).await,
            }
            tokio::time::sleep(HEAD_START).await;
        }
        // That attempt has begun without it, and these imports would slow its ranks' own.
        if self.attempt.get() != attempt {
            return;
        }
        if let Err(why) = self.warm(next).await {
            self.start_cold(&why);
        }
    }

    async fn listen(self: Rc<Self>, news: OwnedReadHalf, printed: [PathBuf; 2]) {
        let (started, mut lines) = (Instant::now(), BufReader::new(news).lines());
        while let Ok(Some(line)) = lines.next_line().await {
            let Ok(News { say, skip, ready }) = serde_json::from_str(&line) else { continue };
            self.skip.borrow_mut().extend(skip);
            say.into_iter().for_each(|text| self.say_once(text, true));
            if ready.is_some() {
                self.import_time.set(started.elapsed());
            }
            match ready.as_deref() {
                None => {}
                Some("") => self.say_once("there is nothing to import ahead".into(), true),
                Some(packages) => self.say_once(format!("imported {packages}"), false),
            }
        }
        let last_words = String::from_iter(printed.iter().flat_map(|path| read_text(path)));
        // They are gone if its imports ended well.
        printed.iter().for_each(|path| drop(std::fs::remove_file(path)));
        let lines = Vec::from_iter(last_words.lines());
        if !lines.is_empty() && !self.is_closed.get() {
            let last = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n  | ");
            self.say_once(
                format!("Python ended while it imported, after printing:\n  | {last}"),
                true,
            );
        }
    }

    fn say_once(&self, text: String, is_warning: bool) {
        let line = crate::base::secret::redact_credentials(&format!("preload: {text}"));
        match (self.said.borrow_mut().insert(text), is_warning) {
            (true, true) => tracing::warn!("{line}"),
            (true, false) => tracing::info!("{line}"),
            (false, _) => tracing::debug!("{line}"),
        }
    }
}

/// The same rank in the next attempt, as far as it can be foreseen.
fn successor(command: &Command, attempt: u32) -> Command {
    let mut next = command.like();
    for name in ["TRAINIT_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"] {
        if next.env.get(name).is_some() {
            next.env.set(name, attempt.to_string());
        }
    }
    next
}
