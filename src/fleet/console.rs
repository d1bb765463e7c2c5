//! Shows one host's output on the operator's terminal, in whole lines.

use std::io::{self, Write};

use super::protocol::{CHUNK, Stream};

pub struct Console {
    prefix: String,
    pub style: Style,
    /// The unfinished line of stdout and of stderr.
    pending: [Vec<u8>; 2],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Each line names the host.
    Named,
    /// The ranks' lines name their host already, so only trainit's own messages need it.
    Job,
    /// No other host shares the terminal, so bytes pass as they come.
    Alone,
}

impl Console {
    pub fn of(host: &str) -> Self {
        Self { prefix: format!("[{host}] "), style: Style::Named, pending: Default::default() }
    }

    pub fn show(&mut self, stream: Stream, bytes: &[u8]) {
        if self.style == Style::Alone {
            return write(stream, bytes);
        }
        let mut text = std::mem::take(&mut self.pending[stream as usize]);
        text.extend_from_slice(bytes);
        let whole = memchr::memrchr2(b'\n', b'\r', &text).map_or(0, |last| last + 1);
        // An endless line is shown in pieces.
        let whole = if text.len() - whole > 16 * CHUNK { text.len() } else { whole };
        self.pending[stream as usize] = text.split_off(whole);

        let mut shown = Vec::with_capacity(text.len());
        for line in text.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let is_own = stream == Stream::Stderr && line.starts_with(b"trainit");
            let ends_a_crlf = line == b"\n" && shown.ends_with(b"\r");
            if (self.style == Style::Named || is_own) && !ends_a_crlf {
                shown.extend_from_slice(self.prefix.as_bytes());
            }
            shown.extend_from_slice(line);
        }
        write(stream, &shown);
    }

    /// Ends the lines that the host left open.
    pub fn finish(&mut self) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            if !self.pending[stream as usize].is_empty() {
                self.show(stream, b"\n");
            }
        }
    }
}

pub fn print(text: &str) {
    write(Stream::Stdout, text.as_bytes());
}

/// A reader that has gone, such as `head`, is no reason to abandon the hosts.
fn write(stream: Stream, bytes: &[u8]) {
    // Both streams usually go to one terminal or pipe, so one lock keeps all lines whole.
    let mut stdout = io::stdout().lock();
    let _ = match stream {
        Stream::Stdout => stdout.write_all(bytes).and_then(|()| stdout.flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    };
}
