//! Who listens on this network, as the kernel tells it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

const LISTENING: &str = "0A";

/// The addresses at which something listens on a TCP port.
pub fn listeners(port: u16) -> Vec<IpAddr> {
    // A kernel without IPv6 has no second table.
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    let lines = tables.flat_map(|table| {
        let lines = BufReader::new(table).lines().map_while(Result::ok).skip(1);
        // Listeners come first, and a busy host has very many other sockets.
        lines.take_while(|line| line.split_whitespace().nth(3) == Some(LISTENING))
    });
    lines.filter_map(|line| listener(&line, port)).collect()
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
