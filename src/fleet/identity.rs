//! Which of the jobs on the hosts a command means. Many projects call their file `job.yaml`, so
//! a job that was given no name is known by its project too.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::files;
use super::job::FleetJob;
use super::party::{Party, unexpected};
use super::ports::Ports;
use super::protocol::{Reply, Request};
use super::run::Scripts;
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
    /// In nanoseconds. Not every file system tells.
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

    /// Also after a move, or seen from a container or another machine. Inodes are reused, so one
    /// proves nothing alone.
    fn is_same_folder(&self, other: &Self) -> bool {
        self.inode == other.inode
            && match (self.created, other.created) {
                (Some(ours), Some(theirs)) => ours == theirs,
                _ => self.path == other.path,
            }
    }

    fn key_for(&self, name: &str) -> String {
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
    /// What the hosts file it under. As `--name`, it reaches the job from anywhere.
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
    /// `None` for one from a trainit that did not note it.
    pub project: Option<Project>,
    /// The id of its latest run.
    pub run: Option<String>,
    /// `Some` while it runs.
    pub ports: Option<Ports>,
}

/// What shows that a run which names no project came from this one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Likeness {
    pub job_file: String,
    /// The files of the script folder, and their digest.
    pub scripts: Option<(Vec<PathBuf>, String)>,
}

pub struct Found {
    pub identity: Identity,
    /// A run of the job's name that names no project, and may be anybody's.
    pub doubtful: Option<Listed>,
    /// Every host's jobs.
    listed: Vec<Listed>,
}

/// Asks the hosts for their jobs, and points the party at the one that is meant.
pub fn find(party: &mut Party, job: &FleetJob) -> Found {
    let listed = list(party);
    let (name, project) = (&job.name, &job.project);
    let own = listed.iter().filter_map(|listed| {
        let theirs = listed.project.as_ref().filter(|p| listed.name == *name && p.is(project))?;
        let rank = (listed.ports.is_some(), listed.run.is_some(), theirs.is_same_folder(project));
        Some((rank, listed))
    });
    let own = own.max_by_key(|(rank, _)| *rank).map(|(_, listed)| listed);
    let is_named_so = |listed: &&Listed| listed.key == *name;
    let mut doubtful = listed.iter().filter(is_named_so).find(|listed| listed.project.is_none());

    let is_by_name = match own {
        _ if job.is_named => own.is_none() || listed.iter().any(|listed| is_named_so(&listed)),
        Some(own) if own.run.is_some() => false,
        _ => doubtful.is_some_and(|run| has_record(job, run) || is_alike(party, job)),
    };
    let key = match own {
        _ if is_by_name => name.clone(),
        Some(own) => own.key.clone(),
        None => project.key_for(name),
    };
    doubtful.take_if(|run| run.key == key);
    party.job = key.clone();
    let identity = Identity { key, name: name.clone(), project: project.clone() };
    Found { identity, doubtful: doubtful.cloned(), listed }
}

impl Found {
    pub fn has_run(&self) -> bool {
        self.listed.iter().any(|listed| listed.key == self.identity.key && listed.run.is_some())
    }

    /// The ports of the other jobs that are running.
    pub fn taken_ports(&self) -> Vec<Ports> {
        self.others().filter_map(|listed| listed.ports).collect()
    }

    /// The keys of the jobs that name no project, and whose records came to this one.
    pub fn unclaimed_siblings(&self, job: &FleetJob) -> Vec<String> {
        let is_sibling = |listed: &&Listed| listed.project.is_none() && has_record(job, listed);
        self.others().filter(is_sibling).map(|listed| listed.key.clone()).collect()
    }

    /// Tells how to reach the jobs that the user may have meant instead.
    pub fn mention_namesakes(&self) {
        self.mention(!self.has_run());
    }

    pub fn mention_running_namesakes(&self) {
        self.mention(false);
    }

    fn mention(&self, also_ended: bool) {
        let mut namesakes: Vec<_> = (self.others())
            .filter(|other| other.name == self.identity.name && other.run.is_some())
            .filter(|other| other.ports.is_some() || also_ended)
            .collect();
        namesakes.sort_by_key(|other| &other.key);
        namesakes.dedup_by_key(|other| &other.key);
        for Listed { key, name, project, ports, .. } in namesakes {
            let (does, reach) = (
                if ports.is_some() { "is running" } else { "has run" },
                format!("`--name {key}` reaches it"),
            );
            match project {
                Some(project) => info!("another `{name}`, from {project}, {does} there; {reach}"),
                None => warn!("a `{name}` that may be another project's {does} there; {reach}"),
            }
        }
    }

    fn others(&self) -> impl Iterator<Item = &Listed> {
        self.listed.iter().filter(|listed| listed.key != self.identity.key)
    }
}

fn list(party: &mut Party) -> Vec<Listed> {
    let listed = Mutex::new(Vec::new());
    party.each(|seat| match seat.link()?.ask(&Request::Jobs)? {
        Reply::Jobs(jobs) => {
            listed.lock().extend(jobs);
            Ok(())
        }
        other => Err(unexpected(&other)),
    });
    listed.into_inner()
}

fn has_record(job: &FleetJob, listed: &Listed) -> bool {
    listed.run.as_ref().is_some_and(|id| job.record_of(&listed.name, id).exists())
}

/// Whether the run under the job's bare name has this job file and these scripts.
fn is_alike(party: &mut Party, job: &FleetJob) -> bool {
    let scripts = job.scripts.clone().map(|folder| {
        let Scripts { folder, mut paths } = Scripts::list(job, folder).ok()?;
        paths.retain(|name| name.to_str().is_some() && folder.join(name).is_file());
        let digest = files::digest(&folder, &paths).ok()?;
        Some((paths, digest))
    });
    if scripts.as_ref().is_some_and(Option::is_none) {
        return false;
    }
    let likeness = Likeness { job_file: job.text.clone(), scripts: scripts.flatten() };
    let (request, is_alike) =
        (Request::Compare { job: job.name.clone(), likeness }, AtomicBool::new(false));
    party.each(|seat| match seat.link()?.ask(&request)? {
        Reply::Alike(there) => {
            is_alike.fetch_or(there, Relaxed);
            Ok(())
        }
        other => Err(unexpected(&other)),
    });
    is_alike.into_inner()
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
