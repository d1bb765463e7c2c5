//! What a node sets up once and every attempt uses: its run directory, keys, sshd and mpirun.

use std::cell::OnceCell;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::UnixListener;

use crate::base::error::{Error, Result};
use crate::gang::{self, Login};
use crate::job::plan::Job;
use crate::job::settings::{Launcher, RemoteShell};
use crate::node::helper_socket;
use crate::node::mpi::Mpirun;
use crate::node::process::environment::Environment;
use crate::node::process::rank_files::RankFiles;
use crate::node::process::run_dir::RunDir;
use crate::node::process::stop::Tree;
use crate::node::ssh::{Keys, Sshd};
use crate::os::init::tree::Family;

pub struct Tools {
    run_dir: Result<Rc<RunDir>>,
    rank_files: Result<RankFiles>,
    fault: Option<Error>,
    pub(super) keys: Option<Keys>,
    pub(super) helper_socket: Option<UnixListener>,
    pub(super) mpirun: OnceCell<Mpirun>,
    /// MPI's shared-memory files, which would otherwise outlive a killed mpirun.
    pub(super) shared_memory: Option<RunDir>,
}

impl Tools {
    /// What went wrong is kept for `check`, so that the node can still join and tell its peers.
    pub fn new(job: &Job) -> Self {
        let needed = job.launcher.needs_remote_shell() || job.rename_host || job.run_dir.is_some();
        let run_dir = match job.is_plain_init() && !needed && job.limits.stall_timeout.is_none() {
            true => Err(Error::settings("a plain init has no run directory")),
            false => RunDir::create(job).map(Rc::new),
        };
        let mut tools = Self {
            rank_files: run_dir.clone().and_then(|_| RankFiles::create(job)),
            run_dir,
            fault: None,
            keys: None,
            helper_socket: None,
            mpirun: OnceCell::new(),
            shared_memory: None,
        };
        tools.fault = tools.furnish(job).err().filter(|_| needed);
        tools
    }

    pub fn check(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    fn furnish(&mut self, job: &Job) -> Result<()> {
        let run_dir = self.run_dir()?;
        self.rank_files()?;
        if job.launcher.needs_remote_shell() {
            self.helper_socket = Some(helper_socket::open(run_dir.path())?);
            self.shared_memory = RunDir::create_in("/dev/shm".as_ref()).ok();
            if job.gang.is_some() && job.remote_shell != RemoteShell::Builtin {
                self.keys = Some(Keys::generate(run_dir)?);
            }
        }
        Ok(())
    }

    /// A job that can do without one goes on where nothing is writable.
    pub fn run_dir(&self) -> Result<Rc<RunDir>> {
        self.run_dir.clone()
    }

    pub fn login_key(&self) -> Option<String> {
        self.keys.as_ref().map(|keys| keys.login.clone())
    }

    pub fn authorise_leader(&self, key: &str) {
        if let Some(Err(error)) = self.keys.as_ref().map(|keys| keys.authorise_leader(key)) {
            tracing::warn!("the leader will not be able to log in: {error}");
        }
    }

    pub fn rank_files(&self) -> Result<&RankFiles> {
        self.rank_files.as_ref().map_err(Error::clone)
    }

    pub fn since_heartbeat(&self) -> Option<Duration> {
        self.rank_files().ok()?.since_heartbeat()
    }

    /// Finds mpirun and starts sshd, where the job needs them. The sshd is the caller's to watch.
    pub async fn start(&self, job: &Job, tree: &Tree) -> Result<(Login, Option<Sshd>)> {
        let env = Environment::inherited(&job.facts).with(&job.step_env());
        let mpirun = async {
            if job.launcher == Launcher::Mpi && job.is_leader() {
                let found = Mpirun::find(&env).await?;
                let listed = job.me().host.as_deref().filter(|_| job.gang.is_some());
                found.flavour.check_leader(listed.unwrap_or_default())?;
                // This runs once, so the cell is empty.
                let _ = self.mpirun.set(found);
            }
            Ok(())
        };
        let sshd = async {
            let Some(keys) = &self.keys else { return Ok((Login::default(), None)) };
            let only = gang::loopback_of(job.me().host.as_deref());
            match Sshd::start(keys, &env, only, tree).await {
                Ok(sshd) => {
                    Ok((Login { sshd: Some(sshd.offer.clone()), obstacle: None }, Some(sshd)))
                }
                Err(error) if job.remote_shell == RemoteShell::Sshd => Err(error.hint(
                    "install openssh-server and openssh-client in the image and run as a user it \
                     knows, or use --remote-shell builtin, which needs neither",
                )),
                Err(error) => Ok((Login { sshd: None, obstacle: Some(error.message) }, None)),
            }
        };
        tokio::try_join!(mpirun, sshd).map(|((), started)| started)
    }
}

/// Starts sshd on loopback, logs in to it as a job would, and stops it.
pub async fn try_sshd(job: &Job, env: &Environment) -> Result<()> {
    let keys = Keys::generate(Rc::new(RunDir::create(job)?))?;
    let (loopback, tree) =
        (Some(Ipv4Addr::LOCALHOST.into()), Tree::new(Family::of_this_process(), false));
    Sshd::start(&keys, env, loopback, &tree).await.map(drop)
}
