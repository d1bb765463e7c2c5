//! Exit codes, the failure file and signals, on one host.

use serde_json::json;

use crate::base::{Base, assert_has};
use crate::support::{Process, Signal, run};

#[test]
fn the_failure_file_starts_with_the_cause_and_ends_the_traceback() {
    let base = Base::empty();
    base.write(
        "code/train.py",
        "import sys\nfor n in range(5000): print('noise é', n, file=sys.stderr)\n1 / 0",
    );
    base.run().assert_code(1);
    let text = base.failure();
    assert!(text.starts_with("ExecuteUserScriptError: ") && text.len() <= 1024, "{text}");
    assert_has(text.lines().next().unwrap(), &["localhost", "code 1"]);
    assert_has(&text, &["\nExitCode 1\n", "line 3, in <module>", "ZeroDivisionError"]);
}

#[test]
fn the_exit_code_is_the_scripts() {
    let base = Base::empty();
    for (script, code, parts) in [
        ("raise SystemExit(42)", 42, ["ExitCode 42", "Command \"python3 -- train.py\""]),
        ("import os; os.kill(os.getpid(), 9)", 137, ["ExitCode -9", "OutOfMemory"]),
        ("import os; os.abort()", 134, ["ExitCode -6", "SIGABRT"]),
    ] {
        base.write("code/train.py", script);
        base.run().assert_code(code);
        assert_has(&base.failure(), &parts);
    }
}

#[test]
fn the_last_lines_before_a_crash_are_delivered() {
    let base = Base::empty();
    base.write("code/train.py", "import os\nprint('last words')\nos.kill(os.getpid(), 9)");
    base.run().assert_code(137).assert_stdout_has("last words");
}

#[test]
fn what_the_script_wrote_is_kept() {
    let base = Base::empty();
    base.write(
        "code/train.py",
        "import os, time\n\
         if os.environ.get('RANK') == '0': time.sleep(600)\n\
         open(os.environ['SM_OUTPUT_DIR'] + '/failure', 'w').write('no labels')\n\
         raise SystemExit(3)",
    );
    base.run().assert_code(3);
    assert_eq!(base.failure(), "no labels");

    // Among several ranks, the file alone would not say whose words they are.
    base.hyperparameters(json!({
        "sagemaker_torch_distributed_enabled": "true", "sagemaker_mpi_num_of_processes_per_host": "2",
    }));
    base.run().assert_code(3);
    let text = base.failure();
    assert_has(text.lines().next().unwrap(), &["rank 1", "localhost", "code 3"]);
    assert!(text.ends_with("\nno labels"), "{text}");
}

#[test]
fn secrets_stay_out_of_the_log_and_the_failure_file() {
    let base = Base::empty();
    base.write("code/train.py", "raise SystemExit(1)");
    base.hyperparameters(json!({
        "hf_token": "hunter2", "db": "{\"host\": \"h\", \"password\": \"hunter2\"}", "lr": "0.5",
        "cfg": "-v --hf_token hunter2 HF_TOKEN=hunter2", "args": "[\"--api_key\", \"hunter2\"]",
        "hf_key": "hunter2", "api_key": "--hunter2", "stages": "[{\"secret\": \"hunter2\"}]",
    }));
    for style in ["toolkit", "json", "hydra"] {
        let finished =
            run(base.train().args(["--log-level=debug", "--hyperparameter-style", style]));
        finished.assert_code(1).assert_lacks("hunter2").assert_stderr_has("0.5");
        assert!(!base.failure().contains("hunter2"));
    }
    let plan = run(base.trainit().args(["plan", "train"]));
    plan.assert_success().assert_stdout_has("SM_HP_LR").assert_lacks("hunter2");
}

#[test]
fn sigterm_reaches_the_script_which_may_save_and_succeed() {
    let base = Base::empty();
    base.write(
        "code/train.py",
        "import os, signal, time\n\
         signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n\
         print('training', flush=True)\n\
         signal.sigwait([signal.SIGTERM])\n\
         time.sleep(1)\n\
         open(os.environ['SM_OUTPUT_DIR'] + '/checkpoint', 'w').write('saved')",
    );
    let job = Process::spawn(&mut base.train());
    job.wait_for("training");
    job.signal(Signal::SIGTERM);
    job.wait().assert_success();
    assert_eq!(base.read("output/checkpoint").as_deref(), Some("saved"));
}

#[test]
fn a_stopped_script_gets_all_but_ten_seconds_of_the_two_minutes() {
    let base = Base::empty();
    let plan = run(base.trainit().args(["plan", "--json", "train"]));
    plan.assert_success().assert_stdout_has(r#""stop_grace": "1m 50s""#);
}

#[test]
fn any_command_on_sagemaker_leaves_a_failure_file() {
    let base = Base::empty();
    let script = "echo \"arguments: $#\"; echo 'ValueError: bad' >&2; exit 7";
    let finished = run(base.trainit().args(["--", "sh", "-c", script, "sh", "train"]));
    finished.assert_code(7).assert_stdout_has("arguments: 0");
    assert_has(&base.failure(), &["ExitCode 7", "ValueError: bad"]);

    run(base.trainit().args(["--", "sh", "-c", "exit 4"])).assert_code(4);
    assert!(base.failure().contains("ExitCode 4") && !base.failure().contains("ValueError"));
}
