//! What the supervisor tells init, for the cases in which it cannot end in the ordinary way.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const FOLDER: u8 = b'f';
const EXIT: u8 = b'x';

/// Only the supervisor has it.
static TO_INIT: OnceLock<UnixDatagram> = OnceLock::new();

/// Has init remove `folder` if the supervisor is killed.
pub fn remove_if_killed(folder: &Path) {
    tell(FOLDER, folder.as_os_str().as_bytes());
}

/// Lets init end without reaping us, which it cannot do while a thread is stuck in the kernel.
pub fn announce_exit(code: u8) {
    tell(EXIT, &[code]);
    // This only wakes init, so a failure costs nothing but time.
    let _ = kill(Pid::parent(), Signal::SIGCHLD);
}

fn tell(kind: u8, content: &[u8]) {
    // If init is dead, the relay says so.
    let _ = TO_INIT.get().map(|init| init.send(&[&[kind], content].concat()));
}

/// Init's end.
pub(super) struct Notes {
    socket: UnixDatagram,
    pub folders: Vec<PathBuf>,
    pub exit_code: Option<u8>,
}

impl Notes {
    /// Also returns the supervisor's end, for `send_over`.
    pub fn new() -> io::Result<(Self, UnixDatagram)> {
        let (socket, other) = UnixDatagram::pair()?;
        socket.set_nonblocking(true)?;
        Ok((Self { socket, folders: Vec::new(), exit_code: None }, other))
    }

    pub fn read(&mut self) {
        let mut note = [0; 1 + libc::PATH_MAX as usize];
        while let Ok(length @ 1..) = self.socket.recv(&mut note) {
            match &note[..length] {
                [FOLDER, path @ ..] => self.folders.push(OsStr::from_bytes(path).into()),
                &[EXIT, code] => self.exit_code = Some(code),
                _ => {}
            }
        }
    }
}

pub(super) fn send_over(socket: UnixDatagram) {
    TO_INIT.get_or_init(|| socket);
}
