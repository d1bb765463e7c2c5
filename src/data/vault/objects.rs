//! The objects below a checkpoint's URL. Nothing here ever replaces one. Every call retries.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tracing::warn;

use super::download::{Opened, checksum_beside};
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::folders::set_mode;
use crate::data::generation::{BOOKKEEPING, MANIFESTS};
use crate::data::id::Id;
use crate::data::names::{BOOKKEEPING_PREFIX, Name, name_of, path_of};
use crate::data::store::sink::{Child, DRAFTS, Outgoing, Reader};
use crate::data::target::Target;
use crate::data::transfer::Session;

/// Sending more than this in vain costs more than asking first.
const WORTH_A_LOOK: u64 = 64 << 20;

/// For each name in a folder, whether it is a folder.
type Contents = HashMap<OsString, bool>;

pub struct Objects {
    target: Target,
    /// The folders that were listed for `send`.
    seen: Mutex<HashMap<PathBuf, Arc<OnceCell<Contents>>>>,
}

impl Objects {
    /// With `patience`, retries end after that long without progress, and log nothing.
    pub fn open(session: &Session, url: &str, patience: Option<Duration>) -> Fallible<Self> {
        let mut session = session.with_env(&[])?;
        if let Some(patience) = patience {
            (session.limits.retry_timeout, session.limits.retries_quietly) = (patience, true);
        }
        Target::with_limits_of(session, url).map(Self::at)
    }

    pub fn at(target: Target) -> Self {
        Self { target, seen: Mutex::default() }
    }

    /// Fails unless objects can be written, listed and read. Warns if the store cannot refuse a
    /// taken name.
    pub async fn try_out(&self) -> Fallible<()> {
        static WARNING: Once = Once::new();
        let Target { name, sink, .. } = &self.target;
        let writing = async {
            let probe = || self.target.retry(|| sink.try_writing(DRAFTS.as_ref()));
            match probe().await {
                // The leader may have swept the probe away.
                Err(fault) if fault.is_about_data() => probe().await?,
                result => result?,
            }
            sink.guards_names().await
        };
        // A store checks the permission to read before it looks for the file.
        let absent = format!("{BOOKKEEPING}/probe");
        let (guards_names, listed, read) =
            tokio::join!(writing, self.list(MANIFESTS), self.read(&absent));
        if !guards_names? {
            WARNING.call_once(|| {
                warn!(
                    "{name} cannot refuse a name that is taken, so two jobs that commit there \
                     at the same moment may not notice each other"
                );
            });
        }
        listed.and(read).map(drop)
    }

    /// The last names of the files right in `folder`, without drafts. A missing folder is empty.
    pub async fn list(&self, folder: &str) -> Fallible<Vec<Name>> {
        let files = self.children(&path_of(folder)).await?.into_iter().filter(|it| !it.is_folder);
        let names = files.map(|file| name_of(file.name.as_ref()));
        Ok(names.filter(|name| !name.starts_with(BOOKKEEPING_PREFIX)).collect())
    }

    /// The size of the file at each key, if there is one.
    pub async fn sizes(&self, keys: &[&str]) -> Fallible<Vec<Option<u64>>> {
        let (sink, names) = (&self.target.sink, Vec::from_iter(keys.iter().map(|it| path_of(it))));
        let asked: Vec<_> =
            names.iter().map(PathBuf::as_path).filter(|it| sink.takes(it)).collect();
        let mut found = self.target.retry(|| sink.stored(&asked)).await?.into_iter();
        Ok(names.iter().map(|name| sink.takes(name).then(|| found.next()??.size)?).collect())
    }

    pub async fn read(&self, key: &str) -> Fallible<Option<Vec<u8>>> {
        Opened::of(&self.target).await?.read(key).await
    }

    /// Returns false if other bytes lie at `key`. Of callers that race, one gets true.
    pub async fn create(&self, key: &str, bytes: &[u8]) -> Fallible<bool> {
        let name = path_of(key);
        let mut file = File::from(memfd_create("trainit", MFdFlags::MFD_CLOEXEC).writing(&name)?);
        file.write_all(bytes).writing(&name)?;
        set_mode(&file, 0o644);
        let file = Outgoing::held(file, &name)?;
        let draft = self.target.send(&file, &name, Some(&new_draft(key))).await?;
        Ok(self.target.publish_if_free(draft).await?
            || self.read(key).await?.is_some_and(|found| found == bytes))
    }

    /// Returns the file's checksum, or `None` if `key` is taken or is no name that the store can
    /// hold. Fails with `Changed` if the file was written to meanwhile, and then nothing is published.
    pub async fn send(&self, file: &Arc<Outgoing>, key: &str) -> Fallible<Option<u64>> {
        let (name, draft) = (path_of(key), new_draft(key));
        if !self.target.sink.takes(&name)
            || (!name.starts_with(BOOKKEEPING) && self.was_in_the_way(&name).await?)
            || (file.size > WORTH_A_LOOK && self.target.stored(&name).await?.is_some())
        {
            return Ok(None);
        }
        let (draft, checksum) =
            tokio::join!(self.target.send(file, &name, Some(&draft)), checksum_beside(file));
        let draft = draft?;
        match file.confirm().and(checksum) {
            Ok(checksum) => Ok(self.target.publish_if_free(draft).await?.then_some(checksum)),
            Err(fault) => {
                draft.discard().await;
                Err(fault)
            }
        }
    }

    /// How many calls of `send` are worth running together.
    pub fn at_once(&self) -> usize {
        match self.target.sink.pace().shares_memory {
            true => self.target.session.limits.connections,
            false => self.target.at_once(),
        }
    }

    /// Removes those that are there, and then the folders that this has left empty.
    pub async fn remove(&self, keys: &[&str]) -> Fallible<()> {
        let sink = &self.target.sink;
        let names: Vec<_> =
            keys.iter().map(|key| path_of(key)).filter(|it| sink.takes(it)).collect();
        let remove = |index: usize| {
            let name = &names[index];
            self.target.retry(move || sink.remove(name))
        };
        let at_once = self.at_once().max(self.target.session.limits.connections);
        stream::iter(0..names.len()).map(Ok).try_for_each_concurrent(at_once, remove).await?;
        self.seen.lock().clear();
        // Others may be about to write into the folders of the bookkeeping.
        let may_go = |folder: &&Path| {
            folder.iter().count() > if folder.starts_with(BOOKKEEPING) { 2 } else { 0 }
        };
        let folders = names.iter().flat_map(|name| name.ancestors().skip(1)).filter(may_go);
        let folders: BTreeSet<_> = folders.map(|it| (Reverse(it.iter().count()), it)).collect();
        sink.remove_empty_folders(&Vec::from_iter(folders.into_iter().map(|it| it.1))).await;
        Ok(())
    }

    /// Removes what killed senders of these keys have left unpublished, as far as it can.
    pub async fn sweep_drafts(&self, keys: &[&str]) {
        let Ok(drafts) = self.children(DRAFTS.as_ref()).await else { return };
        let keys: HashMap<_, _> = keys.iter().map(|&key| (draft_mark(key), key)).collect();
        let sweep = |draft: Child| {
            let mark = draft.name.to_str().and_then(|name| name.split('-').next());
            let name = mark.and_then(|mark| keys.get(mark)).map(|key| path_of(key));
            async move {
                let (Some(name), draft) = (name, Path::new(DRAFTS).join(draft.name)) else {
                    return;
                };
                let _ = self.target.retry(|| self.target.sink.remove_draft(&draft, &name)).await;
            }
        };
        stream::iter(drafts).for_each_concurrent(self.at_once(), sweep).await;
    }

    /// For a time when nobody else uploads.
    pub async fn sweep_all_drafts(&self) {
        let drafts = self.children(DRAFTS.as_ref()).await.unwrap_or_default();
        let sweep = |draft: Child| async move {
            let (sink, name) = (&self.target.sink, Path::new(DRAFTS).join(draft.name));
            // They only waste room. Drafts that went up together are a folder.
            let _ = match draft.is_folder {
                true => sink.remove_draft(&name, &name).await,
                false => sink.remove(&name).await,
            };
        };
        stream::iter(drafts).for_each_concurrent(self.at_once(), sweep).await;
    }

    pub async fn reader(&self) -> Fallible<Reader> {
        self.target.retry(|| self.target.sink.reader()).await
    }

    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>> {
        self.target.retry(|| self.target.sink.children(folder)).await
    }

    /// Whether something had this name, or a file had that of a folder above it, when those folders
    /// were first listed. A bucket would take both, and no file system could then hold a copy.
    async fn was_in_the_way(&self, name: &Path) -> Fallible<bool> {
        let mut folder = PathBuf::new();
        for part in name {
            let contents = self.seen.lock().entry(folder.clone()).or_default().clone();
            let list = || async {
                let children = self.children(&folder).await?.into_iter();
                Ok::<_, Fault>(children.map(|it| (it.name, it.is_folder)).collect())
            };
            match contents.get_or_try_init(list).await?.get(part) {
                None => return Ok(false),
                Some(false) => return Ok(true),
                Some(true) => folder.push(part),
            }
        }
        Ok(true)
    }
}

/// What the names of a key's drafts start with.
fn draft_mark(key: &str) -> String {
    Id::of([key]).to_string()
}

fn new_draft(key: &str) -> PathBuf {
    format!("{DRAFTS}/{}-{:x}", draft_mark(key), Id::random().0).into()
}
