//! What a file is, as far as its name tells.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use globset::{Glob, GlobSet};
use regex::Regex;

use super::settings::Checkpoint;
use crate::base::error::{Context, ErrorKind, Result};
use crate::data::names::path_of;
use crate::data::store::split_key;

const LOGS: [&str; 7] =
    ["*tfevents*", "*.log", "log.txt", "log.txt.*", "*.csv", "*.jsonl", "wandb"];
/// The Hugging Face Trainer's.
pub const TRAINER_STATE: &str = "trainer_state.json";

/// A pattern that ignores case, compiled when it is first used.
pub struct Pattern(pub LazyLock<Option<Regex>>);

macro_rules! patterns {
    ($($(#[$doc:meta])* $visibility:vis $name:ident = $($text:literal)+;)*) => {$(
        $(#[$doc])*
        $visibility static $name: Pattern = Pattern(std::sync::LazyLock::new(|| {
            regex::Regex::new(concat!("(?i-u)", $($text),+)).ok()
        }));
    )*
        #[test]
        fn patterns_compile() {
            $(assert!($name.0.is_some(), stringify!($name));)*
        }
    };
}
pub(super) use patterns;

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        self.0.as_ref().is_some_and(|regex| regex.is_match(text))
    }

    pub fn last<'t>(&self, text: &'t str) -> Option<regex::Captures<'t>> {
        self.0.as_ref()?.captures_iter(text).last()
    }

    pub fn replace(&self, text: &str, with: &str) -> String {
        self.0.as_ref().map_or(text.into(), |regex| regex.replace_all(text, with).into_owned())
    }
}

patterns! {
    /// The Trainer's, `torch.distributed.checkpoint`'s and Orbax's.
    pub FRAMEWORK_MARKER =
        r"^(trainer_state\.json|(__\d+)?\.metadata|commit_success\.txt|_checkpoint_metadata)$";
    /// What scripts tend to call theirs.
    USUAL_MARKER = r"(^[._]?|\.)(success|done|completed?|commit|committed|finished)(\.txt)?$";
    /// DeepSpeed's, Megatron's and TensorFlow's. Each names the save that it vouches for.
    pub VOUCHING_POINTER = r"^(latest|latest_checkpointed_iteration\.txt|checkpoint)$";
    /// If such a file is one short line, it may name a save.
    pub POINTER = r"^(checkpoint|(latest|last|best|current)[\w-]*(\.txt)?)$";
    pub POINTING_LINK = r"^(checkpoint|latest|last|best|current)";
    /// It is renamed when it is complete. This is tried on whole paths.
    pub TEMPORARY = r"(^|/)(\.tmp|tmp-checkpoint-)|[._-](tmp|temp|partial|incomplete)$|"
        r"(\.|\d[-_])(tmp|temp|partial|incomplete)/|"
        r"\.part$|\.orbax-checkpoint-tmp|\.tempstate";
    pub WEIGHTS = r"\.(pt|pth|ckpt|keras|h5|hdf5|safetensors|bin|pkl|pickle|npy|npz|msgpack|"
        r"pdparams|pdopt|distcp|nemo|tar|zip|joblib)$";
    pub MEDIA = r"\.(png|jpe?g|gif|svg|pdf|html|wav|mp3|mp4|webp)$";
    DOCUMENT = r"^\.|^readme|^license|\.(json|ya?ml|toml|txt|md|py|sh|cfg|ini|out|err|tsv)$";
    STATE = r"state|ckpt|checkpoint|step|last|model|weights|progress|save";
    SETTINGS = r"config|args|tokenizer|trainer_state|index|results";
    /// Lightning and Keras put all of a save into one such file.
    pub SAVE_IN_ONE_FILE = r"((epoch|step)=\d[ -~]*|^last(-v\d+)?)\.ckpt$|\.keras$";
    /// Not written at every save, and not the one to go on from.
    pub OCCASIONAL = r"best|final";
}

pub fn last_name(name: &str) -> &str {
    split_key(name).1
}

/// The folder that `name` lies in, with its slash. Empty at the top.
pub fn folder_of(name: &str) -> &str {
    split_key(name).0
}

/// The folders on the way to `name`, the outermost first.
pub fn folders_of(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('/').map(|(slash, _)| &name[..slash])
}

pub fn without_digits(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// Whether a script might resume from it, as opposed to settings, notes and pictures.
pub fn may_hold_state(name: &str) -> bool {
    let name = last_name(name);
    let is_state = || STATE.matches(name) && !SETTINGS.matches(name);
    let is_flag = name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    WEIGHTS.matches(name)
        || (!is_flag && !MEDIA.matches(name) && (!DOCUMENT.matches(name) || is_state()))
}

/// The job's own additions.
#[derive(Default)]
pub struct Rules {
    marker: GlobSet,
    pub marker_text: String,
    logs: GlobSet,
    own_logs: Vec<PathBuf>,
    staged: Vec<PathBuf>,
}

impl Rules {
    pub fn new(marker: Option<&str>, logs: &[String]) -> Result<Self> {
        let logs = logs.iter().map(|glob| glob.trim_start_matches("./").trim_end_matches('/'));
        let logs = glob_set(Vec::from_iter(logs.chain(LOGS)))?;
        let marker_text = marker.unwrap_or_default().into();
        Ok(Self { marker: glob_set(Vec::from_iter(marker))?, marker_text, logs, ..Self::default() })
    }

    /// `root` is the canonical path of the checkpoint folder. Blocks.
    pub fn of(settings: &Checkpoint, root: &Path) -> Result<Self> {
        let inside = |path: &PathBuf| {
            let path = path.canonicalize().or_else(|_| std::path::absolute(path)).ok()?;
            Some(path.strip_prefix(root).ok()?.to_owned()).filter(|rest| rest.file_name().is_some())
        };
        let streams = ["/proc/self/fd/1", "/proc/self/fd/2"].map(PathBuf::from);
        Ok(Self {
            own_logs: settings.own_logs.iter().chain(&streams).filter_map(inside).collect(),
            staged: settings.staged.iter().filter_map(inside).collect(),
            ..Self::new(settings.marker.as_deref(), &settings.logs)?
        })
    }

    /// No part of any generation, and never touched.
    pub fn is_ignored(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        // NFS renames a file that is removed while it is open.
        [&b".trainit"[..], b".nfs", b".fuse_hidden"].iter().any(|start| name.starts_with(start))
            || name == b"lost+found"
            || name.ends_with(b".lock")
            || self.staged.iter().any(|staged| path.starts_with(staged))
    }

    pub fn is_log(&self, path: &Path) -> bool {
        let is_named = |part: &Path| {
            self.logs.is_match(part) || part.file_name().is_some_and(|it| self.logs.is_match(it))
        };
        self.own_logs.iter().any(|own| path.starts_with(own))
            || MEDIA.matches(&path.to_string_lossy())
            || path.ancestors().any(is_named)
    }

    pub fn add_log(&mut self, path: PathBuf) {
        self.own_logs.push(path);
    }

    pub fn has_own_marker(&self) -> bool {
        !self.marker.is_empty()
    }

    pub fn is_own_marker(&self, name: &str) -> bool {
        self.has_own_marker() && self.marker.is_match(path_of(last_name(name)))
    }

    /// Whether it vouches for the files around it. The job's own marker replaces all others.
    pub fn is_marker(&self, name: &str) -> bool {
        if self.has_own_marker() { self.is_own_marker(name) } else { is_known_marker(name) }
    }
}

pub fn is_known_marker(name: &str) -> bool {
    FRAMEWORK_MARKER.matches(last_name(name)) || USUAL_MARKER.matches(last_name(name))
}

fn glob_set(globs: Vec<&str>) -> Result<GlobSet> {
    let globs = globs.into_iter().map(Glob::new).collect::<Result<Vec<_>, _>>();
    globs.and_then(GlobSet::new).or_error(ErrorKind::Settings, "a pattern of `checkpoint`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_known_by_its_name_or_its_folders() {
        let rules = Rules::new(None, &["samples/".into(), "eval/*.txt".into()]).unwrap();
        let logs = "runs/a/events.out.tfevents.1 a.log v/metrics.csv wandb/run-1/files/x \
                    a/samples/1.npy eval/a.txt log.txt loss.png";
        logs.split(' ').for_each(|name| assert!(rules.is_log(name.as_ref()), "{name}"));
        for name in ["catalog.txt", "a.log.pt", "catalog", "eval/a.pt", "not-wandb/x"] {
            assert!(!rules.is_log(name.as_ref()), "{name}");
        }
    }

    #[test]
    fn state_is_told_from_settings_and_pictures() {
        for name in ["last.pt", "state.json", "step.txt", "a/weights", "ckpt-1.index"] {
            assert!(may_hold_state(name), "{name}");
        }
        for name in ["config.json", "model_config.yaml", "notes.txt", "RUNNING", "step-1.png"] {
            assert!(!may_hold_state(name), "{name}");
        }
    }

    #[test]
    fn temporary_names_are_known() {
        for name in ["c-1/.tmpAb3", "last.pt.tmp", "5.orbax-checkpoint-tmp-0/a", "step-3.tmp/a"] {
            assert!(TEMPORARY.matches(name), "{name}");
        }
        for name in ["attempt/a", "template.pt", "part", "temp=0.7/a", "low_temp/a", "tmp/a"] {
            assert!(!TEMPORARY.matches(name), "{name}");
        }
    }
}
