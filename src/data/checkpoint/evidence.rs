//! What speaks for and against each changed save being whole.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::case::{Case, Changed};
use super::markers::is_after;
use super::naming::{OCCASIONAL, Pattern, last_name, may_hold_state, patterns, without_digits};
use super::saves::{SaveId, without_pieces};
use super::sight::{Change, Check};
use super::study::{Study, say};
use crate::base::plural::counted;
use crate::data::generation::Entry;

patterns! {
    /// Every rank writes one of these.
    OF_A_RANK = r"rank[-_=.]?\d|(rng_state|random_states)_\d|(^|/)__\d+(_\d+)?\.";
    /// DeepSpeed and Megatron number the parts of the model so, and may have just one.
    MODEL_PART = r"(mp|lora)_rank_?[\d_]+";
    NUMBER_OF = r"\d-of-(\d+)";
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
    /// Its files cannot be of two steps.
    pub is_unmixed: bool,
}

impl<'a> Case<'a> {
    pub fn weigh(&self, save: &Changed<'a>) -> Evidence {
        let study = Study::new(self, save);
        let first = |wrong: &dyn Fn(&Change) -> bool, how: &str| {
            save.files.iter().find(|file| wrong(file)).map(|file| say(&file.entry.name, how))
        };
        let obstacle = first(&|file| file.is_open, "is open for writing")
            .or_else(|| first(&|file| file.entry.name.ends_with("-is-incomplete.txt"), "is there"))
            .or_else(|| save.is_remnant.then(|| say(save.root, "lacks the leader's files")))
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
            is_unmixed: study.is_unmixed(),
            has_precedent: !study.precedent.is_empty(),
            looks_finished: is_clear
                && study.left_behind(|old| may_hold_state(&old.name)).is_none()
                && save.files.iter().all(|file| study.is_full_size(file).unwrap_or(true)),
        }
    }
}

impl<'a> Study<'_, 'a> {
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
            let is_piece = |it: &Entry| without_pieces(&it.name) != it.name;
            let kinds =
                self.rewritten.iter().filter(|it| is_piece(it) || OF_A_RANK.matches(&it.name));
            let kinds: HashSet<_> = kinds.map(|it| without_digits(&it.name)).collect();
            let names: HashSet<_> = self.rewritten.iter().map(|it| &it.name).collect();
            let is_peer = |old: &Entry| {
                names.contains(&old.name) || kinds.contains(&without_digits(&old.name))
            };
            let old = self.left_behind(is_peer).or_else(|| self.neighbour_left_behind())?;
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

    /// `model_0.pt` and `model_1.pt` count as two saves, but may be two ranks' parts of one.
    fn neighbour_left_behind(&self) -> Option<&'a Entry> {
        let Case { base, saves, size, .. } = self.case;
        let may_be_a_rank = |id: &&SaveId| !id.is_certain && id.step < size.ranks.into();
        let own = self.save.id.as_ref().filter(may_be_a_rank)?;
        let last = self.rewritten.iter().map(|it| it.written).max()?;
        let is_stale = |id: &&Option<SaveId>| {
            let changed = saves.binary_search_by(|it| it.id.cmp(id));
            id.as_ref().filter(may_be_a_rank).is_some_and(|id| id.series == own.series)
                && !changed.is_ok_and(|at| !saves[at].files.is_empty())
        };
        base.saves
            .keys()
            .filter(is_stale)
            .flat_map(|id| base.files(id))
            .find(|it| it.written == last)
    }

    /// It has a new name, or else one writer, which has kept to its order of files.
    fn is_unmixed(&self) -> bool {
        let files = &self.save.files;
        let is_in_order = || {
            let before: HashMap<_, _> =
                self.rewritten.iter().map(|it| (&it.name, it.time)).collect();
            let dates =
                files.iter().filter_map(|it| Some((it.entry.time, before.get(&it.entry.name)?)));
            BTreeSet::from_iter(dates).iter().map(|(_, before)| before).is_sorted()
        };
        (self.is_certain() && self.old.is_empty())
            || (files.iter().all(|it| it.entry.node == files[0].entry.node)
                && self.families().is_empty()
                && is_in_order())
    }

    fn is_small(&self) -> Option<String> {
        let id = self.save.id.as_ref().filter(|_| self.old.is_empty())?;
        let is_before = |other: &&Changed| other.id.as_ref().is_some_and(|it| it.is_before(id));
        let unjudged =
            self.case.split_at(self.save).0.last().filter(is_before).map_or(0, |it| it.files.len());
        let (own, usual) = (self.save.files.len(), self.precedent.len().max(unjudged));
        let how = format!("has {}, and the save before it had {usual}", counted(own, "file"));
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
