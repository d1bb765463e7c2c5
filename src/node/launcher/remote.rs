//! One attempt under the `mpi` or `leader` launcher: starts mpirun, and answers the helpers.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

use super::tools::Tools;
use super::workload::{CULPRIT_WAIT, Event, Shared};
use crate::base::error::{Error, Result};
use crate::base::outcome::{Cause, Exit};
use crate::job::programs::{HOSTFILE, HYDRA_HOSTFILE};
use crate::job::settings::Launcher;
use crate::node::helper_socket::{self, Reply, Request};
use crate::node::mpi::{self, Layout, Mpirun, variables};
use crate::node::process::environment::Environment;
use crate::node::process::hostname;
use crate::node::process::run_dir::{RunDir, own_path};
use crate::node::process::spawn::Command;
use crate::node::ssh::{AGENT, Directory, session};

/// mpirun or sshd may end a moment before the real cause is reported: an abort, a lost node or a stop.
pub const BETTER_CAUSE_WAIT: Duration = Duration::from_millis(300);

pub struct Remote {
    shared: Rc<Shared>,
    tools: Rc<Tools>,
    run_dir: Rc<RunDir>,
    directory: Directory,
    /// The environment of mpirun, its daemons and every other remote command.
    pub surroundings: Environment,
}

impl Remote {
    pub fn start(shared: Rc<Shared>, tools: Rc<Tools>, directory: Directory) -> Result<Rc<Self>> {
        let run_dir = tools.run_dir()?;
        let mut remote =
            Self { surroundings: shared.env.clone(), shared, tools, run_dir, directory };
        remote.surroundings = remote.make_surroundings()?;
        let remote = Rc::new(remote);
        let Shared { job, spawner, .. } = &*remote.shared;
        if remote.directory.entries.len() > 1 && job.is_leader() {
            match remote.directory.obstacle_to_sshd() {
                None => tracing::info!("reaching the workers through sshd"),
                Some(why) => {
                    tracing::info!("reaching the workers through the control channel{why}")
                }
            }
        }
        if job.launcher == Launcher::Mpi {
            spawner.tree.sshd.get().into_iter().for_each(|sshd| spawner.tree.mark_machinery(sshd));
        }
        if let Some(mpirun) = remote.tools.mpirun.get() {
            remote.start_mpirun(mpirun)?;
        }
        remote.shared.spawn_task(remote.clone().answer_helpers());
        Ok(remote)
    }

    pub fn serve_shell(self: &Rc<Self>, stream: impl AsyncRead + AsyncWrite + 'static) {
        let remote = self.clone();
        self.shared.spawn_task(async move {
            let dir = remote.shared.job.workdir.as_deref();
            let served =
                session::serve(stream, &remote.surroundings, dir, |pid| remote.note_login(pid));
            if let Err(error) = served.await {
                tracing::debug!("a remote shell ended: {error}");
            }
        });
    }

    fn note_login(&self, shell: Pid) {
        let tree = &self.shared.spawner.tree;
        match self.shared.job.launcher {
            Launcher::Mpi => tree.mark_machinery(shell),
            _ => tree.mark_login(shell),
        }
    }

    fn make_surroundings(&self) -> Result<Environment> {
        let job = &self.shared.job;
        let mut env = self.shared.env.clone();
        variables::bypass_scheduler(&mut env);
        env.set(helper_socket::VARIABLE, self.run_dir.path());
        env.set("TRAINIT_HOSTFILE", self.run_dir.write(HOSTFILE, self.directory.hostfile())?);
        if job.launcher == Launcher::Mpi {
            env.prepend("PATH", &self.run_dir.alias_self(AGENT)?);
            env.set("TRAINIT_NODE_BINARY", own_path()?);
            self.mpi_node().set_for_daemons(&mut env);
        } else {
            env.prepend("PATH", &self.run_dir.alias_self("ssh")?);
            self.run_dir.write(HYDRA_HOSTFILE, self.directory.hydra_hostfile())?;
            // Workers cannot reach each other, so the user's own mpirun must not ask them to.
            env.default_to("OMPI_MCA_plm_rsh_no_tree_spawn", "1");
            env.default_to("PRTE_MCA_plm_ssh_no_tree_spawn", "1");
        }
        if let Some(own) = self.directory.seat(job.cluster.me).filter(|own| own.shares_hostname) {
            hostname::rename(&mut env, &own.name, &self.run_dir)?;
        }
        Ok(env)
    }

    fn mpi_node(&self) -> variables::Node<'_> {
        let Shared { job, attempt, roster, .. } = &*self.shared;
        let address = roster.peers[roster.me].address;
        let here: u32 =
            roster.peers.iter().filter(|peer| peer.address == address).map(|peer| peer.procs).sum();
        variables::Node {
            interface: attempt.interface.as_deref(),
            user_options: &job.mpi.options,
            scratch: self.run_dir.path(),
            shared_memory: self.tools.shared_memory.as_ref().unwrap_or(&self.run_dir).path(),
            crowded: here > job.facts.cpus(),
        }
    }

    fn start_mpirun(&self, mpirun: &Mpirun) -> Result<()> {
        let shared = self.shared.clone();
        let hosts: Vec<_> = self
            .directory
            .trainers()
            .map(|entry| (entry.name.clone(), entry.attendee.peer.procs))
            .collect();
        let address = shared.roster.peers[shared.roster.me].address;
        let layout = Layout {
            ranks: shared.job.mpi.num_procs.unwrap_or(hosts.iter().map(|(_, slots)| slots).sum()),
            leader_address: address.map_or("localhost".to_owned(), |address| address.to_string()),
            hosts,
        };
        mpirun.flavour.check_leader(&layout.leader_address)?;
        let hostfile = self.run_dir.write("mpi_hostfile", mpirun.flavour.hostfile(&layout))?;
        let arguments =
            mpirun.flavour.arguments(&layout, &hostfile.to_string_lossy(), &shared.job.mpi.options);
        let argv =
            std::iter::once(mpirun.program.into()).chain(arguments.into_iter().map(OsString::from));
        let (name, env) = ("mpirun".to_owned(), self.surroundings.clone());
        let mut child = shared.spawner.spawn(Command {
            name,
            argv: argv.collect(),
            env,
            ..Command::default()
        })?;
        shared.spawner.tree.mark_machinery(child.pid);
        shared.awaited.set(shared.awaited.get() + 1);
        self.shared.spawn_task(async move {
            let exit = child.wait().await;
            if exit.is_success() {
                return shared.finish_one();
            }
            tokio::time::sleep(BETTER_CAUSE_WAIT).await;
            shared
                .tell(Event::Failed(child.failure("mpirun", exit, Cause::Launcher { exit }).await));
        });
        Ok(())
    }

    async fn answer_helpers(self: Rc<Self>) {
        let Some(listener) = &self.tools.helper_socket else { return };
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.shared.spawn_task(self.clone().answer(stream)),
                Err(error) => {
                    return self
                        .shared
                        .fail(Error::infrastructure(format!("accepting a helper: {error}")));
                }
            }
        }
    }

    async fn answer(self: Rc<Self>, mut stream: UnixStream) {
        // A helper of an earlier attempt has been killed, and says nothing.
        let Ok((request, fd)) = helper_socket::read_request(&mut stream).await else { return };
        let reply = match request {
            Request::Rank { env, dir } => {
                match self.run_rank(&env, dir.into(), fd, &stream).await {
                    Ok(true) => {
                        return helper_socket::reply(&mut stream, &Reply::RankSucceeded).await;
                    }
                    Ok(false) => {}
                    Err(error) => self.shared.fail(error),
                }
                // The shim stays for as long as this socket is open.
                std::future::pending().await
            }
            Request::Route { host } => match self.route(&host) {
                Ok(Route::Tunnel { seat }) => return self.tunnel(seat, stream).await,
                Ok(Route::Reply(reply)) => reply,
                Err(error) => Reply::Refused(error.message),
            },
            Request::Login => {
                caller(&stream).into_iter().for_each(|shell| self.note_login(shell));
                let dir = self.shared.job.workdir.clone().unwrap_or(".".into());
                let dir = std::path::absolute(dir).ok().map(Into::into);
                Reply::Surroundings { env: self.surroundings.clone(), dir }
            }
        };
        helper_socket::reply(&mut stream, &reply).await;
    }

    /// Returns whether the shim may leave.
    async fn run_rank(
        &self,
        shim: &Environment,
        dir: PathBuf,
        fd: Option<OwnedFd>,
        socket: &UnixStream,
    ) -> Result<bool> {
        let (shared, caller) = (&self.shared, caller(socket));
        caller.into_iter().for_each(|shim| shared.spawner.tree.mark_machinery(shim));
        if shared.halting.get() {
            return Ok(false);
        }
        let placement =
            mpi::placement(shim).ok_or_else(|| Error::settings("mpirun gave a process no rank"))?;
        let process = shared.job.rank_process(&shared.roster, &shared.attempt, placement)?;
        let mut env = variables::for_rank(&shared.env, &self.surroundings, shim);
        self.mpi_node().set_for_rank(&mut env);
        // mpirun's binding, where the user asked for one.
        let own_cpus = sched_getaffinity(Pid::this()).ok();
        let cpus = caller
            .and_then(|shim| sched_getaffinity(shim).ok())
            .filter(|&cpus| Some(cpus) != own_cpus);
        let command = Command {
            dir: Some(dir).filter(|dir| dir != Path::new("/")),
            inherits: fd.map(|fd| (mpi::PMI_FD, fd)),
            cpus,
            ..shared.command(&process, env)
        };
        let child = shared.start_child(&process, command)?;
        shared.held_shims.update(|held| held + 1);
        let (rank, host) = (placement.rank, &shared.spawner.label);
        // The shim says nothing more, so its socket stirs only when mpirun has killed it.
        let given_up = async {
            while socket.readable().await.is_ok() && socket.try_read(&mut [0]).is_err() {}
            tokio::time::sleep(BETTER_CAUSE_WAIT * 2).await;
            let summary =
                format!("mpirun gave the job up while rank {rank} on {host} was still running");
            shared.tell(Event::Failed(mpi::abandoned(summary, host)));
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = shared.watch(&process, child) => outcome,
            never = given_up => never,
        };
        let Err(mut failure) = outcome else {
            shared.held_shims.update(|held| held - 1);
            return Ok(!shared.halting.get());
        };
        match mpi::aborted_with(&failure.stderr_tail).map(Exit::Code) {
            Some(exit) if exit.code() != failure.exit_code() => {
                failure.summary =
                    format!("rank {rank} on {host} called MPI_Abort with code {}", exit.code());
                failure.cause = Cause::Rank { rank: Some(rank), exit };
            }
            None if socket.try_read(&mut [0]).is_ok() || failure.exit_code() == mpi::LOST_PEER => {
                tokio::time::sleep(CULPRIT_WAIT).await;
            }
            _ => {}
        }
        shared.tell(Event::Failed(failure));
        Ok(false)
    }

    fn route(&self, host: &str) -> Result<Route> {
        let Some(entry) = self.directory.find(host) else {
            return Ok(Route::Reply(Reply::UnknownHost));
        };
        let (cluster, attendee) = (&self.shared.job.cluster, &entry.attendee);
        if attendee.seat == cluster.me {
            return Ok(Route::Tunnel { seat: cluster.me });
        }
        if cluster.me != cluster.hub {
            return Err(Error::settings(format!("only the leader can run commands on `{host}`")));
        }
        let ssh = self
            .shared
            .env
            .programs("ssh")
            .next()
            .filter(|_| self.directory.obstacle_to_sshd().is_none());
        match (ssh, &self.tools.keys, &attendee.login.sshd, attendee.peer.address) {
            (Some(ssh), Some(keys), Some(sshd), Some(address)) => Ok(Route::Reply(Reply::Ssh {
                argv: keys.ssh_command(&ssh, sshd, address, attendee.seat)?,
            })),
            _ => Ok(Route::Tunnel { seat: attendee.seat }),
        }
    }

    async fn tunnel(self: Rc<Self>, seat: usize, mut agent: UnixStream) {
        helper_socket::reply(&mut agent, &Reply::Tunnel).await;
        if seat == self.shared.job.cluster.me {
            self.serve_shell(agent);
        } else {
            self.shared.tell(Event::WantsShell { seat, agent });
        }
    }
}

fn caller(socket: &UnixStream) -> Option<Pid> {
    socket.peer_cred().ok()?.pid().map(Pid::from_raw)
}

enum Route {
    Reply(Reply),
    Tunnel { seat: usize },
}
