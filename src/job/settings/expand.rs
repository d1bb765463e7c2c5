//! Gives the job file's variables their values. A value is never expanded a second time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use indexmap::IndexMap;

use super::text::{Piece, Text};
use crate::base::error::{Error, Result};
use crate::base::secret::{self, TOKEN_VARIABLE};
use crate::os::host::Facts;

/// Names the newest whole save, in a job that keeps checkpoints.
pub const RESUME_VARIABLE: &str = "TRAINIT_RESUME_FROM";

/// How long a chain of `env` entries that name each other may be.
const MAX_DEPTH: usize = 32;
/// Linux's limit for one argument or variable. It also stops entries that double each other.
const MAX_BYTES: usize = 128 << 10;

/// The environment that gives a variable its value if the job's `env` does not.
#[derive(Debug, Clone, Default)]
pub enum Inherited {
    /// This process's.
    #[default]
    Own,
    /// That of a host that has not been asked yet. Each variable stands for itself.
    Unknown,
    /// That which a host has reported.
    Reported(IndexMap<String, String>),
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub name: String,
    pub text: Text,
    pub is_of_role: bool,
}

/// What variables mean on a node of one role.
#[derive(Debug, Clone)]
pub struct Variables {
    /// The job's `env`, then the role's.
    pub entries: Vec<Entry>,
    pub inherited: Inherited,
    /// Then only an attempt gives `RESUME_VARIABLE` a value.
    pub keeps_checkpoints: bool,
}

impl Variables {
    pub fn inherited(&self, name: &str, facts: &Facts) -> Option<OsString> {
        match &self.inherited {
            // No process that trainit starts may get the token.
            _ if name == TOKEN_VARIABLE => None,
            _ if self.is_resume_variable(name) => None,
            Inherited::Own => facts.env.get(OsStr::new(name)).cloned(),
            Inherited::Unknown => Some(format!("${{{name}}}").into()),
            Inherited::Reported(values) => values.get(name).map(Into::into),
        }
    }

    pub fn is_resume_variable(&self, name: &str) -> bool {
        self.keeps_checkpoints && name == RESUME_VARIABLE
    }

    /// Whether the variable's value depends on the save that an attempt goes on from.
    pub fn follows_saves(&self, name: &str, facts: &Facts) -> bool {
        let mark = pending(RESUME_VARIABLE);
        match self.preview_of(name, facts) {
            Some(value) => self.keeps_checkpoints && value.contains(&*mark.to_string_lossy()),
            None => self.is_resume_variable(name),
        }
    }

    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().rfind(|entry| entry.name == name)
    }

    /// The text as far as it is known before the job is decided. Placeholders stay as they are,
    /// and a variable that trainit may yet set is written as a placeholder.
    pub fn preview(&self, text: &Text, facts: &Facts) -> OsString {
        self.previewing(facts, |expander| expander.text(text))
    }

    /// `None` for a name that no `env` has.
    pub fn preview_of(&self, name: &str, facts: &Facts) -> Option<String> {
        self.entry(name)?;
        let value = self.previewing(facts, |expander| expander.entry(name));
        Some(value.to_string_lossy().into_owned())
    }

    fn previewing(&self, facts: &Facts, read: impl Fn(&Expander) -> Result<OsString>) -> OsString {
        let inherited = |name: &str| {
            let is_replaced = ["RANK", "WORLD_SIZE", "PROCESS_ID", "TRAINER_ID"];
            let is_replaced = is_replaced.iter().any(|end| name.ends_with(end));
            let is_replaced = is_replaced || self.is_resume_variable(name);
            if is_replaced || matches!(self.inherited, Inherited::Unknown) {
                return Some(pending(name));
            }
            self.inherited(name, facts)
        };
        let expander = Expander::new(&self.entries, &|text| Ok(text.into()), &inherited);
        // A mistake is reported later, when the plan expands the same text.
        read(&Expander { is_preview: true, ..expander }).unwrap_or_else(|_| pending(""))
    }
}

fn pending(name: &str) -> OsString {
    format!("%{{${name}}}").into()
}

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;
type Fill<'a> = &'a dyn Fn(&OsStr) -> Result<OsString>;

pub struct Expander<'a> {
    entries: &'a [Entry],
    fill_placeholders: Fill<'a>,
    inherited: Environment<'a>,
    is_preview: bool,
    /// The entries that are being expanded. Inside one, its own name means the earlier value.
    open: RefCell<Vec<usize>>,
    done: RefCell<HashMap<usize, Result<OsString>>>,
}

impl<'a> Expander<'a> {
    pub fn new(entries: &'a [Entry], fill: Fill<'a>, inherited: Environment<'a>) -> Self {
        let (open, done) = Default::default();
        Self { entries, fill_placeholders: fill, inherited, is_preview: false, open, done }
    }

    pub fn text(&self, text: &Text) -> Result<OsString> {
        let has =
            |sign| text.plain_parts().iter().any(|part| part.to_string_lossy().contains(sign));
        self.expand(text, has("://") && has("@"))
    }

    /// An unset name that may be part of a password is left out of the error.
    fn expand(&self, text: &Text, may_be_password: bool) -> Result<OsString> {
        self.or_unset(text)?.map_err(|name| {
            if !may_be_password || secret::is_secret_name(&name) {
                return unset(&name);
            }
            Error::settings("a `$` in it starts the name of a variable that is not set")
                .hint("write $$ for a dollar in a password, or set the variable")
        })
    }

    /// The value that the job's `env` gives to one of its names.
    pub fn entry(&self, name: &str) -> Result<OsString> {
        self.variable(name)?.ok_or_else(|| unset(name))
    }

    /// `text` as the value of the variable `name`.
    pub fn value(&self, name: &str, text: &Text) -> Result<OsString> {
        let is_url = |part: &&OsStr| part.to_string_lossy().contains("://");
        let plain = text.plain_parts();
        // `MODEL_PATH: $ROOT/llama` is one path. As a search path it would silently become empty.
        let is_one_path = name.ends_with("_PATH")
            && !name.ends_with("LIBRARY_PATH")
            && !plain.is_empty()
            && !plain.iter().any(|part| part.as_bytes().contains(&b':'));
        let value = match () {
            () if name.ends_with("PATH") && !is_one_path && !plain.iter().any(is_url) => {
                self.search_path(text)
            }
            () if secret::is_secret_name(name) && !plain.is_empty() => self.expand(text, true),
            () => self.text(text),
        };
        value.map_err(|why| why.context(name))
    }

    /// The inner error is the first name that is not set.
    fn or_unset(&self, text: &Text) -> Result<Result<OsString, String>> {
        let mut value = OsString::new();
        for piece in &text.0 {
            match self.piece(piece)? {
                Ok(part) => value.push(part),
                Err(name) => return Ok(Err(name)),
            }
            check_length(text, value.len())?;
        }
        Ok(Ok(value))
    }

    fn piece(&self, piece: &Piece) -> Result<Result<OsString, String>> {
        let (name, default) = match piece {
            Piece::Plain(text) => return (self.fill_placeholders)(text).map(Ok),
            Piece::Dollar => return Ok(Ok("$".into())),
            Piece::Variable { name, default } => (name, default),
        };
        let value = match (self.variable(name)?, default) {
            (Some(value), Some(default)) if value.is_empty() => self.or_unset(default)?,
            (Some(value), _) => Ok(value),
            (None, Some(default)) => self.or_unset(default)?,
            (None, None) if self.is_preview => Ok(pending(name)),
            (None, None) => Err(name.clone()),
        };
        value.iter().for_each(|value| secret::withhold(name, &value.to_string_lossy()));
        Ok(value)
    }

    fn variable(&self, name: &str) -> Result<Option<OsString>> {
        let mut named = self.entries.iter().enumerate().filter(|(_, entry)| entry.name == name);
        let Some((index, entry)) = named.rfind(|(index, _)| !self.open.borrow().contains(index))
        else {
            return Ok((self.inherited)(name));
        };
        if let Some(done) = self.done.borrow().get(&index) {
            return done.clone().map(Some);
        }
        if self.open.borrow().len() == MAX_DEPTH {
            return Err(Error::settings(format!("over {MAX_DEPTH} variables name each other")));
        }
        self.open.borrow_mut().push(index);
        let value = self.value(name, &entry.text);
        self.open.borrow_mut().pop();
        self.done.borrow_mut().insert(index, value.clone());
        value.map(Some)
    }

    /// Drops each element that has an unset name: an empty one would mean the current folder, and
    /// `$CUDA_HOME/lib` would become `/lib`.
    fn search_path(&self, text: &Text) -> Result<OsString> {
        #[derive(Default)]
        struct Element {
            bytes: Vec<u8>,
            has_variable: bool,
            has_unset: bool,
        }
        let (mut elements, mut last, mut length) = (Vec::new(), Element::default(), 0);
        for piece in &text.0 {
            let part = self.piece(piece)?;
            let bytes = part.as_ref().map_or(&[][..], |part| part.as_bytes());
            length += bytes.len();
            check_length(text, length)?;
            if let Piece::Variable { .. } = piece {
                last.bytes.extend(bytes);
                last.has_variable = true;
                last.has_unset |= part.is_err();
                continue;
            }
            for &byte in bytes {
                match byte {
                    b':' => elements.push(std::mem::take(&mut last)),
                    _ => last.bytes.push(byte),
                }
            }
        }
        elements.push(last);
        elements.retain(|it| !(it.has_unset || it.has_variable && it.bytes.is_empty()));
        let elements: Vec<_> = elements.into_iter().map(|element| element.bytes).collect();
        Ok(OsString::from_vec(elements.join(&b':')))
    }
}

fn check_length(text: &Text, length: usize) -> Result<()> {
    if length <= MAX_BYTES || text.as_plain().is_some() {
        return Ok(());
    }
    Err(Error::settings(format!("it expands to over {} KiB", MAX_BYTES >> 10))
        .hint("pass so much text in a file"))
}

fn unset(name: &str) -> Error {
    let hint = match name {
        TOKEN_VARIABLE => "the job's token is for trainit alone".into(),
        RESUME_VARIABLE => format!(
            "--checkpoint sets it only once there is a save, and a first run has none; write \
             ${{{name}:-}}, or pass --flags-from-env {name}=--FLAG to add a flag only with a save"
        ),
        _ if name.ends_with("RANK") => format!(
            "trainit sets it only for the ranks of a distributed job; write ${{{name}:-0}}, or \
             %{{node_rank}} for one value a node"
        ),
        _ => format!("set it, write ${{{name}:-default}}, or write $$ for a dollar"),
    };
    Error::settings(format!("the variable {name} is not set")).hint(hint)
}

/// For values that have to be text.
pub fn into_string(value: OsString) -> Result<String> {
    let not_text =
        |_| Error::settings("a variable in it is not UTF-8").hint("give it another value");
    value.into_string().map_err(not_text)
}
