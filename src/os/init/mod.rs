//! PID 1, or a subreaper when not: reaps orphans and relays signals to the supervisor, its child.
//!
//! The supervisor takes signals only from the relay, so one sent to the whole process group counts
//! once, and the end of the relay tells it that init was killed.

mod apart;
mod memory;
mod notes;
pub mod open_files;
mod relay;
pub mod tree;

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, fork};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::{Cause, Origin};

pub use self::apart::{Chore, apart};
pub use self::memory::release_code;
use self::notes::Notes;
pub use self::notes::{announce_exit, remove_if_killed};
pub use self::relay::{Received, Relay, is_stop};
use self::tree::Family;
use crate::base::outcome::Exit;

const RELAYED: [Signal; 8] = [
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGWINCH,
];

/// A process stuck in the kernel outlasts SIGKILL, and must not keep the container up.
const SWEEP_DEADLINE: Duration = Duration::from_secs(2);

/// A supervisor that outlives its announced exit by this long is stuck on a hung volume.
const EXIT_DEADLINE: Duration = Duration::from_millis(100);

/// When PID 1 exits the kernel kills everything, a `tee` with our last lines included.
const LOG_READER_DEADLINE: Duration = Duration::from_millis(250);

/// Keeps signals pending until there is a handler: PID 1 would drop them, and others die of them.
pub fn hold_signals() {
    // Changing the mask fails only for an invalid request.
    let _ = SigSet::from_iter(RELAYED).thread_block();
}

pub fn release_signals() {
    let _ = SigSet::from_iter(RELAYED.into_iter().chain([Signal::SIGCHLD])).thread_unblock();
}

/// What init does when the supervisor is killed, besides ending the job and removing its folders.
pub struct IfKilled<'a> {
    /// The supervisor's children are copies of trainit, which have folders of their own.
    pub has_copies: bool,
    pub last_words: &'a dyn Fn(Exit) -> Vec<Chore<'a>>,
}

/// Runs `supervisor` in a child process and returns its exit code once no descendant is left.
/// It gets the arguments for `Relay::new`. No thread may have been started yet.
pub fn run(
    supervisor: impl FnOnce(PipeReader, Family) -> u8,
    if_killed: &IfKilled,
) -> io::Result<u8> {
    // Without it (Linux before 3.4) orphans go to the real init, which reaps them too.
    let _ = nix::sys::prctl::set_child_subreaper(true);
    let wanted = RELAYED.into_iter().filter(|&signal| signal != Signal::SIGHUP || !under_nohup());
    let mut signals = SignalsInfo::<WithOrigin>::new(
        wanted.chain([Signal::SIGCHLD]).map(|signal| signal as i32),
    )?;
    let (reader, mut writer) = io::pipe()?;
    let (mut notes, to_init) = Notes::new()?;
    release_signals();
    // What came during start-up is in the pipe before the supervisor can start anything.
    signals.pending().for_each(|origin| pass_on(&origin, &mut writer));

    let family = Family::of_this_process();
    // SAFETY: the process has one thread, so the child inherits no lock that another thread holds.
    match unsafe { fork() }? {
        ForkResult::Child => {
            // The handlers stay and now do nothing; unlike an ignored signal, exec resets them.
            drop((signals, writer, notes));
            notes::send_over(to_init);
            std::process::exit(supervisor(reader, family).into())
        }
        ForkResult::Parent { child } => {
            drop((reader, to_init));
            release_code();
            let exit = loop {
                signals.wait().for_each(|origin| pass_on(&origin, &mut writer));
                let reaped = reap(child);
                notes.read();
                match (notes.exit_code, reaped) {
                    (Some(code), _) => break Exit::Code(code),
                    (None, Reaped::Watched(exit)) => break exit,
                    _ => {}
                }
            };
            let was_killed = matches!(exit, Exit::Signal(_));
            if was_killed && if_killed.has_copies {
                end_copies(child, &family);
            }
            sweep(child, &family, notes.exit_code.is_some());
            if was_killed {
                // The supervisor may have removed one already.
                let remove = |folder| -> Chore { Box::new(|| _ = std::fs::remove_dir_all(folder)) };
                apart(notes.folders.into_iter().map(remove).chain((if_killed.last_words)(exit)));
            }
            let_log_readers_finish(child, &family);
            Ok(exit.code())
        }
    }
}

fn under_nohup() -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}

fn pass_on(origin: &Origin, relay: &mut PipeWriter) {
    if origin.signal != libc::SIGCHLD {
        // A terminal sends these to its whole foreground group, but a hang-up to one process.
        let typed = origin.cause == Cause::Kernel
            && matches!(origin.signal, libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH);
        // The write fails only when the supervisor has ended, which the next reap finds.
        let _ = relay.write_all(&[origin.signal as u8, typed.into()]);
    }
}

enum Reaped {
    Watched(Exit),
    SomeLeft,
    NoneLeft,
}

fn reap(watched: Pid) -> Reaped {
    loop {
        let mut status = 0;
        // SAFETY: `status` outlives the call. nix's wrapper cannot report real-time signals.
        match Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) }) {
            Ok(0) => return Reaped::SomeLeft,
            Ok(pid) if pid != watched.as_raw() => {}
            Ok(_) => return Reaped::Watched(ExitStatus::from_raw(status).into()),
            Err(Errno::EINTR) => {}
            Err(_) => return Reaped::NoneLeft,
        }
    }
}

fn reap_until(supervisor: Pid, limit: Duration, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + limit;
    while !matches!(reap(supervisor), Reaped::NoneLeft) && Instant::now() < deadline && !is_done() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Kills only each copy's init. That copy's supervisor then ends its ranks and cleans up.
fn end_copies(supervisor: Pid, family: &Family) {
    let members = family.members();
    let inits = members.iter().filter(|process| process.parent == Pid::this());
    inits.for_each(|init| init.signal(Signal::SIGKILL));
    reap_until(supervisor, SWEEP_DEADLINE, || family.members().is_empty());
}

/// Kills and reaps whatever the supervisor left, which is everything if it was killed itself.
fn sweep(supervisor: Pid, family: &Family, may_be_stuck: bool) {
    let started = Instant::now();
    reap_until(supervisor, SWEEP_DEADLINE, || {
        let members = family.members();
        members.iter().for_each(|process| process.signal(Signal::SIGKILL));
        let is_stuck = may_be_stuck && started.elapsed() > EXIT_DEADLINE;
        (members.is_empty() && family.has_bystanders())
            || (is_stuck && members.iter().all(|process| process.pid == supervisor))
    });
}

fn let_log_readers_finish(supervisor: Pid, family: &Family) {
    if family.has_bystanders() && std::process::id() == 1 {
        // They are not used again, and a failure only means that a reader waits in vain.
        let _ = (nix::unistd::close(libc::STDOUT_FILENO), nix::unistd::close(libc::STDERR_FILENO));
        reap_until(supervisor, LOG_READER_DEADLINE, || false);
    }
}
