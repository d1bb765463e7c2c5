//! Answers on a port of the leader's ranks, for a platform that waits for it to start the others.

use std::net::TcpListener;

use nix::sys::socket::{setsockopt, sockopt};

use super::socket::listen;

/// A flood of callers must not hold up the event loop.
const CALLERS_A_TICK: usize = 256;

/// It has no task of its own, so the port is free as soon as `close` returns.
pub struct AwaitedPort {
    port: u16,
    listener: Option<TcpListener>,
}

impl AwaitedPort {
    pub fn new(port: u16) -> Self {
        Self { port, listener: None }
    }

    pub fn answer(&mut self) {
        if self.listener.is_none() {
            // Whatever else holds the port answers on it just as well.
            self.listener = listen(None, self.port).and_then(|port| port.into_std()).ok();
        }
        let Some(listener) = &self.listener else { return };
        for caller in listener.incoming().map_while(Result::ok).take(CALLERS_A_TICK) {
            // A reset leaves no closing connection on the port. Most programs could bind it anyway.
            let _ = setsockopt(&caller, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
        }
    }

    pub fn close(&mut self) {
        self.listener = None;
    }
}
