//! Ports that stay free until the test uses them.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Mutex;

/// Below the kernel's ephemeral range, so no outgoing connection takes one in the meantime,
/// and below trainit's own defaults and the ports that `trainit local` picks.
const POOL: Range<u16> = 10_000..20_000;

pub fn free_port() -> u16 {
    free_ports(1)
}

/// The first of `count` consecutive free ports.
pub fn free_ports(count: u16) -> u16 {
    static CLAIMS: Mutex<Vec<UnixDatagram>> = Mutex::new(Vec::new());
    let mut claims = CLAIMS.lock().unwrap();
    // Starting at a different place in each run avoids the last run's closing connections.
    let firsts = POOL.start..POOL.end - count;
    let skip = std::process::id() as usize * 97 % firsts.len();
    for first in firsts.clone().cycle().skip(skip).take(firsts.len()) {
        if let Some(claimed) = (first..first + count).map(claim).collect::<Option<Vec<_>>>() {
            claims.extend(claimed);
            return first;
        }
    }
    panic!("no {count} free ports in {POOL:?}");
}

/// An abstract socket is a machine-wide lock that ends with this process.
fn claim(port: u16) -> Option<UnixDatagram> {
    let name = SocketAddr::from_abstract_name(format!("trainit-test-port-{port}")).ok()?;
    let lock = UnixDatagram::bind_addr(&name).ok()?;
    let probe = tokio::net::TcpSocket::new_v4().ok()?;
    // Another test's child may hold a copy of the probe until it execs, so let others bind too.
    probe.set_reuseaddr(true).ok()?;
    probe.bind((Ipv4Addr::UNSPECIFIED, port).into()).ok()?;
    Some(lock)
}
