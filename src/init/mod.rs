//! PID 1, or a subreaper when not: reaps orphans and relays signals to the supervisor, its child.
//!
//! The supervisor takes signals only from the relay, so one sent to the whole process group counts
//! once, and the end of the relay tells it that init was killed.

mod memory;
mod relay;
pub mod tree;

use std::io::{self, PipeReader, PipeWriter, Write};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, fork};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::{Cause, Origin};

pub use self::memory::release_code;
pub use self::relay::{Received, Relay, is_stop};
use self::tree::Family;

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

/// Runs `supervisor` in a child process and returns its exit code once no descendant is left.
/// It gets the makings of a `Relay`. No thread may have been started yet.
pub fn run(supervisor: impl FnOnce(PipeReader, Family) -> u8) -> io::Result<u8> {
    // Without it (Linux before 3.4) orphans go to the real init, which reaps them too.
    let _ = nix::sys::prctl::set_child_subreaper(true);
    let wanted = RELAYED.into_iter().filter(|&signal| signal != Signal::SIGHUP || !under_nohup());
    let mut signals = SignalsInfo::<WithOrigin>::new(
        wanted.chain([Signal::SIGCHLD]).map(|signal| signal as i32),
    )?;
    let (reader, mut writer) = io::pipe()?;
    release_signals();
    // What came during start-up is in the pipe before the supervisor can start anything.
    signals.pending().for_each(|origin| pass_on(&origin, &mut writer));

    let family = Family::of_this_process();
    // SAFETY: the process has one thread, so the child inherits no lock that another thread holds.
    match unsafe { fork() }? {
        ForkResult::Child => {
            // The handlers stay and now do nothing; unlike an ignored signal, exec resets them.
            drop((signals, writer));
            std::process::exit(supervisor(reader, family).into())
        }
        ForkResult::Parent { child } => {
            drop(reader);
            release_code();
            let code = loop {
                signals.wait().for_each(|origin| pass_on(&origin, &mut writer));
                if let Reaped::Watched(code) = reap(child) {
                    break code;
                }
            };
            sweep(child, &family);
            Ok(code)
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
    Watched(u8),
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
            Ok(_) if libc::WIFSIGNALED(status) => {
                return Reaped::Watched(128 | libc::WTERMSIG(status) as u8);
            }
            Ok(_) => return Reaped::Watched(libc::WEXITSTATUS(status) as u8),
            Err(Errno::EINTR) => {}
            Err(_) => return Reaped::NoneLeft,
        }
    }
}

/// Kills and reaps whatever the supervisor left, which is everything if it was killed itself.
fn sweep(supervisor: Pid, family: &Family) {
    let reap_until = |limit, is_done: &dyn Fn() -> bool| {
        let deadline = Instant::now() + limit;
        while !matches!(reap(supervisor), Reaped::NoneLeft)
            && Instant::now() < deadline
            && !is_done()
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    reap_until(SWEEP_DEADLINE, &|| {
        let members = family.members();
        members.iter().for_each(|process| process.signal(Signal::SIGKILL));
        members.is_empty() && family.has_bystanders()
    });
    if family.has_bystanders() && std::process::id() == 1 {
        // They are not used again, and a failure only means that a reader waits in vain.
        let _ = (nix::unistd::close(libc::STDOUT_FILENO), nix::unistd::close(libc::STDERR_FILENO));
        reap_until(LOG_READER_DEADLINE, &|| false);
    }
}
