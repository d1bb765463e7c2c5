//! Starts one process, with its output wired to the logs, and says how it ended.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::{AccessFlags, Pid, access, setsid};
use serde_json::{Map, Value};

use super::diagnose::Resources;
use super::environment::Environment;
use super::program::Program;
use super::stop::Tree;
use super::watched::{Entry, Watched};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Cause, Exit, Failure};
use crate::job::plan::{Job, LogPrefix};
use crate::job::settings::LogFormat;
use crate::node::logs::volume::{Errand, FIRST_ANSWER};
use crate::node::logs::{Activity, LogFile, Pump, Stream, Style, Tail};
use crate::node::telemetry::Monitor;
use crate::os::init::open_files;

#[derive(Default)]
pub struct Command {
    /// What logs call it.
    pub name: String,
    pub rank: Option<u32>,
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

pub struct Spawner {
    job: Rc<Job>,
    /// What messages call this node.
    pub label: String,
    pub tree: Rc<Tree>,
    pub activity: Activity,
    pub monitor: Option<Monitor>,
    pub watched: RefCell<Watched>,
}

pub struct Child {
    process: tokio::process::Child,
    pub pid: Pid,
    entry: Rc<Entry>,
    stderr: Option<Tail>,
    resources: Resources,
    host: String,
    on_exit: Option<Box<dyn Fn(Exit)>>,
}

impl Spawner {
    pub fn new(job: Rc<Job>, label: String, tree: Rc<Tree>, monitor: Option<Monitor>) -> Self {
        Self {
            job,
            label,
            tree,
            activity: Activity::default(),
            watched: RefCell::default(),
            monitor,
        }
    }

    /// A folder that refuses is a mistake in the settings. One that is slow to answer may recover.
    pub async fn check_log_dir(&self) -> Result<()> {
        let Some(dir) = self.job.logs.dir.as_ref().filter(|dir| self.record_around(dir).is_none())
        else {
            return Ok(());
        };
        let own = dir.clone();
        let check = Errand::start(move || {
            fs::create_dir_all(&own)?;
            io::Result::Ok(access(&own, AccessFlags::W_OK | AccessFlags::X_OK)?)
        });
        let answer = check.within(FIRST_ANSWER).await.unwrap_or_else(|error| {
            tracing::warn!("going on without waiting for {}: {error}", dir.display());
            Ok(())
        });
        answer.map_err(|error| {
            Error::settings(format!("cannot write in {}: {error}", dir.display()))
                .hint("point --log-dir at a writable folder")
        })
    }

    pub fn spawn(&self, mut command: Command) -> Result<Child> {
        let dir = self.job.workdir.iter().chain(&command.dir).collect::<PathBuf>();
        let dir = Some(dir).filter(|dir| dir != Path::new(""));
        let activity = self.activity.part();
        let (stdout, _) = self.wire(&command, Stream::Stdout, &activity)?;
        let (stderr, tail) = self.wire(&command, Stream::Stderr, &activity)?;
        if stdout.is_some() {
            // On a pipe Python would hold its output back, and lose it in a crash.
            command.env.default_to("PYTHONUNBUFFERED", "1");
        }
        let has_terminal = has_terminal();
        let start = |argv: &[OsString]| {
            let mut process =
                tokio::process::Command::new(argv.first().ok_or(io::ErrorKind::NotFound)?);
            process.args(&argv[1..]).env_clear().envs(command.env.iter());
            process.stdin(if command.lone { Stdio::inherit() } else { Stdio::null() });
            if let Some(pipe) = &stdout {
                process.stdout(pipe.try_clone()?);
            }
            if let Some(pipe) = &stderr {
                process.stderr(pipe.try_clone()?);
            }
            if let Some(dir) = &dir {
                process.current_dir(dir);
            }
            match (has_terminal, command.lone) {
                // Outside the foreground group it could not read its terminal.
                (true, true) => {}
                // With no terminal a prompt fails at once, where it would suspend the rank for good.
                // SAFETY: the closure only makes a system call.
                (true, false) => _ = unsafe { process.pre_exec(|| Ok(setsid().map(drop)?)) },
                (false, _) => _ = process.process_group(0),
            }
            pass_on_placement(&mut process, &command);
            open_files::restore_for(process.as_std_mut());
            process.spawn()
        };
        let resources = Resources::before_start(self.job.clone(), dir.as_deref());
        let name = command.argv.first().map_or(OsStr::new(""), OsString::as_os_str);
        let program = Program { name, env: &command.env, dir: dir.as_deref() };
        let started = match start(&command.argv) {
            // As a shell would, take a file with no `#!` line for a script.
            Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => {
                match program.as_script() {
                    Some(script) => {
                        start(&[&["/bin/sh".into(), script.into()], &command.argv[1..]].concat())
                    }
                    None => Err(error),
                }
            }
            started => started,
        };
        let process = started.map_err(|error| program.explain(&error))?;
        let pid = pid_of(&process);
        self.tree.adopt(pid);
        let note =
            |monitor: &Monitor| monitor.started(&command.name, &command.argv, pid.as_raw() as u32);
        let on_exit = self.monitor.as_ref().map(note);
        let entry =
            Entry { name: command.name, rank: command.rank, pid, activity, exit: None.into() };
        let entry = self.watched.borrow_mut().add(entry);
        Ok(Child {
            process,
            pid,
            entry,
            stderr: tail,
            resources,
            host: self.label.clone(),
            on_exit,
        })
    }

    /// No pipe means that the process writes to our own stream.
    fn wire(
        &self,
        command: &Command,
        stream: Stream,
        activity: &Activity,
    ) -> Result<(Option<io::PipeWriter>, Option<Tail>)> {
        let job = &self.job;
        let style = self.style(command, stream);
        // A platform is told why the job failed, and that takes the end of stderr.
        let wants_tail = stream == Stream::Stderr
            && job.cluster.platform.is_some()
            && !io::stderr().is_terminal();
        let observer = self.monitor.as_ref().and_then(|monitor| monitor.observer(&command.name));
        let watched =
            job.logs.dir.is_some() || job.limits.stall_timeout.is_some() || observer.is_some();
        if matches!(style, Style::Raw) && !wants_tail && !watched {
            return Ok((None, None));
        }
        let file =
            job.logs.dir.as_deref().map(|dir| self.open_log(dir, command, stream)).transpose()?;
        let pump = Pump { stream, style, file, activity: activity.clone(), observer };
        let (pipe, tail) = pump.start().or_infrastructure("starting a log pipe")?;
        Ok((Some(pipe), Some(tail)))
    }

    fn open_log(&self, dir: &Path, command: &Command, stream: Stream) -> Result<LogFile> {
        let name = command.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let kind = if command.rank.is_some() { "rank-" } else { "" };
        let path = dir.join(format!("{kind}{name}.{}.log", stream.name()));
        self.monitor.iter().for_each(|monitor| monitor.logs_to(&path));
        let record = self.record_around(dir).cloned();
        LogFile::open(&path, move || record.iter().for_each(Monitor::wait_for_folder))
            .or_infrastructure("starting a log file's thread")
    }

    fn record_around(&self, dir: &Path) -> Option<&Monitor> {
        self.monitor.as_ref().filter(|monitor| monitor.holds(dir))
    }

    fn style(&self, command: &Command, stream: Stream) -> Style {
        let (logs, host, name) = (&self.job.logs, &self.job.node_name, &command.name);
        if logs.ranks.as_ref().zip(command.rank).is_some_and(|(shown, rank)| !shown.contains(&rank))
        {
            return Style::Hidden;
        }
        if logs.format == LogFormat::Json {
            let mut fields = Map::new();
            fields.insert("host".into(), host.as_str().into());
            fields.insert("process".into(), name.as_str().into());
            fields.extend(command.rank.map(|rank| ("rank".into(), Value::from(rank))));
            fields.insert("stream".into(), stream.name().into());
            return Style::Json(fields);
        }
        match (logs.prefix, command.rank) {
            (LogPrefix::MpiTag, Some(rank)) => {
                Style::Prefixed(format!("[1,mpirank:{rank},{host}]<{}>:", stream.name()))
            }
            (LogPrefix::Auto | LogPrefix::Off, _) if self.job.is_lone() => Style::Raw,
            (LogPrefix::Off, _) => Style::Plain,
            _ => Style::Prefixed(format!("[{host}:{name}] ")),
        }
    }
}

impl Child {
    pub async fn wait(&mut self) -> Exit {
        // Nothing else reaps our children, so waiting cannot fail; if it did, that is no success.
        let exit = self.process.wait().await.map_or(Exit::Code(1), Exit::from);
        self.on_exit.iter().for_each(|note| note(exit));
        self.entry.exit.set(Some(exit));
        exit
    }

    /// The report for a child that ended as `exit`; `who` is the subject of its sentence.
    pub async fn failure(&self, who: &str, exit: Exit, cause: Cause) -> Failure {
        let mut failure =
            Failure::new(cause, format!("{who} on {} {exit}", self.host)).on(&self.host);
        if let Some(stderr) = &self.stderr {
            failure.stderr_tail = stderr.lines().await;
        }
        self.resources.explain(exit, &mut failure).await;
        failure
    }
}

pub fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

pub fn pid_of(child: &tokio::process::Child) -> Pid {
    // The id is absent only after a wait; no process has the largest one.
    Pid::from_raw(child.id().map_or(i32::MAX, |id| id as i32))
}

/// Hands on what mpirun gave the rank's shim besides variables.
fn pass_on_placement(process: &mut tokio::process::Command, command: &Command) {
    let (fd, cpus) = (command.inherits.as_ref().map(|(_, fd)| fd.as_raw_fd()), command.cpus);
    process.envs(command.inherits.iter().map(|(name, fd)| (name, fd.as_raw_fd().to_string())));
    if fd.is_none() && cpus.is_none() {
        return;
    }
    // SAFETY: the closure only makes system calls, on a descriptor that outlives the spawn.
    unsafe {
        process.pre_exec(move || {
            if fd.is_some_and(|fd| libc::fcntl(fd, libc::F_SETFD, 0) != 0) {
                return Err(io::Error::last_os_error());
            }
            Ok(cpus.map_or(Ok(()), |cpus| sched_setaffinity(Pid::from_raw(0), &cpus))?)
        });
    }
}
