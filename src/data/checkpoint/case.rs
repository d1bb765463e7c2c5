//! The changes that are to be judged, sorted into saves.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use super::naming::{Rules, TRAINER_STATE, VOUCHING_POINTER, folders_of, last_name};
use super::saves::{Catalog, Front, SaveId, points_at, save_of};
use super::sight::{Change, Check, Sight};
use crate::data::generation::{Entry, JobSize};

/// The changes to one numbered save, or to the rest.
pub struct Changed<'a> {
    pub id: Option<SaveId>,
    /// For a numbered save its folder or one of its files, and else any changed file.
    pub root: &'a str,
    /// Places among all changes, with folders, logs and temporary files.
    pub members: Vec<usize>,
    pub files: Vec<&'a Change>,
    pub temporary: Option<&'a Change>,
    /// How long none of its files has changed.
    pub still: Duration,
    /// A later save has files of the leader, and this one has none: the leader has removed its part.
    pub is_remnant: bool,
}

impl Changed<'_> {
    /// DeepSpeed copies a script beside every save.
    pub fn is_only_code(&self) -> bool {
        self.temporary.is_none() && self.files.iter().all(|file| file.entry.name.ends_with(".py"))
    }
}

pub struct Case<'a> {
    pub base: &'a Catalog,
    pub sight: &'a Sight,
    pub rules: &'a Rules,
    pub size: JobSize,
    pub saves: Vec<Changed<'a>>,
    /// Changed files such as `latest`, which are judged by what they name.
    pub pointers: Vec<usize>,
    /// The fresh markers that may vouch for a save from outside it.
    pub outer_markers: Vec<&'a Change>,
    /// The whole saves that a pointer such as `latest` has vouched for.
    pub named: Vec<&'a SaveId>,
    pub uses_own_marker_for_steps: OnceCell<bool>,
    /// The doubts that count no more.
    pub habits: Vec<String>,
}

impl<'a> Case<'a> {
    pub fn new(base: &'a Catalog, sight: &'a Sight, rules: &'a Rules, size: JobSize) -> Self {
        let (mut saves, mut pointers) = (BTreeMap::<_, Changed>::new(), Vec::new());
        for (index, change) in sight.changes.iter().enumerate() {
            let Entry { name, kind, points_to, .. } = &change.entry;
            let (id, root) = save_of(name, kind, size.ranks).unzip();
            if id.is_none() && points_to.is_some() && change.is_data() && !change.is_temporary() {
                pointers.push(index);
                continue;
            }
            let (members, files, still) = (Vec::new(), Vec::new(), Duration::MAX);
            let new = Changed {
                id: id.clone(),
                root: "",
                members,
                files,
                temporary: None,
                still,
                is_remnant: false,
            };
            let save = saves.entry(id).or_insert(new);
            save.members.push(index);
            if save.root.is_empty() && (root.is_some() || change.is_data()) {
                save.root = root.unwrap_or(name);
            }
            if change.is_data() {
                save.still = save.still.min(change.still);
                match change.is_temporary() {
                    true if save.temporary.is_some_and(|it| it.still < change.still) => {}
                    true => save.temporary = Some(change),
                    false => save.files.push(change),
                }
            }
        }
        mark_remnants(base, &mut saves);
        let rest = saves.get(&None).into_iter().flat_map(|rest| rest.files.iter().copied());
        let outer = rest.filter(|file| rules.is_own_marker(&file.entry.name));
        let outer = outer.chain(pointers.iter().map(|&at| &sight.changes[at]));
        let outer_markers = outer.filter(|file| is_fresh_marker(file, rules)).collect();
        let vouches =
            |it: &&Entry| it.points_to.is_some() && VOUCHING_POINTER.matches(last_name(&it.name));
        let named = base.files(&None).filter(vouches).flat_map(|pointer| {
            base.saves.keys().filter(|save| base.is_named_by(save, pointer)).flatten()
        });
        let (saves, uses_own_marker_for_steps) = (saves.into_values().collect(), OnceCell::new());
        let named = named.collect();
        Self {
            base,
            sight,
            rules,
            size,
            saves,
            pointers,
            outer_markers,
            named,
            uses_own_marker_for_steps,
            habits: Vec::new(),
        }
    }

    /// The changed saves that come before `save` in the order of all, and the others.
    pub fn split_at(&self, save: &Changed) -> (&[Changed<'a>], &[Changed<'a>]) {
        self.saves.split_at(self.saves.partition_point(|other| other.id < save.id))
    }

    /// Whether the changed save before it has as many files.
    pub fn has_twin(&self, save: &Changed) -> bool {
        self.split_at(save).0.last().is_some_and(|other| {
            other.id.as_ref().zip(save.id.as_ref()).is_some_and(|(a, b)| a.is_before(b))
                && other.files.len() == save.files.len()
        })
    }

    /// Whether the changed pointer at this place names `save`.
    pub fn names(&self, pointer: usize, save: &Changed) -> bool {
        is_pointer_to(&self.sight.changes[pointer].entry, save)
    }
}

fn mark_remnants(base: &Catalog, saves: &mut BTreeMap<Option<SaveId>, Changed>) {
    let is_leaders = |save: &Changed| save.files.iter().any(|file| file.entry.node == 0);
    let changed =
        Vec::from_iter(saves.values().filter(|it| is_leaders(it)).map(|it| it.id.clone()));
    let whole = base.saves.keys().filter(|id| base.files(id).any(|file| file.node == 0));
    let front = Front::of(changed.iter().chain(whole));
    for (id, save) in saves {
        save.is_remnant = id.as_ref().is_some_and(|id| id.is_certain)
            && !save.files.is_empty()
            && !is_leaders(save)
            && !base.saves.contains_key(id)
            && front.has_passed(id);
    }
}

/// Whether it is a marker that is closed and readable.
pub fn is_fresh_marker(Change { entry, check, is_open, .. }: &Change, rules: &Rules) -> bool {
    let name = last_name(&entry.name);
    let vouches =
        entry.points_to.is_some() && !rules.has_own_marker() && VOUCHING_POINTER.matches(name);
    (vouches || rules.is_marker(name))
        && (name != TRAINER_STATE || *check == Check::Intact)
        && !is_open
}

pub fn is_pointer_to(pointer: &Entry, save: &Changed) -> bool {
    let Some(text) = &pointer.points_to else { return false };
    let is_named = |root: &str| points_at(&pointer.name, text, save.id.as_ref(), root);
    let own =
        |file: &&Change| folders_of(&file.entry.name).chain([&*file.entry.name]).any(is_named);
    if save.id.is_some() { is_named(save.root) } else { save.files.iter().any(own) }
}
