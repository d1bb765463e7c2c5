//! The three examples, with their job files exactly as they are shipped.

use std::fs;

use serde_json::Value;

use crate::site::{PASSWORD, Probe, Site, assert_rows, row};
use crate::support::{Process, docker, need, repo};

/// The operator's container reaches no index, so pip builds with the image's own setuptools.
const PIP_WITH_NO_INDEX: &str = r"printf '[global]\nno-build-isolation = no\n' >/etc/pip.conf";

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// What a task has beyond the variables of a login and the fleet's own.
fn variables(probe: &Probe) -> Vec<String> {
    let login = words(
        "HOME HOST HOSTTYPE GROUP LC_CTYPE LOGNAME MACHTYPE MAIL OLDPWD OSTYPE PATH PWD SHELL SHLVL \
         SSH_CLIENT SSH_CONNECTION USER VENDOR _ __TRAINIT_FLEET_RUN",
    );
    let set = probe.env.iter().filter(|(name, _)| !login.contains(&name.as_str()));
    // These follow the machine that runs the test, or are private paths.
    let varies = |name: &str| name.ends_with("_THREADS") || name.ends_with("_FILE");
    set.filter(|(name, _)| !varies(name)).map(|(name, value)| format!("{name}={value}")).collect()
}

/// What every node of a job of several gets.
const DISTRIBUTED: &str = "GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0 TP_SOCKET_IFNAME=eth0 \
                           UCX_NET_DEVICES=eth0";

#[track_caller]
fn assert_variables(probe: &Probe, own: &[&str]) {
    let is_alone = probe.argv.iter().all(|word| !word.contains("node"));
    let common = words(if is_alone { "" } else { DISTRIBUTED });
    let mut expected = [own, &common, &["PYTHONUNBUFFERED=1", "TRAINIT_ATTEMPT=0"]].concat();
    expected.sort_unstable();
    assert_eq!(variables(probe), expected);
}

#[test]
fn the_initialiser_builds_an_extension_that_a_later_job_imports() {
    let site = Site::new(3);
    site.copy_example("initialiser");
    let commit = "git -c user.name=test -c user.email=test@localhost commit -qam";
    site.shell(&format!(
        "mkdir /srv/mirror; tar -czf /srv/mirror/kernels.tar.gz -C kernels .
         cp -r ringsum /srv/mirror/ringsum.git; cd /srv/mirror/ringsum.git
         git init -qb main; git add .; {commit} first"
    ));
    let serve = "git daemon --verbose --export-all --base-path=. & python3 -um http.server";
    let mut serve = docker(["exec", "--workdir=/srv/mirror", &site.operator.id, "sh", "-c", serve]);
    let mirror = Process::spawn(&mut serve);
    mirror.wait_for("Ready to rumble");
    mirror.wait_for("Serving HTTP");

    let first = "changed copied trainit, fetched kernels, fetched ringsum, ran 1 setup step, wrote trainit.env";
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &[first; 3]);
    // With nothing to do, not even the sources are needed.
    site.shell("mkdir /srv/away; mv /srv/mirror/* /srv/away");
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["unchanged"; 3]);
    let ran = site.fleet("run -f job.yaml");
    assert_eq!(ran.assert_success().stdout.matches("ringsum 1 on kernels: 2 + 3 = 5.0").count(), 3);

    let sourced = "cd /home/ada/workspace; PYTHONPATH=/mine; . ./trainit.env; . ./trainit.env";
    assert_eq!(
        site.on(0, &format!("{sourced}; echo $PYTHONPATH")),
        format!(
            "/home/ada/workspace/ringsum/build/lib.linux-{}-cpython-311:/mine\n",
            std::env::consts::ARCH
        )
    );

    site.shell("mv /srv/away/* /srv/mirror");
    assert_rows(site.fleet("update -f job.yaml").assert_success(), &["unchanged"; 3]);
    site.shell(&format!(
        r#"cd /srv/mirror/ringsum.git; sed -i 's/"revision", 1/"revision", 2/' ringsum.c; {commit} second"#
    ));
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["unchanged"; 3]);
    let updated = site.fleet("update -f job.yaml");
    assert_rows(updated.assert_success(), &["changed updated ringsum, ran 1 setup step"; 3]);
    // Another job file in the same folder needs to know nothing of the build.
    site.write("later.yaml", "hosts: [{address: node1, user: ada, dir: workspace}]");
    let later = site.start(&[
        "run",
        "-f",
        "later.yaml",
        "python3",
        "-c",
        "import ringsum; print(ringsum.revision * 21)",
    ]);
    later.wait().assert_success().assert_stdout_has("42\n");

    site.on(0, "cd /home/ada/workspace; echo mine | tee notes.txt ringsum/build/notes.txt");
    site.fleet("delete -f job.yaml").assert_success();
    let left = site.on(0, "cd /home/ada/workspace; find . -mindepth 1 | sort");
    assert_eq!(
        words(&left),
        words("./notes.txt ./ringsum ./ringsum/build ./ringsum/build/notes.txt")
    );
    site.on(1, "test ! -e /home/bob/workspace");
    site.on(2, "test ! -e /var/tmp/workspace");
    let again = site.fleet("delete -f job.yaml");
    assert_rows(again.assert_success(), &["unchanged nothing to remove"; 3]);
}

#[test]
fn graph_learning_runs_detached_and_is_found_again() {
    let site = Site::new(3);
    site.copy_example("graph-learning");
    let dirs = ["/home/ada/glt", "/home/bob/graphs/glt", "/var/tmp/glt"];
    for (host, (dir, user)) in dirs.into_iter().zip(["ada", "bob", "cleo"]).enumerate() {
        let program = format!("{dir}/dist_train_sage_supervised.py");
        site.on(host, &format!("install -d -o {user} {dir}; cp /programs/probe.py {program}"));
    }

    let started = site.fleet_on_a_terminal("run -f job.yaml --detach");
    started.assert_success().assert_lacks(PASSWORD);
    assert_eq!(started.stdout.matches("cleo@node3's password: ").count(), 1, "{started}");
    let probes = site.probes(3);
    let expected = [("/usr/bin/python3", "0,1"), ("python3", "2,3"), ("python3.11", "7,4")];
    for (rank, (probe, (python, devices))) in probes.iter().zip(expected).enumerate() {
        let command = format!(
            "{python} dist_train_sage_supervised.py --dataset=ogbn-products --node_rank={rank} \
             --num_nodes=3 --num_dataset_partitions=3 --num_training_procs=2 --master_addr=node1 \
             --training_pg_master_port=11345 --train_loader_master_port=11346 \
             --test_loader_master_port=11347"
        );
        assert_eq!(probe.argv, words(&command));
        assert_eq!(probe.cwd, dirs[rank]);
        let own = [format!("CUDA_VISIBLE_DEVICES={devices}"), format!("FLEET_DIR={}", dirs[rank])];
        assert_variables(probe, &[&own[0], &own[1]]);
    }

    let status = site.fleet("status -f job.yaml");
    assert_eq!(status.assert_success().stdout.matches("running").count(), 3, "{status}");
    for (index, probe) in probes.iter().enumerate() {
        let listed =
            format!("{} worker {index} {} {}", probe.host, probe.pid, probe.argv.join(" "));
        assert!(
            status.stdout.lines().any(|line| words(line) == words(&listed)),
            "{listed}: {status}"
        );
    }
    site.fleet("delete -f job.yaml").assert_code(2).assert_stderr_has("`graphsage` is running");

    // Leaving the logs leaves the job alone.
    let following = site.start(&["-f", "job.yaml", "logs", "-f"]);
    following.wait_for_count("probe is up", 3);
    site.signal("INT");
    following.wait().assert_code(130);
    let stopped = site.fleet("stop -f job.yaml");
    assert_rows(stopped.assert_success(), &["stopped"; 3]);
    site.assert_hosts_are_idle();
    let logs = site.fleet("logs -f job.yaml --tail 1");
    logs.assert_success()
        .assert_stdout_has("checkpoint saved on node3")
        .assert_lacks("probe is up");

    // A failure on one node ends the others, with nobody watching.
    site.fleet("run -f job.yaml --detach").assert_success();
    site.probes(3);
    site.rig.write_at_once("exit-node2", "7");
    site.assert_hosts_are_idle();
    let status: Value =
        serde_json::from_str(&site.fleet("status -f job.yaml --json").stdout).unwrap();
    let codes: Vec<_> =
        status["hosts"].as_array().unwrap().iter().map(|h| &h["exit_code"]).collect();
    assert_eq!(codes, [7, 7, 7]);
    site.fleet("logs -f job.yaml -f")
        .assert_code(7)
        .assert_stderr_has("the probe was told to fail");
    site.fleet("logs -f job.yaml -f").assert_code(7);
    let codes: Vec<_> = site.results().iter().map(|row| row["exit_code"].clone()).collect();
    assert_eq!(codes, ["143", "7"]);
}

#[test]
fn each_benchmark_task_gets_its_flags_and_variables() {
    let site = Site::new(3);
    site.copy_example("benchmark");
    site.shell(PIP_WITH_NO_INDEX);
    site.write("scripts/benchmark.py", fs::read(repo("tests/fleet/programs/probe.py")).unwrap());
    let run = |file: &str, tasks| {
        let running = site.start(&["run", "-f", file, "--labels", "mode==SUM(A1)"]);
        // Pip runs on four machines first.
        let running = running.deadline(5 * crate::support::DEADLINE);
        running.wait_for_count("probe is up", tasks);
        let probes = site.probes(tasks);
        site.let_probes_end();
        let finished = running.wait();
        finished.assert_success();
        site.hold_probes();
        (probes, finished)
    };
    let check = |probe: &Probe, user: &str, flags: &str, own: &[&str]| {
        assert_eq!(probe.argv, words(&format!("python3 benchmark.py {flags}")));
        let dir = format!("/home/{user}/trainit-fleet");
        let exported = [format!("FLEET_DIR={dir}"), format!("PYTHONPATH={dir}/site")];
        assert_variables(probe, &[own, &[&exported[0], &exported[1]]].concat());
    };
    let (gpu, no_gpu) = ("CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=");
    let model = "--batch_size=32 --num_batches=20";

    let (probes, finished) = run("parameter-server.yaml", 4);
    let cluster = "--ps_hosts=node1:5000 --worker_hosts=node1:5001,node2:5002,node3:5003";
    let worker = |i| {
        format!(
            "--job_name=worker --task_index={i} {cluster} {model} --trace_file=trace_worker_{i}.json"
        )
    };
    let constants = |devices| [devices, "RDMA_QP_QUEUE_DEPTH=1024", "UCX_TLS=rc,cuda_copy"];
    check(
        &probes[0],
        "ada",
        &format!("--job_name=ps --task_index=0 {cluster}"),
        &constants(no_gpu),
    );
    check(&probes[1], "ada", &format!("{} --graph_file=graph.txt", worker(0)), &constants(gpu));
    check(&probes[2], "bob", &worker(1), &constants(gpu));
    check(&probes[3], "cleo", &worker(2), &constants(no_gpu));
    for probe in &probes {
        finished.assert_stderr_has(&format!("{}  ", probe.pid));
    }
    assert!(row(&finished, "node1").starts_with("succeeded"));

    let results = &site.results()[0];
    assert_eq!([&results["images_per_sec"], &results["images_per_sec_sum"]], ["200.5", "601.5"]);
    assert_eq!(results["mode"], "'=SUM(A1)");
    let record = site.last_record();
    for (file, host) in
        [("trace_worker_0.json", "node1"), ("graph.txt", "node1"), ("trace_worker_2.json", "node3")]
    {
        assert_eq!(site.read(record.join("files").join(host).join(file)), host);
    }
    for node in ["ps-0", "worker-0", "worker-1", "worker-2"] {
        let logs = fs::read_dir(record.join(node).join("logs")).unwrap();
        let text: String = logs.map(|log| site.read(log.unwrap().path())).collect();
        assert_eq!(text.matches("probe is up").count(), 1, "{node}: {text}");
        assert!(
            site.read(record.join(node).join("samples.jsonl")).contains("net.eth0.rx_bytes_per_s")
        );
    }
    // The wheel is installed, and neither it nor the working folder is left.
    site.on(
        2,
        &format!(
            "cd /home/cleo; test -f trainit-fleet/site/convnet.py; test ! -e {}",
            probes[3].cwd
        ),
    );
    assert_eq!(site.on(2, "find /home/cleo -name '*.whl'"), "");

    let (probes, finished) = run("all-reduce.yaml", 3);
    finished.assert_lacks("the installation");
    let task = |role, i| {
        let shared =
            "--worker_hosts=node1:5000,node2:5001 --variable_update=distributed_all_reduce";
        format!(
            "--job_name={role} --task_index={i} {shared} {model} --trace_file=trace_{role}_{i}.json"
        )
    };
    check(
        &probes[0],
        "ada",
        &format!("{} --graph_file=graph.txt", task("controller", 0)),
        &[no_gpu],
    );
    check(&probes[1], "ada", &task("worker", 0), &[gpu]);
    check(&probes[2], "bob", &task("worker", 1), &[gpu]);

    site.shell("echo '# changed' >>convnet/convnet.py");
    let (probes, _) = run("local.yaml", 1);
    check(
        &probes[0],
        "ada",
        &format!("{model} --trace_file=trace_local.json --graph_file=graph.txt"),
        &[gpu],
    );
    site.on(0, "grep -q '# changed' /home/ada/trainit-fleet/site/convnet.py");
    assert_eq!(site.results().len(), 3);
    site.fleet("delete -f parameter-server.yaml").assert_success();
    site.on(0, "test ! -e /home/ada/trainit-fleet");
}

#[test]
#[ignore = "heavy: installs TensorFlow and starts it eight times"]
fn real_tensorflow_reports_its_throughput() {
    let tensorflow = need("tensorflow-packages");
    let packages = tensorflow.join("packages");
    let mounted = |host: crate::support::NodeSpec| {
        host.mount(&packages, "/usr/local/lib/python3.11/dist-packages")
    };
    let site = Site::with(3, mounted);
    site.copy_example("benchmark");
    site.shell(PIP_WITH_NO_INDEX);

    for (file, clients) in [("parameter-server.yaml", 3), ("all-reduce.yaml", 1), ("local.yaml", 1)]
    {
        let running =
            site.start(&["run", "-f", file]).deadline(std::time::Duration::from_secs(600));
        let finished = running.wait();
        let lines = finished.assert_success().stdout.lines();
        let printed = lines.filter_map(|line| line.split_once("total images/sec: "));
        let rates: Vec<f64> = printed.map(|(_, rate)| rate.parse().unwrap()).collect();
        assert!(rates.len() == clients && rates.iter().all(|rate| *rate > 0.0), "{finished}");
        let reported: f64 = site.results().last().unwrap()["images_per_sec_sum"].parse().unwrap();
        assert!((reported - rates.iter().sum::<f64>()).abs() < 1e-6, "{reported}: {finished}");
        assert!(site.read(site.last_record().join("files/node1/graph.txt")).contains("Conv2D"));
        if clients == 3 {
            let trace = site.read(site.last_record().join("files/node3/trace_worker_2.json"));
            assert!(trace.contains("/job:ps/") && trace.contains("/job:worker/replica:0/task:2"));
        }
        site.assert_hosts_are_idle();
    }
}
