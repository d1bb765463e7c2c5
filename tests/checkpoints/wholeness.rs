//! When a save counts as whole, while the ranks live.

use std::time::{Duration, Instant};

use crate::site::Site;
use crate::support::wait_until;
use crate::{each, outlast_the_quiet, saves};

#[test]
fn a_save_with_no_marker_goes_up_once_it_is_quiet_in_each_layout() {
    let layouts = [
        ("part $N", "step-1/rank0=1 step-1/rank1=1 step-2/rank0=2 step-2/rank1=2"),
        ("put shard-$RANK.pt $N", "shard-0.pt=2 shard-1.pt=2"),
        ("[ $RANK = 1 ] || put model.pt $N", "model.pt=2"),
        ("[ $RANK = 0 ] || { put new.tmp $N; mv out/new.tmp out/model.pt; }", "model.pt=2"),
    ];
    each(layouts, |(script, tree)| {
        let site = Site::new();
        let job = site.start("a b", "");
        for step in [1, 2] {
            job.on_all(&format!("N={step}; {script}"));
            job.leader().wait_for_count("is safe at", step);
        }
        assert_eq!(site.latest(), tree);
        job.end();
        assert_eq!(site.generations(), [1, 2]);
    });
}

#[test]
fn one_node_that_still_writes_holds_up_the_files_of_all() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.on(1, "part 1; (until [ -e enough ]; do part 1; sleep 0.1; done) &");
    job.on(0, "part 1");
    outlast_the_quiet();
    assert_eq!(job.commits(), 0);
    job.on(1, "touch enough; wait");
    job.wait_until_safe("step-1");
    assert_eq!(site.latest(), "step-1/rank0=1 step-1/rank1=1");
}

/// Writes through a mapping whose descriptor is closed, as NumPy's `memmap` can.
const MAPPER: &str = r#"python3 -c '
import ctypes, os, time
mmap = ctypes.CDLL(None).mmap
mmap.restype = ctypes.c_void_p
file = os.open("out/step-1/rank1", os.O_RDWR)
memory = mmap(None, ctypes.c_size_t(1), 3, 1, file, ctypes.c_long(0))
os.close(file)
open("opened", "w").close()
while not os.path.exists("enough"):
    time.sleep(0.05)
ctypes.memset(memory, ord("1"), 1)' &"#;

#[test]
fn a_file_that_is_open_for_writing_holds_up_its_save_whatever_the_marker_says() {
    let child = "(exec 5<>out/step-1/rank1; touch opened; until [ -e enough ]; do sleep 0.1; done
        echo 1 >&5) &";
    let writers = [
        ("exec 5<>out/step-1/rank1; touch opened", "echo 1 >&5; exec 5>&-"),
        (child, "touch enough; wait"),
        (MAPPER, "touch enough; wait"),
    ];
    each(writers, |(open, close)| {
        let site = Site::new();
        let job = site.start("a b", "");
        job.on(
            1,
            &format!(
                "mkdir out/step-1; exec 6>out/step-1/rank1; echo 0 >&6
            {{ {open}\n }} 6>&-; until [ -e opened ]; do sleep 0.05; done; exec 6>&-"
            ),
        );
        job.on(0, "part 1; mark 1");
        outlast_the_quiet();
        assert_eq!(job.commits(), 0, "with `{open}`");
        job.on(1, close);
        job.wait_until_safe("step-1");
        assert_eq!(site.latest(), saves(&[1], 2));
    });
}

#[test]
fn a_file_that_is_open_for_reading_holds_up_nothing() {
    let site = Site::new();
    let job = site.start("a", "");
    job.on(0, "part 1; exec 5<out/step-1/rank0; mark 1");
    job.wait_until_safe("step-1");
}

#[test]
fn a_known_writers_save_waits_for_its_marker() {
    let trainer = "for file in config.json model.safetensors training_args.bin optimizer.pt \
        scheduler.pt rng_state.pth; do put checkpoint-2/$file 2; done";
    let state = "put checkpoint-2/trainer_state.json '{\"global_step\": 2}'";
    let megatron = "put iter_0000002/mp_rank_00/model_optim_rng.pt 2";
    let writers = [
        (trainer.into(), state),
        (format!("{trainer}; put checkpoint-2/trainer_state.json '{{\"global_'"), state),
        (
            format!("put checkpoint-2/checkpoint-is-incomplete.txt x; {trainer}; {state}"),
            "rm out/checkpoint-2/checkpoint-is-incomplete.txt",
        ),
        ("put step-2/__0_0.distcp 2".into(), "mark 2"),
        ("put 2.orbax-checkpoint-tmp/state/d 2".into(), "mv out/2.orbax-checkpoint-tmp out/2"),
        (
            "put ckpt-2.data-00000-of-00001 2".into(),
            "put ckpt-2.index 2; put checkpoint 'model_checkpoint_path: \"ckpt-2\"'",
        ),
        (megatron.into(), "put latest_checkpointed_iteration.txt 2"),
        (
            "put ckpt-2.data-00000-of-00001 2; put ckpt-2.index 2".into(),
            "put checkpoint 'model_checkpoint_path: \"ckpt-2\"'",
        ),
    ];
    each(writers, |(begin, complete): (String, _)| {
        let site = Site::new();
        let job = site.start("a", "");
        job.on(0, &begin);
        outlast_the_quiet();
        assert_eq!(job.commits(), 0, "after `{begin}`");
        job.on(0, complete);
        job.leader().wait_for("is safe at");
        assert_eq!(site.latest(), site.dir("a"));
    });
}

#[test]
fn a_folder_that_is_overwritten_waits_for_a_new_marker() {
    let site = Site::new();
    let job = site.start("a", "");
    job.on(0, "put last/__0_0.distcp 1; put last/.metadata 1");
    job.leader().wait_for("is safe at");
    job.on(0, "put last/__0_0.distcp 2");
    outlast_the_quiet();
    assert_eq!(site.latest(), "last/.metadata=1 last/__0_0.distcp=1");
    job.on(0, "put last/.metadata 2");
    job.leader().wait_for_count("is safe at", 2);
    assert_eq!(site.latest(), "last/.metadata=2 last/__0_0.distcp=2");
}

#[test]
fn a_marker_does_not_stand_in_for_another_ranks_file() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.commit(1);
    job.on(0, "part 2; mark 2");
    outlast_the_quiet();
    assert_eq!(site.latest(), saves(&[1], 2));
    job.on(1, "part 2");
    job.wait_until_safe("step-2");
    assert_eq!(site.latest(), saves(&[1, 2], 2));
}

#[test]
fn the_job_files_marker_is_awaited_and_the_log_says_what_holds_a_save_up() {
    let cases = [
        ("marker: '*.ok'", "put step-1/w 1", "*.ok", "put step-1/all.ok 1"),
        ("", "put step-1/w 1; exec 5>>out/step-1/w", "`step-1/w` is open for writing", "exec 5>&-"),
    ];
    each(cases, |(keys, begin, reason, complete)| {
        let mut site = Site::new();
        site.describe_saves(keys);
        let job = site.start("a b", "");
        job.on(1, begin);
        let line = job.leader().wait_for("no save has been whole for");
        assert!(line.contains(reason), "{line}");
        assert_eq!(job.commits(), 0);
        job.on(1, complete);
        job.wait_until_safe("step-1");
    });
}

#[test]
fn a_folder_with_fewer_files_than_the_last_waits_for_the_rest() {
    let site = Site::new();
    let job = site.start("a", "");
    job.on(0, "put step-1/model 1; put step-1/optimizer 1");
    job.wait_until_safe("step-1");
    job.on(0, "put step-2/model 2");
    outlast_the_quiet();
    assert_eq!(job.commits(), 1);
    job.on(0, "put step-2/optimizer 2");
    job.wait_until_safe("step-2");
    assert_eq!(site.latest(), site.dir("a"));
}

#[test]
#[ignore = "waits for a minute"]
fn a_folder_that_stays_smaller_is_whole_after_a_minute() {
    let site = Site::new();
    let job = site.start("a", "");
    job.on(0, "put step-1/model 1; put step-1/optimizer 1");
    job.wait_until_safe("step-1");
    let before = Instant::now();
    job.on(0, "put step-2/model 2");
    job.wait_until_safe("step-2");
    assert!(before.elapsed() >= Duration::from_secs(60));
}

#[test]
fn logs_go_as_they_stand_and_hold_nothing_up() {
    let mut site = Site::new();
    site.describe_saves("logs: ['*.progress', traces/]");
    let logs = "runs/events.out.tfevents.1 train.log step-1/loss.csv m.jsonl wandb/run/state.bin \
                epoch.progress traces/deep/0.pt";
    let job = site.start("a", "");
    job.on(
        0,
        &format!(
            "for log in {logs}; do put $log first; done; exec 5>>out/train.log
             (while :; do for log in {logs}; do echo more >>out/$log; done; sleep 0.2; done) &
             part 1"
        ),
    );
    job.wait_until_safe("step-1");
    job.kill_all();
    assert_eq!(site.start("b", "").resumes_from, "out/step-1");
    for log in logs.split_whitespace() {
        let [written, restored] = ["a", "b"].map(|disk| site.sh(&format!("cat {disk}/out/{log}")));
        assert!(restored.starts_with("first") && written.starts_with(&restored), "{log}");
    }
}

#[test]
fn a_file_that_only_grows_is_no_log_unless_its_name_says_so() {
    let site = Site::new();
    let job = site.start("a", "");
    job.on(0, "(while :; do echo more >>out/model.pt; sleep 0.1; done) &");
    outlast_the_quiet();
    assert_eq!(job.commits(), 0);
}

#[test]
fn what_is_logged_after_the_last_save_is_stored_at_the_end_and_pushes_out_no_save() {
    let site = Site::new();
    let job = site.start("a", "--keep-checkpoints 2");
    job.on(0, "put train.log early");
    let first = job.commit(1);
    job.commit(2);
    job.on(0, "echo late >>out/train.log");
    job.end();
    assert_eq!(site.latest(), saves(&[1, 2], 1) + r" train.log=early\nlate");
    assert_eq!(site.generation(first), saves(&[1], 1) + " train.log=early");
}

#[test]
fn a_script_that_saves_several_times_a_second_is_served_if_it_has_a_marker() {
    each([("", ".metadata"), ("marker: READY", "READY")], |(keys, marker)| {
        let mut site = Site::new();
        site.describe_saves(keys);
        let job = site.start("a b", "--keep-checkpoints all");
        // The ranks keep step with each other, and rank 0 rotates.
        let script = format!(
            "N=1; until [ -e ../enough ]; do N=$((N + 1)); part $N; touch ../wrote-$RANK-$N
                 until [ -e ../wrote-$((1 - RANK))-$N ] || [ -e ../enough ]; do sleep 0.02; done
                 [ $RANK = 1 ] || {{ put step-$N/{marker} $N; rm -rf out/step-$((N - 3)); }}
                 sleep 0.3
             done"
        );
        (0..2).for_each(|rank| drop(job.tell(rank, &script)));
        wait_until("three generations are safe", || job.commits() >= 3);
        job.kill_all();
        for number in site.generations() {
            let tree = site.generation(number);
            for file in tree.split(' ') {
                let step = file.split_once('=').expect(&tree).1;
                for name in ["rank0", "rank1", marker] {
                    assert!(tree.contains(&format!("step-{step}/{name}={step}")), "{tree}");
                }
            }
        }
    });
}

#[test]
fn a_fifo_is_left_out_and_holds_nothing_up() {
    let site = Site::new();
    let job = site.start("a", "");
    job.on(0, "mkfifo out/control; exec 5<>out/control");
    job.commit(1);
    job.end();
    assert_eq!(site.latest(), saves(&[1], 1));
}

#[test]
fn a_job_that_succeeds_with_an_unfinished_save_says_so_and_never_resumes_from_it() {
    let site = Site::new();
    site.train("a", "", &[1]);
    site.run("a", "", "put step-2/__0_0.distcp 2")[0].assert_stderr_has("is not whole");
    for disk in ["a", "b"] {
        assert_eq!(site.start(disk, "").resumes_from, "out/step-1");
        assert_eq!(site.dir(disk), saves(&[1], 1));
    }
}

#[test]
fn what_a_script_writes_last_is_stored_though_it_is_no_save() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.commit(1);
    job.on(0, "put final/model.safetensors w; put config.json {}");
    job.end();
    assert_eq!(
        site.latest(),
        format!("config.json={{}} final/model.safetensors=w {}", saves(&[1], 2))
    );
    assert_eq!(site.start("c d", "").resumes_from, "out/step-1");
}

#[test]
fn a_marked_save_is_served_though_other_files_keep_coming() {
    let site = Site::new();
    let job = site.start("a", "--log-dir out/logs --record out/record");
    job.on(0, "(n=0; while :; do n=$((n + 1)); put samples/$n.png $n; echo $n; sleep 0.2; done) &");
    job.commit(1);
    job.commit(2);
    job.kill_all();
    assert_eq!(site.start("b", "").resumes_from, "out/step-2");
}
