//! How many ranks this node holds.

use std::cell::OnceCell;

use super::inputs::Inputs;
use super::variables::{self, VISIBLE_GPUS};
use crate::base::cluster::Role;
use crate::base::sourced::{Lookup, Origin, Sourced, Vars};
use crate::job::framework::Framework;
use crate::job::launcher::StartedBy;
use crate::job::plan::command::Command;
use crate::job::plan::job::Ranks;
use crate::job::settings::value::{MAX_NPROC, MAX_RANKS, Nproc};
use crate::os::host::Facts;

/// The GPUs that the ranks will see. Counting may take seconds, so it is done only on demand.
pub struct Gpus<'a> {
    facts: &'a Facts,
    user_vars: &'a Vars,
    platform_vars: &'a Vars,
    count: OnceCell<u32>,
}

impl<'a> Gpus<'a> {
    pub fn new(facts: &'a Facts, user_vars: &'a Vars, platform_vars: &'a Vars) -> Self {
        Self { facts, user_vars, platform_vars, count: OnceCell::new() }
    }

    pub fn count(&self) -> u32 {
        // A list with a placeholder gives each rank a part of what the node has.
        let of_node = |name: &str| self.user_vars.get(name).filter(|set| !set.value.contains("%{"));
        let set = |name: &str| Some(&*of_node(name).or(self.platform_vars.get(name))?.value);
        let given = |name: &str| set(name).or(self.facts.var_or_empty(name));
        *self.count.get_or_init(|| self.facts.gpus_under(given))
    }

    fn are_listed(&self) -> bool {
        [self.user_vars, self.platform_vars].iter().any(|vars| vars.contains_key(VISIBLE_GPUS))
            || self.facts.var_or_empty(VISIBLE_GPUS).is_some()
    }
}

pub fn decide(inputs: &mut Inputs, command: &Command, gpus: &Gpus) -> Ranks {
    let Inputs { settings, preset, platform, local, .. } = *inputs;
    let (me, by_trainit) = (inputs.me(), command.launcher.is(StartedBy::Trainit));
    let nodes = local.cluster.members.iter().filter(|member| member.role.trains()).count() as u32;
    let call = command.calls.direct.as_ref().filter(|_| !by_trainit);
    let by_program = call.and_then(|call| call.ranks_a_node(nodes));
    let asked = (inputs.nproc())
        .or(Lookup::new(preset.nproc.map(Nproc::Count), &preset.origin))
        .or(Lookup::new(by_program.map(Nproc::Count), "the launcher's own options"));
    let Sourced { value: count, origin } = match asked.sourced() {
        _ if !me.role.trains() => Sourced::new(0, format!("a {} holds no rank", me.role)),
        asked if inputs.has_copies() => one_rank_a_copy(inputs, asked),
        Some(it) if it.value != Nproc::Auto => within_limits(count(inputs, it, gpus), inputs),
        None if by_trainit => within_limits(Sourced::new(1, Origin::Default), inputs),
        _ => within_limits(could_run(inputs, gpus), inputs),
    };
    if origin == Origin::Default && command.calls.hidden.calls.is_empty() {
        warn_of_idle_devices(inputs, gpus);
    }
    // A launcher program follows the platform's range itself, unless the user gives that to trainit.
    let follows_range = platform.min_nodes.is_some()
        && command.launcher.runs_once_a_node
        && (command.calls.direct.is_some() || !command.calls.hidden.calls.is_empty());
    let is_managed = platform.managed || follows_range;
    let is_distributed = (inputs.may_have_several_ranks() || count > 1) && !is_managed;
    let could_run = match origin == Origin::Default && is_distributed {
        true => could_run(inputs, gpus).value.max(1),
        false => count,
    };
    // With `--launcher process`, the user says that each copy of the command is a rank.
    let is_each_a_rank = settings.launcher.is_some() && by_trainit;
    let fits_programs = (is_distributed || (!is_managed && !by_trainit))
        && me.role.trains()
        && preset.launcher.is_none()
        && !is_each_a_rank;
    inputs.origins.push(("nproc_per_node", origin));
    Ranks { count, could_run, is_distributed, is_managed, fits_programs }
}

fn one_rank_a_copy(inputs: &mut Inputs, asked: Option<Sourced<Nproc>>) -> Sourced<u32> {
    let reason = "the platform starts a copy for each rank";
    if let Some(Sourced { value: Nproc::Count(2..), origin }) = asked {
        inputs.warnings.push(format!("{origin} is ignored: {reason}"));
    }
    Sourced::new(1, reason)
}

fn count(inputs: &Inputs, nproc: Sourced<Nproc>, gpus: &Gpus) -> Sourced<u32> {
    let Sourced { value, origin } = nproc;
    match value {
        Nproc::Count(count) => Sourced::new(count, origin),
        Nproc::Cpu => Sourced::new(inputs.facts.cpus(), format!("one for each CPU ({origin})")),
        Nproc::Gpu => Sourced::new(gpus.count(), format!("one for each GPU ({origin})")),
        Nproc::Auto => match (gpus.count(), neuron_cores(inputs)) {
            (0, 0) => Sourced::new(1, "no accelerator is visible"),
            (0, cores) => Sourced::new(cores, "one for each NeuronCore"),
            (gpus, _) => Sourced::new(gpus, "one for each GPU"),
        },
    }
}

/// What `auto` comes to.
fn could_run(inputs: &Inputs, gpus: &Gpus) -> Sourced<u32> {
    let is_outranked = gpus.are_listed() && inputs.platform.nproc_counts_gpus;
    let figure = inputs.platform.nproc.clone().sourced().filter(|_| !is_outranked);
    count(inputs, figure.unwrap_or(Sourced::new(Nproc::Auto, Origin::Nowhere)), gpus)
}

/// The user's `env` may group or limit the cores, so they are counted under it.
fn neuron_cores(inputs: &Inputs) -> u32 {
    let set = variables::of_user(inputs, Role::Worker).previews.into_iter();
    let set = set.map(|(name, set)| (name, set.value)).filter(|(_, text)| !text.contains("%{"));
    inputs.facts.with_env(&set.collect::<Vec<_>>()).neuron_cores()
}

fn within_limits(ranks: Sourced<u32>, inputs: &mut Inputs) -> Sourced<u32> {
    let Sourced { value: count, origin } = ranks;
    if count == 0 {
        let problem = format!("no GPU is visible, and the job asks for {origin}");
        inputs.problems.advise(problem, "give the container GPUs, or pass --nproc-per-node auto");
    }
    let world = u64::from(count) * inputs.local.cluster.members.len() as u64;
    if count > MAX_NPROC || world > MAX_RANKS.into() {
        let limits = format!("{MAX_NPROC} a node and {MAX_RANKS} a job");
        let problem = format!("{origin} gives {count} ranks a node; the limits are {limits}");
        inputs.problems.add(problem);
        return Sourced::new(1, origin);
    }
    Sourced::new(count.max(1), origin)
}

/// For a node that runs one process because nobody said otherwise.
fn warn_of_idle_devices(inputs: &mut Inputs, gpus: &Gpus) {
    let Inputs { settings, facts, preset, platform, local, .. } = *inputs;
    // TensorFlow and JAX use all of a node's GPUs from one process.
    let takes_all = |it: &Framework| matches!(it, Framework::Tensorflow | Framework::Jax);
    let uses_whole_node =
        settings.framework.as_ref().is_some_and(|it| it.value.0.iter().all(takes_all))
            || facts.var("TF_CONFIG").is_some();
    if local.cluster.platform.is_some()
        && !platform.managed
        && !uses_whole_node
        && preset.frameworks.is_none()
        && let Sourced { value: could @ 2.., origin } = could_run(inputs, gpus)
    {
        inputs.warnings.push(format!(
            "starting 1 process, though this node could run {could} ({origin}); \
             pass --nproc-per-node auto to use them, or 1 to keep it so"
        ));
    }
}
