//! A request with its store opened and its objects listed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use tracing::warn;

use super::archive::names;
use super::fault::{Attempt, Fault, shown};
use super::limits::{Limits, Tally};
use super::location::Location;
use super::progress::Progress;
use super::session::Session;
use super::store::{self, Kind, Listing, Object, Purpose, Store};
use super::transfer::retry;
use super::{Request, Shard};
use crate::digest::Digest;
use crate::error::Error;
use crate::host::Facts;
use crate::secret::redact_url;

/// Names a source, or one version of one of its objects.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Id(pub u128);

impl Id {
    pub fn of<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> Self {
        Self(Digest::over(parts).number())
    }

    pub fn random() -> Self {
        Self(RandomState::new().hash_one(()).into())
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

pub struct Source {
    pub id: Id,
    /// Fit for a log.
    pub name: String,
    pub request: Request,
    pub limits: Limits,
    pub store: Box<dyn Store>,
    /// Whether the source is one object rather than a folder.
    pub single: bool,
    pub sha256: Option<[u8; 32]>,
    pub objects: Vec<Object>,
    pub tally: Tally,
}

/// One object of a source: the unit in which data is fetched, reused and replaced.
#[derive(Clone)]
pub struct Item {
    pub source: Arc<Source>,
    pub id: Id,
    index: usize,
}

impl Source {
    pub fn list(
        session: &Session,
        request: &Request,
        location: &Location,
        facts: &Facts,
    ) -> Attempt<Arc<Self>> {
        let name = redact_url(request.source.trim());
        let limits = Limits::from(facts)?;
        let sha256 = request.sha256.as_deref().map(parse_sha256).transpose()?;
        let store = store::open(location, Purpose::Fetch(request), facts, limits)?;
        let listing =
            session.block_on(retry(&name, &limits, &session.progress, || store.list()))?;
        let (single, objects) = match listing {
            Listing::One(_) if request.shard.is_some_and(|shard| shard.count > 1) => {
                let error = Error::settings("only a folder can be sharded, and this is one file");
                return Err(error.hint("split it into files, or drop `shard`").into());
            }
            Listing::One(object) => (true, vec![object]),
            Listing::Folder(_) if sha256.is_some() => {
                let error = Error::settings("`sha256` checks one file, and this is a folder");
                return Err(error.hint("name a file in it, or drop `sha256`").into());
            }
            Listing::Folder(objects) => (false, folder(objects, request.shard, &name)?),
        };
        let (id, request, tally) =
            (Id::of([location.identity()]), request.clone(), Tally::default());
        Ok(Arc::new(Self { id, name, request, limits, store, single, sha256, objects, tally }))
    }

    /// Tells the store which items are about to be read.
    pub async fn expect(&self, items: &[Item], progress: &Progress) -> Attempt<()> {
        let objects: Vec<_> = items.iter().map(Item::object).collect();
        let expected = retry(&self.name, &self.limits, progress, || self.store.expect(&objects));
        expected.await.map_err(|fault| fault.context(&self.name))
    }

    pub fn items(self: &Arc<Self>) -> impl Iterator<Item = Item> {
        let Request { unpack, unsafe_entries, .. } = self.request;
        let manner = format!("{} {unpack:?} {unsafe_entries:?} {}", self.id, self.single);
        self.objects.iter().enumerate().map(move |(index, object)| {
            let version = match (&self.sha256, &object.version) {
                (Some(sha256), _) => hex::encode(sha256),
                (None, Some(version)) => format!("{version} {:?}", object.size),
                // Nothing could tell whether such an object has changed.
                (None, None) => Id::random().to_string(),
            };
            let name = object.name.as_os_str().as_bytes();
            Item {
                source: self.clone(),
                id: Id::of([manner.as_bytes(), name, version.as_bytes()]),
                index,
            }
        })
    }
}

impl Item {
    pub fn object(&self) -> &Object {
        &self.source.objects[self.index]
    }

    pub fn size(&self) -> u64 {
        self.object().size.unwrap_or(0)
    }

    pub fn name(&self) -> String {
        match self.source.single {
            true => self.source.name.clone(),
            false => format!("{} in {}", shown(&self.object().name), self.source.name),
        }
    }

    /// The folder that the object, or what it unpacks to, lands in.
    pub fn folder(&self) -> &Path {
        self.object().name.parent().unwrap_or(Path::new(""))
    }

    /// Fails with `Changed` unless the object is still the one that was listed.
    pub async fn confirm(&self, progress: &Progress) -> Attempt<()> {
        let Source { name, limits, store, .. } = &*self.source;
        retry(name, limits, progress, || store.confirm(self.object())).await
    }
}

fn parse_sha256(text: &str) -> Attempt<[u8; 32]> {
    let mut digest = [0; 32];
    let digits = text.trim().trim_start_matches("sha256:");
    hex::decode_to_slice(digits, &mut digest).map_err(|_| {
        Error::settings(format!("`{text}` is no SHA-256 digest")).hint("give 64 hexadecimal digits")
    })?;
    Ok(digest)
}

fn folder(mut objects: Vec<Object>, shard: Option<Shard>, name: &str) -> Attempt<Vec<Object>> {
    objects.retain(|object| !names::is_bookkeeping(&object.name));
    if let Some(object) = objects.iter().find(|object| !names::is_plain(&object.name)) {
        return Err(Fault::data(format!("{} leads outside the destination", shown(&object.name))));
    }
    if objects.iter().all(|object| object.kind == Kind::Folder) {
        return Err(Error::data("there are no files there").hint("check the path").into());
    }
    objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    objects.dedup_by(|a, b| a.name == b.name && a.kind == b.kind);
    if let Some(shard) = shard {
        let mut owners = deal(&objects, shard.count).into_iter();
        objects.retain(|_| owners.next().flatten().is_none_or(|owner| owner == shard.index));
        if objects.iter().all(|object| object.kind == Kind::Folder) {
            warn!("{name} has fewer files than the job has shards: this node gets none");
        }
    }
    objects.shrink_to_fit();
    Ok(objects)
}

/// Gives each file, largest first, to the share that has least so far. Folders go to all.
fn deal(objects: &[Object], count: u32) -> Vec<Option<u32>> {
    let size = |index: usize| objects[index].size.unwrap_or(0);
    let mut files: Vec<_> =
        (0..objects.len()).filter(|&i| objects[i].kind != Kind::Folder).collect();
    files.sort_by_key(|&index| Reverse(size(index)));
    let shares = 0..count.min(files.len().try_into().unwrap_or(u32::MAX));
    let mut shares: BinaryHeap<_> = shares.map(|share| Reverse((0u64, 0u64, share))).collect();
    let mut owners = vec![None; objects.len()];
    for index in files {
        if let Some(Reverse((bytes, files, share))) = shares.pop() {
            owners[index] = Some(share);
            shares.push(Reverse((bytes.saturating_add(size(index)), files + 1, share)));
        }
    }
    owners
}
