//! What a checkpoint folder holds, on a disk or in a generation, and whether all of it is whole.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::diary::Checked;
use crate::layout::{LOG, Layout, POINTER, Stamp, Style};

#[derive(Default)]
pub struct View {
    pub files: BTreeMap<String, Vec<u8>>,
    pub folders: BTreeSet<String>,
}

impl View {
    /// What vanishes meanwhile is left out.
    pub fn of(root: &Path) -> Self {
        let mut view = Self::default();
        for entry in walkdir::WalkDir::new(root).min_depth(1).into_iter().flatten() {
            let name = entry.path().strip_prefix(root).unwrap().to_str().unwrap().to_owned();
            if entry.file_type().is_dir() {
                view.folders.insert(name);
            } else if let Ok(bytes) = std::fs::read(entry.path()) {
                view.files.insert(name, bytes);
            }
        }
        view
    }

    /// Its saves, oldest first, if each is whole and there is nothing else.
    pub fn whole_saves(&self, layout: &Layout, node: usize) -> Checked<Vec<Stamp>> {
        let saves = self.by_step(layout).into_iter();
        let saves = saves.map(|(step, paths)| self.whole_save(layout, node, step, &paths));
        let saves = saves.collect::<Checked<Vec<_>>>()?;
        let newest = saves.last().filter(|_| layout.style == Style::DeepSpeed);
        let due = newest.map(|save| layout.save_name(save.step));
        match self.files.get(POINTER).map(|bytes| String::from_utf8_lossy(bytes).into_owned()) {
            named if named == due => Ok(saves),
            named => Err(format!("`{POINTER}` names {named:?}, and the saves are {saves:?}")),
        }
    }

    /// The paths of each save. An empty folder counts, as a script would try to resume from it.
    pub fn by_step(&self, layout: &Layout) -> BTreeMap<Option<u64>, Vec<&str>> {
        let mut saves = BTreeMap::<_, Vec<_>>::new();
        for path in self.files.keys().chain(&self.folders) {
            if path != LOG && path != POINTER && !path.starts_with(".trainit") {
                let paths = saves.entry(layout.style.step_in(path)).or_default();
                paths.extend(self.files.contains_key(path).then_some(path.as_str()));
            }
        }
        saves
    }

    pub fn whole_save(
        &self,
        layout: &Layout,
        node: usize,
        step: Option<u64>,
        paths: &[&str],
    ) -> Checked<Stamp> {
        let parts = layout.parts_seen_by(node, step.unwrap_or(0));
        let due: BTreeSet<_> = parts.iter().map(|part| part.path.as_str()).collect();
        if due != paths.iter().copied().collect() {
            return Err(format!("a torn save of step {step:?}: it has {paths:?} of {due:?}"));
        }
        let stamp = self.one_stamp(paths)?;
        let is_right = |part: &&crate::layout::Part| {
            step.is_none_or(|step| step == stamp.step)
                && self.files[&part.path] == part.bytes(stamp)
        };
        match parts.iter().find(|part| !is_right(part)) {
            None => Ok(stamp),
            Some(part) => {
                let bytes = &self.files[&part.path];
                let start = String::from_utf8_lossy(&bytes[..bytes.len().min(60)]);
                let sizes = format!("{} bytes of {}", bytes.len(), part.size);
                Err(format!("a torn save: {} has {sizes}, from {start}", part.path))
            }
        }
    }

    /// The save that all these files are of.
    pub fn one_stamp(&self, paths: &[&str]) -> Checked<Stamp> {
        let stamps: Vec<_> = paths.iter().map(|path| Stamp::of(&self.files[*path])).collect();
        match stamps[0] {
            _ if stamps.contains(&None) => Err(format!("a torn save: {paths:?} are {stamps:?}")),
            Some(stamp) if stamps.iter().all(|other| *other == stamps[0]) => Ok(stamp),
            _ => Err(format!("a mixed save: {paths:?} are {stamps:?}")),
        }
    }
}
