//! A store that is down, or that cannot be written at all.

use crate::bucket::site_on;
use crate::site::Site;
use crate::support::{Minio, Signal};
use crate::{each, saves};

#[test]
fn training_outlasts_a_store_that_is_down_and_hears_how_old_the_last_safe_save_is() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    // The outage is longer than this.
    let job = site.start("a b", "--retry-timeout 2s");
    job.commit(1);
    relay.set_down(true);
    job.save(2);
    let line = job.leader().wait_for("cannot upload to s3://bucket/");
    assert!(line.contains("the last safe generation") && line.contains("old"), "{line}");
    crate::outlast_the_quiet();
    job.save(3);
    relay.set_down(false);
    job.wait_until_safe("step-3");
    job.end();
    assert_eq!(site.latest(), saves(&[1, 2, 3], 2));
}

#[test]
fn a_job_whose_last_save_cannot_be_stored_fails_and_the_same_command_stores_it() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let job = site.start("a b", "--retry-timeout 1s");
    job.commit(1);
    relay.set_down(true);
    job.save(2);
    job.let_ranks_exit();
    job.ends_with(75, "cannot store `step-2`")[0].assert_stderr_has("the last safe generation");
    relay.set_down(false);
    assert_eq!(site.latest(), saves(&[1], 2));
    site.run("a b", "", "");
    assert_eq!(site.latest(), saves(&[1, 2], 2));
}

#[test]
fn an_outage_at_the_end_or_at_a_restart_is_waited_out() {
    let minio = Minio::start();
    each([false, true], |restarts| {
        let (site, relay) = site_on(&minio);
        let mut job = site.start("a b", "--max-restarts 1");
        relay.set_down(true);
        job.save(1);
        if restarts {
            job.tell(0, "exit 1");
        } else {
            job.let_ranks_exit();
        }
        job.leader().wait_for("cannot upload");
        relay.set_down(false);
        if restarts {
            assert_eq!(job.next_attempt(), "out/step-1");
            assert_eq!(site.dir("b"), saves(&[1], 2));
            job.let_ranks_exit();
        }
        job.ends_with(0, "");
        assert_eq!(site.latest(), saves(&[1], 2));
    });
}

#[test]
fn a_store_that_is_down_at_the_start_is_never_taken_for_an_empty_one() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    site.train("a", "", &[1]);
    relay.set_down(true);
    site.spawn("b", "--retry-timeout 1s").is_refused(75, "s3://bucket/")[0]
        .assert_lacks("first run");
}

#[test]
fn a_url_that_cannot_be_written_is_an_error_before_the_script_starts() {
    let minio = Minio::start();
    let (mut blocked, mut read_only) = (Site::new(), Site::new());
    blocked.sh("touch file");
    blocked.url = Some(blocked.path("file/store").display().to_string());
    read_only.train("old", "", &[1]);
    read_only.mount("mount --bind store store; mount -o remount,bind,ro store");
    let (mut no_bucket, mut wrong_key) = (site_on(&minio).0, site_on(&minio).0);
    no_bucket.url = Some("s3://absent/run".into());
    wrong_key.set_env("AWS_SECRET_ACCESS_KEY", "not-the-key");
    each([blocked, read_only, no_bucket, wrong_key], |mut site| {
        let url = site.url.clone().unwrap();
        let job = site.spawn("a b", "");
        let code = job.leader().wait().code;
        job.is_refused(code, &url)[0].assert_lacks("not-the-key");
        drop(job);
        site.url = None;
        site.spawn("c", &format!("--output out={url}")).is_refused(code, &url);
    });
}

#[test]
fn a_stopped_job_says_that_the_handlers_save_could_not_be_stored() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let job = site.start("a b", "--retry-timeout 1s");
    job.on_all("trap 'part 1; exit 0' TERM");
    relay.set_down(true);
    job.nodes[1].signal(Signal::SIGTERM);
    job.ends_with(143, "")[0].assert_stderr_has("cannot store `step-1`");
    relay.set_down(false);
    assert_eq!(site.start("a b", "").resumes_from, "out/step-1");
}
