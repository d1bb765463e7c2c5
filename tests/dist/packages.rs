//! The tarball, the wheel and the image.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Finished, Rig, binary, docker, need, repo, run, unique};
use crate::{assert_runs_a_job, read};

/// What a prefix holds once the tarball or the wheel is installed there.
const SHARED: [&str; 5] = [
    "share/bash-completion/completions/trainit",
    "share/zsh/site-functions/_trainit",
    "share/fish/vendor_completions.d/trainit.fish",
    "share/man/man1/trainit.1",
    "share/trainit/job.schema.json",
];

/// A folder that `make dist` fills.
pub struct Packages(TempDir);

impl Packages {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn make(&self, target: &str, args: &str) -> Command {
        let mut make = Command::new("make");
        make.current_dir(repo("")).env_remove("MAKEFLAGS").env_remove("TRAINIT_BIN");
        make.args([target, &format!("ARGS={args}"), &format!("DIST={}", self.path().display())]);
        make
    }

    fn pack(&self, binary: &Path, args: &str) -> Finished {
        run(self.make("dist", args).env("TRAINIT_BIN", binary))
    }

    /// Stripped as a release is, which leaves much less to compress.
    fn of_the_tested_binary(args: &str) -> Self {
        let packages = Self::new();
        let stripped = packages.path().join("trainit");
        run(Command::new("strip").arg(binary()).arg("-o").arg(&stripped)).assert_success();
        packages.pack(&stripped, args).assert_success();
        packages
    }

    /// The package whose name ends like this, once `sha256sum` has vouched for it.
    pub fn checked(&self, ending: &str) -> PathBuf {
        let mut check = Command::new("sha256sum");
        let checked =
            run(check.args(["--check", "--strict", "SHA256SUMS"]).current_dir(self.path()));
        let mut names =
            checked.assert_success().stdout.lines().filter_map(|l| l.strip_suffix(": OK"));
        self.path().join(names.find(|name| name.ends_with(ending)).expect(ending))
    }

    pub fn install_tarball(&self) -> TempDir {
        let prefix = TempDir::new().unwrap();
        let mut tar = Command::new("tar");
        tar.arg("-xzf").arg(self.checked("linux.tar.gz")).arg("--strip-components=1");
        run(tar.arg("-C").arg(prefix.path())).assert_success();
        prefix
    }

    pub fn try_tarball(&self) {
        let prefix = self.install_tarball();
        assert_complete(prefix.path(), &prefix.path().join("share/doc/trainit"));
    }

    pub fn try_wheel(&self) {
        let tools = need("packaging");
        let (wheel, scratch) = (self.checked(".whl"), TempDir::new().unwrap());
        // Unlike pip, this checks each file against the wheel's record.
        let mut unpack = Command::new(tools.join("bin/wheel"));
        run(unpack.arg("unpack").arg(&wheel).current_dir(&scratch)).assert_success();

        let (venv, python) = (scratch.path().join("venv"), tools.join("bin/python"));
        run(Command::new(&python).args(["-m", "venv", "--without-pip"]).arg(&venv))
            .assert_success();
        let pip = |args: &[&str]| {
            let mut pip = Command::new(&python);
            pip.args(["-m", "pip", "--isolated", "--disable-pip-version-check", "--python"]);
            run(pip.arg(&venv).args(args)).assert_success().stdout.clone()
        };
        pip(&["install", "--no-index", "--find-links", self.path().to_str().unwrap(), "trainit"]);
        let shown = pip(&["show", "trainit"]);
        let site = shown.lines().find_map(|line| line.strip_prefix("Location: ")).unwrap();
        let info = format!("{site}/trainit-{}.dist-info", env!("CARGO_PKG_VERSION"));
        assert_complete(&venv, &Path::new(&info).join("licenses"));

        pip(&["uninstall", "--yes", "trainit"]);
        assert!(!venv.join("bin/trainit").exists());
    }

    pub fn try_image(&self, tag: &Tag) {
        let rig = Rig::new("image-scratch");
        run(&mut docker(["rmi", &tag.0])).assert_success();
        run(docker(["load", "--input"]).arg(self.checked("image.tar.gz"))).assert_success();

        // The image holds no other program to be the ranks.
        let job = ["--", "/trainit", "install", "/shared/rank-%{rank}-of-%{world_size}"];
        let node = |name| rig.node(name).image(&tag.0).entrypoint("/trainit");
        let nodes = ["a", "b"].map(|name| node(name).args(["--hosts=a,b"]).args(job).start());
        for (rank, node) in nodes.iter().enumerate() {
            node.wait().assert_success().assert_stdout_has(&format!("rank-{rank}-of-2/trainit"));
        }
        // By its own entrypoint, with nothing mounted.
        let mut alone = docker(["run", "--rm", "--network=none", &tag.0, "local", "-n", "2"]);
        run(alone.args(job))
            .assert_success()
            .assert_stdout_has("rank-0-of-2/trainit")
            .assert_stdout_has("rank-1-of-2/trainit");
    }
}

/// An image name of one test's own, removed afterwards.
pub struct Tag(pub String);

impl Tag {
    pub fn new() -> Self {
        Self(unique("trainit-lab/dist:test"))
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        // The test may have failed before there was an image.
        let _ = docker(["rmi", &self.0]).output();
    }
}

fn assert_complete(prefix: &Path, licences: &Path) {
    assert!(fs::read(prefix.join("bin/trainit")).unwrap().starts_with(b"\x7fELF"), "a wrapper");
    assert_runs_a_job(&prefix.join("bin"));
    for file in SHARED {
        assert!(read(prefix.join(file)).contains("join"), "{file} does not know the settings");
    }
    assert_eq!(read(licences.join("LICENSE")), read(repo("LICENSE")));

    let notices = read(licences.join("THIRD-PARTY-NOTICES"));
    let mut tree = Command::new("cargo");
    tree.args(["tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none"]);
    for line in run(tree.current_dir(repo(""))).assert_success().stdout.lines().skip(1) {
        let name = line.split(' ').take(2).collect::<Vec<_>>().join(" ").replace(" v", " ");
        assert!(notices.matches(&name).count() >= 2, "{name} is not listed, or has no notice");
    }
    // The C library, zstd's own C code, and the NOTICE file of object_store.
    for owed in ["GNU C Library", "Meta Platforms", "The Apache Software Foundation"] {
        assert!(notices.contains(owed), "no notice of {owed}");
    }
}

#[test]
fn the_tarball_installs_and_runs_a_job() {
    Packages::of_the_tested_binary("--only tarball").try_tarball();
}

#[test]
fn pip_puts_the_binary_itself_on_the_path() {
    Packages::of_the_tested_binary("--only wheel").try_wheel();
}

#[test]
fn the_image_loads_and_runs_a_job() {
    let (_, tag) = (need("docker"), Tag::new());
    Packages::of_the_tested_binary(&format!("--only image --image {}", tag.0)).try_image(&tag);
}

#[test]
#[ignore = "heavy: packs everything twice"]
fn one_binary_always_gives_the_same_packages() {
    let packages = [(); 2].map(|()| Packages::of_the_tested_binary("--only tarball wheel"));
    let [first, second] = packages.each_ref().map(|made| read(made.path().join("SHA256SUMS")));
    assert_eq!(first, second);
}

#[test]
fn only_a_static_binary_is_packed() {
    let packages = Packages::new();
    for (file, why) in [("/bin/ls".into(), "is not static"), (repo("LICENSE"), "no Linux program")]
    {
        packages.pack(&file, "").assert_code(2).assert_stderr_has(why);
    }
    assert_eq!(fs::read_dir(packages.path()).unwrap().count(), 0);
}
