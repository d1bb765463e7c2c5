//! One Python process that has been started ahead of its attempt.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, IoSlice, PipeWriter};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Child;

use crate::job::programs::PythonCall;
use crate::job::settings::value::Preload;
use crate::node::process::command::{Command, pid_of};
use crate::node::process::environment::Environment;
use crate::node::process::off_loop;
use crate::node::process::stop::Tree;
use crate::os::runner;

const ORDER: &str = "__TRAINIT_PRELOAD";
const SOCKET: &str = "__TRAINIT_PRELOAD_FD";
const PROBE_DEADLINE: Duration = Duration::from_secs(30);

/// The loader, Python or a native library reads these at its start, where nobody can watch.
const READ_AT_START: [&str; 14] = [
    "LD_",
    "PYTHON",
    "GLIBC_",
    "MALLOC_",
    "LANG",
    "LC_",
    "TZ",
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "OPENBLAS_",
    "TORCH_CPP_",
    "TF_CPP_",
];

pub struct Standby {
    /// Taken when it becomes a rank.
    child: Option<Child>,
    socket: Option<OwnedWriteHalf>,
    /// What the rank was expected to be.
    expected: Command,
    call: PythonCall,
    tree: Rc<Tree>,
}

/// Each byte as one character, since arguments and variables need not be UTF-8.
fn raw(text: impl AsRef<OsStr>) -> String {
    text.as_ref().as_encoded_bytes().iter().copied().map(char::from).collect()
}

fn with_hook(env: &Environment, hook_dir: &Path, order: String) -> Environment {
    let mut env = env.clone();
    env.prepend("PYTHONPATH", hook_dir);
    env.set(ORDER, order);
    env
}

/// Whether this Python runs the hook. One that does not would run the script before its time.
pub async fn runs_hook(expected: &Command, call: PythonCall, hook_dir: &Path) -> io::Result<bool> {
    let env = with_hook(&expected.env, hook_dir, "probe".into());
    let mut probe = runner::command(&expected.argv[0], env.iter());
    probe.args(&expected.argv[1..call.target]).arg("__trainit_no_such_script");
    expected.dir.iter().for_each(|dir| _ = probe.current_dir(dir));
    Ok(off_loop::helper_output(probe, PROBE_DEADLINE).await?.status.success())
}

impl Standby {
    /// Also returns what it says, which is lines of JSON.
    pub async fn start(
        expected: Command,
        call: PythonCall,
        wanted: &Preload,
        skip: &BTreeSet<String>,
        hook_dir: &Path,
        printed: &[PathBuf; 2],
        tree: Rc<Tree>,
    ) -> io::Result<(Self, OwnedReadHalf)> {
        let order = json!({
            "auto": wanted.auto, "modules": wanted.modules, "skip": skip,
            "printed": printed.each_ref().map(raw),
            "argv": Vec::from_iter(expected.argv.iter().map(raw)),
            "target": call.target, "is_module": call.is_module,
            "path": expected.env.get("PYTHONPATH").map(raw),
        });
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (news, socket) = UnixStream::from_std(ours)?.into_split();
        let env = with_hook(&expected.env, hook_dir, order.to_string());
        let command = Command { env, inherits: Some((SOCKET, theirs.into())), ..expected.like() };
        let started = off_loop::run(move || command.start(None, None)).await?;
        let child = started.map_err(|error| io::Error::other(error.message))?;
        tree.set_apart(pid_of(&child), true);
        Ok((Self { child: Some(child), socket: Some(socket), expected, call, tree }, news))
    }

    /// Makes it the process of `command`, or says why it cannot be that.
    pub fn hand_over(
        mut self,
        command: &Command,
        [stdout, stderr]: [&Option<PipeWriter>; 2],
    ) -> Result<Child, String> {
        let changed = changed_names(&self.expected.env, &command.env);
        if let Some(why) = self.obstacle(command, &changed) {
            return Err(why);
        }
        let dir = std::path::absolute(command.dir.as_deref().unwrap_or(".".as_ref()));
        let attempt = json!({
            "argv": Vec::from_iter(command.argv.iter().map(raw)),
            "env": Vec::from_iter(command.env.iter().map(|(name, value)| [raw(name), raw(value)])),
            "changed": Vec::from_iter(changed.iter().map(raw)),
            "dir": raw(dir.map_err(|error| error.to_string())?),
        });
        let own = |pipe: &Option<PipeWriter>, ours| pipe.as_ref().map_or(ours, AsRawFd::as_raw_fd);
        let streams = [own(stdout, libc::STDOUT_FILENO), own(stderr, libc::STDERR_FILENO)];
        let gone = || "the process that had imported them has ended".to_owned();
        let mut socket = self.socket.take().ok_or_else(gone)?;
        let (byte, control) = ([IoSlice::new(b" ")], [ControlMessage::ScmRights(&streams)]);
        sendmsg::<()>(socket.as_ref().as_raw_fd(), &byte, &control, MsgFlags::MSG_NOSIGNAL, None)
            .map_err(|_| gone())?;
        // It reads the rest once it has imported. If it dies first, the rank has failed.
        let line = format!("{attempt}\n");
        tokio::task::spawn_local(async move { socket.write_all(line.as_bytes()).await });
        let child = self.child.take().ok_or_else(gone)?;
        self.tree.set_apart(pid_of(&child), false);
        Ok(child)
    }

    fn obstacle(&self, command: &Command, changed: &[OsString]) -> Option<String> {
        let start = ..=self.call.target;
        let mut names = changed.iter().map(|name| name.to_string_lossy());
        let early = names.find(|name| READ_AT_START.iter().any(|start| name.starts_with(start)));
        match () {
            () if command.argv.get(start) != self.expected.argv.get(start) => {
                Some("the script or Python's own options have changed".into())
            }
            () if command.inherits.is_some() => Some("this MPI hands each rank a socket".into()),
            () if command.cpus != self.expected.cpus => Some("mpirun has bound the rank".into()),
            () => early.map(|name| format!("{name} has changed, which Python reads at its start")),
        }
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            self.tree.set_apart(pid_of(child), false);
            // It may have ended by itself.
            let _ = child.start_kill();
        }
    }
}

fn changed_names(before: &Environment, now: &Environment) -> Vec<OsString> {
    let names = BTreeSet::from_iter(before.iter().chain(now.iter()).map(|(name, _)| name));
    names.into_iter().filter(|name| before.get(name) != now.get(name)).cloned().collect()
}
