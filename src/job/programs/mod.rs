//! The launchers that trainit knows: how to recognise each, and how to fit it to the job.

mod accelerate;
mod deepspeed;
mod fabric;
mod fit;
mod mpi;
mod options;
mod paddle;
mod scripts;
mod torchrun;
mod wrappers;

use std::path::Path;

use self::fit::Fit;
pub use self::fit::{Place, Shape};
pub use self::mpi::{HOSTFILE, HYDRA_HOSTFILE};
use self::options::Options;
pub use self::scripts::{Hidden, hidden_in};
use crate::base::error::Result;

/// Modules that only run another script.
const OBSERVERS: [&str; 7] =
    ["cProfile", "profile", "pdb", "trace", "coverage", "debugpy", "memray"];

/// The value of a variable in a launcher's environment.
pub type Given<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug)]
pub struct Known {
    /// What messages call it.
    pub name: &'static str,
    /// The programs that are it; a second word is their subcommand.
    programs: &'static [&'static str],
    /// The same for `python -m`.
    modules: &'static [&'static str],
    /// Its options that take no value, besides every `--no-…`.
    switches: &'static [&'static str],
    /// Whether one call starts the ranks of every node, and not just its own.
    spans_nodes: fn(&Options) -> bool,
    /// The ranks on each of so many nodes that its own options ask for.
    ranks_a_node: fn(&Call, u32) -> Option<u32>,
    fit: fn(&mut Fit) -> Result<()>,
}

const KNOWN: [&Known; 7] = [
    &torchrun::TORCHRUN,
    &accelerate::ACCELERATE,
    &deepspeed::DEEPSPEED,
    &fabric::FABRIC,
    &paddle::PADDLE,
    &mpi::MPIRUN,
    &mpi::HOROVODRUN,
];

/// A command line that runs a known launcher.
#[derive(Debug, Clone)]
pub struct Call {
    pub launcher: &'static Known,
    /// The word that names it, if that is a program and not a module.
    program: Option<String>,
    options: Options,
    config: Option<accelerate::Config>,
}

impl Call {
    /// Looks past wrappers such as `env` and `conda run`, and past Python and its options.
    pub fn find<S: AsRef<str>>(argv: &[S]) -> Option<Self> {
        let words: Vec<&str> = argv.iter().map(AsRef::as_ref).collect();
        let start = wrappers::end_of(&words);
        let (at, is_module) = match is_python(words.get(start)?) {
            true => python_target(&words, start)?,
            false => match scripts::shell_input(&words[start..]) {
                Some(scripts::Input::File(_)) => (start + 1, false),
                _ => (start, false),
            },
        };
        let name = if is_module { words[at] } else { file_name(words[at]) };
        KNOWN.into_iter().find_map(|launcher| {
            let spellings = if is_module { launcher.modules } else { launcher.programs };
            let length = spellings.iter().find_map(|spelling| match spelling.split_once(' ') {
                Some((program, verb)) => {
                    (program == name && words.get(at + 1) == Some(&verb)).then_some(2)
                }
                None => (*spelling == name).then_some(1),
            })?;
            let mut options = Options::parse(&words, at + length, launcher.switches);
            if launcher.name == fabric::FABRIC.name {
                options.add_from_script_arguments(&words, fabric::OPTIONS);
            }
            let program = (!is_module).then(|| words[at].to_owned());
            Some(Self { launcher, program, options, config: None })
        })
    }

    /// For a process that is the launcher itself, and not a wrapper around it.
    pub fn running(argv: &[String]) -> Option<Self> {
        let words: Vec<_> = argv.iter().map(String::as_str).collect();
        Self::find(argv).filter(|_| wrappers::end_of(&words) == 0)
    }

    /// Reads the launcher's own configuration file, if it has one. `dir` is where it runs.
    pub fn with_config(mut self, dir: &Path, given: Given) -> Self {
        if self.is(&accelerate::ACCELERATE) {
            self.config = accelerate::Config::read(&self.options, dir, given);
        }
        self
    }

    /// Takes the configuration that was read for the same command.
    pub fn with_config_of(self, other: &Self) -> Self {
        Self { config: other.config.clone(), ..self }
    }

    /// False for such as `mpirun --version`.
    pub fn starts_ranks(&self) -> bool {
        self.options.script.is_some()
    }

    pub fn spans_nodes(&self) -> bool {
        (self.launcher.spans_nodes)(&self.options)
    }

    pub fn ranks_a_node(&self, nodes: u32) -> Option<u32> {
        (self.launcher.ranks_a_node)(self, nodes).filter(|&ranks| ranks > 0)
    }

    /// Whether its own options say how many ranks there are, or where.
    pub fn has_own_size(&self) -> bool {
        self.ranks_a_node(1).is_some() || mpi::names_hosts(&self.options)
    }

    /// Whether it is torchrun with no size of its own, which would start one rank whatever the GPUs.
    pub fn needs_to_be_told(&self) -> bool {
        self.is(&torchrun::TORCHRUN) && !self.options.has(&["nproc-per-node", "nnodes"])
    }

    /// Whether its ranks may meet elsewhere than at the job's base port.
    pub fn has_own_port(&self) -> bool {
        let names =
            ["master-port", "main-process-port", "main-port", "rdzv-endpoint", "standalone"];
        self.spans_nodes() || self.is_paddle() || self.options.has(&names) || self.config.is_some()
    }

    pub fn is_paddle(&self) -> bool {
        self.is(&paddle::PADDLE)
    }

    fn is(&self, launcher: &Known) -> bool {
        self.launcher.name == launcher.name
    }
}

/// Whether a program of this name may be a known launcher.
pub fn is_program(name: &str) -> bool {
    let mut spellings = KNOWN.iter().flat_map(|launcher| launcher.programs);
    spellings.any(|spelling| spelling.split(' ').next() == Some(name))
}

/// The program of a command line and the script or module that it runs, without their arguments.
pub fn program_and_script(argv: &[String]) -> Vec<String> {
    let words: Vec<&str> = argv.iter().map(String::as_str).collect();
    let start = match Call::find(argv).and_then(|call| call.options.script) {
        Some(script) => script,
        None => wrappers::end_of(&words),
    };
    let Some(&program) = words.get(start) else { return Vec::new() };
    if is_python(program) {
        let target = python_target(&words, start).map(|(at, _)| at);
        let observed = target.filter(|&at| OBSERVERS.contains(&words[at]));
        let observed = observed.and_then(|at| words[at..].iter().find(|it| it.ends_with(".py")));
        let script = observed.copied().or(target.map(|at| words[at]));
        return ["python"].into_iter().chain(script).map(String::from).collect();
    }
    match scripts::shell_input(&words[start..]) {
        Some(scripts::Input::File(script)) => vec![script.to_owned()],
        Some(scripts::Input::Text(text)) => scripts::named_in(text),
        None if program.ends_with(".py") => vec!["python".to_owned(), program.to_owned()],
        None => vec![program.to_owned()],
    }
}

fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

fn is_python(word: &str) -> bool {
    let version = file_name(word).strip_prefix("python");
    word == "%{python}" || version.is_some_and(|rest| !rest.contains(['_', '-']) && rest.len() < 7)
}

/// Where the script or module is among the words of Python at `start`, and whether it is a module.
fn python_target(words: &[&str], start: usize) -> Option<(usize, bool)> {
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
