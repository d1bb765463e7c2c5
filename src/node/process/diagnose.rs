//! Says whether a shortage of memory, shared memory or disk was behind a process's death.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;

use crate::base::outcome::{Exit, Failure};
use crate::job::plan::Job;
use crate::node::logs::volume::Task;
use crate::os::host::Facts;
use crate::os::host::shortages::{MEMLOCK_REMEDY, SHM_REMEDY, SMALL_SHM, Space};

/// A volume that is slower than this is not asked whether it is full.
const DISK_DEADLINE: Duration = Duration::from_millis(250);

pub const MEMORY_REMEDY: &str =
    "raise the memory limit, or use smaller batches or fewer loader workers";

pub struct Resources {
    job: Arc<Job>,
    oom_kills: Option<u64>,
    dirs: [PathBuf; 2],
}

impl Resources {
    pub fn before_start(job: Arc<Job>, dir: Option<&Path>) -> Self {
        let dirs =
            [dir.unwrap_or(".".as_ref()).into(), job.facts.var("TMPDIR").unwrap_or("/tmp").into()];
        Self { oom_kills: job.facts.oom_kills(), dirs, job }
    }

    pub async fn explain(&self, exit: Exit, failure: &mut Failure) {
        let dirs = self.dirs.clone();
        let is_full = |dir: &PathBuf| Space::of(dir).is_some_and(|space| space.is_full());
        let full = Task::start(move || dirs.into_iter().find(is_full)).within(DISK_DEADLINE).await;
        let found = (self.out_of_memory(exit))
            .or_else(|| small_shm(exit, failure))
            .or_else(|| full_disk(full.ok().flatten(), failure))
            .or_else(|| locked_memory(self.job.facts.memlock_bytes()?, failure));
        if let Some((finding, remedy)) = found {
            failure.summary = format!("{}: {finding}", failure.summary);
            failure.hint = Some(remedy.to_owned());
        }
    }

    /// Any exit counts, as the kernel may have killed a data loader or the child of a shell.
    fn out_of_memory(&self, exit: Exit) -> Option<(String, &'static str)> {
        if self.job.facts.oom_kills()? <= self.oom_kills? {
            return None;
        }
        let was_killed = exit.code() == Exit::Signal(libc::SIGKILL as u8).code();
        let victim =
            if was_killed { "" } else { ", and the kernel killed one of the job's processes" };
        Some((memory_shortage(&self.job.facts) + victim, MEMORY_REMEDY))
    }
}

fn full_disk(full: Option<PathBuf>, failure: &Failure) -> Option<(String, &'static str)> {
    let signs = ["no space left on device", "disk quota exceeded"];
    let finding = match full.map(|dir| std::path::absolute(&dir).unwrap_or(dir)) {
        Some(dir) => format!("the disk that holds {} is full", dir.display()),
        None => mentions(failure, &signs).then(|| "a disk is full".to_owned())?,
    };
    Some((finding, "free some space, or write to a larger volume"))
}

pub fn memory_shortage(facts: &Facts) -> String {
    facts.memory_limit().map_or_else(
        || "the machine ran out of memory".to_owned(),
        |limit| format!("out of memory: the memory limit of {} was reached", ByteSize(limit)),
    )
}

fn small_shm(exit: Exit, failure: &Failure) -> Option<(String, &'static str)> {
    let shm = Space::of("/dev/shm".as_ref())?;
    let signs = ["/dev/shm", "shared memory", "bus error", "</torch_"];
    let suspected =
        exit.code() == Exit::Signal(libc::SIGBUS as u8).code() || mentions(failure, &signs);
    let size = ByteSize(shm.total);
    let finding = match shm.is_full() {
        true => format!("/dev/shm, which holds {size}, is full"),
        false => format!("/dev/shm holds only {size}, which is the likely cause"),
    };
    (shm.is_full() || (suspected && shm.total < SMALL_SHM)).then_some((finding, SHM_REMEDY))
}

fn locked_memory(limit: u64, failure: &Failure) -> Option<(String, &'static str)> {
    let signs = ["ibv_reg_mr", "ibv_create_cq", "ibv_create_qp", "memlock", "locked memory"];
    let finding = format!("locked memory is limited to {}, too little for RDMA", ByteSize(limit));
    mentions(failure, &signs).then_some((finding, MEMLOCK_REMEDY))
}

/// Whether a rank's last words are those of Gloo, NCCL, torch's store or MPI about a vanished peer.
pub fn lost_a_peer(failure: &Failure) -> bool {
    const SIGNS: [&str; 6] = [
        "connection reset by peer",
        "connection closed by peer",
        "connection closed by remote peer",
        "remote process exited",
        "connection was likely closed",
        "socket closed",
    ];
    mentions(failure, &SIGNS)
}

fn mentions(failure: &Failure, signs: &[&str]) -> bool {
    let said = failure.stderr_tail.join("\n").to_lowercase();
    signs.iter().any(|sign| said.contains(sign))
}
