//! Programs that only run the rest of their command line.

use std::ffi::OsString;

use crate::base::shell::{file_name, is_python};

/// Their names, how many plain words they take before the command, and their options with a value.
#[rustfmt::skip]
const WRAPPERS: [(&[&str], usize, &[&str]); 8] = [
    (&["exec", "command", "nohup", "time", "setsid", "tini", "dumb-init"], 0, &[]),
    (&["env"], 0, &["-u", "--unset", "-C", "--chdir"]),
    (&["gosu", "su-exec", "taskset", "chrt"], 1, &[]),
    (&["timeout"], 1, &["-s", "--signal", "-k", "--kill-after"]),
    (&["nice", "ionice", "stdbuf"], 0, &["-n", "-c", "-i", "-o", "-e"]),
    (&["numactl"], 0, &["-N", "-m", "-C", "-i", "--cpunodebind", "--membind", "--interleave"]),
    (&["sudo", "runuser", "setpriv"], 0, &["-u", "-g", "--user", "--reuid", "--regid", "--groups"]),
    (ENVIRONMENT_MANAGERS, 1, &[
        "-n", "--name", "-p", "--prefix", "--cwd", "-r", "--root-prefix", "-e", "--environment",
        "--with", "--with-requirements", "--extra", "--group", "--package", "--project", "--python",
        "--directory", "--env-file", "--manifest-path",
    ]),
];

/// Their plain word is `run`.
const ENVIRONMENT_MANAGERS: &[&str] =
    &["conda", "mamba", "micromamba", "uv", "poetry", "pixi", "pipenv", "pdm", "hatch"];

/// Where the command begins that the wrappers at the start of `words` run.
pub fn end_of(words: &[&str]) -> usize {
    let mut at = 0;
    while let Some(name) = words.get(at).map(|word| file_name(word))
        && let Some(&(_, mut plain, valued)) = WRAPPERS.iter().find(|it| it.0.contains(&name))
        && (!ENVIRONMENT_MANAGERS.contains(&name) || words[at..].contains(&"run"))
    {
        at += 1;
        while let Some(word) = words.get(at) {
            match () {
                () if valued.contains(word) => at += 1,
                () if word.starts_with('-') || word.contains('=') => {}
                () if plain > 0 => plain -= 1,
                () => break,
            }
            at += 1;
        }
    }
    at.min(words.len())
}

/// For a call of Python at `start`: where its script or module is, and whether that is a module.
pub fn python_target(words: &[&str], start: usize) -> Option<(usize, bool)> {
    let mut at = start + 1;
    loop {
        let Some(letters) = words.get(at)?.strip_prefix('-') else { return Some((at, false)) };
        match letters.chars().last().filter(|_| !letters.starts_with(['-', 'W', 'X'])) {
            Some('m') => return words.get(at + 1).map(|_| (at + 1, true)),
            Some('c') => return None,
            _ => at += if matches!(letters, "W" | "X") { 2 } else { 1 },
        }
    }
}

/// A command that is `python [OPTIONS] SCRIPT ...` or `python [OPTIONS] -m MODULE ...`.
#[derive(Debug, Clone, Copy)]
pub struct PythonCall {
    /// The place of the script or module among the words.
    pub target: usize,
    pub is_module: bool,
}

impl PythonCall {
    pub fn of(argv: &[OsString]) -> Option<Self> {
        let words = Vec::from_iter(argv.iter().map(|word| word.to_string_lossy()));
        let words = Vec::from_iter(words.iter().map(AsRef::as_ref));
        let (target, is_module) = python_target(&words, 0).filter(|_| is_python(words[0]))?;
        // With `-`, `-cCODE` or `-mMODULE`, what follows is only an argument.
        let hides_target = |word: &&str| match word.strip_prefix('-') {
            Some(letters) if !letters.starts_with(['-', 'W', 'X']) => {
                letters.is_empty() || letters.trim_end_matches('m').contains(['c', 'm'])
            }
            _ => false,
        };
        (!words[1..target].iter().any(hides_target)).then_some(Self { target, is_module })
    }
}
