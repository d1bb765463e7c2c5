//! Which files a marker vouches for, and which marker a save still lacks.

use std::collections::HashSet;
use std::time::Duration;

use super::case::{Case, is_pointer_to};
use super::naming::{
    FRAMEWORK_MARKER, Pattern, SAVE_IN_ONE_FILE, TRAINER_STATE, folder_of, folders_of, last_name,
    may_hold_state, patterns, without_digits,
};
use super::saves::points_at;
use super::sight::{Change, Check};
use super::study::{Study, say};
use crate::data::fault::shown;
use crate::data::generation::Entry;
use crate::data::names::path_of;

/// Two nodes' files this close in age may have been written in either order.
const SAME_AGE: Duration = Duration::from_millis(20);

/// A busy node skews its ages by so much. Within that, the dates decide.
const LATE_REPLY: Duration = Duration::from_millis(500);

/// A file this much younger than its marker belongs to the next save.
const NEXT_SAVE: Duration = Duration::from_secs(1);

patterns! {
    MEGATRON_FOLDER = r"(^|/)iter_\d{7}$";
    TENSORFLOW_DATA = r"^([ -~]*)\.data-\d{5}-of-\d{5}$";
    TRAINER_FOLDER = r"(^|/)checkpoint-\d+$";
    TRAINER_BEGUN = r"^/((adapter_)?config\.json|training_args\.bin|rng_state(_\d+)?\.pth)$";
    TRAINER_WELL_ON = r"^/(optimizer\.(pt|bin)|scheduler\.pt|rng_state(_\d+)?\.pth|global_step\d)";
}

pub fn is_after(marker: &Change, file: &Change) -> bool {
    match marker.entry.node == file.entry.node {
        true => marker.entry.time >= file.entry.time,
        false if marker.entry.time >= file.entry.time => marker.age <= file.age + LATE_REPLY,
        false => marker.age <= file.age + SAME_AGE,
    }
}

impl<'a> Study<'_, 'a> {
    pub fn markers_of<'f>(&'f self, file: &'f Change) -> impl Iterator<Item = &'a Change> {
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

    pub fn is_vouched(&self, file: &Change) -> bool {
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

    pub fn lacks_required_marker(&self) -> Option<String> {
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
            return Some(say(
                &bare.entry.name,
                &format!("waits for the job's marker `{}`", case.rules.marker_text),
            ));
        }
        let is_dcp_marker = |name: &str| name.ends_with(".metadata");
        let mut shards = save.files.iter().filter(|file| file.entry.name.ends_with(".distcp"));
        if let Some(shard) = shards.find(|shard| !is_covered(shard, &is_dcp_marker)) {
            return Some(say(&shard.entry.name, "has no new `.metadata` beside it"));
        }
        let mut data = save.files.iter().filter_map(|file| TENSORFLOW_DATA.last(&file.entry.name));
        let has = |name: &str| save.files.iter().any(|file| file.entry.name == name);
        if let Some(bare) = data.find(|found| !has(&format!("{}.index", &found[1]))) {
            return Some(say(&bare[0], "has no new index beside it"));
        }
        if MEGATRON_FOLDER.matches(save.root)
            && self.is_a_new_save()
            && self.has(|name| name.starts_with("/mp_rank_"))
        {
            return self.lacks_pointer();
        }
        if !self.is_folder() || !self.old.is_empty() {
            return None;
        }
        let is_trainers = TRAINER_FOLDER.matches(save.root)
            && self.has(|name| name == "/training_args.bin")
            && self.has(|name| TRAINER_WELL_ON.matches(name));
        // An export may take the next number of the series, and gets no marker.
        let is_alike = || {
            let usual: HashSet<_> = Self::before(case, save).map(|old| self.inner(old)).collect();
            self.has(|name| usual.contains(name))
        };
        let expected = self.marker_before().filter(|it| FRAMEWORK_MARKER.matches(it) && is_alike());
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

    pub fn lacks_usual_marker(&self) -> Option<String> {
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
        let had_pointer = case.named.iter().any(|named| named.is_before(id));
        let is_first_of_its_kind = is_first
            && (self.has(|name| name.ends_with("_model_states.pt"))
                || save.files.iter().any(|file| TENSORFLOW_DATA.matches(&file.entry.name)));
        (had_pointer || is_first_of_its_kind).then(|| self.lacks_pointer())?
    }

    /// A pointer to a later save shows that this one was finished too.
    fn lacks_pointer(&self) -> Option<String> {
        let (case, series) = (self.case, &self.save.id.as_ref()?.series);
        let from_here = case.split_at(self.save).1.iter();
        let mut from_here =
            from_here.take_while(|it| it.id.as_ref().is_some_and(|it| it.series == *series));
        let is_named = |it| case.outer_markers.iter().any(|by| is_pointer_to(&by.entry, it));
        (self.markers.is_empty() && !from_here.any(is_named))
            .then(|| say(self.save.root, "is not yet named as the latest"))
    }
}
