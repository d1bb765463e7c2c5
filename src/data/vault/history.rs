//! Commits and prunes generations, so that a kill at any step and a second job lose nothing.
//!
//! Before objects are written or removed, a list of them is put in `PENDING`. Whoever finds such a
//! list later removes those of its objects that no manifest names.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use tracing::{debug, info};

use super::objects::Objects;
use crate::base::error::{Context, Error, ErrorKind};
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::generation::{
    BOOKKEEPING, Generation, Listed, MANIFESTS, PENDING, PENDING_VERSION, Pending, manifest_key,
    number_of,
};
use crate::data::id::Id;
use crate::data::names::{Name, is_plain, path_of};
use crate::data::store::split_key;
use crate::data::upload::is_marker;

/// A file that is about to be uploaded.
pub struct Upcoming {
    pub name: Name,
    pub size: u64,
    /// No other version of it is expected, so it may have its own path at the URL.
    pub is_plain: bool,
    pub is_log: bool,
}

pub enum Begun {
    /// For each file, the keys to try in turn.
    Keys(Vec<Vec<Name>>),
    /// Another job has taken this number.
    Rival(u64),
    /// Somebody has removed every generation.
    Emptied,
}

/// Enough of a manifest to prune by.
struct Summary {
    counts: bool,
    is_void: bool,
    keys: HashSet<u64>,
}

#[derive(Default)]
pub struct History {
    pub run: String,
    /// The highest number that is taken, by a generation or by a void manifest.
    head: u64,
    /// A number that this run may have made void without hearing so.
    voiding: Option<u64>,
    /// A number whose commit this run has given up, and which may land yet.
    committing: Option<u64>,
    /// The first number that the objects on this run's lists were meant for.
    since: Option<u64>,
    has_swept: bool,
    /// This run's lists in `PENDING`.
    own: Vec<Name>,
    /// `None` for a manifest that cannot be read.
    summaries: BTreeMap<u64, Option<Summary>>,
}

fn hash(key: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(key)
}

fn private_key(file: &Upcoming) -> Name {
    let last = split_key(&file.name).1;
    let plain = last.chars().filter(|&c| c.is_ascii_alphanumeric() || "._-".contains(c)).take(100);
    format!("{BOOKKEEPING}/objects/{:016x}-{}", rand::random::<u64>(), String::from_iter(plain))
}

/// In ascending order.
pub async fn numbers(objects: &Objects) -> Fallible<Vec<u64>> {
    let mut numbers =
        Vec::from_iter(objects.list(MANIFESTS).await?.iter().filter_map(|it| number_of(it)));
    numbers.sort_unstable();
    Ok(numbers)
}

/// `None` if it is void, or has just been pruned.
pub async fn read(objects: &Objects, number: u64) -> Fallible<Option<Generation>> {
    let bytes = objects.read(&manifest_key(number)).await?;
    let generation = bytes.map(|bytes| Generation::decode(&bytes)).transpose()?.flatten();
    Ok(generation.map(|generation| Generation { number, ..generation }))
}

/// The newest generation before `number` that has all its objects, and none of the `damaged`.
pub async fn sound_before(
    objects: &Objects,
    number: u64,
    damaged: &[Name],
) -> Fallible<Option<u64>> {
    for earlier in numbers(objects).await?.into_iter().rev().filter(|&it| it < number) {
        let Ok(Some(Generation { snapshot, .. })) = read(objects, earlier).await else { continue };
        let files = snapshot.entries.iter().filter(|entry| !entry.is_log);
        let files =
            Vec::from_iter(files.filter_map(|it| Some((&it.stored.as_ref()?.key, it.size))));
        if files.iter().any(|(key, _)| damaged.contains(key)) {
            continue;
        }
        let sizes = objects.sizes(&Vec::from_iter(files.iter().map(|it| it.0.as_str()))).await?;
        if sizes.into_iter().eq(files.iter().map(|it| Some(it.1))) {
            return Ok(Some(earlier));
        }
    }
    Ok(None)
}

impl History {
    pub fn new() -> Self {
        Self { run: Id::random().to_string(), ..Self::default() }
    }

    /// Goes on from whatever the store has now, and returns its numbers. With `fence`, an upload
    /// that is under way is known to be an earlier leader's, and is kept from being committed.
    pub async fn open(&mut self, objects: &Objects, fence: bool) -> Fallible<Vec<u64>> {
        let mut taken = numbers(objects).await?;
        self.head = taken.last().copied().unwrap_or(0);
        if fence && self.is_contested(&objects.list(PENDING).await?) {
            self.void_next(objects).await?;
            taken = numbers(objects).await?;
            self.head = taken.last().copied().unwrap_or(0);
        }
        Ok(taken)
    }

    fn is_contested(&self, pending: &[Name]) -> bool {
        let number = |name: &Name| name.split('-').next()?.parse::<u64>().ok();
        pending.iter().any(|name| !self.own.contains(name) && number(name) > Some(self.head))
    }

    async fn void_next(&mut self, objects: &Objects) -> Fallible<bool> {
        let number = *self.voiding.insert(self.head + 1);
        let is_ours = objects.create(&manifest_key(number), &Generation::encode(None)?).await?;
        self.head += u64::from(is_ours);
        Ok(is_ours)
    }

    /// Clears away what was never committed but for the objects at `in_use`, and gives keys.
    pub async fn begin(
        &mut self,
        objects: &Objects,
        files: &[Upcoming],
        in_use: Vec<(Name, u64)>,
    ) -> Fallible<Begun> {
        if self.committing == Some(self.head + 1) {
            // Either it has landed, or now it never will.
            self.void_next(objects).await?;
        }
        self.committing = None;
        let (taken, pending) = tokio::try_join!(numbers(objects), objects.list(PENDING))?;
        match taken.last().copied() {
            None if self.head > 0 => {
                (self.head, self.since, self.summaries) = Default::default();
                return Ok(Begun::Emptied);
            }
            Some(last) if last != self.head => {
                // The answer to this run's own commit may have been lost.
                let is_own = match read(objects, last).await {
                    Ok(Some(generation)) => generation.run == self.run,
                    Ok(None) => self.voiding == Some(last),
                    Err(fault) if fault.is_refusal() => false,
                    Err(fault) => return Err(fault),
                };
                if !is_own {
                    return Ok(Begun::Rival(last));
                }
                self.head = last;
            }
            _ => {}
        }
        // Only once its writer can no longer commit are another upload's objects free to go.
        if self.is_contested(&pending) && !self.void_next(objects).await? {
            return Ok(Begun::Rival(self.head + 1));
        }
        let spared: HashSet<_> = in_use.iter().map(|(key, _)| key).collect();
        let mut done = Vec::new();
        for name in &pending {
            match self.clear(objects, name, &taken, &spared).await {
                // Uploading needs no right to delete.
                Err(fault) if fault.is_refusal() => {
                    debug!("checkpoint: {name} stays: {fault}")
                }
                cleared => cleared.map(|()| done.push(format!("{PENDING}/{name}")))?,
            }
        }

        let plain =
            Vec::from_iter(files.iter().filter(|file| file.is_plain).map(|file| &*file.name));
        // A name that the store cannot have fails the question too.
        let sizes = match objects.sizes(&plain).await {
            Err(fault) if fault.is_refusal() => vec![Some(0); plain.len()],
            sizes => sizes?,
        };
        let free: HashSet<_> =
            plain.into_iter().zip(sizes).filter(|it| it.1.is_none()).map(|it| it.0).collect();
        let keys_of = |file: &Upcoming| {
            let plain = (file.is_plain && free.contains(&*file.name)).then(|| file.name.clone());
            Vec::from_iter(plain.into_iter().chain([private_key(file)]))
        };
        let keys = Vec::from_iter(files.iter().map(keys_of));
        let listed = files.iter().zip(&keys).flat_map(|(&Upcoming { size, is_log, .. }, keys)| {
            keys.iter().map(move |key| Listed { key: key.clone(), size, is_log })
        });
        self.announce(
            objects,
            self.head + 1,
            listed.chain(in_use.into_iter().map(exact)).collect(),
        )
        .await?;
        if objects.remove(&Vec::from_iter(done.iter().map(String::as_str))).await.is_ok() {
            self.own.retain(|name| !pending.contains(name));
        }
        Ok(Begun::Keys(keys))
    }

    async fn announce(
        &mut self,
        objects: &Objects,
        number: u64,
        listed: Vec<Listed>,
    ) -> Fallible<Name> {
        let name = format!("{number:08}-{:016x}.json", rand::random::<u64>());
        let since = if number == 0 { 0 } else { *self.since.get_or_insert(number) };
        let pending = Pending { version: PENDING_VERSION, number: since, objects: listed };
        let bytes = serde_json::to_vec(&pending).or_infrastructure("cannot list an upload")?;
        self.own.push(name.clone());
        objects.create(&format!("{PENDING}/{name}"), &bytes).await.map(|_| name)
    }

    /// Removes the objects of one list that no manifest names.
    async fn clear(
        &mut self,
        objects: &Objects,
        name: &str,
        taken: &[u64],
        spared: &HashSet<&Name>,
    ) -> Fallible<()> {
        let Some(bytes) = objects.read(&format!("{PENDING}/{name}")).await? else { return Ok(()) };
        let pending = serde_json::from_slice::<Pending>(&bytes)
            .ok()
            .filter(|it| it.version == PENDING_VERSION);
        let Pending { number, objects: mut listed, .. } =
            pending.ok_or_else(|| Error::data("it cannot be read"))?;
        for &later in taken.iter().filter(|&&it| it >= number) {
            let summary = self.summary(objects, later).await?;
            let summary = summary
                .ok_or_else(|| Error::data(format!("generation {later} may need its objects")))?;
            listed.retain(|object| !summary.keys.contains(&hash(&object.key)));
        }
        listed.retain(|it| !spared.contains(&it.key) && is_plain(&path_of(&it.key)));
        objects.sweep_drafts(&Vec::from_iter(listed.iter().map(|object| &*object.key))).await;
        let removed = remove_own(objects, &listed).await?;
        if let Some(example) =
            removed.first().filter(|_| number > 0 && !self.own.iter().any(|it| it == name))
        {
            let example = shown(&path_of(example));
            info!(
                "checkpoint: removed what an earlier job had uploaded and not committed, such as {example}"
            );
        }
        Ok(())
    }

    async fn summary(&mut self, objects: &Objects, number: u64) -> Fallible<Option<&Summary>> {
        if let Entry::Vacant(unread) = self.summaries.entry(number) {
            let summary = match read(objects, number).await {
                Ok(generation) => Some(Summary::of(generation.as_ref())),
                Err(Fault::Fatal(error)) if error.kind != ErrorKind::Infrastructure => None,
                Err(fault) => return Err(fault),
            };
            unread.insert(summary);
        }
        Ok(self.summaries.get(&number).and_then(Option::as_ref))
    }

    /// Gives the generation its number. The error is a number that another job has taken.
    pub async fn commit(
        &mut self,
        objects: &Objects,
        generation: &mut Generation,
    ) -> Fallible<Result<(), u64>> {
        (generation.number, generation.run) = (self.head + 1, self.run.clone());
        let bytes = Generation::encode(Some(generation))?;
        let key = manifest_key(*self.committing.insert(generation.number));
        if !objects.create(&key, &bytes).await? {
            return Ok(Err(generation.number));
        }
        // The number may have been free only because another job has pruned it.
        match numbers(objects).await?.pop().filter(|&last| last > generation.number) {
            Some(last) => {
                // Its objects may have been cleared away. If it stays, it is pruned in its turn.
                let _ = objects.remove(&[&key]).await;
                Ok(Err(last))
            }
            None => {
                (self.head, self.committing, self.since) = (generation.number, None, None);
                self.summaries.insert(self.head, Some(Summary::of(Some(generation))));
                Ok(Ok(()))
            }
        }
    }

    /// After a commit: keeps the newest generations, or with `None` all.
    pub async fn prune(&mut self, objects: &Objects, keep: Option<u32>) -> Fallible<()> {
        let (taken, pending) = tokio::try_join!(numbers(objects), objects.list(PENDING))?;
        if taken.last() != Some(&self.head) {
            return Ok(());
        }
        if !self.has_swept && pending.iter().all(|name| self.own.contains(name)) {
            // Killed leaders leave drafts of manifests and lists, which no list names.
            objects.sweep_all_drafts().await;
            self.has_swept = true;
        }
        // The last list is of the upload that has just been committed.
        let spared = HashSet::new();
        let (committed, mut done) = (self.own.pop(), Vec::new());
        for name in pending
            .iter()
            .filter(|&it| self.own.contains(it) || Some(it) == committed.as_ref())
            .cloned()
            .collect::<Vec<_>>()
        {
            if Some(&name) != committed.as_ref() {
                self.clear(objects, &name, &taken, &spared).await?;
            }
            done.push(format!("{PENDING}/{name}"));
        }
        let (mut counted, mut kept, mut dropped) = (0, HashSet::new(), Vec::new());
        for &number in taken.iter().rev().take_while(|_| keep.is_some()) {
            let is_latest = number == self.head;
            match self.summary(objects, number).await? {
                Some(it) if is_latest || (it.counts && Some(counted) < keep) => {
                    counted += u32::from(it.counts);
                    kept.extend(it.keys.iter().copied());
                }
                // A void manifest keeps its number from a stale job.
                Some(it) if it.is_void && Some(counted) < keep => {}
                Some(_) => dropped.push(number),
                // Nobody knows which objects are its own, so it stays for the user to look at.
                None => {}
            }
        }
        let mut unused = BTreeMap::new();
        for &number in &dropped {
            let entries =
                read(objects, number).await?.into_iter().flat_map(|it| it.snapshot.entries);
            let stored = entries.filter_map(|entry| Some((entry.stored?.key, entry.size)));
            unused.extend(stored.filter(|(key, _)| !kept.contains(&hash(key))));
        }
        if !unused.is_empty() {
            let name =
                self.announce(objects, 0, unused.clone().into_iter().map(exact).collect()).await?;
            done.push(format!("{PENDING}/{name}"));
        }
        let manifests = Vec::from_iter(dropped.iter().map(|&number| manifest_key(number)));
        objects.remove(&Vec::from_iter(manifests.iter().map(String::as_str))).await?;
        remove_own(objects, &Vec::from_iter(unused.into_iter().map(exact))).await?;
        objects.remove(&Vec::from_iter(done.iter().map(String::as_str))).await?;
        self.summaries.retain(|number, _| !dropped.contains(number));
        self.own.clear();
        Ok(())
    }
}

fn exact((key, size): (Name, u64)) -> Listed {
    Listed { key, size, is_log: false }
}

/// Returns the plain keys that it has removed. A file of another size is somebody else's.
async fn remove_own<'l>(objects: &Objects, listed: &'l [Listed]) -> Fallible<Vec<&'l str>> {
    let (private, plain): (Vec<_>, Vec<_>) =
        listed.iter().partition(|it| it.key.starts_with(BOOKKEEPING));
    let sizes = objects.sizes(&Vec::from_iter(plain.iter().map(|object| &*object.key))).await?;
    let plain = plain.into_iter().zip(sizes).filter(|(object, size)| {
        size.is_some_and(|size| size == object.size || (object.is_log && size > object.size))
    });
    let plain = Vec::from_iter(plain.map(|(object, _)| &*object.key));
    // Markers go first, so that no other tool takes the rest of a save for all of it.
    let (markers, mut others): (Vec<_>, Vec<_>) =
        plain.iter().partition(|key| is_marker(split_key(key).1));
    others.extend(private.iter().map(|object| &*object.key));
    objects.remove(&markers).await?;
    objects.remove(&others).await.map(|()| plain)
}

impl Summary {
    fn of(generation: Option<&Generation>) -> Self {
        let entries = generation.iter().flat_map(|it| &it.snapshot.entries);
        let keys = entries.filter_map(|entry| Some(hash(&entry.stored.as_ref()?.key))).collect();
        Self {
            counts: generation.is_some_and(|it| !it.is_supplement),
            is_void: generation.is_none(),
            keys,
        }
    }
}
