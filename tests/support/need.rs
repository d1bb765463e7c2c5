//! Prerequisites, installed by `scripts/need`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};

type Installed = Result<PathBuf, String>;

/// The prefix of `scripts/lab/NAME.sh`, installed if need be.
///
/// Where it cannot be had, this says so and returns `None`, or fails the test when `CI=true`:
/// `let Some(mpi) = need("openmpi") else { return };`
#[track_caller]
pub fn need(name: &str) -> Option<PathBuf> {
    static TRIED: Mutex<BTreeMap<String, Arc<OnceLock<Installed>>>> = Mutex::new(BTreeMap::new());
    let slot = TRIED.lock().unwrap().entry(name.into()).or_default().clone();
    match slot.get_or_init(|| install(name)) {
        Ok(prefix) => Some(prefix.clone()),
        Err(why) => {
            assert!(
                !std::env::var("CI").is_ok_and(|ci| ci == "true"),
                "`{name}` is needed:\n{why}"
            );
            let thread = std::thread::current();
            let test = thread.name().unwrap_or("a test");
            // Not `eprintln!`, which the harness hides when a test passes.
            let notice = format!("\nSKIPPED {test}: `{name}` is needed:\n{why}\n");
            std::io::stderr().write_all(notice.as_bytes()).unwrap();
            None
        }
    }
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
