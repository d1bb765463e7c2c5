//! The machine, counted the way the toolkit counts it, since scripts read the same numbers.

use serde::Deserialize;

use crate::os::host::Facts;
use crate::os::host::vendor_tools::{listed_gpus, output_of};

const EFA_RDMA_TYPES: [&str; 6] = [
    "ml.p4d.24xlarge",
    "ml.p4de.24xlarge",
    "ml.p5.48xlarge",
    "ml.p5e.48xlarge",
    "ml.p6e-gb200.36xlarge",
    "ml.trn1.32xlarge",
];
const OTHER_EFA_TYPES: [&str; 4] =
    ["ml.g4dn.8xlarge", "ml.g4dn.12xlarge", "ml.g5.48xlarge", "ml.p3dn.24xlarge"];

pub struct Hardware {
    pub cpus: u32,
    pub gpus: u32,
    pub neuron_cores: u32,
    pub has_efa_device: bool,
    pub has_smddprun: bool,
    pub has_smddpmprun: bool,
}

/// What an instance's Elastic Fabric Adapter can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Efa {
    Absent,
    Present,
    Rdma,
}

impl Hardware {
    pub fn probe(facts: &Facts, instance_type: &str) -> Self {
        Self {
            cpus: facts.host_cpus(),
            gpus: facts.program("nvidia-smi").and_then(|tool| listed_gpus(&tool)).unwrap_or(0),
            neuron_cores: neuron_cores(facts, instance_type).unwrap_or(0),
            has_efa_device: facts.has_efa(),
            has_smddprun: facts.program("smddprun").is_some(),
            has_smddpmprun: facts.program("smddpmprun").is_some(),
        }
    }

    /// RDMA goes by the list alone: libfabric aborts if told to use it on an adapter without it,
    /// and the releases that support newer instances turn it on by themselves.
    pub fn efa(&self, instance_type: &str) -> Efa {
        if EFA_RDMA_TYPES.contains(&instance_type) {
            Efa::Rdma
        } else if self.has_efa_device || OTHER_EFA_TYPES.contains(&instance_type) {
            Efa::Present
        } else {
            Efa::Absent
        }
    }
}

fn neuron_cores(facts: &Facts, instance_type: &str) -> Option<u32> {
    #[derive(Deserialize)]
    struct Device {
        #[serde(default)]
        nc_count: u16,
    }
    if instance_type.contains("trn2.48xlarge") {
        return Some(16 * facts.logical_cores(8));
    }
    let listed = output_of(&facts.program("neuron-ls")?, "-j")?;
    let devices: Vec<Device> = serde_json::from_str(&listed).ok()?;
    Some(devices.iter().map(|device| facts.logical_cores(device.nc_count.into())).sum())
}

/// `NCCL_PROTO=simple` guards data under aws-ofi-nccl up to 1.5, and otherwise only turns off
/// NCCL's low-latency protocols. P5 and later need a plugin that makes this choice itself.
pub fn plugin_chooses_protocol(instance_type: &str) -> bool {
    let family = instance_type.strip_prefix("ml.p").unwrap_or_default();
    let generation = family.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    generation.parse::<u32>().is_ok_and(|generation| generation >= 5)
}
