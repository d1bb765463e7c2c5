//! Work that may hang, for a process that has no threads and must be able to exit.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

/// Ample for a few calls to a volume that works.
const DEADLINE: Duration = Duration::from_secs(2);

pub type Chore<'a> = Box<dyn FnOnce() + 'a>;

/// Does each chore in a process of its own, and kills those that take too long.
/// No thread may have been started yet.
pub fn apart<'a>(chores: impl IntoIterator<Item = Chore<'a>>) {
    let mut children = Vec::new();
    for chore in chores {
        // SAFETY: the process has one thread, so the child inherits no lock that another holds.
        match unsafe { fork() } {
            Ok(ForkResult::Parent { child }) => children.push(child),
            Ok(ForkResult::Child) => {
                chore();
                signal_hook::low_level::exit(0)
            }
            // Without a process for it, risking a hang is better than leaving it undone.
            Err(_) => chore(),
        }
    }
    let started = Instant::now();
    while !children.is_empty() && started.elapsed() < DEADLINE {
        std::thread::sleep((started.elapsed() / 4).max(Duration::from_micros(100)));
        children.retain(|&child| {
            waitpid(child, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
        });
    }
    // One may have just ended.
    children.into_iter().for_each(|child| _ = kill(child, Signal::SIGKILL));
}
