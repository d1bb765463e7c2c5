//! Gives tokens to `hdfs-native`, which takes them only from a file that its process's environment
//! names. That file is in memory, has no name on any disk, and closes when a program is started.
//! Ranks and the `hadoop` command get the environment that trainit was started with.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicPtr, Ordering};

use nix::fcntl::OFlag;
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;

use super::given::TOKEN_FILE;
use super::token::{RPC_KIND, Token, write_file};
use crate::base::error::Error;
use crate::data::fault::Fallible;

static HANDED_OVER: Mutex<(Vec<Token>, Option<OwnedFd>)> = Mutex::new((Vec::new(), None));

/// The library will use `token` for new connections to this name service.
pub fn hand_over(service: &str, token: &Token) -> Fallible<()> {
    let mut token = token.clone();
    (token.kind, token.service) = (RPC_KIND.into(), format!("ha-hdfs:{service}"));
    let (tokens, descriptor) = &mut *HANDED_OVER.lock();
    tokens.retain(|other| other.service != token.service);
    tokens.push(token);
    store(tokens, descriptor).map_err(|error| {
        Error::settings(format!("cannot keep the HDFS token in memory: {error}"))
            .hint("mount /proc, or use a webhdfs:// URL")
            .into()
    })
}

fn store(tokens: &[Token], descriptor: &mut Option<OwnedFd>) -> io::Result<()> {
    let mut file = File::from(memfd_create("hdfs-tokens", MFdFlags::MFD_CLOEXEC)?);
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.write_all(&write_file(tokens))?;
    if let Some(descriptor) = descriptor {
        // In one step, as the library would panic on half a file.
        return Ok(nix::unistd::dup3(file, descriptor, OFlag::O_CLOEXEC)?);
    }
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    File::open(&path)?;
    put_first_in_environment(CString::new(format!("{TOKEN_FILE}={path}"))?);
    *descriptor = Some(file.into());
    Ok(())
}

/// `setenv` may free the list while another thread's name look-up reads it. This swaps in a longer
/// copy, and frees nothing.
fn put_first_in_environment(entry: CString) {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    // SAFETY: the static is an aligned pointer. Nothing else writes it once `main` has started a
    // thread, and a reader gets the old list or the new one, both of which stay valid for ever.
    let list = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let (mut copy, mut next) = (vec![entry.into_raw()], list.load(Ordering::Acquire));
    // SAFETY: the list is null or ends with a null pointer, and nothing changes it.
    while let Some(&entry) = unsafe { next.as_ref() }.filter(|entry| !entry.is_null()) {
        copy.push(entry);
        next = next.wrapping_add(1);
    }
    copy.push(std::ptr::null_mut());
    list.store(copy.leak().as_mut_ptr(), Ordering::SeqCst);
}

/// Even with a token, the library tries to load the image's Kerberos. That would bring a second C
/// library into this static program, and may crash it. So this stands in for the C library's own.
// SAFETY: it has the signature of `dlopen`, whose callers expect that it may fail.
#[unsafe(no_mangle)]
extern "C" fn dlopen(_name: *const c_char, _flags: c_int) -> *mut c_void {
    std::ptr::null_mut()
}
