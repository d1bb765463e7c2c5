//! Which Unix sockets are connected to each other. `/proc` does not say, but `sock_diag(7)` does.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const UDIAG_SHOW_PEER: u32 = 4;
const UNIX_DIAG_PEER: u16 = 2;
/// The sizes of `nlmsghdr`, `unix_diag_req` and `unix_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 24;
const ANSWER: usize = 16;

/// The kernel is asked once, when the first socket is met.
#[derive(Default)]
pub struct Peers(OnceCell<HashMap<u64, u64>>);

impl Peers {
    /// The inodes that the other end of a socket may have.
    pub fn of(&self, inode: u64) -> Vec<u64> {
        match self.0.get_or_init(|| list().unwrap_or_default()).get(&inode) {
            Some(&peer) => vec![peer],
            // Not every kernel tells. The two ends of a pair are nearly always numbered in a row.
            None => vec![inode.saturating_sub(1), inode.saturating_add(1)],
        }
    }
}

fn list() -> Option<HashMap<u64, u64>> {
    // The kernel makes each answer during the call, so there is nothing to wait for.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let kernel =
        socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkSockDiag).ok()?;
    send(kernel.as_raw_fd(), &request(), MsgFlags::empty()).ok()?;
    let (mut peers, mut buffer) = (HashMap::new(), vec![0; 32 << 10]);
    loop {
        let count = recv(kernel.as_raw_fd(), &mut buffer, MsgFlags::empty()).ok()?;
        let mut messages = buffer.get(..count).filter(|it| !it.is_empty())?;
        while !messages.is_empty() {
            let length = u32::from_ne_bytes(field(messages, 0)?) as usize;
            // Any other type is the end of the list, or an error.
            if u16::from_ne_bytes(field(messages, 4)?) != SOCK_DIAG_BY_FAMILY {
                return Some(peers);
            }
            peers.extend(pair(messages.get(HEADER..length)?));
            messages = messages.get(length.next_multiple_of(4)..)?;
        }
    }
}

fn request() -> [u8; HEADER + REQUEST] {
    let mut bytes = [0; HEADER + REQUEST];
    let mut set = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
    set(0, &((HEADER + REQUEST) as u32).to_ne_bytes());
    set(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    set(6, &((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    let every_state = u32::MAX;
    set(HEADER, &[libc::AF_UNIX as u8]);
    set(HEADER + 4, &every_state.to_ne_bytes());
    set(HEADER + 12, &UDIAG_SHOW_PEER.to_ne_bytes());
    bytes
}

/// The inodes of a socket and its peer, if it has one.
fn pair(answer: &[u8]) -> Option<(u64, u64)> {
    let inode = |bytes| Some(u32::from_ne_bytes(field(bytes, 4)?).into());
    let mut attribute = answer.get(ANSWER..)?;
    while u16::from_ne_bytes(field(attribute, 2)?) != UNIX_DIAG_PEER {
        let length = usize::from(u16::from_ne_bytes(field(attribute, 0)?));
        attribute = attribute.get(length.max(1).next_multiple_of(4)..)?;
    }
    inode(answer).zip(inode(attribute))
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn each_end_of_many_pairs_is_found() {
        let pairs: Vec<_> = (0..200).map(|_| UnixStream::pair().unwrap()).collect();
        let inode = |end: &UnixStream| nix::sys::stat::fstat(end).unwrap().st_ino;
        let peers = Peers::default();
        for (one, other) in &pairs {
            assert_eq!(peers.of(inode(one)), [inode(other)]);
            assert_eq!(peers.of(inode(other)), [inode(one)]);
        }
    }
}
