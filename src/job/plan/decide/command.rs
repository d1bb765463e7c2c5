//! The command, and who starts its ranks.

use std::ffi::{OsStr, OsString};

use super::inputs::Inputs;
use super::variables;
use crate::base::sourced::{Lookup, Sourced, Vars, value};
use crate::job::launcher::{Launcher, StartedBy};
use crate::job::plan::command::{Arg, Calls, Command, lossy};
use crate::job::settings::value::{Nproc, Switch};
use crate::job::settings::{EnvFlag, Text};

pub fn decide(inputs: &mut Inputs, user_vars: &Vars) -> Command {
    let Inputs { settings, facts, preset, .. } = *inputs;
    let args = args(inputs);
    let given = |name: &str| {
        user_vars.get(name).map(|set| &*set.value).or(facts.var(name)).map(String::from)
    };
    let dir = inputs.workdir().unwrap_or_default();
    let calls = Calls::of(&lossy(args.iter().map(Arg::text)), &dir, &given);
    let chosen = Lookup::from(&settings.launcher).or(Lookup::new(preset.launcher, &preset.origin));
    let launcher_follows_script = chosen.value.is_none()
        && calls.direct.is_none()
        && asks_for_several_ranks(inputs)
        && !inputs.has_copies();
    let wanted = chosen.or(implied_launcher(inputs, &calls)).or_default(Launcher::PROCESS);
    let Sourced { value: launcher, origin } = for_copies(inputs, wanted, &calls);
    inputs.origins.push(("launcher", origin));
    let mut vars = variables::of_platform(inputs, launcher);
    vars.extend(preset.vars.clone());
    let sidecars = preset.sidecars.clone();
    Command { args, vars, sidecars, launcher, launcher_follows_script, calls }
}

/// The user's command, else the preset's; then the flags from variables.
fn args(inputs: &Inputs) -> Vec<Arg> {
    let Inputs { settings, facts, preset, role, .. } = inputs;
    let variables = settings.variables(role);
    let arg = |it: &Text| Arg {
        preview: variables.preview(it, facts),
        template: Some(it.clone()),
        only_with: None,
    };
    let mut args: Vec<_> = match &role.command {
        Some(command) => command.iter().map(arg).collect(),
        None if settings.command.is_empty() => preset.command.clone(),
        None => settings.command.iter().map(arg).collect(),
    };
    if args.is_empty() {
        return args;
    }
    for (name, flag) in settings.flags_from_env.iter().flat_map(|flags| &flags.value) {
        let follows_saves = variables.follows_saves(name, facts);
        let set = variables.preview_of(name, facts);
        let inherited = || facts.env.get(OsStr::new(name)).cloned();
        let value = set.map(OsString::from).or_else(inherited).filter(|value| !value.is_empty());
        let Some(value) = value.or(follows_saves.then(OsString::new)) else { continue };
        let value_after = |start: &str| match follows_saves || variables.entry(name).is_some() {
            true => arg(&Text::ending_in(start, name)),
            false => Arg::literal(OsString::from_iter([start.as_ref(), &*value])),
        };
        let added = match flag {
            EnvFlag::Switch(flag) => vec![Arg::literal(flag)],
            EnvFlag::Valued(flag) if flag.ends_with('=') => vec![value_after(flag)],
            EnvFlag::Valued(flag) => vec![Arg::literal(flag), value_after("")],
        };
        let only_with = follows_saves.then_some(name);
        args.extend(added.into_iter().map(|arg| Arg { only_with: only_with.cloned(), ..arg }));
    }
    args
}

fn asks_for_several_ranks(inputs: &Inputs) -> bool {
    inputs.nproc().value.is_some_and(|nproc| nproc != Nproc::Count(1))
}

/// The launcher that suits a command which is a known program, or calls one.
fn implied_launcher(inputs: &Inputs, calls: &Calls) -> Lookup<Launcher> {
    let (facts, is_single) = (inputs.facts, !inputs.may_have_several_ranks());
    let Some(call) = &calls.direct else {
        // A node's only process gets torchrun's variables anyway, so that case needs no change.
        let hidden = calls.hidden_for_one_node().filter(|call| {
            asks_for_several_ranks(inputs)
                || (is_single && call.needs_to_be_told() && facts.gpus() > 1)
        });
        let name = hidden.map_or("", |call| call.known.name);
        return Lookup::new(hidden.map(|_| Launcher::NODE), format!("the command calls {name}"));
    };
    let has_no_gang = inputs.platform.managed || value(&inputs.settings.gang) == Some(Switch::Off);
    let launcher = match call.spans_nodes() {
        false => Some(Launcher::NODE),
        true if has_no_gang => None,
        // On one node, trainit has nothing to add unless it has GPUs to count for the program.
        true if is_single && (call.has_own_size() || facts.gpus() == 0) => None,
        true => Some(Launcher::LEADER),
    };
    Lookup::new(launcher, format!("the command is {}", call.known.name))
}

/// Where the platform starts a copy of trainit for each rank, nothing else may start ranks.
fn for_copies(inputs: &mut Inputs, wanted: Sourced<Launcher>, calls: &Calls) -> Sourced<Launcher> {
    if !inputs.has_copies() || wanted.value.is(StartedBy::Trainit) {
        return wanted;
    }
    // Such a command sees LOCAL_RANK, and then starts nothing itself.
    if wanted.value.runs_once_a_node && calls.direct.is_none() {
        return Sourced::new(Launcher::PROCESS, "a copy runs for each rank");
    }
    let (name, origin) = (wanted.value.name, &wanted.origin);
    let message = format!(
        "launcher {name} ({origin}) starts the ranks, but the platform already starts a copy for each"
    );
    inputs.problems.advise(message, "start one copy a node, as with `srun --ntasks-per-node=1`");
    wanted
}
