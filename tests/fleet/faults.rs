//! Each fault gives that host's error and a non-zero exit, and a rerun completes the work.

use crate::site::{PASSWORD, Site, assert_rows, row};

const PROBE: &str = "command: [python3, /programs/probe.py]";

#[test]
fn an_unreachable_host_and_a_wrong_password_leave_the_others_alone() {
    let mut site = Site::new(3);
    site.job(3, "setup: ['echo ran >>count']\ncommand: [cat, count]");
    site.hosts[1].kill();
    site.rig.write("password", "wrong");

    let failed = site.fleet("init -f job.yaml");
    assert_rows(
        failed.assert_code(75),
        &["changed", "failed cannot connect", "failed the login was refused"],
    );
    let failed = site.fleet("run -f job.yaml");
    assert_rows(failed.assert_code(75), &["ready not started", "failed", "failed"]);
    let without =
        site.operator.exec(["trainit", "fleet", "init", "-f", "job.yaml", "--only=node3"]);
    without.assert_code(2).assert_stderr_has("give a `password-file`");

    site.hosts[1].restart();
    site.hosts[1].wait_for("Server listening");
    // As an editor on Windows would save it.
    site.rig.write("password", format!("\u{feff}{PASSWORD}\r\n"));
    assert_rows(
        site.fleet("init -f job.yaml").assert_success(),
        &["unchanged", "changed", "changed"],
    );
    assert_eq!(site.fleet("run -f job.yaml").assert_success().stdout.matches("] ran\n").count(), 3);
}

#[test]
fn a_changed_host_key_is_refused_even_where_ssh_would_let_it_pass() {
    let mut site = Site::new(1);
    site.job(1, "");
    site.shell("echo StrictHostKeyChecking yes >~/.ssh/config");
    assert_rows(
        site.fleet("init -f job.yaml").assert_code(2),
        &["failed the host key is not known"],
    );
    site.shell("echo StrictHostKeyChecking no >~/.ssh/config");
    site.fleet("init -f job.yaml").assert_success();

    site.hosts.clear();
    site.hosts.push(site.host(0).start());
    site.hosts[0].wait_for("Server listening");
    let refused = site.fleet("init -f job.yaml -o StrictHostKeyChecking=no");
    assert_rows(refused.assert_code(2), &["failed the host key has changed"]);
    site.on(0, "test ! -e /home/ada/trainit-fleet");
    site.shell("ssh-keygen -R node1");
    site.fleet("init -f job.yaml").assert_success();
}

#[test]
fn a_failing_build_is_resumed_at_the_step_that_failed() {
    let site = Site::new(2);
    site.job(2, "setup: ['echo ran >>first', 'cc /opt/main.c -o main']\ncommand: [sh, -c, './main && cat first']");
    site.on(0, "echo 'int main() {}' >/opt/main.c");
    site.on(1, "echo 'int main() { oops }' >/opt/main.c");

    let failed = site.fleet("init -f job.yaml");
    assert_rows(failed.assert_code(1), &["changed", "failed setup step 2 (cc) exited with code 1"]);
    failed.assert_stderr_has("[node2] /opt/main.c:1:14: error");
    site.on(1, "echo 'int main() {}' >/opt/main.c");
    assert_rows(
        site.fleet("init -f job.yaml").assert_success(),
        &["unchanged", "changed ran 1 setup step"],
    );
    assert_eq!(site.fleet("run -f job.yaml").assert_success().stdout.matches("] ran\n").count(), 2);

    site.job(2, "fleet: {build: [{run: 'exit 4'}]}");
    site.fleet("init -f job.yaml")
        .assert_code(4)
        .assert_stderr_has("exited with code 4 on this machine");
}

#[test]
fn a_full_disk_is_named_at_every_stage() {
    let small = |host: crate::support::NodeSpec| host.option("--tmpfs=/small:exec,size=256m");
    let site = Site::with(2, small);
    site.job(2, "data: [/shared/work/big]\ncommand: [wc, -c, data/big, big]\nfleet: {dir: /small/job, scripts: scripts}");
    site.write("big", vec![7; 2 << 20]);
    site.write("scripts/big", vec![7; 2 << 20]);
    let leave_one_mib =
        "touch /small/filler; cat /dev/zero >>/small/filler || truncate -s -1M /small/filler";

    // The copy of the binary, then of the data, then of the scripts.
    for (command, words) in [
        ("exec -f job.yaml true", "is full"),
        ("init -f job.yaml", "the disk is too small"),
        ("run -f job.yaml", "is full"),
    ] {
        site.on(1, leave_one_mib);
        let failed = site.fleet(command);
        failed.assert_code(75).assert_stderr_has("error: node2: ").assert_lacks("error: node1");
        failed.assert_stderr_has(words);
        site.on(1, "rm /small/filler");
        site.fleet(command).assert_success();
    }
    assert_eq!(site.fleet("run -f job.yaml").stdout.matches("4194304 total").count(), 2);

    // The job itself fills the disk, and its exit code still arrives.
    let filling =
        site.start(&["run", "-f", "job.yaml", "sh", "-c", "cat /dev/zero >filler; exit 9"]);
    filling.wait().assert_code(9);
    site.fleet("run -f job.yaml").assert_code(75).assert_stderr_has("delete --runs");
    site.fleet("delete -f job.yaml --runs").assert_success();
    site.fleet("run -f job.yaml").assert_success();
}

#[test]
fn a_connection_that_breaks_in_mid_run_stops_the_job() {
    let site = Site::new(2);
    site.job(2, PROBE);
    let running = site.start(&["run", "-f", "job.yaml"]);
    running.wait_for_count("probe is up", 2);
    // The parent of the agent is the sshd of its session.
    site.on(1, "kill -KILL $(ps -o ppid= -p $(pgrep -f '__fleet [a]gent'))");

    let failed = running.wait();
    assert_rows(failed.assert_code(75), &["stopped", "failed the connection was lost"]);
    site.assert_hosts_are_idle();
    site.let_probes_end();
    assert_rows(site.fleet("run -f job.yaml").assert_success(), &["succeeded"; 2]);
    let results = site.results();
    assert_eq!(results.iter().map(|row| &row["exit_code"]).collect::<Vec<_>>(), ["75", "0"]);
    // The rerun also brought home the lost host's share of the first record.
    let first = site.path(results[0]["record"].trim_start_matches("/shared/work/"));
    assert!(first.join("worker-1/node.json").exists());
}

#[test]
fn a_host_that_falls_silent_ends_its_own_share() {
    let site = Site::new(1);
    site.job(1, PROBE);
    site.fleet("init -f job.yaml").assert_success();
    let running = site.start(&["run", "-f", "job.yaml", "--connect-timeout=5s"]);
    running.wait_for("probe is up");
    site.hosts[0].cut_off();

    assert!(
        row(running.wait().assert_code(75), "node1").starts_with("failed the connection was lost")
    );
    let is_over = || site.hosts[0].exec(["pgrep", "-f", "probe.py"]).code == 1;
    crate::support::wait_until("the host has stopped the job", is_over);
    site.hosts[0].reconnect();
    site.let_probes_end();
    site.fleet("run -f job.yaml").assert_success();
}

#[test]
fn an_interrupted_init_leaves_no_step_running_and_no_file_unrecorded() {
    let site = Site::new(1);
    site.job(1, "setup: ['touch half; python3 -u /programs/probe.py']");
    let running = site.start(&["init", "-f", "job.yaml"]);
    running.wait_for("probe is up");
    site.signal("INT");
    running.wait().assert_code(130);
    site.assert_hosts_are_idle();

    site.let_probes_end();
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["changed ran 1 setup step"]);
    site.fleet("delete -f job.yaml").assert_success();
    site.on(0, "test ! -e /home/ada/trainit-fleet");
}

#[test]
fn an_elastic_run_starts_without_one_host_and_outlives_another() {
    let mut site = Site::new(3);
    let command =
        "command: [sh, -c, 'echo size $WORLD_SIZE; [ $WORLD_SIZE = 1 ] || exec sleep 600']";
    site.job(3, &format!("nnodes: 1:2\n{command}"));
    site.hosts[2].kill();
    let run = site.start(&["run", "-f", "job.yaml"]);
    run.wait_for_count("size 2", 2);
    site.hosts[1].kill();
    let end = run.wait();
    end.assert_success().assert_stdout_has("size 1").assert_stderr_has("starting without node3");
    assert_rows(&end, &["succeeded", "failed", "failed"]);
    assert_eq!(site.results()[0]["exit_code"], "0");

    site.hosts[1].restart();
    site.hosts[1].wait_for("Server listening");
    site.job(3, &format!("nnodes: 3:3\n{command}"));
    assert_rows(
        site.fleet("run -f job.yaml").assert_code(75),
        &["ready not started", "ready not started", "failed"],
    );
}

#[test]
fn a_detached_run_with_a_spare_is_started_and_stopped() {
    let site = Site::new(3);
    site.job(3, "nnodes: 2:2\ncommand: [sleep, '600']");
    site.fleet("run -f job.yaml --detach").assert_success().assert_stderr_has("is started");
    site.fleet("status -f job.yaml").assert_success().assert_stdout_has("spare");
    assert_rows(site.fleet("stop -f job.yaml").assert_success(), &["stopped"; 3]);
    site.assert_hosts_are_idle();
}
