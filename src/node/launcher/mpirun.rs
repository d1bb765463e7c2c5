//! Runs trainit's own mpirun, and the ranks that its shims ask for.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::OptionFuture;
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use tokio::net::UnixStream;

use super::attempt::{CULPRIT_WAIT, Event};
use super::remote::Remote;
use crate::base::error::{Error, Result};
use crate::base::outcome::{Cause, Exit, Failure};
use crate::job::plan::Process;
use crate::node::helper_socket::caller;
use crate::node::logs::Tail;
use crate::node::mpi::{self, Layout, variables};
use crate::node::process::command::Command;
use crate::node::process::environment::Environment;

/// mpirun or sshd may end a moment before the real cause is reported: an abort, a lost node or a stop.
pub const BETTER_CAUSE_WAIT: Duration = Duration::from_millis(300);

/// How long a rank that called `MPI_Abort` has to exit. Its report must come before mpirun's.
const ABORT_WAIT: Duration = Duration::from_millis(100);

/// Does nothing on a node that runs no mpirun.
pub async fn start(remote: &Remote) -> Result<()> {
    let Some(mpirun) = remote.tools.mpirun.get() else { return Ok(()) };
    let attempt = remote.attempt.clone();
    let trainers = remote.directory.trainers();
    let hosts = Vec::from_iter(trainers.map(|it| (it.name.clone(), it.participant.peer.procs)));
    let address = attempt.assignment.me().address;
    let layout = Layout {
        ranks: attempt.job.mpi.num_procs.unwrap_or(hosts.iter().map(|(_, slots)| slots).sum()),
        leader_address: address.map_or("localhost".to_owned(), |address| address.to_string()),
        hosts,
    };
    mpirun.flavour.check_leader(&layout.leader_address)?;
    let hostfile = remote.run_dir.write("mpi_hostfile", mpirun.flavour.hostfile(&layout))?;
    let arguments =
        mpirun.flavour.arguments(&layout, &hostfile.to_string_lossy(), &attempt.job.mpi.options);
    let argv =
        std::iter::once(mpirun.program.into()).chain(arguments.into_iter().map(OsString::from));
    let (name, env) = ("mpirun".to_owned(), remote.env.clone());
    let command = Command { name, argv: argv.collect(), env, ..Command::default() };
    let mut child = attempt.spawner.spawn(command).await?;
    attempt.spawner.tree.mark_internal(child.pid);
    attempt.awaited.set(attempt.awaited.get() + 1);
    remote.attempt.spawn_task(async move {
        let exit = child.wait().await;
        if exit.is_success() {
            return attempt.finish_one();
        }
        tokio::time::sleep(BETTER_CAUSE_WAIT).await;
        attempt.tell(Event::Failed(child.failure("mpirun", exit, Cause::Launcher { exit }).await));
    });
    Ok(())
}

/// Returns whether the shim may leave.
pub async fn run_rank(
    remote: &Remote,
    shim: &Environment,
    dir: PathBuf,
    fd: Option<OwnedFd>,
    socket: &UnixStream,
) -> Result<bool> {
    let (attempt, caller) = (&remote.attempt, caller(socket));
    caller.into_iter().for_each(|shim| attempt.spawner.tree.mark_internal(shim));
    if attempt.halting.get() {
        return Ok(false);
    }
    let placement =
        mpi::placement(shim).ok_or_else(|| Error::settings("mpirun gave a process no rank"))?;
    let process = Process::of_rank(&attempt.job, &attempt.assignment, placement)?;
    let mut env = variables::for_rank(&attempt.env, &remote.env, shim);
    remote.mpi_node().set_for_rank(&mut env);
    // mpirun's binding, where the user asked for one.
    let own_cpus = sched_getaffinity(Pid::this()).ok();
    let cpus =
        caller.and_then(|shim| sched_getaffinity(shim).ok()).filter(|&cpus| Some(cpus) != own_cpus);
    let command = Command {
        dir: Some(dir).filter(|dir| dir != Path::new("/")),
        inherits: fd.map(|fd| (mpi::PMI_FD, fd)),
        cpus,
        ..Command::of(&process, &attempt.job, env)
    };
    attempt.held_shims.update(|held| held + 1);
    let child = attempt.start_child(&process, command).await?;
    let (rank, host, stderr) = (placement.rank, &attempt.spawner.label, child.stderr.clone());
    let as_abort = |failure: &Failure| {
        let exit = Exit::Code(mpi::aborted_with(&failure.stderr_tail)?);
        let summary = format!("rank {rank} on {host} called MPI_Abort with code {}", exit.code());
        Some(Failure { summary, cause: Cause::Rank { rank: Some(rank), exit }, ..failure.clone() })
    };
    // The shim says nothing more, so its socket becomes readable only when mpirun has killed it.
    let given_up = async {
        while socket.readable().await.is_ok() && socket.try_read(&mut [0]).is_err() {}
        tokio::time::sleep(ABORT_WAIT).await;
        let summary =
            format!("mpirun gave the job up while rank {rank} on {host} was still running");
        let abandoned = mpi::abandoned(summary, host);
        let stderr_tail =
            OptionFuture::from(stderr.as_ref().map(Tail::lines)).await.unwrap_or_default();
        let abort = as_abort(&Failure { stderr_tail, hint: None, ..abandoned.clone() });
        if abort.is_none() {
            tokio::time::sleep(BETTER_CAUSE_WAIT * 2 - ABORT_WAIT).await;
        }
        attempt.tell(Event::Failed(abort.unwrap_or(abandoned)));
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = attempt.watch(&process, child) => outcome,
        never = given_up => never,
    };
    let Err(mut failure) = outcome else {
        attempt.held_shims.update(|held| held - 1);
        return Ok(!attempt.halting.get());
    };
    match as_abort(&failure) {
        Some(abort) if abort.exit_code() != failure.exit_code() => failure = abort,
        None if socket.try_read(&mut [0]).is_ok() || failure.exit_code() == mpi::LOST_PEER => {
            tokio::time::sleep(CULPRIT_WAIT).await;
        }
        _ => {}
    }
    attempt.tell(Event::Failed(failure));
    Ok(false)
}
