//! How a run starts and ends, and how the fleet logs in.

use serde_json::json;

use crate::site::{Site, assert_rows, row};

const PROBE: &str = "command: [python3, /programs/probe.py]";

#[test]
fn folders_and_arguments_arrive_intact_under_every_login_shell() {
    let site = Site::new(3);
    let odd = r#"a b 'c' "d" $HOME `id` $(id) \n *!;é"#;
    let arguments = [odd, "", "-x", "two\nlines", "3.10", "~"];
    site.write(&format!("s {odd}/f {odd}"), "sent");
    let script = r#"cp f\ * "$0"; exec python3 /programs/probe.py "$@""#;
    let rest = json!({
        "command": ["sh", "-c", script, format!("out {odd}"), odd],
        "env": {"ODD": odd.replace('$', "$$")},
        "setup": [{"run": r#"printf %s "$STEP" >step"#, "env": {"STEP": odd.replace('$', "$$")}}],
        "fleet": {
            "dir": format!("~/-{odd}/x"), "scripts": format!("s {odd}"), "collect": "out *",
            "exports": {"EXPORTED": odd}, "paths": {"MY_PATH": "a b/$c'"},
        },
        "roles": {"worker": {"args": arguments}},
    });
    let lines = rest.as_object().unwrap().iter().map(|(key, value)| format!("{key}: {value}\n"));
    site.job(3, &lines.collect::<String>());
    site.let_probes_end();

    site.fleet("run -f job.yaml").assert_success();
    for (probe, user) in site.probes(3).iter().zip(["ada", "bob", "cleo"]) {
        let dir = format!("/home/{user}/-{odd}/x");
        assert_eq!(probe.argv[2..], [&[odd], &arguments[..]].concat());
        assert_eq!(
            [&probe.env["ODD"], &probe.env["EXPORTED"], &probe.env["FLEET_DIR"]],
            [odd, odd, &dir]
        );
        assert_eq!(probe.env["MY_PATH"], format!("{dir}/a b/$c'"));
        let collected =
            site.last_record().join("files").join(&probe.host).join(format!("out {odd}"));
        assert_eq!(site.read(collected), "sent");
    }
    let script =
        r#"unset EXPORTED; . ./trainit.env; printf '%s\n' "$(cat step)|$EXPORTED|$0" "$MY_PATH""#;
    let shown = site.start(&["exec", "-f", "job.yaml", "--", "sh", "-c", script, odd]).wait();
    for (host, user) in [("node1", "ada"), ("node2", "bob"), ("node3", "cleo")] {
        shown.assert_success().assert_stdout_has(&format!("[{host}] {odd}|{odd}|{odd}\n"));
        shown.assert_stdout_has(&format!("[{host}] /home/{user}/-{odd}/x/a b/$c'\n"));
    }
    let picky =
        site.start(&["exec", "-f", "job.yaml", "sh", "-c", "[ $USER != bob ] || exit 6"]).wait();
    picky.assert_code(6).assert_stderr_has("node2: `sh` exited with code 6").assert_lacks("node1");
    site.fleet("exec -f job.yaml no-such-program").assert_code(127);

    site.fleet("delete -f job.yaml").assert_success();
    assert_eq!(site.on(1, "ls /home/bob"), "");
}

#[test]
fn ctrl_c_and_the_time_limit_stop_the_job_everywhere() {
    let site = Site::new(2);
    site.job(2, PROBE);
    let running = site.start(&["run", "-f", "job.yaml"]);
    running.wait_for_count("probe is up", 2);
    site.signal("INT");
    let stopped = running.wait();
    assert_eq!(stopped.assert_code(130).stdout.matches("checkpoint saved").count(), 2, "{stopped}");
    site.assert_hosts_are_idle();

    let deaf = "trap '' TERM; echo deaf; sleep 600";
    let running = site.start(&["run", "-f", "job.yaml", "--grace=1h", "sh", "-c", deaf]);
    running.wait_for_count("] deaf", 2);
    site.signal("INT");
    running.wait_for("press Ctrl-C again");
    site.signal("INT");
    running.wait().assert_code(130);
    site.assert_hosts_are_idle();

    site.fleet("run -f job.yaml --time-limit=1s")
        .assert_code(75)
        .assert_stderr_has("time limit of 1s");
    site.assert_hosts_are_idle();
    assert_eq!(site.results()[2]["cause"], "the job reached its time limit of 1s");
}

#[test]
fn a_run_stops_its_own_leftovers_and_nothing_else() {
    let site = Site::new(2);
    site.job(2, &format!("{PROBE}\nfleet: {{scripts: .}}"));
    site.fleet("run -f job.yaml --detach --name=other --gang-port=29400").assert_success();
    let bystanders = site.probes(2);
    site.fleet("run -f job.yaml --detach").assert_success();
    site.probes(2);
    let is_alive =
        |host: usize, pid: u32| site.hosts[host].exec(["kill", "-0", &pid.to_string()]).code == 0;

    // The earlier run is still going.
    let orphan =
        "setsid sleep 600 & echo $! >/shared/probes/.orphan-$USER; exec python3 /programs/probe.py";
    let second = site.start(&["run", "-f", "job.yaml", "--detach", "sh", "-c", orphan]).wait();
    second.assert_success().assert_stderr_has("stopping the earlier run");
    site.probes(2);
    let orphan = site.read("../probes/.orphan-bob").trim().parse().unwrap();

    // The earlier run's own trainit processes were killed, so nothing ends the rest.
    site.on(1, "pids=$(pgrep -f 'jobs/[j]ob'); kill -STOP $pids; kill -KILL $pids");
    site.fleet("status -f job.yaml").assert_stdout_has("lost");
    assert!(is_alive(1, orphan));
    let third = site.fleet("run -f job.yaml --keep touch result");
    assert!(!is_alive(1, orphan));
    assert!(is_alive(0, bystanders[0].pid) && is_alive(1, bystanders[1].pid));
    let described = row(third.assert_success(), "node2");
    let (_, kept) = described.split_once("kept ").unwrap();
    // Earlier runs' records and results lie in the script folder, and are not copied.
    assert_eq!(site.on(1, &format!("ls {kept}")), "job.yaml\nresult\n");
}

#[test]
fn a_node_that_fails_before_the_join_does_not_leave_the_others_waiting() {
    let site = Site::new(2);
    site.job(2, "command: [/bin/true]\ninterface: wanted0");
    site.fleet("run -f job.yaml --detach").assert_code(2).assert_stderr_has("wanted0");

    site.job(2, "command: [/bin/true]");
    let squat = "import socket, time; s = socket.create_server(('', 29300)); print('up', flush=True); time.sleep(600)";
    let mut squat = crate::support::docker(["exec", &site.hosts[0].id, "python3", "-c", squat]);
    let squatter = crate::support::Process::spawn(&mut squat);
    squatter.wait_for("up");
    let failed = site.fleet("run -f job.yaml");
    assert_rows(failed.assert_stderr_has("29300"), &["failed", "stopped"]);
    assert_ne!(failed.code, 0);
    site.assert_hosts_are_idle();
}

#[test]
fn the_token_is_new_for_each_run_and_in_no_command_line_or_file() {
    let site = Site::new(2);
    site.job(2, PROBE);
    let tokens = [(); 2].map(|()| {
        let running = site.start(&["run", "-f", "job.yaml"]);
        running.wait_for_count("probe is up", 2);
        // Only the user can read the daemon's environment.
        let environment = "cat /proc/$(pgrep -f '__fleet [k]eep')/environ | tr '\\0' '\\n'";
        let environment = site.on(0, &format!("su ada -c \"{}\"", environment.replace('$', "\\$")));
        let token =
            environment.lines().find_map(|line| line.strip_prefix("TRAINIT_TOKEN=")).unwrap();
        assert_eq!(token.len(), 64);

        for machine in site.hosts.iter().chain([&site.operator]) {
            machine
                .exec(["ps", "-eww", "-o", "args"])
                .assert_stdout_has("fleet")
                .assert_lacks(token);
            assert_eq!(
                machine.exec(["grep", "-rlF", token, "/home", "/tmp", "/shared"]).stdout,
                ""
            );
        }
        site.let_probes_end();
        running.wait().assert_success().assert_lacks(token);
        site.hold_probes();
        token.to_owned()
    });
    assert_ne!(tokens[0], tokens[1]);
}

#[test]
fn a_command_in_the_ssh_configuration_has_the_terminal_or_else_a_deadline() {
    let site = Site::new(1);
    site.write("job.yaml", "hosts: [node1]\nfleet: {ssh-config: ssh.conf}");
    let renew = "test -e ~/renewed || (echo renewing >/dev/tty && touch ~/renewed)";
    site.write("ssh.conf", format!("Match exec \"{renew}\"\n User ada\n"));
    let shown = site.fleet_on_a_terminal("exec -f job.yaml whoami");
    shown.assert_success().assert_stdout_has("renewing").assert_stdout_has("[node1] ada");

    site.write("ssh.conf", "Match exec \"sleep 600\"\n");
    let stuck = site.fleet("status -f job.yaml --connect-timeout=1s");
    stuck.assert_code(75).assert_stderr_has("check its `Match exec` commands");
}

#[test]
fn the_users_ssh_configuration_agent_and_jump_host_apply() {
    let site = Site::new(3);
    site.shell("ssh-keygen -qp -N \"$(cat /shared/password)\" -a 1 -f ~/.ssh/id_ed25519; mv ~/.ssh/id_ed25519 ~/key");
    site.write(
        "ssh.conf",
        "StrictHostKeyChecking accept-new\nIdentityFile ~/key\nRequestTTY force\n\
         Host gate\n HostName node3\n Port 2200\n User cleo\n\
         Host node1\n User ada\n ProxyJump gate\n\
         Host inner\n HostName node2\n Port 2222\n User bob\n ProxyJump gate\n",
    );
    site.write(
        "job.yaml",
        "hosts: [node1, {address: node2, ssh-host: inner}]\nfleet: {ssh-config: ssh.conf}",
    );

    let shown = site.fleet_on_a_terminal("exec -f job.yaml printenv SSH_CLIENT");
    let gate = site.rig.address("node3");
    shown.assert_success().assert_stdout_has(&format!("[node1] {gate} "));
    shown.assert_stdout_has(&format!("[node2] {gate} "));
    for prompt in ["cleo@node3's password: ", "Enter passphrase"] {
        assert_eq!(shown.stdout.matches(prompt).count(), 1, "{shown}");
    }

    // The hosts' password file is not for the jump host, even where it would fit.
    site.fleet("exec -f job.yaml --only=node1 true").assert_code(2);
    assert_eq!(site.hosts[2].stderr().matches("Accepted password").count(), 2);

    site.write("direct.yaml", "hosts: [{address: node1, user: ada}]");
    site.write("askpass", "#!/bin/sh\ncat /shared/password");
    let add = "SSH_ASKPASS=./askpass SSH_ASKPASS_REQUIRE=force ssh-add ~/key";
    let with_agent = format!("ssh-agent sh -c '{add} && trainit fleet exec -f direct.yaml whoami'");
    assert_eq!(site.shell(&with_agent), "[node1] ada\n");
}

#[test]
fn a_binary_for_another_architecture_is_refused_with_the_remedy() {
    let site = Site::new(1);
    site.job(1, "");
    site.on(0, "printf '#!/bin/sh\\necho Linux riscv64\\n' >/usr/local/bin/uname; chmod +x /usr/local/bin/uname");
    let refused = site.fleet("init -f job.yaml");
    assert_rows(refused.assert_code(2), &["failed the host is riscv64, and trainit is for"]);
    refused.assert_stderr_has("pass a static trainit for riscv64 with `--binary FILE`");
    site.on(0, "test ! -e /home/ada/trainit-fleet; rm /usr/local/bin/uname");

    site.fleet("init -f job.yaml").assert_success();
    site.shell("cp /usr/local/bin/trainit /tmp/other; echo supplied >>/tmp/other");
    assert_rows(
        site.fleet("init -f job.yaml --binary /tmp/other").assert_success(),
        &["changed copied trainit"],
    );
    assert_eq!(
        site.on(0, "tail -qc 9 /home/ada/trainit-fleet/.trainit-fleet/node1/trainit-*"),
        "supplied\n"
    );
}

#[test]
fn a_run_that_another_replaces_fails_and_leaves_the_other_alone() {
    let site = Site::new(1);
    site.job(1, PROBE);
    let first = site.start(&["run", "-f", "job.yaml"]);
    first.wait_for("probe is up");
    // Its agent sleeps through the end of its run and the start of the next.
    let agent = site.on(0, "pgrep -f '__fleet [a]gent'");
    site.on(0, &format!("kill -STOP {agent}"));
    let second = site.start(&["run", "-f", "job.yaml"]);
    second.wait_for("probe is up");
    site.on(0, &format!("kill -CONT {agent}"));
    first.wait().assert_code(75).assert_stderr_has("another run of `job` was started");
    site.let_probes_end();
    second.wait().assert_success();
}

#[test]
fn the_record_shows_the_preparation_and_no_command_line_shows_the_data_url() {
    let site = Site::new(1);
    site.write("secret-link", "");
    site.job(1, "setup: ['true']\ncommand: [ps, -eww, -o, args]");
    let shown = site.fleet("run -f job.yaml --data=/shared/work/secret-link");
    assert!(
        !shown.assert_success().assert_stdout_has(" run --file ").stdout.contains("secret-link"),
        "{shown}"
    );
    let node: serde_json::Value =
        serde_json::from_str(&site.read(site.last_record().join("worker-0/node.json"))).unwrap();
    assert_eq!([&node["phases"][0]["name"], &node["phases"][1]["name"]], ["data", "set-up"]);
}

#[test]
fn one_typed_password_can_serve_every_host() {
    let site = Site::new(3);
    let host = "{address: node3, user: cleo, ssh-port: 2200}";
    site.write("job.yaml", format!("hosts: [{host}, {host}]"));
    for (flag, prompts) in [("", 2), (" --same-password", 1)] {
        let shown = site.fleet_on_a_terminal(&format!("exec -f job.yaml{flag} whoami"));
        assert_eq!(shown.assert_success().stdout.matches("assword").count(), prompts, "{shown}");
    }
}

#[test]
fn delete_runs_the_uninstall_command() {
    let site = Site::new(1);
    site.write("tool", "");
    site.job(
        1,
        r#"fleet: {build: [{products: tool, install: 'cp "$@" ~/', uninstall: 'rm ~/tool'}]}"#,
    );
    site.fleet("init -f job.yaml").assert_success().assert_stdout_has("installed tool");
    assert_eq!(site.on(0, "ls /home/ada"), "tool\ntrainit-fleet\n");
    site.fleet("delete -f job.yaml").assert_success().assert_stdout_has("uninstalled tool");
    assert_eq!(site.on(0, "ls /home/ada"), "");
}
