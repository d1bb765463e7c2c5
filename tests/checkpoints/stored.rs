//! The first version of each stored format still opens. `stored/make.sh` says what the files hold.

use crate::site::{Site, names};
use crate::support::repo;

const STEP_1: &str = "empty/ link->step-1 step-1/100% odd=1 step-1/model=1";
const PENDING: &str = "store/.trainit-checkpoints/pending";

fn unpacked() -> Site {
    let site = Site::new();
    site.sh(&format!(
        "tar -xzf {}; sed -i \"s|SITE|$(pwd -P)|\" old/.trainit-for-out.checkpoint/*.json",
        repo("tests/checkpoints/stored/version-1.tar.gz").display()
    ));
    site
}

#[test]
fn a_manifest_is_restored_and_a_pending_list_is_cleared() {
    let site = unpacked();
    assert!(site.path("store/step-2/model").exists() && !names(&site.path(PENDING)).is_empty());
    let job = site.start("new", "");
    assert_eq!(job.resumes_from, "out/step-1");
    assert_eq!(site.dir("new"), format!("{STEP_1} train.log=1"));
    job.commit(4);
    job.end();
    assert!(!site.path("store/step-2/model").exists());
    assert_eq!(names(&site.path(PENDING)), [""; 0]);
}

#[test]
fn a_ledger_and_a_verdict_tell_the_whole_save_from_the_torn_one() {
    let site = unpacked();
    let job = site.start("old", "");
    assert_eq!(job.resumes_from, "out/step-2");
    job.end()[0].assert_lacks("restored");
    let whole = format!("{STEP_1} step-2/100% odd=2 step-2/model=2 train.log=1");
    assert_eq!([site.dir("old"), site.latest()], [whole.as_str(); 2]);
    assert_eq!(site.set_aside("old", "torn"), ["step-3/100% odd=3 step-3/model=3"]);
}
