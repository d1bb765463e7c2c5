//! Compares what a destination holds with what it should hold.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use super::asked::{Asked, Wanted};
use super::destination::Dest;
use super::manifest::{Entry, Line};
use crate::data::fault::Fallible;
use crate::data::folders::Folders;
use crate::data::id::Id;
use crate::data::source::Item;

/// What becomes of an object in the manifest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// It is whole, and is the wanted object with this index.
    Keep(usize),
    /// It came from a source that was not asked for this time, and stays.
    Ignore,
    Remove,
}

/// An object in the manifest.
pub struct Listed {
    pub source: Id,
    pub id: Id,
    pub action: Action,
}

pub struct Survey<'a> {
    pub(super) asked: &'a Asked<'a>,
    pub(super) wanted: &'a Wanted,
    pub(super) listed: Vec<Listed>,
    /// The sources that go altogether.
    pub(super) unnamed: &'a HashSet<Id>,
    /// For each wanted object, whether it is in place.
    present: Vec<bool>,
}

pub fn survey<'a>(
    dest: &Dest,
    asked: &'a Asked,
    wanted: &'a Wanted,
    unnamed: &'a HashSet<Id>,
) -> Fallible<Survey<'a>> {
    let present = vec![false; wanted.len()];
    let mut survey = Survey { asked, wanted, listed: Vec::new(), unnamed, present };
    let covers = survey.inspect(dest)?;
    if !covers.is_empty() {
        survey.remove_uncovered(dest, covers);
    }
    survey.present.fill(false);
    for object in &survey.listed {
        if let Action::Keep(index) = object.action {
            survey.present[index] = true;
        }
    }
    Ok(survey)
}

/// Pairs of an object's number and the id of an object that covers one of its paths.
type Covers = HashSet<(usize, Id)>;

impl Survey<'_> {
    /// The wanted objects that are not in place, each with its index.
    pub fn missing(&self) -> impl Iterator<Item = (usize, &Item)> {
        self.wanted.values().enumerate().filter(|&(index, _)| !self.present[index])
    }

    pub fn is_current(&self) -> bool {
        self.present.iter().all(|&present| present) && !self.removes_any()
    }

    pub(super) fn removes_any(&self) -> bool {
        self.listed.iter().any(|object| object.action == Action::Remove)
    }

    pub(super) fn action(&self, object: usize) -> Action {
        self.listed.get(object).map_or(Action::Remove, |object| object.action)
    }

    /// Chooses each object's action, by comparing its files with the manifest.
    fn inspect(&mut self, dest: &Dest) -> Fallible<Covers> {
        let (mut manifest, mut folders) = (dest.state.manifest()?, Folders::new(&dest.dir));
        let (asked, is_trusted) = (self.asked, dest.record.is_trusted());
        // Changes that the other nodes of this job have made to the files are left alone.
        let sources = asked.parts.iter().map(|part| part.id);
        let running: Vec<_> = sources.filter(|&id| dest.is_used_by_own_job(id, asked)).collect();
        // Paths that are not as listed. A later line of the same archive may still explain one.
        let (mut changed, mut covers) = (HashMap::<PathBuf, usize>::new(), Covers::new());
        while let Some(line) = manifest.next()? {
            (dest.check)()?;
            let (entry, path) = match line {
                Line::Entry(entry, path) => (entry, path),
                Line::Object { source, id } => {
                    let index = self.wanted.get_index_of(&id);
                    let action = match index.filter(|&index| is_trusted && !self.present[index]) {
                        Some(index) => {
                            self.present[index] = true;
                            Action::Keep(index)
                        }
                        None if asked.names(source) || self.unnamed.contains(&source) => {
                            Action::Remove
                        }
                        None => Action::Ignore,
                    };
                    self.listed.push(Listed { source, id, action });
                    continue;
                }
            };
            let number = manifest.object();
            if !matches!(self.action(number), Action::Keep(_)) {
                continue;
            }
            if let Entry::Covered { by } = entry {
                covers.insert((number, by));
                continue;
            }
            if !changed.is_empty()
                && let Some(earlier) = changed.remove(&path)
                && earlier != number
                && !entry.is_v1()
            {
                self.listed[earlier].action = Action::Remove;
            }
            match Entry::at(&mut folders, &path) {
                Ok(Some(found)) if entry.describes(found) => {}
                Ok(Some(_)) if running.contains(&self.listed[number].source) => {}
                Ok(Some(_)) => drop(changed.insert(path, number)),
                Ok(None) | Err(_) => self.listed[number].action = Action::Remove,
            }
        }
        changed.into_values().for_each(|object| self.listed[object].action = Action::Remove);
        Ok(covers)
    }

    /// An object with a covered path is whole only while the other object may still cover it.
    fn remove_uncovered(&mut self, dest: &Dest, covers: Covers) {
        let Self { asked, wanted, .. } = *self;
        let numbers: HashMap<_, _> = self.listed.iter().map(|object| object.id).zip(0..).collect();
        let holds = |survey: &Self, number: usize, by: &Id| {
            let Action::Keep(index) = survey.action(number) else { return true };
            let Some(upper) = numbers.get(by).map(|&by: &usize| &survey.listed[by]) else {
                return false;
            };
            let staged = dest.record.source(upper.source);
            let request = &wanted[index].source.request;
            match upper.action {
                Action::Keep(later) => {
                    let was_overlay = staged.is_some_and(|staged| staged.overlaid);
                    later > index && (wanted[later].source.request.overlay || !was_overlay)
                }
                Action::Ignore => staged.is_some_and(|staged| asked.yields_to(staged, request)),
                Action::Remove => false,
            }
        };
        loop {
            let bare: Vec<_> = covers.iter().filter(|(it, by)| !holds(self, *it, by)).collect();
            if bare.is_empty() {
                return;
            }
            bare.into_iter().for_each(|&(number, _)| self.listed[number].action = Action::Remove);
        }
    }
}
