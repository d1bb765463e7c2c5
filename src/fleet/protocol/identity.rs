//! What tells one job on a host from another. Many projects call their file `job.yaml`, so a job
//! that was given no name is known by its project too.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use super::run::Ports;
use crate::base::digest::Digest;
use crate::base::error::{Context, ErrorKind, Result};
use crate::job::settings::fleet::JobName;

const KEY_DIGITS: usize = 8;

/// The job file's folder on the operator's machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Project {
    machine: String,
    path: String,
    inode: u64,
    /// In nanoseconds. Not every file system records it.
    created: Option<u64>,
}

impl Project {
    pub fn at(folder: &Path, machine: &str) -> Result<Self> {
        let found = folder.canonicalize().and_then(|path| Ok((path.metadata()?, path)));
        let (entry, path) = found
            .or_error(ErrorKind::Settings, format_args!("cannot find {}", folder.display()))?;
        let created = entry.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(Self {
            machine: machine.into(),
            path: path.display().to_string(),
            inode: entry.ino(),
            created: created.map(|time| time.as_nanos() as u64).filter(|time| *time != 0),
        })
    }

    /// A fresh checkout in the same place is the same project. A copy elsewhere is not.
    pub fn is(&self, other: &Self) -> bool {
        (self.machine == other.machine && self.path == other.path) || self.is_same_folder(other)
    }

    /// Holds after a move too, and from a container or another machine. Inodes are reused, so
    /// the creation time or the path has to match as well.
    pub fn is_same_folder(&self, other: &Self) -> bool {
        self.inode == other.inode
            && match (self.created, other.created) {
                (Some(ours), Some(theirs)) => ours == theirs,
                _ => self.path == other.path,
            }
    }

    pub fn key_for(&self, name: &str) -> String {
        let digest = Digest::of([&self.machine, &self.path, &self.inode.to_string()]);
        // Short enough to be given as `--name`.
        let name = &name[..name.floor_char_boundary(JobName::LENGTH - KEY_DIGITS - 1)];
        format!("{name}-{}", &digest[..KEY_DIGITS])
    }
}

impl std::fmt::Display for Project {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.machine, self.path)
    }
}

/// The job that a request is for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    /// The name of its folder on the hosts. As `--name`, it reaches the job from anywhere.
    pub key: String,
    /// What records and messages call it.
    pub name: String,
    pub project: Project,
}

/// A job that a host knows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listed {
    pub key: String,
    pub name: String,
    /// `None` if the host's state was written before projects were recorded.
    pub project: Option<Project>,
    /// The id of its latest run.
    pub run: Option<String>,
    /// `Some` while it runs.
    pub ports: Option<Ports>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn project(machine: &str, path: &str, inode: u64, created: Option<u64>) -> Project {
        Project { machine: machine.into(), path: path.into(), inode, created }
    }

    #[test]
    fn a_project_is_known_by_its_place_or_by_its_folder() {
        let ours = project("laptop", "/a", 1, Some(10));
        for (other, is_same, what) in [
            (project("laptop", "/a", 2, Some(20)), true, "checked out again"),
            (project("laptop", "/b", 1, Some(10)), true, "moved"),
            (project("login2", "/a", 1, None), true, "over NFS"),
            (project("laptop", "/b", 2, Some(20)), false, "copied"),
            (project("laptop", "/b", 1, Some(20)), false, "in a reused inode"),
            (project("laptop", "/b", 1, None), false, "perhaps in a reused inode"),
            (project("desktop", "/a", 2, Some(20)), false, "somebody else's, at the same path"),
        ] {
            assert_eq!(ours.is(&other), is_same, "{what}");
        }
    }

    #[test]
    fn the_key_of_the_longest_name_is_a_name_too() {
        let key = project("laptop", "/a", 1, None).key_for(&"é".repeat(32));
        assert_eq!(JobName::nearest_to(&key).0, key);
    }
}
