//! `--preload`, with the machine's own Python and packages that the tests make up.

use std::fs;
use std::process::Command;

use crate::support::{Finished, Process, Signal, run, trainit, wait_until};

/// Leaves a file for each process that imports it.
const SLOW: &str = "import os, random, sys, traceback\nseed = random.random()\nprint('slow is imported')\n\
    main = getattr(sys.modules['__main__'], '__file__', None)\n\
    is_ahead = any('sitecustomize' in it.filename for it in traceback.extract_stack())\n\
    open(os.path.join(os.path.dirname(__file__), '..', 'imports', str(os.getpid())), 'w').close()";

struct Project(tempfile::TempDir);

impl Project {
    fn new(script: &str) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        fs::create_dir(project.0.path().join("imports")).unwrap();
        project.with("site-packages/slow.py", SLOW).with("code/train.py", script)
    }

    fn with(self, path: &str, content: &str) -> Self {
        self.write(path, content);
        self
    }

    fn write(&self, path: &str, content: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = trainit();
        command.current_dir(&self.0).env("PYTHONPATH", self.0.path().join("site-packages"));
        command.args(shlex::split(line).unwrap());
        command
    }

    fn run(&self, line: &str) -> Finished {
        run(&mut self.command(line))
    }

    fn wait_for_imports(&self, count: usize) {
        let imports = || fs::read_dir(self.0.path().join("imports")).unwrap().count();
        wait_until("the next ranks have imported", || imports() >= count);
    }

    /// The script has to wait for `go`, and fail in its first attempt.
    fn restart_once(&self, options: &str, ranks: usize, meanwhile: impl FnOnce()) -> Finished {
        let line =
            format!("--max-restarts 1 --nproc-per-node {ranks} {options} -- python3 code/train.py");
        let job = Process::spawn(&mut self.command(&line));
        self.wait_for_imports(2 * ranks);
        job.wait_for_count("imported ", 1);
        meanwhile();
        self.write("go", "");
        job.wait()
    }
}

const FAIL_ONCE: &str = "\nimport os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n\
    raise SystemExit(os.environ['TRAINIT_ATTEMPT'] == '0')";

#[test]
fn the_script_sees_what_plain_python_gives_it() {
    let script = "import slow, os, signal, sys, threading
print(slow.is_ahead, file=open('ahead', 'w'))
print(slow.main if __spec__ is None else '', __name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sorted(globals()), sys.flags)
print(getattr(sys, 'orig_argv', ''), getattr(sys, 'customised', None), len(sys.meta_path), os.getcwd())
print([it for it in sorted(os.environ.items()) if 'FILE' not in it[0]], sorted(os.listdir('/proc/self/fd')))
print([signal.getsignal(it) for it in (2, 13, 15)], threading.active_count(), repr(sys.stdin.read()))
def fail(): raise ValueError('größe')
if 'exit' in sys.argv: sys.exit(41)
fail()";
    let project = Project::new(script)
        .with("site-packages/sitecustomize.py", "import sys; sys.customised = True");
    project.write("code/__init__.py", "");
    project.write("pack/__init__.py", "");
    project.write("pack/train.py", script);
    for command in ["code/train.py 'a b' ''", "-u -W ignore code/train.py exit", "-m pack.train -x"]
    {
        let [plain, ahead] = ["off", "auto"].map(|preload| {
            let end = project
                .run(&format!("--stall-timeout 1h --preload {preload} -- python3 {command}"));
            let errors =
                Vec::from_iter(end.stderr.lines().filter(|it| !it.starts_with("trainit: ")));
            let was_ahead = fs::read_to_string(project.0.path().join("ahead")).unwrap();
            assert_eq!(was_ahead == "True\n", preload == "auto", "{end}");
            (end.code, errors.join("\n"), end.stdout)
        });
        assert_eq!(plain, ahead);
        assert!(plain.0 != 0 && plain.2.contains("__main__"), "{plain:?}");
    }
}

#[test]
fn each_attempt_has_new_processes_with_its_own_variables_and_random_state() {
    let script = "import slow, os\nprint('rank', os.environ['RANK'], 'attempt', os.environ['TRAINIT_ATTEMPT'], \
        os.environ['TORCHELASTIC_ERROR_FILE'][-14:], slow.is_ahead)\nprint('state', slow.seed, hash('a'))";
    let project = Project::new(&format!("{script}{FAIL_ONCE}"));
    let end = project.restart_once("--preload slow", 2, || ());
    end.assert_success().assert_lacks("cold");
    for (attempt, rank) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        end.assert_stdout_has(&format!(
            "rank {rank} attempt {attempt} error-{attempt}-{rank}.json True"
        ));
    }
    let states = end
        .stdout
        .lines()
        .filter_map(|line| line.split_once("state "))
        .flat_map(|it| it.1.split(' '));
    assert_eq!(std::collections::HashSet::<_>::from_iter(states).len(), 8, "{end}");
    assert_eq!(end.stdout.matches(":1] slow is imported").count(), 2, "{end}");
    // No attempt could follow the second.
    assert_eq!(fs::read_dir(project.0.path().join("imports")).unwrap().count(), 4);
}

#[test]
fn nothing_is_imported_for_an_attempt_that_has_begun() {
    // With this many, the next imports wait, and the first attempt fails before they begin.
    let ranks = std::thread::available_parallelism().unwrap().get() / 3 + 1;
    let script = "import slow, os, time\n\
        time.sleep(0.3)\nif os.environ['TRAINIT_ATTEMPT'] == '0': os._exit(1)\ntime.sleep(3)";
    let project = Project::new(script);
    let options = format!("--max-restarts 1 --nproc-per-node {ranks} --preload slow");
    let end = project.run(&format!("{options} -- python3 code/train.py"));
    end.assert_success();
    let imports = fs::read_dir(project.0.path().join("imports")).unwrap().count();
    assert!((ranks + 1..=2 * ranks).contains(&imports), "{imports} imports: {end}");
}

#[test]
fn the_first_attempt_imports_while_the_data_is_staged_and_gets_its_save() {
    let project = Project::new("import slow, sys\nprint(slow.is_ahead, sys.argv[1:])");
    project.write("saves/step-3/model.pt", "w");
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!(
        "--preload auto --data http://{}/set --checkpoint saves --flags-from-env TRAINIT_RESUME_FROM=--from -- python3 code/train.py",
        server.local_addr().unwrap()
    );
    let job = Process::spawn(&mut project.command(&line));
    job.wait_for("preload: imported slow, sys");
    assert_eq!(job.stdout(), "");
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            use std::io::{Read, Write};
            let _ = client.read(&mut [0; 4096]);
            let _ = client
                .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nConnection: close\r\n\r\nx");
        }
    });
    job.wait()
        .assert_success()
        .assert_stdout_has("True ['--from', '/")
        .assert_stdout_has("step-3']");
}

#[test]
fn what_would_differ_from_a_cold_start_makes_one() {
    let cases = [
        (
            "import os; seen = os.getenv('TORCHELASTIC_ERROR_FILE')",
            None,
            "was read when `other` was imported",
        ),
        ("import os; seen = os.environ.copy()", None, "`other` has kept a copy of the variables"),
        ("seen = 1", Some(("site-packages/other.py", "seen = 22")), "other.py has changed"),
        ("seen = 1", Some(("code/other.py", "seen = 22")), "code/other.py takes the place"),
    ];
    for (module, edit, why) in cases {
        let script = format!(
            "import other, slow\nprint('ahead', slow.is_ahead, other.seen == 22){FAIL_ONCE}"
        );
        let project = Project::new(&script).with("site-packages/other.py", module);
        let end = project.restart_once("--preload auto", 1, || {
            edit.iter().for_each(|it| project.write(it.0, it.1))
        });
        end.assert_success().assert_stderr_has("starting cold").assert_stderr_has(why);
        end.assert_stdout_has(if edit.is_some() {
            "ahead False True"
        } else {
            "ahead False False"
        });
    }
}

#[test]
fn imports_that_the_script_prepares_for_are_left_to_it() {
    let report = "\nimport slow, other\nprint(slow.is_ahead, other.seen)";
    for (preload, top, note) in [
        ("auto", "import os\nos.environ['X'] = 'set'", "auto stops at line 2"),
        ("auto", "import prepare", "auto stops at `prepare`"),
        ("slow,other", "import prepare", "whose line 1 changes the variables"),
        ("slow,other", "import os; os.environ['X'] = 'set'\nimport model", "left to the script"),
        (
            "slow,other",
            "import os\nos.environ.setdefault('X', 'set')",
            "whose line 2 changes the variables",
        ),
    ] {
        let project = Project::new(&format!("{top}{report}"));
        let project = project.with("site-packages/other.py", "import os; seen = os.getenv('X')");
        project.write("code/prepare.py", "import os; os.environ['X'] = 'set'");
        project.write("code/model.py", "import other, slow");
        let end = project.run(&format!("--preload {preload} -- python3 code/train.py"));
        end.assert_success().assert_stdout_has("False set").assert_stderr_has(note);
    }
}

#[test]
fn the_projects_own_modules_are_not_installed_for_being_on_the_path() {
    let project =
        Project::new("import os, state\nprint(state.is_ahead)").with("src/state.py", SLOW);
    let mut job = project.command("--preload auto -- python3 code/train.py");
    let end = run(job.env("PYTHONPATH", "src"));
    end.assert_success().assert_stdout_has("False").assert_stderr_has("auto stops at `state`");
}

#[test]
fn a_module_that_has_looked_at_every_variable_gets_the_real_rank() {
    let module = "import os; seen = {name.lower(): value for name, value in os.environ.items()}";
    let project = Project::new("import other\nprint('size', other.seen['world_size'])");
    project.write("site-packages/other.py", module);
    let port = crate::support::free_port();
    let line = format!(
        "--nnodes 1:3 --leader 127.0.0.1 --gang-port {port} --last-call 0s --preload auto -- python3 code/train.py"
    );
    project
        .run(&line)
        .assert_success()
        .assert_stdout_has("size 1")
        .assert_stderr_has("starting cold");
}

#[test]
fn an_import_that_kills_python_leaves_its_message() {
    let module = "import os, time; time.sleep(0.5); os.write(2, b'two runtimes\\n'); os._exit(3)";
    let project = Project::new("import other").with("site-packages/other.py", module);
    project
        .run("--preload auto -- python3 code/train.py")
        .assert_code(3)
        .assert_stderr_has("two runtimes");
}

#[test]
fn what_cannot_be_preloaded_runs_once_as_it_is_and_the_log_says_why() {
    let project =
        Project::new("import sys\nopen('runs', 'a').write('x')\nprint('slow' in sys.modules)");
    for (runs, (line, was_ahead, why)) in (1..).zip([
        ("missing,slow -- python3 code/train.py", "True", "No module named 'missing'"),
        ("slow -- python3 -I code/train.py", "False", "ignores PYTHONPATH"),
        ("slow -- python3 -S code/train.py", "False", "ignores PYTHONPATH"),
        ("slow -- sh -c 'python3 code/train.py'", "False", "is not `python SCRIPT`"),
        (
            "slow -- python3 -cexec(open(\\'code/train.py\\').read()) x",
            "False",
            "is not `python SCRIPT`",
        ),
    ]) {
        project
            .run(&format!("--preload {line}"))
            .assert_success()
            .assert_stdout_has(was_ahead)
            .assert_stderr_has(why);
        assert_eq!(fs::read(project.0.path().join("runs")).unwrap().len(), runs, "{line}");
    }
    project
        .run("--preload auto -- python3 absent.py")
        .assert_code(2)
        .assert_stderr_has("absent.py");
}

#[test]
fn a_stop_reaches_the_ranks_once_and_leaves_no_standby_behind() {
    let script = "import slow, signal, time\nsignal.signal(15, lambda *_: (print('saved'), exit(0)))\nprint('up')\ntime.sleep(600)";
    let project = Project::new(script);
    let job = Process::spawn(
        &mut project
            .command("--preload auto --max-restarts 1 --nproc-per-node 2 -- python3 code/train.py"),
    );
    job.wait_for_count("] up", 2);
    project.wait_for_imports(4);
    let family = job.descendants();
    job.signal(Signal::SIGTERM);
    assert_eq!(job.wait().assert_code(143).stdout.matches("saved").count(), 2);
    assert!(family.iter().all(|&pid| nix::sys::signal::kill(pid, None).is_err()));
}
