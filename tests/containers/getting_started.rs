//! The commands of docs/getting-started.md, taken from the page, print what the page shows.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use regex::Regex;

use crate::support::{
    Finished, Node, Process, Rig, binary, docker, image, need, path_with, repo, run, unique,
};

const KEY: &str = "minio-test-key";
/// What the page creates in Docker. Each gets a suffix, so that a reader's own are left alone.
const NAMES: [&str; 4] = ["my-training", "my-cluster", "node-a", "node-b"];
/// As in the rig, the page's network reaches nothing else and no look-up leaves this machine.
const NETWORK_OPTIONS: &str = "--label=trainit-lab --internal";
const RUN_OPTIONS: &str = "--label=trainit-lab --env=AWS_ENDPOINT_URL=http://store:9000 \
                           --dns=127.0.0.1 --dns-option=timeout:1 --dns-option=attempts:1";

/// What the page's "Before you start" asks for: the example's folder, the tools and a bucket.
struct Reader {
    folder: tempfile::TempDir,
    suffix: String,
    torch: PathBuf,
    store: Node,
    endpoint: String,
}

impl Reader {
    fn new() -> Self {
        let (rig, torch, minio) = (Rig::new("image-base"), need("torch"), need("minio"));
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("data")).unwrap();
        for file in ["Dockerfile", "train.py", "data/points.csv"] {
            let text = example(file).replace("your-pytorch-image", &image("image-base"));
            fs::write(folder.path().join(file), text).unwrap();
        }

        let store = rig
            .node("store")
            .with_prefix(&minio)
            .env("MINIO_ROOT_USER", KEY)
            .env("MINIO_ROOT_PASSWORD", KEY)
            .env("MINIO_UPDATE", "off")
            .env("MINIO_BROWSER", "off")
            .env("CI", "true")
            .option("--tmpfs=/store")
            .entrypoint("sh")
            .args(["-c", "mkdir /store/your-bucket && exec minio server /store"])
            .start();
        store.wait_for("API:");
        let endpoint = format!("http://{}:9000", rig.address("store"));
        Self { folder, suffix: unique(""), torch, store, endpoint }
    }

    fn renamed(&self, text: &str) -> String {
        let rename = |text: String, name| text.replace(name, &format!("{name}{}", self.suffix));
        NAMES.into_iter().fold(text.into(), rename)
    }

    /// Runs a block of the page. PyTorch is mounted, as copying it into an image would take long.
    fn enter(&self, commands: &str) -> Finished {
        let (torch, store) = (self.torch.display(), &self.store.id);
        let mount = format!("--volume={torch}:{torch}:ro --env=PATH={torch}/bin:/usr/local/bin");
        let create = format!(
            "network create {NETWORK_OPTIONS} my-cluster
             docker network connect --alias=store my-cluster {store}"
        );
        let commands = commands
            .replace("network create my-cluster", &create)
            .replace(
                "network rm",
                &format!("network disconnect my-cluster {store}; docker network rm"),
            )
            .replace("docker run", &format!("docker run {RUN_OPTIONS} {mount}"))
            // A bare `wait` hides the containers' exit codes.
            .replace(" &\n", " & pids+=($!)\n")
            .replace("\nwait\n", "\nfor pid in ${pids[@]}; do wait $pid; done\n");

        let mut path = binary().parent().unwrap().as_os_str().to_owned();
        path.push(":");
        path.push(path_with(&self.torch));
        let for_docker = |(name, _): &(String, _)| name == "HOME" || name.starts_with("DOCKER_");
        let mut bash = Command::new("bash");
        bash.args(["-ec", &self.renamed(&commands)]).current_dir(&self.folder);
        bash.env_clear().env("PATH", path).envs(std::env::vars().filter(for_docker)).envs([
            ("STORE", "s3://your-bucket/getting-started"),
            ("AWS_ENDPOINT_URL", &self.endpoint),
            ("AWS_ACCESS_KEY_ID", KEY),
            ("AWS_SECRET_ACCESS_KEY", KEY),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]);
        Process::spawn(&mut bash).deadline(Duration::from_secs(600)).wait()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let [image, network, node_a, node_b] = NAMES.map(|name| self.renamed(name));
        run(&mut docker(["rm", "--force", &node_a, &node_b, &self.store.id]));
        run(&mut docker(["network", "rm", &network]));
        run(&mut docker(["image", "rm", &image]));
    }
}

fn example(file: &str) -> String {
    fs::read_to_string(repo("examples/getting-started").join(file)).unwrap()
}

/// Leaves out what differs from run to run: host names, and a transfer's size and speed.
fn steady(line: &str) -> String {
    let varying = Regex::new(r"^\[[^:]*|, [0-9.]+ \w*B in .*").unwrap();
    varying.replace_all(line, "").into()
}

#[test]
fn the_page_leads_from_a_script_to_a_model_in_the_bucket() {
    let page = fs::read_to_string(repo("docs/getting-started.md")).unwrap();
    let steps = page.split_once("\n## 1. ").unwrap().1;
    let reader = Reader::new();
    let mut printed = String::new();
    for block in steps.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("dockerfile", text) => assert_eq!(text, example("Dockerfile")),
            ("sh", commands) => {
                let end = reader.enter(commands);
                printed = format!("{}{}", end.assert_success().stdout, end.stderr);
            }
            ("text", shown) => {
                for line in reader.renamed(shown).lines() {
                    let found = printed.lines().any(|real| steady(real) == steady(line));
                    assert!(found, "the page shows `{line}`, but the step printed:\n{printed}");
                }
            }
            (kind, _) => panic!("a `{kind}` block would not be checked"),
        }
    }

    // Each rank's points alone lie 0.5 off this line, so only ranks that met can have found it.
    let load = r#"python -c "import torch
print(*(f'{value.item():.2f}' for value in torch.load('results/model.pt').values()))""#;
    reader.enter(load).assert_stdout_has("2.00 1.00");
}
