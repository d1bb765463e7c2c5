//! A generation that is damaged in the store.

use crate::site::{MANIFESTS, Site, number_after};
use crate::{each, saves};

#[test]
fn damage_is_an_error_whose_hint_names_a_generation_that_works() {
    let manifest = format!("{MANIFESTS}/00000003.json");
    let cases = [
        ("rm step-3/rank1".into(), 2),
        ("echo 4 >step-3/rank1".into(), 2),
        (": >step-3/rank1".into(), 2),
        ("echo more >>step-3/rank1".into(), 2),
        // Generation 2 has that file too.
        ("rm step-2/rank0".into(), 1),
        ("echo 4 >step-2/rank0".into(), 1),
        (format!("truncate -s 100 {manifest}"), 2),
        (format!(": >{manifest}"), 2),
        (format!("sed -i s/step-3/step-4/g {manifest}"), 2),
        (format!("rm step-3/rank1; : >{MANIFESTS}/00000002.json"), 1),
    ];
    let sound = Site::new();
    sound.train("a b", "", &[1, 2, 3]);
    each(cases, |(damage, earlier): (String, u32)| {
        let site = Site::new();
        site.sh(&format!("cp -a {} store; cd store; {damage}", sound.path("store").display()));
        let damaged = site.plain_files();
        let ended = site.spawn("c d", "--max-restarts 2").is_refused(65, "generation 3 at");
        ended[0].assert_stderr_has("is damaged").assert_lacks("restart 1");
        assert_eq!(number_after("--resume ", &ended[0].stderr), earlier.into(), "`{damage}`");
        assert_eq!((site.plain_files(), site.generations()), (damaged, vec![1, 2, 3]));

        let job = site.start("c d", &format!("--resume {earlier}"));
        assert_eq!(job.resumes_from, format!("out/step-{earlier}"));
        job.commit(3);
        job.end();
        site.run("e", "", "");
        let steps = Vec::from_iter((1..=earlier).chain([3]));
        assert_eq!(site.dir("e"), saves(&steps, 2), "after `{damage}`");
    });
}

#[test]
fn with_no_sound_generation_the_hint_is_to_start_anew() {
    let site = Site::new();
    site.train("a", "", &[1]);
    site.sh("rm store/step-1/rank0");
    site.spawn("b", "").is_refused(65, "--resume none");
    site.train("b", "--resume none", &[1]);
    assert_eq!(site.latest(), saves(&[1], 1));
}

#[test]
fn a_manifest_of_a_later_format_is_refused_and_left_alone() {
    let site = Site::new();
    site.train("a", "", &[1]);
    site.sh(&format!("sed -i 's/\"version\":1/\"version\":99/' store/{MANIFESTS}/*"));
    site.spawn("b", "").is_refused(2, "format 99");
    assert_eq!((site.plain_files(), site.generations()), (saves(&[1], 1), vec![1]));
}

#[test]
fn a_local_copy_that_was_changed_between_jobs_does_not_spoil_the_store() {
    let site = Site::new();
    site.train("a", "", &[1]);
    let job = site.start("a", "");
    job.kill_all();
    site.sh(": >a/out/step-1/rank0");
    site.run("a", "", "");
    assert_eq!([site.dir("a"), site.latest()], [saves(&[1], 1), saves(&[1], 1)]);
}

#[test]
fn a_damaged_log_keeps_no_job_from_resuming() {
    each(["rm store/train.log", "echo 2 >store/train.log"], |damage| {
        let site = Site::new();
        site.run("a", "", "put train.log 1; part 1; mark 1");
        site.sh(damage);
        site.train("b", "", &[2])[0].assert_stderr_has("train.log");
        site.run("c", "", "");
        assert_eq!(site.dir("c"), saves(&[1, 2], 1));
    });
}

#[test]
fn a_store_that_is_emptied_under_a_running_job_gets_everything_again() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.commit(1);
    site.sh("mv store gone");
    job.commit(2);
    job.end();
    assert_eq!(site.latest(), saves(&[1, 2], 2));
}
