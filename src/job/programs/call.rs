//! A command line that runs a known program.

use std::path::Path;

use super::fit::{COPIES_REMEDY, Fit, Fitted, Place, Shape};
use super::known;
use super::options::Options;
use super::program::KnownProgram;
use super::wrappers::{end_of, python_target};
use crate::base::error::{Error, Result};
use crate::base::shell::{self, file_name, is_python};
use crate::job::framework::Given;
use crate::os::host::read_text;

#[derive(Debug, Clone)]
pub struct Call {
    pub known: &'static KnownProgram,
    /// The word that names the program. `None` under `python -m`.
    pub(super) executable: Option<String>,
    pub(super) options: Options,
}

impl Call {
    /// Looks past wrappers such as `env` and `conda run`, and past Python and its options.
    pub fn find<S: AsRef<str>>(argv: &[S]) -> Option<Self> {
        let words: Vec<&str> = argv.iter().map(AsRef::as_ref).collect();
        let start = end_of(&words);
        let (at, is_module) = match is_python(words.get(start)?) {
            true => python_target(&words, start)?,
            false => match shell::input(&words[start..]) {
                Some(shell::Input::File(_)) => (start + 1, false),
                _ => (start, false),
            },
        };
        let name = if is_module { words[at] } else { file_name(words[at]) };
        known::ALL.iter().find_map(|known| {
            let spellings = if is_module { known.modules } else { known.executables };
            let length = spellings.iter().find_map(|spelling| match spelling.split_once(' ') {
                Some((program, verb)) => {
                    (program == name && words.get(at + 1) == Some(&verb)).then_some(2)
                }
                None => (*spelling == name).then_some(1),
            })?;
            let options = Options::parse(&words, at + length, &known.syntax);
            Some(Self { known, executable: (!is_module).then(|| words[at].into()), options })
        })
    }

    /// Like `find`, but for a process that is the program itself, and not a wrapper around it.
    pub fn running(argv: &[String]) -> Option<Self> {
        let words: Vec<_> = argv.iter().map(String::as_str).collect();
        Self::find(argv).filter(|_| end_of(&words) == 0)
    }

    /// Reads the program's configuration file, if it has one. `dir` is where it runs.
    pub fn with_config(mut self, dir: &Path, given: Given) -> Self {
        let file = (self.known.config_file)(&self.options, dir, given);
        // It may not be staged yet. Any other fault is for the program to report.
        self.options.config = file.map(|file| read_text(&file).unwrap_or_default());
        self
    }

    /// Takes the configuration that was read for the same command.
    pub fn with_config_of(mut self, other: &Self) -> Self {
        self.options.config.clone_from(&other.options.config);
        self
    }

    /// False for a call with no script, such as `mpirun --version`.
    pub fn starts_ranks(&self) -> bool {
        self.options.script.is_some()
    }

    pub fn spans_nodes(&self) -> bool {
        (self.known.spans_nodes)(&self.options)
    }

    pub fn ranks_a_node(&self, nodes: u32) -> Option<u32> {
        (self.known.ranks_a_node)(&self.options, nodes.max(1)).filter(|&ranks| ranks > 0)
    }

    /// Whether its own options say how many ranks there are, or where.
    pub fn has_own_size(&self) -> bool {
        self.ranks_a_node(1).is_some() || (self.known.names_hosts)(&self.options)
    }

    pub fn needs_to_be_told(&self) -> bool {
        (self.known.needs_to_be_told)(&self.options)
    }

    pub fn has_own_port(&self) -> bool {
        self.spans_nodes() || (self.known.has_own_port)(&self.options)
    }

    pub fn fit(&self, shape: &Shape, given: Given) -> Result<Fitted> {
        let (name, options) = (self.known.name, &self.options);
        let own_ranks = self.ranks_a_node(shape.nodes());
        let fitted = Fitted { start: options.start, ..Fitted::default() };
        let mut fit = Fit { name, options, shape, given, own_ranks, fitted };
        if self.starts_ranks() {
            self.check_place(&fit)?;
            (self.known.fit)(&mut fit)?;
        }
        Ok(fit.fitted)
    }

    /// Fails unless a call that is already running forms one job as it is.
    pub fn check(&self, shape: &Shape, given: Given) -> Result<()> {
        let (name, lacks) = (self.known.name, self.fit(shape, given)?.lacks.join(" "));
        if lacks.is_empty() {
            return Ok(());
        }
        let problem =
            format!("the command runs {name} without `{lacks}`, so the ranks are not one job");
        Err(Error::settings(problem).hint(format!(
            "make {name} itself the command, or call it by its bare name without changing PATH \
             first, and trainit adds that; {COPIES_REMEDY}"
        )))
    }

    /// Refuses a call that needs another `--launcher`.
    fn check_place(&self, fit: &Fit) -> Result<()> {
        let Fit { name, shape, options, .. } = *fit;
        // A leader that is given a list of hosts may be meant to reach the others by itself.
        let may_lead =
            (shape.node_rank == 0 || !shape.has_met) && (self.known.names_hosts)(options);
        let (runs, remedy) = match shape.place {
            Place::OnEachNode if self.spans_nodes() && shape.nodes() > 1 && !may_lead => {
                ("on every node", "leader")
            }
            Place::AsEachRank if self.spans_nodes() => ("for every rank", "leader"),
            Place::AsEachRank if !(self.known.can_be_one_rank)(fit) => ("for every rank", "node"),
            _ => return Ok(()),
        };
        let problem =
            format!("the command runs {name} {runs}, and each would start a job of its own");
        Err(Error::settings(problem).hint(format!("pass --launcher {remedy}; {COPIES_REMEDY}")))
    }
}
