//! The files of the script folder that a run copies to each host.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::job::FleetJob;
use crate::base::error::{Context, ErrorKind, Result};
use crate::base::plural::counted;
use crate::fleet::files::{self, Globs};
use crate::fleet::protocol::Tar;
use crate::node::steps::setup;

pub struct Scripts {
    folder: PathBuf,
    paths: Vec<PathBuf>,
}

impl Scripts {
    /// Leaves out what earlier runs have put in the folder, so that it does not grow with each.
    pub fn of(job: &FleetJob) -> Result<Option<Self>> {
        let Some(folder) = &job.scripts else { return Ok(None) };
        let doing = format!("cannot read the script folder {}", folder.display());
        let folder = folder.canonicalize().or_error(ErrorKind::Settings, &doing)?;
        let excluded = Globs::new(&job.fleet.exclude)?;
        let private: Vec<_> = job.own_files().flat_map(fs::canonicalize).collect();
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
        Ok(Some(Self { folder, paths }))
    }

    pub fn add_to(&self, tar: &mut Tar) -> io::Result<()> {
        self.paths.iter().try_for_each(|name| {
            let path = self.folder.join(name);
            // A linked file is code that the job needs; a linked folder is more often data.
            tar.follow_symlinks(path.is_file());
            files::add(tar, &path, name)
        })
    }

    /// The files whose names JSON can hold, and their digest.
    pub fn digest(mut self) -> io::Result<(Vec<PathBuf>, String)> {
        self.paths.retain(|name| name.to_str().is_some() && self.folder.join(name).is_file());
        files::digest(&self.folder, &self.paths).map(|digest| (self.paths, digest))
    }

    pub fn summary(&self) -> String {
        let files = self.paths.iter().filter(|name| self.folder.join(name).is_file()).count();
        format!("{} of {}", counted(files, "file"), self.folder.display())
    }
}
