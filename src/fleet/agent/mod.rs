//! The fleet's side on a host: it answers one operator over stdin and stdout, in the host's folder.

mod cleanup;
mod command;
mod created;
mod daemon;
mod exports;
mod folder;
mod inventory;
mod owners;
mod provision;
mod run_dir;
mod session;
mod tail;
mod transfer;

use std::fs::File;
use std::path::Path;

use tracing::info;

use self::cleanup::Copied;
pub use self::daemon::serve as serve_run;
pub use self::folder::state_dir;
use self::folder::{Folder, LOCK, RUNS_LOCK, StateFile};
use self::inventory::Inventory;
use self::owners::Owners;
use self::run_dir::RunDir;
use self::session::Session;
use super::protocol::{EndedBy, Reply, Request, RunSpec};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Failure;
use crate::base::{secret, stored};
use crate::os::host::{Facts, inherited};

/// Where a run will work, given the host's folder as the job file names it.
pub fn workdir(dir: &Path, host: &str, job: &str, run: &RunSpec) -> String {
    let folder = Folder { dir: dir.into(), state: dir.join(state_dir(host)) };
    RunDir::of(&folder, job).workdir(run).display().to_string()
}

pub fn serve(state: &Path) -> Result<()> {
    let dir = std::env::current_dir().or_infrastructure("cannot find the host's folder")?;
    let folder = Folder { state: dir.join(state), dir };
    let signalled = folder.clone();
    let session = Session::open(move |job, id, kill| {
        daemon::ask_to_stop(&RunDir::of(&signalled, job), id, EndedBy::Operator, kill);
    })?;
    let mut collected = Copied::default();
    while let Some(request) = session.next_request() {
        let answer = answer(request, &folder, &session, &mut collected);
        session.reply(&answer.unwrap_or_else(Reply::Failed));
    }
    Ok(())
}

fn answer(
    request: Request,
    folder: &Folder,
    session: &Session,
    collected: &mut Copied,
) -> Result<Reply, Failure> {
    let lock = |name| take_lock(&folder.state.join(name), session);
    let run = |job: &str| RunDir::of(folder, job);
    Ok(match request {
        Request::Variables { names, exports, occasion } => {
            let exports = exports::adopted(&Inventory::load(folder)?.exports, &exports, occasion);
            let facts = Facts::probe().with_env(&exports::variables(&folder.dir, &exports));
            let value = |name: String| {
                let value = facts.var_or_empty(&name)?.to_owned();
                // It may come back inside a URL, which messages must not show.
                secret::withhold(&name, &value);
                Some((name, value))
            };
            Reply::Variables(names.into_iter().filter_map(value).collect())
        }
        Request::Provision(wanted) => {
            let _lock = lock(LOCK)?;
            provision::apply(folder, &wanted, session)?
        }
        Request::Delete(wanted) => {
            let _lock = lock(LOCK)?;
            Reply::Changes(provision::delete(folder, &wanted, session)?, Vec::new())
        }
        Request::Jobs => Reply::Jobs(Owners::list(folder)?),
        Request::Compare { job, job_file, scripts } => {
            Reply::Alike(transfer::was_staged(&run(&job), &job_file, scripts))
        }
        Request::Exec { argv, env } => {
            let (program, args) =
                argv.split_first().ok_or_else(|| Error::settings("there is no command"))?;
            let mut command = inherited::command(program);
            command.args(args).envs(exports::before(env, folder)?);
            Reply::Exited(command::run(&mut command, session)?.0)
        }
        Request::Status { job } => Reply::Status(run(&job).status()?.map(Box::new)),
        Request::Stage { job, run: spec, job_file } => {
            let _locks = (lock(LOCK)?, lock(RUNS_LOCK)?);
            transfer::stage(&run(&job.key), &spec, &job_file, session)?;
            Owners::update(folder, &job, |_| ())?;
            Reply::Done
        }
        Request::Start { job, id, args, env, attached } => {
            let _lock = lock(LOCK)?;
            daemon::start(&run(&job), &id, &args, exports::before(env, folder)?)?;
            if attached {
                let (run, reason) = (run(&job), EndedBy::LostConnection);
                session.on_hangup(move || daemon::ask_to_stop(&run, &id, reason, false));
            }
            Reply::Done
        }
        Request::Logs { job, id, until, last_lines } => {
            tail::send(&run(&job), &id, until, last_lines, session)?;
            Reply::Status(Some(Box::new(run(&job).status_of(&id)?)))
        }
        Request::Stop { job, kill } => {
            daemon::stop(&run(&job), kill, session)?;
            Reply::Status(run(&job).status()?.map(Box::new))
        }
        Request::Collect { job, id } => {
            *collected = transfer::collect(&run(&job), &id, session)?;
            Reply::Done
        }
        Request::Clean { job, id } => {
            let _lock = lock(RUNS_LOCK)?;
            cleanup::clean(&run(&job), &id, collected)?;
            Reply::Status(Some(Box::new(run(&job).status_of(&id)?)))
        }
        Request::Ping(_) | Request::Signal { .. } => unreachable!("the session takes these"),
    })
}

/// A lock lasts for one request, so that two operators cannot each wait for the other's hosts.
fn take_lock(path: &Path, session: &Session) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    let file = file.or_infrastructure(format_args!("cannot open {}", path.display()))?;
    if !stored::try_lock(&file) {
        info!("waiting for another fleet command that is working in this folder");
        session.wait_until(|| stored::try_lock(&file))?;
    }
    Ok(file)
}
