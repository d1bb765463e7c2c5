//! What stays in the store and on the disks, and what goes.

use crate::site::Site;
use crate::support::wait_until;
use crate::{each, outlast_the_quiet, saves};

#[test]
fn the_store_keeps_so_many_generations_and_only_their_files() {
    let cases = [
        ("", &[3, 4, 5][..]),
        ("--keep-checkpoints 1", &[5]),
        ("--keep-checkpoints all", &[1, 2, 3, 4, 5]),
    ];
    each(cases, |(options, kept)| {
        let site = Site::new();
        let job = site.start("a b", options);
        for step in 1..=5 {
            job.on(0, &format!("rm -rf out/step-{}", step - 1));
            job.commit(step);
        }
        job.end();
        assert_eq!(site.generations(), Vec::from_iter(kept.iter().map(|&it| u64::from(it))));
        assert_eq!(site.plain_files(), saves(kept, 2));
        assert_eq!(site.sh("find store -type f | wc -l"), (4 * kept.len()).to_string());
        assert_eq!(site.generation(kept[0].into()), saves(&kept[..1], 2));
    });
}

#[test]
fn a_save_that_the_script_keeps_outlives_the_generation_that_brought_it() {
    let site = Site::new();
    site.train("a", "--keep-checkpoints 1", &[1, 2, 3]);
    assert_eq!(site.generations(), [3]);
    assert_eq!(site.latest(), saves(&[1, 2, 3], 1));
}

#[test]
fn each_kept_version_of_one_file_has_its_own_bytes_and_older_ones_go() {
    let site = Site::new();
    for version in 1..=5 {
        site.run(["a", "b"][version % 2], "", &format!("put model.pt version-{version}"));
    }
    assert_eq!(site.sh("grep -rh ^version- store | sort | xargs"), "version-3 version-4 version-5");
    for version in 3..=5 {
        assert_eq!(site.generation(version), format!("model.pt=version-{version}"));
    }
}

#[test]
fn what_one_node_deletes_leaves_the_next_generation_and_then_the_other_disks() {
    each([0, 1], |deleter| {
        let site = Site::new();
        site.train("a b", "", &[1]);
        // The deleter has all of step 1, and only its own part of step 2.
        let job = site.start("a b", "");
        job.commit(2);
        job.commit(3);
        job.on(deleter, "rm -r out/step-1 out/step-2");
        job.commit(4);
        assert_eq!(site.latest(), saves(&[3, 4], 2));
        wait_until("the other disk has followed", || {
            site.sh(&format!("ls {}/out | xargs", ["b", "a"][deleter])) == "step-3 step-4"
        });
        job.end();
    });
}

#[test]
fn rotation_reaches_a_worker_that_was_away_meanwhile() {
    let site = Site::new();
    site.train("a b", "", &[1]);
    site.run("a c", "", "part 2; [ $RANK = 1 ] || { mark 2; rm -r out/step-1; }");
    site.train("a b", "", &[3]);
    assert_eq!(site.latest(), saves(&[2, 3], 2));
    assert_eq!(site.sh("ls b/out | xargs"), "step-2 step-3");
    assert_eq!(site.sh("find b -path '*step-1*'"), "", "it still takes room");
}

#[test]
fn deleting_alone_makes_no_generation() {
    each(["rm -r out/step-1", "rm -r out/*", "rm out/step-2/rank0"], |deletion| {
        let site = Site::new();
        let job = site.start("a b", "--keep-checkpoints 2");
        job.commit(1);
        job.commit(2);
        job.on(0, deletion);
        outlast_the_quiet();
        job.end();
        assert_eq!(site.generations(), [1, 2], "after `{deletion}`");
        assert_eq!(site.start("a b", "").resumes_from, "out/step-2");
        assert!(site.dir("a").ends_with(&saves(&[2], 2)));
    });
}

#[test]
fn deleting_everything_and_logging_on_pushes_no_save_out_of_the_store() {
    let site = Site::new();
    site.train("a", "--keep-checkpoints 1", &[1]);
    site.run("a", "--keep-checkpoints 1", "rm -r out/*; put train.log 1");
    assert_eq!(site.start("b", "").resumes_from, "out/step-1");
}

#[test]
fn files_that_were_at_the_url_before_stay() {
    let site = Site::new();
    site.sh("mkdir -p store/step-1; echo mine >store/notes; echo mine >store/step-1/rank0
         echo mine >store/step-1/extra; echo 1 >store/step-1/.metadata");
    let before = site.plain_files();
    let job = site.start("a", "--keep-checkpoints 1");
    assert_eq!(job.resumes_from, "nothing");
    assert_eq!(site.generation(job.commit(1)), saves(&[1], 1));
    job.on(0, "rm -r out/step-1");
    job.commit(2);
    job.end();
    assert_eq!(site.plain_files(), format!("{before} {}", saves(&[2], 1)));
}

#[test]
fn files_that_were_in_the_folder_before_stay() {
    let site = Site::new();
    site.train("old", "", &[1]);
    site.sh("mkdir -p a/out/base b/out; echo mine >a/out/base/weights; echo mine >b/out/notes");
    let mut job = site.start("a b", "--max-restarts 1");
    job.tell(1, "part 2; exit 1");
    assert_eq!(job.next_attempt(), "out/step-1");
    job.on(0, "rm -r out/step-1");
    job.commit(2);
    job.end();
    site.run("a b", "--resume none", "");
    assert!(site.dir("a").contains("base/weights=mine"), "{}", site.dir("a"));
    assert!(site.dir("b").contains("notes=mine"), "{}", site.dir("b"));
}

#[test]
fn a_file_that_was_in_the_folder_before_is_not_lost_to_the_stores_file_of_that_name() {
    let site = Site::new();
    site.run("old", "", "put model.pt stored");
    site.sh("mkdir -p a/out; echo mine >a/out/model.pt; touch -d @1000 a/out/model.pt");
    let ended = site.run("a", "", "");
    assert_eq!(site.dir("a"), "model.pt=stored");
    assert_eq!(site.set_aside("a", "kept"), ["model.pt=mine"]);
    ended[0].assert_stderr_has("set aside");
}

#[test]
fn saves_from_before_trainit_are_resumed_from_and_stored() {
    let site = Site::new();
    site.sh("mkdir -p a/out/step-1; cd a/out/step-1; echo 1 >rank0; echo 1 >.metadata");
    let job = site.start("a", "");
    assert_eq!(job.resumes_from, "out/step-1");
    job.commit(2);
    job.end();
    assert_eq!(site.latest(), saves(&[1, 2], 1));
}

#[test]
fn a_new_url_gets_all_that_the_folder_holds() {
    let mut site = Site::new();
    site.train("a", "", &[1]);
    site.url = Some(site.path("second").display().to_string());
    site.train("a", "", &[2]);
    assert_eq!(site.plain_files(), saves(&[1], 1));
    site.sh("rm -r store");
    assert_eq!(site.latest(), saves(&[1, 2], 1));
}

#[test]
fn settings_that_are_written_after_the_last_save_has_gone_push_it_out_of_no_store() {
    let site = Site::new();
    site.train("a", "--keep-checkpoints 1", &[1]);
    let job = site.start("a", "--keep-checkpoints 1");
    // It makes room before it saves, and then never gets to save.
    job.on(0, "rm -r out/step-1; put config.json {}");
    outlast_the_quiet();
    job.kill_all();
    assert_eq!(site.start("b", "").resumes_from, "out/step-1");
}

#[test]
fn ranks_that_each_rotate_their_own_flat_files_leave_only_the_newest() {
    let site = Site::new();
    for step in 1..=3 {
        let script =
            format!("put step{step}-rank$RANK.pt {step}; rm -f out/step{}-rank$RANK.pt", step - 1);
        site.run("a b", "--keep-checkpoints 1", &script);
    }
    site.run("a b", "", "");
    for tree in [site.dir("a"), site.dir("b"), site.plain_files()] {
        assert_eq!(tree, "step3-rank0.pt=3 step3-rank1.pt=3");
    }
}

#[test]
fn staged_data_in_the_folder_is_neither_uploaded_nor_set_aside() {
    let site = Site::new();
    site.sh("mkdir corpus; echo text >corpus/part-1");
    let options = format!("--data out/data={} --max-restarts 1", site.path("corpus").display());
    let mut job = site.start("a", &options);
    assert_eq!(job.resumes_from, "nothing");
    job.commit(1);
    job.tell(0, "exit 1");
    job.next_attempt();
    job.end();
    assert_eq!(site.dir("a"), format!("data/part-1=text {}", saves(&[1], 1)));
    assert_eq!(site.latest(), saves(&[1], 1));
}
