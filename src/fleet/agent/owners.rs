//! Whose jobs use a host's folder, and what each has there. Projects may share the folder, and
//! none may remove what is another's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::folder::{Folder, StateFile};
use super::run_dir::RunDir;
use crate::base::error::Result;
use crate::fleet::protocol::{Identity, Listed, Project};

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
    /// its run starts, because the run may fill the disk.
    pub kept: BTreeSet<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Uses {
    pub dests: BTreeSet<PathBuf>,
    pub products: BTreeSet<String>,
}

impl StateFile for Owners {
    const NAME: &str = "owners.json";
}

impl Owners {
    pub fn are_of_several_projects(&self) -> bool {
        let mut pairs = self.jobs.values().zip(self.jobs.values().skip(1));
        pairs.any(|(one, next)| !one.project.is(&next.project))
    }

    /// Notes the job and its latest run. The caller holds the folder's lock.
    pub fn update(folder: &Folder, job: &Identity, change: impl FnOnce(&mut Uses)) -> Result<()> {
        let before = Self::load(folder)?;
        let mut owners = before.clone();
        change(owners.enter(folder, job).uses.get_or_insert_default());
        if owners == before { Ok(()) } else { owners.save(folder) }
    }

    pub fn enter(&mut self, folder: &Folder, job: &Identity) -> &mut Owner {
        let owner = self.jobs.entry(job.key.clone()).or_insert_with(|| Owner {
            name: job.name.clone(),
            project: job.project.clone(),
            uses: None,
            kept: BTreeSet::new(),
        });
        // The job follows a project that moves, but does not pass to another that uses `--name`.
        if owner.project.is(&job.project) {
            owner.project = job.project.clone();
        }
        owner.kept.retain(|name| folder.dir.join(name).exists());
        owner.kept.extend(RunDir::of(folder, &job.key).kept_name().ok());
        owner
    }

    pub fn list(folder: &Folder) -> Result<Vec<Listed>> {
        let mut owners = Self::load(folder)?.jobs;
        let mut keys: BTreeSet<_> = RunDir::all(folder).map(|run| run.key()).collect();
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

    /// The key of a running job whose owner passes the test. An unknown owner is `None`.
    pub fn running(
        folder: &Folder,
        test: impl Fn(Option<&Owner>) -> bool,
    ) -> Result<Option<String>> {
        for run in RunDir::running(folder) {
            let owners = Self::load(&run.host_folder())?;
            if test(owners.jobs.get(&run.key())) {
                return Ok(Some(run.key()));
            }
        }
        Ok(None)
    }
}
