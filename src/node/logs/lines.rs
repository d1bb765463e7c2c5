//! Cuts a byte stream into lines and formats them for the console.

use std::time::Duration;

/// A longer line is cut, which bounds memory when a program never ends one.
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Debug, Clone)]
pub enum Style {
    /// Bytes pass as they come: for a stream that nothing else writes to.
    Raw,
    /// Unchanged, but a line at a time.
    Plain,
    Prefixed(String),
    /// One object a line, with these fields besides `time` and `message`.
    Json(serde_json::Map<String, serde_json::Value>),
    Hidden,
}

/// Holds back the unfinished end of a stream. A carriage return ends a line too.
#[derive(Default)]
pub(super) struct Splitter {
    unfinished: Vec<u8>,
    /// A carriage return has ended a line, so a newline that follows ends none.
    after_return: bool,
    /// The last read was whole blocks, as when a program's own buffer fills in mid-line.
    after_block: bool,
}

impl Splitter {
    /// Calls `emit` with a run of whole lines, if `bytes` completes any.
    pub(super) fn feed(&mut self, bytes: &[u8], mut emit: impl FnMut(&[u8], bool)) {
        self.after_block = bytes.len().is_multiple_of(4096);
        let end = memchr::memrchr2(b'\n', b'\r', bytes).map_or(0, |last| last + 1);
        let (whole, rest) = bytes.split_at(end);
        if !whole.is_empty() {
            let after_return = match whole.iter().rfind(|&&byte| byte != b'\r') {
                Some(&last) => last != b'\n',
                None => self.after_return || !self.unfinished.is_empty(),
            };
            if self.unfinished.is_empty() {
                emit(whole, self.after_return);
            } else {
                self.unfinished.extend_from_slice(whole);
                emit(&self.unfinished, self.after_return);
                self.unfinished.clear();
            }
            self.after_return = after_return;
        }
        self.unfinished.extend_from_slice(rest);
        if self.unfinished.len() > MAX_LINE_BYTES {
            self.flush(emit);
        }
    }

    /// How long to wait for the rest of the current line. A progress bar never ends its line.
    pub(super) fn timeout(&self) -> Option<Duration> {
        let timeout = Duration::from_millis(if self.after_return { 100 } else { 2000 });
        (!self.unfinished.is_empty() && !self.after_block).then_some(timeout)
    }

    pub(super) fn flush(&mut self, mut emit: impl FnMut(&[u8], bool)) {
        if !self.unfinished.is_empty() {
            emit(&self.unfinished, self.after_return);
            self.unfinished.clear();
            // The newline that follows belongs to the text just shown.
            self.after_return = true;
        }
    }
}

/// Calls `visit` with each line, without its ending. Carriage returns make no empty lines.
pub(super) fn for_each_line(lines: &[u8], mut after_return: bool, mut visit: impl FnMut(&[u8])) {
    let mut start = 0;
    for end in memchr::memchr2_iter(b'\n', b'\r', lines) {
        let is_return = lines[end] == b'\r';
        if end > start || !(is_return || after_return) {
            visit(&lines[start..end]);
        }
        after_return = is_return && (end > start || after_return);
        start = end + 1;
    }
    if start < lines.len() {
        visit(&lines[start..]);
    }
}

impl Style {
    pub(super) fn render(&self, lines: &[u8], after_return: bool, out: &mut Vec<u8>) {
        match self {
            Self::Raw | Self::Hidden => {}
            Self::Plain => out.extend_from_slice(lines),
            Self::Prefixed(prefix) => for_each_line(lines, after_return, |line| {
                out.extend_from_slice(prefix.as_bytes());
                out.extend_from_slice(line);
                out.push(b'\n');
            }),
            Self::Json(fields) => {
                let mut record = serde_json::Map::from_iter([("time".into(), timestamp().into())]);
                record.extend(fields.clone());
                for_each_line(lines, after_return, |line| {
                    record.insert("message".into(), String::from_utf8_lossy(line).into());
                    // Writing a map of strings to memory cannot fail.
                    let _ = serde_json::to_writer(&mut *out, &record);
                    out.push(b'\n');
                });
            }
        }
    }
}

pub(super) fn timestamp() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn rendered<'a>(style: &Style, chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
        let (mut splitter, mut out) = (Splitter::default(), Vec::new());
        for chunk in chunks {
            splitter.feed(chunk, |lines, after| style.render(lines, after, &mut out));
        }
        splitter.flush(|lines, after| style.render(lines, after, &mut out));
        out
    }

    #[test]
    fn every_kind_of_line_ending_gives_one_line() {
        let text = b"a\r\n\r\n\nb\r10%\r20%\nend";
        let out = rendered(&Style::Prefixed("> ".into()), [&text[..]]);
        assert_eq!(String::from_utf8(out).unwrap(), "> a\n> \n> \n> b\n> 10%\n> 20%\n> end\n");
    }

    #[test]
    fn an_endless_line_is_not_kept() {
        let (mut splitter, mut emitted) = (Splitter::default(), 0);
        for _ in 0..100 {
            splitter.feed(&[b'x'; 65536], |lines, _| emitted += lines.len());
            assert!(splitter.unfinished.len() <= MAX_LINE_BYTES);
        }
        assert_eq!(emitted + splitter.unfinished.len(), 100 * 65536);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn reads_may_split_anywhere(text in "([ab]{0,3}(\n|\r\n|c\r)){0,12}", size in 1usize..9) {
            let (style, bytes) = (Style::Prefixed("> ".into()), text.as_bytes());
            prop_assert_eq!(rendered(&style, bytes.chunks(size)), rendered(&style, [bytes]));
            prop_assert_eq!(rendered(&Style::Plain, bytes.chunks(size)), bytes);
        }
    }
}
