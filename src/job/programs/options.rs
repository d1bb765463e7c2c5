//! A known program's own options: the words between its name and its script.

use std::ops::Range;

use crate::base::shell::is_python;

/// Python's argparse takes any unambiguous start of a name. Shorter ones are other options.
const SHORTEST_ABBREVIATION: usize = 4;

/// The options that do not take one value before the script. Spaces part the names in each list.
#[derive(Debug)]
pub struct Syntax {
    /// They take no value, and neither does any `--no-…`.
    pub switches: &'static str,
    /// They take two values.
    pub pairs: &'static str,
    /// They count after the script too.
    pub anywhere: &'static str,
}

impl Syntax {
    pub const fn with_switches(switches: &'static str) -> Self {
        Self { switches, pairs: "", anywhere: "" }
    }
}

#[derive(Debug, Clone)]
pub struct Options {
    /// Where they begin in the command line.
    pub start: usize,
    /// Where the script or program is.
    pub script: Option<usize>,
    /// The text of the program's configuration file. Empty if that is named but cannot be read.
    pub config: Option<String>,
    list: Vec<Opt>,
}

#[derive(Debug, Clone)]
pub struct Opt {
    /// Without its dashes, and with `-` for `_`.
    name: String,
    pub value: String,
    /// As the user wrote it.
    pub text: String,
    pub words: Range<usize>,
}

impl Options {
    pub fn parse(words: &[&str], start: usize, syntax: &Syntax) -> Self {
        let (mut at, mut list) = (start, Vec::new());
        while let Some(option) = Opt::parse(words, at, syntax) {
            at = option.words.end;
            list.push(option);
        }
        at += usize::from(words.get(at) == Some(&"--"));
        let later = (at..words.len()).filter_map(|at| Opt::parse(words, at, syntax));
        list.extend(later.filter(|option| is_listed(syntax.anywhere, &option.name)));
        Self { start, script: (at < words.len()).then_some(at), config: None, list }
    }

    /// The last option that has one of these names.
    pub fn get(&self, names: &[&str]) -> Option<&Opt> {
        let spells = |typed: &str, name: &str| {
            name == typed || (typed.len() >= SHORTEST_ABBREVIATION && name.starts_with(typed))
        };
        self.list.iter().rfind(|option| names.iter().any(|name| spells(&option.name, name)))
    }

    pub fn has(&self, names: &[&str]) -> bool {
        self.get(names).is_some()
    }

    pub fn number(&self, names: &[&str]) -> Option<u32> {
        self.get(names)?.value.trim().parse().ok()
    }
}

impl Opt {
    fn parse(words: &[&str], at: usize, syntax: &Syntax) -> Option<Self> {
        let word = words.get(at).filter(|word| word.starts_with('-') && **word != "--")?;
        let bare = word.trim_start_matches('-');
        let (name, attached) = bare.split_once('=').map_or((bare, None), |(n, v)| (n, Some(v)));
        let name = name.replace('_', "-");
        let is_switch = name.starts_with("no-") || is_listed(syntax.switches, &name);
        let values = if is_listed(syntax.pairs, &name) { 2 } else { 1 };
        let most = if attached.is_some() || is_switch { 0 } else { values };
        // An option that is not listed may be a switch, so another option or a script ends it.
        let is_value = |word: &&&str| {
            let is_script = word.ends_with(".py") || is_python(word);
            most == 2 || word.parse::<i32>().is_ok() || !(word.starts_with('-') || is_script)
        };
        let end = at + 1 + words[at + 1..].iter().take(most).take_while(is_value).count();
        let value = attached.or(words[at + 1..end].last().copied()).unwrap_or_default().into();
        Some(Self { name, value, text: words[at..end].join(" "), words: at..end })
    }
}

fn is_listed(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}
