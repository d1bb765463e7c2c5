//! Builds from source. Each keeps its compiled dependencies under `target/` for the next run.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use tempfile::TempDir;

use crate::packages::{Packages, Tag};
use crate::support::{Finished, Process, free_port, image, need, repo, run};
use crate::{assert_runs_a_job, read};

const MAX_BINARY_BYTES: u64 = 22_000_000;
const STATIC_FLAGS: &str =
    r#"-C target-feature=+crt-static --cfg getrandom_backend="linux_getrandom""#;

/// One at a time, since each takes every core.
fn build(command: &mut Command) -> Finished {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let finished = Process::spawn(command).deadline(Duration::from_secs(3600)).wait();
    finished.assert_success();
    finished
}

fn cache() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("cargo-install")
}

/// The working tree as a repository. The same files give the same commit, so Cargo need not rebuild.
static URL: LazyLock<String> = LazyLock::new(|| {
    let git_dir = cache().join("trainit.git");
    let script = r#"
        rm -rf "$0" && git init --quiet --bare "$0"
        export GIT_DIR=$0 GIT_WORK_TREE=$PWD
        export GIT_AUTHOR_DATE=2000-01-01T00:00Z GIT_COMMITTER_DATE=2000-01-01T00:00Z
        git add --all
        git -c user.name=test -c user.email=test@localhost commit --quiet --message=snapshot"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).arg(&git_dir).env("GIT_CONFIG_GLOBAL", "/dev/null");
    run(shell.current_dir(repo(""))).assert_success();
    format!("file://{}", git_dir.display())
});

/// `--debug` changes only the optimisation, and the release build is tested below.
fn cargo_install(adjust: impl FnOnce(&mut Command) -> &mut Command) -> TempDir {
    let root = TempDir::new().unwrap();
    let mut cargo = Command::new("cargo");
    cargo.args(["install", "--locked", "--debug", "--git", &URL]).current_dir(&root);
    cargo.arg("--root").arg(root.path()).arg("--target-dir").arg(cache().join("target"));
    build(adjust(cargo.env_remove("RUSTFLAGS")));
    root
}

/// Whether it starts in an image that has no files.
fn needs_no_library(binary: &Path, scratch: &str) -> bool {
    let mut docker = Command::new("docker");
    docker.args(["run", "--rm", "--network=none", &format!("-v{}:/trainit:ro", binary.display())]);
    run(docker.args([scratch, "/trainit", "--version"])).stdout.starts_with("trainit ")
}

#[test]
#[ignore = "heavy: a build of its own"]
fn cargo_install_gives_a_binary_for_this_machine() {
    let root = cargo_install(|cargo| cargo);
    assert_runs_a_job(&root.path().join("bin"));
    let scratch = image("image-scratch");
    let is_static = needs_no_library(&root.path().join("bin/trainit"), &scratch);
    assert!(!is_static, "docs/install.md says that this one is linked dynamically");
}

#[test]
#[ignore = "heavy: a build of its own"]
fn cargo_install_gives_a_static_binary_as_documented() {
    let manual = read(repo("docs/install.md"));
    assert!(manual.contains(&format!("RUSTFLAGS='{STATIC_FLAGS}'")));
    assert!(manual.contains("cargo install --locked --target host-tuple --git"));

    let root = cargo_install(|cargo| {
        cargo.env("RUSTFLAGS", STATIC_FLAGS).args(["--target", "host-tuple"])
    });
    assert_runs_a_job(&root.path().join("bin"));
    let scratch = image("image-scratch");
    assert!(needs_no_library(&root.path().join("bin/trainit"), &scratch));
}

#[test]
#[ignore = "heavy: a release build"]
fn the_release_is_small_and_each_package_runs_a_job() {
    let (_, tag) = (need("docker"), Tag::new());
    let packages = Packages::new();
    build(&mut packages.make("dist", &format!("--image {}", tag.0)));

    let size = fs::metadata(packages.install_tarball().path().join("bin/trainit")).unwrap().len();
    assert!(size < MAX_BINARY_BYTES, "the binary has {size} bytes");
    packages.try_tarball();
    packages.try_wheel();
    packages.try_image(&tag);
}

#[test]
#[ignore = "heavy: a cross build"]
fn the_aarch64_build_runs_a_job_under_emulation() {
    let tools = need("aarch64");
    let built = build(&mut Command::new(repo("scripts/dist-aarch64")));
    let binary = built.stdout.trim_end();

    // Not `trainit local`: without binfmt_misc, an emulated program cannot start itself again.
    let job =
        ["--hosts=127.0.0.1,127.0.0.1", "--", "sh", "-c", r#"echo "rank $RANK of $WORLD_SIZE""#];
    let port = free_port();
    let nodes = [0, 1].map(|rank| {
        let mut node = Command::new(tools.join("bin/qemu-aarch64"));
        node.env_clear().env("PATH", "/usr/bin:/bin").arg(binary);
        Process::spawn(
            node.arg(format!("--node-rank={rank}")).arg(format!("--gang-port={port}")).args(job),
        )
    });
    for (rank, node) in nodes.iter().enumerate() {
        node.wait().assert_success().assert_stdout_has(&format!("rank {rank} of 2"));
    }
}
