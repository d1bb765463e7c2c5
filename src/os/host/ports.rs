//! Who uses a port on this network, as the kernel tells it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::net::IpAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

const LISTENING: &str = "0A";

/// The addresses at which something listens on a TCP port.
pub fn listeners(port: u16) -> Vec<IpAddr> {
    // Listeners come first, and a busy host has very many other sockets.
    let listens = |line: &String| line.split_whitespace().nth(3) == Some(LISTENING);
    let lines = tables().flat_map(|lines| lines.take_while(listens));
    lines.filter_map(|line| listener(&line, port)).collect()
}

/// The two ends of each socket to or from a TCP port. Closed ones stay listed for a minute.
pub fn connections(port: u16) -> HashSet<String> {
    let suffix = format!(":{port:04X}");
    let ends_of = |line: String| {
        let ends: Vec<_> = line.split_whitespace().skip(1).take(2).collect();
        ends.iter().any(|end| end.ends_with(&suffix)).then(|| ends.join(" "))
    };
    tables().flatten().filter_map(ends_of).collect()
}

fn tables() -> impl Iterator<Item = impl Iterator<Item = String>> {
    // A kernel without IPv6 has no second table.
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    tables.map(|table| BufReader::new(table).lines().map_while(Result::ok).skip(1))
}

/// From a line such as `0: 0100007F:1F90 00000000:0000 0A ...`.
fn listener(line: &str, port: u16) -> Option<IpAddr> {
    let (address, own_port) = line.split_whitespace().nth(1)?.split_once(':')?;
    if u16::from_str_radix(own_port, 16) != Ok(port) {
        return None;
    }
    // Each 32 bits are written in the machine's own byte order.
    let word = |at| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    Some(v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?.to_canonical())
}

/// Whether this process is the first in its network namespace to ask for that port. The claim holds
/// for as long as it lives, and is made in one step, long before anything listens there.
pub fn claim_port(port: u16) -> bool {
    let name = SocketAddr::from_abstract_name(format!("trainit-leader-{port}"));
    match name.and_then(|name| UnixListener::bind_addr(&name)) {
        Ok(claim) => std::mem::forget(claim),
        Err(error) if error.kind() == ErrorKind::AddrInUse => return false,
        // Listening on the port itself then decides.
        Err(_) => {}
    }
    true
}
