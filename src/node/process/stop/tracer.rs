//! Sees whether a process gets the signal from above, so that it never gets it from both sides.
//!
//! Only a tracer is told of another process's signals. This one stops at nothing else, reads no
//! memory, and lets go as soon as it has its answer.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// Attaching waits only for a process that is in the middle of an `exec`.
const ATTACH_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// If the signal comes both from us and from above, the later one is dropped.
    Once,
    /// Every signal from above is dropped.
    Block,
}

#[derive(Clone)]
pub struct Tracer {
    process: Pid,
    signal: Signal,
    policy: Policy,
    /// Set by whoever is first: the thread when it sees the signal, or the stop before it sends it.
    claimed: Arc<AtomicBool>,
}

impl Tracer {
    /// None where tracing is not allowed. `process` must not be our own child, whose exit status
    /// the tracer would take.
    pub fn attach(process: Pid, signal: Signal, policy: Policy) -> Option<Self> {
        let handle = Self { process, signal, policy, claimed: Arc::default() };
        let tracer = handle.clone();
        let (attached, answer) = mpsc::sync_channel(0);
        // The thread ends with the process at the latest, and its end always lets the process go.
        let trace = move || {
            let is_attached = tracer.request(libc::PTRACE_SEIZE, 0);
            if attached.send(is_attached).is_ok() && is_attached {
                tracer.run();
            }
        };
        std::thread::Builder::new().name("tracer".into()).spawn(trace).ok()?;
        answer.recv_timeout(ATTACH_DEADLINE).ok()?.then_some(handle)
    }

    pub fn has_delivered(&self) -> bool {
        self.policy == Policy::Once && self.claimed.load(SeqCst)
    }

    pub fn has_blocked(&self) -> bool {
        self.policy == Policy::Block && self.claimed.load(SeqCst)
    }

    /// Whether it is still ours to send the signal.
    pub fn claim(&self) -> bool {
        self.policy == Policy::Block || !self.claimed.swap(true, SeqCst)
    }

    fn run(&self) {
        let mut first_was_ours = None;
        while let Some(status) = self.next_stop() {
            let signal = libc::WSTOPSIG(status);
            let (passed, is_done) = if status >> 16 != 0 {
                // Not a signal: it was resumed (SIGTRAP), or was suspended and must stay so.
                (0, signal != libc::SIGTRAP)
            } else if let Some(is_ours) = self.is_ours(signal) {
                self.judge(is_ours, &mut first_was_ours)
            } else {
                (signal, false)
            };
            // It fails only for a process that has been killed, which the next wait reports.
            let request = if is_done { libc::PTRACE_DETACH } else { libc::PTRACE_CONT };
            if self.request(request, passed) && is_done {
                return;
            }
        }
    }

    /// The signal to deliver, or 0, and whether to let go.
    fn judge(&self, is_ours: bool, first_was_ours: &mut Option<bool>) -> (i32, bool) {
        let (signal, was_claimed) = (self.signal as i32, self.claimed.swap(true, SeqCst));
        match (self.policy, *first_was_ours) {
            (Policy::Block, _) if is_ours => (signal, true),
            (Policy::Block, _) => (0, false),
            (Policy::Once, None) => {
                *first_was_ours = Some(is_ours);
                (signal, !was_claimed)
            }
            (Policy::Once, Some(first)) if first == is_ours => (signal, false),
            (Policy::Once, Some(_)) => (0, true),
        }
    }

    /// None for another signal, or one that the process sends itself. Any other sender counts as
    /// above it, since a trap may pass the signal on through `pkill` or `xargs kill`.
    fn is_ours(&self, signal: i32) -> Option<bool> {
        if signal != self.signal as i32 {
            return None;
        }
        // SAFETY: all zeroes is a valid `siginfo_t`, it outlives the call that fills it, and its
        // sender is a plain number whatever the signal's origin.
        let sender = Pid::from_raw(unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let pid = self.process.as_raw();
            libc::ptrace(libc::PTRACE_GETSIGINFO, pid, null_mut::<libc::c_void>(), &raw mut info);
            info.si_pid()
        });
        (sender != self.process).then_some(sender == Pid::this())
    }

    /// None once the process has ended. Its parent learns of that only after this wait.
    fn next_stop(&self) -> Option<i32> {
        let mut status = 0;
        loop {
            // SAFETY: `status` outlives the call. nix's wrapper cannot report real-time signals.
            let waited = unsafe { libc::waitpid(self.process.as_raw(), &mut status, libc::__WALL) };
            match Errno::result(waited) {
                Err(Errno::EINTR) => {}
                waited => return (waited.is_ok() && libc::WIFSTOPPED(status)).then_some(status),
            }
        }
    }

    fn request(&self, request: libc::c_uint, number: i32) -> bool {
        let (pid, unused) = (self.process.as_raw(), null_mut::<libc::c_void>());
        // SAFETY: the requests made here take a number, and touch no memory of ours.
        unsafe { libc::ptrace(request, pid, unused, libc::c_long::from(number)) == 0 }
    }
}
