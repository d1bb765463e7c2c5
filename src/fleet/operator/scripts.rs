//! The files of the script folder that a run copies to each host.

use std::io;
use std::path::{Path, PathBuf};

use super::job::FleetJob;
use crate::base::error::{Context, ErrorKind, Result};
use crate::fleet::files::{self, Globs};
use crate::fleet::protocol::Tar;
use crate::node::steps::setup;

pub struct Scripts {
    pub folder: PathBuf,
    pub paths: Vec<PathBuf>,
}

impl Scripts {
    /// Leaves out what earlier runs have put in the folder, so that it does not grow with each.
    pub fn list(job: &FleetJob, folder: PathBuf) -> Result<Self> {
        let doing = format!("cannot read the script folder {}", folder.display());
        let folder = folder.canonicalize().or_error(ErrorKind::Settings, &doing)?;
        let excluded = Globs::new(&job.fleet.exclude)?;
        let private =
            job.own_files().filter_map(|path| path.canonicalize().ok()).collect::<Vec<_>>();
        let skip = |path: &Path| {
            let name = Path::new(path.file_name().unwrap_or_default());
            setup::is_incidental(name.as_os_str().as_encoded_bytes())
                || excluded.matches(path)
                || excluded.matches(name)
                || private.contains(&folder.join(path))
        };
        let mut paths = files::walk(&folder, skip).or_error(ErrorKind::Settings, doing)?;
        // Sockets and pipes cannot be copied.
        paths.retain(|name| {
            let path = folder.join(name);
            path.is_file() || path.is_dir() || path.is_symlink()
        });
        Ok(Self { folder, paths })
    }

    pub fn add_to(&self, tar: &mut Tar) -> io::Result<()> {
        self.paths.iter().try_for_each(|name| {
            let path = self.folder.join(name);
            // A linked file is code that the job needs; a linked folder is more often data.
            tar.follow_symlinks(path.is_file());
            files::add(tar, &path, name)
        })
    }

    pub fn summary(&self) -> String {
        let files = self.paths.iter().filter(|name| self.folder.join(name).is_file()).count();
        format!("{files} file{} of {}", if files == 1 { "" } else { "s" }, self.folder.display())
    }
}
