//! The variables that `init` exports: for jobs, and as a file that a shell can source.

use std::fs;
use std::io;
use std::path::Path;

use super::folder::{Folder, StateFile};
use super::inventory::Inventory;
use crate::base::error::Result;
use crate::base::stored;
use crate::base::words::quoted;
use crate::fleet::files;
use crate::fleet::protocol::{Env, Exports, Occasion};
use crate::os::host::inherited;

pub const FILE: &str = "trainit.env";
const HEADER: &str = "# Written by `trainit fleet init`. Load it with: . ./trainit.env\n";
/// Names the host's folder, for a job that runs in a fresh one.
const DIR_VARIABLE: &str = "FLEET_DIR";

/// What a folder exports once a command has brought `wanted` to it.
pub fn adopted(present: &Exports, wanted: &Exports, occasion: Occasion) -> Exports {
    let mut exports = match occasion {
        Occasion::Run => present.clone(),
        Occasion::Init | Occasion::Update => Exports::default(),
    };
    exports.values.extend(wanted.values.clone());
    exports.paths.extend(wanted.paths.clone());
    exports
}

/// What the folder exports, followed by `env`, which therefore wins.
pub fn before(env: Env, folder: &Folder) -> Result<Env> {
    Ok([variables(&folder.dir, &Inventory::load(folder)?.exports), env].concat())
}

/// A search path lists each exported folder once, even if the inherited value has it too.
pub fn variables(dir: &Path, exports: &Exports) -> Env {
    let mut variables = vec![(DIR_VARIABLE.to_owned(), dir.display().to_string())];
    variables.extend(exports.values.clone());
    for (name, patterns) in &exports.paths {
        let mut folders = folders(dir, patterns);
        let inherited =
            exports.values.get(name).cloned().or_else(|| inherited::var(name).map(Into::into));
        let inherited = inherited.unwrap_or_default();
        // An empty entry would mean the current folder.
        let others =
            inherited.split(':').filter(|f| !f.is_empty() && !folders.iter().any(|o| o == f));
        folders.extend(others.map(String::from).collect::<Vec<_>>());
        variables.push((name.clone(), folders.join(":")));
    }
    variables
}

fn folders(dir: &Path, patterns: &[String]) -> Vec<String> {
    let paths = patterns.iter().flat_map(|pattern| files::expand(dir, pattern));
    let unique: indexmap::IndexSet<_> = paths.map(|path| path.display().to_string()).collect();
    unique.into_iter().collect()
}

/// Says whether the file had to change. Sourcing it twice gives the same values as once.
pub fn write_file(dir: &Path, exports: &Exports) -> io::Result<bool> {
    let path = dir.join(FILE);
    let present = fs::read_to_string(&path).ok();
    if present.as_ref().is_some_and(|text| !text.starts_with(HEADER)) {
        if *exports == Exports::default() {
            return Ok(false);
        }
        return Err(io::Error::other("a file of that name exists, and trainit did not write it"));
    }
    let mut text = String::new();
    for (name, value) in &exports.values {
        text += &format!("export {name}={}\n", quoted(value));
    }
    for (name, patterns) in &exports.paths {
        for folder in folders(dir, patterns).iter().rev().map(|folder| quoted(folder)) {
            let prepend = format!("export {name}={folder}\"${{{name}:+:${name}}}\"");
            text += &format!("case \":${{{name}-}}:\" in *:{folder}:*) ;; *) {prepend} ;; esac\n");
        }
    }
    let wanted = (!text.is_empty()).then(|| format!("{HEADER}{text}"));
    match &wanted {
        _ if wanted == present => Ok(false),
        Some(text) => stored::replace(&path, text.as_bytes()).map(|()| true),
        None => fs::remove_file(path).map(|()| true),
    }
}
