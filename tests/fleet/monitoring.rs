//! Samples, metrics, the record and the results row, under the ordinary entrypoint.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::site::rows;
use crate::support::{Process, Rig, Signal, path_with, run, trainit, wait_until};

fn node(record: &Path, name: &str) -> Value {
    serde_json::from_slice(&fs::read(record.join(name).join("node.json")).unwrap()).unwrap()
}

/// The lines that are complete so far.
fn series(file: &Path) -> Vec<Value> {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn peak(samples: &Path, name: &str) -> f64 {
    series(samples).iter().filter_map(|sample| sample["values"][name].as_f64()).fold(0.0, f64::max)
}

#[test]
fn a_container_measures_itself_and_the_row_covers_every_node() {
    let rig = Rig::new("image-fleet");
    rig.write(
        "train.py",
        "import os, time\nheld = b'x' * (200 << 20)\nwhile not os.path.exists('/shared/go'): pass\n\
         print('rate=1'); print(f\"\\rrate=2\\rrate={os.environ['RANK']}10.5\", end='')",
    );
    let settings = "--hosts=a,b --record=/shared/record --results=/shared/results.csv \
                    --metrics=rate=rate=([0-9.]+) --sample-interval=100ms python3 /shared/train.py";
    let nodes = ["a", "b"].map(|name| rig.node(name).args(settings.split_whitespace()).start());
    let record = rig.shared().join("record");
    let samples = record.join("worker-1/samples.jsonl");
    wait_until("the load shows", || {
        peak(&samples, "memory.bytes") > 200e6 && peak(&samples, "cpu.cores") > 0.05
    });
    rig.write("go", "");
    for node in &nodes {
        node.wait().assert_success();
    }

    assert!(peak(&samples, "memory.bytes") < 400e6, "that is more than this container holds");
    assert!(peak(&samples, "net.eth0.tx_bytes_per_s") > 0.0);
    let worker = node(&record, "worker-1");
    assert_eq!(
        [&worker["version"], &worker["exit_code"], &worker["host"]],
        [&json!(1), &json!(0), &json!("b")]
    );
    let figure = json!({"count": 3, "last": 110.5, "min": 1.0, "max": 110.5});
    figure
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&worker["metrics"]["rate"]["1"][key], value));
    let readings = series(&record.join("worker-1/metrics.jsonl"));
    assert_eq!(
        readings.iter().map(|reading| &reading["value"]).collect::<Vec<_>>(),
        [1.0, 2.0, 110.5]
    );
    assert!(worker["phases"].as_array().unwrap().iter().any(|phase| phase["name"] == "training"));
    let results = rows(&rig.shared().join("results.csv"));
    assert_eq!((results.len(), &*results[0]["rate_sum"], &*results[0]["hosts"]), (1, "121", "2"));
}

#[test]
fn a_failed_run_records_its_root_cause_and_keeps_the_earlier_record() {
    let dir = tempfile::tempdir().unwrap();
    let job = |script: &str| {
        let settings =
            ["local", "-n", "2", "--record=record", "--results=out/results.csv", "--log-dir=logs"];
        run(trainit().current_dir(&dir).args(settings).args([
            "sh",
            "-c",
            script,
            "--api-key=hunter2",
        ]))
    };
    job("true").assert_success();
    job("[ $RANK = 0 ] && exec sleep 600; echo '=1+1' >&2; exit 3").assert_code(3);

    let record = dir.path().join("record");
    assert_eq!(node(&record, "worker-0.1")["exit_code"], 0);
    for name in ["worker-0", "worker-1"] {
        let node = node(&record, name);
        assert_eq!(node["failure"]["stderr_tail"], json!(["=1+1"]));
        assert_eq!(node["processes"][0]["argv"][3], "--api-key=***");
    }
    assert_eq!(node(&record, "worker-1")["processes"][0]["exit"], json!({"code": 3}));
    for logs in [record.join("worker-1/logs"), dir.path().join("logs")] {
        assert_eq!(fs::read_to_string(logs.join("rank-1.stderr.log")).unwrap(), "=1+1\n");
    }
    let results = rows(&dir.path().join("out/results.csv"));
    assert_eq!([&results[0]["exit_code"], &results[1]["exit_code"]], ["0", "3"]);
    assert!(results[1]["cause"].contains("exited with code 3"));
}

#[test]
fn gpus_and_rdma_ports_are_sampled_where_present() {
    let dir = tempfile::tempdir().unwrap();
    let counters = dir.path().join("sys/class/infiniband/mlx5_0/ports/1/counters");
    fs::create_dir_all(&counters).unwrap();
    fs::create_dir(dir.path().join("bin")).unwrap();
    // It answers once, and then hangs as on a broken GPU.
    let program = dir.path().join("bin/nvidia-smi");
    let answer = "0, 97, 1024, 81559, 310.25, 61\\n1, 0, 3, 81559, [N/A], 30\\n";
    fs::write(&program, format!("#!/bin/sh\ntrap '' TERM; mkdir asked || {{ touch hung; exec sleep 600; }}\nprintf '{answer}'"))
        .unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    // While it is open for writing it cannot be started, which must not end the sampling.
    let busy = fs::File::options().append(true).open(&program).unwrap();

    let counter = counters.join("port_xmit_data").display().to_string();
    let sending = format!("while sleep 0.02; do date +%s%3N >next; mv next {counter}; done");
    let mut command = trainit();
    command.current_dir(&dir).env("PATH", path_with(dir.path())).env("TRAINIT_SYSROOT", dir.path());
    let job = Process::spawn(command.args([
        "--record=record",
        "--sample-interval=50ms",
        "sh",
        "-c",
        &sending,
    ]));
    let samples = dir.path().join("record/worker-0/samples.jsonl");
    wait_until("the port shows", || peak(&samples, "rdma.mlx5_0:1.tx_bytes_per_s") > 0.0);
    drop(busy);
    wait_until("the GPU shows", || {
        peak(&samples, "gpu.0.percent") == 97.0 && dir.path().join("hung").exists()
    });
    job.signal(Signal::SIGTERM);
    job.wait().assert_code(143);
    assert_eq!(
        [peak(&samples, "gpu.0.watts"), peak(&samples, "gpu.1.memory_bytes")],
        [310.25, 3145728.0]
    );
    assert!(!fs::read_to_string(samples).unwrap().contains("gpu.1.watts"));
}

#[test]
fn bad_monitoring_settings_are_refused_before_the_command_starts() {
    for (setting, why) in [
        ("--metrics=loss=loss [0-9]+", "has no group"),
        ("--metrics=seconds=(1)", "already have a column `seconds`"),
        ("--record=/dev/null/record", "cannot write the record"),
    ] {
        run(trainit().args([setting, "echo", "started"]))
            .assert_code(2)
            .assert_stderr_has(why)
            .assert_lacks("started");
    }
}
