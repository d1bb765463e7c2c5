//! What the operator's trainit and its agent on a host say to each other, inside one ssh session.
//! Users' text travels only here, so no shell ever parses it.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::identity::{Identity, Likeness, Listed};
use super::ports::Ports;
use crate::base::frame::{self, Header, garbled};
use crate::base::outcome::{Exit, Failure};
use crate::data;
use crate::job::settings::SetupStep;
pub use crate::job::settings::fleet::Exports;
use crate::record::{Node, Phase, Time};

/// `--binary` may be another release, so the agent states this before anything else.
pub const VERSION: u32 = 3;
/// Starts each line of the handshake, to tell it from whatever a login script prints.
pub const MARK: &str = "@trainit";
pub const CHUNK: usize = 64 * 1024;
const MAX_FRAME: usize = 64 * 1024 * 1024;

pub type Env = Vec<(String, String)>;

/// A `job` that is only text is a key, as in `Identity`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The operator is alive, and counts as gone if it says nothing for this long.
    Ping(Duration),
    /// Asks for those of the variables that the host would have after exporting `exports`.
    Variables {
        names: Vec<String>,
        exports: Exports,
        occasion: Occasion,
    },
    Provision(Provision),
    Delete(Deletion),
    Jobs,
    /// Asks whether the job's latest run was started from these files.
    Compare {
        job: String,
        likeness: Likeness,
    },
    Exec {
        argv: Vec<String>,
        env: Env,
    },
    Status {
        job: String,
    },
    /// Replaces the job's earlier run. With `run.fresh_folder`, a tar of the scripts follows.
    Stage {
        job: Identity,
        run: RunSpec,
        job_file: String,
    },
    Start {
        job: String,
        id: String,
        /// For `trainit run`. They may hold secrets, so the host stores them nowhere.
        args: Vec<String>,
        env: Env,
        attached: bool,
    },
    Logs {
        job: String,
        id: String,
        until: Until,
        last_lines: Option<usize>,
    },
    /// Passed on at once, even in the middle of `Logs`. It has no reply.
    Signal {
        job: String,
        id: String,
        kill: bool,
    },
    /// Ends all that is left of the run, and waits for that.
    Stop {
        job: String,
        kill: bool,
    },
    /// Asks for a tar of the record and the chosen files.
    Collect {
        job: String,
        id: String,
    },
    /// The operator has all it needs, so the working folder can go unless it holds more.
    Clean {
        job: String,
        id: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(Failure),
    /// What changed, for the table.
    Changes(Vec<String>),
    /// The same, and the phases in which there was work to do.
    Provisioned {
        changes: Vec<String>,
        phases: Vec<Phase>,
    },
    /// The host lacks the product at this position and waits for a tar of it.
    Wants(usize),
    Variables(Env),
    Exited(Exit),
    Jobs(Vec<Listed>),
    Alike(bool),
    Status(Option<Box<RunStatus>>),
    /// Every task on the host has started its processes.
    Launched(Vec<Node>),
    /// A tar follows.
    Archive,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Occasion {
    /// Fetch what is missing.
    Init,
    /// Also ask each source for changes.
    Update,
    /// As `Init`, but variables that another job file exported stay.
    Run,
}

/// How long to go on sending a run's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Until {
    Now,
    Launch,
    End,
}

/// The state that a host's folder should be in.
#[derive(Debug, Serialize, Deserialize)]
pub struct Provision {
    pub job: Identity,
    pub occasion: Occasion,
    pub data: Vec<data::Request>,
    pub products: Vec<Product>,
    pub setup: Vec<SetupStep>,
    /// For data sources and steps.
    pub env: Env,
    pub exports: Exports,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Deletion {
    pub job: Identity,
    /// The keys of the project's other jobs, where the host cannot tell whose they are.
    pub siblings: Vec<String>,
    /// Whether to remove what `init` recorded.
    pub setup: bool,
    /// Whether to remove the files that the job's runs left.
    pub runs: bool,
}

/// The files that a step on the operator's machine made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Product {
    pub name: String,
    pub digest: String,
    /// Where the files stay. With none, they exist only while `install` runs.
    pub dest: Option<PathBuf>,
    pub install: Option<String>,
    pub uninstall: Option<String>,
}

/// A run as one host sees it. It is stored there, so it holds no token and no flag.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunSpec {
    pub job: String,
    pub id: String,
    pub started: Time,
    pub tasks: usize,
    pub fresh_folder: bool,
    pub keep: bool,
    pub collect: Vec<String>,
    pub labels: IndexMap<String, String>,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    /// What the host did for this run before it began.
    #[serde(default)]
    pub preparation: Vec<Phase>,
    #[serde(default)]
    pub ports: Ports,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunStatus {
    pub run: RunSpec,
    pub state: RunState,
    pub collected: bool,
    /// Where it runs or ran.
    pub workdir: String,
    /// Where the files that were not collected have moved.
    pub kept: Option<String>,
    pub nodes: Vec<Node>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RunState {
    Running,
    Ended(End),
    /// It is not running and left no word, as after a reboot.
    Vanished,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub exit: Exit,
    pub ended_by: EndedBy,
    /// How long it ran.
    pub seconds: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EndedBy {
    Itself,
    Operator,
    TimeLimit,
    LostConnection,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq)]
pub enum Frame<M> {
    Message(M),
    Output(Stream, Vec<u8>),
    /// A piece of a tar. An empty one ends it.
    Data(Vec<u8>),
}

pub fn receive<M: DeserializeOwned>(from: &mut impl Read) -> io::Result<Frame<M>> {
    let mut header = Header::default();
    from.read_exact(&mut header)?;
    let (kind, mut payload) = frame::begin(header, MAX_FRAME)?;
    from.read_exact(&mut payload)?;
    match kind {
        b'M' => serde_json::from_slice(&payload).map(Frame::Message).map_err(|_| garbled()),
        b'1' => Ok(Frame::Output(Stream::Stdout, payload)),
        b'2' => Ok(Frame::Output(Stream::Stderr, payload)),
        b'D' => Ok(Frame::Data(payload)),
        _ => Err(garbled()),
    }
}

/// The sending end. Clones may be used from several threads; frames stay whole.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<Box<dyn Write + Send>>>);

impl Sender {
    pub fn new(to: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Box::new(to))))
    }

    pub fn message(&self, message: &impl Serialize) -> io::Result<()> {
        self.frame(b'M', &serde_json::to_vec(message)?)
    }

    pub fn output(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        self.frame(if stream == Stream::Stdout { b'1' } else { b'2' }, bytes)
    }

    /// Sends the tar that `fill` builds. If that fails, the other side must not use what it got:
    /// the end mark is withheld.
    pub fn archive(
        &self,
        fill: impl FnOnce(&mut tar::Builder<&mut dyn Write>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut pieces = io::BufWriter::with_capacity(CHUNK, Pieces(self));
        let mut builder = tar::Builder::new(&mut pieces as &mut dyn Write);
        fill(&mut builder)?;
        builder.into_inner()?.flush()?;
        self.frame(b'D', &[])
    }

    fn frame(&self, kind: u8, payload: &[u8]) -> io::Result<()> {
        self.0.lock().write_all(&frame::encode(kind, payload))
    }
}

struct Pieces<'a>(&'a Sender);

impl Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(CHUNK)];
        if !piece.is_empty() {
            self.0.frame(b'D', piece)?;
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Unpacks the tar whose pieces `next` yields. Nothing is written outside `dest`.
pub fn unpack(next: impl FnMut() -> io::Result<Vec<u8>>, dest: &std::path::Path) -> io::Result<()> {
    let mut pieces = Assembled { next, piece: io::Cursor::default(), ended: false };
    let unpacked = tar::Archive::new(&mut pieces).unpack(dest).map_err(with_causes);
    // Also after a failure, so that the next frame read is the next message.
    io::copy(&mut pieces, &mut io::sink())?;
    unpacked
}

/// `tar` names the file in one error and the reason, such as a full disk, in its source.
fn with_causes(error: io::Error) -> io::Error {
    let mut last: &dyn std::error::Error = &error;
    while let Some(source) = last.source() {
        last = source;
    }
    let (outer, inner) = (error.to_string(), last.to_string());
    if outer == inner { error } else { io::Error::new(error.kind(), format!("{outer}: {inner}")) }
}

struct Assembled<F> {
    next: F,
    piece: io::Cursor<Vec<u8>>,
    ended: bool,
}

impl<F: FnMut() -> io::Result<Vec<u8>>> Read for Assembled<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.ended && self.piece.position() == self.piece.get_ref().len() as u64 {
            // After an error there is nothing more to wait for.
            self.ended = true;
            self.piece = io::Cursor::new((self.next)()?);
            self.ended = self.piece.get_ref().is_empty();
        }
        self.piece.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_text_is_refused_before_anything_is_allocated() {
        let error = receive::<Reply>(&mut &b"Welcome to the cluster\n"[..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
