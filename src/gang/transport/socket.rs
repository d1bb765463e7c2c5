//! Listening, connecting and looking up names.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::base::cluster::{Member, is_local_host};
use crate::gang::protocol::rules::Rules;
pub use crate::os::listen::listen;

/// An address that drops packets must not keep us from trying the next.
pub const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
/// From connecting to being admitted, the hub's call back included.
pub const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(15);
/// A flood of callers must not hold up the event loop.
const CALLERS_AT_ONCE: usize = 256;

/// A node that is listed on loopback listens there alone, and stays invisible from outside.
pub fn loopback_of(host: Option<&str>) -> Option<IpAddr> {
    host?.parse().ok().filter(IpAddr::is_loopback)
}

/// The hub's loopback address, if every node is on this machine.
pub fn only_address(rules: &Rules) -> Option<IpAddr> {
    // A node with no listed host may be anywhere, whatever the hub was told to call itself.
    let is_here = |member: &Member| member.host.as_deref().is_some_and(is_local_host);
    let all_here = rules.listed.values().filter(|member| member.joins).all(is_here)
        && rules.elastic.is_none_or(|size| !size.is_open);
    loopback_of(rules.listed[&rules.hub].host.as_deref()).filter(|_| all_here)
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
