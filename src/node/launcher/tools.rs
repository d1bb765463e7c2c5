//! What a node sets up once and every attempt uses: its run directory, keys, sshd and mpirun.

use std::cell::OnceCell;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::rc::Rc;

use tokio::net::UnixListener;

use crate::base::error::{Error, Result};
use crate::gang::Login;
use crate::job::plan::{Job, RuntimeFiles};
use crate::job::settings::RemoteShell;
use crate::node::helper_socket;
use crate::node::mpi::Mpirun;
use crate::node::process::environment::Environment;
use crate::node::process::rank_files::RankFiles;
use crate::node::process::run_dir::RunDir;
use crate::node::process::stop::Tree;
use crate::node::ssh::{Keys, Sshd};
use crate::os::init::tree::Family;

pub struct Tools {
    /// A job that can do without one goes on where nothing is writable.
    pub(super) run_dir: Result<Rc<RunDir>>,
    rank_files: Result<RankFiles>,
    /// It is reported once the node has joined, so that its peers hear of it.
    pub fault: Option<Error>,
    pub keys: Option<Keys>,
    pub(super) helper_socket: Option<UnixListener>,
    /// These are found while the node prepares.
    pub mpirun: OnceCell<Mpirun>,
    pub ssh: OnceCell<PathBuf>,
    pub login: OnceCell<Login>,
    /// MPI's shared-memory files, which would otherwise outlive a killed mpirun.
    pub(super) shared_memory: Option<RunDir>,
}

impl Tools {
    pub fn new(job: &Job) -> Self {
        let needed = job.needs_remote_shell()
            || job.node.renames_host
            || job.node.run_dir.is_some()
            || job.preload.is_wanted();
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
            ssh: OnceCell::new(),
            login: OnceCell::new(),
            shared_memory: None,
        };
        tools.fault = tools.make_files(job).err().filter(|_| needed);
        tools
    }

    fn make_files(&mut self, job: &Job) -> Result<()> {
        let run_dir = self.run_dir.clone()?;
        self.rank_files()?;
        if job.needs_remote_shell() {
            self.helper_socket = Some(helper_socket::open(run_dir.path())?);
            self.shared_memory = RunDir::create_in("/dev/shm".as_ref()).ok();
            if job.has_gang() && job.network.remote_shell != RemoteShell::Builtin {
                self.keys = Some(Keys::generate(run_dir)?);
            }
        }
        Ok(())
    }

    pub fn runtime_files(&self) -> RuntimeFiles {
        let of_ranks = self.rank_files.as_ref().ok();
        RuntimeFiles {
            run_dir: self.run_dir.as_ref().ok().map(|dir| dir.path().to_owned()),
            error_dir: of_ranks.map(|files| files.errors.clone()),
            heartbeat: of_ranks.map(|files| files.heartbeat.clone()),
        }
    }

    pub fn rank_files(&self) -> Result<&RankFiles> {
        self.rank_files.as_ref().map_err(Error::clone)
    }
}

/// Starts sshd on loopback, logs in to it as a job would, and stops it.
pub async fn try_sshd(job: &Job, env: &Environment) -> Result<()> {
    let keys = Keys::generate(Rc::new(RunDir::create(job)?))?;
    let (loopback, tree) =
        (Some(Ipv4Addr::LOCALHOST.into()), Tree::new(Family::of_this_process(), false));
    Sshd::start(&keys, env, loopback, &tree).await.map(drop)
}
