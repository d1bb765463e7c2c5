//! A made-up machine to plan on: its host name, variables, devices and files.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::fixtures::Texts;
use crate::support::{Finished, run, trainit};

pub struct Machine {
    root: TempDir,
    env: Texts,
}

impl Machine {
    pub fn new(hostname: &str) -> Self {
        let machine = Self { root: tempfile::tempdir().unwrap(), env: Texts::new() };
        machine
            .file("proc/sys/kernel/hostname", hostname)
            .file("proc/self/status", "Cpus_allowed_list:\t0-15\n")
    }

    /// A file under the made-up root, which is also the working directory.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    pub fn job(self, text: impl AsRef<[u8]>) -> Self {
        self.file("job.yaml", text).var("TRAINIT_FILE", "job.yaml")
    }

    pub fn var(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// `A=1 B=2`
    pub fn vars(self, pairs: &str) -> Self {
        let pairs = pairs.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        pairs.fold(self, |machine, (name, value)| machine.var(name, value))
    }

    pub fn gpus(self, count: u32) -> Self {
        (0..count)
            .fold(self.file("dev/nvidiactl", ""), |m, n| m.file(&format!("dev/nvidia{n}"), ""))
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// trainit, with `args` split as a shell would.
    pub fn command(&self, args: &str) -> Command {
        let mut command = trainit();
        command
            .env("TRAINIT_SYSROOT", self.root())
            .env("SAGEMAKER_BASE_DIR", self.root().join("opt/ml"));
        command.envs(&self.env).current_dir(self.root()).args(shlex::split(args).unwrap());
        command
    }

    #[track_caller]
    pub fn plan(&self, args: &str) -> Plan {
        let finished = run(&mut self.command(&format!("plan --json {args}")));
        Plan(serde_json::from_str(&finished.assert_success().stdout).unwrap())
    }

    /// Planning must fail as bad settings, with each of `words` in the message.
    #[track_caller]
    pub fn refuses(&self, args: &str, words: &[&str]) -> Finished {
        let finished = run(&mut self.command(&format!("plan {args}")));
        finished.assert_code(2);
        assert_eq!(finished.stdout, "");
        for word in words {
            finished.assert_stderr_has(word);
        }
        finished
    }
}

#[derive(Debug, PartialEq)]
pub struct Plan(pub Value);

impl std::ops::Index<&str> for Plan {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.0[key]
    }
}

impl Plan {
    /// Such as `slurm: worker 1 of 4, led by n1`.
    pub fn place(&self) -> String {
        let text =
            |key: &str| self[key].as_str().map_or_else(|| self[key].to_string(), String::from);
        let [platform, role, rank, size, leader] =
            ["platform", "role", "node_rank", "num_nodes", "leader"].map(text);
        format!("{platform}: {role} {rank} of {size}, led by {leader}")
    }

    pub fn envs(&self) -> Vec<Texts> {
        let processes = self["processes"].as_array().unwrap().iter();
        processes.map(|process| serde_json::from_value(process["env"].clone()).unwrap()).collect()
    }

    /// A variable's value in each process, with spaces between and `-` where it is not set.
    pub fn var(&self, name: &str) -> String {
        let values = self.envs().into_iter().map(|mut env| env.remove(name).unwrap_or("-".into()));
        values.collect::<Vec<_>>().join(" ")
    }

    pub fn argv(&self, process: usize) -> Vec<String> {
        serde_json::from_value(self["processes"][process]["argv"].clone()).unwrap()
    }

    pub fn warns(&self, text: &str) -> bool {
        self["warnings"].to_string().contains(text)
    }
}
