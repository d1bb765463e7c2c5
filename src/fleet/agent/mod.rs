//! The fleet's side on a host: it answers one operator over stdin and stdout, in the host's folder.

mod exports;
mod keeper;
mod ledger;
mod owners;
mod provision;
mod runs;
mod session;
mod tail;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use tracing::info;

pub use self::keeper::keep;
use self::ledger::Ledger;
use self::owners::Owners;
use self::runs::{Copied, RunDir};
pub use self::runs::{FILES_DIR, RECORD_DIR};
use self::session::Session;
use super::protocol::{Env, Reply, Request, RunSpec};
use super::ssh::Target;
use super::ssh::diagnosis::{DISK_FULL_HINT, is_disk_full};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Failure;
use crate::base::secret;
use crate::base::stored;
use crate::os::host::Facts;

const STATE_ROOT: &str = ".trainit-fleet";
/// Of every file that the fleet keeps on a host.
const STATE_VERSION: u32 = 1;
const LOCK: &str = "lock";
const RUNS_LOCK: &str = "runs.lock";

/// One per host, because hosts may share their folder over the network.
pub fn state_dir(host: &str) -> String {
    format!("{STATE_ROOT}/{host}")
}

/// Where a run will work, as the host's user would name it from their home.
pub fn workdir(host: &Target, job: &str, run: &RunSpec) -> String {
    let dir = PathBuf::from(&host.dir);
    let folder = Folder { state: dir.join(state_dir(&host.name)), dir };
    RunDir::of(&folder, job).workdir(run).display().to_string()
}

/// The host's folder, and the fleet's own inside it. Both are absolute.
struct Folder {
    dir: PathBuf,
    state: PathBuf,
}

pub fn serve(state: &Path) -> Result<()> {
    let dir = std::env::current_dir().or_infrastructure("cannot find the host's folder")?;
    let folder = Folder { state: dir.join(state), dir };
    let session = Session::open(&folder)?;
    let mut collected = Copied::default();
    while let Some(request) = session.next_request() {
        let answer = folder.answer(request, &session, &mut collected);
        let reply = answer.unwrap_or_else(|mut failure| {
            if failure.stderr_tail.iter().chain([&failure.summary]).any(|line| is_disk_full(line)) {
                failure.hint = Some(DISK_FULL_HINT.into());
            }
            Reply::Failed(failure)
        });
        session.reply(&reply);
    }
    Ok(())
}

impl Folder {
    fn answer(
        &self,
        request: Request,
        session: &Session,
        collected: &mut Copied,
    ) -> Result<Reply, Failure> {
        let run = |job: &str| RunDir::of(self, job);
        Ok(match request {
            Request::Variables { names, exports, occasion } => {
                let exports = exports::adopted(&Ledger::load(self)?.exports, &exports, occasion);
                let facts = Facts::probe().with_env(&exports::variables(&self.dir, &exports));
                let value = |name: String| {
                    let value = facts.var_or_empty(&name)?.to_owned();
                    // It may come back in a URL.
                    secret::withhold(&name, &value);
                    Some((name, value))
                };
                Reply::Variables(names.into_iter().filter_map(value).collect())
            }
            Request::Provision(wanted) => {
                let _lock = self.lock(session)?;
                provision::apply(self, &wanted, session)?
            }
            Request::Delete(wanted) => {
                let _lock = self.lock(session)?;
                Reply::Changes(provision::delete(self, &wanted, session)?)
            }
            Request::Jobs => Reply::Jobs(Owners::list(self)?),
            Request::Compare { job, likeness } => Reply::Alike(run(&job).is_like(&likeness)),
            Request::Exec { argv, env } => {
                let (program, args) =
                    argv.split_first().ok_or_else(|| Error::settings("there is no command"))?;
                let mut command = Command::new(program);
                command.args(args).envs(self.variables(env)?);
                Reply::Exited(session.run(&mut command)?.exit)
            }
            Request::Status { job } => Reply::Status(run(&job).status()?.map(Box::new)),
            Request::Stage { job, run: spec, job_file } => {
                let _locks = (self.lock(session)?, self.lock_runs(session)?);
                run(&job.key).stage(&spec, &job_file, session)?;
                Owners::update(self, &job, |_| ())?;
                Reply::Done
            }
            Request::Start { job, id, args, env, attached } => {
                let _lock = self.lock(session)?;
                run(&job).start(&id, &args, self.variables(env)?)?;
                if attached {
                    session.stop_on_hangup(run(&job), id);
                }
                Reply::Done
            }
            Request::Logs { job, id, until, last_lines } => {
                tail::send(&run(&job), &id, until, last_lines, session)?;
                Reply::Status(Some(Box::new(run(&job).status_of(&id)?)))
            }
            Request::Stop { job, kill } => {
                run(&job).stop(kill, session)?;
                Reply::Status(run(&job).status()?.map(Box::new))
            }
            Request::Collect { job, id } => {
                *collected = run(&job).collect(&id, session)?;
                Reply::Done
            }
            Request::Clean { job, id } => {
                let _lock = self.lock_runs(session)?;
                run(&job).clean(&id, collected)?;
                Reply::Status(Some(Box::new(run(&job).status_of(&id)?)))
            }
            Request::Ping(_) | Request::Signal { .. } => unreachable!("the session takes these"),
        })
    }

    /// What `init` exported, then `env`.
    fn variables(&self, env: Env) -> Result<Env> {
        let mut variables = exports::variables(&self.dir, &Ledger::load(self)?.exports);
        variables.extend(env);
        Ok(variables)
    }

    /// Held for one request only, so that two operators cannot each wait for the other's hosts.
    fn lock(&self, session: &Session) -> Result<File> {
        self.take_lock(LOCK, session)
    }

    /// Keeps the clean-up of one run from the next run's folder. It is apart from the folder's
    /// lock, which another job's download may hold for hours.
    fn lock_runs(&self, session: &Session) -> Result<File> {
        self.take_lock(RUNS_LOCK, session)
    }

    fn take_lock(&self, name: &str, session: &Session) -> Result<File> {
        let path = self.state.join(name);
        let file = File::options().create(true).append(true).open(&path);
        let file = file.or_infrastructure(format_args!("cannot open {}", path.display()))?;
        if !stored::try_lock(&file) {
            info!("waiting for another fleet command that is working in this folder");
            session.wait_until(|| stored::try_lock(&file))?;
        }
        Ok(file)
    }

    fn state_names(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(&self.state).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    /// Other builds of trainit, and uploads that were cut short. A running job may need its own.
    fn remove_other_binaries(&self) {
        let Ok(own) = std::env::current_exe() else { return };
        let is_other = |name: &String| name.starts_with("trainit-") && !own.ends_with(name);
        let others: Vec<_> = self.state_names().filter(is_other).collect();
        if !others.is_empty() && RunDir::running(self).next().is_none() {
            // One that stays only takes up space.
            others.iter().for_each(|name| drop(fs::remove_file(self.state.join(name))));
        }
    }

    /// Goes by name, because a job that writes to `../../..` has files here too.
    fn remove_binaries_and_scraps(&self) {
        let is_scrap = |name: &String| {
            ["trainit-", "products-", ".trainit"].iter().any(|start| name.starts_with(start))
        };
        for path in self.state_names().filter(is_scrap).map(|name| self.state.join(name)) {
            // One that stays only takes up space.
            let _ = fs::remove_file(&path).or_else(|_| runs::remove_tree(&path));
        }
    }

    /// Removes the fleet's last files, and then the folders that it created. Each folder stays if
    /// anything else is in it, as this open program is over NFS. Returns whether the host's
    /// folder is gone.
    fn remove_state(&self) -> bool {
        let made = self.state_names().find_map(|name| name.strip_prefix("made-")?.parse().ok());
        let names = [LOCK, RUNS_LOCK, owners::FILE].map(String::from);
        for name in names.into_iter().chain(made.map(|made| format!("made-{made}"))) {
            let _ = fs::remove_file(self.state.join(name));
        }
        let _ = fs::remove_dir(self.state.join(runs::JOBS_DIR));
        let _ = fs::remove_dir(&self.state);
        if fs::remove_dir(self.dir.join(STATE_ROOT)).is_ok() {
            // No other host shares the folder, so only its locks can be left.
            let _ = fs::remove_dir_all(self.dir.join(crate::node::steps::setup::STATE_DIR));
        }
        let created = self.dir.ancestors().take(made.unwrap_or(0));
        created.take_while(|dir| fs::remove_dir(dir).is_ok()).count() > 0
    }
}
