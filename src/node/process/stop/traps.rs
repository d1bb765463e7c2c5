//! Whether a shell has a trap for SIGINT. `/proc` does not tell, as bash catches that signal
//! whenever it waits for a command, so this looks at the script's text.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use crate::node::logs::volume::Task;
use crate::os::init::tree::Entry;

const READ_DEADLINE: Duration = Duration::from_millis(500);
const MAX_BYTES: u64 = 1 << 20;
/// Where bash keeps its script open.
const SCRIPT: &str = "fd/255";

#[derive(Default)]
pub struct Traps {
    /// A script's volume hangs, and must not delay the stop again.
    has_given_up: bool,
}

impl Traps {
    /// True when in doubt.
    pub fn may_trap_interrupt(&mut self, shell: &Entry) -> bool {
        shell.arguments().iter().any(|text| traps_interrupt(text))
            || self.script(shell).is_none_or(|text| traps_interrupt(&text))
    }

    /// Empty for a shell that runs no file.
    fn script(&mut self, shell: &Entry) -> Option<String> {
        if self.has_given_up {
            return None;
        }
        let shell = shell.clone();
        let read = move || {
            let mut bytes = Vec::new();
            let _ = shell.inspect(|folder| {
                // Reading a pipe would take the script away from the shell.
                let path = Some(folder.join(SCRIPT)).filter(|path| path.is_file())?;
                File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut bytes).ok()
            });
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let text = Task::start(read).block_for(READ_DEADLINE).ok();
        self.has_given_up = text.is_none();
        text
    }
}

/// A trap's action may span lines, so the signal's name counts anywhere after the word.
fn traps_interrupt(script: &str) -> bool {
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words =
        lines.flat_map(|line| line.split(|c: char| c.is_whitespace() || ";(){&|'\"".contains(c)));
    let is_name =
        |word: &str| ["INT", "SIGINT", "2"].iter().any(|it| word.eq_ignore_ascii_case(it));
    words.skip_while(|&word| word != "trap").any(is_name)
}
