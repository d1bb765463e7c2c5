//! The job file's variables and steps are the host's own.

use crate::site::{Site, assert_rows};

#[test]
fn each_host_expands_with_its_own_variables() {
    let site = Site::new(2);
    for user in ["ada", "bob"] {
        site.write(&format!("hush-1/{user}/name"), format!("data of {user}\n"));
    }
    site.job(
        2,
        "env: {WHO: $USER, LIB_PATH: '$FLEET_DIR/lib:$LIB_PATH'}\n\
         data: [/shared/work/$SET_TOKEN/$USER]\n\
         setup: [{run: 'echo $WHO $ALSO >noted', env: {ALSO: $HOME}}]\n\
         command: sh -c 'echo $0 $1 $LIB_PATH $(cat noted data/name)' $RANK $WHO\n\
         fleet: {dir: w, exports: {SET_TOKEN: hush-1}}",
    );
    let finished = site.fleet("run -f job.yaml");
    finished.assert_success().assert_lacks("hush");
    for (rank, user) in ["ada", "bob"].iter().enumerate() {
        let home = format!("/home/{user}");
        finished.assert_stdout_has(&format!(
            "{rank} {user} {home}/w/lib {user} {home} data of {user}\n"
        ));
    }
    site.fleet("exec -f job.yaml printenv WHO").assert_success().assert_stdout_has("bob");

    site.job(2, "setup: [touch prepared]\ncommand: echo $NOWHERE\nfleet: {dir: w}");
    site.fleet("run -f job.yaml").assert_code(2).assert_stderr_has("NOWHERE is not set");
    site.on(0, "! test -e /home/ada/w/prepared");
    site.fleet("init -f job.yaml").assert_success();
}

#[test]
fn a_hosts_step_follows_its_file_and_stops_at_a_failing_line() {
    let site = Site::new(1);
    site.job(1, "setup:\n- |\n  cp /shared/work/list installed\n  grep -q good installed\n  true");
    site.write("list", "good 1");
    assert_rows(&site.fleet("init -f job.yaml"), &["changed"]);
    assert_rows(&site.fleet("init -f job.yaml"), &["unchanged"]);
    site.write("list", "good 2");
    assert_rows(&site.fleet("init -f job.yaml"), &["changed ran 1 setup step"]);
    site.write("list", "bad");
    site.fleet("init -f job.yaml").assert_code(1);
}
