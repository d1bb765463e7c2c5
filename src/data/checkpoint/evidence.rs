//! What speaks for and against each changed save being whole.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::naming::{
    FRAMEWORK_MARKER, OCCASIONAL, Pattern, Rules, SAVE_IN_ONE_FILE, TRAINER_STATE,
    VOUCHING_POINTER, folder_of, folders_of, last_name, may_hold_state, patterns, without_digits,
};
use super::saves::{Catalog, SaveId, points_at, save_of, without_pieces};
use super::sight::{Change, Check, Sight};
use crate::data::fault::shown;
use crate::data::generation::{Entry, JobSize};
use crate::data::names::path_of;

/// Two nodes' files this close in age may have been written in either order.
const SAME_AGE: Duration = Duration::from_millis(20);
/// A file this much younger than its marker belongs to the next save.
const NEXT_SAVE: Duration = Duration::from_secs(1);

patterns! {
    /// Every rank writes one of these.
    OF_A_RANK = r"rank[-_=.]?\d|(rng_state|random_states)_\d|(^|/)__\d+(_\d+)?\.";
    /// DeepSpeed and Megatron number the parts of the model so, and may have just one.
    MODEL_PART = r"mp_rank_[\d_]+";
    NUMBER_OF = r"\d-of-(\d+)";
    TRAINER_FOLDER = r"(^|/)checkpoint-\d+$";
    TRAINER_BEGUN = r"^/((adapter_)?config\.json|training_args\.bin|rng_state(_\d+)?\.pth)$";
    TRAINER_WELL_ON = r"^/(optimizer\.(pt|bin)|scheduler\.pt|rng_state(_\d+)?\.pth|global_step\d)";
}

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
}

pub struct Evidence {
    /// Why it cannot be whole, however long that lasts.
    pub obstacle: Option<String>,
    /// Why more may be coming.
    pub doubt: Option<String>,
    /// The doubt is only that it has fewer files than usual.
    pub is_only_small: bool,
    /// A fresh marker covers every file.
    pub is_marked: bool,
    /// It is marked, and every rank's files are there.
    pub is_proven: bool,
    /// No file that came after the marker looks cut off.
    pub has_whole_stragglers: bool,
    /// An earlier save shows what it should hold.
    pub has_precedent: bool,
    /// It has all that its precedent had, and no file looks cut off.
    pub looks_finished: bool,
}

pub struct Case<'a> {
    pub base: &'a Catalog,
    pub sight: &'a Sight,
    pub rules: &'a Rules,
    pub size: JobSize,
    pub saves: Vec<Changed<'a>>,
    /// Changed files such as `latest`, which are judged by what they name.
    pub pointers: Vec<usize>,
    /// The changed markers that are closed and readable.
    markers: Vec<&'a Change>,
    uses_own_marker_for_steps: OnceCell<bool>,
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
            let new = Changed { id: id.clone(), root: "", members, files, temporary: None, still };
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
        let is_marker = |Change { entry, check, is_open, .. }: &&Change| {
            let vouches = entry.points_to.is_some()
                && !rules.has_own_marker()
                && VOUCHING_POINTER.matches(last_name(&entry.name));
            let is_readable = last_name(&entry.name) != TRAINER_STATE || *check == Check::Intact;
            (vouches || rules.is_marker(&entry.name)) && is_readable && !is_open
        };
        let markers = sight.changes.iter().filter(|it| it.is_data() && !it.is_temporary());
        let markers = markers.filter(is_marker).collect();
        let (saves, uses_own_marker_for_steps) = (saves.into_values().collect(), OnceCell::new());
        Self { base, sight, rules, size, saves, pointers, markers, uses_own_marker_for_steps }
    }

    pub fn weigh(&self, save: &Changed<'a>) -> Evidence {
        let study = Study::new(self, save);
        let first = |wrong: &dyn Fn(&Change) -> bool, how: &str| {
            save.files.iter().find(|file| wrong(file)).map(|file| say(&file.entry.name, how))
        };
        let obstacle = first(&|file| file.is_open, "is open for writing")
            .or_else(|| first(&|file| file.entry.name.ends_with("-is-incomplete.txt"), "is there"))
            .or_else(|| study.lacks_required_marker());
        let other_doubt = first(&|file| file.check == Check::CutShort, "is cut short")
            .or_else(|| study.lacks_usual_marker())
            .or_else(|| study.lacks_a_rank());
        let is_small = study.is_small();
        let is_only_small = other_doubt.is_none() && is_small.is_some();
        let doubt = other_doubt.or(is_small);
        let is_clear = obstacle.is_none() && doubt.is_none() && save.temporary.is_none();
        let is_marked = !save.files.is_empty() && save.files.iter().all(|it| study.is_vouched(it));
        Evidence {
            obstacle,
            doubt,
            is_only_small,
            is_marked,
            is_proven: is_marked && is_clear && study.has_every_rank(),
            has_whole_stragglers: save.files.iter().all(|file| {
                study.markers_of(file).any(|it| is_after(it, file))
                    || study.is_full_size(file) == Some(true)
            }),
            has_precedent: !study.precedent.is_empty(),
            looks_finished: is_clear
                && study.left_behind(|old| may_hold_state(&old.name)).is_none()
                && save.files.iter().all(|file| study.is_full_size(file).unwrap_or(true)),
        }
    }

    /// Whether the changed pointer at this place names `save`.
    pub fn names(&self, pointer: usize, save: &Changed) -> bool {
        names(&self.sight.changes[pointer].entry, save)
    }
}

fn names(pointer: &Entry, save: &Changed) -> bool {
    let Some(text) = &pointer.points_to else { return false };
    let is_named = |root: &str| points_at(&pointer.name, text, save.id.as_ref(), root);
    let own =
        |file: &&Change| folders_of(&file.entry.name).chain([&*file.entry.name]).any(is_named);
    if save.id.is_some() { is_named(save.root) } else { save.files.iter().any(own) }
}

fn say(name: &str, how: &str) -> String {
    format!("{} {how}", shown(&path_of(name)))
}

fn is_after(marker: &Change, file: &Change) -> bool {
    match marker.entry.node == file.entry.node {
        true => marker.entry.time >= file.entry.time,
        false => marker.age <= file.age + SAME_AGE,
    }
}

/// One changed save beside the whole ones.
struct Study<'s, 'a> {
    case: &'s Case<'a>,
    save: &'s Changed<'a>,
    /// The whole files that it had, and those of them that have been written again.
    old: Vec<&'a Entry>,
    rewritten: Vec<&'a Entry>,
    fresh: HashSet<(&'a str, u32)>,
    /// The save before it, or its own earlier version. Only one of this job's size counts.
    precedent: Vec<&'a Entry>,
    /// Its own markers, and the pointers that name it.
    markers: Vec<&'a Change>,
    /// For each kind of file, the smallest size in the precedent.
    usual_sizes: OnceCell<HashMap<String, u64>>,
}

impl<'s, 'a> Study<'s, 'a> {
    fn new(case: &'s Case<'a>, save: &'s Changed<'a>) -> Self {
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
        let is_its = |marker: &&Change| match &marker.entry.points_to {
            Some(_) if !case.rules.is_own_marker(&marker.entry.name) => names_it(marker, save),
            // The job's own marker may also lie beside the saves.
            _ => names.contains(&*marker.entry.name) || case.rules.has_own_marker(),
        };
        let markers = case.markers.iter().copied().filter(is_its).collect();
        Self { case, save, old, rewritten, fresh, precedent, markers, usual_sizes: OnceCell::new() }
    }

    /// The files of the whole save that comes before `save`, at any size of the job.
    fn before(case: &'s Case<'a>, save: &Changed) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let is_before = |other: &&Option<SaveId>| {
            other.as_ref().zip(save.id.as_ref()).is_some_and(|(other, own)| other.is_before(own))
        };
        let base = case.base;
        let earlier = base.saves.range(..&save.id).rev().map(|(id, _)| id).take_while(is_before);
        let mut with_files = earlier.filter(|id| base.files(id).next().is_some());
        with_files.next().map(|id| base.files(id)).into_iter().flatten()
    }

    /// Files that are only added to a whole save need no marker.
    fn is_a_new_save(&self) -> bool {
        self.old.is_empty() || !self.rewritten.is_empty()
    }

    fn is_certain(&self) -> bool {
        self.save.id.as_ref().is_some_and(|id| id.is_certain)
    }

    fn is_folder(&self) -> bool {
        self.save.id.as_ref().is_some_and(SaveId::is_folder)
    }

    /// A name without what differs from one save to the next. In a folder it starts with a slash.
    fn inner<'n>(&self, entry: &'n Entry) -> std::borrow::Cow<'n, str> {
        match save_of(&entry.name, &entry.kind, self.case.size.ranks) {
            Some((id, root)) if id.is_folder() => entry.name[root.len()..].into(),
            Some(_) => without_digits(&entry.name).into(),
            None => entry.name.as_str().into(),
        }
    }

    fn has(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.save.files.iter().any(|file| is_wanted(&self.inner(&file.entry)))
    }

    fn markers_of<'f>(&'f self, file: &'f Change) -> impl Iterator<Item = &'a Change> {
        self.markers.iter().copied().filter(move |Change { entry: marker, .. }| {
            let mut way = folders_of(&file.entry.name).chain([&*file.entry.name]);
            match &marker.points_to {
                Some(text) if !self.case.rules.is_own_marker(&marker.name) => {
                    way.any(|root| points_at(&marker.name, text, self.save.id.as_ref(), root))
                }
                _ => file.entry.name.starts_with(folder_of(&marker.name)),
            }
        })
    }

    fn is_vouched(&self, file: &Change) -> bool {
        // A name with a step is written once, so other ranks' files may follow its marker.
        let is_once = |marker: &Change| {
            let is_own = self.fresh.contains(&(&*marker.entry.name, marker.entry.node));
            self.is_certain() && (is_own || !self.case.rules.has_own_marker())
        };
        let is_all_in_one = || {
            !self.case.rules.has_own_marker()
                && file.check == Check::Intact
                && SAVE_IN_ONE_FILE.matches(last_name(&file.entry.name))
        };
        self.markers_of(file).any(|it| is_once(it) || is_after(it, file)) || is_all_in_one()
    }

    fn lacks_required_marker(&self) -> Option<String> {
        let Self { case, save, .. } = self;
        let is_covered = |file: &'a Change, is_wanted: &dyn Fn(&str) -> bool| {
            let is_recent =
                |marker: &Change| marker.age <= file.age + NEXT_SAVE || self.is_certain();
            self.markers_of(file).any(|marker| is_wanted(&marker.entry.name) && is_recent(marker))
        };
        if case.rules.has_own_marker() {
            let is_marked = |entry: &Entry| case.rules.is_own_marker(&entry.name);
            let is_needed = match save.id {
                Some(_) => self.is_a_new_save(),
                None => self.old.iter().any(|it| is_marked(it)) || !self.steps_have_own_marker(),
            };
            let bare = save.files.iter().find(|file| is_needed && !is_covered(file, &|_| true))?;
            return Some(say(&bare.entry.name, "waits for the job's marker"));
        }
        let is_dcp_marker = |name: &str| name.ends_with(".metadata");
        let mut shards = save.files.iter().filter(|file| file.entry.name.ends_with(".distcp"));
        if let Some(shard) = shards.find(|shard| !is_covered(shard, &is_dcp_marker)) {
            return Some(say(&shard.entry.name, "has no new `.metadata` beside it"));
        }
        if !self.is_folder() || !self.old.is_empty() {
            return None;
        }
        let is_trainers = TRAINER_FOLDER.matches(save.root)
            && self.has(|name| name == "/training_args.bin")
            && self.has(|name| TRAINER_WELL_ON.matches(name));
        let expected = self.marker_before().filter(|name| FRAMEWORK_MARKER.matches(name));
        let expected = is_trainers.then_some(TRAINER_STATE).or(expected)?;
        self.lacks(expected)
    }

    fn steps_have_own_marker(&self) -> bool {
        let Case { base, saves, rules, uses_own_marker_for_steps, .. } = self.case;
        *uses_own_marker_for_steps.get_or_init(|| {
            let whole = base.saves.keys().filter(|id| id.is_some()).flat_map(|id| base.files(id));
            let changed = saves.iter().filter(|it| it.id.is_some()).flat_map(|it| &it.files);
            whole.chain(changed.map(|it| &it.entry)).any(|it| rules.is_own_marker(&it.name))
        })
    }

    /// The last name of the marker at the top of the save before.
    fn marker_before(&self) -> Option<&'a str> {
        let is_at_top = |entry: &Entry| self.inner(entry).matches('/').count() <= 1;
        let mut before = Self::before(self.case, self.save);
        let marker = before.find(|it| self.case.rules.is_marker(&it.name) && is_at_top(it))?;
        Some(last_name(&marker.name))
    }

    fn lacks(&self, marker: &str) -> Option<String> {
        let is_it = |it: &&Change| {
            without_digits(last_name(&it.entry.name)) == without_digits(marker)
                && (!self.is_folder() || self.inner(&it.entry).matches('/').count() <= 1)
        };
        let how = format!("has no {} yet", shown(&path_of(marker)));
        (!self.markers.iter().any(is_it)).then(|| say(self.save.root, &how))
    }

    fn lacks_usual_marker(&self) -> Option<String> {
        let Self { case, save, .. } = self;
        if case.rules.has_own_marker() || !self.is_a_new_save() || save.files.is_empty() {
            return None;
        }
        if !self.rewritten.is_empty() {
            // In place, the old marker stays while its files are overwritten.
            let is_stale = |old: &&&Entry| {
                let is_its = |it: &&Entry| {
                    it.name.starts_with(folder_of(&old.name)) && may_hold_state(&it.name)
                };
                case.rules.is_marker(&old.name)
                    && self.rewritten.iter().any(|it| is_its(it) && it.written == old.written)
                    && !self.markers.iter().any(|new| new.entry.name == old.name)
            };
            return self
                .old
                .iter()
                .find(is_stale)
                .map(|old| say(&old.name, "has not been renewed"));
        }
        let id = save.id.as_ref()?;
        if let Some(marker) = self.marker_before() {
            return self.lacks(marker);
        }
        let is_first = Self::before(case, save).next().is_none();
        let is_trainers = TRAINER_FOLDER.matches(save.root)
            && self.has(|name| TRAINER_BEGUN.matches(name))
            && !self.has(|name| name.contains("random_states"));
        if is_first && is_trainers {
            return self.lacks(TRAINER_STATE);
        }
        let vouches = |pointer: &&Entry| VOUCHING_POINTER.matches(last_name(&pointer.name));
        let in_series = |other: &&Option<SaveId>| other.as_ref().is_some_and(|it| it.is_before(id));
        let had_pointer = case.base.files(&None).filter(vouches).any(|pointer| {
            case.base.saves.keys().filter(in_series).any(|it| case.base.is_named_by(it, pointer))
        });
        let is_deepspeeds = is_first && self.has(|name| name.ends_with("_model_states.pt"));
        let from_here = case.saves.iter().filter(|other| {
            other.id.as_ref().is_some_and(|other| other == id || id.is_before(other))
        });
        let is_named = from_here.flat_map(|it| case.markers.iter().map(move |by| names_it(by, it)));
        let is_named = is_named.fold(!self.markers.is_empty(), |any, this| any || this);
        ((had_pointer || is_deepspeeds) && !is_named)
            .then(|| say(save.root, "is not yet named as the latest"))
    }

    /// How many files there are of each numbered kind, and whether every rank writes that kind.
    fn families(&self) -> HashMap<String, (usize, bool)> {
        let names: HashSet<_> = self.fresh.iter().map(|&(name, _)| name).collect();
        let mut families = HashMap::<_, (usize, bool)>::new();
        for name in names.into_iter().filter(|name| !NUMBER_OF.matches(name)) {
            let plain = MODEL_PART.replace(name, "");
            let has_number = match self.is_folder() {
                true => last_name(&plain).contains(|c: char| c.is_ascii_digit()),
                false => false,
            };
            if has_number || without_pieces(&plain) != plain {
                let family = families.entry(without_digits(name)).or_default();
                *family = (family.0 + 1, OF_A_RANK.matches(&plain));
            }
        }
        families
    }

    fn lacks_a_rank(&self) -> Option<String> {
        let ranks = self.case.size.ranks as usize;
        if !self.rewritten.is_empty() && !self.precedent.is_empty() {
            let kinds = self.rewritten.iter().filter(|it| OF_A_RANK.matches(&it.name));
            let kinds: HashSet<_> = kinds.map(|it| without_digits(&it.name)).collect();
            let names: HashSet<_> = self.rewritten.iter().map(|it| &it.name).collect();
            let is_peer = |old: &Entry| {
                names.contains(&old.name)
                    || (OF_A_RANK.matches(&old.name) && kinds.contains(&without_digits(&old.name)))
            };
            let old = self.left_behind(is_peer)?;
            return Some(say(&old.name, &format!("of node {} has not been renewed", old.node)));
        }
        if !self.precedent.is_empty() || (self.save.id.is_some() && !self.is_a_new_save()) {
            return None;
        }
        let most = self.families().into_values().filter(|it| it.1).map(|it| it.0).max()?;
        (most < ranks).then(|| say(self.save.root, &format!("is from {most} of {ranks} ranks")))
    }

    /// A file that was written together with those that have been written again, and was not.
    fn left_behind(&self, counts: impl Fn(&Entry) -> bool) -> Option<&'a Entry> {
        let last = self.rewritten.iter().map(|it| it.written).max()?;
        let mut writers = HashMap::<&str, usize>::new();
        for old in self.precedent.iter().filter(|old| old.written == last) {
            *writers.entry(&old.name).or_default() += 1;
        }
        let names: HashSet<_> = self.fresh.iter().map(|&(name, _)| name).collect();
        let is_renewed = |old: &Entry| match writers[&*old.name] {
            1 => names.contains(&*old.name),
            _ => self.fresh.contains(&(&*old.name, old.node)),
        };
        let mut together = self.precedent.iter().copied().filter(|old| old.written == last);
        together.find(|old| !is_renewed(old) && !OCCASIONAL.matches(&old.name) && counts(old))
    }

    fn is_small(&self) -> Option<String> {
        let id = self.save.id.as_ref().filter(|_| self.old.is_empty())?;
        let is_before = |other: &&Changed| other.id.as_ref().is_some_and(|it| it.is_before(id));
        let unjudged = self.case.saves.iter().rfind(is_before).map_or(0, |it| it.files.len());
        let (own, usual) = (self.save.files.len(), self.precedent.len().max(unjudged));
        let how = format!("has {own} files, and the save before it had {usual}");
        (own < usual).then(|| say(self.save.root, &how))
    }

    /// Beyond the doubts, which a precedent would have raised.
    fn has_every_rank(&self) -> bool {
        let Case { size, sight, rules, .. } = self.case;
        let mut totals = HashMap::<_, (usize, usize)>::new();
        for (name, _) in &self.fresh {
            let Some(total) = NUMBER_OF.last(name).and_then(|it| it[1].parse().ok()) else {
                continue;
            };
            totals.entry(without_digits(name)).or_insert((0, total)).0 += 1;
        }
        if totals.values().any(|(count, total)| count < total) {
            return false;
        }
        if !self.precedent.is_empty() {
            // `model/` and `optimizer/` may each have a marker, and be written one after the other.
            return self.left_behind(|old| rules.is_marker(&old.name)).is_none();
        }
        let is_inner = |marker: &&Change| self.inner(&marker.entry).matches('/').count() > 1;
        let has_top_marker = !self.is_folder() || !self.markers.iter().all(is_inner);
        let families = self.families();
        has_top_marker
            && families.values().all(|(count, _)| *count >= size.ranks as usize)
            && (sight.is_of_all || !families.is_empty())
    }

    /// `None` if there is nothing to compare it with.
    fn is_full_size(&self, file: &Change) -> Option<bool> {
        if file.check != Check::Unknown {
            return Some(file.check == Check::Intact);
        }
        let usual = self.usual_sizes.get_or_init(|| {
            let mut sizes = HashMap::new();
            for old in &self.precedent {
                let size = sizes.entry(self.inner(old).into_owned()).or_insert(old.size);
                *size = old.size.min(*size);
            }
            sizes
        });
        usual.get(&*self.inner(&file.entry)).map(|&usual| file.entry.size >= usual)
    }
}

fn names_it(pointer: &Change, save: &Changed) -> bool {
    names(&pointer.entry, save)
}
