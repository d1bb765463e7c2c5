//! Watches whether the ranks become one job: what launchers the command really runs, and whether
//! anything opens the rendezvous port. It reads `/proc` on a thread of its own, and stops when it knows.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::launch::Launch;
use super::stand_in;
use crate::base::error::Result;
use crate::job::plan::Job;
use crate::job::programs::{Call, Shape};
use crate::node::process::environment::Environment;
use crate::node::process::run_dir::own_path;
use crate::os::host;
use crate::os::init::tree::{Entry, Family};

/// Ranks have usually met by then, even after slow imports.
const USUAL_MEETING_TIME: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Reading a process that is stuck on a volume can block.
const LAST_LOOK_DEADLINE: Duration = Duration::from_secs(2);

pub struct Watcher {
    family: Family,
    /// What the command was given.
    env: Environment,
    /// `None` where launchers are the user's own business.
    shape: Option<Shape>,
    /// On the node whose rank should open it.
    rendezvous: Option<Rendezvous>,
}

struct Rendezvous {
    port: u16,
    ranks: u32,
}

impl Watcher {
    pub fn new(job: &Job, launch: &Launch, family: Family) -> Self {
        let Launch { assignment, plan, env, .. } = launch;
        let first = plan.processes.first();
        let env = first.map_or(env.clone(), |process| env.clone().with(&process.env));
        let call = assignment.command.calls.direct.as_ref();
        let ranks = assignment.world_size();
        let leads = assignment.me().member.node_rank == 0
            && first.is_some_and(|it| it.placement.is_none_or(|placement| placement.rank == 0));
        let port = env.get("MASTER_PORT").and_then(|port| port.to_str()?.parse().ok());
        let is_expected = leads && ranks > 1 && job.meets_at_the_base_port();
        let port = port.filter(|_| is_expected && call.is_none_or(|call| !call.has_own_port()));
        let is_hidden = call.is_none() && (ranks > 1 || job.needs_remote_shell());
        let shape = plan.shape.clone().filter(|_| is_hidden);
        Self { family, env, shape, rendezvous: port.map(|port| Rendezvous { port, ranks }) }
    }

    /// Returns when it knows, or has taken a last look after `succeeded`.
    pub async fn verdict(self, succeeded: impl Future<Output = ()>) -> Result<()> {
        if self.shape.is_none() && self.rendezvous.is_none() {
            return Ok(());
        }
        let ((finish, finished), (tell, mut verdict)) = (mpsc::channel(), oneshot::channel());
        // Without the thread there is no verdict, and the job goes on.
        let _ = std::thread::Builder::new().spawn(move || drop(tell.send(self.watch(&finished))));
        tokio::select! {
            verdict = &mut verdict => return verdict.unwrap_or(Ok(())),
            // It may have just ended.
            () = succeeded => drop(finish.send(())),
        }
        let verdict = tokio::time::timeout(LAST_LOOK_DEADLINE, verdict).await;
        verdict.ok().and_then(std::result::Result::ok).unwrap_or(Ok(()))
    }

    fn watch(mut self, finished: &mpsc::Receiver<()>) -> Result<()> {
        let started = Instant::now();
        self.rendezvous.take_if(|_| !crate::os::init::tree::is_visible());
        // An earlier job's closed connections stay listed for a minute.
        let stale =
            self.rendezvous.as_ref().map(|it| host::connections(it.port)).unwrap_or_default();
        let (mut has_warned, mut is_last) = (false, false);
        loop {
            if let Some((call, process)) = self.running_launcher() {
                // The first call may have come and gone between two looks.
                if !stand_in::has_fitted_one(&self.env) {
                    self.check(call.clone(), &process)?;
                }
                self.shape = None;
                self.rendezvous.take_if(|_| call.has_own_port());
            }
            if let Some(Rendezvous { port, ranks }) = self.rendezvous {
                let was_used = || !host::connections(port).is_subset(&stale);
                if !host::listeners(port).is_empty() || (is_last && was_used()) {
                    if has_warned {
                        tracing::info!("the rendezvous port {port} is open now");
                    }
                    return Ok(());
                }
                if is_last {
                    tracing::warn!(
                        "no rank ever opened the rendezvous port {port}, so unless they met in \
                         another way, these {ranks} ranks were independent copies"
                    );
                } else if started.elapsed() > USUAL_MEETING_TIME
                    && !std::mem::replace(&mut has_warned, true)
                {
                    tracing::warn!(
                        "no rank has opened the rendezvous port {port} in two minutes; until \
                         one does, these {ranks} ranks are independent copies"
                    );
                }
            }
            if is_last || (self.shape.is_none() && self.rendezvous.is_none()) {
                return Ok(());
            }
            let pause = (started.elapsed() / 16).clamp(Duration::from_millis(5), LONGEST_PAUSE);
            match finished.recv_timeout(pause) {
                Ok(()) => is_last = true,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    fn running_launcher(&self) -> Option<(Call, Entry)> {
        self.shape.as_ref()?;
        self.family.members().into_iter().find_map(|process| {
            // A stand-in has the launcher's name until it has fitted the call.
            let is_ours = fs::read_link(detail(&process, "exe")).ok() == own_path().ok();
            let call = Call::running(&process.arguments()).filter(|_| !is_ours);
            call.filter(Call::starts_ranks).map(|call| (call, process))
        })
    }

    fn check(&self, call: Call, process: &Entry) -> Result<()> {
        let Some(shape) = &self.shape else { return Ok(()) };
        // Another user's process keeps its variables to itself.
        let own = fs::read(detail(process, "environ")).ok().filter(|bytes| !bytes.is_empty());
        let own = own.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let given = |name: &str| match &own {
            Some(own) => {
                let mut values = own.split('\0').filter_map(|it| it.split_once('='));
                values.find(|(known, _)| *known == name).map(|(_, value)| value.to_owned())
            }
            None => self.env.get(name).map(|value| value.to_string_lossy().into_owned()),
        };
        call.with_config(&detail(process, "cwd"), &given).check(shape, &given)
    }
}

fn detail(process: &Entry, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", process.pid).into()
}
