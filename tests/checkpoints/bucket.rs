//! MinIO behind a relay that counts bytes, holds them back, or is down.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::thread::{sleep, spawn};
use std::time::Duration;

use crate::site::Site;
use crate::support::{Minio, unique, wait_until};

#[derive(Default)]
pub struct Relay {
    pub uploads: Flow,
    pub downloads: Flow,
    is_down: AtomicBool,
}

#[derive(Default)]
pub struct Flow {
    passed: AtomicU64,
    /// The letter of the file that is held back, or zero.
    gate: AtomicU8,
    /// The letter that was last held back.
    held: AtomicU8,
}

/// A site whose URL is a new folder of the bucket.
pub fn site_on(minio: &Minio) -> (Site, Arc<Relay>) {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), minio.port);
    let mut site = Site::new();
    site.url = Some(format!("s3://bucket/{}", unique("run")));
    for (name, value) in minio.aim(&mut Command::new("")).get_envs() {
        site.set_env(name.to_str().unwrap(), value.unwrap().display());
    }
    site.set_env("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr().unwrap()));
    let relay = Arc::<Relay>::default();
    let shared = relay.clone();
    spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            let (from, to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            let (up, down) = (shared.clone(), shared.clone());
            spawn(move || up.pass(&up.uploads, from, to));
            spawn(move || down.pass(&down.downloads, server, client));
        }
    });
    (site, relay)
}

impl Relay {
    /// While it is down, it cuts every connection that is used.
    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, SeqCst);
    }

    fn pass(&self, flow: &Flow, mut from: TcpStream, mut to: TcpStream) {
        let _ = to.set_nodelay(true);
        let mut buffer = [0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            while flow.holds(&buffer[..length]) && !self.is_down.load(SeqCst) {
                sleep(Duration::from_millis(20));
            }
            if self.is_down.load(SeqCst) {
                break;
            }
            flow.passed.fetch_add(length as u64, SeqCst);
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}

impl Flow {
    /// Holds back files that `fill` has made of this letter, and lets all else go on.
    pub fn hold(&self, letter: u8) {
        self.gate.store(letter, SeqCst);
    }

    fn holds(&self, bytes: &[u8]) -> bool {
        let letter = self.gate.load(SeqCst);
        let holds = letter != 0 && bytes.chunks_exact(64).any(|run| run == [letter; 64]);
        if holds {
            self.held.store(letter, SeqCst);
        }
        holds
    }

    #[track_caller]
    pub fn wait_until_held(&self) {
        wait_until("the relay holds", || self.held.load(SeqCst) == self.gate.load(SeqCst));
    }

    pub fn release(&self) {
        self.hold(0);
    }

    /// The whole MiB that pass meanwhile, which leaves out requests and manifests.
    pub fn mib_during<T>(&self, work: impl FnOnce() -> T) -> u64 {
        let before = self.passed.load(SeqCst);
        work();
        (self.passed.load(SeqCst) - before) >> 20
    }
}
