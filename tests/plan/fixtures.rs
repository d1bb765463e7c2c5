//! Whole jobs as each platform would start them, from `tests/plan/jobs`. `<name>` in a fixture
//! stands for the address of that node.
#![allow(dead_code)] // tests/frameworks shares this file and uses other parts of it.

use std::collections::BTreeMap;
use std::fs;

use serde::Deserialize;

use crate::support::{Node, NodeSpec, Rig, repo};

pub type Texts = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Fixture {
    #[serde(skip)]
    pub name: String,
    pub platform: String,
    /// The platform starts the command once for each rank.
    #[serde(default)]
    pub copy_per_rank: bool,
    #[serde(default)]
    pub size_needs_join: bool,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    env: Texts,
    #[serde(default)]
    files: Texts,
    pub nodes: Vec<Pod>,
}

/// One copy of trainit. Those with the same `dns` share a host.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pod {
    pub dns: String,
    /// The first label of `dns`, unless given.
    hostname: Option<String>,
    #[serde(default)]
    pub env: Texts,
    #[serde(default)]
    pub files: Texts,
    /// The expected role and node rank.
    pub is: String,
}

pub fn names() -> Vec<String> {
    let files = fs::read_dir(repo("tests/plan/jobs")).unwrap().map(|file| file.unwrap().path());
    let mut names: Vec<_> =
        files.map(|f| f.file_stem().unwrap().to_str().unwrap().into()).collect();
    names.sort();
    names
}

impl Fixture {
    pub fn load(name: &str, mut address_of: impl FnMut(&str) -> String) -> Self {
        let mut text = fs::read_to_string(repo(&format!("tests/plan/jobs/{name}.yaml"))).unwrap();
        let parse = |text: &str| {
            serde_saphyr::from_str::<Self>(text).unwrap_or_else(|e| panic!("{name}: {e}"))
        };
        for pod in parse(&text).nodes {
            text = text.replace(&format!("<{}>", pod.dns), &address_of(&pod.dns));
        }
        let mut job = Self { name: name.into(), ..parse(&text) };
        for pod in &mut job.nodes {
            pod.env = job.env.clone().into_iter().chain(pod.env.clone()).collect();
            pod.files.extend(job.files.clone());
        }
        job
    }

    pub fn trainers(&self) -> impl Iterator<Item = &Pod> {
        self.nodes.iter().filter(|pod| pod.trains())
    }

    /// Starts a container for each pod, with nothing but the platform's variables and files.
    pub fn start(&self, rig: &Rig, finish: impl Fn(&Pod, NodeSpec) -> NodeSpec) -> Vec<Node> {
        let mut started: Vec<Node> = Vec::new();
        for pod in &self.nodes {
            let mut spec = match started.iter().find(|node| node.name == pod.dns) {
                Some(first) => rig.node(&pod.dns).beside(first),
                None => rig.node(&pod.dns).option(format!("--hostname={}", pod.hostname())),
            };
            for (name, value) in &pod.env {
                spec = spec.env(name, value);
            }
            for (path, text) in &pod.files {
                let file =
                    rig.write(&format!("{}/{}/{path}", self.name, pod.dns), format!("{text}\n"));
                spec = spec.mount(file, &format!("/{path}"));
            }
            started.push(finish(pod, spec.args(&self.args)).start());
        }
        started
    }
}

impl Pod {
    pub fn hostname(&self) -> &str {
        self.hostname.as_deref().unwrap_or_else(|| self.dns.split('.').next().unwrap())
    }

    pub fn role(&self) -> &str {
        self.is.split_once(' ').unwrap().0
    }

    pub fn node_rank(&self) -> u32 {
        self.is.split_once(' ').unwrap().1.parse().unwrap()
    }

    pub fn trains(&self) -> bool {
        matches!(self.role(), "chief" | "worker")
    }
}
