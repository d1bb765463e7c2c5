//! Sorts files into numbered saves, such as `checkpoint-500/` or `step500-rank*.pt`, and the rest.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::naming::{
    MEDIA, Pattern, WEIGHTS, folder_of, folders_of, last_name, patterns, without_digits,
};
use crate::data::generation::{Entry, Kind, Snapshot};

patterns! {
    /// These numbers count the pieces of one save, or are bytes of an encoded name.
    PIECE = r"(^|[[:punct:]\d ])(rank|shard|part|node|host|proc|process|worker|gpu|layer|fsdp|"
        r"rng_state|random_states)[-_=.]?\d+|\d+-of-\d+|(^|/)__\d+(_\d+)?\.|%[0-9a-f]{2}";
    /// Any other folder with a step in its name may hold a whole run, as `lr3_iter9000` does.
    STEP_FOLDER = r"^(global_?)?(step|iter|iteration|epoch|ckpt|checkpoint|snapshot|save)[-_=.]?\d";
    /// Stable Baselines puts the number first.
    STEPS = r"(\d+)[-_]steps\.";
    STEP = r"(step|iter|iteration|epoch|ckpt|checkpoint|snapshot|save)[-_=.]?(\d+)";
    /// It ends in a number, which may or may not be a step.
    NUMBERED = r"^([[:alpha:][:punct:] ]*([-_=.]|model|weights|state))?\d+$";
    /// Such a folder holds a whole run.
    RUN = r"^(version|run|seed|fold|exp|experiment|trial|job|lr|v)[-_=]";
}

/// Saves of one series are ordered by their steps.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SaveId {
    pub series: String,
    pub step: u64,
    /// Tells folders of one step apart. Empty for a save of flat files.
    folder: String,
    /// Its number is surely a step. That of `model_1.pt` might be a rank.
    pub is_certain: bool,
}

impl SaveId {
    pub fn is_folder(&self) -> bool {
        !self.folder.is_empty()
    }

    pub fn is_before(&self, other: &Self) -> bool {
        self.series == other.series && self.step < other.step
    }
}

/// The highest step of each series among some saves.
pub struct Front<'s>(HashMap<&'s str, u64>);

impl<'s> Front<'s> {
    pub fn of(saves: impl IntoIterator<Item = &'s Option<SaveId>>) -> Self {
        let mut front = HashMap::new();
        for id in saves.into_iter().flatten() {
            let step = front.entry(&*id.series).or_insert(id.step);
            *step = id.step.max(*step);
        }
        Self(front)
    }

    pub fn step(&self, id: &SaveId) -> Option<u64> {
        self.0.get(&*id.series).copied()
    }

    pub fn has_passed(&self, save: &Option<SaveId>) -> bool {
        save.as_ref().is_some_and(|id| self.step(id) > Some(id.step))
    }
}

pub fn without_pieces(name: &str) -> String {
    PIECE.replace(name, "${1}${2}#.")
}

/// The numbered save that `name` belongs to, and that save's folder or else `name` itself.
pub fn save_of<'n>(name: &'n str, kind: &Kind, ranks: u32) -> Option<(SaveId, &'n str)> {
    thread_local! {
        /// Files come folder by folder, and all that lie in a step's folder have one answer.
        static LAST: RefCell<(String, Option<(SaveId, usize)>)> = RefCell::default();
    }
    if *kind == Kind::Folder {
        return find_save(name, kind, ranks);
    }
    LAST.with_borrow_mut(|(folder, found)| {
        if let Some((id, length)) = found.as_ref().filter(|_| folder == folder_of(name)) {
            return Some((id.clone(), &name[..*length]));
        }
        let save = find_save(name, kind, ranks);
        let by_folder = save
            .as_ref()
            .filter(|(id, root)| id.is_folder() && STEP_FOLDER.matches(last_name(root)));
        (*folder, *found) =
            (folder_of(name).into(), by_folder.map(|(id, root)| (id.clone(), root.len())));
        save
    })
}

fn find_save<'n>(name: &'n str, kind: &Kind, ranks: u32) -> Option<(SaveId, &'n str)> {
    let has_digit = |name: &&str| last_name(name).contains(|c: char| c.is_ascii_digit());
    let is_folder = *kind == Kind::Folder;
    let folders = folders_of(name).chain(is_folder.then_some(name)).filter(has_digit);
    let folders = Vec::from_iter(folders.map(|path| (path, without_pieces(last_name(path)))));
    let of_folder = |(path, own): &(&'n str, String), step, is_certain| {
        let series = without_pieces(folder_of(path)) + &without_digits(own);
        (SaveId { series, step, folder: without_pieces(path), is_certain }, *path)
    };
    let with_step = || folders.iter().filter_map(|folder| Some((folder, step_in(&folder.1)?)));
    let mut by_step = with_step().filter(|(folder, _)| STEP_FOLDER.matches(&folder.1));
    if let Some(outer) = by_step.next() {
        // An epoch may hold several steps. Any other save holds only its own parts.
        let (folder, (_, step)) = by_step.next().filter(|_| outer.1.0 == "epoch").unwrap_or(outer);
        return Some(of_folder(folder, step, true));
    }
    let file = Some(name).filter(|name| !is_folder && has_digit(name) && !MEDIA.matches(name));
    let file = file.map(|name| without_pieces(last_name(name)));
    let flat = |word: &str, step, is_certain| {
        let series = without_pieces(folder_of(name)) + "*" + word;
        (SaveId { series, step, folder: String::new(), is_certain }, name)
    };
    if let Some((word, step)) = file.as_deref().and_then(step_in) {
        let counts_time =
            word.starts_with(['s', 'i', 'e']) && !["save", "snapshot"].contains(&&*word);
        return Some(flat(&word, step, counts_time || step >= ranks.into()));
    }
    if let Some((folder, (_, step))) = with_step().next_back() {
        return Some(of_folder(folder, step, true));
    }
    let number = |text: &str| {
        let digits = String::from_iter(text.chars().filter(char::is_ascii_digit));
        digits.parse().ok().filter(|_| NUMBERED.matches(text) && !RUN.matches(text))
    };
    if let Some(found) = folders.iter().find_map(|it| Some(of_folder(it, number(&it.1)?, false))) {
        return Some(found);
    }
    let file = file.filter(|file| WEIGHTS.matches(file) || !file.contains('.'))?;
    let stem = file.split(['.', '#']).next()?.trim_end_matches(['-', '_']);
    let step = number(stem)?;
    Some(flat("", step, step >= ranks.max(100).into()))
}

/// The word before the last step in a name, and that step.
fn step_in(name: &str) -> Option<(String, u64)> {
    if let Some(found) = STEPS.last(name) {
        return Some(("step".into(), found[1].parse().ok()?));
    }
    let found = STEP.last(name)?;
    Some((found[1].to_ascii_lowercase(), found[2].parse().ok()?))
}

/// Whether the pointer at `pointer`, which holds `text`, names the save at `root`.
pub fn points_at(pointer: &str, text: &str, save: Option<&SaveId>, root: &str) -> bool {
    let rest = last_name(root).strip_prefix(text).filter(|_| !text.is_empty());
    root.starts_with(folder_of(pointer))
        && (rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            || save.is_some_and(|save| text.parse() == Ok(save.step)))
}

/// A snapshot with its entries sorted into saves.
#[derive(Clone, Default)]
pub struct Catalog {
    pub snapshot: Arc<Snapshot>,
    /// Places among the entries. `None` has the rest: all that is in no numbered save.
    pub saves: BTreeMap<Option<SaveId>, Vec<usize>>,
}

impl Catalog {
    pub fn new(snapshot: impl Into<Arc<Snapshot>>) -> Self {
        let (snapshot, mut saves) = (snapshot.into(), BTreeMap::<_, Vec<_>>::new());
        for (index, entry) in snapshot.entries.iter().enumerate() {
            let save = save_of(&entry.name, &entry.kind, snapshot.size.ranks);
            saves.entry(save.map(|(id, _)| id)).or_default().push(index);
        }
        Self { snapshot, saves }
    }

    pub fn entries(&self, save: &Option<SaveId>) -> impl Iterator<Item = &Entry> + use<'_> {
        self.saves.get(save).into_iter().flatten().map(|&index| &self.snapshot.entries[index])
    }

    /// Leaves out folders and logs.
    pub fn files(&self, save: &Option<SaveId>) -> impl Iterator<Item = &Entry> + use<'_> {
        self.entries(save).filter(|entry| entry.kind != Kind::Folder && !entry.is_log)
    }

    pub fn root_of<'e>(&self, entry: &'e Entry) -> &'e str {
        let save = save_of(&entry.name, &entry.kind, self.snapshot.size.ranks);
        save.map_or(&entry.name, |(_, root)| root)
    }

    /// Whether `pointer` names that numbered save.
    pub fn is_named_by(&self, save: &Option<SaveId>, pointer: &Entry) -> bool {
        let (text, file) = (pointer.points_to.as_deref(), self.files(save).next());
        text.zip(file).zip(save.as_ref()).is_some_and(|((text, file), id)| {
            points_at(&pointer.name, text, Some(id), self.root_of(file))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(name: &str) -> Option<(SaveId, &str)> {
        save_of(name, &Kind::File, 4)
    }

    #[test]
    fn a_file_finds_its_save() {
        for (name, root, step, is_certain) in [
            ("checkpoint-500/global_step497/a.pt", "checkpoint-500", 500, true),
            ("iter_0001000/mp_rank_00/model.pt", "iter_0001000", 1000, true),
            ("epoch-2/step-70/a", "epoch-2/step-70", 70, true),
            ("version_0/epoch=3-step=50.ckpt", "version_0/epoch=3-step=50.ckpt", 50, true),
            ("ckpt-30.data-00001-of-00002", "ckpt-30.data-00001-of-00002", 30, true),
            ("ckpt_1.pt", "ckpt_1.pt", 1, false),
            ("run_1/100/default/d/0af3", "run_1/100", 100, false),
            ("lr3_iter9000/checkpoint-5/a", "lr3_iter9000/checkpoint-5", 5, true),
            ("lr3_iter9000/step5.pt", "lr3_iter9000/step5.pt", 5, true),
            ("model_step5/a", "model_step5", 5, true),
            ("rl_model_900_steps.zip", "rl_model_900_steps.zip", 900, true),
            ("model_500.pt", "model_500.pt", 500, true),
            ("model_10.pt", "model_10.pt", 10, false),
        ] {
            let (id, found) = of(name).unwrap();
            assert_eq!((found, id.step, id.is_certain), (root, step, is_certain), "{name}");
        }
        let rest = "last-v1.ckpt resnet50.pt rank_1/state.pt model-00001-of-00004.safetensors \
                    __3_0.distcp version_0/last.ckpt step-5.png caf%C3%A9 state-rank3.pt 2024-01-05/a";
        rest.split(' ').for_each(|name| assert_eq!(of(name), None, "{name}"));
    }

    #[test]
    fn every_ranks_files_are_one_save() {
        for (one, other) in [
            ("step10-rank0.pt", "step10-rank1.pt"),
            ("rank0/step-10/a", "rank1/step-10/b"),
            ("step-10-node0/a", "step-10-node1/a"),
            ("ckpt-30.index", "ckpt-30.data-00001-of-00002"),
        ] {
            assert_eq!(of(one).unwrap().0, of(other).unwrap().0, "{one}");
        }
        assert!(of("step-9/a").unwrap().0.is_before(&of("step-10/b").unwrap().0));
        assert!(!of("a/step-9/a").unwrap().0.is_before(&of("b/step-10/b").unwrap().0));
    }
}
