//! Writes to a folder on a mounted file system.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use nix::fcntl::copy_file_range;
use tempfile::{NamedTempFile, TempPath};
use tokio::task::spawn_blocking;

use super::exclusive;
use super::files::{Links, describe};
use super::source::Local;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk, shown};
use crate::data::folders::{Time, same_bytes, set_mode};
use crate::data::store::object::Object;
use crate::data::store::sink::{Child, Draft, Drafted, OnSent, Outgoing, Reader, Sink};

const COPY_STEP: u64 = 8 << 20;
const ABSENT: [ErrorKind; 2] = [ErrorKind::NotFound, ErrorKind::NotADirectory];

pub struct LocalSink(pub PathBuf);

struct LocalDraft {
    file: Option<TempPath>,
    target: PathBuf,
}

impl LocalSink {
    fn path(&self, name: &Path) -> PathBuf {
        if name.as_os_str().is_empty() { self.0.clone() } else { self.0.join(name) }
    }
}

/// The library's own errors lack the code that tells a full disk from a read-only one.
fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn draft_in(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix(".trainit-upload-").make_in(folder, create)
}

fn draft_at(path: &Path) -> io::Result<NamedTempFile> {
    let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
    exclusive::make_folder(folder)?;
    tempfile::Builder::new().prefix(name).rand_bytes(0).make_in(folder, create)
}

fn make_parent(path: &Path) -> Fallible<&Path> {
    let folder = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(folder).writing(folder).map(|()| folder)
}

#[async_trait]
impl Sink for LocalSink {
    async fn try_writing(&self, folder: &Path) -> Fallible<()> {
        let root = std::path::absolute(self.path(folder)).writing(&self.0)?;
        let nearest =
            root.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&root);
        if !nearest.is_dir() {
            let error = Error::settings(format!("{} is not a folder", shown(nearest)));
            return Err(error.hint("name a folder, or a path where one can be made").into());
        }
        draft_in(nearest).map(drop).writing(nearest)
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        let look = |name: &&Path| match fs::metadata(self.path(name)) {
            Err(error) if ABSENT.contains(&error.kind()) => Ok(None),
            found => {
                let found = found.reading(self.path(name))?;
                Ok(found.is_file().then(|| describe(name.into(), &found)))
            }
        };
        names.iter().map(look).collect()
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        let (copy, file) = (self.path(&stored.name), file.clone());
        let compare =
            move || Ok(same_bytes(Ok(File::open(&copy).reading(&copy)?), Ok(file.reader(0))));
        spawn_blocking(compare).await?
    }

    async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
        sent: OnSent<'_>,
    ) -> Drafted<'_> {
        let target = self.path(name);
        let draft = match draft {
            Some(draft) => draft_at(&self.path(draft)),
            None => draft_in(make_parent(&target)?),
        };
        let (copy, draft) = draft.writing(&target)?.into_parts();
        let (copy, mut done) = (Arc::new(copy), 0);
        loop {
            let (from, to) = (file.clone(), copy.clone());
            let step = spawn_blocking(move || copy_step(&from, &to, done));
            let bytes @ 1.. = step.await?.writing(&target)? else { break };
            sent(bytes);
            done += bytes;
        }
        Ok(Box::new(LocalDraft { file: Some(draft), target }))
    }

    async fn remove_draft(&self, draft: &Path, _name: &Path) -> Fallible<()> {
        self.remove(draft).await
    }

    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>> {
        let child = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            // What is behind a link is not the URL's own, so a link counts as a file.
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            Ok(Child { name: entry.file_name(), is_folder })
        };
        let folder = self.path(folder);
        let list = move || match fs::read_dir(&folder) {
            Err(error) if ABSENT.contains(&error.kind()) => Ok(Vec::new()),
            entries => entries.and_then(|entries| entries.map(child).collect()).reading(&folder),
        };
        spawn_blocking(list).await?
    }

    async fn reader(&self) -> Fallible<Reader> {
        let (root, dest) = (self.0.clone(), PathBuf::new());
        let store = Box::new(Local { root, dest, links: Links::Follow, inside: None });
        Ok(Reader { store, base: "./".into(), has_ranges: true })
    }

    fn takes(&self, _name: &Path) -> bool {
        true
    }

    async fn remove_empty_folders(&self, folders: &[&Path]) {
        for folder in folders {
            let _ = tokio::fs::remove_dir(self.path(folder)).await;
        }
    }

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        let (from, to) = (self.path(name), self.path(to));
        make_parent(&to)?;
        // A link leaves the name in place until it is replaced, but not every mount has links.
        fs::hard_link(&from, &to).or_else(|_| fs::rename(&from, &to)).writing(&to)
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        match tokio::fs::remove_file(self.path(name)).await {
            Err(error) if ABSENT.contains(&error.kind()) => Ok(()),
            Err(error) if error.kind() == ErrorKind::IsADirectory => Ok(()),
            removed => removed.writing(self.path(name)),
        }
    }

    async fn date_folders(&self, folders: &[(PathBuf, Time)]) {
        for (name, time) in folders {
            File::open(self.path(name)).into_iter().for_each(|folder| time.stamp(folder));
        }
    }
}

/// Copies the next piece, and returns its size. At the end it finishes the copy instead.
fn copy_step(from: &Outgoing, mut to: &File, done: u64) -> io::Result<u64> {
    let wanted = COPY_STEP.min(from.size - done);
    // Within one file system the kernel copies, or shares the blocks.
    let in_kernel =
        copy_file_range(&from.file, Some(&mut (done as i64)), to, None, wanted as usize);
    let piece = || io::BufReader::with_capacity(1 << 18, from.reader(done).take(wanted));
    let copied = match in_kernel {
        Ok(copied @ 1..) => copied as u64,
        _ => io::copy(&mut piece(), &mut to)?,
    };
    if copied == 0 {
        set_mode(to, from.mode);
        from.time.stamp(to);
        to.sync_all()?;
    }
    Ok(copied)
}

#[async_trait]
impl Draft for LocalDraft {
    async fn publish(&mut self) -> Fallible<()> {
        self.file.take().map_or(Ok(()), |file| file.persist(&self.target).writing(&self.target))
    }

    async fn publish_if_free(&mut self) -> Fallible<bool> {
        let Some(draft) = &self.file else { return Ok(true) };
        let (from, to) = (draft.to_path_buf(), self.target.clone());
        match spawn_blocking(move || exclusive::publish(&from, &to)).await? {
            Err(error) if error.kind() == ErrorKind::NotFound && draft.exists() => {
                Err(Fault::Retryable("its folder was removed meanwhile".into()))
            }
            result => result.writing(&self.target),
        }
    }

    async fn discard(self: Box<Self>) {}
}
