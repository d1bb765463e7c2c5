//! Ranks that drop root, and the other users of their machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::support::{Process, binary, need, path_with, run};

/// `script` as a user without rights, under the tightest umask and with a `TMPDIR` that is root's own.
fn dropping_root(options: &str, script: &str, dir: &Path) -> Command {
    fs::set_permissions(dir, fs::Permissions::from_mode(0o700)).unwrap();
    let mut command = Command::new("/bin/sh");
    command.env_clear().env("PATH", path_with(&need("setpriv"))).env("TMPDIR", dir);
    command.args(["-c", r#"umask 077; exec "$@""#, "sh"]).arg(binary()).args(options.split(' '));
    command.args(["--", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]);
    command.args(["sh", "-c", script]).current_dir("/");
    command
}

#[test]
fn a_rank_that_drops_root_can_touch_its_heartbeat_file_and_leave_its_traceback() {
    let dir = tempfile::tempdir().unwrap();
    let record = r#"{"message":{"extraInfo":{"py_callstack":"KeyError: 7"}}}"#;
    let script = format!(
        "set -e; touch $TRAINIT_HEARTBEAT_FILE; echo >$TRAINIT_HEARTBEAT_FILE
         echo '{record}' >$TORCHELASTIC_ERROR_FILE; exit 9"
    );
    let mut job = dropping_root("--nproc-per-node 2", &script, dir.path());
    run(&mut job).assert_code(9).assert_stderr_has("  | KeyError: 7");
}

#[test]
fn other_users_find_and_replace_nothing_and_keys_stay_out_of_reach() {
    let (dir, open) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::set_permissions(&open, fs::Permissions::from_mode(0o755)).unwrap();
    let options = format!("local -n 2 --launcher leader --run-dir {}", open.path().display());
    let script = "echo paths $TRAINIT_NODE_DIR $TRAINIT_HEARTBEAT_FILE; exec sleep 600";
    let mut job = dropping_root(&options, script, dir.path());
    let job = Process::spawn(&mut job);
    let line = job.wait_for("paths ");
    let (private, heartbeat) = line.split_once("paths ").unwrap().1.split_once(' ').unwrap();
    let shared = Path::new(heartbeat).parent().unwrap().display();
    let succeeds = |user: u32, script: &str| {
        let mut command = Command::new("setpriv");
        command.args([format!("--reuid={user}"), format!("--regid={user}")]);
        run(command.args(["--clear-groups", "sh", "-c", script])).code == 0
    };
    assert!(succeeds(65534, &format!("touch {heartbeat}")));
    for script in [
        format!("test -r {private}/login_key"),
        format!("test -w {private}/socket"),
        format!("ls {shared}"),
        format!("test -w {shared}"),
    ] {
        assert!(
            succeeds(0, &script) && !succeeds(65534, &script) && !succeeds(4242, &script),
            "{script}"
        );
    }
    let errors = fs::read_dir(shared.to_string()).unwrap().map(|entry| entry.unwrap().path());
    let errors = errors.into_iter().find(|path| path.is_dir()).unwrap();
    assert!(!succeeds(4242, &format!("test -r {0} || test -w {0}", errors.display())));
    job.signal(crate::support::Signal::SIGTERM);
    job.wait().assert_code(143);
}
