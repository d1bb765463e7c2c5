//! The commands that the leader runs on other nodes in one attempt: their environment and route.

use std::ffi::OsString;
use std::rc::Rc;

use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncWrite};

use super::attempt::Attempt;
use super::tools::Tools;
use crate::base::error::{Error, Result};
use crate::gang::{NodeId, Participant};
use crate::job::launcher::StartedBy;
use crate::job::programs::{HOSTFILE, HYDRA_HOSTFILE, REMOTE_SHELL};
use crate::node::helper_socket;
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
    mpi_parameters: Vec<String>,
}

impl Remote {
    pub fn new(
        attempt: Rc<Attempt>,
        tools: Rc<Tools>,
        directory: Directory,
        mpi_parameters: Vec<String>,
    ) -> Result<Self> {
        let (run_dir, env) = (tools.run_dir.clone()?, Environment::default());
        let mut remote = Self { attempt, tools, run_dir, directory, env, mpi_parameters };
        remote.env = remote.write_environment()?;
        let Attempt { job, spawner, .. } = &*remote.attempt;
        if remote.directory.entries.len() > 1 && job.is_leader() {
            let channel =
                remote.directory.obstacle_to_sshd().map(|why| format!("the control channel{why}"));
            tracing::info!("reaching the workers through {}", channel.as_deref().unwrap_or("sshd"));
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
            let (dir, tree) = (remote.attempt.job.workdir.as_deref(), &remote.attempt.spawner.tree);
            let served =
                session::serve(stream, &remote.env, dir, tree, |pid| remote.note_login(pid));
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
            self.directory.get(NodeId(job.cluster.own_id())).filter(|own| own.shares_hostname)
        {
            hostname::rename(&mut env, &own.name, &self.run_dir)?;
        }
        Ok(env)
    }

    pub fn mpi_node(&self) -> variables::Node<'_> {
        let Attempt { job, assignment, .. } = &*self.attempt;
        let address = assignment.me().address;
        let here = assignment.roster.peers.iter().filter(|peer| peer.address == address);
        variables::Node {
            interface: assignment.interface.as_deref(),
            user_options: &job.mpi.options,
            in_files: &self.mpi_parameters,
            scratch: self.run_dir.path(),
            shared_memory: self.tools.shared_memory.as_ref().unwrap_or(&self.run_dir).path(),
            crowded: here.map(|peer| peer.procs).sum::<u32>() > job.facts.cpus(),
        }
    }

    /// The ssh command that reaches a node, or `None` if the built-in shell has to.
    pub fn ssh_command(&self, host: &str, node: &Participant) -> Result<Option<Vec<OsString>>> {
        let cluster = &self.attempt.job.cluster;
        if node.id == NodeId(cluster.own_id()) {
            return Ok(None);
        }
        if cluster.me != cluster.hub {
            return Err(Error::settings(format!("only the leader can run commands on `{host}`")));
        }
        let ssh = self.tools.ssh.get().filter(|_| self.directory.obstacle_to_sshd().is_none());
        match (ssh, &self.tools.keys, &node.login.sshd, node.peer.address) {
            (Some(ssh), Some(keys), Some(sshd), Some(address)) => {
                keys.ssh_command(ssh, sshd, address, node.id).map(Some)
            }
            _ => Ok(None),
        }
    }
}
