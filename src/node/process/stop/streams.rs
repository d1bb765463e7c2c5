//! What a process has open: where its output goes, and what it can read.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::peers::Peers;
use crate::os::init::tree::Entry;

/// A pipe, socket, terminal, FIFO or file, by the name that `/proc` gives its writing end.
///
/// Only `/proc` is asked about it, as the volume that holds it may hang.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Channel(String);

impl Channel {
    pub fn is_pipe(&self) -> bool {
        self.0.starts_with("pipe:")
    }

    pub fn is_socket(&self) -> bool {
        self.0.starts_with("socket:")
    }

    pub fn is_terminal(&self) -> bool {
        self.0.starts_with("/dev/pts/")
    }

    /// Whether a process still has it open under this number.
    pub fn is_held(&self, process: &Entry, fd: RawFd) -> bool {
        let target = process.inspect(|folder| fs::read_link(folder.join(format!("fd/{fd}"))));
        target.is_ok_and(|target| target == Path::new(&self.0))
    }
}

#[derive(Default)]
pub struct Streams {
    pub stdout: Option<Channel>,
    pub stderr: Option<Channel>,
    /// What it can read, except for its own output, with the lowest descriptor of each.
    pub reads: HashMap<Channel, RawFd>,
    pub written_pipes: HashSet<Channel>,
    /// It serves a FUSE mount.
    pub serves_files: bool,
    /// Its standard streams do not count.
    pub has_socket: bool,
}

impl Streams {
    /// Empty if the process has ended, or may not be looked into.
    pub fn of(process: &Entry, peers: &Peers) -> Self {
        let mut streams = Self::default();
        process.inspect(|folder| {
            let files = fs::read_dir(folder.join("fd")).into_iter().flatten().flatten();
            for fd in files.filter_map(|file| file.file_name().to_str()?.parse().ok()) {
                // It may have been closed since it was listed.
                let _ = streams.add(folder, fd, peers);
            }
        });
        for own in streams.stdout.iter().chain(&streams.stderr) {
            streams.reads.remove(own);
        }
        streams
    }

    fn add(&mut self, folder: &Path, fd: RawFd, peers: &Peers) -> Option<()> {
        let link = folder.join(format!("fd/{fd}"));
        let name = fs::read_link(&link).ok()?.to_string_lossy().into_owned();
        let channel = Channel(name.clone());
        let mut readable = Vec::new();
        self.serves_files |= name == "/dev/fuse";
        self.has_socket |= channel.is_socket() && fd > libc::STDERR_FILENO;
        if name.starts_with("/dev/") && name.ends_with("/ptmx") {
            let info = fs::read_to_string(folder.join(format!("fdinfo/{fd}"))).ok()?;
            let index = info.lines().find_map(|line| line.strip_prefix("tty-index:"))?;
            readable.push(Channel(format!("/dev/pts/{}", index.trim())));
        } else if let Some(number) = name.strip_prefix("socket:[") {
            let peers = peers.of(number.trim_end_matches(']').parse().ok()?);
            readable.extend(peers.iter().map(|peer| Channel(format!("socket:[{peer}]"))));
        } else if channel.is_pipe() || is_file(&name) {
            // The link's own mode says how the file was opened.
            let mode = fs::symlink_metadata(&link).ok()?.mode();
            readable.extend((mode & libc::S_IRUSR != 0).then(|| channel.clone()));
            if channel.is_pipe() && mode & libc::S_IWUSR != 0 {
                self.written_pipes.insert(channel.clone());
            }
        }
        match fd {
            libc::STDOUT_FILENO => self.stdout = Some(channel),
            libc::STDERR_FILENO => self.stderr = Some(channel),
            _ => readable.into_iter().for_each(|source| _ = self.reads.entry(source).or_insert(fd)),
        }
        Some(())
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Channel> {
        self.stdout.iter().chain(&self.stderr)
    }

    pub fn has_as_stdin(&self, channel: &Channel) -> bool {
        self.reads.get(channel) == Some(&libc::STDIN_FILENO)
    }

    pub fn reads_pipe_from(&self, writer: &Self) -> bool {
        writer.written_pipes.iter().any(|pipe| self.reads.contains_key(pipe))
    }
}

fn is_file(name: &str) -> bool {
    name.starts_with('/') && (!name.starts_with("/dev/") || name.starts_with("/dev/shm/"))
}
