//! Sends a run's output from its files. The job never writes to the connection, so a slow or lost
//! one cannot block it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use super::run_dir::{OUTPUT_FILES, RunDir};
use super::session::{Session, hung_up};
use crate::base::error::{Context, Result};
use crate::fleet::protocol::{CHUNK, Reply, Stream, Until};

const DOING: &str = "cannot read the job's output";

pub fn send(
    run: &RunDir,
    id: &str,
    until: Until,
    last_lines: Option<usize>,
    session: &Session,
) -> Result<()> {
    let (spec, follow) = (run.spec_with_id(id)?, until != Until::Now);
    let mut sources = Vec::new();
    for (stream, name) in [Stream::Stdout, Stream::Stderr].into_iter().zip(OUTPUT_FILES) {
        let open = || {
            let mut file = File::open(run.join(name))?;
            let length = file.metadata()?.len();
            let start = last_lines.map_or(Ok(0), |count| start_of_last(count, &file, length))?;
            file.seek(SeekFrom::Start(start))?;
            io::Result::Ok(file.take(if follow { u64::MAX } else { length - start }))
        };
        sources.push((stream, open().or_infrastructure(DOING)?));
    }

    let mut announced = !follow;
    let (mut buffer, mut active) = (vec![0; CHUNK], Instant::now());
    while !session.hangup.is_cancelled() {
        // Asked before reading, so that nothing written before the end is missed.
        let is_over = !follow || !run.is_running();
        if !announced {
            let nodes = run.nodes();
            announced = nodes.iter().filter(|node| node.has_begun()).count() >= spec.tasks;
            if announced {
                session.reply(&Reply::Launched(nodes));
            }
            if announced && until == Until::Launch {
                return Ok(());
            }
        }
        let mut sent = false;
        for (stream, file) in &mut sources {
            if let length @ 1.. = file.read(&mut buffer).or_infrastructure(DOING)? {
                session.output(*stream, &buffer[..length]);
                sent = true;
            }
        }
        match (sent, is_over) {
            (true, _) => active = Instant::now(),
            (false, true) => return Ok(()),
            (false, false) => run.spec_with_id(id).and_then(|_| session.pause(active))?,
        }
    }
    Err(hung_up())
}

fn start_of_last(mut count: usize, file: &File, length: u64) -> io::Result<u64> {
    if count == 0 {
        return Ok(length);
    }
    let mut buffer = vec![0; CHUNK];
    // The last byte, if it is a line end, starts no line.
    let mut end = length.saturating_sub(1);
    while end > 0 {
        let start = end.saturating_sub(CHUNK as u64);
        let block = &mut buffer[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for position in memchr::memrchr_iter(b'\n', block) {
            count -= 1;
            if count == 0 {
                return Ok(start + position as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}
