//! A metric's way from the output to the record, the results and the report.

use std::fs;

use serde_json::{Value, json};

use crate::support::{run, trainit};

#[test]
fn numbers_are_recorded_whole_and_nan_and_inf_as_such() {
    let dir = tempfile::tempdir().unwrap();
    let mut job = trainit();
    job.current_dir(&dir).args(["--record=record", "--results=results.csv"]);
    job.args(
        ["lr", "loss", "norm", "gain"].map(|name| format!("--metrics={name}={name} ([0-9.]+)")),
    );
    let output = r"lr 3.2e-05, loss 0.4, norm inf, gain -inf\nloss nan, norm 2.\n";
    run(job.args(["printf", output])).assert_success();

    let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
    let results = read("results.csv");
    let (header, row) = results.split_once('\n').unwrap();
    assert!(header.ends_with(",gain,gain_sum,loss,loss_sum,lr,lr_sum,norm,norm_sum"), "{header}");
    assert!(row.ends_with(",-inf,-inf,nan,nan,0.000032,0.000032,2,2\n"), "{row}");

    let node: Value = serde_json::from_str(&read("record/worker-0/node.json")).unwrap();
    let figure = |name: &str| &node["metrics"][name]["0"];
    assert_eq!(node["version"], 2);
    assert_eq!(
        figure("loss"),
        &json!({"count": 2, "last": "nan", "mean": "nan", "min": 0.4, "max": 0.4})
    );
    assert_eq!(
        figure("norm"),
        &json!({"count": 2, "last": 2.0, "mean": "inf", "min": 2.0, "max": "inf"})
    );
    assert!(read("record/worker-0/metrics.jsonl").contains(r#""metric":"gain","value":"-inf""#));

    let page = run(trainit().current_dir(&dir).args(["report", "record", "-o", "-"]));
    page.assert_success().assert_stdout_has("<b>rank 0: nan</b> (1&times;");
    page.assert_stdout_has("<b>rank 0: -inf</b>").assert_lacks("NaN");
}
