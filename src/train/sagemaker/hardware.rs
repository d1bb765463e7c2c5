//! The machine, counted the way the toolkit counts it, since scripts read the same numbers.

use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Deserialize;

use crate::host::Facts;

/// `nvidia-smi` takes seconds to wake eight idle GPUs, and hangs on a broken one.
const TOOL_TIMEOUT: Duration = Duration::from_secs(60);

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

#[derive(Debug, Clone)]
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
        let gpus = output_of(facts, "nvidia-smi", "--list-gpus").unwrap_or_default();
        Self {
            cpus: facts.host_cpus(),
            gpus: gpus.lines().filter(|line| line.starts_with("GPU ")).count() as u32,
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
        return Some(64);
    }
    let devices: Vec<Device> = serde_json::from_str(&output_of(facts, "neuron-ls", "-j")?).ok()?;
    Some(devices.iter().map(|device| u32::from(device.nc_count)).sum())
}

/// What a vendor's tool prints, or `None` if it is missing, fails or hangs.
fn output_of(facts: &Facts, tool: &str, argument: &str) -> Option<String> {
    let mut command = Command::new(facts.program(tool)?);
    command.arg(argument).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let Some(output) = read_before(child.stdout.take()?, Instant::now() + TOOL_TIMEOUT) else {
        tracing::warn!("`{tool} {argument}` did not finish, so its devices are not counted");
        // One that is stuck in its driver cannot be waited for; the init reaps it.
        let _ = child.kill();
        return None;
    };
    child.wait().ok()?.success().then(|| String::from_utf8_lossy(&output).into_owned())
}

/// Uses no thread, since the supervisor has yet to fork.
fn read_before(mut pipe: impl Read + AsFd, deadline: Instant) -> Option<Vec<u8>> {
    let (mut output, mut buffer) = (Vec::new(), [0; 4096]);
    loop {
        let left = PollTimeout::try_from(deadline.checked_duration_since(Instant::now())?).ok()?;
        if poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], left) == Ok(1) {
            match pipe.read(&mut buffer).ok()? {
                0 => return Some(output),
                count => output.extend(&buffer[..count]),
            }
        }
    }
}
