//! Keeps a process that now only waits from holding on to the code it ran at start-up.

unsafe extern "C" {
    static __executable_start: u8;
    static etext: u8;
}

/// Unmaps the binary's own code. The pages stay in the page cache, and return when they are used.
pub fn release_code() {
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker puts only read-only, file-backed segments between these symbols, and the
    // first is page-aligned. Dropping such pages loses nothing. A failure only leaves them mapped.
    unsafe {
        let length =
            (end.addr() - start.addr()) & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
        libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED);
    }
}
