//! Whether the command, mpirun and sshd can be started.

use super::findings::{Findings, Verdict, Verdict::Problem};
use crate::job::launcher::StartedBy;
use crate::job::plan::{Job, Plan};
use crate::job::settings::RemoteShell;
use crate::node::launcher;
use crate::node::mpi::Mpirun;
use crate::node::process::environment::Environment;
use crate::node::process::program::Program;

fn environment(job: &Job) -> Environment {
    Environment::inherited(&job.facts).with(&job.script_env(&job.command))
}

pub fn check_command(job: &Job, found: &mut Findings) {
    let env = environment(job);
    // Data and set-up steps may still bring a program that is not here yet.
    let is_final = job.data.is_empty() && job.setup.is_empty();
    let plan = Plan::provisional(job);
    let program = match plan.map(|plan| plan.processes.first()?.argv.first().cloned()) {
        Ok(Some(program)) => program,
        Ok(None) => return,
        Err(error) => return found.error(Problem, "command", error, "correct the job's arguments"),
    };
    let verdict = Verdict::problem_if(is_final);
    match (Program { name: &program, env: &env, dir: job.workdir.as_deref() }).check() {
        Ok(path) => found.ok("command", path.display()),
        Err(error) => found.error(verdict, "command", error, "add it to the image"),
    }
}

pub async fn check_tools(job: &Job, found: &mut Findings) {
    let env = environment(job);
    match Mpirun::find(&env).await {
        Ok(mpirun) => found.ok("mpi", format!("{} is {}", mpirun.program, mpirun.flavour)),
        Err(error) if job.command.launcher.is(StartedBy::Mpirun) => {
            let verdict = Verdict::problem_if(job.setup.is_empty());
            found.error(verdict, "mpi", error, "reinstall MPI in the image");
        }
        Err(_) => found.ok("mpi", "no usable mpirun, which only --launcher mpi needs"),
    }

    let needs_sshd = job.network.remote_shell == RemoteShell::Sshd && job.needs_remote_shell();
    match launcher::try_sshd(job, &env).await {
        Ok(()) => found.ok("sshd", "it starts, and a test login works"),
        Err(error) if needs_sshd => {
            found.error(Problem, "sshd", error, "install OpenSSH, or use --remote-shell builtin");
        }
        Err(error) => found
            .ok("sshd", format!("{}; the control channel would stand in for it", error.message)),
    }
}
