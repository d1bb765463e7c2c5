//! Moves downloaded objects into place. Interrupted at any point, it leaves a record that vouches
//! for nothing, and a manifest that lists everything the next run may have to remove.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use nix::errno::Errno;
use nix::fcntl::renameat;

use super::aside::{Aside, same_bytes};
use super::books::{MANIFEST, PLAN, holds_data};
use super::claims::in_use;
use super::clashes::{Ruling, Verdict};
use super::manifest::{Entry, Line, Writer};
use super::plan::{Place, Plan};
use super::removal::{CHANGED, Going};
use super::sources::Asked;
use super::survey::{Fate, Survey};
use super::work::Work;
use super::{Dest, Wanted};
use crate::data::fault::{Fallible, OnDisk, shown};
use crate::data::folders::replacing;
use crate::data::folders::{
    Folders, Time, make_folder, move_file, names_in, open_folder, set_mode,
};
use crate::data::id::Id;
use crate::data::source::Item;
use crate::data::store::Kind;
use crate::data::transfer::session::Session;

const IN_THE_WAY: &str = "is in the way of staged data";

impl Dest {
    pub fn publish(
        &mut self,
        session: &Session,
        asked: &Asked,
        survey: &Survey,
        wanted: &Wanted,
        work: &Work,
    ) -> Fallible<()> {
        let plan = self.plan(asked, survey, wanted, work)?;
        let verdict = self.settle_clashes(session, &plan)?;
        let planned = plan.objects.iter().enumerate();
        let planned: HashMap<_, _> = planned
            .filter_map(|(number, object)| match object.place {
                Place::Listed(listed) => Some((listed, number)),
                _ => None,
            })
            .collect();
        let goes = |listed, path: &Path| {
            planned.get(&listed).is_none_or(|&object| verdict.cover(object, path).is_some())
        };
        let some_go = survey.listed.iter().any(|object| object.fate == Fate::Drop)
            || !verdict.rulings.is_empty();
        let going = self.going(&goes, some_go && !planned.is_empty())?;
        let spared = self.refuse_to_disturb(&plan, &verdict, &going)?;
        session.check()?;

        let was_trusted = self.record.is_trusted();
        self.record.origins = self.origins_with(asked, asked.parts.iter());
        for source in &verdict.overlays {
            self.record.origins.entry(source.to_string()).and_modify(|it| it.overlaid = true);
        }
        let new = (0..plan.objects.len()).filter(|&object| plan.is_new(object));
        for source in new.map(|object| plan.objects[object].source).collect::<HashSet<_>>() {
            let origin = self.record.origins.entry(source.to_string());
            origin.and_modify(|it| it.copy = Some(Id::random().to_string()));
        }
        self.withdraw_record()?;
        self.announce_removal(&survey.unnamed);
        let is_plain = verdict.rulings.is_empty() && (was_trusted || planned.is_empty());
        if is_plain && !holds_data(&self.path) {
            self.books.rename(PLAN, MANIFEST)?;
        } else {
            self.make_way(session, &plan, &verdict, &going, &spared)?;
        }
        if self.flush {
            let manifest = self.books.path(MANIFEST);
            std::fs::File::open(&manifest).and_then(|file| file.sync_all()).writing(manifest)?;
        }
        self.move_in(session, &plan, &verdict)?;
        self.remove_work();
        self.finish_folders()?;
        session.check()?;
        survey.unnamed.iter().for_each(|id| drop(self.record.origins.remove(&id.to_string())));
        self.complete_record()
    }

    /// A file that a running job uses may only be replaced by an equal one. Returns those files.
    fn refuse_to_disturb(
        &self,
        plan: &Plan,
        verdict: &Verdict,
        going: &Going,
    ) -> Fallible<BTreeSet<PathBuf>> {
        let sources = self.record.origins().map(|(id, _)| id);
        let busy: Vec<_> = sources.filter(|&id| self.is_in_use(id)).collect();
        let (mut at_stake, mut equal) = (BTreeMap::new(), BTreeSet::new());
        if busy.is_empty() {
            return Ok(equal);
        }
        let (mut manifest, mut folders) = (self.books.list(MANIFEST)?, Folders::new(&self.dir));
        while let Some((object, entry, path)) = manifest.next_entry()? {
            if let Some(source) = plan.survey.listed.get(object).map(|object| object.source)
                && busy.contains(&source)
                && !entry.is_folder()
                && going.has(object, entry, &path)
                && let Some(found) = Entry::at(&mut folders, &path).reading(&path)?
            {
                at_stake.insert(path, (source, found));
            }
        }
        self.for_each_new(plan, verdict, |object, entry, path| {
            let is_equal = |&(_, found): &_| self.is_in_place(plan, object, entry, &path, found);
            if at_stake.get(&path).is_some_and(is_equal) {
                at_stake.remove(&path);
                equal.insert(path);
            }
        })?;
        let Some((path, (source, _))) = at_stake.pop_first() else { return Ok(equal) };
        let (path, name) = (shown(&self.path.join(path)), self.record.name_of(source));
        Err(in_use(&format_args!("{path} from {name}")))
    }

    fn for_each_new(
        &self,
        plan: &Plan,
        verdict: &Verdict,
        mut visit: impl FnMut(usize, Entry, PathBuf),
    ) -> Fallible<()> {
        let mut list = self.books.list(PLAN)?;
        while let Some((object, entry, path)) = list.next_entry()? {
            if plan.is_new(object) && !entry.is_folder() && verdict.cover(object, &path).is_none() {
                visit(object, entry, path);
            }
        }
        Ok(())
    }

    /// Whether what was `found` at `path` equals what the new object has for it.
    fn is_in_place(
        &self,
        plan: &Plan,
        object: usize,
        entry: Entry,
        path: &Path,
        found: Entry,
    ) -> bool {
        let Entry::File { .. } = found else { return entry.describes(found) };
        // An archive may list a path twice, so only the file itself can tell its size.
        let new = plan.open(&self.dir, object, path);
        let size = new.as_ref().ok().and_then(|new| new.metadata().ok()).map(|new| new.len());
        matches!(entry, Entry::File { .. })
            && size.is_some_and(|size| Entry::file(size, Time::default()).has_shape_of(found))
            && same_bytes(new, self.dir.open(path).map(cap_std::fs::File::into_std))
    }

    /// Removes what goes, sets aside what else is in the way, and makes the plan the manifest.
    fn make_way(
        &self,
        session: &Session,
        plan: &Plan,
        verdict: &Verdict,
        going: &Going,
        spared: &BTreeSet<PathBuf>,
    ) -> Fallible<()> {
        let mut aside = Aside::new(self);
        let mut remains = self.remove_listed(going, spared, || session.check())?;
        // A file that has a successor may only have been touched, which a comparison will tell.
        let mut doubtful = BTreeSet::new();
        if !remains.changed.is_empty() {
            self.for_each_new(plan, verdict, |_, _, path| {
                doubtful.extend(remains.changed.take(&path));
            })?;
        }
        remains.changed.iter().try_for_each(|path| aside.take(path, CHANGED))?;
        self.remove_emptied(&remains, &going.needed);

        let (mut list, mut draft) = (self.books.list(PLAN)?, Writer::new(self.books.draft()?)?);
        let mut way = Way { dest: self, folders: Folders::new(&self.dir), aside, free: None };
        let (mut numbers, mut object) = (0.., 0);
        while let Some(line) = list.next()? {
            session.check()?;
            let Line::Entry(entry, path) = line else {
                object = numbers.next().unwrap_or_default();
                draft.object(plan.objects[object].source, plan.objects[object].id)?;
                continue;
            };
            if let Some(winner) = verdict.cover(object, &path) {
                draft.entry(Entry::Covered { by: plan.objects[winner].id }, &path)?;
                continue;
            }
            let is_leaf = matches!(entry, Entry::File { .. } | Entry::Link(_));
            let ruling = verdict.rulings.get(&path).filter(|_| is_leaf);
            let mut listed = ruling.map_or(entry, |ruling| ruling.entry);
            if plan.is_new(object)
                && !ruling.is_some_and(|ruling| ruling.is_in_place)
                && let Some(found) = way.look(&path)?
            {
                let was_staged = doubtful.contains(&path);
                if self.is_in_place(plan, object, entry, &path, found) {
                    listed = listed.owned(!was_staged);
                } else if self.dir.remove_dir(&path).is_err() {
                    way.aside.take(&path, if was_staged { CHANGED } else { IN_THE_WAY })?;
                }
            }
            draft.entry(listed, &path)?;
        }
        self.books.adopt_draft(draft.finish()?, MANIFEST, false)?;
        self.books.remove(PLAN)
    }

    fn move_in(&self, session: &Session, plan: &Plan, verdict: &Verdict) -> Fallible<()> {
        let mut folders = Folders::new(&self.dir);
        for object in (0..plan.objects.len()).filter(|&object| plan.is_new(object)) {
            let Some(item) = plan.item(object) else { continue };
            session.check()?;
            let under = &plan.asked.part_of(item).under;
            let yields = |path: &Path| {
                let is_anothers = |it: &Ruling| it.winner != object && !it.entry.is_folder();
                verdict.cover(object, path).is_some()
                    || verdict.rulings.get(path).is_some_and(is_anothers)
            };
            if plan.objects[object].place == Place::Single {
                let path = under.join(&item.object().name);
                if !yields(&path) {
                    move_object(plan.work, &mut folders, item, &path)
                        .writing(self.path.join(&path))?;
                }
                continue;
            }
            let (name, shown) = (plan.work.take_apart(item)?, self.path.join(under));
            let tree = open_folder(&plan.work.dir, name.as_ref()).writing(&shown)?;
            let mut list = plan.work.list(item)?;
            while !verdict.rulings.is_empty()
                && let Some((_, _, path)) = list.next_entry()?
            {
                let lost = path.ancestors().filter(|path| yields(&under.join(path))).last();
                // An earlier line may have taken it away already.
                let _ = lost.map(|it| tree.remove_file(it).or_else(|_| tree.remove_dir_all(it)));
            }
            merge(&tree, folders.make(under).writing(&shown)?, &shown)?;
        }
        Ok(())
    }

    /// Sets the folders' modes and times, now that nothing more is put into them.
    pub(super) fn finish_folders(&self) -> Fallible<()> {
        let (mut manifest, mut folders) = (self.books.list(MANIFEST)?, Folders::new(&self.dir));
        let mut finish = |path: &Path, mode, time: Time| {
            if let Ok(folder) = folders.find(path) {
                set_mode(folder, mode);
                time.stamp(folder);
            }
        };
        let mut closed = Vec::new();
        while let Some((path, mode, time)) = manifest.next_folder()? {
            match mode & 0o500 {
                0o500 => finish(&path, mode, time),
                _ => closed.push((path, mode, time)),
            }
        }
        // A folder that its owner cannot enter comes after those inside it.
        closed.sort_by(|a, b| b.0.cmp(&a.0));
        closed.into_iter().for_each(|(path, mode, time)| finish(&path, mode, time));
        Ok(())
    }
}

/// Looks at the places that new files go to.
struct Way<'a> {
    dest: &'a Dest,
    folders: Folders<'a>,
    aside: Aside<'a>,
    /// The last folder that was found not to exist.
    free: Option<PathBuf>,
}

impl Way<'_> {
    /// What lies at `path`. A file or link where a folder above it must be is set aside.
    fn look(&mut self, path: &Path) -> Fallible<Option<Entry>> {
        if self.free.as_ref().is_some_and(|free| path.starts_with(free)) {
            return Ok(None);
        }
        let parent = path.parent().unwrap_or(path);
        let mut at =
            |path: &Path| Entry::at(&mut self.folders, path).reading(self.dest.path.join(path));
        if let Some(found) = at(path)? {
            return Ok(Some(found));
        }
        if self.folders.find(parent).is_ok() {
            return Ok(None);
        }
        let mut folder = PathBuf::new();
        for name in parent {
            folder.push(name);
            match Entry::at(&mut self.folders, &folder).reading(self.dest.path.join(&folder))? {
                Some(Entry::Folder(_)) => continue,
                Some(_) => self.aside.take(&folder, IN_THE_WAY)?,
                None => {}
            }
            self.free = Some(folder);
            break;
        }
        Ok(None)
    }
}

fn move_object(work: &Work, folders: &mut Folders, item: &Item, path: &Path) -> io::Result<()> {
    let object = item.object();
    if object.kind == Kind::Folder {
        return folders.make(path).map(drop);
    }
    let (folder, name) = folders.make_parent(path)?;
    let Kind::Link(target) = &object.kind else {
        return move_file(&work.dir, item.id.to_string().as_ref(), folder, name);
    };
    if folder.symlink_metadata(name).is_ok_and(|found| found.is_dir()) {
        return Err(Errno::EISDIR.into());
    }
    // A running job may be reading through an equal one.
    if Entry::of(folder, name).ok() != Some(Entry::link(target)) {
        replacing(folder, name, || folder.symlink_contents(target, name))?;
    }
    object.time.inspect(|time| time.stamp_name(folder, name));
    Ok(())
}

/// Moves everything in `from` into `to`. A folder that is not there yet moves as a whole.
fn merge(from: &Dir, to: &Dir, shown: &Path) -> Fallible<()> {
    // Some file systems skip names when a folder changes while it is read.
    loop {
        let names: Vec<_> = names_in(from).take(4096).collect();
        if names.is_empty() {
            return match from.entries().and_then(|mut names| names.next().transpose()) {
                Ok(_) => Ok(()),
                Err(error) => Err(error).reading(shown),
            };
        }
        for name in names {
            let shown = shown.join(&name);
            if !from.symlink_metadata(&name).writing(&shown)?.is_dir() {
                move_file(from, &name, to, &name).writing(&shown)?;
            } else if to.symlink_metadata(&name).is_ok()
                || renameat(from, &*name, to, &*name).is_err()
            {
                let inner = open_folder(from, &name).writing(&shown)?;
                merge(&inner, &make_folder(to, &name).writing(&shown)?, &shown)?;
                from.remove_dir(&name).writing(&shown)?;
            }
        }
    }
}
