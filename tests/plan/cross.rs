//! Every platform with every framework: over one job, ranks are unique and complete, and all
//! processes agree on the leader and the size.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::fixtures::{self, Fixture, Pod, Texts};
use crate::machine::Machine;
use crate::support::Rig;

const FRAMEWORKS: [&str; 4] = ["torch", "jax", "tensorflow", "paddle"];

/// What one training process would conclude from its variables.
#[derive(Debug)]
struct View {
    rank: usize,
    size: usize,
    /// `host:port`
    leader: String,
    endpoints: Vec<String>,
}

fn view(framework: &str, env: &Texts) -> View {
    let var = |name: &str| env.get(name).unwrap_or_else(|| panic!("no {name} in {env:#?}")).clone();
    let number = |name: &str| var(name).parse().unwrap();
    let (rank, size, leader, endpoints) = match framework {
        "torch" => (
            number("RANK"),
            number("WORLD_SIZE"),
            format!("{}:{}", var("MASTER_ADDR"), var("MASTER_PORT")),
            vec![],
        ),
        "jax" => (
            number("JAX_PROCESS_ID"),
            number("JAX_NUM_PROCESSES"),
            var("JAX_COORDINATOR_ADDRESS"),
            vec![],
        ),
        "paddle" => {
            let all: Vec<_> =
                var("PADDLE_TRAINER_ENDPOINTS").split(',').map(String::from).collect();
            let rank: usize = number("PADDLE_TRAINER_ID");
            let own = env.get("PADDLE_CURRENT_ENDPOINT").cloned();
            // Only collective jobs meet at a master.
            let leader = env.get("PADDLE_MASTER").filter(|_| own.is_some());
            assert_eq!(
                own.unwrap_or_else(|| format!("{}:{}", var("POD_IP"), var("PADDLE_PORT"))),
                all[rank]
            );
            (rank, number("PADDLE_TRAINERS_NUM"), leader.unwrap_or(&all[0]).clone(), all)
        }
        _ => {
            let config: Value = serde_json::from_str(&var("TF_CONFIG")).unwrap();
            let list = |kind: &str| {
                serde_json::from_value::<Vec<String>>(config["cluster"][kind].clone())
                    .unwrap_or_default()
            };
            let before = if config["task"]["type"] == "chief" { 0 } else { list("chief").len() };
            let all = [list("chief"), list("worker")].concat();
            (
                before + config["task"]["index"].as_u64().unwrap() as usize,
                all.len(),
                all[0].clone(),
                all,
            )
        }
    };
    View { rank, size, leader, endpoints }
}

/// `views` are in order of node rank, then local rank.
#[track_caller]
fn assert_complete(what: &str, views: &[View], size: usize) {
    let ranks: Vec<_> = views.iter().map(|view| view.rank).collect();
    assert_eq!(ranks, Vec::from_iter(0..size), "{what}: {views:#?}");
    for view in views {
        assert_eq!(view.size, size, "{what}: {views:#?}");
        let distinct = BTreeSet::from_iter(&view.endpoints).len();
        assert!(view.endpoints.is_empty() || distinct == size, "{what}: {view:#?}");
    }
}

#[test]
fn each_node_alone_plans_its_own_ranks() {
    for name in fixtures::names() {
        let job = Fixture::load(&name, |dns| {
            format!("192.0.2.{}", dns.bytes().fold(0u8, u8::wrapping_add))
        });
        let mut trainers: Vec<_> = job.trainers().collect();
        trainers.sort_by_key(|pod| pod.node_rank());
        let nodes = trainers.last().unwrap().node_rank() + 1;
        let plan = |pod: &Pod, framework: &str| {
            let machine =
                pod.env.iter().fold(Machine::new(pod.hostname()), |m, (k, v)| m.var(k, v));
            let machine = pod.files.iter().fold(machine, |m, (path, text)| m.file(path, text));
            let size =
                if job.size_needs_join { format!("--nnodes={nodes}") } else { String::new() };
            machine.plan(&format!(
                "{} {size} --framework={framework} --nproc-per-node=2 -- x",
                job.args.join(" ")
            ))
        };
        for pod in &job.nodes {
            let place = plan(pod, "none").place();
            assert!(
                place.starts_with(&format!("{}: {} of {nodes},", job.platform, pod.is)),
                "{name}: {place}"
            );
        }
        for framework in FRAMEWORKS {
            let envs = trainers.iter().flat_map(|pod| plan(pod, framework).envs());
            let views: Vec<_> = envs.map(|env| view(framework, &env)).collect();
            let size = trainers.len() * if job.copy_per_rank { 1 } else { 2 };
            assert_complete(&format!("{name} with {framework}"), &views, size);
        }
    }
}

/// The join supplies what the platform leaves out, and nodes differ in size.
#[test]
fn real_jobs_agree_on_ranks_size_and_leader() {
    let names = fixtures::names();
    std::thread::scope(|scope| {
        for share in names.chunks(names.len().div_ceil(3)) {
            scope.spawn(move || {
                let rig = Rig::new("image-busybox");
                share.iter().for_each(|name| run_and_compare(&rig, name));
            });
        }
    });
}

fn run_and_compare(rig: &Rig, name: &str) {
    let job = Fixture::load(name, |dns| rig.address(dns).to_string());
    let procs = |pod: &Pod| if job.copy_per_rank { 1 } else { 1 + pod.node_rank() as usize % 2 };
    let record = format!("env > /shared/{name}-%{{role}}-%{{rank}}.env");
    let nodes = job.start(rig, |pod, spec| {
        // A server that runs and never listens would hold the trainers back.
        let command = if pod.trains() { record.as_str() } else { "true" };
        let flags = [
            format!("--nproc-per-node={}", procs(pod)),
            format!("--framework={}", FRAMEWORKS.join(",")),
        ];
        spec.args(flags).args(["--", "sh", "-c", command])
    });
    for node in &nodes {
        node.wait().assert_success();
    }

    let size: usize = job.trainers().map(procs).sum();
    let leader = job.trainers().find(|pod| pod.node_rank() == 0).unwrap();
    let read = |rank: usize| -> Texts {
        let text =
            |role| std::fs::read_to_string(rig.shared().join(format!("{name}-{role}-{rank}.env")));
        let text = text("worker")
            .or_else(|_| text("chief"))
            .unwrap_or_else(|_| panic!("{name}: no rank {rank}"));
        text.lines()
            .filter_map(|line| line.split_once('='))
            .map(|(k, v)| (k.into(), v.into()))
            .collect()
    };
    let envs: Vec<_> = (0..size).map(read).collect();
    // A host may be spelled as its name or as its address.
    let resolved = |endpoint: &String| {
        let (host, port) = endpoint.rsplit_once(':').unwrap();
        let is_it = |pod: &&Pod| pod.dns == host || rig.address(&pod.dns).to_string() == host;
        let pod =
            job.nodes.iter().find(is_it).unwrap_or_else(|| panic!("{name}: {host} is no node"));
        (pod.dns.clone(), port.to_owned())
    };
    for framework in FRAMEWORKS {
        let what = format!("{name} with {framework}");
        let views: Vec<_> = envs.iter().map(|env| view(framework, env)).collect();
        assert_complete(&what, &views, size);
        let beliefs = |view: &View| {
            (resolved(&view.leader), Vec::from_iter(view.endpoints.iter().map(resolved)))
        };
        let beliefs: BTreeSet<_> = views.iter().map(beliefs).collect();
        assert_eq!(beliefs.len(), 1, "{what}: {beliefs:#?}");
        assert_eq!(resolved(&views[0].leader).0, leader.dns, "{what}");
    }
}
