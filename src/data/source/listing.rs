//! A request with its store opened and its objects listed.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Once};

use super::checkpoint::{self, Checkpoint, Keys};
use super::parts::{self, Sets};
use super::{markers, shards};
use crate::base::error::Error;
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::format::endings::{self, LZ_TAR};
use crate::data::format::foreign::Foreign;
use crate::data::id::Id;
use crate::data::location::Location;
use crate::data::names;
use crate::data::request::{Request, Unpack, UnsafeEntries};
use crate::data::share::Tap;
use crate::data::store::digest::Check;
use crate::data::store::transfer::Readable;
use crate::data::store::{Digest, Listing, Object, Store};
use crate::data::transfer::{Limits, Progress, Session, Tally, retry};

pub struct Source {
    pub id: Id,
    /// Fit for a log.
    pub name: String,
    pub request: Request,
    pub limits: Limits,
    pub progress: Arc<Progress>,
    pub store: Box<dyn Store>,
    /// The same store. `None` for a path, which may hold other bytes on each node.
    pub tap: Option<Tap>,
    /// Whether the source is one object rather than a folder.
    pub single: bool,
    pub sha256: Option<[u8; 32]>,
    pub objects: Vec<Object>,
    /// Empty unless the source is a checkpoint's URL.
    keys: Arc<Keys>,
    /// The objects that are parts of one archive.
    sets: Sets,
    pub tally: Tally,
    /// One warning about archives that stay packed is enough.
    pub packed_warning: Once,
}

/// One object of a source, or all parts of a split archive: the unit in which data is fetched,
/// reused and replaced.
#[derive(Clone)]
pub struct Item {
    pub source: Arc<Source>,
    pub id: Id,
    index: usize,
    /// How many objects, from `index` on, are joined into an archive.
    parts: Option<u32>,
}

impl Source {
    pub fn list(session: &Session, request: &Request, location: &Location) -> Fallible<Arc<Self>> {
        let name = redact_url(request.source.trim());
        let session = &session.with_env(&request.env)?;
        let sha256 = request.sha256.as_deref().map(parse_sha256).transpose()?;
        let mut store = location.store()?.open(request, session)?;
        let listing =
            session.block_on(retry(&name, &session.limits, &session.progress, || store.list()))?;
        let (mut request, mut keys) = (request.clone(), Arc::default());
        let (single, mut objects) = match listing {
            Listing::One(_) if request.shard.is_some_and(|shard| shard.count > 1) => {
                let error = Error::settings("only a folder can be sharded, and this is one file");
                return Err(error.hint("split it into files, or drop `shard`").into());
            }
            Listing::One(object) => (true, vec![object]),
            Listing::Folder(_) if sha256.is_some() => {
                let error = Error::settings("`sha256` checks one file, and this is a folder");
                return Err(error.hint("name a file in it, or drop `sha256`").into());
            }
            Listing::Folder(listed) if checkpoint::is_among(&listed) => {
                match checkpoint::Found::at(session, &request, &listed)? {
                    Some(found) => {
                        let objects;
                        Checkpoint { store, objects, keys } = found.open(store, listed, &name)?;
                        // To a script, a save that is an archive is one file.
                        request.unpack = Unpack::Never;
                        (false, objects)
                    }
                    None => (false, tidy(listed, &name)?),
                }
            }
            Listing::Folder(objects) => (false, tidy(objects, &name)?),
        };
        let mut sets = Sets::default();
        if !single {
            let reader = parts::Reader { session, store: &*store, source: &name };
            sets = parts::gather(&mut objects, request.unpack, &reader)?;
            if let Some(shard) = request.shard {
                shards::keep_share(&mut objects, &sets, shard)?;
            }
            objects.shrink_to_fit();
        }
        let tap = Tap::new(store);
        Ok(Arc::new(Self {
            id: Id::of([location.identity()]),
            name,
            request,
            limits: session.limits,
            progress: session.progress.clone(),
            store: Box::new(tap.clone()),
            tap: location.path().is_none().then_some(tap),
            single,
            sha256,
            objects,
            keys,
            sets,
            tally: Tally::default(),
            packed_warning: Once::new(),
        }))
    }

    /// Whether any archive is unpacked, and not only the compressed tars.
    pub fn unpacks_all(&self) -> bool {
        self.single || self.request.unpack == Unpack::Always
    }

    pub async fn retry<T, F: Future<Output = Fallible<T>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Fallible<T> {
        retry(&self.name, &self.limits, &self.progress, attempt).await
    }

    pub fn items(self: &Arc<Self>) -> impl Iterator<Item = Item> {
        // These words are part of stored ids: changing one makes users fetch their data again.
        let unpack = match self.request.unpack {
            Unpack::Auto => "Auto",
            Unpack::Always => "Always",
            Unpack::Never => "Never",
        };
        let unsafe_entries = match self.request.unsafe_entries {
            UnsafeEntries::Refuse => "Refuse",
            UnsafeEntries::Skip => "Skip",
            UnsafeEntries::KeepLinks => "KeepLinks",
        };
        let manner = format!("{} {unpack} {unsafe_entries} {}", self.id, self.single);
        self.sets.units(&self.objects).map(move |unit| {
            let (index, first) = (unit.start, &self.objects[unit.start]);
            let parts = self.sets.parts_from(first);
            let mut item = Item { source: self.clone(), id: Id::default(), index, parts };
            let mut version = self.version(first);
            for part in &self.objects[unit][1..] {
                version += &format!(" {}", self.version(part));
            }
            if was_once_copied(&item) {
                version += " unpacked";
            }
            let name = first.name.as_os_str().as_bytes();
            item.id = Id::of([manner.as_bytes(), name, version.as_bytes()]);
            item
        })
    }

    fn version(&self, object: &Object) -> String {
        match (&self.sha256, &object.version) {
            (Some(sha256), _) => hex::encode(sha256),
            (None, Some(version)) => match object.size {
                Some(size) => format!("{version} Some({size})"),
                None => format!("{version} None"),
            },
            // Nothing could tell whether such an object has changed.
            (None, None) => Id::random().to_string(),
        }
    }
}

impl Item {
    /// Of a split archive, the first part.
    pub fn object(&self) -> &Object {
        &self.source.objects[self.index]
    }

    fn objects(&self) -> &[Object] {
        &self.source.objects[self.index..][..self.parts.unwrap_or(1) as usize]
    }

    pub fn is_joined(&self) -> bool {
        self.parts.is_some()
    }

    /// Each object by itself, in the order in which they are read.
    pub fn parts(&self) -> impl Iterator<Item = Self> {
        let indices = self.index..self.index + self.objects().len();
        indices.map(|index| Self { index, parts: None, ..self.clone() })
    }

    pub fn size(&self) -> u64 {
        shards::size(self.objects())
    }

    pub fn name(&self) -> String {
        let source = &self.source.name;
        match self.objects() {
            _ if self.source.single => source.clone(),
            [first, .., last] => {
                format!("{} to {} in {source}", shown(&first.name), shown(&last.name))
            }
            _ => format!("{} in {source}", shown(&self.object().name)),
        }
    }

    /// The folder that the object, or what it unpacks to, lands in.
    pub fn folder(&self) -> &Path {
        self.object().name.parent().unwrap_or(Path::new(""))
    }

    /// Whether a read has shown that its ranges cannot just be written side by side.
    pub fn comes_in_order(&self) -> bool {
        let (store, object) = (&self.source.store, self.object());
        store.is_encoded(object) || store.is_streamed(object)
    }

    /// Fails with `Changed` unless the object is still the one that was listed.
    pub async fn confirm(&self) -> Fallible<()> {
        for object in self.objects() {
            self.source.retry(|| self.source.store.confirm(object)).await?;
        }
        Ok(())
    }
}

impl Readable for Item {
    fn store(&self) -> &dyn Store {
        &*self.source.store
    }

    fn object(&self) -> &Object {
        self.object()
    }

    fn name(&self) -> String {
        self.name()
    }

    fn limits(&self) -> &Limits {
        &self.source.limits
    }

    fn progress(&self) -> &Progress {
        &self.source.progress
    }

    fn checksum(&self) -> Option<u64> {
        self.source.keys.get(&self.object().name).map(|stored| stored.checksum)
    }

    fn checks(&self) -> Vec<Check> {
        let (object, given) = (self.object(), self.source.sha256);
        let listed = self.source.store.digest(object);
        let listed = listed.filter(|&listed| Some(listed) != given.map(Digest::Sha256));
        let listed = listed.map(|digest| Check::listed(digest, object.size.unwrap_or(0)));
        listed.into_iter().chain(given.map(Check::given)).collect()
    }
}

/// Whether version 0.1.0 copied what is now unpacked or refused, so that its copy must not count.
fn was_once_copied(item: &Item) -> bool {
    let name = &item.object().name;
    let is_refused =
        |kind: &Foreign| item.source.unpacks_all() || endings::has(name, kind.tar_endings);
    item.source.request.unpack != Unpack::Never
        && (item.is_joined()
            || endings::has(name, LZ_TAR)
            || Foreign::named(name).is_some_and(is_refused))
}

fn parse_sha256(text: &str) -> Fallible<[u8; 32]> {
    let mut digest = [0; 32];
    let digits = text.trim().trim_start_matches("sha256:");
    hex::decode_to_slice(digits, &mut digest).map_err(|_| {
        Error::settings(format!("`{text}` is no SHA-256 digest")).hint("give 64 hexadecimal digits")
    })?;
    Ok(digest)
}

/// The objects of a folder that are to be staged, in order.
fn tidy(mut objects: Vec<Object>, name: &str) -> Fallible<Vec<Object>> {
    objects.retain(|object| !names::is_bookkeeping(&object.name));
    if let Some(object) = objects.iter().find(|object| !names::is_plain(&object.name)) {
        return Err(Fault::data(format!("{} leads outside the destination", shown(&object.name))));
    }
    objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    objects.dedup_by(|a, b| a.name == b.name && a.kind == b.kind);
    markers::require_data(&objects)?;
    markers::leave_out_half_written(&mut objects, name);
    Ok(objects)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::transfer::Engine;
    use crate::os::host::Facts;

    /// The ids are from the manifests of an earlier build.
    #[test]
    fn ids_stay_as_they_are_stored() {
        use Unpack::{Always, Auto, Never};
        use UnsafeEntries::{KeepLinks, Refuse, Skip};
        let sha256 = "71d3a4e1c28dd0ffd7a9cedd9c299c8306c7cbf38b66ecf06c0ce5493d66f1f5";
        let (sized, no_size) = ("http://127.0.0.1:40483/sized", "http://127.0.0.1:40483/unsized");
        for (url, size, unpack, unsafe_entries, id) in [
            (sized, Some(5), Auto, Refuse, "3d8f3fa57a89d4482eeca9730ecbb65d"),
            (no_size, None, Never, Skip, "b4291b6b244aa7f6f82b658a475aa33b"),
            (sized, Some(5), Never, KeepLinks, "7d91ff361960ed7add5bbe167d76f07b"),
            ("/proc/self/cwd/t.tar", None, Always, Refuse, "45c9f01915692f618d8af12c93debe42"),
        ] {
            let sha256 = (unpack == Always).then(|| sha256.into());
            let request = Request { unpack, unsafe_entries, sha256, ..Request::default() };
            // Any one file will do for the listing, which is then replaced.
            let list = |it: &_| Source::list(it, &request, &Location::Local("/dev/null".into()));
            let engine = Engine::new(&Facts::default(), Default::default());
            let mut source = engine.run(Default::default(), list).unwrap();
            let listed = Arc::get_mut(&mut source).unwrap();
            let (name, version) =
                (crate::data::store::split_key(url).1.into(), Some("\"v\"".into()));
            listed.id = Id::of([Location::parse(url).unwrap().identity()]);
            listed.objects = vec![Object { name, size, version, ..Object::default() }];
            assert_eq!(source.items().next().unwrap().id.to_string(), id);
        }
    }
}
