//! Finds the save that a script should go on from.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::naming::{
    MEDIA, OCCASIONAL, Pattern, WEIGHTS, folder_of, folders_of, is_known_marker, last_name,
    may_hold_state, patterns,
};
use super::saves::{Catalog, SaveId};
use crate::data::generation::{Entry, Kind};
use crate::data::names::Name;

patterns! {
    FOR_RESUMING = r"last|latest|interrupt|preempt|resume|emergency|^ckpt|checkpoint|snapshot";
    OUTPUT = r"(^|[[:punct:]])(eval|pred|sample|metric|result)";
    NAMED_SAVE = r"^(last|latest|best|final)";
}

pub struct Newest<'c> {
    /// Its folder, or its one file. Empty for the top folder.
    pub name: Name,
    pub written: u64,
    pub fitness: u8,
    pub files: Vec<&'c Entry>,
}

/// Something that could be resumed from by itself.
struct Unit<'c> {
    id: Option<&'c SaveId>,
    files: Vec<&'c Entry>,
    root: &'c str,
    /// Higher for what is meant to be resumed from, however old it is.
    fitness: u8,
    /// Of its largest file, so that a note which is added later does not make it new.
    largest: &'c Entry,
}

impl<'c> Unit<'c> {
    fn new(id: Option<&'c SaveId>, root: &'c str, files: Vec<&'c Entry>) -> Option<Self> {
        let largest = *files.iter().max_by_key(|file| (file.size, file.written))?;
        let any = |is: fn(&str) -> bool| files.iter().any(|file| is(&file.name));
        let is_weights = any(|name| WEIGHTS.matches(name));
        let is_meant = FOR_RESUMING.matches(last_name(root));
        let fitness = match () {
            () if !any(may_hold_state) || (OUTPUT.matches(root) && !is_meant) => 0,
            () if OCCASIONAL.matches(last_name(root)) => 1,
            () if id.is_some() || (is_meant && (is_weights || files.len() > 1)) => 4,
            () if is_weights => 3,
            () => 2,
        };
        Some(Self { id, files, root, fitness, largest })
    }

    /// Whether others that came with it may be further parts of the same save.
    fn may_be_a_part(&self) -> bool {
        let is_marked = || self.files.iter().any(|file| is_known_marker(&file.name));
        self.id.is_none_or(|id| !id.is_certain && !is_marked())
    }
}

pub fn newest(catalog: &Catalog) -> Option<Newest<'_>> {
    let mut units = unnumbered(catalog);
    for save in catalog.saves.keys().filter(|save| save.is_some()) {
        let files = Vec::from_iter(catalog.files(save));
        if files.iter().any(|file| !MEDIA.matches(&file.name)) {
            let root = common(files.iter().map(|file| catalog.root_of(file)));
            units.extend(Unit::new(save.as_ref(), root, files));
        }
    }
    // An earlier step may be found whole late. Only if it was also written later is it the newer.
    let mut later = HashMap::new();
    units.reverse();
    units.retain(|unit| {
        let Some(id) = unit.id.filter(|id| id.is_certain) else { return true };
        let own = (unit.largest.time, id.step);
        let last = later.entry((&id.series, unit.fitness)).or_insert(own);
        let is_passed = last.0 > own.0 && last.1 > own.1;
        *last = own.max(*last);
        !is_passed
    });
    units.reverse();
    let standing = |unit: &Unit| (unit.fitness, unit.largest.written, unit.id.is_some());
    let best = units.iter().map(standing).max()?;
    units.retain(|unit| standing(unit) == best);
    // Clocks differ between nodes, so within a series the step decides.
    let latest = units.iter().max_by_key(|unit| unit.largest.time)?;
    let series =
        units.iter().filter(|it| it.id.zip(latest.id).is_some_and(|(a, b)| a.series == b.series));
    let chosen = series.max_by_key(|unit| unit.id).unwrap_or(latest);
    let parts = match chosen.may_be_a_part() {
        true => Vec::from_iter(units.iter().filter(|unit| unit.may_be_a_part())),
        false => vec![chosen],
    };
    Some(Newest {
        name: common(parts.iter().map(|unit| unit.root)).into(),
        written: chosen.largest.written,
        fitness: chosen.fitness,
        files: parts.iter().flat_map(|unit| unit.files.iter().copied()).collect(),
    })
}

/// Each folder that has a marker or a name like `last`, and each file outside those.
fn unnumbered(catalog: &Catalog) -> Vec<Unit<'_>> {
    let markers = catalog.files(&None).filter(|file| is_known_marker(&file.name));
    let marked =
        HashSet::<&str>::from_iter(markers.map(|file| folder_of(&file.name).trim_end_matches('/')));
    let is_save = |folder: &&str| marked.contains(folder) || NAMED_SAVE.matches(last_name(folder));
    let mut units = BTreeMap::<&str, Vec<&Entry>>::new();
    for file in catalog.files(&None).filter(|file| file.kind == Kind::File) {
        // What was there before the job has to look like weights.
        let is_state = match file.written {
            0 => WEIGHTS.matches(&file.name),
            _ => may_hold_state(&file.name) && file.points_to.is_none(),
        };
        match folders_of(&file.name).find(is_save) {
            Some(folder) => units.entry(folder).or_default().push(file),
            None if is_state && !is_known_marker(&file.name) => {
                units.entry(&file.name).or_default().push(file);
            }
            None => {}
        }
    }
    units.into_iter().filter_map(|(root, files)| Unit::new(None, root, files)).collect()
}

/// The one name, or else the innermost folder that holds them all.
fn common<'n>(names: impl Iterator<Item = &'n str>) -> &'n str {
    let shared = |all: &'n str, name: &'n str| {
        let holds = |folder: &&str| folders_of(name).chain([name]).any(|it| it == *folder);
        folders_of(all).chain([all]).filter(holds).last().unwrap_or("")
    };
    names.reduce(shared).unwrap_or("")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::checkpoint::fixtures::catalog;

    #[test]
    fn the_save_to_go_on_from() {
        for (verdicts, expected) in [
            ("config.json README", None),
            ("step-9/a | step-10/a step-10/b", Some("step-10")),
            ("README step-10/a | step-9/a", Some("step-10")),
            ("step-10/a | README step-1/a", Some("step-1")),
            ("step-10/a step-9/a", Some("step-10")),
            ("step-1/m.pt=9 | step-2/m.pt=9 | step-1/eval.json", Some("step-2")),
            ("checkpoint-5/m.bin | model.safetensors trainer_state.json", Some("checkpoint-5")),
            ("step-5/m.pt | interrupted.pt", Some("interrupted.pt")),
            ("step-5/m.pt | eval/step-6/results.json | best/m.pt", Some("step-5")),
            ("epoch=1-step=5.ckpt last.ckpt", Some("epoch=1-step=5.ckpt")),
            ("epoch=1-step=5.ckpt | last.ckpt", Some("last.ckpt")),
            ("last.pt | preds/step-6/out.npy", Some("last.pt")),
            ("model.pt | progress.json", Some("model.pt")),
            ("final_run/step-5/m.pt | weights.pt", Some("final_run/step-5")),
            ("config.json last.pt best.pt", Some("last.pt")),
            ("model.pt optimizer_state.pt", Some("")),
            ("run/step5-rank0.pt run/step5-rank1.pt", Some("run")),
            ("model_0.pt model_1.pt", Some("")),
            ("last/m/.metadata last/m/__0_0.distcp last/o/__0_0.distcp", Some("last")),
            ("global_step5/a.pt latest>global_step5", Some("global_step5")),
            ("state.pt state.pt@1", Some("state.pt")),
        ] {
            let catalog = catalog(verdicts);
            assert_eq!(newest(&catalog).map(|it| it.name).as_deref(), expected, "{verdicts}");
        }
    }
}
