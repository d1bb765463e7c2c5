//! A folder laid out like `/opt/ml`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{self, Finished, need, write_program};

/// A program that prints a `Seen`.
pub const SHOW: &str = include_str!("programs/show.py");

#[derive(Debug, Deserialize)]
pub struct Seen {
    /// The interpreter's whole command line.
    pub argv: Vec<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: PathBuf,
    pub hostname: String,
}

impl Seen {
    /// One for each run of `SHOW`.
    pub fn all(finished: &Finished) -> Vec<Self> {
        let lines = finished.stdout.lines().filter_map(|line| line.split_once("SEEN "));
        lines.map(|(_, json)| serde_json::from_str(json).unwrap()).collect()
    }

    /// What the only process of a successful job saw.
    #[track_caller]
    pub fn one(finished: &Finished) -> Self {
        let mut all = Self::all(finished.assert_success());
        assert!(all.len() == 1, "{} processes ran: {finished}", all.len());
        all.remove(0)
    }

    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }

    /// Takes `NAME=value`, or a bare `NAME` that must be unset.
    #[track_caller]
    pub fn assert_env(&self, expected: &[&str]) {
        for item in expected {
            let (name, value) = item.split_once('=').map_or((*item, None), |(n, v)| (n, Some(v)));
            assert_eq!(self.var(name), value, "{name}");
        }
    }
}

pub struct Base {
    dir: TempDir,
    /// Holds the `bin/python3` that jobs get.
    python: PathBuf,
}

impl Base {
    /// A job of one host that runs `train.py`, with no code yet.
    pub fn empty() -> Self {
        let base = Self { dir: tempfile::tempdir().unwrap(), python: need("pip") };
        base.hyperparameters(json!({})).config("inputdataconfig", json!({}));
        base.resources(json!({}));
        fs::create_dir(base.path("output")).unwrap();
        base
    }

    /// The same, where `train.py` is `SHOW`.
    pub fn new() -> Self {
        let base = Self::empty();
        base.write("code/train.py", SHOW);
        base
    }

    pub fn with_python(self, python: PathBuf) -> Self {
        Self { python, ..self }
    }

    pub fn root(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root().join(relative)
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn read(&self, relative: &str) -> Option<String> {
        fs::read_to_string(self.path(relative)).ok()
    }

    #[track_caller]
    pub fn failure(&self) -> String {
        assert!(!self.path("output/success").exists());
        self.read("output/failure").expect("a failure file")
    }

    /// Puts a shell script on the job's `PATH`.
    pub fn tool(&self, name: &str, script: &str) -> &Self {
        write_program(&self.path(&format!("bin/{name}")), format!("#!/bin/sh\n{script}\n"), 0o755);
        self
    }

    pub fn config(&self, name: &str, content: Value) -> &Self {
        self.write(&format!("input/config/{name}.json"), content.to_string());
        self
    }

    pub fn hyperparameters(&self, given: Value) -> &Self {
        self.config("hyperparameters", merged(json!({"sagemaker_program": "train.py"}), given))
    }

    pub fn resources(&self, given: Value) -> &Self {
        let one_host = json!({
            "current_host": "localhost", "hosts": ["localhost"], "network_interface_name": "lo",
        });
        self.config("resourceconfig", merged(one_host, given))
    }

    /// trainit as the platform starts it, but for the arguments.
    pub fn trainit(&self) -> Command {
        let mut command = support::trainit();
        let (tools, python) = (self.path("bin"), self.python.join("bin"));
        command.env("PATH", format!("{}:{}:/usr/bin:/bin", tools.display(), python.display()));
        command.env("SAGEMAKER_BASE_DIR", self.root()).env("HOME", self.root());
        // pip installs into the job's own folder, from no index unless a test gives one.
        command.env("PIP_TARGET", self.path("site")).env("PYTHONPATH", self.path("site"));
        command.env("PIP_CONFIG_FILE", "/dev/null").env("PIP_NO_INDEX", "1");
        command.env("PIP_DISABLE_PIP_VERSION_CHECK", "1").env("PIP_NO_BUILD_ISOLATION", "0");
        command
    }

    pub fn train(&self) -> Command {
        let mut command = self.trainit();
        command.arg("train");
        command
    }

    pub fn run(&self) -> Finished {
        support::run(&mut self.train())
    }

    /// Packs `(name, text)` pairs. Names are stored as given, `..` and all.
    pub fn tarball(&self, relative: &str, files: &[(&str, &str)]) -> PathBuf {
        let mut tar = tar::Builder::new(Vec::new());
        for (name, text) in files {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            header.set_cksum();
            tar.append(&header, text.as_bytes()).unwrap();
        }
        let mut bytes = tar.into_inner().unwrap();
        if relative.ends_with(".gz") {
            let mut packed = Vec::new();
            let mut encoder = flate2::read::GzEncoder::new(&bytes[..], Default::default());
            std::io::copy(&mut encoder, &mut packed).unwrap();
            bytes = packed;
        }
        self.write(relative, bytes)
    }

    /// A wheel of the module `helper`, whose `ANSWER` is 42.
    pub fn wheel(&self, folder: &str) -> PathBuf {
        let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        for (name, text) in [
            ("helper.py", "ANSWER = 42\n"),
            ("helper-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: helper\nVersion: 1\n"),
            ("helper-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"),
            ("helper-1.dist-info/RECORD", ""),
        ] {
            zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
            std::io::Write::write_all(&mut zip, text.as_bytes()).unwrap();
        }
        let bytes = zip.finish().unwrap().into_inner();
        self.write(&format!("{folder}/helper-1-py3-none-any.whl"), bytes)
    }
}

pub fn merged(mut first: Value, second: Value) -> Value {
    first.as_object_mut().unwrap().extend(second.as_object().unwrap().clone());
    first
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}
