//! Writes to a folder on a mounted file system.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use nix::fcntl::copy_file_range;
use tempfile::{NamedTempFile, TempPath};
use tokio::task::spawn_blocking;

use super::files::describe;
use crate::base::error::Error;
use crate::data::fault::{Fallible, OnDisk, shown};
use crate::data::folders::{Time, same_bytes, set_mode};
use crate::data::store::object::Object;
use crate::data::store::sink::{Draft, Drafted, OnSent, Outgoing, Sink};

const COPY_STEP: u64 = 8 << 20;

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

fn draft_in(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix(".trainit-upload-").tempfile_in(folder)
}

fn make_parent(path: &Path) -> Fallible<&Path> {
    let folder = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(folder).writing(folder).map(|()| folder)
}

#[async_trait]
impl Sink for LocalSink {
    async fn try_writing(&self) -> Fallible<()> {
        let root = std::path::absolute(&self.0).writing(&self.0)?;
        let nearest =
            root.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&root);
        if !nearest.is_dir() {
            let error = Error::settings(format!("{} is not a folder", shown(nearest)));
            return Err(error.hint("name a folder, or a path where one can be made").into());
        }
        draft_in(nearest).map(drop).writing(nearest)
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        let absent = [ErrorKind::NotFound, ErrorKind::NotADirectory];
        let look = |name: &&Path| match fs::metadata(self.path(name)) {
            Err(error) if absent.contains(&error.kind()) => Ok(None),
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

    async fn send(&self, file: &Arc<Outgoing>, name: &Path, sent: OnSent<'_>) -> Drafted<'_> {
        let target = self.path(name);
        let (copy, draft) = draft_in(make_parent(&target)?).writing(&target)?.into_parts();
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

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        let (from, to) = (self.path(name), self.path(to));
        make_parent(&to)?;
        // A link leaves the name in place until it is replaced, but not every mount has links.
        fs::hard_link(&from, &to).or_else(|_| fs::rename(&from, &to)).writing(&to)
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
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

    async fn discard(self: Box<Self>) {}
}
