//! A stop reaches each handler once, and leaves it able to save.

mod once;
mod other_signals;
mod outliving;

use std::fs;
use std::process::Command;

use crate::Job;
use crate::support::{
    Finished, Process, Signal, path_with, repo, trainit, wait_until, write_program,
};

/// A job whose bash script can call `rank` (stop_rank.py) and `torchrun` (stop_launcher.py).
struct Stop {
    job: Job,
    nodes: Vec<Process>,
}

impl Stop {
    /// With no nodes it is a lone command.
    fn start(nodes: usize, options: &str, script: &str) -> Self {
        Self::start_with(nodes, options, script, |_| {})
    }

    fn start_with(
        nodes: usize,
        options: &str,
        script: &str,
        adjust: impl Fn(&mut Command),
    ) -> Self {
        let job = Job::new(nodes, options, script);
        let dir = job.dir.path();
        let program = |name: &str, source: &str| {
            let source = fs::read_to_string(repo("tests/gang").join(source)).unwrap();
            write_program(
                &dir.join("bin").join(name),
                format!("#!/usr/bin/env python3\n{source}"),
                0o755,
            );
        };
        program("rank", "stop_rank.py");
        ["torchrun", "accelerate", "deepspeed"]
            .iter()
            .for_each(|name| program(name, "stop_launcher.py"));
        // In a file, so that the plan sees nothing of what runs.
        fs::write(dir.join("job.sh"), "eval \"$SCRIPT\"").unwrap();
        let start = |rank| {
            let mut node = if nodes == 0 { trainit() } else { job.node(rank) };
            node.current_dir(dir).env("PATH", path_with(dir)).env("SCRIPT", script);
            adjust(&mut node);
            Process::spawn(node.args(["--", "bash", "job.sh"])).label(script)
        };
        let nodes = (0..nodes.max(1)).map(start).collect();
        Self { job, nodes }
    }

    /// The text of each file that a rank has left for this step.
    fn marks(&self, step: &str) -> Vec<String> {
        let files = fs::read_dir(&self.job.dir).unwrap().flatten();
        let own = files.filter(|file| file.file_name().to_string_lossy().starts_with(step));
        own.map(|file| fs::read_to_string(file.path()).unwrap()).collect()
    }

    #[track_caller]
    fn wait_for(&self, step: &str, count: usize) -> &Self {
        let has_ended = || self.nodes.iter().all(|node| !node.is_running());
        wait_until(step, || self.marks(step).len() >= count || has_ended());
        assert_eq!(self.marks(step).len(), count, "{step}");
        self
    }

    fn touch(&self, name: &str) -> &Self {
        fs::write(self.job.dir.path().join(name), "").unwrap();
        self
    }

    fn remove(&self, name: &str) -> &Self {
        fs::remove_file(self.job.dir.path().join(name)).unwrap();
        self
    }

    #[track_caller]
    fn signal_when_armed(&self, ranks: usize, signal: Signal) -> &Self {
        self.wait_for("armed", ranks).nodes.last().unwrap().signal(signal);
        self
    }

    /// Lets the ranks save, and checks that each does, after one signal.
    #[track_caller]
    fn all_save(&self, ranks: usize) -> Vec<Finished> {
        self.touch("go");
        let ended: Vec<_> = self.nodes.iter().map(Process::wait).collect();
        assert_eq!(self.marks("saved"), vec!["1"; ranks]);
        ended
    }

    /// Stops the job, and returns what it printed.
    #[track_caller]
    fn stop(&self, ranks: usize) -> String {
        self.signal_when_armed(ranks, Signal::SIGTERM).wait_for("told", ranks);
        self.all_save(ranks).iter().map(|node| node.stdout.as_str()).collect()
    }

    #[track_caller]
    fn stop_and_hear_all(&self, ranks: usize) {
        assert_eq!(self.stop(ranks).matches("last line").count(), ranks);
    }
}

/// A rank that never passes the signal on. Its child's `told` shows that the 10 s are over.
const CLOCK: &str = "NODE=clock rank keeps-it &";

/// A command that runs `rank` in a Python program, between these lines.
fn rank_between(before: &str, after: &str) -> String {
    let rank = "try: runpy.run_path(\"bin/rank\")\nexcept SystemExit: pass";
    format!("python3 -c 'import runpy\n{before}\n{rank}\n{after}'")
}

/// A rank with a Python child that it reaches only through a socket, and asks after saving.
fn rank_with_server() -> String {
    let start = r#"import socket, subprocess, sys
listener = socket.create_server(("127.0.0.1", 0))
serve = "import socket; socket.socket(fileno=0).accept()[0].send(b\"server is up\")"
subprocess.Popen([sys.executable, "-c", serve], stdin=listener)
address = listener.getsockname(); listener.close()"#;
    rank_between(start, "print(socket.create_connection(address).recv(99))")
}
