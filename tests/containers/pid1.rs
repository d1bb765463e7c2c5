//! What only shows when trainit is a container's PID 1.

use std::io::Write;

use crate::support::{Rig, Signal, wait_until};

#[test]
fn the_container_exits_with_the_commands_code() {
    let rig = Rig::new("image-busybox");
    let cases: [(&[&str], i32); 4] = [
        (&["sh", "-c", "exit 42"], 42),
        (&["sh", "-c", "kill -SEGV $$"], 139),
        (&["/etc/hosts"], 126),
        (&["no-such-program"], 127),
    ];
    for (command, code) in cases {
        rig.node("a").args(command.iter().copied()).start().wait().assert_code(code);
    }
}

/// The kernel gives PID 1 no default actions, and orphans of `docker exec` are PID 1's too.
#[test]
fn orphans_are_reaped_and_a_stop_reaches_a_grandchild() {
    let rig = Rig::new("image-busybox");
    let saver = "trap 'sleep 1; echo saved; exit' TERM; echo ready; sleep 600 & wait";
    rig.write("saver", saver);
    let node = rig.node("a").args(["sh", "-c", "(sleep 0.1 &); sh /shared/saver; true"]).start();
    node.wait_for("ready");

    node.exec(["sh", "-c", "for i in 1 2 3; do (sleep 0.1 &) done"]).assert_success();
    wait_until("only the saver's own sleep is left", || {
        node.exec(["ps", "-o", "comm"]).assert_success().stdout.matches("sleep").count() == 1
    });

    node.signal(Signal::SIGTERM);
    node.wait().assert_code(143).assert_stdout_has("saved");
}

#[test]
fn an_interactive_bash_has_job_control() {
    let rig = Rig::new("image-base");
    let (node, mut keyboard) = rig.node("a").args(["bash"]).start_on_terminal();
    let mut press = |keys: &str| keyboard.write_all(keys.as_bytes()).unwrap();
    // Arithmetic tells a command's output from the echo of its typing.
    let sleeper = "bash -c 'trap \"echo resumed-$((1+1))\" CONT; echo up-$((1+1)); \
                   while :; do sleep 0.1; done'\n";
    node.wait_for("root@a");

    press(sleeper);
    node.wait_for("up-2");
    press("\x1a");
    node.wait_for("Stopped");
    press("fg\n");
    node.wait_for("resumed-2");
    press("\x03");
    node.wait_for_count("root@a", 3);
    press("echo status-$?; exit 7\n");
    node.wait().assert_code(7).assert_stdout_has("status-130").assert_lacks("no job control");
}
