//! Who has to outlive a process that is saving: whatever carries its output, watches its exit, or
//! serves it.

use std::collections::HashMap;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::kinds;
use super::notes::Notes;
use super::streams::Channel;
use super::survey::Survey;
use crate::os::init::tree::Entry;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relay {
    /// It started the process, and may go on to other work when that ends.
    Runner,
    /// It reads a file or the like, and may never see an end.
    Follower,
    /// It reads a pipe on its stdin, and so ends by itself.
    Filter,
}

impl Relay {
    /// How long it has to end by itself once it is no longer needed.
    pub fn patience(self) -> Duration {
        Duration::from_secs(if self == Self::Filter { 5 } else { 1 })
    }
}

/// A process whose relays are sought.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub entry: &'a Entry,
    /// It will go on after the signal. Otherwise only its log is worth waiting for.
    pub lasts: bool,
}

/// The relays of `writers`, and theirs in turn.
pub fn find<'a>(
    mut writers: Vec<Writer<'a>>,
    survey: &'a Survey,
    notes: &Notes,
) -> HashMap<Pid, Relay> {
    let mut readers: HashMap<&Channel, Vec<&Entry>> = HashMap::new();
    for reader in survey.workers() {
        for channel in notes[reader].streams.reads.keys() {
            readers.entry(channel).or_default().push(reader);
        }
    }
    let mut found = HashMap::new();
    // Those that last are followed first.
    writers.sort_by_key(|writer| writer.lasts);
    // The flag says that all of the writer's output is a log.
    let mut queue: Vec<_> = writers.into_iter().map(|writer| (writer, false)).collect();
    while let Some((writer, passes_on_log)) = queue.pop() {
        let streams = &notes[writer.entry].streams;
        let mut relays = Vec::new();
        for channel in streams.outputs().chain(&streams.written_pipes) {
            // Nobody feeds a rank its data through stderr.
            let is_log = streams.stderr.as_ref() == Some(channel)
                || passes_on_log && streams.stdout.as_ref() == Some(channel);
            for &reader in readers.get(channel).into_iter().flatten() {
                let link = Link { writer, reader, channel, is_log };
                relays.extend(link.relay(survey, notes).map(|relay| (reader, relay, is_log)));
            }
        }
        if writer.lasts {
            let runners = watchers_of_exit(writer.entry, survey, notes);
            relays.extend(runners.map(|runner| (runner, Relay::Runner, false)));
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
pub fn services<'a>(savers: &[&Entry], survey: &'a Survey, notes: &Notes) -> Vec<&'a Entry> {
    let mut services: Vec<_> = survey.workers().filter(|entry| notes[entry].is_service).collect();
    if !services.is_empty() {
        let users =
            savers.iter().filter(|&&it| !notes[it].is_service && !notes[it].is_only_waiting());
        let programs: Vec<_> = users.map(|user| kinds::program(user)).collect();
        // A daemon that runs the same program may be another rank.
        services.retain(|&it| {
            !programs.is_empty()
                && (notes[it].streams.serves_files || !programs.contains(&kinds::program(it)))
        });
    }
    services
}

struct Link<'a> {
    writer: Writer<'a>,
    reader: &'a Entry,
    channel: &'a Channel,
    is_log: bool,
}

impl Link<'_> {
    /// None for a reader that may be a rank, taking data from a child or from a pipe before it.
    fn relay(&self, survey: &Survey, notes: &Notes) -> Option<Relay> {
        let Self { writer, reader, channel, is_log } = *self;
        let (from, to) = (&notes[writer.entry], &notes[reader]);
        let (is_above, on_stdin) =
            (survey.is_above(reader, writer.entry), to.streams.has_as_stdin(channel));
        // Every Python program catches SIGINT, which so says little about it.
        let is_behind_a_rank =
            || !is_above && from.has_own_handler() && !kinds::is_shell(writer.entry);
        let is_passive = !to.catches
            || !kinds::catches(reader, Signal::SIGTERM) && is_log
            || !to.has_own_handler() && is_behind_a_rank()
            || kinds::is_conda_run(reader);
        let carries = if reader.pid == writer.entry.pid {
            false
        } else if !from.streams.outputs().any(|output| output == channel) {
            // As in `--log >(gzip)`. But a parent may be feeding a rank, and `holds` sees to helpers.
            writer.lasts && is_passive && on_stdin && !survey.is_above(writer.entry, reader)
        } else if is_above {
            // A child that only ignores the signal may be waiting for its reader to go.
            let is_deaf = !from.catches && writer.entry.ignores(Signal::SIGTERM);
            // A rank takes its data through neither, and `script` and Node.js always have handlers.
            let is_runners = channel.is_terminal() || channel.is_socket();
            writer.lasts && (is_runners || is_passive && (is_log || !is_deaf))
        } else {
            is_passive && (writer.lasts || is_log) || is_log && (on_stdin || channel.is_terminal())
        };
        carries.then_some(match (is_above, on_stdin && channel.is_pipe()) {
            (true, _) => Relay::Runner,
            (false, false) => Relay::Follower,
            (false, true) => Relay::Filter,
        })
    }
}

/// A launcher kills every rank when the wrapper script of one dies, and a terminal hangs up on
/// its processes when their leader does.
fn watchers_of_exit<'a>(
    entry: &'a Entry,
    survey: &'a Survey,
    notes: &Notes,
) -> impl Iterator<Item = &'a Entry> {
    survey.ancestors(entry).filter(move |elder| {
        let catches = notes[elder].catches;
        survey.is_launcher(elder)
            || entry.terminal_leader == Some(elder.pid) && (!catches || kinds::is_shell(elder))
            || !catches && survey.ancestors(elder).any(|above| survey.is_launcher(above))
    })
}
