//! Who starts this node's ranks, and how many there are.

use super::{DEFAULT, Deciding, or_default};
use crate::cluster::Cluster;
use crate::error::Error;
use crate::plan::Program;
use crate::platform::Told;
use crate::settings::value::{MAX_NPROC, MAX_RANKS, Nproc, choice_name};
use crate::settings::{Framework, Launcher};
use crate::sourced::Sourced;

impl Deciding<'_> {
    pub(super) fn launcher(&mut self, program: &Program, has_copies: bool) -> Sourced<Launcher> {
        let known = program.known_launcher();
        let implied = Told::new(
            known.map(|_| Launcher::Node),
            format!("the command is {}", known.unwrap_or("")),
        );
        let chosen = Told::from(&self.settings.launcher)
            .or(Told::new(self.preset.launcher, &self.preset.origin));
        let launcher = or_default(chosen.or(implied), Launcher::Process);
        match launcher.value {
            Launcher::Process => launcher,
            _ if !has_copies => launcher,
            // Such a command sees LOCAL_RANK, and then starts nothing itself.
            Launcher::Node if known.is_none() => {
                Sourced::new(Launcher::Process, "a copy runs for each rank")
            }
            other => {
                let message = format!(
                    "launcher {} ({}) starts the ranks, but the platform already starts a copy for each",
                    choice_name(&other),
                    launcher.origin
                );
                let hint = "start one copy a node, as with `srun --ntasks-per-node=1`";
                self.problems.push(Error::settings(message).hint(hint));
                launcher
            }
        }
    }

    pub(super) fn one_rank_a_copy(&mut self, asked: &Told<Nproc>) -> Sourced<u32> {
        let reason = "the platform starts a copy for each rank";
        if matches!(asked.value, Some(Nproc::Count(2..))) {
            self.warnings.push(format!("{} is ignored: {reason}", asked.origin));
        }
        Sourced::new(1, reason)
    }

    pub(super) fn procs(
        &mut self,
        asked: Told<Nproc>,
        launcher: Launcher,
        cluster: &Cluster,
        gpus: &dyn Fn() -> u32,
        lists_gpus: bool,
    ) -> Sourced<u32> {
        let facts = self.facts;
        let figure = self
            .said
            .nproc
            .clone()
            .sourced()
            .filter(|_| !(lists_gpus && self.said.nproc_counts_gpus));
        let count = |nproc: Sourced<Nproc>| match nproc.value {
            Nproc::Count(count) => Sourced::new(count, nproc.origin),
            Nproc::Cpu => {
                Sourced::new(facts.cpus(), format!("one for each CPU ({})", nproc.origin))
            }
            Nproc::Gpu => Sourced::new(gpus(), format!("one for each GPU ({})", nproc.origin)),
            Nproc::Auto => match (gpus(), facts.neuron_cores()) {
                (0, 0) => Sourced::new(1, "no accelerator is visible"),
                (0, cores) => Sourced::new(cores, "one for each NeuronCore"),
                (gpus, _) => Sourced::new(gpus, "one for each GPU"),
            },
        };
        let auto = || count(figure.clone().unwrap_or(Sourced::new(Nproc::Auto, "")));
        let procs = match asked.sourced() {
            Some(Sourced { value: Nproc::Auto, .. }) => auto(),
            Some(asked) => count(asked),
            None if launcher != Launcher::Process => auto(),
            None => {
                // One process is how TensorFlow and JAX use all of a node's GPUs.
                let takes_all = |f: &Framework| matches!(f, Framework::Tensorflow | Framework::Jax);
                let chosen = self.settings.framework.as_ref();
                let whole_node = chosen.is_some_and(|chosen| chosen.value.0.iter().all(takes_all))
                    || facts.var("TF_CONFIG").is_some();
                if cluster.platform.is_some()
                    && !self.said.managed
                    && !whole_node
                    && self.preset.frameworks.is_none()
                {
                    let Sourced { value: could, origin } = auto();
                    self.warnings.extend((could > 1).then(|| {
                        format!(
                            "starting 1 process, though this node could run {could} ({origin}); \
                                 pass --nproc-per-node auto to use them, or 1 to keep it so"
                        )
                    }));
                }
                Sourced::new(1, DEFAULT)
            }
        };
        if procs.value == 0 {
            let problem = Error::settings(format!(
                "no GPU is visible, and the job asks for {}",
                procs.origin
            ));
            self.problems
                .push(problem.hint("give the container GPUs, or pass --nproc-per-node auto"));
        }
        let world = u64::from(procs.value) * cluster.members.len() as u64;
        if procs.value > MAX_NPROC || world > MAX_RANKS.into() {
            let Sourced { value: count, origin } = &procs;
            let limits = format!("{MAX_NPROC} a node and {MAX_RANKS} a job");
            self.problems
                .add(format!("{origin} gives {count} ranks a node; the limits are {limits}"));
            return procs.map(|_| 1);
        }
        procs.map(|count| count.max(1))
    }
}
