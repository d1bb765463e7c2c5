//! Keeps a saver's pipes open, so that it can still print if their reader goes.
//!
//! A reader with a handler of its own has to be signalled, as it may be a rank. And some are
//! ended by others, as by `kill 0`.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use super::scan::Scan;
use super::state::States;
use super::streams::{Channel, Streams};
use crate::os::init::tree::Entry;

/// A writer that goes beyond this is a source of data, which may end only when its pipe breaks.
const MAX_BYTES: usize = 16 << 20;
/// So is one that goes on this long, if its stderr goes elsewhere.
const SOURCE_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SparePipes {
    spares: HashMap<Channel, Spare>,
}

/// Our own reading end of a pipe. It is read only once the job's readers have gone.
struct Spare {
    end: File,
    is_log: bool,
}

impl SparePipes {
    pub fn open_for_savers(&mut self, scan: &Scan, states: &States) {
        for saver in scan.workers().filter(|entry| states[entry].catches) {
            self.open_for(saver, scan, states);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.spares.is_empty()
    }

    fn open_for(&mut self, writer: &Entry, scan: &Scan, states: &States) {
        let is_read = |pipe: &&Channel| {
            pipe.is_pipe() && scan.all().any(|it| states[it].streams.reads.contains_key(pipe))
        };
        let Streams { stdout, stderr, .. } = &states[writer].streams;
        let [stdout, stderr] = [stdout, stderr].map(|pipe| pipe.as_ref().filter(is_read));
        for (fd, pipe) in [(libc::STDOUT_FILENO, stdout), (libc::STDERR_FILENO, stderr)] {
            let Some(pipe) = pipe.filter(|pipe| !self.spares.contains_key(pipe)) else { continue };
            // The writer may have ended, and then needs none.
            if let Ok(end) = writer.inspect(|folder| File::open(folder.join(format!("fd/{fd}")))) {
                self.spares.insert(pipe.clone(), Spare { end, is_log: stderr.is_some() });
            }
        }
    }

    /// Starts to drain each pipe that has lost its last reader.
    pub fn drain_abandoned(&mut self, scan: &Scan, states: &States) {
        let is_read = |pipe: &Channel| {
            scan.all().any(|reader| {
                states[reader].streams.reads.get(pipe).is_some_and(|&fd| pipe.is_held(reader, fd))
            })
        };
        for (_, spare) in self.spares.extract_if(|pipe, _| !is_read(pipe)) {
            // Without a thread the pipe breaks, as it would have anyway.
            let _ = std::thread::Builder::new().name("drain".into()).spawn(|| spare.drain());
        }
    }
}

impl Spare {
    /// Returns when the last writer ends, at the latest.
    fn drain(mut self) {
        let (began, mut buffer, mut lost) = (Instant::now(), [0; 1 << 16], 0);
        while let Ok(count @ 1..) = self.end.read(&mut buffer) {
            lost += count;
            if lost > MAX_BYTES || !self.is_log && began.elapsed() > SOURCE_DEADLINE {
                return;
            }
        }
        if lost > 0 && self.is_log {
            tracing::warn!("{lost} bytes of output were lost, as their reader had ended");
        }
    }
}
