//! What a signal from outside means.

use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

use crate::os::init::is_stop;

/// Tools such as `timeout` signal a process and then its group, and mean one signal.
const ECHO_WINDOW: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Meaning {
    /// Stop the job.
    Stop,
    /// Ctrl-C for the second time: end the grace period.
    Insist,
    /// Pass it on to every rank of the job.
    Warn,
    /// Pass it on to every process, as an init does.
    Forward,
    /// Pass it on to the lone command, or to those of its processes that handle it.
    Notify,
    Nothing,
}

pub struct Situation {
    /// The job is one command, and it has been started.
    pub lone: bool,
    /// A command that a signal ends must not be restarted, or pass for one that has saved.
    pub needs_every_stop: bool,
    pub since_stop: Option<Duration>,
}

pub fn meaning(signal: Signal, situation: &Situation) -> Meaning {
    let Situation { lone, needs_every_stop, since_stop } = *situation;
    let already_stopped = since_stop.is_some();
    match signal {
        SIGTERM if !already_stopped => Meaning::Stop,
        // A lone command may take these for an interrupt or a reload, and carry on.
        _ if is_stop(signal) && lone && (already_stopped || !needs_every_stop) => Meaning::Forward,
        _ if is_stop(signal) && !already_stopped => Meaning::Stop,
        SIGINT if since_stop > Some(ECHO_WINDOW) => Meaning::Insist,
        _ if lone => Meaning::Notify,
        SIGUSR1 | SIGUSR2 => Meaning::Warn,
        _ => Meaning::Nothing,
    }
}
