//! What each platform tells a container, turned into one `Cluster`.
//!
//! A platform's module only describes what it finds. `assemble` then lays the user's settings over
//! the description, fills its gaps and checks it, in the same way for all.

mod assemble;
mod description;
mod identity;
mod reader;
mod tf_config;
mod torchrun;

use self::assemble::BY_HAND;
pub use self::assemble::{LocalMember, assemble};
pub use self::description::Description;
use self::reader::Reader;
pub use self::reader::{any_is_set, chosen_port};
use crate::base::error::{Error, Result, excerpt};
use crate::job::settings::{Problems, Settings};
use crate::os::host::Facts;

const NONE: &str = "none";

struct Platform {
    name: &'static str,
    /// Whether the platform's marker is there.
    is_present: fn(&Facts) -> bool,
    /// Reports what is malformed or contradictory, and leaves out what is missing.
    describe: fn(&mut Reader) -> Description,
}

/// Declares each platform's module, and lists the platform under its name.
macro_rules! platforms {
    ($($visibility:vis $module:ident = $name:expr,)*) => {
        $($visibility mod $module;)*

        const PLATFORMS: &[Platform] = &[$(
            Platform { name: $name, is_present: $module::is_present, describe: $module::describe },
        )*];
    };
}

// The first match wins, so a platform comes before any that it runs on.
platforms! {
    pub sagemaker = sagemaker::NAME,
    skypilot = "skypilot",
    slurm = "slurm",
    vertex = "vertex",
    azureml = "azureml",
    aws_batch = "aws-batch",
    pub paddlecloud = paddlecloud::NAME,
    volcano = "volcano",
    kubeflow = "kubeflow",
    kubernetes = "kubernetes",
    environment = "environment",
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
    let mut reader = Reader::new(settings, facts);
    let description = (platform.describe)(&mut reader);
    let mut description = environment::supplement(description, &mut reader);
    let Reader { nnodes, mut problems, data_problems, .. } = reader;
    description.platform = name;
    // The platform's range no longer holds once the user has given a size or this node's rank.
    description.min_nodes.take_if(|_| nnodes.is_some() || settings.node_rank.is_some());
    if settings.nnodes.as_ref().is_some_and(|nnodes| nnodes.value.max == 1 && nnodes.is_from_flag())
    {
        description.leave_cluster();
    }
    let is_whole = settings.leader.is_some() && nnodes.is_some() && settings.node_rank.is_some();
    if settings.hosts.is_none() && (!is_whole || problems.is_empty()) {
        problems.append(data_problems);
        return Ok((description, problems));
    }
    // These settings say who takes part, and are the way out of a platform that trainit misreads.
    let Description { data, shared_hosts, .. } = description.clone();
    let usable = if problems.is_empty() { description } else { Description::default() };
    let (managed, min_nodes, open_total, warnings) = Default::default();
    let fixed =
        Description { data, shared_hosts, managed, min_nodes, open_total, warnings, ..usable };
    Ok((fixed, data_problems))
}
