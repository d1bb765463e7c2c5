//! A second job on the same URL, or in the same folder.

use crate::site::Site;
use crate::{each, saves};

#[test]
fn the_job_that_loses_a_commit_keeps_its_save_under_another_name_and_fails() {
    // With one generation kept, the number that the loser wants is free again.
    each([("", 1), ("--keep-checkpoints 1", 3)], |(options, lead)| {
        let site = Site::new();
        let stale = site.start("a b", &format!("{options} --max-restarts 3"));
        stale.commit(1);
        // There is no lease to wait for.
        let successor = site.start("c d", options);
        assert_eq!(successor.resumes_from, "out/step-1");
        let mut steps = vec![1];
        for step in 2..2 + lead {
            successor.commit(step);
            steps.push(step);
        }
        stale.on_all("put step-2/rank$RANK stale");
        stale.tell(0, "put step-2/.metadata stale");
        let ended = stale.ends_with(75, "another job has committed");
        ended[0].assert_stderr_has("a URL of its own").assert_lacks("restart 1");
        let rest = ended[0].stderr.split_once("new files are in ").unwrap().1;
        assert_eq!(
            crate::site::tree(rest.lines().next().unwrap().as_ref()),
            "step-2/.metadata=stale step-2/rank0=stale step-2/rank1=stale"
        );
        successor.commit(9);
        successor.end();
        steps.push(9);
        assert_eq!(site.latest(), saves(&steps, 2));
        assert!(site.plain_files().ends_with(&saves(&steps, 2)));

        // The hint says that it can run again.
        assert_eq!(site.start("a b", "").resumes_from, "out/step-9");
        assert_eq!(site.dir("b"), saves(&steps, 2));
    });
}

#[test]
fn of_two_jobs_that_end_at_once_only_one_succeeds() {
    let site = Site::new();
    let jobs = ["a", "b"].map(|disk| site.start(disk, ""));
    for (job, name) in jobs.iter().zip(["a", "b"]) {
        job.tell(0, &format!("put step-1/model {name}; put step-1/optimizer {name}; exit 0"));
    }
    let winner = match jobs.each_ref().map(|job| job.leader().wait().code) {
        [0, 75] => "a",
        [75, 0] => "b",
        codes => panic!("they ended with {codes:?}"),
    };
    assert_eq!(site.latest(), format!("step-1/model={winner} step-1/optimizer={winner}"));
}

#[test]
fn a_second_job_in_the_same_folder_is_refused_and_touches_nothing() {
    let site = Site::new();
    let first = site.start("a", "");
    first.commit(1);
    first.on(0, "part 2; exec 5>>out/step-2/rank0");
    site.spawn("a", "").is_refused(2, "another job keeps its checkpoints in");
    first.on(0, "exec 5>&-; mark 2");
    first.end();
    assert_eq!(site.latest(), saves(&[1, 2], 1));
}
