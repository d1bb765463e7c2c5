//! Ranks that trainit does not start itself, and processes that are no ranks.

use crate::site::Site;
use crate::support::{Signal, need, path_with, repo, write_program};
use crate::{each, outlast_the_quiet, saves};

#[test]
fn mpi_ranks_are_restored_for_and_their_torn_save_is_set_aside() {
    let mut site = Site::new();
    site.set_env("PATH", path_with(&need("openmpi")).display());
    site.script = "RANK=$OMPI_COMM_WORLD_RANK; obey $RANK".into();
    let options = "--launcher mpi --remote-shell builtin --max-restarts 1";
    let mut job = site.start("a b", options);
    job.on_all("part 1");
    job.wait_until_safe("step-1");
    job.on_all("part 2; exec 5>>out/step-2/rank$RANK");
    job.tell(1, "kill -9 $$");
    assert_eq!(job.next_attempt(), "out/step-1");
    for disk in ["a", "b"] {
        assert_eq!(site.dir(disk), "step-1/rank0=1 step-1/rank1=1");
    }
    job.on_all("trap 'part 3; exit 0' TERM");
    job.nodes[1].signal(Signal::SIGTERM);
    job.ends_with(143, "");
    assert_eq!(site.start("c d", options).resumes_from, "out/step-3");
}

/// One node, with two ranks below a stand-in for torchrun.
fn below_torchrun() -> Site {
    let mut site = Site::new();
    let source = std::fs::read_to_string(repo("tests/gang/stop_launcher.py")).unwrap();
    // It starts what follows the options that trainit adds.
    let start =
        "#!/usr/bin/env python3\nimport sys\nsys.argv[1:] = sys.argv[sys.argv.index('sh'):]\n";
    let end = "sys.exit(os.path.exists('cleaned-up'))\n";
    write_program(&site.path("torchrun"), format!("{start}{source}{end}"), 0o755);
    site.launcher = vec![site.path("torchrun").display().to_string(), "--no-python".into()];
    site.script = "obey $RANK".into();
    site
}

#[test]
fn a_launcher_programs_rank_that_dies_in_mid_save_leaves_no_generation() {
    each(["kill -9 $$", "exit 1"], |death| {
        let site = below_torchrun();
        let job = site.start("a", "--nproc-per-node 2");
        (0..2).for_each(|rank| job.on(rank, "part 1"));
        job.wait_until_safe("step-1");
        // The launcher waits for the other rank, and so outlives the dead one.
        job.on(0, "trap '' TERM; part 2");
        job.tell(1, &format!("part 2; {death}"));
        outlast_the_quiet();
        job.tell(0, "exit 0");
        assert_ne!(job.leader().wait().code, 0);
        assert_eq!(site.latest(), "step-1/rank0=1 step-1/rank1=1");
        let job = site.start("a", "--nproc-per-node 2");
        assert_eq!(job.resumes_from, "out/step-1");
        // A rank that is only just starting would outlive the test.
        (0..2).for_each(|rank| job.on(rank, ""));
    });
}

#[test]
fn the_handlers_of_a_launcher_programs_ranks_are_served() {
    let site = below_torchrun();
    let job = site.start("a", "--nproc-per-node 2");
    (0..2).for_each(|rank| job.on(rank, "trap 'part 1; exit 0' TERM"));
    job.leader().signal(Signal::SIGTERM);
    job.leader().wait();
    assert_eq!(site.latest(), "step-1/rank0=1 step-1/rank1=1");
}

#[test]
fn a_parameter_server_saves_and_is_restored_for_like_any_node() {
    let site = Site::new();
    let roles = "--hosts worker=127.0.0.1,ps=127.0.0.2";
    let job = site.start("worker server", roles);
    job.on(1, "put step-1/variables 1");
    job.on(0, "put step-1/graph 1");
    job.wait_until_safe("step-1");
    // The server is stopped when the worker has ended, which does not tear the last save.
    job.on(1, "put step-2/variables 2");
    job.tell(0, "put step-2/graph 2; exit 0");
    job.ends_with(0, "");
    assert_eq!(site.start("c d", roles).resumes_from, "out/step-2");
    for disk in ["c", "d"] {
        let all = "step-1/graph=1 step-1/variables=1 step-2/graph=2 step-2/variables=2";
        assert_eq!(site.dir(disk), all);
    }
}

#[test]
fn workers_that_run_nothing_themselves_are_restored_for_the_leaders_command() {
    let site = Site::new();
    site.train("a b", "", &[1]);
    let job = site.spawn("c d", "--launcher leader --remote-shell builtin");
    let there = site.path("d/out/step-2");
    job.on(0, "test -d \"$TRAINIT_RESUME_FROM\"; RANK=0; part 2");
    assert_eq!(site.dir("d"), saves(&[1], 2));
    job.on(0, &format!("ssh 127.0.0.2 'mkdir {0}; echo 2 >{0}/rank1'; mark 2", there.display()));
    job.end();
    assert_eq!(site.latest(), saves(&[1, 2], 2));
}
