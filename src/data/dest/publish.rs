//! Moves downloaded objects into place. Interrupted at any point, it leaves a record that is not
//! trusted, and a manifest that lists everything the next run may have to remove.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use nix::errno::Errno;
use nix::fcntl::renameat;

use super::asked::Asked;
use super::clashes::{Clashes, Resolution};
use super::destination::Dest;
use super::manifest::{Entry, Line, parse_id};
use super::plan::{Place, Plan};
use super::removal::{self, CHANGED, Selection};
use super::set_aside::SetAside;
use super::state::{DRAFT, MANIFEST, PLAN, holds_data};
use super::survey::Survey;
use super::usage::in_use;
use super::work::{self, Work};
use crate::data::fault::{Fallible, OnDisk, shown};
use crate::data::folders::{Folders, make_folder, move_file, names_in, open_folder};
use crate::data::folders::{replacing, same_bytes};
use crate::data::id::Id;
use crate::data::source::Item;
use crate::data::store::Kind;

const IN_THE_WAY: &str = "is in the way of staged data";

/// Leaves the data as it is, flushing it if that is still owed.
pub fn keep(dest: &mut Dest, asked: &Asked) -> Fallible<()> {
    // What an interrupted run left is never read, so it may stay on a read-only volume.
    work::remove(dest);
    let _ = (dest.state.remove(&[DRAFT]), dest.state.remove(&[PLAN]));
    dest.record_parts(asked, &asked.parts)?;
    dest.flush_if_owed()
}

pub fn publish(dest: &mut Dest, survey: &Survey, work: &Work) -> Fallible<()> {
    let plan = &Plan::write(dest, survey, work)?;
    let clashes = &Clashes::resolve(dest, plan)?;
    let staying = plan.objects.iter().zip(0..).filter_map(|(object, number)| match object.place {
        Place::Listed(listed) => Some((listed, number)),
        _ => None,
    });
    let staying: HashMap<_, _> = staying.collect();
    let goes = |listed, path: &Path| {
        staying.get(&listed).is_none_or(|&object| clashes.cover(object, path).is_some())
    };
    let some_go = survey.removes_any() || !clashes.resolved.is_empty();
    let going = Selection::new(dest, &goes, some_go && !staying.is_empty())?;
    let spared = Change { dest, plan, clashes }.refuse_to_disturb(&going)?;
    (dest.check)()?;

    let was_trusted = dest.record.is_trusted();
    dest.record.sources = dest.sources_with(survey.asked, &survey.asked.parts);
    for (id, staged) in &mut dest.record.sources {
        let Some(id) = parse_id(id) else { continue };
        staged.overlaid |= clashes.overlays.contains(&id);
        if plan.objects.iter().zip(0..).any(|(it, number)| it.source == id && plan.is_new(number)) {
            staged.copy = Some(Id::random().to_string());
        }
    }
    // The record must stop being trusted before any staged file changes.
    let was_complete = std::mem::take(&mut dest.record.complete);
    dest.save_record(was_complete)?;
    removal::announce(dest, survey.unnamed);
    let change = Change { dest, plan, clashes };
    let is_plain = clashes.resolved.is_empty() && (was_trusted || staying.is_empty());
    if is_plain && !holds_data(&dest.path) {
        dest.state.rename(PLAN, MANIFEST)?;
    } else {
        change.make_way(&going, &spared)?;
    }
    if dest.flush {
        dest.state.flush(MANIFEST)?;
    }
    change.move_in()?;
    work::remove(dest);
    dest.finish_folders()?;
    (dest.check)()?;
    dest.record.remove(survey.unnamed);
    dest.complete_record()
}

struct Change<'a> {
    dest: &'a Dest<'a>,
    plan: &'a Plan<'a>,
    clashes: &'a Clashes,
}

impl Change<'_> {
    /// A file that a running job uses may only be replaced by an equal one. Returns those files.
    fn refuse_to_disturb(&self, going: &Selection) -> Fallible<BTreeSet<PathBuf>> {
        let dest = self.dest;
        let sources = dest.record.sources().map(|(id, _)| id);
        let busy: Vec<_> = sources.filter(|&id| dest.is_in_use(id)).collect();
        let (mut at_stake, mut equal) = (BTreeMap::new(), BTreeSet::new());
        if busy.is_empty() {
            return Ok(equal);
        }
        let (mut manifest, mut folders) = (dest.state.manifest()?, Folders::new(&dest.dir));
        while let Some((object, entry, path)) = manifest.next_entry()? {
            if let Some(source) = self.plan.survey.listed.get(object).map(|object| object.source)
                && busy.contains(&source)
                && !entry.is_folder()
                && going.has(object, entry, &path)
                && let Some(found) = Entry::at(&mut folders, &path).reading(&path)?
            {
                at_stake.insert(path, (source, found));
            }
        }
        self.for_each_new(|object, entry, path| {
            if at_stake.get(&path).is_some_and(|it| self.is_in_place(object, entry, &path, it.1)) {
                at_stake.remove(&path);
                equal.insert(path);
            }
        })?;
        let Some((path, (source, _))) = at_stake.pop_first() else { return Ok(equal) };
        let (path, name) = (shown(&dest.path.join(path)), dest.record.name_of(source));
        Err(in_use(format_args!("{path} from {name}")))
    }

    fn for_each_new(&self, mut visit: impl FnMut(usize, Entry, PathBuf)) -> Fallible<()> {
        let mut list = self.dest.state.list(PLAN)?;
        while let Some((object, entry, path)) = list.next_entry()? {
            let is_new = self.plan.is_new(object) && !entry.is_folder();
            if is_new && self.clashes.cover(object, &path).is_none() {
                visit(object, entry, path);
            }
        }
        Ok(())
    }

    /// Whether what was `found` at `path` equals what the new object has for it.
    fn is_in_place(&self, object: usize, entry: Entry, path: &Path, found: Entry) -> bool {
        let Entry::File { size, .. } = found else { return entry.describes(found) };
        // An archive may list a path twice, so only the file itself can tell its size.
        let new = self.plan.open(&self.dest.dir, object, path);
        matches!(entry, Entry::File { .. })
            && new.as_ref().is_ok_and(|new| new.metadata().is_ok_and(|new| new.len() == size))
            && same_bytes(new, self.dest.dir.open(path))
    }

    /// A ref in the hub's cache is overwritten when its branch moves, whoever wrote it.
    fn moves_ref(&self, object: usize, found: Entry) -> bool {
        let is_ref = |item: &Item| {
            item.source.request.is_for_hub_cache() && item.object().name.starts_with("refs")
        };
        matches!(found, Entry::File { .. }) && self.plan.item(object).is_some_and(is_ref)
    }

    /// Removes what goes, sets aside what else is in the way, and makes the plan the manifest.
    fn make_way(&self, going: &Selection, spared: &BTreeSet<PathBuf>) -> Fallible<()> {
        let Self { dest, plan, clashes } = *self;
        let mut aside = SetAside::new(dest);
        let (mut changed, emptied) = going.remove_files(dest, spared)?;
        // A file that has a successor may only have been touched, which a comparison will tell.
        let mut to_compare = BTreeSet::new();
        if !changed.is_empty() {
            self.for_each_new(|_, _, path| to_compare.extend(changed.take(&path)))?;
        }
        changed.iter().try_for_each(|path| aside.take(path, CHANGED))?;
        emptied.remove(dest, &going.needed);

        let mut obstacles = Obstacles { dest, folders: Folders::new(&dest.dir), aside, free: None };
        let mut list = dest.state.list(PLAN)?;
        dest.state.write_list(MANIFEST, false, |manifest| {
            while let Some(line) = list.next()? {
                (dest.check)()?;
                let object = list.object();
                let Line::Entry(entry, path) = line else {
                    manifest.object(plan.objects[object].source, plan.objects[object].id)?;
                    continue;
                };
                if let Some(winner) = clashes.cover(object, &path) {
                    manifest.entry(Entry::Covered { by: plan.objects[winner].id }, &path)?;
                    continue;
                }
                let resolution = clashes.resolved.get(&path).filter(|_| entry.is_leaf());
                let mut listed = resolution.map_or(entry, |it| it.entry);
                if plan.is_new(object)
                    && !resolution.is_some_and(|it| it.is_in_place)
                    && let Some(found) = obstacles.at(&path)?
                {
                    let was_staged = to_compare.contains(&path);
                    if self.is_in_place(object, entry, &path, found) {
                        listed = listed.owned(!was_staged);
                    } else if !self.moves_ref(object, found) && dest.dir.remove_dir(&path).is_err()
                    {
                        let why = if was_staged { CHANGED } else { IN_THE_WAY };
                        obstacles.aside.take(&path, why)?;
                    }
                }
                manifest.entry(listed, &path)?;
            }
            Ok(())
        })?;
        dest.state.remove(&[PLAN])
    }

    fn move_in(&self) -> Fallible<()> {
        let Self { dest, plan, clashes } = *self;
        let mut folders = Folders::new(&dest.dir);
        for object in (0..plan.objects.len()).filter(|&object| plan.is_new(object)) {
            let Some(item) = plan.item(object) else { continue };
            (dest.check)()?;
            let under = &plan.survey.asked.part_of(item).under;
            let yields = |path: &Path| {
                let is_anothers = |it: &Resolution| it.winner != object && !it.entry.is_folder();
                clashes.cover(object, path).is_some()
                    || clashes.resolved.get(path).is_some_and(is_anothers)
            };
            if plan.objects[object].place == Place::Single {
                let path = under.join(&item.object().name);
                if !yields(&path) {
                    let moved = move_object(plan.work, &mut folders, item, &path);
                    moved.writing(dest.path.join(&path))?;
                }
                continue;
            }
            let (name, shown) = (plan.work.take_apart(item)?, dest.path.join(under));
            let tree = open_folder(&plan.work.dir, name.as_ref()).writing(&shown)?;
            let mut list = plan.work.list(item)?;
            while !clashes.resolved.is_empty()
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
}

/// Finds what lies where new files are to go.
struct Obstacles<'a> {
    dest: &'a Dest<'a>,
    folders: Folders<'a>,
    aside: SetAside<'a>,
    /// The last folder that was found not to exist.
    free: Option<PathBuf>,
}

impl Obstacles<'_> {
    /// What lies at `path`. A file or link where a folder above it must be is set aside.
    fn at(&mut self, path: &Path) -> Fallible<Option<Entry>> {
        if self.free.as_ref().is_some_and(|free| path.starts_with(free)) {
            return Ok(None);
        }
        let (found, parent) =
            (self.dest.entry_at(&mut self.folders, path)?, path.parent().unwrap_or(path));
        if found.is_some() || self.folders.find(parent).is_ok() {
            return Ok(found);
        }
        let mut folder = PathBuf::new();
        for name in parent {
            folder.push(name);
            match self.dest.entry_at(&mut self.folders, &folder)? {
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
    // Some file systems skip names when a folder changes while it is read. So this reads each
    // folder until it is empty, where `walkdir` would read it once.
    loop {
        let names: Vec<_> = names_in(from).take(4096).collect();
        if names.is_empty() {
            // `names_in` hides a failure to read the folder.
            let first = from.entries().and_then(|mut entries| entries.next().transpose());
            return first.map(drop).reading(shown);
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
