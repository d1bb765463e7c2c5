//! Creates the files of an archive, on the calling thread or on several others.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{Builder, Scope, ScopedJoinHandle};

use bytes::Bytes;
use cap_std::fs::Dir;

use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::folders::{Folders, Time, WriteOptions, replacing};

/// Creating files contends for the file system's locks; more threads than this gain nothing.
const MOST_WRITERS: usize = 8;
/// The chunks that may wait for all writers of all archives. Archives alternate between many tiny
/// files and large ones, and the queue lets decompression and writing both stay busy.
const QUEUED_CHUNKS: usize = 96;

/// How much of the machine one archive may use.
#[derive(Debug, Clone, Copy)]
pub struct Share {
    pub cores: usize,
    /// How many archives are unpacked at the same time.
    pub peers: usize,
}

pub enum Op {
    Folder(PathBuf),
    /// Starts the file that the following operations apply to, with a mode if it has one.
    Create(PathBuf, Option<u32>),
    /// Bytes and their offset.
    Write(Bytes, u64),
    Resize(u64),
    Close(Time),
    /// Answers once everything before it is done.
    Barrier(mpsc::Sender<()>),
}

pub struct Writer<'a> {
    folders: Folders<'a>,
    options: WriteOptions,
    open: Option<(File, PathBuf)>,
}

impl<'a> Writer<'a> {
    pub fn new(root: &'a Dir, options: WriteOptions) -> Self {
        Self { folders: Folders::new(root), options, open: None }
    }

    pub fn apply(&mut self, op: Op) -> Fallible<()> {
        match (op, &self.open) {
            (Op::Folder(path), _) => self.folders.make_new(&path).writing(&path)?,
            (Op::Create(path, mode), _) => {
                let (folder, name) = self.folders.make_parent(&path).writing(&path)?;
                let file = replacing(folder, name, || self.options.create(folder, name, mode));
                self.open = Some((file.writing(&path)?, path));
            }
            (Op::Write(bytes, offset), Some((file, path))) => {
                file.write_all_at(&bytes, offset).writing(path)?;
                self.options.wrote(file, offset..offset + bytes.len() as u64);
            }
            (Op::Resize(size), Some((file, path))) => file.set_len(size).writing(path)?,
            (Op::Close(time), Some((file, _))) => {
                time.stamp(file);
                self.open = None;
            }
            // Whoever waited may have failed meanwhile.
            (Op::Barrier(answer), _) => drop(answer.send(())),
            (_, None) => {}
        }
        Ok(())
    }
}

struct Lane<'a> {
    batch: Vec<Op>,
    queue: SyncSender<Vec<Op>>,
    thread: Option<ScopedJoinHandle<'a, Fallible<()>>>,
}

pub struct Writers<'a> {
    /// Does the work when there are no lanes.
    inline: Writer<'a>,
    lanes: Vec<Lane<'a>>,
    current: usize,
}

impl<'a> Writers<'a> {
    pub fn start(
        scope: &'a Scope<'a, '_>,
        root: &'a Dir,
        options: WriteOptions,
        share: Share,
    ) -> Self {
        // Folders differ in size, so with one writer a core, a core would often wait.
        let count = if share.cores > 1 { (2 * share.cores).min(MOST_WRITERS) } else { 0 };
        let lanes = (0..count).map_while(|_| {
            let (queue, batches) = mpsc::sync_channel((QUEUED_CHUNKS / share.peers / count).max(1));
            let write = move || {
                let mut writer = Writer::new(root, options);
                batches.into_iter().flatten().try_for_each(|op| writer.apply(op))
            };
            let thread = Builder::new().name("data-write".into()).spawn_scoped(scope, write);
            // Under a limit on threads, fewer writers do the work.
            Some(Lane { batch: Vec::new(), queue, thread: Some(thread.ok()?) })
        });
        Self { inline: Writer::new(root, options), lanes: lanes.collect(), current: 0 }
    }

    pub fn push(&mut self, op: Op) -> Fallible<()> {
        if self.lanes.is_empty() {
            return self.inline.apply(op);
        }
        // One folder's files go to one writer: in order, and with no contest for the folder's lock.
        let folder: Option<&Path> = match &op {
            Op::Folder(path) => Some(path),
            Op::Create(path, _) => path.parent(),
            _ => None,
        };
        if let Some(folder) = folder {
            let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(folder.as_os_str());
            self.current = hash as usize % self.lanes.len();
        }
        self.lanes[self.current].batch.push(op);
        Ok(())
    }

    pub fn send_batches(&mut self) -> Fallible<()> {
        self.lanes.iter_mut().filter(|lane| !lane.batch.is_empty()).try_for_each(Lane::send)
    }

    /// Waits until everything pushed so far has been written.
    pub fn wait(&mut self) -> Fallible<()> {
        self.send_batches()?;
        self.lanes.iter_mut().try_for_each(|lane| {
            let (barrier, answer) = mpsc::channel();
            lane.batch.push(Op::Barrier(barrier));
            lane.send()?;
            answer.recv().map_err(|_| lane.fault())
        })
    }
}

impl Lane<'_> {
    fn send(&mut self) -> Fallible<()> {
        self.queue.send(std::mem::take(&mut self.batch)).map_err(|_| self.fault())
    }

    /// Why the thread has ended.
    fn fault(&mut self) -> Fault {
        let fault = self.thread.take().and_then(|thread| thread.join().ok()?.err());
        fault.unwrap_or(Fault::Cancelled)
    }
}
