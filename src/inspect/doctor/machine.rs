//! The container's share of the machine.

use bytesize::ByteSize;

use super::findings::Findings;
use crate::job::plan::Job;
use crate::os::host::shortages::{LOW_MEMLOCK, MEMLOCK_REMEDY, SHM_REMEDY, SMALL_SHM};

pub fn check(job: &Job, found: &mut Findings) {
    let facts = &job.facts;
    let limit = facts.memory_limit().map(|bytes| format!("a memory limit of {}", ByteSize(bytes)));
    let (usable, memory) = (facts.cpus(), limit.as_deref().unwrap_or("no memory limit"));
    found.ok("cpu, memory", format!("{usable} of {} CPUs usable; {memory}", facts.host_cpus()));

    match facts.shm_bytes() {
        Some(size) if size >= SMALL_SHM => found.ok("/dev/shm", ByteSize(size)),
        size => {
            let state = size
                .map_or("it is missing".into(), |size| format!("it holds only {}", ByteSize(size)));
            let detail = format!("{state}; NCCL, MPI and data loaders share memory through it");
            found.warn("/dev/shm", detail, SHM_REMEDY);
        }
    }

    let rdma = facts.rdma_devices().join(", ");
    match facts.memlock_bytes().map(ByteSize) {
        None => found.ok("locked memory", "no limit"),
        Some(limit) if rdma.is_empty() => {
            found.ok("locked memory", format!("{limit}; there is no RDMA device to need more"));
        }
        Some(limit) if limit.0 < LOW_MEMLOCK => {
            let detail = format!("limited to {limit}, too little for RDMA on {rdma}");
            found.warn("locked memory", detail, MEMLOCK_REMEDY);
        }
        Some(limit) => found.ok("locked memory", limit),
    }

    let (gpus, present) = (facts.gpus(), facts.gpus_under(|_| None));
    match facts.var_or_empty("CUDA_VISIBLE_DEVICES") {
        Some(list) if gpus > present => found.warn(
            "gpus",
            format!("CUDA_VISIBLE_DEVICES={list} names {gpus}, but the container has {present}"),
            "unset it, or give the container the GPUs that it names",
        ),
        None if gpus == 0 && facts.exists("/proc/driver/nvidia") => found.warn(
            "gpus",
            "the host has an NVIDIA driver, but the container has no GPU",
            "use `docker run --gpus all`, or request `nvidia.com/gpu` in the pod",
        ),
        _ if job.me().role.trains() && job.ranks.count < gpus => found.warn(
            "gpus",
            format!("{gpus} visible, for {} ranks", job.ranks.count),
            "unless one process drives them all, use --nproc-per-node gpu",
        ),
        _ if facts.neuron_cores() > 0 => {
            found.ok("gpus", format!("{gpus} visible; {} Neuron cores", facts.neuron_cores()))
        }
        _ => found.ok("gpus", format!("{gpus} visible")),
    }
}
