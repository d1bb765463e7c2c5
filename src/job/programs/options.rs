//! A launcher's own options: the words between its name and its script.

use std::ops::Range;

/// mpirun's options that take a name and a value, and horovodrun's that takes a range.
#[rustfmt::skip]
const TAKE_TWO: [&str; 10] = [
    "mca", "gmca", "omca", "gomca", "prtemca", "pmixmca", "gpmixmca", "genv", "env",
    "blacklist-cooldown-range",
];
/// Python's argparse takes any unambiguous start of a name. Shorter ones are other options.
const SHORTEST_ABBREVIATION: usize = 4;

#[derive(Debug, Clone)]
pub struct Options {
    /// Where they begin in the command line.
    pub start: usize,
    /// Where the script or program is.
    pub script: Option<usize>,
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
    pub fn parse(words: &[&str], start: usize, switches: &[&str]) -> Self {
        let (mut at, mut list) = (start, Vec::new());
        while let Some(word) = words.get(at).filter(|word| word.starts_with('-')) {
            if *word == "--" {
                at += 1;
                break;
            }
            let bare = word.trim_start_matches('-');
            let (name, attached) = bare.split_once('=').map_or((bare, None), |(n, v)| (n, Some(v)));
            let name = name.replace('_', "-");
            let most = match &*name {
                _ if attached.is_some() => 0,
                name if name.starts_with("no-") || switches.contains(&name) => 0,
                name if TAKE_TWO.contains(&name) => 2,
                _ => 1,
            };
            // An option that is not listed may be a switch, so another option or a script ends it.
            let is_value = |word: &&&str| {
                most == 2
                    || word.parse::<i32>().is_ok()
                    || !(word.starts_with('-') || is_script(word))
            };
            let end = at + 1 + words[at + 1..].iter().take(most).take_while(is_value).count();
            let value = attached.or(words[at + 1..end].last().copied()).unwrap_or_default().into();
            list.push(Opt { name, value, text: words[at..end].join(" "), words: at..end });
            at = end;
        }
        Self { start, script: (at < words.len()).then_some(at), list }
    }

    /// For a launcher that takes these options wherever they stand.
    pub fn add_from_script_arguments(&mut self, words: &[&str], names: &[&str]) {
        for at in self.script.unwrap_or(words.len())..words.len() {
            let first =
                Self::parse(&words[..words.len().min(at + 2)], at, &[]).list.into_iter().next();
            self.list.extend(first.filter(|option| names.contains(&&*option.name)));
        }
    }

    /// The last of them that is given.
    pub fn get(&self, names: &[&str]) -> Option<&Opt> {
        let is_named = |option: &&Opt| {
            let abbreviates = option.name.len() >= SHORTEST_ABBREVIATION;
            names
                .iter()
                .any(|name| *name == option.name || (abbreviates && name.starts_with(&option.name)))
        };
        self.list.iter().rfind(is_named)
    }

    pub fn has(&self, names: &[&str]) -> bool {
        self.get(names).is_some()
    }

    pub fn number(&self, names: &[&str]) -> Option<u32> {
        self.get(names)?.value.trim().parse().ok()
    }
}

fn is_script(word: &str) -> bool {
    word.ends_with(".py") || super::is_python(word)
}
