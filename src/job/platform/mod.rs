//! What each platform tells a container, turned into one `Cluster`.
//!
//! A platform's module only describes what it finds. `assemble` then lays the user's settings over
//! the description, fills its gaps and checks it, in the same way for all.

mod assemble;
mod description;
mod identity;
mod overruled;
mod tf_config;
mod variables;

mod aws_batch;
mod azureml;
mod environment;
mod hostlist;
mod hosts;
mod kubeflow;
mod kubernetes;
pub mod paddlecloud;
pub mod sagemaker;
mod skypilot;
mod slurm;
mod vertex;
mod volcano;

pub use self::assemble::{Site, assemble};
pub use self::description::{Description, Told};
pub use self::overruled::sets_port;
use crate::base::cluster::Role;
use crate::base::error::{Error, Result};
use crate::base::sourced::Origin;
use crate::job::settings::value::{Nproc, Value};
use crate::job::settings::{Problems, Settings, excerpt};
use crate::os::host::Facts;

/// More nodes than any cluster has. It keeps a mistyped count or range from exhausting memory.
pub const MAX_NODES: u32 = 65_536;

const BY_HAND: &str = "hosts";
const NONE: &str = "none";

struct Platform {
    name: &'static str,
    /// Whether the platform's marker is there.
    is_present: fn(&Facts) -> bool,
    /// Reports what is malformed or contradictory, and leaves out what is missing.
    describe: fn(&mut Probe) -> Description,
}

macro_rules! platform {
    ($name:literal, $module:ident) => {
        Platform { name: $name, is_present: $module::is_present, describe: $module::describe }
    };
}

/// The first match wins, so a platform comes before any that it runs on.
const PLATFORMS: &[Platform] = &[
    platform!("sagemaker", sagemaker),
    platform!("skypilot", skypilot),
    platform!("slurm", slurm),
    platform!("vertex", vertex),
    platform!("azureml", azureml),
    platform!("aws-batch", aws_batch),
    platform!("paddlecloud", paddlecloud),
    platform!("volcano", volcano),
    platform!("kubeflow", kubeflow),
    platform!("kubernetes", kubernetes),
    platform!("environment", environment),
];

/// What a platform's module works from.
pub struct Probe<'a> {
    pub facts: &'a Facts,
    /// The user's node count, for platforms that need it to make sense of their other figures.
    pub nnodes: Option<u32>,
    /// The user's name for this node, else its host name.
    pub name: &'a str,
    /// The variables that settings stand in for.
    pub overruled: Vec<&'static str>,
    /// The command starts sshd, which is all that marks the workers of some platforms' MPI jobs.
    pub runs_sshd: bool,
    pub problems: Problems,
    /// Mistakes in what the platform asks to download, which a host list does not cure.
    pub data_problems: Problems,
}

/// The name of the platform whose marker is present, unless the user chose one.
pub fn name(settings: &Settings, facts: &Facts) -> Result<Option<&'static str>> {
    let Some(chosen) = &settings.platform else {
        return Ok(PLATFORMS.iter().find(|p| (p.is_present)(facts)).map(|platform| platform.name));
    };
    let names: Vec<_> = PLATFORMS.iter().map(|p| p.name).chain([BY_HAND, NONE]).collect();
    match names.iter().find(|name| name.eq_ignore_ascii_case(chosen.value.trim())) {
        Some(&BY_HAND | &NONE) => Ok(None),
        Some(name) => Ok(Some(name)),
        None => {
            let message = format!("{}: unknown platform {}", chosen.origin, excerpt(&chosen.value));
            Err(Error::settings(message).hint(format!("choose from {}", names.join(", "))))
        }
    }
}

/// What the platform says, and what is wrong with it.
pub fn describe(settings: &Settings, facts: &Facts) -> Result<(Description, Problems)> {
    let name = name(settings, facts)?;
    let Some(platform) = PLATFORMS.iter().find(|platform| Some(platform.name) == name) else {
        return Ok((Description::default(), Problems::default()));
    };
    let own_name = settings.node_name.as_ref().map_or(&facts.hostname, |name| &name.value);
    let nnodes = settings.nnodes.as_ref().map(|nnodes| nnodes.value);
    let (problems, data_problems) = Default::default();
    let (overruled, runs_sshd) = (overruled::variables(settings), runs_sshd(settings));
    let mut probe =
        Probe { facts, nnodes, name: own_name, overruled, runs_sshd, problems, data_problems };
    let mut description = (platform.describe)(&mut probe);
    if !description.describes_a_cluster()
        && !description.managed
        && environment::is_present(facts)
        && probe.problems.is_empty()
    {
        // The platform started one container, and someone else has joined several into a job.
        description = Description { data: description.data, ..environment::describe(&mut probe) };
    }
    if let Some(Ok(nproc)) = facts.var("PET_NPROC_PER_NODE").map(Nproc::parse) {
        (description.nproc, description.nproc_counts_gpus) =
            (Told::known(nproc, Origin::variable("PET_NPROC_PER_NODE")), false);
    }
    description.platform = name;
    // Only a range of sizes is elastic, and only until the user has fixed the size or this node's place.
    description.elastic &= nnodes.is_none() && settings.node_rank.is_none();
    if settings.nnodes.as_ref().is_some_and(|nnodes| nnodes.value == 1 && nnodes.is_from_flag()) {
        description.leave_cluster();
    }
    let is_whole = settings.leader.is_some() && nnodes.is_some() && settings.node_rank.is_some();
    if settings.hosts.is_none() && (!is_whole || probe.problems.is_empty()) {
        probe.problems.append(probe.data_problems);
        return Ok((description, probe.problems));
    }
    // These settings say who takes part, and are the way out of a platform that trainit misreads.
    let data = std::mem::take(&mut description.data);
    let shared_hosts = description.shared_hosts;
    let usable = if probe.problems.is_empty() { description } else { Description::default() };
    let fixed = Description {
        data,
        managed: false,
        shared_hosts,
        elastic: false,
        open_total: None,
        warnings: Vec::new(),
        ..usable
    };
    Ok((fixed, probe.data_problems))
}

/// Whether a worker's command, or a shell script given in it, starts sshd.
fn runs_sshd(settings: &Settings) -> bool {
    let of_role = settings.roles.as_ref().and_then(|roles| roles.value.get(&Role::Worker));
    let command = of_role.and_then(|role| role.command.as_ref()).unwrap_or(&settings.command);
    let is_sshd = |word: &str| word.rsplit('/').next() == Some("sshd");
    command.iter().any(|text| text.to_string().split([' ', ';', '&', '\n']).any(is_sshd))
}
