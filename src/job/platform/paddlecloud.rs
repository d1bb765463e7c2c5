//! Baidu's PaddleCloud: its cluster, its start script's renamed variables, and its download.

use serde::Deserialize;

use super::description::{Description, Task, Told};
use super::variables::{Var, told};
use super::{MAX_NODES, Probe};
use crate::base::cluster::Role;
use crate::base::error::Error;
use crate::base::sourced::{Origin, Sourced, Vars};
use crate::data;
use crate::job::settings::value::Value;
use crate::job::settings::{Address, Framework, excerpt, is_service_link};
use crate::os::host::Facts;

pub const NAME: &str = "paddlecloud";
pub const DEFAULT_PORT: u16 = 6174;
const DEFAULT_THREADS: u32 = 12;

#[derive(Default, Deserialize)]
struct Variables {
    training_role: Var<String>,
    paddle_is_local: Var<bool>,
    pod_ip: Var<Address>,
    /// Addresses, or a bare count where a start script has already run.
    paddle_trainers: Var<String>,
    paddle_trainers_num: Var<u32>,
    paddle_trainer_id: Var<u32>,
    paddle_pservers: Var<Vec<Address>>,
    paddle_port: Var<u16>,
    distributed_trainer_endpoints: Var<Vec<Address>>,
}

pub fn is_present(facts: &Facts) -> bool {
    let companions = [
        "PADDLE_IS_LOCAL",
        "PADDLE_TRAINERS_NUM",
        "PADDLE_TRAINERS",
        "PADDLE_PSERVERS",
        "NEED_CUSTOM_DOWNLOAD",
    ];
    facts.var("TRAINING_ROLE").is_some() && companions.iter().any(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    let vars: Variables = probe.variables();
    let role = match probe.require(told!(vars.training_role)).as_deref() {
        Some("PSERVER") => Role::Ps,
        Some("TRAINER") | None => Role::Worker,
        Some(other) => {
            let found = excerpt(other);
            probe
                .problems
                .add(format!("TRAINING_ROLE: expected TRAINER or PSERVER, found {found}"));
            Role::Worker
        }
    };
    let lists_peers = vars.paddle_pservers.is_some()
        || vars.paddle_trainers.is_some()
        || told!(vars.paddle_trainers_num).value.is_some_and(|count| count != 1);
    let is_local =
        role == Role::Worker && told!(vars.paddle_is_local).value.unwrap_or(!lists_peers);
    let cluster = if is_local { Description::one_node() } else { cluster(probe, &vars, role) };
    let mut description = Description { frameworks: vec![Framework::Paddle], ..cluster };
    start_script_vars(probe.facts, is_local, &mut description);
    description.data.extend((role != Role::Ps).then(|| download(probe)).flatten());
    description
}

fn cluster(probe: &mut Probe, vars: &Variables, role: Role) -> Description {
    let port = told!(vars.paddle_port).or(Told::known(DEFAULT_PORT, "PaddleCloud's default"));
    let listed = told!(vars.paddle_trainers).value.unwrap_or_default();
    let count = Told::<u32>::new(listed.trim().parse().ok(), "PADDLE_TRAINERS");
    probe.must_agree(&told!(vars.paddle_trainers_num), &count);
    let trainers = Vec::<Address>::parse(if count.value.is_some() { "" } else { &listed });
    let trainers = trainers.map_err(|why| probe.problems.add(format!("PADDLE_TRAINERS: {why}")));
    let mut trainers = Task::list(Role::Worker, trainers.unwrap_or_default());

    let granted = told!(vars.distributed_trainer_endpoints).value.unwrap_or_default();
    let each = granted.len().checked_div(trainers.len()).unwrap_or(0);
    for (place, trainer) in trainers.iter_mut().enumerate() {
        let first =
            granted.get(place * each).filter(|first| Some(&first.host) == trainer.host.as_ref());
        if first.is_none() && !granted.is_empty() {
            probe.problems.add("DISTRIBUTED_TRAINER_ENDPOINTS does not follow PADDLE_TRAINERS");
        }
        trainer.port = first.and_then(|first| first.port).or(port.value);
    }
    let servers = told!(vars.paddle_pservers).value.unwrap_or_default().into_iter();
    let servers =
        Task::list(Role::Ps, servers.map(|at| Address { port: at.port.or(port.value), ..at }));

    if role == Role::Ps {
        probe.require(told!(vars.paddle_pservers));
    }
    if role == Role::Ps || !servers.is_empty() {
        probe.require(told!(vars.pod_ip));
    }
    let origin = match (trainers.is_empty(), servers.is_empty()) {
        (false, false) => "PADDLE_TRAINERS and PADDLE_PSERVERS".into(),
        (true, false) => Origin::variable("PADDLE_PSERVERS"),
        (_, true) => Origin::variable("PADDLE_TRAINERS"),
    };
    let first_port = trainers.first().and_then(|leader| leader.port).filter(|_| each > 0);
    let num_nodes = told!(vars.paddle_trainers_num).or(count);
    if trainers.is_empty() && !servers.is_empty() {
        // Their addresses are unknown, but every node is granted the same port.
        let unlisted = num_nodes.value.filter(|&count| count <= MAX_NODES).unwrap_or(0);
        trainers
            .resize(unlisted as usize, Task { port: port.value, ..Task::unnamed(Role::Worker) });
    }
    let tasks = [trainers, servers].concat();
    Description {
        num_nodes,
        tasks: if tasks.is_empty() { Told::default() } else { Told::known(tasks, origin) },
        leader: Told::new(None, Origin::variable("PADDLE_TRAINERS")),
        role: Some(role),
        node_rank: if role == Role::Ps { Told::default() } else { told!(vars.paddle_trainer_id) },
        node_name: told!(vars.pod_ip).map(|address| address.host),
        base_port: Told::new(first_port, Origin::variable("DISTRIBUTED_TRAINER_ENDPOINTS"))
            .or(port),
        ..Description::default()
    }
}

/// The platform's names, copied to those that Fluid programs read.
fn start_script_vars(facts: &Facts, is_local: bool, description: &mut Description) {
    let set = |vars: &mut Vars, name: &str, value: String, origin: &str| {
        vars.insert(name.into(), Sourced::new(value, origin));
    };
    let own = |name: &str| facts.var(name).filter(|value| !is_service_link(name, value));
    let threads = DEFAULT_THREADS.min(facts.cpus());
    let port = (!is_local).then_some(("PADDLE_PSERVER_PORT", u32::from(DEFAULT_PORT)));
    let defaults =
        [("CPU_NUM", threads), ("NUM_THREADS", threads), ("PADDLE_IS_LOCAL", is_local.into())];
    for (name, value) in defaults.into_iter().chain(port) {
        if own(name).is_none() {
            set(&mut description.vars, name, value.to_string(), "PaddleCloud's start script");
        }
    }
    let renamed = [
        ("TRAINING_ROLE", "PADDLE_TRAINING_ROLE"),
        ("PADDLE_PORT", "PADDLE_PSERVER_PORT"),
        ("PADDLE_PSERVERS", "PADDLE_PSERVER_IPS"),
        ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINERS"),
        ("POD_IP", "PADDLE_CURRENT_IP"),
    ];
    for (from, to) in renamed.into_iter().filter(|_| !is_local) {
        // Paddle's own launcher reads the trainers' addresses from the name that Fluid counts by.
        let vars = if to == "PADDLE_TRAINERS" {
            &mut description.rank_vars
        } else {
            &mut description.vars
        };
        if let Some(value) = own(from) {
            set(vars, to, value.into(), from);
        }
    }
}

fn download(probe: &mut Probe) -> Option<data::Request> {
    let facts = probe.facts;
    facts.var("NEED_CUSTOM_DOWNLOAD")?;
    let mut required = |name: &str| {
        let missing = || Error::settings(format!("{name} is not set"));
        probe.data_problems.check(facts.var(name).ok_or_else(missing))
    };
    let folder = required("TRAIN_DATA_HDFS");
    let source = match folder {
        Some(url) if url.contains("://") => url.to_owned(),
        _ => {
            let system = required("DATA_FS_NAME")?.trim_end_matches('/');
            let scheme = if system.contains("://") { "" } else { "hdfs://" };
            format!("{scheme}{system}/{}", folder?.trim_start_matches('/'))
        }
    };
    let user = facts.var("DATA_FS_UGI").and_then(|ugi| ugi.split(',').next());
    Some(data::Request {
        source,
        dest: facts.var("TRAIN_DATA_LOCAL").unwrap_or("data").into(),
        // The start script unpacks one tarball over the other.
        overlay: true,
        env: [("HADOOP_USER_NAME", user), ("HADOOP_JOB_UGI", facts.var("DATA_FS_UGI"))]
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.into())))
            .collect(),
        ..data::Request::default()
    })
}
