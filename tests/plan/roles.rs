//! Roles, placeholders, and each node's share of the data.

use serde_json::{Value, json};

use crate::machine::{Machine, Plan};
use crate::support::{free_ports, run};

const JOB: &str = r#"
command: ["%{python}", train.py, "--job_name=%{role}", "--task_index=%{role_index}", "--ps=%{endpoints.ps}"]
base-port: 5000
env: {TRACE: "%{role}-%{role_index}.json", CUDA_VISIBLE_DEVICES: "3"}
roles:
  worker: {args: ["--workers=%{endpoints.worker}"], first-args: [--graph], env: {ONLY: workers}}
  evaluator: {command: eval.sh 'two words'}
data:
  - {source: "hdfs://nn/train", shard: true}
  - {source: /all, dest: "all/%{node_rank}", unpack: never}
  - {source: /test, roles: [evaluator]}
output: [model=s3://b/model, "logs=s3://b/%{node_rank}", "traces=s3://b/%{role}/%{node_rank}"]
setup: ["%{python} -m pip list", {run: make, roles: ps}]
hosts:
  - {address: a, roles: [ps, worker], vars: {python: /a/python}}
  - {address: b, roles: [worker, worker], vars: {python: /b/python}}
  - {address: c, roles: [ps, evaluator], vars: {python: /c/python}}
"#;

fn plan(host: &str, args: &str) -> Plan {
    Machine::new(host).job(JOB).plan(args)
}

#[test]
fn each_role_gets_its_own_arguments_variables_and_ending() {
    let (servers, workers) = ("--ps=a:5000,c:5001", "--workers=a:5002,b:5003,b:5004");
    let first = plan("a", "--role worker");
    assert_eq!(
        first.argv(0),
        [
            "/a/python",
            "train.py",
            "--job_name=worker",
            "--task_index=0",
            servers,
            workers,
            "--graph"
        ]
    );
    assert_eq!(
        ["TRACE", "ONLY", "CUDA_VISIBLE_DEVICES"].map(|name| first.var(name)),
        ["worker-0.json", "workers", "3"]
    );
    assert_eq!(first["ending"], "awaited");
    assert_eq!(
        plan("x", "--role worker --node-rank 2").argv(0)[3..],
        ["--task_index=2", servers, workers]
    );

    let server = plan("c", "--role ps");
    assert_eq!(
        server.argv(0),
        ["/c/python", "train.py", "--job_name=ps", "--task_index=1", servers]
    );
    assert_eq!(
        ["ONLY", "RANK", "CUDA_VISIBLE_DEVICES"].map(|name| server.var(name)),
        ["-", "-", ""]
    );
    assert_eq!(server["ending"], "stopped");
    assert_eq!(server["setup"], json!(["/c/python -m pip list", "make"]));
    assert_eq!(first["setup"], json!(["/a/python -m pip list"]));

    let evaluator = plan("c", "--role evaluator");
    assert_eq!(evaluator.argv(0), ["eval.sh", "two words"]);
    assert_eq!(evaluator["ending"], "awaited");
}

#[test]
fn a_host_runs_every_role_listed_for_it() {
    for plan in [plan("b", ""), plan("x", "--host-index 1"), plan("x", "--node-rank 2")] {
        assert_eq!([&plan["node_rank"], &plan["other_roles"][0]["node_rank"]], [1, 2]);
    }
    Machine::new("a").job(JOB).refuses("--host-index 3", &["--host-index"]);
    Machine::new("a").job(JOB).refuses("--role ps --node-rank 2", &["--node-rank", "2 of role ps"]);
}

#[test]
fn workers_that_are_driven_are_stopped() {
    let ending = |args: &str| Machine::new("w").plan(args)["ending"].clone();
    assert_eq!(ending("--hosts w,controller=c"), "stopped");
    assert_eq!(ending("--hosts w,chief=c,ps=p"), "stopped");
    assert_eq!(ending("--hosts w,chief=c"), "awaited");
    assert_eq!(ending("--hosts a,ps=w --gang off"), "awaited");
    let overruled = Machine::new("w").job("roles: {worker: {ending: awaited}}");
    assert_eq!(overruled.plan("--hosts w,chief=c,ps=p")["ending"], "awaited");
}

#[test]
fn data_and_uploads_go_by_role_and_rank() {
    let field = |plan: &Plan, list: &str, key: &str| {
        Value::from_iter(plan[list].as_array().unwrap().iter().map(|item| item[key].clone()))
    };
    let (leader, last) = (plan("a", "--role worker"), plan("b", "--role worker --node-rank 2"));
    let (server, evaluator) = (plan("a", "--role ps"), plan("c", "--role evaluator"));
    assert_eq!(field(&last, "data", "shard"), json!([{"index": 2, "count": 3}, null]));
    assert_eq!(field(&last, "data", "dest"), json!(["data", "all/2"]));
    assert_eq!(field(&server, "data", "source"), json!(["/all"]));
    assert_eq!(field(&evaluator, "data", "source"), json!(["/all", "/test"]));
    assert_eq!(
        field(&leader, "outputs", "url"),
        json!(["s3://b/model", "s3://b/0", "s3://b/worker/0"])
    );
    assert_eq!(
        field(&last, "outputs", "url"),
        json!(["s3://b/model", "s3://b/2", "s3://b/worker/2"])
    );
    assert_eq!(field(&server, "outputs", "url"), json!(["s3://b/model", "s3://b/ps/0"]));
}

#[test]
fn placeholders_expand_and_all_else_stays() {
    let machine = Machine::new("b").vars("TRAINIT_HOSTS=a,b TRAINIT_NPROC_PER_NODE=2");
    let names = "%{rank}/%{local_rank}/%{world_size}/%{node_rank}/%{num_nodes}/%{nproc_per_node}";
    let argv = machine.plan(&format!("-- {names} %{{leader}}:%{{port+2}} %{{endpoint}}")).argv(1);
    assert_eq!(argv, ["3/1/4/1/2/2", "a:29502", "b:29503"]);

    let plan = machine.plan("-- %%{rank} 100% %% %{http_code} '%{ rank' '$RANK' '' %{rnak}");
    assert_eq!(
        plan.argv(0),
        ["%{rank}", "100%", "%%", "%{http_code}", "%{ rank", "$RANK", "", "%{rnak}"]
    );
    assert!(plan.warns("did you mean %{rank}") && !plan.warns("http_code"));
    machine
        .refuses("-- %{port+99999} %{endpoints.server}", &["%{port+99999}", "%{endpoints.server}"]);
    machine.refuses("--base-port 65535 -- %{endpoint}", &["--base-port"]);
    let partial = "hosts: [{address: a, vars: {python: p}}, b]";
    Machine::new("b").job(partial).refuses("-- %{python}", &["%{python}", "`vars`"]);
}

#[test]
fn variables_become_flags() {
    let job =
        "flags-from-env: {B: --batch, A: --a=, EMPTY: --no, UNSET: --no, ASYNC: {switch: --async}}";
    let machine = Machine::new("a").job(job).var("B", "two %{rank}").vars("A=1 EMPTY= ASYNC=1 C=3");
    let argv = machine.plan("--flags-from-env C=-c -- x").argv(0);
    assert_eq!(argv, ["x", "--batch", "two %{rank}", "--a=1", "--async", "-c", "3"]);
}

#[test]
fn one_host_runs_a_server_and_its_workers_to_the_end() {
    let job = r#"
hosts: [{address: 127.0.0.1, roles: [ps, worker, worker], devices: [4, 5]}]
command: [sh, -c, 'until [ -e up ]; do sleep 0.05; done; echo "%{role} %{role_index} sees [$CUDA_VISIBLE_DEVICES]"']
roles: {ps: {command: [sh, -c, 'echo "server sees [${CUDA_VISIBLE_DEVICES-all}]"; touch up; exec sleep 600']}}
"#;
    let machine = Machine::new("a").job(job);
    let finished = run(&mut machine.command(&format!("--gang-port {}", free_ports(1))));
    for line in ["server sees []", "worker 0 sees [4,5]", "worker 1 sees [4,5]"] {
        finished.assert_success().assert_stdout_has(line);
    }
}
