//! Turns the keys below a prefix into files and folders.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tracing::warn;

use super::wire::Entry;
use crate::base::error::Error;
use crate::data::fault::{Fallible, shown};
use crate::data::store::object::{Kind, Object};

/// How Hadoop and EMR mark a folder.
const FOLDER_SUFFIX: &str = "_$folder$";

pub struct Tree {
    base: Arc<str>,
    objects: Vec<Object>,
    /// The keys that are not the base and a name, since they hold `//`.
    odd_keys: HashMap<usize, String>,
    /// About the first key that cannot become a file.
    flaw: Option<Error>,
}

pub fn object(base: &Arc<str>, name: &str, entry: &Entry) -> Object {
    Object {
        name: name.into(),
        base: base.clone(),
        size: entry.size,
        version: entry.version.clone(),
        ranged: entry.size.is_some(),
        time: entry.time,
        ..Object::default()
    }
}

fn flaw(parts: &[&str]) -> Option<&'static str> {
    parts.iter().find_map(|&part| match part {
        ".." => Some("leads outside the destination"),
        "." => Some("has a `.` part, which HTTP clients drop"),
        _ => part.contains('\0').then_some("holds a NUL, which no file's name can"),
    })
}

impl Tree {
    pub fn new(base: &str) -> Self {
        Self { base: base.into(), objects: Vec::new(), odd_keys: HashMap::new(), flaw: None }
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.flaw.is_none()
    }

    pub fn add(&mut self, entry: Entry) {
        let Some(rest) = entry.key.strip_prefix(&*self.base) else { return };
        let size = entry.size.unwrap_or(0);
        let marked = rest.strip_suffix(FOLDER_SUFFIX).filter(|name| size == 0 && !name.is_empty());
        let is_folder =
            entry.is_folder || marked.is_some() || rest.is_empty() || rest.ends_with('/');
        let parts = marked.unwrap_or(rest).split('/');
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        let (name, key) = (parts.join("/"), || shown(entry.key.as_ref()));
        if is_folder && size > 0 {
            warn!("{} marks a folder, so its own {size} bytes are left out", key());
        }
        match (flaw(&parts), is_folder) {
            (None, true) if !name.is_empty() => self.objects.push(Object::folder(name)),
            (_, true) => {}
            (Some(flaw), false) => {
                let error = Error::data(format!("the key {} {flaw}", key()));
                self.flaw.get_or_insert(error.hint("rename it, or leave it out with a pattern"));
            }
            (None, false) => {
                if name != rest {
                    self.odd_keys.insert(self.objects.len(), entry.key.clone());
                }
                self.objects.push(object(&self.base, &name, &entry));
            }
        }
    }

    /// The objects, and the keys of those whose names do not spell them.
    pub fn finish(mut self) -> Fallible<(Vec<Object>, HashMap<PathBuf, String>)> {
        if let Some(flaw) = self.flaw {
            return Err(flaw.into());
        }
        let parents = self.objects.iter().flat_map(|object| object.name.ancestors().skip(1));
        let parents: HashSet<&Path> = parents.collect();
        let parents: HashSet<PathBuf> = parents.into_iter().map(Path::to_owned).collect();
        let marked = self.objects.iter().filter(|object| object.kind == Kind::Folder);
        let marked: HashSet<PathBuf> = marked.map(|object| object.name.clone()).collect();
        let (mut odd_keys, mut shadowed) = (HashMap::new(), HashSet::new());
        let twins = self.twins()?;
        for (index, object) in self.objects.iter_mut().enumerate() {
            if object.kind == Kind::Folder || twins.contains(&index) {
                continue;
            }
            let name = object.name.clone();
            match (object.size, parents.contains(&name), marked.contains(&name)) {
                // Some tools mark a folder with an empty object of its name.
                (Some(0), true, _) | (Some(0), _, true) => *object = Object::folder(name),
                (_, true, _) => {
                    let cause = format!("{} is both an object and a folder", shown(&name));
                    let hint = "rename one of them, or leave it out with a pattern";
                    return Err(Error::data(cause).hint(hint).into());
                }
                (_, false, is_marked) => {
                    odd_keys.extend(self.odd_keys.remove(&index).map(|key| (name.clone(), key)));
                    shadowed.extend(is_marked.then_some(name));
                }
            }
        }
        let mut indices = 0..;
        self.objects.retain(|object| {
            let is_twin = indices.next().is_some_and(|index| twins.contains(&index));
            !(is_twin || (object.kind == Kind::Folder && shadowed.contains(&object.name)))
        });
        Ok((self.objects, odd_keys))
    }

    /// The files that land where an equal one does. Fails if they are not equal.
    fn twins(&self) -> Fallible<HashSet<usize>> {
        let odd: HashSet<_> = self.odd_keys.keys().map(|&at| &self.objects[at].name).collect();
        let key = |at: usize| self.odd_keys.get(&at).cloned().unwrap_or(self.objects[at].key());
        let (mut first, mut twins) = (HashMap::new(), HashSet::new());
        for (index, object) in self.objects.iter().enumerate() {
            if object.kind == Kind::Folder || !odd.contains(&object.name) {
                continue;
            }
            let at = *first.entry(&object.name).or_insert(index);
            let other = &self.objects[at];
            let same = object.size == other.size
                && (object.size == Some(0) || object.version == other.version);
            if !same {
                let [one, two] = [at, index].map(|at| shown(key(at).as_ref()));
                let name = shown(&object.name);
                let cause = format!("the keys {one} and {two} differ, and both are {name}");
                return Err(Error::data(cause).hint("remove or rename one of them").into());
            }
            twins.extend((at != index).then_some(index));
        }
        Ok(twins)
    }
}
