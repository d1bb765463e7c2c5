//! Fetching, installing and starting the user's program.

use std::os::unix::fs::symlink;

use nix::sys::stat::Mode;
use serde_json::json;

use crate::base::{Base, SHOW, Seen, assert_has};
use crate::support::{Process, Signal, run, wait_until};

const SETUP: &str =
    "from setuptools import setup\nsetup(name='job', version='1', packages=['job'])";

#[test]
fn code_comes_from_a_folder_a_tarball_or_a_file() {
    for source in ["src", "src/train.py", "code.tar.gz", "code.tar"] {
        for scheme in ["", "file://"] {
            let base = Base::empty();
            base.write("src/train.py", SHOW);
            for name in ["code.tar.gz", "code.tar"] {
                base.tarball(name, &[("train.py", SHOW)]);
            }
            let url = format!("{scheme}{}", base.path(source).display());
            let seen =
                Seen::one(&base.hyperparameters(json!({"sagemaker_submit_directory": url})).run());
            assert_eq!(seen.cwd, base.path("code"));
            assert_eq!(seen.argv[1..], ["--", "train.py"]);
            assert_eq!(seen.var("SM_MODULE_DIR"), Some(&*url));
            assert_eq!(base.read("output/success").as_deref(), Some(""));
        }
    }
}

#[test]
fn archives_inside_a_source_folder_stay_packed() {
    let base = Base::empty();
    base.write("src/train.py", SHOW);
    base.tarball("src/vendor/lib.tar.gz", &[("lib.py", "")]);
    Seen::one(&run(base.train().env("SAGEMAKER_SUBMIT_DIRECTORY", base.path("src"))));
    assert!(
        base.path("code/vendor/lib.tar.gz").exists() && !base.path("code/vendor/lib.py").exists()
    );
}

#[test]
fn names_that_lead_out_of_a_tarball_land_inside() {
    let base = Base::empty();
    let tarball = base.tarball("code.tar.gz", &[("../train.py", SHOW), ("/lib/../util.py", "")]);
    Seen::one(&base.hyperparameters(json!({"sagemaker_submit_directory": tarball})).run());
    assert!(base.path("code/lib/util.py").exists() && !base.path("train.py").exists());
}

#[test]
fn a_half_finished_fetch_is_not_reused() {
    let base = Base::empty();
    let files = [("train.py", SHOW), ("weights.txt", &"0123456789".repeat(10_000))];
    let tarball = base.tarball("code.tar", &files);
    let whole = std::fs::read(&tarball).unwrap();
    base.write("code.tar", &whole[..whole.len() / 2]);
    base.hyperparameters(json!({"sagemaker_submit_directory": tarball}));
    base.run().assert_code(65).assert_lacks("SEEN");
    assert_has(&base.failure(), &["code.tar"]);

    // What a kill would leave while the files are being moved into place.
    base.write("code/train.py", SHOW);
    base.write("code.tar", whole);
    Seen::one(&base.run());
    assert_eq!(base.read("code/weights.txt").as_deref(), Some(files[1].1));
    assert_eq!(base.read("output/failure"), None);
}

#[test]
fn a_stop_is_heard_while_the_code_folder_hangs() {
    let base = Base::new();
    // Writing this marker blocks, as it would on a mount that hangs.
    nix::unistd::mkfifo(&base.path("code/.trainit-unfinished"), Mode::S_IRWXU).unwrap();
    let tarball = base.tarball("code.tar", &[("train.py", SHOW)]);
    base.hyperparameters(
        json!({"sagemaker_submit_directory": tarball, "sagemaker_s3_output": "file:///mounted"}),
    );
    let job = Process::spawn(&mut base.train());
    wait_until("the job prepares", || base.path("output/intermediate").exists());
    job.signal(Signal::SIGTERM);
    job.wait().assert_code(143).assert_lacks("SEEN");
    assert_has(&base.failure(), &["Stopped"]);
}

#[test]
fn a_missing_entry_point_is_named_beside_what_is_there() {
    let base = Base::empty();
    base.write("code/trian.py", "");
    base.run().assert_code(127);
    assert_has(&base.failure(), &["`train.py` is not in", "holds trian.py"]);
}

#[test]
fn requirements_are_installed_first() {
    let base = Base::empty();
    base.wheel("code");
    base.write("code/requirements.txt", "./helper-1-py3-none-any.whl\n");
    base.write("code/train.py", "import helper; print('answer', helper.ANSWER)");
    base.run().assert_success().assert_stdout_has("answer 42");

    base.write("code/requirements.txt", "absent-package\n");
    base.run().assert_code(1).assert_lacks("answer");
    assert!(base.failure().starts_with("InstallRequirementsError:"));
    assert_has(&base.failure(), &["ExitCode 1", "absent-package"]);
}

#[test]
fn a_package_is_installed_and_run_as_a_module() {
    let base = Base::empty();
    base.wheel("code");
    base.write("code/requirements.txt", "./helper-1-py3-none-any.whl\n");
    base.write("code/setup.py", SETUP);
    base.write("code/job/__init__.py", "import helper");
    base.write("code/job/main.py", SHOW);
    base.hyperparameters(json!({"sagemaker_program": "job/main.py", "lr": "1"}));
    assert_eq!(Seen::one(&base.run()).argv[1..], ["-m", "job.main", "--lr", "1"]);
    assert!(base.path("site/job/main.py").exists());

    base.write("code/setup.py", "raise SystemExit('no compiler')");
    base.run().assert_code(1);
    assert!(base.failure().starts_with("InstallModuleError:"));
}

#[test]
fn commands_get_their_arguments_byte_for_byte() {
    let value = "a  'b' \"c\" $HOME `id` * %{rank}\n";
    let with_interpreter = format!("#!/usr/bin/env python3\n{SHOW}");
    for (name, text) in [
        ("run.sh", "exec python3 train.py \"$@\""),
        ("bin/run.sh", "#!/bin/bash\n[[ -n $BASH ]] && exec python3 train.py \"$@\""),
        ("run", &with_interpreter),
    ] {
        let base = Base::new();
        base.write(&format!("code/{name}"), text);
        base.write("code/requirements.txt", "absent-package\n");
        base.hyperparameters(json!({"sagemaker_program": name, "batch-size": value, "e": ""}));
        let finished = base.run();
        finished.assert_stderr_has("requirements.txt is not installed");
        let seen = Seen::one(&finished);
        assert_eq!(seen.args, ["--batch-size", value, "-e", ""]);
        if text.starts_with("#!") {
            assert_eq!(seen.var("SM_HP_BATCH-SIZE"), Some(value));
        }
    }
}

#[test]
fn a_binary_is_a_command_unless_it_lies_outside() {
    let base = Base::empty();
    let program = base.write("code/say", std::fs::read("/bin/echo").unwrap());
    base.hyperparameters(json!({"sagemaker_program": "say", "lr": "1e-5"}));
    assert_eq!(base.run().assert_success().stdout, "--lr 1e-05\n");

    std::fs::rename(&program, base.path("say")).unwrap();
    symlink(base.path("say"), program).unwrap();
    base.run().assert_code(2).assert_stderr_has("leads out of");
}

#[test]
fn the_module_path_is_the_code_folder_then_the_inherited_one() {
    let base = Base::new();
    let code = base.path("code").display().to_string();
    let seen = Seen::one(&run(base.train().env("PYTHONPATH", "/a:/b")));
    assert_eq!(seen.var("PYTHONPATH"), Some(&*format!("{code}:/a:/b")));
    let seen = Seen::one(&run(base.train().env_remove("PYTHONPATH")));
    assert_eq!(seen.var("PYTHONPATH"), Some(&*code));
}
