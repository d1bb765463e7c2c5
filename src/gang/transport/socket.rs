//! Listening, connecting and looking up names.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

/// An address that drops packets must not keep us from trying the next.
pub const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
/// From connecting to being admitted, the hub's call back included.
pub const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(15);
/// All nodes of a large job dial at once.
const BACKLOG: u32 = 4096;
/// A flood of callers must not hold up the event loop.
const CALLERS_AT_ONCE: usize = 256;

/// A node that is listed on loopback listens there alone, and stays invisible from outside.
pub fn loopback_of(host: Option<&str>) -> Option<IpAddr> {
    host?.parse().ok().filter(IpAddr::is_loopback)
}

/// Listens on `address`, or else on every address of both families.
pub fn listen(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let bind = |address: IpAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        if address.is_ipv6() {
            setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind((address, port).into())?;
        socket.listen(BACKLOG)
    };
    match address {
        Some(address) => bind(address),
        // The kernel may have no IPv6.
        None => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into())),
    }
}

/// A reset leaves no closing connection on the port.
pub fn reset_callers(listener: &std::net::TcpListener) {
    for caller in listener.incoming().map_while(Result::ok).take(CALLERS_AT_ONCE) {
        // If this fails, most programs can bind the port anyway.
        let _ = setsockopt(&caller, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
    }
}

/// A fresh look-up each time: a peer's name appears only once it runs.
pub async fn resolve(host: &str, port: u16) -> Option<Vec<SocketAddr>> {
    let mut found: Vec<_> = tokio::net::lookup_host((host, port)).await.ok()?.collect();
    // The job gets the addresses that the join used, and some frameworks cannot use IPv6.
    found.sort_by_key(SocketAddr::is_ipv6);
    Some(found).filter(|found| !found.is_empty())
}

/// The address from which this machine would reach `peer`. Nothing is sent.
pub fn address_towards(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = timeout(CONNECT_DEADLINE, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}
