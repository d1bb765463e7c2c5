//! Scratch folders, generated trees, and the comparison of trees.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::support::{Finished, Process, Random, need, path_with, run, trainit};

pub struct Scratch {
    dir: tempfile::TempDir,
    archivers: PathBuf,
}

impl Scratch {
    pub fn new() -> Self {
        Self { archivers: need("archivers"), dir: tempfile::tempdir().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// Runs a script that must succeed, in the folder, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-eo", "pipefail", "-c", script]).current_dir(&self.dir);
        bash.env("PATH", path_with(&self.archivers)).env("LC_ALL", "C.UTF-8");
        run(&mut bash).assert_success().stdout.trim().to_owned()
    }

    /// The binary, in the folder, which is also its home.
    pub fn trainit(&self) -> Command {
        let mut command = trainit();
        command.current_dir(&self.dir).env("HOME", self.dir.path());
        command.env("TRAINIT_RETRY_TIMEOUT", "60s");
        command
    }

    pub fn fetching(&self, source: &str, dest: &str) -> Command {
        let mut command = self.trainit();
        command.args(["fetch", "--no-flush", source, dest]);
        command
    }

    #[track_caller]
    pub fn fetch(&self, source: &str, dest: &str) -> Finished {
        run(&mut self.fetching(source, dest))
    }

    /// A job with these entries of `data`, written as YAML, that runs a script.
    pub fn job(&self, data: &str, script: &str) -> Command {
        let file = format!("job-{}.yaml", &sha256(data.as_bytes())[..8]);
        self.write(&file, format!("data: [{data}]"));
        let mut command = self.trainit();
        command.args(["-f", &file, "--", "sh", "-c", script]);
        command
    }

    /// `trainit fleet` with one host, whose folder is `host`. Its `ssh` only starts a shell here.
    pub fn fleet(&self, job: &str, args: &[&str]) -> Command {
        let ssh = r#"for last; do [ "$last" != -G ] || exit 0; done; exec sh -c "$last""#;
        self.write("login/bin/ssh", format!("#!/bin/sh\n{ssh}\n"));
        self.sh("chmod +x login/bin/ssh");
        let host = format!("{{address: 127.0.0.1, dir: '{}'}}", self.path("host").display());
        self.write("fleet.yaml", format!("hosts: [{host}]\n{job}\n"));
        let mut command = self.trainit();
        command.env("PATH", path_with(&self.path("login")));
        command.args(["fleet", "-f", "fleet.yaml"]).args(args);
        command
    }

    #[track_caller]
    pub fn stage(&self, data: &str) -> Finished {
        run(&mut self.job(data, "true"))
    }

    /// A job that has staged its data, and runs until it is dropped.
    #[track_caller]
    pub fn running(&self, data: &str) -> Process {
        let job = Process::spawn(&mut self.job(data, "echo training; exec sleep 999"));
        job.wait_for("training");
        job
    }

    /// Each file below a folder, hidden ones too, as `path=content`.
    pub fn contents(&self, folder: &str) -> String {
        self.sh(&format!(
            r#"cd {folder}; find . -type f -printf '%P\n' | sort | while read -r f; do echo "$f=$(cat "$f")"; done | xargs"#
        ))
    }

    /// The same for what was set aside from a destination, whichever run did it.
    pub fn set_aside(&self, dest: &str) -> String {
        let folder = format!(".trainit-for-{dest}.aside");
        let all = if self.path(&folder).exists() { self.contents(&folder) } else { String::new() };
        let mut files: Vec<_> =
            all.split(' ').filter_map(|file| Some(file.split_once('/')?.1)).collect();
        files.sort_unstable();
        files.join(" ")
    }

    /// The files and links in a folder, separated by spaces.
    pub fn files(&self, folder: &str) -> String {
        let tree = describe(&self.path(folder), false);
        let files = tree.iter().filter(|(_, what)| !what.starts_with("folder"));
        files.map(|(path, _)| path.display().to_string()).collect::<Vec<_>>().join(" ")
    }

    /// The same names and contents.
    #[track_caller]
    pub fn assert_same_files(&self, expected: &str, actual: &str) {
        assert_same(describe(&self.path(expected), false), describe(&self.path(actual), false));
    }

    /// The same modes, times and link counts too.
    #[track_caller]
    pub fn assert_same_tree(&self, expected: &str, actual: &str) {
        assert_same(describe(&self.path(expected), true), describe(&self.path(actual), true));
    }

    #[track_caller]
    pub fn assert_nothing_staged(&self, dest: &str) {
        assert!(!self.path(&format!(".trainit-for-{dest}.manifest")).exists());
        assert_eq!(describe(&self.path(dest), false), Description::new());
    }

    /// A folder of plain files, some empty, and two archives; and in `expected`, what it stages as.
    pub fn mixed_folder(&self, name: &str, seed: u64) {
        let mut random = Random(seed);
        for index in 0..40 {
            let size = [0, 1, 700, 30_000][index % 4];
            self.write(&format!("{name}/d{}/file {index}+é%41.bin", index % 3), random.bytes(size));
        }
        self.write("packed/one/a.bin", random.bytes(1_500_000));
        self.write("packed/two/b.bin", random.bytes(300_000));
        self.sh(&format!(
            "seq 9000 | gzip >{name}/table.csv.gz; cp -r {name} expected
             tar -C packed -czf {name}/one.tar.gz one; cp -r packed/one expected/
             tar -C packed --zstd -cf {name}/d1/unnamed two; cp -r packed/two expected/d1/"
        ));
    }
}

type Description = BTreeMap<PathBuf, String>;

#[track_caller]
fn assert_same(expected: Description, actual: Description) {
    assert!(!expected.is_empty(), "nothing is expected");
    for path in expected.keys().chain(actual.keys()) {
        assert_eq!(actual.get(path), expected.get(path), "{path:?}");
    }
}

fn describe(root: &Path, with_metadata: bool) -> Description {
    let (mut tree, mut folders) = (Description::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
            let (path, found) = (entry.path(), entry.metadata().unwrap());
            if entry.file_name().as_bytes().starts_with(b".trainit") {
                continue;
            }
            let mut what = if found.is_symlink() {
                format!("link to {:?}", fs::read_link(&path).unwrap())
            } else if found.is_dir() {
                folders.push(path.clone());
                "folder".into()
            } else {
                format!("{} bytes, {}", found.len(), sha256(&fs::read(&path).unwrap()))
            };
            if with_metadata {
                let (mode, links) = (found.mode(), found.nlink());
                what += &format!(" {mode:o} x{links} {}.{}", found.mtime(), found.mtime_nsec());
            }
            tree.insert(path.strip_prefix(root).unwrap().to_owned(), what);
        }
    }
    tree
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Every kind of entry, with awkward names, sizes, modes and times.
pub fn random_tree(seed: u64, root: &Path) {
    let mut random = Random(seed);
    let long = "long".repeat(35);
    let stems: [&[u8]; 7] = [
        b"plain",
        b"two words",
        b"-dash",
        "数据é".as_bytes(),
        b"new\nline",
        b"q'\"\\",
        long.as_bytes(),
    ];
    let (mut folders, mut files) = (vec![root.to_owned()], Vec::<PathBuf>::new());
    fs::create_dir_all(root).unwrap();
    for index in 0..70 {
        let name = [random.pick(&stems), index.to_string().as_bytes()].concat();
        let path = random.pick(&folders).join(OsStr::from_bytes(&name));
        match index % 10 {
            0 | 5 => {
                fs::create_dir(&path).unwrap();
                folders.push(path);
                continue;
            }
            3 => fs::hard_link(random.pick(&files), &path).unwrap(),
            7 => {
                let up = "../".repeat(path.strip_prefix(root).unwrap().iter().count() - 1);
                let target = random.pick(&[&files[..], &folders[1..]].concat());
                symlink(Path::new(&up).join(target.strip_prefix(root).unwrap()), &path).unwrap();
                continue;
            }
            9 => {
                let file = File::create(&path).unwrap();
                for run in 0..random.pick(&[0, 1, 30]) {
                    file.write_all_at(&random.bytes(600), run * 16_384 + 8192).unwrap();
                }
                file.set_len(random.pick(&[490_000, 524_288])).unwrap();
            }
            _ => {
                let size = random.pick(&[0, 1, 511, 512, 513, 10_240, 70_000]);
                fs::write(&path, random.bytes(size)).unwrap();
            }
        }
        files.push(path);
    }
    let file_modes = files.iter().map(|path| (path, &[0o644, 0o600, 0o755, 0o444, 0o666][..]));
    for (path, modes) in
        file_modes.chain(folders.iter().map(|path| (path, &[0o755, 0o700, 0o775][..])))
    {
        let age =
            Duration::new(random.below(2_000_000_000) as u64, random.below(1_000_000_000) as u32);
        File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH + age).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(random.pick(modes))).unwrap();
    }
}
