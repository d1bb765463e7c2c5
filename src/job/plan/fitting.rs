//! What the command has to do with launchers, and fitting one that it is to the job.

use std::ffi::OsString;
use std::path::Path;

use super::job::Job;
use super::program::Program;
use super::{Attempt, Plan};
use crate::base::error::Result;
use crate::base::sourced::Sourced;
use crate::job::framework::Layout;
use crate::job::programs::{self, Call, Given, Hidden, Place, Shape};
use crate::job::settings::{Framework, Launcher};

/// Stands for the run directory in a plan.
const RUN_DIR: &str = "<run-dir>";

/// What reading the command, and the scripts that it names, showed.
#[derive(Debug, Clone, Default)]
pub struct Sighting {
    /// The launcher that the command is.
    pub call: Option<Call>,
    pub hidden: Hidden,
}

impl Sighting {
    pub(super) fn of(words: &[String], dir: &Path, given: Given) -> Self {
        match Call::find(words).filter(Call::starts_ranks) {
            Some(call) => Self { call: Some(call.with_config(dir, given)), ..Self::default() },
            None => Self { call: None, hidden: programs::hidden_in(words, dir) },
        }
    }

    /// A launcher of one node's ranks that the command's script calls.
    pub(super) fn hidden_node_launcher(&self) -> Option<&Call> {
        self.hidden.calls.iter().find(|call| !call.spans_nodes() && !self.hidden.may_be_a_rank())
    }
}

impl Program {
    /// The command as it was written, placeholders and all.
    pub(super) fn words(&self) -> Vec<String> {
        self.command.iter().map(|arg| arg.text().to_string_lossy().into_owned()).collect()
    }
}

impl Job {
    pub fn sighting(&self) -> &Sighting {
        &self.decided.sighting
    }

    /// What nodes of one role and one job have in common.
    pub fn program_and_script(&self) -> Vec<String> {
        programs::program_and_script(&self.program.words())
    }

    /// Whether ranks that form one job would show it by opening `MASTER_PORT`.
    pub fn meets_at_the_base_port(&self) -> bool {
        let frameworks = || self.decided.frameworks.iter().map(|framework| framework.value);
        matches!(self.launcher, Launcher::Process | Launcher::Node)
            && self.cluster.members.iter().all(|member| member.role.trains())
            && frameworks().any(|framework| framework == Framework::Torch)
            && frameworks().all(|it| matches!(it, Framework::Torch | Framework::Jax))
            && self.facts.var("TF_CONFIG").is_none()
    }

    /// Whether staging or set-up may have brought a file that `look_again` would read.
    pub fn may_have_new_scripts(&self) -> bool {
        self.decided.fits_launchers && !(self.data.is_empty() && self.setup.is_empty())
    }

    /// Reads the command's scripts and configuration again. It may block on a slow volume.
    pub fn look_again(&mut self) {
        let plan = self.plan(&self.provisional_roster(), &Attempt::default());
        let Some(process) = plan.ok().and_then(|plan| plan.processes.into_iter().next()) else {
            return;
        };
        let env = self.step_env();
        let given = |name: &str| self.given(&env, name);
        let dir = self.workdir.as_deref().unwrap_or(".".as_ref());
        let sighting = Sighting::of(&lossy(&process.argv), dir, &given);
        if self.decided.launcher_follows_script {
            let calls_one = sighting.hidden_node_launcher().is_some();
            self.launcher = if calls_one { Launcher::Node } else { Launcher::Process };
        }
        self.decided.sighting = sighting;
    }

    /// Gives the plan the job's shape, and completes a command that is a launcher.
    pub(super) fn fit(&self, plan: &mut Plan, layout: &Layout, attempt: &Attempt) -> Result<()> {
        let Plan { node_env, processes, shape: planned_shape, files } = plan;
        let Some(process) = processes.first_mut().filter(|_| self.decided.fits_launchers) else {
            return Ok(());
        };
        let vars = node_env.clone().into_iter().chain(process.env.clone()).collect();
        let given = &|name: &str| self.given(&vars, name);
        let Some(shape) = self.launcher_shape(layout, attempt, given) else { return Ok(()) };
        let call = Call::find(&lossy(&process.argv)).zip(self.sighting().call.as_ref());
        // The leader alone would refuse, and before the nodes meet it cannot count their ranks.
        let is_early = shape.place == Place::OnTheLeader && !shape.has_met;
        if let Some((call, sighted)) = call.filter(|_| !is_early) {
            let call = call.with_config_of(sighted);
            let fitted = call.fit(&Shape { is_command: true, ..shape.clone() }, given)?;
            fitted.apply(&mut process.argv);
            let origin = format!("for {}", call.launcher.name);
            for (name, value) in fitted.vars {
                if !self.decided.user_vars.contains_key(name) {
                    process.env.insert(name.into(), Sourced::new(value, &*origin));
                }
            }
            *files = fitted.files;
        }
        // Under `mpi`, a watch for launchers would find trainit's own.
        *planned_shape = Some(shape).filter(|_| self.launcher != Launcher::Mpi);
        Ok(())
    }

    fn launcher_shape(&self, layout: &Layout, attempt: &Attempt, given: Given) -> Option<Shape> {
        let nodes = || layout.trainers().map(|task| task.peer.procs).collect();
        let alike = |procs| vec![procs; layout.num_nodes as usize];
        let (place, procs) = match self.launcher {
            Launcher::Mpi => (Place::AsEachRank, alike(self.procs)),
            Launcher::Leader => (Place::OnTheLeader, nodes()),
            Launcher::Node => (Place::OnEachNode, nodes()),
            Launcher::Process => match layout.first.local_size {
                ..=1 => (Place::OnEachNode, alike(self.decided.launcher_procs)),
                ranks => (Place::AsEachRank, alike(ranks)),
            },
        };
        // A launcher of one node's ranks may run behind `gosu`.
        let folder =
            if place == Place::OnTheLeader { &attempt.run_dir } else { &attempt.error_dir };
        let workers = layout.trainers().filter(|task| task.host().ok() != layout.leader().ok());
        let has_addresses = layout.tasks.iter().any(|task| task.peer.address.is_some());
        Some(Shape {
            place,
            procs,
            node_rank: layout.me.member.node_rank,
            leader: given("MASTER_ADDR").or(layout.leader().ok().map(String::from))?,
            workers: workers.filter_map(|task| task.host().ok().map(String::from)).collect(),
            port: given("MASTER_PORT").and_then(|it| it.parse().ok()).unwrap_or(layout.base_port),
            gpus: self.decided.gpus,
            procs_are_set: self.decided.procs_are_set,
            nodes_are_set: self.decided.cluster_is_set,
            has_met: has_addresses || self.gang.is_none() || !self.facts.online,
            is_command: false,
            folder: folder.clone().unwrap_or(RUN_DIR.into()),
        })
    }
}

fn lossy(argv: &[OsString]) -> Vec<String> {
    argv.iter().map(|word| word.to_string_lossy().into_owned()).collect()
}
