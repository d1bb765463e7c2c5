//! Finds what has to outlive a saver: whatever carries its output, watches its exit, or serves it.

use std::collections::HashMap;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::kinds;
use super::scan::Scan;
use super::state::{Relay, States};
use super::streams::Channel;
use crate::os::init::tree::Entry;

/// A process whose relays are sought.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub entry: &'a Entry,
    /// It will go on after the signal. Otherwise only its log is worth waiting for.
    pub may_save: bool,
}

/// The relays of `writers`, and theirs in turn.
pub fn find<'a>(
    mut writers: Vec<Writer<'a>>,
    scan: &'a Scan,
    states: &States,
) -> HashMap<Pid, Relay> {
    let mut readers: HashMap<&Channel, Vec<&Entry>> = HashMap::new();
    for reader in scan.workers() {
        for channel in states[reader].streams.reads.keys() {
            readers.entry(channel).or_default().push(reader);
        }
    }
    let mut found = HashMap::new();
    // Savers go to the end, so that they are popped first.
    writers.sort_by_key(|writer| writer.may_save);
    // The flag says that all of the writer's output is a log.
    let mut queue: Vec<_> = writers.into_iter().map(|writer| (writer, false)).collect();
    while let Some((writer, passes_on_log)) = queue.pop() {
        let streams = &states[writer.entry].streams;
        let mut relays = Vec::new();
        for channel in streams.outputs().chain(&streams.written_pipes) {
            // Nobody feeds a rank its data through stderr.
            let is_log = streams.stderr.as_ref() == Some(channel)
                || passes_on_log && streams.stdout.as_ref() == Some(channel);
            for &reader in readers.get(channel).into_iter().flatten() {
                let link = Link { writer, reader, channel, is_log };
                relays.extend(link.relay(scan, states).map(|relay| (reader, relay, is_log)));
            }
        }
        if writer.may_save {
            let callers = watchers_of_exit(writer.entry, scan, states);
            relays.extend(callers.map(|caller| (caller, Relay::Caller, false)));
        }
        for (entry, relay, is_log) in relays {
            let before = found.get(&entry.pid).copied();
            found.insert(entry.pid, before.map_or(relay, |before: Relay| before.max(relay)));
            queue.extend(before.is_none().then_some((Writer { entry, ..writer }, is_log)));
        }
    }
    found
}

/// The daemons and mounts that any of `savers` may be using.
pub fn services<'a>(savers: &[&Entry], scan: &'a Scan, states: &States) -> Vec<&'a Entry> {
    let mut services: Vec<_> = scan.workers().filter(|entry| states[entry].is_service).collect();
    if !services.is_empty() {
        let users =
            savers.iter().filter(|&&it| !states[it].is_service && !states[it].is_only_waiting());
        let programs: Vec<_> = users.map(|user| kinds::program(user)).collect();
        // A daemon that runs the same program may be another rank.
        services.retain(|&it| {
            !programs.is_empty()
                && (states[it].streams.serves_files || !programs.contains(&kinds::program(it)))
        });
    }
    services
}

/// A channel from one process to another.
struct Link<'a> {
    writer: Writer<'a>,
    reader: &'a Entry,
    channel: &'a Channel,
    is_log: bool,
}

impl Link<'_> {
    /// None for a reader that may be a rank, taking data from a child or from a pipe before it.
    fn relay(&self, scan: &Scan, states: &States) -> Option<Relay> {
        let Self { writer, reader, channel, is_log } = *self;
        let (from, to) = (&states[writer.entry], &states[reader]);
        let (is_above, on_stdin) =
            (scan.is_above(reader, writer.entry), to.streams.has_as_stdin(channel));
        // A handler for SIGINT alone is no sign of a rank, as every Python program has one.
        let is_behind_a_rank =
            || !is_above && from.has_own_handler() && !kinds::is_shell(writer.entry);
        let is_passive = !to.catches
            || !kinds::catches(reader, Signal::SIGTERM) && is_log
            || !to.has_own_handler() && is_behind_a_rank()
            || kinds::is_conda_run(reader);
        let carries = if reader.pid == writer.entry.pid {
            false
        } else if !from.streams.outputs().any(|output| output == channel) {
            // As in `--log >(gzip)`. A child is left to `handlers`, as it may be a rank being fed.
            writer.may_save && is_passive && on_stdin && !scan.is_above(writer.entry, reader)
        } else if is_above {
            // A child that only ignores the signal may be waiting for its reader to go.
            let is_ignoring = !from.catches && writer.entry.ignores(Signal::SIGTERM);
            // No rank takes its data this way, so the handlers of `script` or Node.js do not count.
            let is_callers = channel.is_terminal() || channel.is_socket();
            writer.may_save && (is_callers || is_passive && (is_log || !is_ignoring))
        } else {
            is_passive && (writer.may_save || is_log)
                || is_log && (on_stdin || channel.is_terminal())
        };
        carries.then_some(match (is_above, on_stdin && channel.is_pipe()) {
            (true, _) => Relay::Caller,
            (false, false) => Relay::Follower,
            (false, true) => Relay::Filter,
        })
    }
}

/// A launcher kills every rank when the wrapper script of one dies, and a terminal hangs up on
/// its processes when their leader does.
fn watchers_of_exit<'a>(
    entry: &'a Entry,
    scan: &'a Scan,
    states: &States,
) -> impl Iterator<Item = &'a Entry> {
    scan.ancestors(entry).filter(move |ancestor| {
        let catches = states[ancestor].catches;
        scan.is_launcher(ancestor)
            || entry.terminal_leader == Some(ancestor.pid)
                && (!catches || kinds::is_shell(ancestor))
            || !catches && scan.ancestors(ancestor).any(|above| scan.is_launcher(above))
    })
}
