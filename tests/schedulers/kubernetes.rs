//! The manifests in `examples/kubernetes`. There is a real API server, but no kubelet or operator.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finished, Process, Rig, free_ports, need, repo, run, wait_until};

fn manifest(name: &str) -> Vec<Value> {
    let text = fs::read_to_string(repo(&format!("examples/kubernetes/{name}.yaml"))).unwrap();
    serde_saphyr::from_str_multiple(&text).unwrap()
}

fn pod_spec(name: &str) -> Value {
    let job = manifest(name).pop().unwrap();
    let places = ["/spec", "/spec/pytorchReplicaSpecs/Worker", "/spec/tasks/0"];
    places.iter().find_map(|place| job.pointer(&format!("{place}/template/spec"))).unwrap().clone()
}

struct ApiServer {
    _servers: [Process; 2],
    prefix: PathBuf,
    port: u16,
    state: TempDir,
}

impl ApiServer {
    fn start() -> Self {
        let (prefix, state, port) =
            (need("kubernetes"), tempfile::tempdir().unwrap(), free_ports(3));
        let command = |line: &str| {
            let mut words = line.split_whitespace();
            let mut command = Command::new(prefix.join("bin").join(words.next().unwrap()));
            command.env_clear().current_dir(state.path()).args(words);
            command
        };
        run(&mut command("openssl genrsa -out accounts.key 2048")).assert_success();
        fs::write(state.path().join("tokens.csv"), "test,admin,1,system:masters\n").unwrap();
        let [store, peers] = [1, 2].map(|offset| format!("http://127.0.0.1:{}", port + offset));
        let etcd = format!(
            "etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store}
             --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        );
        let api = format!(
            "kube-apiserver --etcd-servers={store} --cert-dir=certs --token-auth-file=tokens.csv
             --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
             --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24
             --endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount"
        );
        let servers = [etcd, api].map(|line| Process::spawn(&mut command(&line)));
        let server = Self { _servers: servers, prefix, port, state };
        wait_until("the API server is ready", || {
            server._servers.iter().for_each(|process| assert!(process.is_running(), "{process}"));
            server.kubectl(&["get", "namespace", "default"]).code == 0
        });
        server
    }

    fn kubectl(&self, args: &[&str]) -> Finished {
        let mut command = Command::new(self.prefix.join("bin/kubectl"));
        command.env_clear().env("HOME", self.state.path()).current_dir(self.state.path());
        command.arg(format!("--server=https://127.0.0.1:{}", self.port));
        run(command
            .args(["--token=test", "--certificate-authority=certs/apiserver.crt"])
            .args(args))
    }

    fn check_pod(&self, spec: Value) -> Finished {
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec});
        fs::write(self.state.path().join("pod.json"), pod.to_string()).unwrap();
        self.kubectl(&["apply", "--dry-run=server", "--validate=strict", "-f", "pod.json"])
    }
}

#[test]
#[ignore = "heavy: installs and starts a Kubernetes API server"]
fn a_real_api_server_accepts_the_manifests() {
    let server = ApiServer::start();
    let path = repo("examples/kubernetes/indexed-job.yaml");
    let applied = server.kubectl(&["apply", "--validate=strict", "-f", path.to_str().unwrap()]);
    assert_eq!(applied.assert_success().stdout.matches(" created").count(), 3, "{applied}");
    for name in ["pytorchjob", "volcano-job"] {
        server.check_pod(pod_spec(name)).assert_success();
    }
    let mut broken = pod_spec("pytorchjob");
    broken["volumes"] = json!([]);
    server.check_pod(broken).assert_code(1).assert_stderr_has("volumeMounts");
}

/// Runs a manifest's init container and then its training container, for each pod, as a kubelet
/// would. Each pod is its DNS name and the variables that its controller sets.
fn run_pods(name: &str, image: &str, pods: &[(String, String)], ranks: usize) {
    let rig = Rig::new(image);
    let spec = pod_spec(name);
    let words = |value: &Value| serde_json::from_value::<Vec<String>>(value.clone()).unwrap();
    let (init, main) = (&spec["initContainers"][0], &spec["containers"][0]);
    let volume = |container: &Value| {
        let path = container["volumeMounts"][0]["mountPath"].as_str().unwrap();
        format!("--volume={}/volume:{path}", rig.shared().display())
    };
    fs::create_dir(rig.shared().join("volume")).unwrap();
    rig.node("init")
        .option(volume(init))
        .args(words(&init["args"]))
        .start()
        .wait()
        .assert_success();

    let command = words(&main["command"]);
    let start = |(dns, vars): &(String, String)| {
        let pod = dns.split('.').next().unwrap();
        let hosts = format!(
            "127.0.0.1 localhost\n{} {dns}.default.svc.cluster.local {pod}\n",
            rig.address(dns)
        );
        let vars = vars.split(' ').chain(["KUBERNETES_SERVICE_HOST=10.96.0.1"]);
        rig.node(dns)
            .options([format!("--hostname={pod}"), volume(main)])
            .options(vars.map(|pair| format!("--env={pair}")))
            .mount(rig.write(&format!("{pod}.hosts"), hosts), "/etc/hosts")
            .entrypoint(&command[0])
            .args(&command[1..])
            .args(["sh", "-c", "echo rank $RANK of $WORLD_SIZE."])
            .start()
    };
    let nodes: Vec<_> = pods.iter().map(start).collect();
    let stdout: String =
        nodes.iter().map(|node| node.wait().assert_success().stdout.clone()).collect();
    for rank in 0..ranks {
        assert!(stdout.contains(&format!("rank {rank} of {ranks}.")), "{stdout}");
    }
}

#[test]
fn the_indexed_jobs_pods_run() {
    let pod = |index| {
        (
            format!("train-{index}.train"),
            format!("JOB_COMPLETION_INDEX={index} TRAINIT_TOKEN=replace-me"),
        )
    };
    run_pods("indexed-job", "image-busybox", &[0, 1].map(pod), 2);
}

#[test]
fn the_pytorchjobs_pods_run() {
    let job = "PET_NNODES=4 PET_NPROC_PER_NODE=2 WORLD_SIZE=8 PET_MASTER_ADDR=train-master-0 PET_MASTER_PORT=23456";
    let pod =
        |(rank, name)| (format!("train-{name}"), format!("{job} RANK={rank} PET_NODE_RANK={rank}"));
    let pods: Vec<_> =
        ["master-0", "worker-0", "worker-1", "worker-2"].into_iter().enumerate().map(pod).collect();
    run_pods("pytorchjob", "image-busybox", &pods, 8);
}

#[test]
fn the_volcano_jobs_pods_run() {
    let job = "VC_WORKER_HOSTS=train-worker-0.train,train-worker-1.train VC_WORKER_NUM=2";
    let pod = |index| (format!("train-worker-{index}.train"), job.to_owned());
    run_pods("volcano-job", "image-mpi", &[0, 1].map(pod), 2);
}
