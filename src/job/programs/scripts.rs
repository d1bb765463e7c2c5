//! Finds the launchers that a shell command or script file calls. It reads the text and runs
//! nothing, so it may miss one; what really runs is watched as well.

use std::io::Read;
use std::path::Path;

use super::{Call, file_name, wrappers};

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "zsh", "ksh"];
const KEYWORDS: [&str; 10] =
    ["if", "then", "else", "elif", "while", "until", "do", "!", "{", "eval"];
/// Scripts that call scripts are followed, up to this many files.
const MOST_FILES: usize = 16;

#[derive(Debug, Clone, Default)]
pub struct Hidden {
    pub calls: Vec<Call>,
    reads_local_rank: bool,
    /// What the launchers run, and what Python runs with none.
    launched: Vec<Vec<String>>,
    plain: Vec<Vec<String>>,
}

pub(super) enum Input<'a> {
    Text(&'a str),
    File(&'a str),
}

/// `dir` is where the command runs.
pub fn hidden_in(argv: &[String], dir: &Path) -> Hidden {
    let mut search = Search { dir, files_left: MOST_FILES, found: Hidden::default() };
    search.command(&argv.iter().map(String::as_str).collect::<Vec<_>>());
    search.found
}

impl Hidden {
    /// Whether the script is written to serve as one rank too, and may not call its launcher.
    pub fn may_be_a_rank(&self) -> bool {
        self.reads_local_rank || self.launched.iter().any(|script| self.plain.contains(script))
    }

    /// The launchers that the script looks up on `PATH`.
    pub fn programs(&self) -> impl Iterator<Item = &str> {
        let programs = self.calls.iter().filter_map(|call| call.program.as_deref());
        programs.filter(|program| !program.contains('/'))
    }
}

struct Search<'a> {
    dir: &'a Path,
    files_left: usize,
    found: Hidden,
}

impl Search<'_> {
    fn command(&mut self, words: &[&str]) {
        let words = &words[wrappers::end_of(words)..];
        match (shell_input(words), words) {
            (Some(Input::Text(text)), _) => self.text(text),
            (Some(Input::File(path)), _) | (_, &["source" | ".", path, ..]) => {
                self.file(path, true)
            }
            (None, [path, ..]) if path.contains('/') => self.file(path, path.ends_with(".sh")),
            _ => {}
        }
    }

    fn file(&mut self, path: &str, is_for_a_shell: bool) {
        let path = self.dir.join(path);
        if self.files_left == 0 || !path.is_file() || !(is_for_a_shell || names_a_shell(&path)) {
            return;
        }
        self.files_left -= 1;
        // What cannot be read is for the command itself to report.
        self.text(&crate::os::host::read_text(&path).unwrap_or_default());
    }

    fn text(&mut self, text: &str) {
        self.found.reads_local_rank |=
            ["$LOCAL_RANK", "${LOCAL_RANK"].iter().any(|it| text.contains(it));
        for command in commands(text) {
            let words: Vec<_> = command.iter().map(String::as_str).collect();
            let script = super::program_and_script(&command);
            match Call::find(&words) {
                Some(call) => {
                    self.found.launched.push(script);
                    self.found.calls.extend(Some(call).filter(Call::starts_ranks));
                }
                None => {
                    self.found.plain.push(script);
                    self.command(&words);
                }
            }
        }
    }
}

fn names_a_shell(path: &Path) -> bool {
    let mut start = Vec::new();
    // A file that cannot be read is no script.
    let _ = std::fs::File::open(path).and_then(|file| file.take(128).read_to_end(&mut start));
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!").and_then(|rest| rest.lines().next()).unwrap_or_default();
    line.split_whitespace().any(|word| SHELLS.contains(&file_name(word)))
}

/// What a shell is to run, if `words` call one.
pub(super) fn shell_input<'a>(words: &[&'a str]) -> Option<Input<'a>> {
    let (shell, mut rest) = words.split_first()?;
    SHELLS.contains(&file_name(shell)).then_some(())?;
    let mut is_text = false;
    while let Some(letters) = rest.first()?.strip_prefix(['-', '+']) {
        let is_short = !letters.starts_with('-');
        is_text |= is_short && letters.contains('c');
        rest = rest.get(if is_short && letters.ends_with('o') { 2 } else { 1 }..)?;
    }
    Some(if is_text { Input::Text(rest[0]) } else { Input::File(rest[0]) })
}

/// The scripts and modules that a shell command runs.
pub(super) fn named_in(text: &str) -> Vec<String> {
    let script = |command: Vec<String>| {
        let mut found = super::program_and_script(&command);
        let is_script = found.len() > 1 || Call::find(&command).is_some();
        found.pop().filter(|word| is_script || word.ends_with(".py") || word.ends_with(".sh"))
    };
    commands(text).into_iter().filter_map(script).collect()
}

/// The simple commands of a script, each from its program on.
fn commands(text: &str) -> Vec<Vec<String>> {
    let joined = text.replace("\\\r\n", " ").replace("\\\n", " ");
    let lines = joined.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words_of = |piece: &str| {
        let loose = || piece.split_whitespace().map(String::from).collect();
        let words = shlex::split(piece).unwrap_or_else(loose).into_iter();
        words.skip_while(|word| KEYWORDS.contains(&&**word) || word.contains('=')).collect()
    };
    lines.flat_map(split_outside_quotes).map(words_of).collect()
}

fn split_outside_quotes(line: &str) -> impl Iterator<Item = &str> {
    let mut quote = None;
    let separates = move |c: char| {
        quote = match quote {
            None if matches!(c, '\'' | '"') => Some(c),
            open => open.filter(|&open| open != c),
        };
        quote.is_none() && ";&|()".contains(c)
    };
    line.split(separates)
}
