//! Who starts this node's ranks, and how many there are.

use super::{Deciding, or_default, value};
use crate::base::cluster::{Cluster, Role};
use crate::base::error::Error;
use crate::base::sourced::{Origin, Sourced, Vars};
use crate::job::plan::fitting::Sighting;
use crate::job::plan::program::Program;
use crate::job::platform::Told;
use crate::job::settings::value::{MAX_NPROC, MAX_RANKS, Nproc, Switch, choice_name};
use crate::job::settings::{Framework, Launcher};

impl Deciding<'_> {
    pub(super) fn sighting(&self, program: &Program, user_vars: &Vars) -> Sighting {
        let dir = value(&self.settings.workdir).or(self.preset.workdir.clone()).unwrap_or_default();
        let given = |name: &str| {
            user_vars.get(name).map(|set| &*set.value).or(self.facts.var(name)).map(String::from)
        };
        Sighting::of(&program.words(), &dir, &given)
    }

    /// What a command that is a launcher, or calls one, implies.
    fn implied(
        &self,
        sighting: &Sighting,
        may_be_several: bool,
        asks_for_several: bool,
    ) -> Told<Launcher> {
        let Some(call) = &sighting.call else {
            // As a node's only process, a script needs no change: it has a launcher's variables too.
            let hidden = sighting.hidden_node_launcher().filter(|call| {
                asks_for_several
                    || (!may_be_several && call.needs_to_be_told() && self.facts.gpus() > 1)
            });
            let name = hidden.map_or("", |call| call.launcher.name);
            return Told::new(hidden.map(|_| Launcher::Node), format!("the command calls {name}"));
        };
        let has_no_gang = self.said.managed || value(&self.settings.gang) == Some(Switch::Off);
        let launcher = match call.spans_nodes() {
            false => Some(Launcher::Node),
            true if has_no_gang => None,
            // On one node it knows its size better, unless there are GPUs to count.
            true if !may_be_several && (call.has_own_size() || self.facts.gpus() == 0) => None,
            true => Some(Launcher::Leader),
        };
        Told::new(launcher, format!("the command is {}", call.launcher.name))
    }

    pub(super) fn launcher(
        &mut self,
        sighting: &Sighting,
        has_copies: bool,
        may_be_several: bool,
        asks_for_several: bool,
    ) -> Sourced<Launcher> {
        let implied = self.implied(sighting, may_be_several, asks_for_several);
        let chosen = Told::from(&self.settings.launcher)
            .or(Told::new(self.preset.launcher, &self.preset.origin));
        let launcher = or_default(chosen.or(implied), Launcher::Process);
        match launcher.value {
            Launcher::Process => launcher,
            _ if !has_copies => launcher,
            // Such a command sees LOCAL_RANK, and then starts nothing itself.
            Launcher::Node if sighting.call.is_none() => {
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

    fn count(&self, nproc: Sourced<Nproc>, gpus: &dyn Fn() -> u32) -> Sourced<u32> {
        let facts = self.facts;
        match nproc.value {
            Nproc::Count(count) => Sourced::new(count, nproc.origin),
            Nproc::Cpu => {
                Sourced::new(facts.cpus(), format!("one for each CPU ({})", nproc.origin))
            }
            Nproc::Gpu => Sourced::new(gpus(), format!("one for each GPU ({})", nproc.origin)),
            Nproc::Auto => match (gpus(), self.neuron_cores()) {
                (0, 0) => Sourced::new(1, "no accelerator is visible"),
                (0, cores) => Sourced::new(cores, "one for each NeuronCore"),
                (gpus, _) => Sourced::new(gpus, "one for each GPU"),
            },
        }
    }

    /// What `auto` comes to.
    pub(super) fn could_run(&self, gpus: &dyn Fn() -> u32, lists_gpus: bool) -> Sourced<u32> {
        let figure = self.said.nproc.clone().sourced();
        let figure = figure.filter(|_| !(lists_gpus && self.said.nproc_counts_gpus));
        self.count(figure.unwrap_or(Sourced::new(Nproc::Auto, "")), gpus)
    }

    /// For a node that runs one process because nobody said otherwise.
    pub(super) fn warn_of_idle_devices(
        &mut self,
        cluster: &Cluster,
        gpus: &dyn Fn() -> u32,
        lists_gpus: bool,
    ) {
        // One process is how TensorFlow and JAX use all of a node's GPUs.
        let takes_all = |f: &Framework| matches!(f, Framework::Tensorflow | Framework::Jax);
        let chosen = self.settings.framework.as_ref();
        let whole_node = chosen.is_some_and(|chosen| chosen.value.0.iter().all(takes_all))
            || self.facts.var("TF_CONFIG").is_some();
        if cluster.platform.is_some()
            && !self.said.managed
            && !whole_node
            && self.preset.frameworks.is_none()
        {
            let Sourced { value: could, origin } = self.could_run(gpus, lists_gpus);
            self.warnings.extend((could > 1).then(|| {
                format!(
                    "starting 1 process, though this node could run {could} ({origin}); \
                     pass --nproc-per-node auto to use them, or 1 to keep it so"
                )
            }));
        }
    }

    pub(super) fn procs(
        &mut self,
        asked: Told<Nproc>,
        launcher: Launcher,
        cluster: &Cluster,
        gpus: &dyn Fn() -> u32,
        lists_gpus: bool,
    ) -> Sourced<u32> {
        let procs = match asked.sourced() {
            Some(Sourced { value: Nproc::Auto, .. }) => self.could_run(gpus, lists_gpus),
            Some(asked) => self.count(asked, gpus),
            None if launcher != Launcher::Process => self.could_run(gpus, lists_gpus),
            None => Sourced::new(1, Origin::Default),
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

    /// As the ranks will see them, whose `env` may group or limit them.
    fn neuron_cores(&self) -> u32 {
        let role = Role::Worker;
        let of_role = self.settings.roles.as_ref().and_then(|roles| roles.value.get(&role));
        let set = self.user_vars(&of_role.cloned().unwrap_or_default(), role).1.into_iter();
        let set = set.map(|(name, set)| (name, set.value)).filter(|(_, text)| !text.contains("%{"));
        self.facts.with_env(&set.collect::<Vec<_>>()).neuron_cores()
    }
}
