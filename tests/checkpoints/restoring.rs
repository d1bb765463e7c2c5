//! What the script finds when it starts.

use crate::bucket::site_on;
use crate::site::{Site, number_after};
use crate::support::Minio;
use crate::{each, saves};

#[test]
fn an_empty_url_is_a_first_run_and_a_job_that_saves_nothing_commits_nothing() {
    let mut site = Site::new();
    site.set_env("TRAINIT_RESUME_FROM", "/left/over");
    let job = site.start("a b", "");
    assert_eq!(job.resumes_from, "nothing");
    job.on_all("test -d out; test -z \"$(ls -A out)\"");
    job.end()[0].assert_stderr_has("first run");
    assert!(site.generations().is_empty());
}

#[test]
fn one_command_goes_on_from_the_last_save_on_old_disks_new_disks_or_both() {
    let site = Site::new();
    site.train("a b", "", &[1, 2]);
    for (disks, fetches) in [
        ("c d", [true, true]),
        ("c d", [false, false]),
        ("c e", [false, true]),
        ("f d", [true, false]),
        ("b a", [true, true]),
    ] {
        let job = site.start(disks, "");
        assert_eq!(job.resumes_from, "out/step-2");
        disks.split(' ').for_each(|disk| assert_eq!(site.dir(disk), saves(&[1, 2], 2)));
        let ended = job.end();
        ended[0].assert_stderr_has("resuming from");
        assert_eq!([0, 1].map(|node| ended[node].stderr.contains("restored")), fetches, "{disks}");
        assert_eq!(site.generations(), [1, 2], "a job that changes nothing has committed");
    }
}

#[test]
fn a_restart_gives_the_workers_what_only_the_leader_wrote() {
    let site = Site::new();
    let mut job = site.start("a b", "--max-restarts 1");
    job.on_all("put checkpoint-5/rng_state_$RANK.pth $RANK");
    job.on(0, "put checkpoint-5/model.safetensors w; put checkpoint-5/trainer_state.json {}");
    job.wait_until_safe("checkpoint-5");
    job.tell(1, "exit 3");
    assert_eq!(job.next_attempt(), "out/checkpoint-5");
    for disk in ["a", "b"] {
        assert_eq!(
            site.dir(disk).replace("checkpoint-5/", ""),
            "model.safetensors=w rng_state_0.pth=0 rng_state_1.pth=1 trainer_state.json={}"
        );
    }
    job.end();
}

#[test]
fn the_variable_names_the_newest_save_of_each_layout() {
    let layouts = [
        ("put step-9/w 9; put step-10/w 10; put config.json {}", "out/step-10"),
        ("put run/ckpt/iter_0009/w 9; put run/ckpt/iter_0010/w 10", "out/run/ckpt/iter_0010"),
        ("put model.pt 1; put train.log 1", "out/model.pt"),
        ("put ckpt-9.pt 9; put ckpt-10.pt 10", "out/ckpt-10.pt"),
        ("put model.pt 1; put optimizer.pt 1", "out"),
        ("put last.pt 2; sleep 0.05; put best.pt 1", "out/last.pt"),
        ("put global_step7/w 7; put latest global_step7", "out/global_step7"),
        ("put train.log 1; put metrics.csv 1", "nothing"),
    ];
    each(layouts, |(script, newest)| {
        let site = Site::new();
        site.run("a", "", script);
        for disk in ["a", "b"] {
            let job = site.start(disk, "");
            assert_eq!(job.resumes_from, newest, "after `{script}`");
            job.end();
        }
    });
}

#[test]
fn the_variable_can_become_a_flag_which_a_first_run_lacks() {
    let mut site = Site::new();
    site.script = "echo \"flags: $0 $*.\"; obey 0".into();
    let options = "--flags-from-env TRAINIT_RESUME_FROM=--resume";
    site.train("a", options, &[1])[0].assert_stdout_has("flags: sh .");
    let path = site.path("b/out/step-1");
    site.train("b", options, &[])[0].assert_stdout_has(&format!("{}", path.display()));
    assert!(site.train("b", options, &[])[0].stdout.contains("flags: --resume"));
}

#[test]
fn files_and_folders_get_their_times_and_modes_back() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.on_all("part 1; part 2");
    job.on(
        0,
        "mkdir out/step-2/empty; put step-1/deep/w 1; chmod 750 out/step-1/rank0; chmod 700 out/step-1/deep
         touch -d @1000.123456789 out/step-1/rank0 out/step-1/deep/w out/step-2/empty
         touch -d @2000 out/step-1/deep out/step-1; touch -d @3000 out/step-2",
    );
    job.on(1, "touch -d @2000 out/step-1; touch -d @3000 out/step-2");
    job.end();
    let list = |disk: &str| {
        site.sh(&format!("cd {disk}/out; find * ! -name rank1 -printf '%p %m %T@\\n' | sort"))
    };
    let written = list("a");
    // The old disks get each other's files, which must not make their folders look new.
    for disks in ["c d", "a b"] {
        site.run(disks, "", "");
        disks.split(' ').for_each(|disk| assert_eq!(list(disk), written, "on {disk}"));
    }
}

#[test]
fn links_come_back_as_links_and_are_never_followed() {
    let site = Site::new();
    site.sh("mkdir elsewhere; echo private >elsewhere/file");
    let script =
        "put epoch=1.ckpt 1; ln -s epoch=1.ckpt out/last.ckpt; ln out/epoch=1.ckpt out/hard
         ln -s ../../elsewhere out/data; ln -s nowhere out/dangling";
    site.run("a", "", script);
    site.run("b", "", "put epoch=2.ckpt 2; ln -sf epoch=2.ckpt out/last.ckpt");
    for disk in ["a", "c"] {
        site.run(disk, "", "");
        assert_eq!(
            site.dir(disk),
            "dangling->nowhere data->../../elsewhere epoch=1.ckpt=1 epoch=2.ckpt=2 hard=1 \
             last.ckpt->epoch=2.ckpt"
        );
    }
    assert_eq!(site.sh("grep -rl private store || true"), "");
}

#[test]
fn odd_names_and_empty_files_survive_a_folder_and_a_bucket() {
    let minio = Minio::start();
    let script = r#"for name in 'a b' '100%' '%41' A 'q?x#y&z+' 'back\slash' '*[x]' -rf é ' ' \
            "$(printf 'bad\377')" "$(printf 'two\nlines')" "$(printf %0255d 0)"; do
            put "step-1/$name" "$RANK"; put "step-1/in/$name/$RANK" 1; done; : >out/step-1/empty"#;
    each([Site::new(), site_on(&minio).0], |site| {
        site.run("a", "", script);
        site.run("b c", "", "");
        assert_eq!(site.sh("find a/out -type f -printf x").len(), 27);
        for restored in [site.dir("b"), site.dir("c"), site.latest()] {
            assert_eq!(restored, site.dir("a"));
        }
    });
}

#[test]
fn a_file_can_become_a_folder_and_a_folder_a_file() {
    let site = Site::new();
    site.run("a", "", "put model 1; put state/w 1");
    site.run("b", "", "rm -r out/*; put model/w 2; put state 2");
    for disk in ["a", "c"] {
        site.run(disk, "", "");
        assert_eq!(site.dir(disk), "model/w=2 state=2");
    }
}

#[test]
fn a_job_of_another_size_gets_every_file_and_its_saves_are_whole() {
    let site = Site::new();
    site.train("a b c", "", &[1]);
    // With a file less than the save before it, which at one size would be a reason to wait.
    site.train("d e", "", &[2])[0].assert_lacks("no save has been whole");
    let job = site.start("a e f g", "");
    assert_eq!(job.resumes_from, "out/step-2");
    for disk in ["a", "e", "f", "g"] {
        assert_eq!(site.dir(disk), format!("{} {}", saves(&[1], 3), saves(&[2], 2)));
    }
    job.commit(3);
    job.end();
}

#[test]
fn a_script_that_removes_or_replaces_the_folder_itself_is_still_followed() {
    each(["rm -r out", "mv out old", "mkdir new; mv out old; mv new out"], |removal| {
        let site = Site::new();
        let job = site.start("a", "");
        job.commit(1);
        job.on(0, removal);
        job.commit(2);
        assert_eq!(site.latest(), saves(&[2], 1));
        job.commit(3);
        job.on(0, "rm -r out");
        job.end();
        assert_eq!(site.latest(), saves(&[2, 3], 1));
    });
}

#[test]
fn the_folder_may_be_a_link() {
    let site = Site::new();
    site.sh("mkdir a b scratch-a scratch-b; ln -s ../scratch-a a/out; ln -s ../scratch-b b/out");
    site.train("a", "", &[1]);
    let job = site.spawn("b", "");
    job.on(0, "test -L out; test -f \"$TRAINIT_RESUME_FROM/rank0\"");
    job.end();
    assert_eq!(crate::site::tree(&site.path("scratch-b")), saves(&[1], 1));
}

#[test]
fn a_slow_restore_is_no_stall() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    site.run("a", "", "fill model.pt 1024");
    relay.downloads.hold(b'x');
    let mut job = site.spawn("a b", "--stall-timeout 3s");
    relay.downloads.wait_until_held();
    std::thread::sleep(std::time::Duration::from_secs(4));
    relay.downloads.release();
    job.let_ranks_exit();
    assert_eq!(job.next_attempt(), "out/model.pt");
    job.ends_with(0, "");
    assert_eq!(site.dir("b"), "model.pt=x*1024K");
}

#[test]
fn a_node_restores_while_the_others_have_yet_to_come() {
    let site = Site::new();
    site.train("a b", "", &[1]);
    each([0, 1], |early| {
        let disks = [format!("early{early}"), format!("late{early}")];
        let mut job = site.plan(2, "");
        job.add(early, &disks[0]);
        crate::support::wait_until("it has fetched the save", || {
            site.sh(&format!("find {} -type f -size 2c | wc -l", disks[0])) == "3"
        });
    });
}

#[test]
fn what_was_fetched_just_before_a_power_cut_is_not_trusted() {
    let site = Site::new();
    site.train("a b", "", &[1]);
    site.train("c d", "", &[2]);
    each([(0, "a", 4), (1, "new", 6)], |(rank, disk, lacking)| {
        let mut job = site.plan(2, "");
        job.add(rank, disk);
        let fetched = format!("find {disk} -path '*/incoming/*' -type f -size 2c");
        crate::support::wait_until("it has fetched the save", || {
            site.sh(&format!("{fetched} ! -name '.*'")).lines().count() == lacking
        });
        job.kill(0);
        site.sh(&format!("{fetched} -exec truncate -s0 {{}} ';' -exec truncate -s2 {{}} ';'"));
    });
    site.run("a new", "", "");
    assert_eq!([site.dir("a"), site.dir("new")], [saves(&[1, 2], 2), saves(&[1, 2], 2)]);
}

/// Changes a file on disk `a` and keeps its date, as a power cut can.
fn cut_power(site: &Site, file: &str, harm: &str) {
    site.sh(&format!(
        r#"cd a; touch -r out/{file} dated; {harm} out/{file}; touch -r dated out/{file}
        sed -i "s/$(cat /proc/sys/kernel/random/boot_id)/earlier/" .trainit-*/ledger.json"#
    ));
}

#[test]
fn a_power_cut_just_after_the_jobs_end_harms_no_save() {
    each(["echo 0 >", "truncate -s0", "truncate -s1"], |harm| {
        let site = Site::new();
        site.train("a", "", &[1]);
        cut_power(&site, "step-1/rank0", harm);
        site.run("a", "", "")[0].assert_stderr_has("restored 1 file ");
        assert_eq!([site.dir("a"), site.latest()], [saves(&[1], 1), saves(&[1], 1)], "{harm}");
        assert_eq!(site.set_aside("a", "torn").len(), 1, "{harm}");
    });
}

#[test]
fn with_no_url_a_save_that_a_power_cut_emptied_gives_way_to_the_one_before() {
    let mut site = Site::new();
    site.url = None;
    let job = site.start("a", "");
    for step in [1, 2] {
        job.save(step);
        job.wait_until_whole(&format!("step-{step}"));
    }
    job.end();
    cut_power(&site, "step-2/rank0", "truncate -s0");
    assert_eq!(site.start("a", "").resumes_from, "out/step-1");
}

#[test]
fn a_users_own_file_that_differs_after_a_reboot_is_kept() {
    each(["table.csv", "config.json"], |file| {
        let site = Site::new();
        site.sh(&format!("mkdir -p a/out; echo 1 >a/out/{file}"));
        site.train("a", "", &[1]);
        cut_power(&site, file, "echo 2 >");
        site.run("a", "", "");
        assert_eq!(site.set_aside("a", "kept"), [format!("{file}=2")]);
    });
}

#[test]
fn a_restore_does_not_read_back_what_it_has_fetched() {
    const KIB: u64 = 32 << 10;
    let site = Site::new();
    site.run("a", "", &format!("fill model.pt {KIB}"));
    let ended = site.run("b", "", "cat /proc/$PPID/io");
    // Once, from the store.
    assert_eq!(number_after("rchar: ", &ended[0].stdout) / (KIB << 10), 1);
}

#[test]
fn what_a_script_writes_as_it_starts_is_not_taken_for_its_newest_save() {
    each([("part 1; mark 1", "out/step-1"), ("put model.pt 1", "out/model.pt")], |(save, path)| {
        let site = Site::new();
        let settings = "put config.json $$; put args.yaml $$; put train.log $$";
        site.run("a", "", settings);
        let job = site.start("b", "");
        assert_eq!(job.resumes_from, "nothing");
        job.on(0, save);
        job.end();
        site.run("b", "", settings);
        assert_eq!(site.start("c", "").resumes_from, path);
    });
}

#[test]
fn a_save_is_followed_whatever_dates_its_files_have() {
    each(["@1000", "tomorrow"], |date| {
        let site = Site::new();
        let job = site.start("a", "");
        for step in 1..=2 {
            // As a script does that copies its save in from elsewhere.
            job.on(0, &format!("echo {step} >new; touch -d {date} new; mv new out/model.pt"));
            job.leader().wait_for_count("is safe at", step);
        }
        job.end();
        assert_eq!(site.latest(), "model.pt=2");
    });
}
