//! The container's share of the machine.

use bytesize::ByteSize;

use super::{Findings, Verdict};
use crate::job::plan::Job;
use crate::os::host::shortages::{LOW_MEMLOCK, MEMLOCK_REMEDY, SHM_REMEDY, SMALL_SHM};

pub fn check(job: &Job, found: &mut Findings) {
    let facts = &job.facts;
    let memory = facts
        .memory_limit()
        .map_or("no memory limit".into(), |bytes| format!("a memory limit of {}", ByteSize(bytes)));
    found.ok(
        "cpu, memory",
        format!("{} of {} CPUs usable; {memory}", facts.cpus(), facts.host_cpus()),
    );

    match facts.shm_bytes() {
        Some(size) if size >= SMALL_SHM => found.ok("/dev/shm", ByteSize(size)),
        size => {
            let state = size
                .map_or("it is missing".into(), |size| format!("it holds only {}", ByteSize(size)));
            let detail = format!("{state}; NCCL, MPI and data loaders share memory through it");
            found.add(Verdict::Warning, "/dev/shm", detail, SHM_REMEDY);
        }
    }

    let rdma = facts.rdma_devices();
    match facts.memlock_bytes() {
        None => found.ok("locked memory", "no limit"),
        Some(limit) if limit < LOW_MEMLOCK && !rdma.is_empty() => {
            let detail = format!(
                "limited to {}, too little for RDMA on {}",
                ByteSize(limit),
                rdma.join(", ")
            );
            found.add(Verdict::Warning, "locked memory", detail, MEMLOCK_REMEDY);
        }
        Some(limit) if rdma.is_empty() => found.ok(
            "locked memory",
            format!("{}; there is no RDMA device to need more", ByteSize(limit)),
        ),
        Some(limit) => found.ok("locked memory", ByteSize(limit)),
    }

    let (gpus, present) = (facts.gpus(), facts.gpus_under(|_| None));
    match facts.var_or_empty("CUDA_VISIBLE_DEVICES") {
        Some(list) if gpus > present => found.add(
            Verdict::Warning,
            "gpus",
            format!("CUDA_VISIBLE_DEVICES={list} names {gpus}, but the container has {present}"),
            "unset it, or give the container the GPUs that it names",
        ),
        None if gpus == 0 && facts.exists("/proc/driver/nvidia") => found.add(
            Verdict::Warning,
            "gpus",
            "the host has an NVIDIA driver, but the container has no GPU",
            "use `docker run --gpus all`, or request `nvidia.com/gpu` in the pod",
        ),
        _ if job.me().role.trains() && job.procs < gpus => found.add(
            Verdict::Warning,
            "gpus",
            format!("{gpus} visible, for {} ranks", job.procs),
            "unless one process drives them all, use --nproc-per-node gpu",
        ),
        _ if facts.neuron_cores() > 0 => {
            found.ok("gpus", format!("{gpus} visible; {} Neuron cores", facts.neuron_cores()))
        }
        _ => found.ok("gpus", format!("{gpus} visible")),
    }
}
