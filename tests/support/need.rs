//! Prerequisites, installed by `scripts/need`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};

type Installed = Result<PathBuf, String>;

/// The prefix of `scripts/lab/NAME.sh`, installed if need be.
///
/// Where it cannot be had the test ends here, as with [`cannot_run`].
#[track_caller]
pub fn need(name: &str) -> PathBuf {
    static TRIED: Mutex<BTreeMap<String, Arc<OnceLock<Installed>>>> = Mutex::new(BTreeMap::new());
    let slot = TRIED.lock().unwrap().entry(name.into()).or_default().clone();
    match slot.get_or_init(|| install(name)) {
        Ok(prefix) => prefix.clone(),
        Err(why) => cannot_run(&format!("`{name}` is needed:\n{why}")),
    }
}

/// Ends a test for which this machine lacks something. The harness cannot skip a running test, so
/// it fails, and leaves a note by which `scripts/test-runner` reports it as skipped.
#[track_caller]
pub fn cannot_run(why: &str) -> ! {
    let thread = std::thread::current();
    if let Some((notes, test)) = std::env::var_os("LAB_SKIP_NOTES").zip(thread.name()) {
        std::fs::write(PathBuf::from(notes).join(test), why).unwrap();
    }
    panic!("this test cannot run here: {why}")
}

fn install(name: &str) -> Installed {
    assert!(super::repo(&format!("scripts/lab/{name}.sh")).exists(), "no recipe for `{name}`");
    let output = Command::new(super::repo("scripts/need"))
        .arg(name)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| format!("cannot run scripts/need: {error}"))?;
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}
