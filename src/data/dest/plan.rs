//! The next manifest, written before anything in the destination is touched: the objects that
//! stay, and then the new ones.

use std::io;
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, File};

use super::destination::Dest;
use super::manifest::{Entry, Writer};
use super::state::PLAN;
use super::survey::{Action, Survey};
use super::work::Work;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{Folders, Time, open_folder};
use crate::data::id::Id;
use crate::data::source::Item;
use crate::data::store::Kind;

pub struct Plan<'a> {
    pub survey: &'a Survey<'a>,
    pub work: &'a Work,
    /// In the order of the list.
    pub objects: Vec<Planned>,
}

pub struct Planned {
    pub source: Id,
    pub id: Id,
    /// Its index among the wanted objects, if it is one.
    pub wanted: Option<usize>,
    pub place: Place,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// In the destination, with this number in the manifest.
    Listed(usize),
    /// In the work folder, as one file, or still to be made as a link or folder.
    Single,
    /// In the work folder, unpacked.
    Tree,
}

impl<'a> Plan<'a> {
    pub fn write(dest: &Dest, survey: &'a Survey, work: &'a Work) -> Fallible<Self> {
        let mut plan = Self { survey, work, objects: Vec::new() };
        let mut list = dest.state.create_list(PLAN)?;
        dest.state.manifest()?.copy_to(&mut list, |it| survey.action(it) != Action::Remove)?;
        for (number, object) in survey.listed.iter().enumerate() {
            let wanted = match object.action {
                Action::Keep(index) => Some(index),
                Action::Ignore => None,
                Action::Remove => continue,
            };
            // What the old record did not trust gets an id that no wanted object has.
            let id = if dest.record.is_trusted() { object.id } else { Id::default() };
            let (source, place) = (object.source, Place::Listed(number));
            plan.objects.push(Planned { source, id, wanted, place });
        }
        for (index, item) in survey.missing() {
            let (source, id) = (survey.asked.part_of(item).id, item.id);
            list.object(source, id)?;
            let place = plan.list_new(item, &mut list)?;
            plan.objects.push(Planned { source, id, wanted: Some(index), place });
        }
        list.finish()?;
        Ok(plan)
    }

    pub fn item(&self, object: usize) -> Option<&Item> {
        self.objects.get(object)?.wanted.map(|index| &self.survey.wanted[index])
    }

    pub fn is_new(&self, object: usize) -> bool {
        self.objects.get(object).is_some_and(|it| !matches!(it.place, Place::Listed(_)))
    }

    /// Opens the file that the object has for `path`.
    pub fn open(&self, dest: &Dir, object: usize, path: &Path) -> io::Result<File> {
        match self.item(object).filter(|_| self.is_new(object)) {
            None => dest.open(path),
            Some(item) if self.objects[object].place == Place::Tree => {
                let under = &self.survey.asked.part_of(item).under;
                let inner = path.strip_prefix(under).unwrap_or(path);
                self.work.dir.open(PathBuf::from(item.id.to_string()).join(inner))
            }
            Some(item) => self.work.dir.open(item.id.to_string()),
        }
    }

    fn list_new(&self, item: &Item, list: &mut Writer) -> Fallible<Place> {
        let (object, work, name) = (item.object(), self.work, item.id.to_string());
        let under = &self.survey.asked.part_of(item).under;
        let mut add = |entry: Entry, path: &Path| {
            if !entry.is_folder() {
                item.source.store.refuse_to_overwrite(path)?;
            }
            list.entry(entry, &under.join(path))
        };
        let entry = match &object.kind {
            Kind::Link(target) => Entry::link(target),
            Kind::Folder => {
                Entry::Folder(object.mode.map(|mode| work.options.mode(mode)).zip(object.time))
            }
            Kind::File => Entry::of(&work.dir, name.as_ref()).writing(&object.name)?,
        };
        if object.kind != Kind::File || !entry.is_folder() {
            return add(entry, &object.name).map(|()| Place::Single);
        }
        let tree = open_folder(&work.dir, name.as_ref()).writing(&object.name)?;
        let (mut entries, mut folders) = (work.list(item)?, Folders::new(&tree));
        // Every file system that keeps nanoseconds can store these times as they are.
        let is_kept = |time: Time| work.keeps_times && (0..1 << 31).contains(&time.seconds);
        while let Some((_, mut entry, path)) = entries.next_entry()? {
            if matches!(entry, Entry::File { time, .. } if !time.is_some_and(is_kept)) {
                entry = Entry::at(&mut folders, &path).reading(&path)?.unwrap_or(entry);
            }
            add(entry, &path)?;
        }
        Ok(Place::Tree)
    }
}
