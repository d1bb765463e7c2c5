//! What a process is, as far as `/proc` tells.

use std::path::Path;

use nix::sys::signal::Signal::{self, SIGBUS, SIGFPE, SIGINT, SIGQUIT, SIGSEGV, SIGTERM};

use crate::base::shell;
use crate::job::programs::{self, Call, REMOTE_SHELL};
use crate::os::init::tree::Entry;

/// They carry a launcher's commands to other nodes, and its ranks' output back.
const REMOTE_SHELLS: &[&str] = &["ssh", "sshd", "sshd-auth", "sshd-session", "pdsh", REMOTE_SHELL];

pub fn is_launcher(entry: &Entry) -> bool {
    let arguments = entry.arguments();
    programs::is_daemon(&entry.name, &arguments) || Call::running(&arguments).is_some()
}

/// `conda run` holds its command's output back, and drops it when it is signalled.
pub fn is_conda_run(entry: &Entry) -> bool {
    let is_call = |pair: &[String]| Path::new(&pair[0]).ends_with("conda") && pair[1] == "run";
    entry.arguments().windows(2).take(3).any(is_call)
}

pub fn is_remote_shell(entry: &Entry) -> bool {
    REMOTE_SHELLS.contains(&entry.name.as_str())
}

pub fn is_shell(entry: &Entry) -> bool {
    // The kernel names a script after its file, and a login shell's first word starts with a dash.
    program(entry).is_some_and(|program| shell::is_shell(program.trim_start_matches('-')))
}

pub fn program(entry: &Entry) -> Option<String> {
    Some(Path::new(entry.arguments().first()?).file_name()?.to_str()?.to_owned())
}

/// A shell runs no trap until such a child has ended. bash's `(…) &` looks the same.
pub fn is_in_foreground(child: &Entry, shell: &Entry) -> bool {
    // A background job starts with SIGINT and SIGQUIT ignored. Programs often catch SIGINT again,
    // and bash always ignores SIGQUIT.
    let is_ignoring = child.ignores(SIGINT) || child.ignores(SIGQUIT) && !is_shell(child);
    // A shell with job control ignores SIGTSTP. Its jobs ignore neither, and have their own groups.
    !is_ignoring && (child.group == shell.group || !shell.ignores(Signal::SIGTSTP))
}

/// PyTorch raises an exception in a rank whose loader process dies, which would end its checkpoint.
pub fn is_data_loader(entry: &Entry, parent: Option<&Entry>) -> bool {
    // Before version 2.4 a loader has no name of its own, but has these handlers.
    let guards = |process: &Entry| {
        [SIGBUS, SIGSEGV, SIGFPE, SIGTERM].iter().all(|&signal| process.handles(signal))
    };
    entry.name == "pt_data_worker"
        || parent.is_some_and(|parent| {
            guards(entry) && !guards(parent) && entry.arguments() == parent.arguments()
        })
}

/// A rank of `torch.multiprocessing.spawn`, which the kernel interrupts when its parent dies.
pub fn is_spawned_rank(entry: &Entry, parent: &Entry) -> bool {
    catches(entry, SIGTERM)
        && !parent.handles(SIGTERM)
        && entry.arguments().last().is_some_and(|word| word == "--multiprocessing-fork")
        && parent.has_loaded("libtorch")
}

/// Whether `parent` gave it a rank of its own.
pub fn is_further_rank(entry: &Entry, parent: &Entry) -> bool {
    ["LOCAL_RANK", "RANK"].iter().any(|name| has_own(name, entry, parent))
}

/// Lightning sets the first variable on import, and unlike other launchers it sets no `RANK`.
pub fn is_lightning_rank(entry: &Entry, parent: &Entry) -> bool {
    entry.variable("PYTORCH_NVML_BASED_CUDA_CHECK").is_some()
        && entry.variable("NODE_RANK").is_some()
        && has_own("LOCAL_RANK", entry, parent)
        && !has_own("RANK", entry, parent)
}

fn has_own(variable: &str, entry: &Entry, parent: &Entry) -> bool {
    entry.variable(variable).is_some_and(|value| Some(value) != parent.variable(variable))
}

/// The signal that stops it: SIGTERM stands in for one that it ignores.
pub fn effective_signal(entry: &Entry, signal: Signal) -> Signal {
    if entry.ignores(signal) { SIGTERM } else { signal }
}

/// Whether it would act on the signal, and not just die of it.
pub fn catches(entry: &Entry, signal: Signal) -> bool {
    entry.handles(effective_signal(entry, signal)) || waits_for(entry, signal)
}

/// Whether it takes the signal with `sigwait` or a signalfd, as tini does, and needs no handler.
pub fn waits_for(entry: &Entry, signal: Signal) -> bool {
    // A shell blocks it around every fork. A thread that is in `sigwait` shows it as unblocked.
    entry.blocks(effective_signal(entry, signal)) && !is_shell(entry)
        || entry.waiting_in().is_some_and(|function| function.contains("sigtimedwait"))
}

pub fn is_waiting_for_a_child(entry: &Entry) -> bool {
    // The second is how dash waits for its background jobs.
    let is_wait = |function: String| {
        function.starts_with("do_wait") || function.contains("sigsuspend") && is_shell(entry)
    };
    entry.waiting_in().is_some_and(is_wait)
}

/// Python's helper for shared memory, which ignores a stop and ends when its parent does.
pub fn is_resource_tracker(entry: &Entry) -> bool {
    entry.arguments().iter().any(|word| word.starts_with("from multiprocessing.resource_tracker"))
}
