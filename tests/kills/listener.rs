//! A loopback server with a thread for each connection.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::spawn;

/// Dropping it closes the port.
pub struct Listener {
    pub port: u16,
    closed: Arc<AtomicBool>,
}

impl Listener {
    pub fn start(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let (serve, closed) = (Arc::new(serve), Arc::new(AtomicBool::new(false)));
        let is_closed = closed.clone();
        spawn(move || {
            for link in listener.incoming().flatten().take_while(|_| !is_closed.load(SeqCst)) {
                let (serve, _) = (serve.clone(), link.set_nodelay(true));
                spawn(move || serve(link));
            }
        });
        Self { port, closed }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
