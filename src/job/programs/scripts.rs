//! Finds what a shell command or script file calls. It only reads the text, so it may miss a call;
//! the processes that really run are watched as well.

use std::io::Read;
use std::path::Path;

use super::call::Call;
use super::wrappers::{end_of, python_target};
use crate::base::shell::{self, Input, OPENERS, is_python, is_shell};

/// Python modules that only run another script.
const OBSERVERS: [&str; 7] =
    ["cProfile", "profile", "pdb", "trace", "coverage", "debugpy", "memray"];
/// Scripts that call scripts are followed, up to this many files.
const MOST_FILES: usize = 16;

/// The calls of known programs in a command's scripts.
#[derive(Debug, Clone, Default)]
pub struct Hidden {
    pub calls: Vec<Call>,
    reads_local_rank: bool,
    /// The `program_and_script` of those calls, and of all other commands.
    launched: Vec<Vec<String>>,
    plain: Vec<Vec<String>>,
    files_read: usize,
}

/// `dir` is where the command runs.
pub fn hidden_in(argv: &[String], dir: &Path) -> Hidden {
    let mut found = Hidden::default();
    found.search_command(argv, dir);
    found
}

impl Hidden {
    /// Whether the script is written to serve as one rank too, and then skips its call.
    pub fn may_be_a_rank(&self) -> bool {
        self.reads_local_rank || self.launched.iter().any(|script| self.plain.contains(script))
    }

    /// The known programs that the script looks up on `PATH`.
    pub fn programs(&self) -> impl Iterator<Item = &str> {
        let programs = self.calls.iter().filter_map(|call| call.executable.as_deref());
        programs.filter(|program| !program.contains('/'))
    }

    fn search_command(&mut self, argv: &[String], dir: &Path) {
        let words: Vec<_> = argv.iter().map(String::as_str).collect();
        let words = &words[end_of(&words)..];
        let (path, is_script) = match (shell::input(words), words) {
            (Some(Input::Text(text)), _) => return self.search_text(text, dir),
            (Some(Input::File(path)), _) | (_, &["source" | ".", path, ..]) => (path, true),
            (None, &[path, ..]) if path.contains('/') => (path, path.ends_with(".sh")),
            _ => return,
        };
        let path = dir.join(path);
        if self.files_read < MOST_FILES && path.is_file() && (is_script || names_a_shell(&path)) {
            self.files_read += 1;
            // What cannot be read is for the command itself to report.
            self.search_text(&crate::os::host::read_text(&path).unwrap_or_default(), dir);
        }
    }

    fn search_text(&mut self, text: &str, dir: &Path) {
        self.reads_local_rank |= text.contains("$LOCAL_RANK") || text.contains("${LOCAL_RANK");
        for command in simple_commands(text) {
            if let Some(call) = Call::find(&command) {
                self.launched.push(program_and_script(&command));
                self.calls.extend(Some(call).filter(Call::starts_ranks));
            } else {
                self.plain.push(program_and_script(&command));
                self.search_command(&command, dir);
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
    line.split_whitespace().any(is_shell)
}

/// The program of a command line and the script or module that it runs, without their arguments.
pub fn program_and_script(argv: &[String]) -> Vec<String> {
    let words: Vec<&str> = argv.iter().map(String::as_str).collect();
    let start = Call::find(argv).and_then(|call| call.options.script).unwrap_or(end_of(&words));
    let Some(&program) = words.get(start) else { return Vec::new() };
    if is_python(program) {
        let target = python_target(&words, start).map(|(at, _)| at);
        let observed = target.filter(|&at| OBSERVERS.contains(&words[at]));
        let observed = observed.and_then(|at| words[at..].iter().find(|it| it.ends_with(".py")));
        let script = observed.copied().or(target.map(|at| words[at]));
        return ["python"].into_iter().chain(script).map(String::from).collect();
    }
    match shell::input(&words[start..]) {
        Some(Input::File(script)) => vec![script.to_owned()],
        Some(Input::Text(text)) => named_in(text),
        None if program.ends_with(".py") => vec!["python".to_owned(), program.to_owned()],
        None => vec![program.to_owned()],
    }
}

/// The scripts and modules that a shell command runs.
fn named_in(text: &str) -> Vec<String> {
    let script = |command: Vec<String>| {
        let mut found = program_and_script(&command);
        let is_script = found.len() > 1 || Call::find(&command).is_some();
        found.pop().filter(|word| is_script || word.ends_with(".py") || word.ends_with(".sh"))
    };
    simple_commands(text).into_iter().filter_map(script).collect()
}

/// The simple commands of a script, each from its program on, and without redirections.
fn simple_commands(text: &str) -> Vec<Vec<String>> {
    let joined = text.replace("\\\r\n", " ").replace("\\\n", " ");
    // Each line is read by itself, as a here-document or a long string may be a script too.
    let (mut lines, mut found): (Vec<_>, _) = (joined.lines().rev().collect(), Vec::new());
    while let Some(line) = lines.pop() {
        for tokens in shell::commands(line).iter().map(|command| command.texts(line)) {
            let substitutions = tokens.iter().filter_map(|token| token.split_once("$("));
            lines.extend(substitutions.filter(|it| !it.0.contains(['\'', '"'])).map(|it| it.1));
            found.extend(tokens.split(|it| it.starts_with(['&', '|', '(', ')'])).map(words_of));
        }
    }
    found
}

fn words_of(tokens: &[&str]) -> Vec<String> {
    let pairs = [""].iter().chain(tokens).zip(tokens);
    let redirects = |token: &str| token.starts_with(['<', '>']);
    let kept = pairs.filter(|(before, token)| !redirects(before) && !redirects(token));
    let words = kept.flat_map(|(_, token)| match shlex::split(token) {
        Some(parts) => vec![parts.join(" ")],
        // Its quote ends on another line.
        None => token.split_whitespace().map(String::from).collect(),
    });
    let is_prefix =
        |it: &str| OPENERS.contains(&it) || matches!(it, "!" | "eval") || it.contains('=');
    words.skip_while(|word| is_prefix(word)).collect()
}
