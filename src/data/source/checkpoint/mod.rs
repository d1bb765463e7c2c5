//! A checkpoint's URL as a source: its latest generation, and the files that others put beside it.

mod store;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, stream};
use tracing::{info, warn};

pub use self::store::Keys;
use self::store::WithGeneration;
use super::markers;
use crate::base::error::{Error, ErrorKind};
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::folders::Time;
use crate::data::generation::{
    self, BOOKKEEPING, Entry, Generation, MANIFESTS, PENDING, Pending, manifest_key, number_of,
};
use crate::data::names::{self, Name, path_of};
use crate::data::request::{Request, UnsafeEntries};
use crate::data::store::{Kind, Object, Store};
use crate::data::target::Target;
use crate::data::transfer::Session;
use crate::data::vault::objects::Objects;

/// How often a running job may have removed the generation that was being looked at.
const LOOKS: u32 = 3;
/// Each may be a JVM.
const READS_AT_ONCE: usize = 4;

pub struct Checkpoint {
    pub store: Box<dyn Store>,
    /// In order.
    pub objects: Vec<Object>,
    pub keys: Arc<Keys>,
}

pub fn is_among(listed: &[Object]) -> bool {
    listed.iter().any(|object| object.name.starts_with(BOOKKEEPING))
}

/// A URL whose listing has shown a checkpoint's bookkeeping.
pub struct Found {
    session: Session,
    request: Request,
    objects: Objects,
    latest: Generation,
    /// The keys that trainit has uploaded to, or is uploading to.
    own: HashSet<PathBuf>,
}

impl Found {
    /// `None` if nothing was ever uploaded there, as for a pattern that matches the bookkeeping.
    pub fn at(session: &Session, request: &Request, listed: &[Object]) -> Fallible<Option<Self>> {
        let objects = Objects::at(Target::with_limits_of(session.clone(), &request.source)?);
        let (session, request) = (session.clone(), request.clone());
        let (latest, own) = Default::default();
        let mut found = Self { session: session.clone(), request, objects, latest, own };
        for _ in 1..LOOKS {
            match session.block_on(found.look(listed)) {
                Err(Fault::Changed) => {}
                result => return Ok(result?.then_some(found)),
            }
        }
        Ok(session.block_on(found.look(listed))?.then_some(found))
    }

    /// `listed` came from `store`.
    pub fn open(
        self,
        store: Box<dyn Store>,
        listed: Vec<Object>,
        name: &str,
    ) -> Fallible<Checkpoint> {
        info!("{name} holds checkpoints; the latest is generation {}", self.latest.number);
        let reader = self.session.block_on(self.objects.reader())?;
        let (mut objects, mut keys) = (Vec::new(), Keys::new());
        for entry in self.latest.snapshot.for_node(0) {
            let object = object(entry, reader.has_ranges);
            if let Kind::Link(target) = &object.kind
                && self.request.unsafe_entries != UnsafeEntries::KeepLinks
                && names::link_target(&object.name, target, |_| false).is_none()
            {
                let link = shown(&object.name);
                warn!("{name}: left out the link {link}, which may lead out of the destination");
            } else if !names::is_bookkeeping(&object.name) {
                keys.extend(entry.stored.clone().map(|stored| (object.name.clone(), stored)));
                objects.push(object);
            }
        }
        let mut others = others(listed, &self.own, &objects);
        markers::leave_out_half_written(&mut others, name);
        objects.extend(others);
        objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        objects.dedup_by(|a, b| a.name == b.name && a.kind == b.kind);
        let keys = Arc::new(keys);
        let store = Box::new(WithGeneration { others: store, reader, keys: keys.clone() });
        Ok(Checkpoint { store, objects, keys })
    }

    async fn look(&mut self, listed: &[Object]) -> Fallible<bool> {
        // In the order in which an upload passes through them, so that none is missed.
        let has_pending = self.read_pending().await?;
        let names = self.objects.list(MANIFESTS).await?;
        let mut numbers: Vec<_> = names.iter().filter_map(|name| number_of(name)).collect();
        if numbers.is_empty() && !has_pending {
            return Ok(false);
        }
        numbers.sort_unstable();
        self.latest = loop {
            let number = numbers.pop().ok_or_else(nothing_committed)?;
            let bytes = self.objects.read(&manifest_key(number)).await?.ok_or(Fault::Changed)?;
            match Generation::decode(&bytes) {
                Ok(Some(generation)) => break Generation { number, ..generation },
                Ok(None) => {}
                Err(error) if error.kind == ErrorKind::Data => return Err(damaged(number, error)),
                Err(error) => return Err(error.context(format!("generation {number}")).into()),
            }
        };
        self.own.extend(keys_of(&self.latest));
        self.refuse_damage(listed).await?;
        self.read_older(numbers, listed).await?;
        // What is being pruned passes through them the other way round.
        self.read_pending().await.map(|_| true)
    }

    async fn read_pending(&mut self) -> Fallible<bool> {
        let names = self.objects.list(PENDING).await?;
        for name in &names {
            let Some(bytes) = self.objects.read(&format!("{PENDING}/{name}")).await? else {
                continue;
            };
            match serde_json::from_slice::<Pending>(&bytes) {
                Ok(pending) => self.own.extend(pending.objects.iter().map(|it| path_of(&it.key))),
                Err(_) => warn_of_unreadable(&format!("{PENDING}/{name}")),
            }
        }
        Ok(!names.is_empty())
    }

    /// Only as far as some listed file is not yet known to be trainit's.
    async fn read_older(&mut self, numbers: Vec<u64>, listed: &[Object]) -> Fallible<()> {
        let Self { objects, own, .. } = self;
        let objects = &*objects;
        let read = |number| async move { (number, objects.read(&manifest_key(number)).await) };
        let mut manifests = stream::iter(numbers).map(read).buffer_unordered(READS_AT_ONCE);
        let mut unknown: Vec<_> = listed.iter().filter(|it| is_plain_file(it)).collect();
        loop {
            unknown.retain(|object| !own.contains(&object.name));
            if unknown.is_empty() {
                return Ok(());
            }
            let Some((number, bytes)) = manifests.next().await else { return Ok(()) };
            match bytes?.map(|bytes| Generation::decode(&bytes)) {
                Some(Ok(older)) => own.extend(older.iter().flat_map(keys_of)),
                Some(Err(_)) => warn_of_unreadable(&manifest_key(number)),
                None => {}
            }
        }
    }

    /// The listing is older than the manifest, so what it lacks is asked for again.
    async fn refuse_damage(&self, listed: &[Object]) -> Fallible<()> {
        let sizes: HashMap<_, _> = listed.iter().map(|it| (&it.name, it.size)).collect();
        let files = self.latest.snapshot.for_node(0).filter(|entry| entry.size > 0);
        let files = files.filter_map(|entry| Some((&*entry.stored.as_ref()?.key, entry)));
        let (keys, entries): (Vec<_>, Vec<_>) = files
            .filter(|(key, entry)| sizes.get(&path_of(key)) != Some(&Some(entry.size)))
            .unzip();
        let mut found = entries.into_iter().zip(self.objects.sizes(&keys).await?);
        let Some((entry, size)) = found.find(|(entry, size)| *size != Some(entry.size)) else {
            return Ok(());
        };
        let newer = |name: &Name| number_of(name) > Some(self.latest.number);
        let is_there = |name: &Name| number_of(name) == Some(self.latest.number);
        let manifests = self.objects.list(MANIFESTS).await?;
        if !manifests.iter().any(is_there) && manifests.iter().any(newer) {
            return Err(Fault::Changed);
        }
        let how = match size {
            Some(size) => format!("has {size} bytes instead of {}", entry.size),
            None => "is missing".into(),
        };
        Err(damaged(self.latest.number, format!("{} {how}", shown(&path_of(&entry.name)))))
    }
}

const EARLIER_SAVE: &str = "fetch an earlier save by its own name, as in URL/checkpoint-100";

fn damaged(number: u64, how: impl ToString) -> Fault {
    let cause = format!("generation {number} is damaged: {}", how.to_string());
    Error::data(cause).hint(EARLIER_SAVE).into()
}

pub fn wrong_checksum() -> Fault {
    Error::data("it does not match its checksum, so its generation is damaged")
        .hint(EARLIER_SAVE)
        .into()
}

fn nothing_committed() -> Fault {
    Error::data("a job has begun to keep checkpoints there, but no generation is committed")
        .hint("wait until its log says that one is safe, or name a file or folder below the URL")
        .into()
}

fn warn_of_unreadable(key: &str) {
    warn!("{} cannot be read, so files of other saves may be fetched too", shown(&path_of(key)));
}

fn keys_of(generation: &Generation) -> impl Iterator<Item = PathBuf> {
    generation
        .snapshot
        .entries
        .iter()
        .filter_map(|entry| Some(path_of(&entry.stored.as_ref()?.key)))
}

fn is_plain_file(object: &Object) -> bool {
    object.kind != Kind::Folder
        && names::is_plain(&object.name)
        && !names::is_bookkeeping(&object.name)
        && !is_rescued(&object.name)
}

/// Whether it lies in a folder that keeps a torn save, or that of a job which lost a commit.
fn is_rescued(path: &Path) -> bool {
    const SHAPE: &[u8] = b"0000-00-00T000000Z-0000";
    let top = path.iter().next().and_then(|name| name.to_str()?.split_once('-'));
    let Some(("conflict" | "unfinished", rest)) = top else { return false };
    rest.bytes().map(|it| if it.is_ascii_hexdigit() { b'0' } else { it }).eq(SHAPE.iter().copied())
}

fn object(entry: &Entry, ranged: bool) -> Object {
    let (kind, content) = match &entry.kind {
        generation::Kind::Folder => (Kind::Folder, "folder".into()),
        generation::Kind::Link(target) => (Kind::Link(path_of(target)), format!("link {target}")),
        generation::Kind::File => {
            (Kind::File, format!("{:x}", entry.stored.as_ref().map_or(0, |it| it.checksum)))
        }
    };
    Object {
        name: path_of(&entry.name),
        size: (kind == Kind::File).then_some(entry.size),
        // Part of stored ids: changing it makes users fetch their checkpoints again.
        version: Some(format!("{content} {:o} {}", entry.mode, entry.time)),
        mode: Some(entry.mode),
        time: Some(Time::from_moment(entry.time)),
        kind,
        ranged,
        ..Object::default()
    }
}

/// The listed files that trainit did not upload and that `generation` has room for, with their folders.
fn others(mut listed: Vec<Object>, own: &HashSet<PathBuf>, generation: &[Object]) -> Vec<Object> {
    let kinds: HashMap<&Path, _> = generation.iter().map(|it| (&*it.name, &it.kind)).collect();
    let parents: HashSet<_> = generation.iter().flat_map(|it| it.name.ancestors()).collect();
    let has_room = |name: &Path| {
        !parents.contains(name)
            && name.ancestors().all(|above| kinds.get(above).is_none_or(|&it| *it == Kind::Folder))
    };
    let is_other =
        |it: &mut Object| is_plain_file(it) && !own.contains(&it.name) && has_room(&it.name);
    let mut others: Vec<_> = listed.extract_if(.., is_other).collect();
    let needed: HashSet<_> = others.iter().flat_map(|it| it.name.ancestors().skip(1)).collect();
    listed.retain(|it| it.kind == Kind::Folder && needed.contains(&*it.name) && has_room(&it.name));
    others.extend(listed);
    others
}
