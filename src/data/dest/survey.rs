//! Compares what a destination holds with what it should hold.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use super::books::{DRAFT, MANIFEST, PLAN};
use super::manifest::{Entry, Line};
use super::sources::Asked;
use super::{Dest, Wanted};
use crate::data::fault::Fallible;
use crate::data::folders::Folders;
use crate::data::id::Id;
use crate::data::transfer::session::Session;

/// What becomes of an object in the manifest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// It is whole, and is the wanted object with this index.
    Keep(usize),
    /// It came from a source that was not asked for this time, and stays.
    Foreign,
    Drop,
}

/// An object in the manifest.
pub struct Listed {
    pub source: Id,
    pub id: Id,
    pub fate: Fate,
}

pub struct Survey {
    pub listed: Vec<Listed>,
    /// The sources that go altogether.
    pub unnamed: HashSet<Id>,
    /// For each wanted object, whether it is in place.
    present: Vec<bool>,
}

impl Survey {
    pub fn has(&self, wanted: usize) -> bool {
        self.present[wanted]
    }

    pub fn is_current(&self) -> bool {
        self.present.iter().all(|&present| present)
            && self.listed.iter().all(|object| object.fate != Fate::Drop)
    }

    pub fn fate(&self, object: usize) -> Fate {
        self.listed.get(object).map_or(Fate::Drop, |object| object.fate)
    }
}

impl Dest {
    pub fn survey(
        &self,
        session: &Session,
        asked: &Asked,
        wanted: &Wanted,
        unnamed: &HashSet<Id>,
    ) -> Fallible<Survey> {
        let (present, unnamed) = (vec![false; wanted.len()], unnamed.clone());
        let mut survey = Survey { listed: Vec::new(), unnamed, present };
        let covers = self.inspect(session, asked, wanted, &mut survey)?;
        self.drop_uncovered(asked, wanted, covers, &mut survey);
        survey.present.fill(false);
        for object in &survey.listed {
            if let Fate::Keep(index) = object.fate {
                survey.present[index] = true;
            }
        }
        Ok(survey)
    }

    /// Gives each object its fate, and returns which are covered by which.
    fn inspect(
        &self,
        session: &Session,
        asked: &Asked,
        wanted: &Wanted,
        survey: &mut Survey,
    ) -> Fallible<HashSet<(usize, Id)>> {
        let (mut manifest, mut folders) = (self.books.list(MANIFEST)?, Folders::new(&self.dir));
        let is_trusted = self.record.is_trusted();
        // What the other nodes of this job have done to their files is the job's own business.
        let sources = asked.parts.iter().map(|part| part.id);
        let running: Vec<_> = sources.filter(|&id| self.is_used_by_own_job(id, asked)).collect();
        // A path that is not as listed, unless a later line explains it.
        let (mut suspects, mut covers) = (HashMap::<PathBuf, usize>::new(), HashSet::new());
        while let Some(line) = manifest.next()? {
            session.check()?;
            let (entry, path) = match line {
                Line::Entry(entry, path) => (entry, path),
                Line::Object { source, id } => {
                    let index = wanted.get_index_of(&id);
                    let fate = match index.filter(|&index| is_trusted && !survey.present[index]) {
                        Some(index) => {
                            survey.present[index] = true;
                            Fate::Keep(index)
                        }
                        None if asked.names(source) || survey.unnamed.contains(&source) => {
                            Fate::Drop
                        }
                        None => Fate::Foreign,
                    };
                    survey.listed.push(Listed { source, id, fate });
                    continue;
                }
            };
            let number = survey.listed.len().saturating_sub(1);
            if !matches!(survey.fate(number), Fate::Keep(_)) {
                continue;
            }
            if let Entry::Covered { by } = entry {
                covers.insert((number, by));
                continue;
            }
            if !suspects.is_empty()
                && let Some(earlier) = suspects.remove(&path)
                && earlier != number
                && !entry.is_vague()
            {
                survey.listed[earlier].fate = Fate::Drop;
            }
            match Entry::at(&mut folders, &path) {
                Ok(Some(found)) if entry.describes(found) => {}
                Ok(Some(_)) if running.contains(&survey.listed[number].source) => {}
                Ok(Some(_)) => drop(suspects.insert(path, number)),
                Ok(None) | Err(_) => survey.listed[number].fate = Fate::Drop,
            }
        }
        suspects.into_values().for_each(|object| survey.listed[object].fate = Fate::Drop);
        Ok(covers)
    }

    /// An object that lacks a file is whole only while the one that covers it still has the right.
    fn drop_uncovered(
        &self,
        asked: &Asked,
        wanted: &Wanted,
        covers: HashSet<(usize, Id)>,
        survey: &mut Survey,
    ) {
        if covers.is_empty() {
            return;
        }
        let numbers = survey.listed.iter().enumerate().map(|(number, object)| (object.id, number));
        let numbers: HashMap<_, _> = numbers.collect();
        let holds = |survey: &Survey, number: usize, by: &Id| {
            let Fate::Keep(index) = survey.fate(number) else { return true };
            let Some(upper) = numbers.get(by).map(|&by| &survey.listed[by]) else { return false };
            let origin = self.record.origin(upper.source);
            match upper.fate {
                Fate::Keep(later) => {
                    let was_overlay = origin.is_some_and(|origin| origin.overlaid);
                    later > index && (wanted[later].source.request.overlay || !was_overlay)
                }
                Fate::Foreign => origin
                    .is_some_and(|origin| asked.yields_to(origin, &wanted[index].source.request)),
                Fate::Drop => false,
            }
        };
        loop {
            let bare = covers.iter().filter(|(number, by)| !holds(survey, *number, by));
            let bare: Vec<_> = bare.map(|&(number, _)| number).collect();
            if bare.is_empty() {
                return;
            }
            bare.into_iter().for_each(|number| survey.listed[number].fate = Fate::Drop);
        }
    }

    /// Leaves the data as it is, flushing it if that is still owed.
    pub fn keep(&mut self, asked: &Asked) -> Fallible<()> {
        // What an interrupted run left is never read, so it may stay on a read-only volume.
        self.remove_work();
        let _ = (self.books.remove(DRAFT), self.books.remove(PLAN));
        self.enter(asked, asked.parts.iter())?;
        self.flush_if_owed()
    }
}
