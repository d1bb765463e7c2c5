//! Fits a command that is a known program, such as torchrun, to the attempt.

use super::assignment::Assignment;
use super::command::lossy;
use super::job::Job;
use super::process::Plan;
use crate::base::error::Result;
use crate::base::sourced::Sourced;
use crate::job::framework::Layout;
use crate::job::launcher::StartedBy;
use crate::job::programs::{Call, Given, Place, Shape};

/// Stands for the run directory in a plan.
const RUN_DIR: &str = "<run-dir>";

/// Completes the plan's first process, and gives the plan the job's shape.
pub fn fit(job: &Job, assignment: &Assignment, layout: &Layout, plan: &mut Plan) -> Result<()> {
    let Some(process) = plan.processes.first_mut().filter(|_| job.ranks.fits_programs) else {
        return Ok(());
    };
    let vars = plan.node_env.clone().into_iter().chain(process.env.clone()).collect();
    let given = &|name: &str| job.given(&vars, name);
    let Some(shape) = shape(job, assignment, layout, given) else { return Ok(()) };
    let command = &assignment.command;
    let call = Call::find(&lossy(&process.argv)).zip(command.calls.direct.as_ref());
    // Before the nodes meet, the leader cannot count their ranks, and only it would refuse.
    let is_early = shape.place == Place::OnTheLeader && !shape.has_met;
    if let Some((call, as_read)) = call.filter(|_| !is_early) {
        let call = call.with_config_of(as_read);
        let fitted = call.fit(&Shape { is_command: true, ..shape.clone() }, given)?;
        fitted.apply(&mut process.argv);
        for (name, value) in fitted.vars {
            if !job.user.previews.contains_key(name) {
                let origin = format!("for {}", call.known.name);
                process.env.insert(name.into(), Sourced::new(value, origin));
            }
        }
        plan.files = fitted.files;
    }
    // A watch for known programs would find trainit's own mpirun.
    plan.shape = Some(shape).filter(|_| !command.launcher.is(StartedBy::Mpirun));
    Ok(())
}

fn shape(job: &Job, assignment: &Assignment, layout: &Layout, given: Given) -> Option<Shape> {
    let Assignment { command, files, .. } = assignment;
    let (place, procs) = command.launcher.place_of_program(layout, job.ranks.could_run);
    // A program that starts one node's ranks may run as another user, behind `gosu`.
    let folder = if place == Place::OnTheLeader { &files.run_dir } else { &files.error_dir };
    let workers = layout.trainers().filter(|task| task.host().ok() != layout.leader().ok());
    let has_addresses = layout.tasks.iter().any(|task| task.peer.address.is_some());
    Some(Shape {
        place,
        procs,
        node_rank: layout.me.member.node_rank,
        leader: given("MASTER_ADDR").or(layout.leader().ok().map(String::from))?,
        workers: workers.filter_map(|task| task.host().ok().map(String::from)).collect(),
        port: given("MASTER_PORT").and_then(|it| it.parse().ok()).unwrap_or(layout.base_port),
        gpus: job.tuning.gpus,
        procs_are_set: job.is_set.ranks,
        nodes_are_set: job.is_set.cluster,
        has_met: has_addresses || !job.has_gang() || !job.facts.online,
        is_command: false,
        folder: folder.clone().unwrap_or(RUN_DIR.into()),
    })
}
