//! One process to start, and the system calls that start it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::process::Stdio;

use libc::F_SETFD;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use tokio::process::Child;

use super::environment::Environment;
use super::program::Program;
use crate::base::error::Result;
use crate::job::plan::{Job, Process};
use crate::os::init::open_files;
use crate::os::runner::detach;

#[derive(Default)]
pub struct Command {
    /// What logs call it.
    pub name: String,
    pub rank: Option<u32>,
    /// Its place on this node, if it is an attempt's command and no sidecar.
    pub local_rank: Option<u32>,
    /// It prepares the job, and is of no attempt even if it runs ahead of one.
    pub is_step: bool,
    pub argv: Vec<OsString>,
    pub env: Environment,
    /// Relative to the job's working directory.
    pub dir: Option<PathBuf>,
    /// The whole job is this process: it keeps stdin and the terminal.
    pub lone: bool,
    /// A descriptor that the process inherits, and the variable that tells it the number.
    pub inherits: Option<(&'static str, OwnedFd)>,
    pub cpus: Option<CpuSet>,
}

impl Command {
    pub fn of(process: &Process, job: &Job, env: Environment) -> Self {
        let local_rank = process.placement.map_or(0, |placement| placement.local_rank);
        Self {
            name: process.name.clone(),
            rank: process.placement.map(|placement| placement.rank),
            local_rank: (!process.sidecar).then_some(local_rank),
            argv: process.argv.clone(),
            env: env.with(&process.env),
            lone: job.is_lone() && !process.sidecar,
            ..Self::default()
        }
    }

    /// The same, without the descriptor that it inherits.
    pub fn like(&self) -> Self {
        let (name, argv, env) = (self.name.clone(), self.argv.clone(), self.env.clone());
        Self { name, argv, env, dir: self.dir.clone(), inherits: None, ..*self }
    }

    /// Blocks for as long as the volumes of its program and folder do. With no pipe for a stream,
    /// the process writes to ours.
    pub fn start(&self, stdout: Option<PipeWriter>, stderr: Option<PipeWriter>) -> Result<Child> {
        let name = self.argv.first().map_or(OsStr::new(""), OsString::as_os_str);
        let program = Program { name, env: &self.env, dir: self.dir.as_deref() };
        let start = |argv: &[OsString]| self.start_as(argv, &stdout, &stderr);
        // As a shell would, take a file with no `#!` line for a script.
        let as_script = |error: io::Error| {
            let is_unknown = error.raw_os_error() == Some(libc::ENOEXEC);
            let script = is_unknown.then(|| program.as_script()).flatten().ok_or(error)?;
            start(&[&["/bin/sh".into(), script.into()], &self.argv[1..]].concat())
        };
        start(&self.argv).or_else(as_script).map_err(|error| program.explain(&error))
    }

    fn start_as(
        &self,
        argv: &[OsString],
        stdout: &Option<PipeWriter>,
        stderr: &Option<PipeWriter>,
    ) -> io::Result<Child> {
        let mut process =
            tokio::process::Command::new(argv.first().ok_or(io::ErrorKind::NotFound)?);
        process.args(&argv[1..]).env_clear().envs(self.env.iter());
        process.stdin(if self.lone { Stdio::inherit() } else { Stdio::null() });
        if let Some(pipe) = stdout {
            process.stdout(pipe.try_clone()?);
        }
        if let Some(pipe) = stderr {
            process.stderr(pipe.try_clone()?);
        }
        if let Some(dir) = &self.dir {
            process.current_dir(dir);
        }
        match (has_terminal(), self.lone) {
            // Outside the foreground group it could not read its terminal.
            (true, true) => {}
            // With no terminal a prompt fails at once, where it would suspend the rank for good.
            (true, false) => _ = detach(process.as_std_mut()),
            (false, _) => _ = process.process_group(0),
        }
        if let Some((name, fd)) = &self.inherits {
            let fd = fd.as_raw_fd();
            process.env(name, fd.to_string());
            // SAFETY: the closure only makes a system call, on a descriptor that outlives the spawn.
            unsafe {
                process.pre_exec(move || Ok(Errno::result(libc::fcntl(fd, F_SETFD, 0)).map(drop)?))
            };
        }
        if let Some(cpus) = self.cpus {
            // SAFETY: the closure only makes a system call.
            unsafe { process.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)) };
        }
        open_files::restore_for(process.as_std_mut());
        process.spawn()
    }
}

pub fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

pub fn pid_of(child: &Child) -> Pid {
    // The id is absent only after a wait; no process has the largest one.
    Pid::from_raw(child.id().map_or(i32::MAX, |id| id as i32))
}
