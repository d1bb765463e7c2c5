//! A folder or pattern of a viewfs view, put together from the stores that are mounted in it.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use async_trait::async_trait;

use super::faults::absent;
use super::mount_table::{MountTable, Share};
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::store::digest::Digest;
use crate::data::store::object::{Kind, Listing, Object, glob_base};
use crate::data::store::reading::{Body, Store};
use crate::data::store::url::Address;

struct View {
    table: MountTable,
    path: String,
    /// The folder of the view that names are relative to.
    base: OnceLock<PathBuf>,
    parts: Vec<Part>,
}

struct Part {
    share: Share,
    store: Box<dyn Store>,
    /// The folder of the view that the store's names are relative to, or the store's one file.
    place: OnceLock<(PathBuf, Option<PathBuf>)>,
}

pub fn open(
    table: MountTable,
    path: &str,
    open: impl Fn(&Address) -> Fallible<Box<dyn Store>>,
) -> Fallible<Box<dyn Store>> {
    let shares = table.shares(path)?;
    if let [share] = &shares[..]
        && !share.rest.is_empty()
        && table.owner(path).is_some()
    {
        return open(&share.target);
    }
    let part =
        |share: Share| Ok(Part { store: open(&share.target)?, share, place: OnceLock::new() });
    let parts = shares.into_iter().map(part).collect::<Fallible<_>>()?;
    Ok(Box::new(View { table, path: path.into(), base: OnceLock::new(), parts }))
}

impl Part {
    /// The objects, each named by its whole path in the view.
    async fn list(&self) -> Fallible<Vec<Object>> {
        let Share { mount, rest, .. } = &self.share;
        let place = Path::new(mount).join(glob_base(rest).unwrap_or(rest));
        match self.store.list().await {
            Ok(Listing::One(object)) => {
                let place = Path::new(mount).join(rest).components().collect();
                let (place, _) = self.place.get_or_init(|| (place, Some(object.name.clone())));
                Ok(vec![Object { name: place.clone(), ..object }])
            }
            Ok(Listing::Folder(mut objects)) => {
                objects.iter_mut().for_each(|object| object.name = place.join(&object.name));
                self.place.get_or_init(|| (place, None));
                Ok(objects)
            }
            // Another mount may have it.
            Err(fault) if fault.is_about_data() && !rest.is_empty() => Ok(Vec::new()),
            Err(fault) => Err(fault.context(format!("the mount {mount}"))),
        }
    }
}

impl View {
    /// Which part has the object, and the object as that store knows it.
    fn find(&self, object: &Object) -> Fallible<(usize, Object)> {
        let found = self.base.get().and_then(|base| {
            let path = base.join(&object.name);
            let index = self.parts.iter().rposition(|part| path.starts_with(&part.share.mount))?;
            let name = match self.parts[index].place.get()? {
                (_, Some(only)) => only,
                (place, None) => path.strip_prefix(place).ok()?,
            };
            Some((index, Object { name: name.into(), ..object.clone() }))
        });
        found.ok_or(Fault::Changed)
    }

    /// The files that each part has.
    fn by_part<'a>(&self, objects: impl Iterator<Item = &'a Object>) -> Fallible<Vec<Vec<Object>>> {
        let mut files = vec![Vec::new(); self.parts.len()];
        for file in objects.filter(|object| object.kind == Kind::File) {
            let (index, object) = self.find(file)?;
            files[index].push(object);
        }
        Ok(files)
    }

    fn stores(&self) -> impl Iterator<Item = &dyn Store> {
        self.parts.iter().map(|part| &*part.store)
    }
}

#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Store for View {
    async fn list(&self) -> Fallible<Listing> {
        let mut objects = Vec::new();
        for part in &self.parts {
            // A mount hides what the file system around it has at that place.
            let shows = |object: &Object| {
                self.table.owner(&object.name.to_string_lossy()) == Some(&part.share.mount)
            };
            objects.extend(part.list().await?.into_iter().filter(shows));
        }
        let path = Path::new(&self.path);
        let single = matches!(&objects[..], [only] if only.name == path);
        let base = match glob_base(&self.path) {
            _ if objects.is_empty() => return Err(absent()),
            _ if single => path.parent().unwrap_or(path),
            base => base.map_or(path, Path::new),
        };
        let base = self.base.get_or_init(|| base.into());
        for object in &mut objects {
            object.name = object.name.strip_prefix(base).map_err(|_| Fault::Changed)?.into();
        }
        Ok(match objects.pop_if(|_| single) {
            Some(object) => Listing::One(object),
            None => Listing::Folder(objects),
        })
    }

    async fn expect(&self, objects: &[&Object]) -> Fallible<()> {
        let files = self.by_part(objects.iter().copied())?;
        for (part, objects) in self.parts.iter().zip(files) {
            part.store.expect(&Vec::from_iter(&objects)).await?;
        }
        Ok(())
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let (index, object) = self.find(object)?;
        self.parts[index].store.read(&object, range).await
    }

    fn open_local(&self, object: &Object) -> Fallible<Option<File>> {
        let (index, object) = self.find(object)?;
        self.parts[index].store.open_local(&object)
    }

    fn is_encoded(&self, object: &Object) -> bool {
        self.find(object).is_ok_and(|(index, object)| self.parts[index].store.is_encoded(&object))
    }

    fn is_streamed(&self, object: &Object) -> bool {
        self.find(object).is_ok_and(|(index, object)| self.parts[index].store.is_streamed(&object))
    }

    fn time(&self, object: &Object) -> Option<Time> {
        self.find(object).map_or(object.time, |(index, it)| self.parts[index].store.time(&it))
    }

    fn digest(&self, object: &Object) -> Option<Digest> {
        self.find(object).ok().and_then(|(index, it)| self.parts[index].store.digest(&it))
    }

    async fn confirm(&self, object: &Object) -> Fallible<()> {
        let (index, object) = self.find(object)?;
        self.parts[index].store.confirm(&object).await
    }

    async fn confirm_all(&self, objects: &[Object]) -> Fallible<()> {
        let files = self.by_part(objects.iter())?;
        for (part, objects) in self.parts.iter().zip(files) {
            part.store.confirm_all(&objects).await?;
        }
        Ok(())
    }

    fn refuse_to_overwrite(&self, path_in_dest: &Path) -> Fallible<()> {
        self.stores().try_for_each(|store| store.refuse_to_overwrite(path_in_dest))
    }

    fn connections(&self, allowed: usize) -> usize {
        self.stores().fold(allowed, |allowed, store| store.connections(allowed))
    }

    fn silence(&self, idle_timeout: Duration) -> Duration {
        self.stores().map(|store| store.silence(idle_timeout)).max().unwrap_or(idle_timeout)
    }
}
