//! The directories that hold a node's keys, sockets and other runtime files.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::Uid;
use tempfile::TempDir;

use crate::base::error::{Context, Error, Result};
use crate::job::plan::Job;
use crate::node::logs::volume::{FIRST_ANSWER, Task};

/// With a read-only root, a container usually still has `/dev/shm`.
const USUAL_PARENTS: [&str; 4] = ["/tmp", "/dev/shm", "/run", "/var/tmp"];
/// What `statfs` says of ext2 to ext4, XFS, Btrfs, ZFS, F2FS, bcachefs, overlayfs, tmpfs and ramfs.
const LOCAL_FILE_SYSTEMS: [u32; 9] = [
    0xef53, 0x58465342, 0x9123683e, 0x2fc12fc1, 0xf2f52010, 0xca451a4e, 0x794c7630, 0x01021994,
    0x858458f6,
];
const REMOVAL_DEADLINE: Duration = Duration::from_secs(2);
/// For a volume that is the only choice.
const LAST_RESORT_DEADLINE: Duration = Duration::from_secs(5);

/// Removed when dropped, or by init if the supervisor is killed.
pub struct RunDir {
    path: PathBuf,
    /// Other users may enter it, and read the files that they can name.
    is_open: bool,
    is_on_users_volume: bool,
}

/// What a parent folder has to be.
#[derive(Clone, Copy)]
struct Needs {
    /// The event loop uses these files, so no server should stand between it and them.
    local: bool,
    /// In reach of every user.
    open: bool,
}

impl Needs {
    const NONE: Self = Self { local: false, open: false };
    const LOCAL: Self = Self { local: true, open: false };

    fn are_met_by(self, parent: &Path) -> io::Result<bool> {
        if self.local {
            let kind = nix::sys::statfs::statfs(parent)?.filesystem_type().0 as u32;
            if !LOCAL_FILE_SYSTEMS.contains(&kind) {
                return Ok(false);
            }
        }
        let lets_pass =
            |dir: &Path| dir.metadata().is_ok_and(|dir| dir.permissions().mode() & 0o011 == 0o011);
        // A link's target has ancestors of its own.
        let all_let_pass = |path: PathBuf| path.ancestors().all(lets_pass);
        Ok(!self.open
            || (all_let_pass(parent.canonicalize()?) && all_let_pass(std::path::absolute(parent)?)))
    }
}

impl RunDir {
    /// One that only this user can enter.
    pub fn create(job: &Job) -> Result<Self> {
        let Some(parent) = &job.node.run_dir else {
            return Self::in_usual_place(job, &[Needs::LOCAL, Needs::NONE]);
        };
        let refusal = |error| {
            let parent = parent.display();
            Error::settings(format!("cannot write in the run directory {parent}: {error}"))
                .hint("point --run-dir at a writable folder")
        };
        let create = |needs, limit| Self::on_users_volume(parent, needs, limit, true);
        match create(Needs::LOCAL, FIRST_ANSWER) {
            Ok(Some(dir)) => Ok(dir),
            Err(error) if error.kind() != io::ErrorKind::TimedOut => Err(refusal(error)),
            _ => Self::in_usual_place(job, &[Needs::LOCAL]).or_else(|nowhere| {
                create(Needs::NONE, LAST_RESORT_DEADLINE).map_err(refusal)?.ok_or(nowhere)
            }),
        }
    }

    /// One that a rank can still enter after it has dropped root. It is never given a key.
    pub(super) fn create_for_ranks(job: &Job) -> Result<Self> {
        let open = Uid::effective().is_root();
        let choices = [Needs { local: true, open }, Needs { local: false, open }, Needs::NONE];
        let mut dir = Self::in_usual_place(job, &choices).or_else(|_| Self::create(job))?;
        // Where the mode cannot be set, it still serves the ranks that stay root.
        dir.is_open = open && fs::set_permissions(&dir.path, Permissions::from_mode(0o711)).is_ok();
        Ok(dir)
    }

    pub fn create_in(parent: &Path) -> io::Result<Self> {
        temporary_in(parent).map(|dir| Self::keep(dir, false))
    }

    /// In the first writable folder that has the earliest of `choices`.
    fn in_usual_place(job: &Job, choices: &[Needs]) -> Result<Self> {
        let find = |&needs: &Needs| {
            let own = job.facts.var("TMPDIR").and_then(|parent| {
                Self::on_users_volume(parent.as_ref(), needs, FIRST_ANSWER, false).ok()?
            });
            let suits = |parent: &&Path| needs.are_met_by(parent).unwrap_or(false);
            let mut usual = USUAL_PARENTS.iter().map(Path::new).filter(suits);
            own.or_else(|| usual.find_map(|parent| Self::create_in(parent).ok()))
        };
        choices.iter().find_map(find).ok_or_else(|| {
            Error::settings(format!("none of {} is writable", USUAL_PARENTS.join(", ")))
                .hint("mount a small writable volume and name it with --run-dir")
        })
    }

    /// `None` if `parent` does not suit.
    fn on_users_volume(
        parent: &Path,
        needs: Needs,
        limit: Duration,
        makes_parent: bool,
    ) -> io::Result<Option<Self>> {
        let parent = parent.to_owned();
        // A directory that is made too late is dropped, and so removed.
        let create = Task::start(move || {
            if makes_parent {
                fs::create_dir_all(&parent)?;
            }
            needs.are_met_by(&parent)?.then(|| temporary_in(&parent)).transpose()
        });
        Ok(create.block_for(limit)??.map(|dir| Self::keep(dir, true)))
    }

    fn keep(dir: TempDir, is_on_users_volume: bool) -> Self {
        crate::os::init::remove_if_killed(dir.path());
        Self { path: dir.keep(), is_open: false, is_on_users_volume }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file that only this user can read, unless the directory is open.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        let write = || {
            let mut file = fs::File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&path)?;
            if self.is_open {
                file.set_permissions(Permissions::from_mode(0o644))?;
            }
            io::Write::write_all(&mut file, content.as_ref())
        };
        write().or_infrastructure(format_args!("writing {}", path.display()))?;
        Ok(path)
    }

    /// A folder in which this binary goes by `name`. A link works where files may not be executed.
    pub fn alias_self(&self, name: &str) -> Result<PathBuf> {
        let (bin, own) = (self.path().join("bin"), own_path()?);
        if !bin.join(name).is_symlink() {
            fs::create_dir_all(&bin)
                .and_then(|()| std::os::unix::fs::symlink(own, bin.join(name)))
                .or_infrastructure(format_args!("linking {name} in {}", bin.display()))?;
        }
        Ok(bin)
    }
}

impl Drop for RunDir {
    fn drop(&mut self) {
        let path = self.path.clone();
        let remove = move || fs::remove_dir_all(path);
        let removed = match self.is_on_users_volume {
            true => Task::start(remove).block_for(REMOVAL_DEADLINE).flatten(),
            false => remove(),
        };
        if let Some(error) = removed.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

fn temporary_in(parent: &Path) -> io::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("trainit-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent)
}

pub fn own_path() -> Result<PathBuf> {
    std::env::current_exe().or_infrastructure("finding trainit's own binary through /proc")
}
