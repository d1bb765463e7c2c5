//! One changed save beside the whole ones.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use super::case::{Case, Changed, is_fresh_marker, is_pointer_to};
use super::naming::without_digits;
use super::saves::{SaveId, save_of};
use super::sight::Change;
use crate::data::fault::shown;
use crate::data::generation::Entry;
use crate::data::names::path_of;

pub struct Study<'s, 'a> {
    pub case: &'s Case<'a>,
    pub save: &'s Changed<'a>,
    /// The whole files that it had, and those of them that have been written again.
    pub old: Vec<&'a Entry>,
    pub rewritten: Vec<&'a Entry>,
    pub fresh: HashSet<(&'a str, u32)>,
    /// The save before it, or its own earlier version. Only one of this job's size counts.
    pub precedent: Vec<&'a Entry>,
    /// Its own markers, and the pointers that name it.
    pub markers: Vec<&'a Change>,
    /// For each kind of file, the smallest size in the precedent.
    pub usual_sizes: OnceCell<HashMap<String, u64>>,
}

pub fn say(name: &str, how: &str) -> String {
    format!("{} {how}", shown(&path_of(name)))
}

impl<'s, 'a> Study<'s, 'a> {
    pub fn new(case: &'s Case<'a>, save: &'s Changed<'a>) -> Self {
        let (base, snapshot) = (case.base, &case.base.snapshot);
        let old = Vec::from_iter(base.files(&save.id).filter(|it| it.points_to.is_none()));
        let fresh = save.files.iter().map(|file| (&*file.entry.name, file.entry.node));
        let fresh = HashSet::from_iter(fresh);
        let names: HashSet<_> = fresh.iter().map(|&(name, _)| name).collect();
        let rewritten = Vec::from_iter(old.iter().copied().filter(|it| names.contains(&*it.name)));
        let mut precedent = match &save.id {
            Some(_) if old.is_empty() => Vec::from_iter(Self::before(case, save)),
            _ if rewritten.is_empty() => Vec::new(),
            _ => old.clone(),
        };
        precedent.retain(|it| snapshot.size == case.size && it.written >= snapshot.size_since);
        let is_its = |marker: &&Change| {
            case.rules.is_own_marker(&marker.entry.name) || is_pointer_to(&marker.entry, save)
        };
        let is_inner = |file: &&Change| {
            case.rules.is_marker(&file.entry.name) && is_fresh_marker(file, case.rules)
        };
        let outer = case.outer_markers.iter().copied().filter(is_its);
        let markers = save.files.iter().copied().filter(is_inner).chain(outer).collect();
        Self { case, save, old, rewritten, fresh, precedent, markers, usual_sizes: OnceCell::new() }
    }

    /// The files of the whole save that comes before `save`, at any size of the job.
    pub fn before(case: &'s Case<'a>, save: &Changed) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let is_before = |other: &&Option<SaveId>| {
            other.as_ref().zip(save.id.as_ref()).is_some_and(|(other, own)| other.is_before(own))
        };
        let base = case.base;
        let earlier = base.saves.range(..&save.id).rev().map(|(id, _)| id).take_while(is_before);
        let mut with_files = earlier.filter(|id| base.files(id).next().is_some());
        with_files.next().map(|id| base.files(id)).into_iter().flatten()
    }

    /// Files that are only added to a whole save need no marker.
    pub fn is_a_new_save(&self) -> bool {
        self.old.is_empty() || !self.rewritten.is_empty()
    }

    pub fn is_certain(&self) -> bool {
        self.save.id.as_ref().is_some_and(|id| id.is_certain)
    }

    pub fn is_folder(&self) -> bool {
        self.save.id.as_ref().is_some_and(SaveId::is_folder)
    }

    /// A name without what differs from one save to the next. In a folder it starts with a slash.
    pub fn inner<'n>(&self, entry: &'n Entry) -> std::borrow::Cow<'n, str> {
        match save_of(&entry.name, &entry.kind, self.case.size.ranks) {
            Some((id, root)) if id.is_folder() => entry.name[root.len()..].into(),
            Some(_) => without_digits(&entry.name).into(),
            None => entry.name.as_str().into(),
        }
    }

    pub fn has(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.save.files.iter().any(|file| is_wanted(&self.inner(&file.entry)))
    }
}
