//! Fetches stored files of a generation, and checks them.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crc_fast::CrcAlgorithm::Crc64Nvme;
use crc_fast::Digest;
use tokio::task::{JoinSet, spawn_blocking};
use tracing::warn;

use super::together::{Local, Locals};
use crate::data::fault::{Fallible, Fault, OnDisk, shown};
use crate::data::folders;
use crate::data::generation::Stored;
use crate::data::id::Id;
use crate::data::names::path_of;
use crate::data::share::{Sharing, Tap};
use crate::data::store::partial::{self, Partial, first_range};
use crate::data::store::ranges::{self, Part, Verdict};
use crate::data::store::sink::{Outgoing, Reader};
use crate::data::store::transfer::{Readable, Transfer};
use crate::data::store::{Object, Store, journal};
use crate::data::target::Target;
use crate::data::transfer::buffers::read_range;
use crate::data::transfer::connections::{Connection, Connections};
use crate::data::transfer::{Limits, Progress, Session};

pub struct Wanted {
    pub stored: Stored,
    pub size: u64,
    /// It appears here only once it is whole and checked. Its folder exists. A large one that
    /// is cut off leaves files there to resume from, whose names are this one's with extensions.
    pub to: PathBuf,
}

impl Wanted {
    fn local(&self) -> Local {
        let paths = vec![self.to.with_file_name(unfinished_name(&self.to)), self.to.clone()];
        Local { stored: self.stored.clone(), size: self.size, paths }
    }

    /// The room that an earlier download of it takes.
    pub fn bytes_held(&self) -> u64 {
        let dir = self.to.parent().filter(|_| self.size > partial::PART).map(folders::open);
        dir.and_then(Result::ok)
            .map_or(0, |dir| partial::bytes_held(&dir, &unfinished_name(&self.to)))
    }
}

/// A wanted file that the store lacks, or has with other bytes.
#[derive(Debug)]
pub struct Damage {
    /// Its place among the wanted.
    pub index: usize,
    /// Such as "is missing".
    pub how: String,
}

/// Fetches all that are not damaged, and adds to the session's progress.
pub fn run(
    session: &Session,
    url: &str,
    wanted: &[Wanted],
    sharing: Option<(&Sharing, Id)>,
) -> Fallible<Vec<Damage>> {
    let target = Target::open(session, url, &[])?;
    let (opened, tap) = session.block_on(Opened::with_tap(&target))?;
    let folder = wanted.first().and_then(|file| file.to.parent());
    let shared = match sharing.zip(folder).filter(|_| opened.reader.has_ranges) {
        Some(((sharing, source), folder)) => {
            let object = |name, size| opened.reader.object(name, Some(size));
            let files = Locals::new(wanted.iter().map(Wanted::local).collect(), object);
            sharing.join(&target.session, source, &tap, Box::new(files), folder)?
        }
        None => None,
    };
    let mut files = JoinSet::new();
    let result = session.block_on(async {
        let mut damage = Vec::new();
        let mut left: Vec<_> = (0..wanted.len()).collect();
        // The largest start first, so that none of them is left to run alone at the end.
        left.sort_by_key(|&index| Reverse(wanted[index].size));
        // Without ranges, files are read in batches, and one that is missing would fail them all.
        if !opened.reader.has_ranges {
            left = with_their_size(&target, wanted, left, &mut damage).await?;
        }
        left = fetch(&opened, wanted, &left, &mut files).await?;
        // The way here may have been at fault, and not the store.
        if let Some(shared) = shared.filter(|_| !left.is_empty()) {
            if shared.bytes_from_peers() > 0 {
                warn!(
                    "checkpoint: some files are not sound; fetching them again without other nodes"
                );
            }
            shared.withdraw();
        }
        left = with_their_size(&target, wanted, left, &mut damage).await?;
        left = fetch(&opened, wanted, &left, &mut files).await?;
        let how = "does not match its checksum";
        damage.extend(left.into_iter().map(|index| Damage { index, how: how.into() }));
        damage.sort_by_key(|damage| damage.index);
        Ok(damage)
    });
    // Each removes its unfinished file, unless that can be resumed.
    session.runtime.block_on(files.shutdown());
    result
}

/// As in `Stored`, of the first `size` bytes. Blocks.
pub fn checksum(file: &File, size: u64) -> io::Result<u64> {
    add_to(Digest::new(Crc64Nvme), file, 0..size).map(|digest| digest.finalize())
}

/// The same off this thread, and in steps, so that a stop need not wait for a whole file.
pub(super) async fn checksum_beside(file: &Arc<Outgoing>) -> Fallible<u64> {
    const STEP: u64 = 32 << 20;
    let mut digest = Digest::new(Crc64Nvme);
    for start in (0..file.size).step_by(STEP as usize) {
        let (file, end) = (file.clone(), file.size.min(start + STEP));
        let step = move || {
            let digest = add_to(digest, &file.file, start..end);
            file.confirm().and(digest.reading(&file.path))
        };
        digest = spawn_blocking(step).await??;
    }
    Ok(digest.finalize())
}

fn add_to(mut digest: Digest, file: &File, range: Range<u64>) -> io::Result<Digest> {
    read_range(file, range, |piece| digest.update(piece))?;
    Ok(digest)
}

/// Returns those that the store has at their size. The others are damaged.
async fn with_their_size(
    target: &Target,
    wanted: &[Wanted],
    indices: Vec<usize>,
    damage: &mut Vec<Damage>,
) -> Fallible<Vec<usize>> {
    let names: Vec<_> = indices.iter().map(|&index| path_of(&wanted[index].stored.key)).collect();
    let names: Vec<_> = names.iter().map(PathBuf::as_path).collect();
    let (found, mut sound) = (target.retry(|| target.sink.stored(&names)).await?, Vec::new());
    for (index, found) in indices.into_iter().zip(found) {
        match (found.and_then(|found| found.size), wanted[index].size) {
            (Some(found), size) if found != size && size > 0 => {
                damage.push(Damage { index, how: format!("has {found} bytes instead of {size}") });
            }
            (None, 1..) => damage.push(Damage { index, how: "is missing".into() }),
            _ => sound.push(index),
        }
    }
    Ok(sound)
}

/// Returns those that did not arrive as they should be.
async fn fetch(
    opened: &Arc<Opened>,
    wanted: &[Wanted],
    indices: &[usize],
    files: &mut JoinSet<Fallible<Option<usize>>>,
) -> Fallible<Vec<usize>> {
    let file = |index: usize| {
        let Wanted { stored, size, .. } = &wanted[index];
        opened.file(&stored.key, Some(*size), Some(stored.checksum))
    };
    opened.reader.expect(indices.iter().map(|&index| file(index).object).collect()).await?;
    let connections = Connections::new(&opened.limits, |it| opened.reader.connections(it));
    let mut failed = Vec::new();
    for &index in indices {
        let connection = connections.take(wanted[index].size).await?;
        while let Some(result) = files.try_join_next() {
            failed.extend(result??);
        }
        let (connections, file, to) =
            (connections.clone(), Arc::new(file(index)), wanted[index].to.clone());
        files.spawn(async move {
            let result = fetch_one(&connections, connection, file.clone(), &to).await;
            file.at.reader.forget(&file.object).await;
            match result {
                Ok(true) => Ok(None),
                Ok(false) | Err(Fault::Changed) => Ok(Some(index)),
                Err(fault) => Err(fault.context(file.name())),
            }
        });
    }
    while let Some(result) = files.join_next().await {
        failed.extend(result??);
    }
    failed.sort_by_key(|&index| Reverse(wanted[index].size));
    Ok(failed)
}

async fn fetch_one(
    connections: &Connections,
    connection: Connection,
    from: Arc<StoredFile>,
    to: &Path,
) -> Fallible<bool> {
    let (folder, name) = (to.parent().unwrap_or(to), unfinished_name(to));
    let dir =
        partial::is_resumable(&*from).then(|| folders::open(folder)).transpose().writing(to)?;
    // On a shared volume, another node may still be writing the file that it has left.
    let dir = dir.filter(folders::is_local);
    let resumed = match &dir {
        Some(dir) => Partial::resume(from.clone(), dir, &name).await?,
        None => None,
    };
    let mut transfer =
        resumed.as_ref().map_or_else(|| first_range(from.clone()), Partial::first_missing);
    // With the first bytes it is known whether the store heeds ranges.
    let head = transfer.next().await?.unwrap_or_default().into();
    let (partial, private) = match (resumed, &dir) {
        (Some(partial), _) => (partial, None),
        (None, Some(dir)) => {
            partial::remove(dir, &name);
            let file = File::create_new(folder.join(&name)).writing(to)?;
            (Partial::start(from, file, dir, &name), None)
        }
        (None, None) => {
            let mut name = tempfile::Builder::new();
            let name = name.prefix(".trainit-download-").rand_bytes(12);
            let (file, path) =
                name.make_in(folder, |it| File::create_new(it)).writing(to)?.into_parts();
            (Partial::private(from, file), Some(path))
        }
    };
    let partial = Arc::new(partial);
    let verdict = ranges::write(&partial, Part { head, transfer, connection }, connections).await;
    let placed = verdict.and_then(|verdict| {
        if !matches!(verdict, Verdict::Sound) {
            return Ok(false);
        }
        // NFS reports a failed write only as the file is closed.
        if let Some(file) = Arc::into_inner(partial).and_then(|it| Arc::into_inner(it.file)) {
            nix::unistd::close(file).writing(to)?;
        }
        match private {
            Some(path) => path.persist(to).writing(to)?,
            None => std::fs::rename(folder.join(&name), to).writing(to)?,
        }
        Ok(true)
    });
    if let Some(dir) = dir.filter(|dir| placed.is_ok() || !journal::exists(dir, &name)) {
        partial::remove(&dir, &name);
    }
    placed
}

fn unfinished_name(to: &Path) -> String {
    format!("{}.part", to.file_name().unwrap_or_default().display())
}

/// A checkpoint's URL, opened for reading.
pub(super) struct Opened {
    reader: Reader,
    name: String,
    limits: Limits,
    progress: Arc<Progress>,
}

impl Opened {
    pub async fn of(target: &Target) -> Fallible<Arc<Self>> {
        Self::with_tap(target).await.map(|(opened, _)| opened)
    }

    async fn with_tap(target: &Target) -> Fallible<(Arc<Self>, Tap)> {
        let (reader, session) = (target.retry(|| target.sink.reader()).await?, &target.session);
        let tap = Tap::new(reader.store);
        let reader = Reader { store: Box::new(tap.clone()), ..reader };
        let (name, progress) = (target.name.clone(), session.progress.clone());
        Ok((Arc::new(Self { reader, name, limits: session.limits, progress }), tap))
    }

    pub async fn read(self: &Arc<Self>, key: &str) -> Fallible<Option<Vec<u8>>> {
        let file = Arc::new(self.file(key, None, None));
        let bytes = Transfer::all(file.clone()).await;
        self.reader.forget(&file.object).await;
        match bytes {
            Err(Fault::Changed) => Ok(None),
            bytes => bytes.map(Some),
        }
    }

    fn file(self: &Arc<Self>, key: &str, size: Option<u64>, checksum: Option<u64>) -> StoredFile {
        StoredFile { at: self.clone(), object: self.reader.object(path_of(key), size), checksum }
    }
}

struct StoredFile {
    at: Arc<Opened>,
    object: Object,
    checksum: Option<u64>,
}

impl Readable for StoredFile {
    fn store(&self) -> &dyn Store {
        &*self.at.reader.store
    }

    fn object(&self) -> &Object {
        &self.object
    }

    fn name(&self) -> String {
        format!("{} in {}", shown(&self.object.name), self.at.name)
    }

    fn limits(&self) -> &Limits {
        &self.at.limits
    }

    fn progress(&self) -> &Progress {
        &self.at.progress
    }

    fn checksum(&self) -> Option<u64> {
        self.checksum
    }
}
