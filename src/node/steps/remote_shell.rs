//! Finds mpirun and starts sshd, so that the leader can run commands on the other nodes.

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::error::Result;
use crate::base::outcome::Outcome;
use crate::gang::{self, Login, Report};
use crate::job::launcher::StartedBy;
use crate::job::settings::RemoteShell;
use crate::node::launcher::{BETTER_CAUSE_WAIT, Launch};
use crate::node::mpi::{Mpirun, variables};
use crate::node::process::environment::Environment;
use crate::node::process::off_loop;
use crate::node::ssh::Sshd;

pub struct StartRemoteShell;

#[async_trait(?Send)]
impl Step for StartRemoteShell {
    async fn prepare(&self, node: &Node) -> Outcome {
        let env = node.script_env();
        let ((), login) = tokio::try_join!(find_mpirun(node, &env), start_sshd(node, &env))?;
        node.tools.login.get_or_init(|| login);
        Ok(())
    }

    fn prepares_in_parallel(&self) -> bool {
        true
    }

    async fn before_attempt(&self, _: &Node, launch: &mut Launch) -> Outcome {
        let Launch { assignment, env, mpi_parameters, .. } = launch;
        if assignment.command.launcher.is(StartedBy::Mpirun) && assignment.interface.is_some() {
            let env = env.clone();
            let read = move || variables::parameters_in_files(&env);
            *mpi_parameters = off_loop::read("reading MPI's parameter files", read).await?;
        }
        Ok(())
    }
}

async fn find_mpirun(Node { job, tools, .. }: &Node, env: &Environment) -> Result<()> {
    if job.command.launcher.is(StartedBy::Mpirun) && job.is_leader() {
        let found = Mpirun::find(env).await?;
        let listed = job.me().host.as_deref().filter(|_| job.has_gang());
        found.flavour.check_leader(listed.unwrap_or_default())?;
        tools.mpirun.get_or_init(|| found);
    }
    Ok(())
}

async fn start_sshd(node: &Node, env: &Environment) -> Result<Login> {
    let Some(keys) = &node.tools.keys else { return Ok(Login::default()) };
    let only = gang::loopback_of(node.job.me().host.as_deref());
    let (sshd, ssh) = match Sshd::start(keys, env, only, &node.spawner.tree).await {
        Ok(started) => started,
        Err(error) if node.job.network.remote_shell == RemoteShell::Sshd => {
            return Err(error.hint(
                "install openssh-server and openssh-client in the image and run as a user it \
                 knows, or use --remote-shell builtin, which needs neither",
            ));
        }
        Err(error) => return Ok(Login { sshd: None, obstacle: Some(error.message) }),
    };
    node.tools.ssh.get_or_init(|| ssh);
    let (login, reports) =
        (Login { sshd: Some(sshd.offer.clone()), obstacle: None }, node.reports.clone());
    tokio::task::spawn_local(async move {
        let error = sshd.watch().await;
        tokio::time::sleep(BETTER_CAUSE_WAIT).await;
        // Nobody listens once the job is over.
        let _ = reports.send(Report::Failed(error.into()));
    });
    Ok(login)
}
