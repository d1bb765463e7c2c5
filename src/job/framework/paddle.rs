//! PaddlePaddle: collective training, Fleet's parameter servers, and Fluid-era scripts.

use super::context::{Context, Out, Scope};
use super::layout::{Task, endpoint, joined};
use crate::base::cluster::{Placement, Role};
use crate::base::error::{Error, Result};

pub fn set_vars(context: &Context, out: &mut Out) -> Result<()> {
    let has_servers = context.layout.of_role(Role::Ps).next().is_some();
    context.layout.tasks.iter().try_for_each(refuse_ipv6)?;
    match context.scope {
        Scope::Rank(placement) if !has_servers => collective(context, placement, out),
        Scope::Node if !has_servers => for_launcher(context, out),
        Scope::Job => Ok(()),
        _ if matches!(context.task.role(), Role::Controller | Role::Evaluator) => Ok(()),
        _ => with_servers(context, out),
    }
}

/// Paddle splits addresses at colons, and looks names up for IPv4 alone.
fn refuse_ipv6(task: &Task) -> Result<()> {
    let Some(address) = task.ip().ok().filter(|address| address.contains(':')) else {
        return Ok(());
    };
    let (role, index) = (task.role(), task.peer.member.index);
    Err(Error::settings(format!("Paddle cannot use IPv6, and {role} {index} is at {address}"))
        .hint("give the nodes IPv4 addresses, and list those or names that resolve to them"))
}

/// Paddle matches endpoints as text, and its servers cannot listen on a name.
fn address(task: &Task) -> Result<String> {
    Ok(endpoint(&task.ip()?, task.port()?))
}

fn master(context: &Context, out: &mut Out) -> Result<()> {
    let layout = context.layout;
    let overruled = context.is_set.leader || context.is_set.port;
    out.offer_unless(overruled, "PADDLE_MASTER", endpoint(layout.leader()?, layout.base_port));
    out.set("PADDLE_NNODES", layout.num_nodes);
    Ok(())
}

fn collective(context: &Context, placement: Placement, out: &mut Out) -> Result<()> {
    let Placement { rank, world_size, local_rank, local_size } = placement;
    out.set("PADDLE_TRAINER_ID", rank);
    out.set("PADDLE_TRAINERS_NUM", world_size);
    out.set("PADDLE_CURRENT_ENDPOINT", address(context.task)?);
    out.set("PADDLE_TRAINER_ENDPOINTS", joined(context.layout.trainers(), address)?);
    match local_rank.checked_rem(context.tuning.gpus) {
        Some(device) => out.offer_unless(local_size > 1, "FLAGS_selected_gpus", device),
        None => out.offer("PADDLE_DISTRI_BACKEND", "gloo"),
    }
    master(context, out)?;
    out.set("PADDLE_GLOBAL_RANK", rank);
    out.set("PADDLE_GLOBAL_SIZE", world_size);
    out.set("PADDLE_LOCAL_RANK", local_rank);
    out.set("PADDLE_LOCAL_SIZE", local_size);
    out.set("PADDLE_RANK_IN_NODE", local_rank);
    // Fluid reads the number of ranks here, and an inherited number counts nodes.
    if (context.given)("PADDLE_TRAINERS").is_some_and(|count| count.parse::<u32>().is_ok()) {
        out.set("PADDLE_TRAINERS", world_size);
    }
    Ok(())
}

/// `paddle.distributed.launch` takes its options from these.
fn for_launcher(context: &Context, out: &mut Out) -> Result<()> {
    out.set("PADDLE_RANK", context.layout.me.member.node_rank);
    out.set("PADDLE_NPROC_PER_NODE", context.layout.me.procs);
    master(context, out)
}

fn with_servers(context: &Context, out: &mut Out) -> Result<()> {
    let Context { layout, task, .. } = *context;
    let is_server = task.role() == Role::Ps;
    let trainers = layout.trainers().count();
    for name in ["TRAINING_ROLE", "PADDLE_ROLE", "PADDLE_TRAINING_ROLE"] {
        out.set(name, if is_server { "PSERVER" } else { "TRAINER" });
    }
    let is_own = |other: &Task| (other.role(), other.index) == (task.role(), task.index);
    let rank = layout.trainers().position(is_own);
    out.offer_unless(!is_server, "PADDLE_TRAINER_ID", rank.unwrap_or(task.index as usize));
    out.set("PADDLE_TRAINERS_NUM", trainers);
    out.set("PADDLE_PSERVERS_IP_PORT_LIST", joined(layout.of_role(Role::Ps), address)?);
    // Trainers that nobody lists stay unknown without a gang, and servers can do without them.
    if let Ok(endpoints) = joined(layout.trainers(), address) {
        out.set("PADDLE_TRAINER_ENDPOINTS", endpoints);
    }
    out.set("POD_IP", task.ip()?);
    out.set("PADDLE_PORT", task.port()?);

    out.set("PADDLE_TRAINERS", trainers);
    out.set("PADDLE_CURRENT_IP", task.ip()?);
    out.set("PADDLE_PSERVER_IPS", joined(layout.of_role(Role::Ps), Task::ip)?);
    if let Some(first) = layout.of_role(Role::Ps).next() {
        out.set("PADDLE_PSERVER_PORT", first.port()?);
    }
    out.offer("PADDLE_IS_LOCAL", 0);
    Ok(())
}
