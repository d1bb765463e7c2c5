//! Where trainit keeps its own files about a checkpoint folder, on the same volume.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::statfs::statfs;
use nix::sys::statvfs::statvfs;
use nix::unistd::geteuid;
use serde::Serialize;

use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::stored;
use crate::data::dest::same_volume;
use crate::data::fault::{Fallible, OnDisk, shown};
use crate::data::id::Id;
use crate::data::share::spooled_bytes;

const INSIDE: &str = ".trainit-checkpoint";
const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 64 << 10;
const TOKEN_PREFIX: &str = "node-";
/// Leaves room for the rest of the name.
const LONGEST_NAME: usize = 100;
/// ext4, XFS, btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs. No other machine writes to these.
const LOCAL_FILE_SYSTEMS: [u32; 8] =
    [0xef53, 0x58465342, 0x9123683e, 0x01021994, 0x794c7630, 0x2fc12fc1, 0xf2f52010, 0xca451a4e];

#[derive(Clone)]
pub struct Bookkeeping {
    /// The checkpoint folder's canonical path.
    pub root: PathBuf,
    dir: PathBuf,
    /// Whoever may not look into the checkpoint folder may not look in here either.
    mode: u32,
    pub is_local: bool,
}

impl Bookkeeping {
    /// Makes both folders. It lies beside the checkpoint folder if it can, where no script looks.
    pub fn open(dir: &Path) -> Fallible<Self> {
        if fs::metadata(dir).is_ok_and(|found| !found.is_dir()) {
            let error = Error::settings(format!("{} is not a folder", shown(dir)));
            return Err(error.hint("give --checkpoint the folder that the script saves in").into());
        }
        let root = fs::create_dir_all(dir).and_then(|()| dir.canonicalize()).writing(dir)?;
        let found = fs::metadata(&root).reading(&root)?;
        let kind = statfs(&root).map(|volume| volume.filesystem_type().0 as u32);
        let is_local = kind.is_ok_and(|kind| LOCAL_FILE_SYSTEMS.contains(&kind));
        let inside = Self { dir: root.join(INSIDE), mode: found.mode() & 0o777, is_local, root };
        let beside = inside.root.parent().zip(inside.root.file_name()).map(|(parent, name)| {
            let plain = name.to_str().filter(|name| name.len() <= LONGEST_NAME).map(String::from);
            let name = plain.unwrap_or_else(|| Digest::of([name.as_bytes()]));
            Self { dir: parent.join(format!(".trainit-for-{name}.checkpoint")), ..inside.clone() }
        });
        let is_usable = |beside: &Self| {
            // In a folder like /tmp anybody could have made it.
            let trusted = [0, found.uid(), geteuid().as_raw()];
            let is_trusted = |own: fs::Metadata| own.is_dir() && trusted.contains(&own.uid());
            beside.dir.parent().is_some_and(|parent| same_volume(&beside.root, parent))
                && beside.make("").is_ok()
                && beside.dir.symlink_metadata().is_ok_and(is_trusted)
                && tempfile::tempfile_in(&beside.dir).is_ok()
        };
        match beside.filter(|beside| !inside.dir.exists() && is_usable(beside)) {
            Some(beside) => Ok(beside),
            None => inside.make("").map(|_| inside),
        }
    }

    pub fn is_inside(&self) -> bool {
        self.dir.starts_with(&self.root)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// The script may have removed it, along with the checkpoint folder.
    pub fn make(&self, folder: &str) -> Fallible<PathBuf> {
        let path = self.path(folder);
        DirBuilder::new().recursive(true).mode(self.mode | 0o700).create(&path).writing(&path)?;
        Ok(path)
    }

    /// It is on the disk when this returns, so that a power cut leaves no empty file.
    pub fn write(&self, name: &str, version: u32, content: &impl Serialize) -> Fallible<()> {
        #[derive(Serialize)]
        struct Versioned<T> {
            version: u32,
            #[serde(flatten)]
            content: T,
        }
        let (path, draft) = (self.path(name), self.make("")?.join("draft"));
        let write = || {
            let mut file = io::BufWriter::new(File::create(&draft)?);
            serde_json::to_writer(&mut file, &Versioned { version, content })?;
            file.flush()?;
            file.get_ref().sync_data()?;
            fs::rename(&draft, &path)
        };
        write().writing(&path)
    }

    pub fn free_bytes(&self) -> u64 {
        let free = |it: nix::sys::statvfs::Statvfs| {
            it.blocks_available().saturating_mul(it.fragment_size())
        };
        // Some mounts report no size at all.
        statvfs(&self.root)
            .ok()
            .filter(|it| it.blocks() > 0)
            .map_or(u64::MAX, free)
            .saturating_add(spooled_bytes())
    }

    /// A torn save may fill the disk to the last block, and setting it aside takes a few.
    pub fn keep_reserve(&self) {
        let path = self.path(RESERVE);
        if !path.exists() && self.free_bytes() > 4 * RESERVE_BYTES {
            // A job runs without it as long as the disk is not full.
            let _ = fs::write(path, vec![1; RESERVE_BYTES as usize]);
        }
    }

    pub fn is_full(&self) -> bool {
        self.free_bytes() < RESERVE_BYTES
    }

    pub fn spend_reserve(&self) {
        let _ = fs::remove_file(self.path(RESERVE));
    }

    /// `None` while another process keeps the folder.
    pub fn try_lock(&self) -> Fallible<Option<File>> {
        self.try_lock_file("lock")
    }

    /// `None` while another process fetches ahead, and will then let go of the folder.
    pub fn try_lock_for_fetching(&self) -> Fallible<Option<File>> {
        self.try_lock_file("fetching")
    }

    fn try_lock_file(&self, name: &str) -> Fallible<Option<File>> {
        let path = self.make("")?.join(name);
        let file = File::options().append(true).create(true).open(&path).writing(&path)?;
        Ok(stored::try_lock(&file).then_some(file))
    }

    /// Returns the folder's id, and a new token by which other nodes can see that it is theirs too.
    pub fn leave_token(&self) -> Fallible<(String, String)> {
        let token = format!("{TOKEN_PREFIX}{}", Id::random());
        let path = self.make("")?.join(&token);
        fs::write(&path, &token).writing(&path)?;
        // Of nodes that race, one wins. Without links there is no id, and tokens alone decide.
        let _ = fs::hard_link(&path, self.path("id"));
        Ok((fs::read_to_string(self.path("id")).unwrap_or_default(), token))
    }

    pub fn has_token(&self, token: &str) -> bool {
        token.starts_with(TOKEN_PREFIX) && !token.contains('/') && self.path(token).exists()
    }

    pub fn clear_tokens(&self) {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let tokens =
            entries.filter(|it| it.file_name().as_bytes().starts_with(TOKEN_PREFIX.as_bytes()));
        // One that stays is an unused name.
        tokens.for_each(|token| drop(fs::remove_file(token.path())));
    }
}
