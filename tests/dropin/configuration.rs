//! Bad configuration is named by file and field, exits 2 and leaves a failure file.

use serde_json::{Value, json};

use crate::base::{Base, Seen, assert_has};
use crate::support::{run, trainit};

const FILES: [&str; 3] = ["hyperparameters.json", "inputdataconfig.json", "resourceconfig.json"];

#[track_caller]
fn assert_refused(base: &Base, parts: &[&str]) {
    let finished = base.run();
    finished.assert_code(2).assert_lacks("SEEN");
    assert_has(&finished.stderr, parts);
    assert_has(&base.failure(), parts);
}

#[test]
fn a_file_that_is_missing_or_no_json_object_is_named() {
    let deep = "[".repeat(100_000);
    let huge = " ".repeat(5 << 20);
    let contents = [
        (&b""[..], "line 1, column 1"),
        (b"{\n  \"a\": 1\n  \"b\": 2}", "line 3, column 3"),
        (b"[]", "must hold an object, not a list"),
        (b"{\"a\": \"\xff\"}", "UTF-8"),
        (deep.as_bytes(), "nest more than 256"),
        (huge.as_bytes(), "larger than 4 MiB"),
    ];
    for file in FILES {
        let base = Base::new();
        let path = format!("input/config/{file}");
        for (content, fault) in contents {
            base.write(&path, content);
            assert_refused(&base, &[file, fault]);
        }
        std::fs::remove_file(base.path(&path)).unwrap();
        assert_refused(&base, &[file, "No such file"]);
    }
}

#[test]
fn the_faults_of_all_files_come_together() {
    let base = Base::new();
    std::fs::remove_dir_all(base.path("input")).unwrap();
    assert_refused(&base, &FILES.map(|file| format!("config/{file}")).each_ref().map(|s| &**s));
}

#[test]
fn a_bad_resource_field_is_named() {
    let base = Base::new();
    let group = |fields: Value| json!({"instance_groups": [fields]});
    for (fields, fault) in [
        (json!({"hosts": "localhost"}), "`hosts` must be a list of names, not a string"),
        (json!({"hosts": ["localhost", 2]}), "`hosts[1]` must be a string, not a number"),
        (json!({"hosts": ["localhost", "a b"]}), "`hosts[1]` must be a name"),
        (json!({"hosts": ["localhost", "localhost"]}), "`hosts` lists `localhost` twice"),
        (json!({"hosts": []}), "`current_host` is `localhost`, which `hosts` does not list"),
        (json!({"current_host": null}), "`current_host` must be a string, not null"),
        (json!({"network_interface_name": 0}), "`network_interface_name` must be a string"),
        (json!({"instance_groups": {}}), "`instance_groups` must be a list"),
        (group(json!("gpu")), "`instance_groups[0]` must be an object"),
        (group(json!({"hosts": []})), "`instance_groups[0].instance_group_name` is missing"),
        (group(json!({"instance_group_name": "a"})), "`instance_groups[0].hosts` is missing"),
    ] {
        assert_refused(base.resources(fields), &["resourceconfig.json", fault]);
    }
    base.config("resourceconfig", json!({"hosts": ["localhost"]}));
    assert_refused(&base, &["resourceconfig.json", "`current_host` is missing"]);
}

#[test]
fn a_bad_hyperparameter_is_named() {
    let base = Base::new();
    let programs = ["", "../x.py", "/x.py", "-c", "a b.py", "a//b.py", "./x.py", "x.py\n", "$(id)"];
    let bad_programs = programs.map(|name| ("sagemaker_program", json!(name)));
    let others = [
        ("prompt", json!("a\0b")),
        ("prompt", json!(r#""\ud800""#)),
        ("prompt", json!("x".repeat(200_000))),
        ("layers", json!("[".repeat(300))),
        ("sagemaker_mpi_num_of_processes_per_host", json!("two")),
        ("sagemaker_mpi_num_processes", json!("-1")),
        ("sagemaker_mpi_custom_mpi_options", json!("-x 'A=b")),
        ("sagemaker_mpi_custom_mpi_options", json!("--NCCL_DEBUG")),
        ("sagemaker_distribution_instance_groups", json!("[1]")),
        ("sagemaker_distribution_instance_groups", json!(r#"["misspelt"]"#)),
        ("sagemaker_s3_output", json!("ftp://localhost/out")),
    ];
    for (key, value) in bad_programs.into_iter().chain(others) {
        base.hyperparameters(json!({"sagemaker_mpi_enabled": "true", key: value}));
        assert_refused(&base, &["hyperparameters.json", &format!("`{key}`")]);
    }
}

#[test]
fn bad_settings_leave_a_failure_file_too() {
    let base = Base::new();
    for (name, value) in [
        ("TRAINIT_HYPERPARAMETER_STYLE", "yaml"),
        ("SAGEMAKER_TRAINING_MODULE", "sagemaker_xgboost_container.training:main"),
        ("SAGEMAKER_PROGRAM", "../train.py"),
    ] {
        run(base.train().env(name, value)).assert_code(2).assert_stderr_has(name);
        assert_has(&base.failure(), &[name, value]);
    }
    run(base.trainit().args(["--grace=soon", "--", "true"])).assert_code(2);
    assert_has(&base.failure(), &["--grace"]);
}

#[test]
fn files_as_editors_save_them_are_read() {
    let base = Base::new();
    let text = "\u{feff}{\r\n \"sagemaker_program\": \"train.py\",\r\n \"lr\": \"0.1\",\r\n}\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [text.as_bytes(), &utf16] {
        base.write("input/config/hyperparameters.json", content);
        assert_eq!(Seen::one(&base.run()).args, ["--lr", "0.1"]);
    }
}

#[test]
fn variables_that_linux_cannot_carry_are_left_out_by_name() {
    let base = Base::new();
    let mut many: Value = (0..99).map(|n| (format!("p{n}"), "x".repeat(2500))).collect();
    many["a=b"] = json!("1");
    let finished = base.hyperparameters(many).run();
    finished.assert_stderr_has("SM_TRAINING_ENV").assert_stderr_has("SM_HP_A=B");
    let seen = Seen::one(&finished);
    assert_eq!(seen.args.len(), 200);
    seen.assert_env(&["SM_HPS", "SM_HP_A", &format!("SM_HP_P7={}", "x".repeat(2500))]);
}

#[test]
fn with_no_platform_no_job_is_invented() {
    let home = tempfile::tempdir().unwrap();
    let finished = run(trainit().env("HOME", home.path()).arg("train"));
    finished.assert_code(2).assert_stderr_has("SageMaker").assert_stderr_has("PaddleCloud");
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}
