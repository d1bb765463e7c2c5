//! Whose jobs use a host's folder, and what each has there. Projects may share the folder, and
//! none may remove what is another's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::runs::RunDir;
use super::{Folder, STATE_VERSION};
use crate::base::error::Result;
use crate::base::stored;
use crate::fleet::identity::{Identity, Listed, Project};

pub const FILE: &str = "owners.json";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Owners {
    /// By key.
    pub jobs: BTreeMap<String, Owner>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub name: String,
    pub project: Project,
    /// `None` after `delete`.
    pub uses: Option<Uses>,
    /// The names under which its runs' files are kept in the host's folder. Each is noted before
    /// the run, which may fill the disk.
    pub kept: BTreeSet<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Uses {
    pub dests: BTreeSet<PathBuf>,
    pub products: BTreeSet<String>,
}

impl Owners {
    pub(super) fn load(folder: &Folder) -> Result<Self> {
        stored::read(&folder.state.join(FILE), STATE_VERSION).map(Option::unwrap_or_default)
    }

    pub(super) fn save(&self, folder: &Folder) -> Result<()> {
        stored::write(&folder.state.join(FILE), STATE_VERSION, self)
    }

    pub(super) fn are_of_several_projects(&self) -> bool {
        let mut pairs = self.jobs.values().zip(self.jobs.values().skip(1));
        pairs.any(|(one, next)| !one.project.is(&next.project))
    }

    /// Notes the job and its latest run. The caller holds the folder's lock.
    pub(super) fn update(
        folder: &Folder,
        job: &Identity,
        change: impl FnOnce(&mut Uses),
    ) -> Result<()> {
        let before = Self::load(folder)?;
        let mut owners = before.clone();
        change(owners.enter(folder, job).uses.get_or_insert_default());
        if owners == before { Ok(()) } else { owners.save(folder) }
    }

    pub(super) fn enter(&mut self, folder: &Folder, job: &Identity) -> &mut Owner {
        let owner = self.jobs.entry(job.key.clone()).or_insert_with(|| Owner {
            name: job.name.clone(),
            project: job.project.clone(),
            uses: None,
            kept: BTreeSet::new(),
        });
        // It follows a project that moves, and stays with it when another uses `--name`.
        if owner.project.is(&job.project) {
            owner.project = job.project.clone();
        }
        owner.kept.retain(|name| folder.dir.join(name).exists());
        owner.kept.extend(RunDir::of(folder, &job.key).kept_name().ok());
        owner
    }

    pub(super) fn list(folder: &Folder) -> Result<Vec<Listed>> {
        let mut owners = Self::load(folder)?.jobs;
        let mut keys: BTreeSet<_> = RunDir::all(folder).map(|run| run.job()).collect();
        keys.extend(owners.keys().cloned());
        let describe = |key: String| {
            let (owner, run) = (owners.remove(&key), RunDir::of(folder, &key));
            // One job's unreadable file must not stop the others.
            let spec = run.spec().ok();
            Listed {
                name: owner.as_ref().map_or(&key, |owner| &owner.name).clone(),
                project: owner.map(|owner| owner.project),
                ports: spec.as_ref().filter(|_| run.is_running()).map(|spec| spec.ports),
                run: spec.map(|spec| spec.id),
                key,
            }
        };
        Ok(keys.into_iter().map(describe).collect())
    }

    /// A running job that the test holds for. It gets `None` for one whose owner is not known.
    pub(super) fn running(
        folder: &Folder,
        test: impl Fn(Option<&Owner>) -> bool,
    ) -> Result<Option<String>> {
        for run in RunDir::running(folder) {
            let owners = Self::load(&run.host_folder())?;
            if test(owners.jobs.get(&run.job())) {
                return Ok(Some(run.job()));
            }
        }
        Ok(None)
    }
}
