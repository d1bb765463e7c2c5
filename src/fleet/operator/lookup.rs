//! Finds out which of the jobs on the hosts a command means.

use tracing::{info, warn};

use super::hosts::{Hosts, unexpected};
use super::job::FleetJob;
use super::scripts::Scripts;
use crate::fleet::protocol::{Identity, Listed, Ports, Reply, Request};

pub struct Found {
    pub identity: Identity,
    /// A run of the job's name with no recorded project, so that it may be anybody's.
    pub unowned: Option<Listed>,
    /// Every host's jobs.
    listed: Vec<Listed>,
}

/// Asks the hosts for their jobs, and sets their `key` to the one that is meant.
pub fn find(hosts: &mut Hosts) -> Found {
    let listed = hosts.each(|host| match host.link()?.ask(&Request::Jobs)? {
        Reply::Jobs(jobs) => Ok(jobs),
        other => Err(unexpected(&other)),
    });
    let (job, listed) = (hosts.job, listed.concat());
    let (name, project) = (&job.name, &job.project);
    let own = listed.iter().filter_map(|listed| {
        let theirs = listed.project.as_ref().filter(|p| listed.name == *name && p.is(project))?;
        let rank = (listed.ports.is_some(), listed.run.is_some(), theirs.is_same_folder(project));
        Some((rank, listed))
    });
    let own = own.max_by_key(|(rank, _)| *rank).map(|(_, listed)| listed);
    let is_named_so = |listed: &&Listed| listed.key == *name;
    let mut unowned = listed.iter().filter(is_named_so).find(|listed| listed.project.is_none());

    let is_by_name = match own {
        _ if job.is_named => own.is_none() || listed.iter().any(|listed| is_named_so(&listed)),
        Some(own) if own.run.is_some() => false,
        _ => unowned.is_some_and(|run| has_record(job, run) || is_alike(hosts, job)),
    };
    let key = match own {
        _ if is_by_name => name.clone(),
        Some(own) => own.key.clone(),
        None => project.key_for(name),
    };
    unowned.take_if(|run| run.key == key);
    hosts.key = key.clone();
    let identity = Identity { key, name: name.clone(), project: project.clone() };
    Found { identity, unowned: unowned.cloned(), listed }
}

impl Found {
    pub fn has_run(&self) -> bool {
        self.listed.iter().any(|listed| listed.key == self.identity.key && listed.run.is_some())
    }

    /// The ports of the other jobs that are running.
    pub fn taken_ports(&self) -> Vec<Ports> {
        self.others().filter_map(|listed| listed.ports).collect()
    }

    /// The keys of the jobs that have no recorded project, but a record in this one.
    pub fn unclaimed_siblings(&self, job: &FleetJob) -> Vec<String> {
        let is_sibling = |listed: &&Listed| listed.project.is_none() && has_record(job, listed);
        self.others().filter(is_sibling).map(|listed| listed.key.clone()).collect()
    }

    /// Tells how to reach the other jobs of this name, which the user may have meant instead.
    pub fn mention_others(&self, also_ended: bool) {
        let mut others: Vec<_> = (self.others())
            .filter(|other| other.name == self.identity.name && other.run.is_some())
            .filter(|other| other.ports.is_some() || also_ended)
            .collect();
        others.sort_by_key(|other| &other.key);
        others.dedup_by_key(|other| &other.key);
        for Listed { key, name, project, ports, .. } in others {
            let does = if ports.is_some() { "is running" } else { "has run" };
            let reach = format!("`--name {key}` reaches it");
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

fn has_record(job: &FleetJob, listed: &Listed) -> bool {
    listed.run.as_ref().is_some_and(|id| job.record_of(&listed.name, id).exists())
}

/// Whether the run under the job's bare name has this job file and these scripts.
fn is_alike(hosts: &mut Hosts, job: &FleetJob) -> bool {
    let Ok(scripts) = Scripts::of(job) else { return false };
    let Ok(scripts) = scripts.map(Scripts::digest).transpose() else { return false };
    let request = Request::Compare { job: job.name.clone(), job_file: job.text.clone(), scripts };
    let answers = hosts.each(|host| match host.link()?.ask(&request)? {
        Reply::Alike(is_alike) => Ok(is_alike),
        other => Err(unexpected(&other)),
    });
    answers.contains(&true)
}
