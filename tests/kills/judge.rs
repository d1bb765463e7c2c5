//! Remembers what has been safe, and holds each start and the store to it.

use std::collections::BTreeSet;
use std::path::Path;

use crate::diary::Checked;
use crate::layout::{Layout, POINTER, Stamp};
use crate::scenario::Scenario;
use crate::store::{BOOKKEEPING, Contents, Store, number_of};
use crate::view::View;

pub struct Judge {
    layout: Layout,
    keep_generations: usize,
    keep_saves: usize,
    store: Option<Store>,
    /// The newest save that was seen in the store, or that the ranks ended with.
    safe: Option<Stamp>,
    /// The highest that a log has called safe.
    logged_generation: u64,
    logged_step: u64,
    /// Those that were seen in the store, and count towards the kept.
    generations: BTreeSet<u64>,
}

impl Judge {
    pub fn new(scenario: &Scenario, store: Option<Store>) -> Self {
        Self {
            layout: scenario.layout,
            keep_generations: scenario.keep_generations,
            keep_saves: scenario.habits.keep_saves,
            store,
            safe: None,
            logged_generation: 0,
            logged_step: 0,
            generations: BTreeSet::new(),
        }
    }

    pub fn read_log(&mut self, line: &str) {
        let Some((_, said)) = line.split_once("checkpoint: ") else { return };
        if said.contains(" is safe at ") {
            let number = said.split(' ').nth(1).and_then(|number| number.parse().ok());
            self.logged_generation = self.logged_generation.max(number.expect(line));
        } else if self.store.is_some() || !said.contains("` is whole") {
            return;
        }
        let step = said.split('`').nth(1).and_then(|name| self.layout.style.step_in(name));
        self.logged_step = self.logged_step.max(step.unwrap_or(0));
    }

    /// The ranks made this save, and all exited 0. Their nodes have exited too.
    pub fn ended_with(&mut self, save: Stamp) {
        self.safe = Some(save);
    }

    /// An attempt starts from this save.
    pub fn check_start(&mut self, newest: Option<Stamp>) -> Checked {
        self.check_store()?;
        self.no_older(newest).map_err(|why| format!("the ranks start with {why}"))
    }

    fn no_older(&self, newest: Option<Stamp>) -> Checked {
        let step = newest.map_or(0, |save| save.step);
        let keeps_up = self.safe.is_none_or(|safe| step > safe.step || newest == Some(safe));
        if keeps_up && step >= self.logged_step {
            return Ok(());
        }
        let safe = format!("{:?} was safe, and by the log step {}", self.safe, self.logged_step);
        Err(format!("a lost save: the newest is {newest:?}, but {safe}"))
    }

    /// Every generation restores whole for every node, and none that should be kept is gone.
    pub fn check_store(&mut self) -> Checked<Option<Contents>> {
        let Some(store) = &self.store else { return Ok(None) };
        let contents = store.contents();
        let generations = contents.generations()?;
        let mut newest = None;
        for (number, generation) in &generations {
            let restored = (0..self.layout.nodes)
                .map(|node| contents.restore(generation, node)?.whole_saves(&self.layout, node));
            let saves = restored.collect::<Checked<Vec<_>>>().and_then(|saves| agreed(&saves));
            newest = saves.map_err(|why| format!("generation {number} has {why}"))?;
            self.generations.extend((!generation.is_supplement).then_some(number));
        }
        let present: Vec<_> = generations.keys().copied().collect();
        let mut due = self.generations.iter().rev().take(self.keep_generations);
        if let Some(number) = due.find(|number| !present.contains(number)) {
            return Err(format!("generation {number} is lost: the store has {present:?}"));
        }
        if present.last().unwrap_or(&0) < &self.logged_generation {
            let number = self.logged_generation;
            return Err(format!("generation {number} is lost: the store has {present:?}"));
        }
        self.no_older(newest).map_err(|why| format!("the store has {why}"))?;
        self.safe = newest;
        Ok(Some(contents))
    }

    /// No node is running. The plain files of a save may be too few, but then they have no marker.
    pub fn check_plain_files(&self, contents: &Contents) -> Checked {
        let (view, layout) = (contents.plain_files(), &self.layout);
        let pointed = view.files.get(POINTER).map(|name| String::from_utf8_lossy(name));
        let pointed = pointed.and_then(|name| layout.style.step_in(&name));
        let mut saves = view.by_step(layout);
        if pointed.is_some() {
            saves.entry(pointed).or_default();
        }
        for (step, paths) in saves {
            let is_marker = |path: &&str| path.ends_with(".json") || path.ends_with(".metadata");
            let checked = match paths.iter().any(is_marker) || (step.is_some() && step == pointed) {
                true => view.whole_save(layout, 0, step, &paths),
                false => view.one_stamp(&paths),
            };
            checked.map_err(|why| format!("the plain files at the URL have {why}"))?;
        }
        Ok(())
    }

    /// The job has succeeded, so the store holds the kept generations and nothing else.
    pub fn check_tidy_store(&self, contents: &Contents) -> Checked {
        let generations = contents.generations()?;
        let named: BTreeSet<_> = generations.values().flat_map(|it| it.keys()).collect();
        // A node that is killed while it tries a local path out leaves an empty file.
        let is_probe =
            |key: &str| key.contains(".trainit-upload-") && contents.objects[key].is_empty();
        let keys = || contents.objects.keys().map(String::as_str).filter(|key| !is_probe(key));
        let garbage: Vec<_> =
            keys().filter(|key| !named.contains(key) && number_of(key).is_none()).collect();
        if !garbage.is_empty() {
            return Err(format!("no generation needs these objects: {garbage:?}"));
        }
        let counted = generations.values().filter(|it| !it.is_supplement).count();
        let manifests: Vec<_> = keys().filter_map(number_of).collect();
        // One for logs and one void manifest may stay besides.
        if counted > self.keep_generations || manifests.len() > self.keep_generations + 2 {
            return Err(format!("too many manifests stay in {BOOKKEEPING}: {manifests:?}"));
        }
        let newest = generations.values().last().ok_or("there is no generation")?;
        let saves = contents.restore(newest, 0)?.whole_saves(&self.layout, 0)?;
        if saves.len() > self.keep_saves {
            return Err(format!(
                "the last generation has saves that the script deleted: {saves:?}"
            ));
        }
        Ok(())
    }

    /// The job has succeeded, so a disk holds no more than the script's saves, and what was set aside.
    pub fn check_tidy_disk(&self, disk: &Path) -> Checked {
        let is_set_aside = |path: &str| path.contains("/torn/") || path.contains("/kept/");
        let files = View::of(disk).files;
        let mut steps = BTreeSet::new();
        for (path, bytes) in files.iter().filter(|(path, _)| !is_set_aside(path)) {
            let is_visible = path.starts_with("out/");
            let stamp = Stamp::of(bytes);
            if (is_visible && path.contains(".trainit")) || (!is_visible && stamp.is_some()) {
                return Err(format!("{path} was left in {}", disk.display()));
            }
            steps.extend(stamp.map(|stamp| stamp.step));
        }
        // A file that another node overwrites is renewed only by the next restore.
        if steps.len() > self.keep_saves && self.layout.style.stem().is_some() {
            return Err(format!("files of steps {steps:?} stay in {}", disk.display()));
        }
        Ok(())
    }
}

/// The newest save, if all see the same ones.
pub fn agreed(seen: &[Vec<Stamp>]) -> Checked<Option<Stamp>> {
    match seen.iter().all(|saves| *saves == seen[0]) {
        true => Ok(seen[0].last().copied()),
        false => Err(format!("mixed saves, which differ from place to place: {seen:?}")),
    }
}
