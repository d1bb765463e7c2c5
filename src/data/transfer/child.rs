//! Runs another program so that it ends with the transfer and never waits for a keyboard.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::process::ChildStdout;
use tokio_util::task::AbortOnDropHandle;

use super::retry::within;
use crate::base::error::{Context, Error};
use crate::data::fault::{Fallible, Fault};
use crate::os::host::Facts;
use crate::os::runner::{self, Group};

/// `hadoop` has a line to say about each of a thousand paths.
const KEPT_STDERR: usize = 1 << 20;

pub fn command(program: impl AsRef<OsStr>, facts: &Facts) -> Command {
    runner::command(program, facts.heritable_env())
}

pub struct Child {
    process: tokio::process::Child,
    /// `None` once the program has been waited for.
    group: Option<Group>,
    stdout: ChildStdout,
    stderr: Arc<Mutex<Stderr>>,
    listener: AbortOnDropHandle<()>,
    silence: Duration,
}

struct Stderr {
    tail: Vec<u8>,
    last_heard: Instant,
}

impl Child {
    /// The program may go without writing to either stream for `silence`.
    pub fn spawn(command: Command, silence: Duration) -> Fallible<Self> {
        let program = command.get_program().display().to_string();
        let (mut process, group) =
            runner::spawn(command).or_infrastructure(format!("cannot run {program}"))?;
        let (stdout, mut errors) = (process.stdout.take().zip(process.stderr.take()))
            .ok_or_else(|| Error::infrastructure(format!("cannot read from {program}")))?;
        let stderr = Arc::new(Mutex::new(Stderr { tail: Vec::new(), last_heard: Instant::now() }));
        let heard = stderr.clone();
        let listener = tokio::spawn(async move {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = errors.read(&mut buffer).await {
                let mut heard = heard.lock();
                heard.last_heard = Instant::now();
                heard.tail.extend_from_slice(&buffer[..length]);
                let excess = heard.tail.len().saturating_sub(KEPT_STDERR);
                heard.tail.drain(..excess);
            }
        });
        let listener = AbortOnDropHandle::new(listener);
        Ok(Self { process, group: Some(group), stdout, stderr, listener, silence })
    }

    /// The next output, or `None` once the program has succeeded. If it fails, `judge` gets its stderr.
    pub async fn next(&mut self, judge: impl FnOnce(&str) -> Fault) -> Fallible<Option<Bytes>> {
        let mut buffer = BytesMut::with_capacity(64 << 10);
        let length = loop {
            match within(self.silence, self.stdout.read_buf(&mut buffer)).await {
                Err(_) if self.stderr.lock().last_heard.elapsed() < self.silence => {}
                read => break read?.or_infrastructure("cannot read a program's output")?,
            }
        };
        if length > 0 {
            return Ok(Some(buffer.freeze()));
        }
        let status = within(self.silence, self.process.wait()).await?;
        let status = status.or_infrastructure("cannot wait for a program")?;
        self.group.take().into_iter().for_each(Group::has_ended);
        if status.success() {
            return Ok(None);
        }
        // A process that it left behind may hold the pipe open.
        let _ = within(Duration::from_secs(1), &mut self.listener).await;
        let stderr = String::from_utf8_lossy(&self.stderr.lock().tail).into_owned();
        Err(judge(&if stderr.trim().is_empty() { status.to_string() } else { stderr }))
    }

    pub async fn output(mut self, judge: impl Fn(&str) -> Fault) -> Fallible<Vec<u8>> {
        let mut output = Vec::new();
        while let Some(bytes) = self.next(&judge).await? {
            output.extend_from_slice(&bytes);
        }
        Ok(output)
    }
}
