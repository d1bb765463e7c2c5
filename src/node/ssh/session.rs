//! The built-in remote shell: a command and its three streams, framed on one connection.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;

use crate::base::error::Context;
use crate::base::frame::{self, Header};
use crate::base::outcome::Exit;
use crate::node::process::command::pid_of;
use crate::node::process::environment::Environment;
use crate::node::process::stop::Tree;

/// The kernel's limit on one argument is far below this.
const MAX_FRAME_BYTES: usize = 4 << 20;

/// An empty payload ends its stream.
pub mod tag {
    pub const STDIN: u8 = 0;
    pub const STDOUT: u8 = 1;
    pub const STDERR: u8 = 2;
    pub const COMMAND: u8 = 3;
    pub const EXIT: u8 = 4;
}

pub async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let mut header = Header::default();
    stream.read_exact(&mut header).await?;
    let (tag, mut payload) = frame::begin(header, MAX_FRAME_BYTES)?;
    stream.read_exact(&mut payload).await?;
    Ok((tag, payload))
}

pub async fn write_frame(
    stream: &Mutex<impl AsyncWrite + Unpin>,
    tag: u8,
    payload: &[u8],
) -> io::Result<()> {
    let mut stream = stream.lock().await;
    stream.write_all(&frame::encode(tag, payload)).await?;
    stream.flush().await
}

pub async fn send_stream(
    mut source: impl AsyncRead + Unpin,
    tag: u8,
    stream: &Mutex<impl AsyncWrite + Unpin>,
) -> io::Result<()> {
    let mut buffer = vec![0; 32 << 10];
    loop {
        // A source that cannot be read has ended.
        let length = source.read(&mut buffer).await.unwrap_or(0);
        write_frame(stream, tag, &buffer[..length]).await?;
        if length == 0 {
            return Ok(());
        }
    }
}

/// The process for a remote command, whose words are meant for a shell.
pub fn shell(command: &OsStr, env: &Environment, dir: Option<&Path>) -> std::process::Command {
    // Tools that use ssh assume the usual login shell.
    let mut shell =
        std::process::Command::new(env.programs("bash").next().unwrap_or("/bin/sh".into()));
    crate::os::init::open_files::restore_for(&mut shell);
    shell.arg("-c").arg(command).env_clear().envs(env.iter());
    if let Some(dir) = dir {
        shell.current_dir(dir);
    }
    shell
}

/// Runs the command that arrives on `stream`, and tells `started` its process id.
pub async fn serve(
    stream: impl AsyncRead + AsyncWrite,
    env: &Environment,
    dir: Option<&Path>,
    tree: &Tree,
    started: impl FnOnce(Pid),
) -> io::Result<()> {
    let (mut reader, writer) = tokio::io::split(stream);
    let writer = Mutex::new(writer);
    let (tag::COMMAND, command) = read_frame(&mut reader).await? else {
        return Err(frame::garbled());
    };
    let (env, dir) = (env.clone(), dir.map(Path::to_owned));
    let start = move || {
        let mut shell = shell(OsStr::from_bytes(&command), &env, dir.as_deref());
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        tokio::process::Command::from(shell).spawn().or_infrastructure("starting a shell")
    };
    let mut child = tree.starts.run(start).await.map_err(io::Error::other)?;
    started(pid_of(&child));
    let (mut stdin, Some(stdout), Some(stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err(io::ErrorKind::BrokenPipe.into());
    };
    let input = async {
        while let Ok((_, bytes)) = read_frame(&mut reader).await {
            let Some(pipe) = &mut stdin else { continue };
            if bytes.is_empty() || pipe.write_all(&bytes).await.is_err() {
                stdin = None;
            }
        }
    };
    let output = async {
        tokio::try_join!(
            send_stream(stdout, tag::STDOUT, &writer),
            send_stream(stderr, tag::STDERR, &writer)
        )?;
        write_frame(&writer, tag::EXIT, &[Exit::from(child.wait().await?).code()]).await?;
        // Closing with input unread would reset the connection and could lose the exit code.
        std::future::pending().await
    };
    tokio::select! {
        () = input => Ok(()),
        failed = output => failed,
    }
}
