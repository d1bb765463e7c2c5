//! The commands that the leader runs on other nodes in one attempt: their environment and route.

use std::rc::Rc;

use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncWrite};

use super::attempt::Attempt;
use super::tools::Tools;
use crate::base::error::{Error, Result};
use crate::gang::NodeId;
use crate::job::launcher::StartedBy;
use crate::job::programs::{HOSTFILE, HYDRA_HOSTFILE, REMOTE_SHELL};
use crate::node::helper_socket::{self, Reply};
use crate::node::mpi::variables;
use crate::node::process::environment::Environment;
use crate::node::process::hostname;
use crate::node::process::run_dir::{RunDir, own_path};
use crate::node::ssh::{Directory, session};

pub struct Remote {
    pub attempt: Rc<Attempt>,
    pub tools: Rc<Tools>,
    pub run_dir: Rc<RunDir>,
    pub directory: Directory,
    /// For mpirun, its daemons and every other remote command.
    pub env: Environment,
}

pub enum Route {
    Reply(Reply),
    Tunnel { id: NodeId },
}

impl Remote {
    pub fn new(attempt: Rc<Attempt>, tools: Rc<Tools>, directory: Directory) -> Result<Self> {
        let run_dir = tools.run_dir()?;
        let mut remote = Self { env: Environment::default(), attempt, tools, run_dir, directory };
        remote.env = remote.write_environment()?;
        let Attempt { job, spawner, .. } = &*remote.attempt;
        if remote.directory.entries.len() > 1 && job.is_leader() {
            match remote.directory.obstacle_to_sshd() {
                None => tracing::info!("reaching the workers through sshd"),
                Some(why) => {
                    tracing::info!("reaching the workers through the control channel{why}")
                }
            }
        }
        if remote.is_for_mpirun() {
            spawner.tree.sshd.get().into_iter().for_each(|sshd| spawner.tree.mark_internal(sshd));
        }
        Ok(remote)
    }

    fn is_for_mpirun(&self) -> bool {
        self.attempt.assignment.command.launcher.is(StartedBy::Mpirun)
    }

    pub fn serve_shell(self: &Rc<Self>, stream: impl AsyncRead + AsyncWrite + 'static) {
        let remote = self.clone();
        self.attempt.spawn_task(async move {
            let dir = remote.attempt.job.workdir.as_deref();
            let served = session::serve(stream, &remote.env, dir, |pid| remote.note_login(pid));
            if let Err(error) = served.await {
                tracing::debug!("a remote shell ended: {error}");
            }
        });
    }

    pub fn note_login(&self, shell: Pid) {
        let tree = &self.attempt.spawner.tree;
        if self.is_for_mpirun() { tree.mark_internal(shell) } else { tree.mark_login(shell) }
    }

    fn write_environment(&self) -> Result<Environment> {
        let job = &self.attempt.job;
        let mut env = self.attempt.env.clone();
        variables::bypass_scheduler(&mut env);
        env.set(helper_socket::VARIABLE, self.run_dir.path());
        env.set("TRAINIT_HOSTFILE", self.run_dir.write(HOSTFILE, self.directory.hostfile())?);
        if self.is_for_mpirun() {
            env.prepend("PATH", &self.run_dir.alias_self(REMOTE_SHELL)?);
            env.set("TRAINIT_NODE_BINARY", own_path()?);
            self.mpi_node().set_for_daemons(&mut env);
        } else {
            env.prepend("PATH", &self.run_dir.alias_self("ssh")?);
            self.run_dir.write(HYDRA_HOSTFILE, self.directory.hydra_hostfile())?;
            // Workers cannot reach each other, so the user's own mpirun must not ask them to.
            env.default_to("OMPI_MCA_plm_rsh_no_tree_spawn", "1");
            env.default_to("PRTE_MCA_plm_ssh_no_tree_spawn", "1");
        }
        if let Some(own) =
            self.directory.get(NodeId(job.cluster.me)).filter(|own| own.shares_hostname)
        {
            hostname::rename(&mut env, &own.name, &self.run_dir)?;
        }
        Ok(env)
    }

    pub fn mpi_node(&self) -> variables::Node<'_> {
        let Attempt { job, assignment, .. } = &*self.attempt;
        let address = assignment.me().address;
        let here: u32 = assignment
            .roster
            .peers
            .iter()
            .filter(|peer| peer.address == address)
            .map(|peer| peer.procs)
            .sum();
        variables::Node {
            interface: assignment.interface.as_deref(),
            user_options: &job.mpi.options,
            scratch: self.run_dir.path(),
            shared_memory: self.tools.shared_memory.as_ref().unwrap_or(&self.run_dir).path(),
            crowded: here > job.facts.cpus(),
        }
    }

    pub fn route(&self, host: &str) -> Result<Route> {
        let Some(entry) = self.directory.find(host) else {
            return Ok(Route::Reply(Reply::UnknownHost));
        };
        let (cluster, participant) = (&self.attempt.job.cluster, &entry.participant);
        if participant.id == NodeId(cluster.me) {
            return Ok(Route::Tunnel { id: participant.id });
        }
        if cluster.me != cluster.hub {
            return Err(Error::settings(format!("only the leader can run commands on `{host}`")));
        }
        let ssh = self.tools.ssh.get().filter(|_| self.directory.obstacle_to_sshd().is_none());
        match (ssh, &self.tools.keys, &participant.login.sshd, participant.peer.address) {
            (Some(ssh), Some(keys), Some(sshd), Some(address)) => Ok(Route::Reply(Reply::Ssh {
                argv: keys.ssh_command(ssh, sshd, address, participant.id)?,
            })),
            _ => Ok(Route::Tunnel { id: participant.id }),
        }
    }
}
