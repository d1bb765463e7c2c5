//! Baidu's PaddleCloud: its cluster, its start script's renamed variables, and its download.

use std::path::PathBuf;

use serde::Deserialize;

use super::description::{Description, MAX_NODES, Task};
use super::reader::{Reader, any_is_set, variables};
use crate::base::cluster::Role;
use crate::base::error::Error;
use crate::base::sourced::{Lookup, Origin, Sourced};
use crate::data;
use crate::job::framework::Framework;
use crate::job::settings::value::{Value, expected};
use crate::job::settings::{Address, is_service_link};
use crate::os::host::Facts;

pub const NAME: &str = "paddlecloud";
pub const DEFAULT_PORT: u16 = 6174;
const DEFAULT_THREADS: u32 = 12;

variables! {
    struct Variables {
        training_role: TrainingRole,
        pod_ip: Address,
        paddle_is_local: bool,
        /// Addresses, or a bare count where a start script has already run.
        paddle_trainers: String,
        paddle_trainers_num: u32 => nnodes,
        paddle_trainer_id: u32 => node_rank,
        paddle_pservers: Vec<Address>,
        paddle_port: u16 => base_port,
        distributed_trainer_endpoints: Vec<Address>,
    }
}

#[derive(Clone, Copy)]
struct TrainingRole(Role);

impl Value for TrainingRole {
    fn parse(text: &str) -> Result<Self, String> {
        match text {
            "TRAINER" => Ok(Self(Role::Worker)),
            "PSERVER" => Ok(Self(Role::Ps)),
            _ => Err(expected("TRAINER or PSERVER", text)),
        }
    }
}

pub fn is_present(facts: &Facts) -> bool {
    let lists = ["PADDLE_TRAINERS_NUM", "PADDLE_TRAINERS", "PADDLE_PSERVERS"];
    let others = ["PADDLE_IS_LOCAL", "NEED_CUSTOM_DOWNLOAD"];
    facts.var("TRAINING_ROLE").is_some()
        && (any_is_set(facts, &lists) || any_is_set(facts, &others))
}

pub fn describe(reader: &mut Reader) -> Description {
    let vars = Variables::read(reader);
    reader.require(&vars.training_role);
    let role = vars.training_role.value.map_or(Role::Worker, |TrainingRole(role)| role);
    let lists_peers = vars.paddle_pservers.value.is_some()
        || vars.paddle_trainers.value.is_some()
        || vars.paddle_trainers_num.value.is_some_and(|count| count != 1);
    let is_local = role == Role::Worker && vars.paddle_is_local.value.unwrap_or(!lists_peers);
    let cluster = if is_local { Description::default() } else { cluster(reader, vars, role) };
    let mut description = Description { frameworks: vec![Framework::Paddle], ..cluster };
    start_script_vars(reader.facts, is_local, &mut description);
    description.data.extend((role != Role::Ps).then(|| download(reader)).flatten());
    description
}

fn cluster(reader: &mut Reader, vars: Variables, role: Role) -> Description {
    let port = vars.paddle_port.or(Lookup::known(DEFAULT_PORT, "PaddleCloud's default"));
    let Lookup { value: listed, origin: list } = vars.paddle_trainers;
    let count = Lookup::new(listed.as_ref().and_then(|text| text.trim().parse().ok()), &list);
    reader.must_agree(&vars.paddle_trainers_num, &count);
    let listed = listed.filter(|_| count.value.is_none());
    let trainers: Option<Vec<_>> = listed.and_then(|text| reader.parse(&text, &list));
    let mut trainers = Task::list(Role::Worker, trainers.unwrap_or_default());

    let Lookup { value: granted, origin: endpoints } = vars.distributed_trainer_endpoints;
    let granted = granted.unwrap_or_default();
    let each = granted.len().checked_div(trainers.len()).unwrap_or(0);
    for (place, trainer) in trainers.iter_mut().enumerate() {
        let first =
            granted.get(place * each).filter(|first| Some(&first.host) == trainer.host.as_ref());
        if first.is_none() && !granted.is_empty() {
            reader.problems.add(format!("{endpoints} does not follow {list}"));
        }
        trainer.port = first.and_then(|first| first.port).or(port.value);
    }
    let with_port = |at: &Address| Address { port: at.port.or(port.value), ..at.clone() };
    let servers = Task::list(Role::Ps, vars.paddle_pservers.value.iter().flatten().map(with_port));

    if role == Role::Ps {
        reader.require(&vars.paddle_pservers);
    }
    if role == Role::Ps || !servers.is_empty() {
        reader.require(&vars.pod_ip);
    }
    let origin = match (trainers.is_empty(), servers.is_empty()) {
        (false, false) => "PADDLE_TRAINERS and PADDLE_PSERVERS".into(),
        (true, false) => vars.paddle_pservers.origin,
        (_, true) => list.clone(),
    };
    let first_port = trainers.first().and_then(|leader| leader.port).filter(|_| each > 0);
    let num_nodes = vars.paddle_trainers_num.or(count);
    if trainers.is_empty() && !servers.is_empty() {
        // Their addresses are unknown, but every node is granted the same port.
        let unlisted = num_nodes.value.filter(|&count| count <= MAX_NODES).unwrap_or(0);
        trainers =
            vec![Task { port: port.value, ..Task::unnamed(Role::Worker) }; unlisted as usize];
    }
    let tasks = [trainers, servers].concat();
    Description {
        num_nodes,
        tasks: if tasks.is_empty() { Lookup::default() } else { Lookup::known(tasks, origin) },
        leader: Lookup::new(None, list),
        role: Some(role),
        node_rank: if role == Role::Ps { Lookup::default() } else { vars.paddle_trainer_id },
        node_name: vars.pod_ip.map(|address| address.host),
        base_port: Lookup::new(first_port, endpoints).or(port),
        ..Description::default()
    }
}

/// Does what the start script does: sets defaults, and copies variables to the names Fluid reads.
fn start_script_vars(facts: &Facts, is_local: bool, description: &mut Description) {
    let own = |name: &str| facts.var(name).filter(|value| !is_service_link(name, value));
    let threads = DEFAULT_THREADS.min(facts.cpus());
    let port = (!is_local).then_some(("PADDLE_PSERVER_PORT", u32::from(DEFAULT_PORT)));
    let defaults =
        [("CPU_NUM", threads), ("NUM_THREADS", threads), ("PADDLE_IS_LOCAL", is_local.into())];
    for (name, value) in defaults.into_iter().chain(port) {
        let default = Sourced::new(value.to_string(), "PaddleCloud's start script");
        description.vars.extend(own(name).is_none().then(|| (name.into(), default)));
    }
    let renamed = [
        ("TRAINING_ROLE", "PADDLE_TRAINING_ROLE"),
        ("PADDLE_PORT", "PADDLE_PSERVER_PORT"),
        ("PADDLE_PSERVERS", "PADDLE_PSERVER_IPS"),
        ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINERS"),
        ("POD_IP", "PADDLE_CURRENT_IP"),
    ];
    for (from, to) in renamed.into_iter().filter(|_| !is_local) {
        let copy = own(from).map(|it| (to.into(), Sourced::new(it.into(), Origin::variable(from))));
        match to {
            // Fluid reads a count there, but Paddle's own launcher reads the trainers' addresses.
            "PADDLE_TRAINERS" => description.rank_vars.extend(copy),
            _ => description.vars.extend(copy),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Download {
    need_custom_download: Option<String>,
    train_data_hdfs: Option<String>,
    train_data_local: Option<PathBuf>,
    data_fs_name: Option<String>,
    /// A user, and then a password or groups.
    data_fs_ugi: Vec<String>,
}

fn download(reader: &mut Reader) -> Option<data::Request> {
    let vars: Download = reader.deserialize("");
    vars.need_custom_download?;
    let mut require = |value: Option<String>, name: &str| {
        reader.data_problems.check(value.ok_or(Error::settings(format!("{name} is not set"))))
    };
    let source = match require(vars.train_data_hdfs, "TRAIN_DATA_HDFS") {
        Some(url) if url.contains("://") => url,
        folder => {
            let name = require(vars.data_fs_name, "DATA_FS_NAME")?;
            let system = name.trim_end_matches('/');
            let scheme = if system.contains("://") { "" } else { "hdfs://" };
            format!("{scheme}{system}/{}", folder?.trim_start_matches('/'))
        }
    };
    let ugi = vars.data_fs_ugi;
    let env = ugi.first().into_iter().flat_map(|user| {
        [("HADOOP_USER_NAME".into(), user.clone()), ("HADOOP_JOB_UGI".into(), ugi.join(","))]
    });
    let dest = vars.train_data_local.unwrap_or("data".into());
    // The start script unpacks one tarball over the other.
    Some(data::Request { source, dest, env: env.collect(), overlay: true, ..Default::default() })
}
