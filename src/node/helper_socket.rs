//! The Unix socket at which the helpers that mpirun and sshd start talk to their node's supervisor.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::{Path, PathBuf};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::process::environment::Environment;
use crate::base::error::{Context, Error, Result};

/// Names the run directory to the helpers. Only its owner can enter it.
pub const VARIABLE: &str = "TRAINIT_NODE_DIR";

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Start the rank that mpirun placed here. The reply comes when the shim may exit.
    Rank { env: Environment, dir: OsString },
    /// How do I reach this host?
    Route { host: String },
    /// In which environment and folder does a remote command run?
    Login,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    RankSucceeded,
    Ssh {
        argv: Vec<OsString>,
    },
    /// From here on the socket carries the shell.
    Tunnel,
    UnknownHost,
    Login {
        env: Environment,
        dir: Option<OsString>,
    },
    Refused(String),
}

/// A socket's path is limited to about a hundred bytes, so it is reached through its folder's handle.
fn with_address<T>(run_dir: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(run_dir)?;
    act(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()).into())
}

pub fn open(run_dir: &Path) -> Result<UnixListener> {
    with_address(run_dir, UnixListener::bind)
        .or_infrastructure(format_args!("making a socket in {}", run_dir.display()))
}

pub fn run_dir_from_environment() -> Result<PathBuf> {
    let run_dir = std::env::var_os(VARIABLE).map(PathBuf::from);
    run_dir.ok_or_else(|| {
        Error::settings(format!("{VARIABLE} is not set: this is not part of a trainit job"))
    })
}

/// A helper's side. The supervisor's death closes the socket, which bounds the wait.
pub fn ask(
    run_dir: &Path,
    request: &Request,
    fd: Option<RawFd>,
) -> io::Result<(Reply, BlockingStream)> {
    let mut stream = with_address(run_dir, BlockingStream::connect)?;
    let (byte, control) =
        ([IoSlice::new(b" ")], fd.map(|_| ControlMessage::ScmRights(fd.as_slice())));
    sendmsg::<()>(stream.as_raw_fd(), &byte, control.as_slice(), MsgFlags::empty(), None)?;
    stream.write_all(&line(request))?;
    // Nothing follows a reply until the helper speaks again, so the buffer swallows nothing.
    let mut reply = String::new();
    io::BufReader::new(&stream).read_line(&mut reply)?;
    Ok((serde_json::from_str(&reply)?, stream))
}

pub async fn read_request(stream: &mut UnixStream) -> io::Result<(Request, Option<OwnedFd>)> {
    let fd = stream.async_io(Interest::READABLE, || receive_fd(stream.as_raw_fd())).await?;
    let mut request = String::new();
    BufReader::new(stream).read_line(&mut request).await?;
    Ok((serde_json::from_str(&request)?, fd))
}

pub async fn reply(stream: &mut UnixStream, reply: &Reply) {
    // A helper that has gone needs no answer.
    let _ = stream.write_all(&line(reply)).await;
}

pub fn caller(socket: &UnixStream) -> Option<Pid> {
    socket.peer_cred().ok()?.pid().map(Pid::from_raw)
}

fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

fn receive_fd(socket: RawFd) -> io::Result<Option<OwnedFd>> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut parts = [IoSliceMut::new(&mut byte)];
    let received = recvmsg::<()>(socket, &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let fd = received.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::ScmRights(fds) => fds.first().copied(),
        _ => None,
    });
    // SAFETY: the kernel has just made this descriptor, and nothing else holds it.
    Ok(fd.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}
