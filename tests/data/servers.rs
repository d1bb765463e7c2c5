//! A scriptable web server, and a relay that damages the connections to a real one. Both listen on
//! loopback until the tests end.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{sleep, spawn};
use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Asked {
    pub method: String,
    pub target: String,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Asked {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    /// A file, or the range of it that was asked for.
    pub fn file(asked: &Asked, content: &[u8], tag: &str) -> Self {
        let range = asked.header("range").strip_prefix("bytes=").and_then(|r| r.split_once('-'));
        let answer = match range.map(|(a, b)| (a.parse().unwrap(), b.parse::<usize>().unwrap())) {
            None => Self::new(200, content),
            Some((first, _)) if first >= content.len() => Self::new(416, ""),
            Some((first, last)) => {
                let last = last.min(content.len() - 1);
                let range = format!("bytes {first}-{last}/{}", content.len());
                Self::new(206, &content[first..=last]).with("Content-Range", range)
            }
        };
        answer
            .with("ETag", format!("\"{tag}\""))
            .with("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")
    }
}

pub struct Web {
    pub port: u16,
    pub url: String,
    asked: Arc<Mutex<Vec<Asked>>>,
}

impl Web {
    pub fn start(answer: impl Fn(&Asked) -> Answer + Send + Sync + 'static) -> Self {
        Self::at(0, answer)
    }

    pub fn at(port: u16, answer: impl Fn(&Asked) -> Answer + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let (asked, answer) = (Arc::new(Mutex::new(Vec::new())), Arc::new(answer));
        let log = asked.clone();
        spawn(move || {
            for mut connection in listener.incoming().flatten() {
                let (log, answer) = (log.clone(), answer.clone());
                spawn(move || {
                    let asked = read_request(&connection)?;
                    log.lock().unwrap().push(asked.clone());
                    let Answer { status, headers, body } = answer(&asked);
                    let mut head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\n");
                    head += &format!("Content-Length: {}\r\n", body.len());
                    head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
                    connection.write_all(format!("{head}\r\n").as_bytes()).ok()?;
                    connection.write_all(if asked.method == "HEAD" { &[] } else { &body }).ok()
                });
            }
        });
        Self { port, url: format!("http://127.0.0.1:{port}"), asked }
    }

    pub fn serving(content: Vec<u8>) -> Self {
        Self::start(move |asked| Answer::file(asked, &content, "1"))
    }

    pub fn asked(&self) -> Vec<Asked> {
        self.asked.lock().unwrap().clone()
    }
}

pub fn read_request(connection: impl Read) -> Option<Asked> {
    let mut reader = BufReader::new(connection);
    let mut lines =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let (method, rest) = first.split_once(' ')?;
    let header =
        |line: String| line.split_once(": ").map(|(n, v)| (n.to_lowercase(), v.to_owned()));
    let headers: HashMap<_, _> = lines.filter_map(header).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |n| n.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    Some(Asked { method: method.into(), target: rest.split(' ').next()?.into(), headers, body })
}

/// What happens to the bytes that a server sends on one connection.
#[derive(Debug, Clone, Copy)]
pub enum Harm {
    None,
    CutAfter(u64),
    StallAfter(u64),
    /// Pauses for so long after every piece of at most 16 KiB.
    Throttle(Duration),
}

pub struct Relay {
    pub address: String,
    pub url: String,
    state: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    passed: AtomicU64,
    gate: AtomicU64,
    harmed: AtomicU64,
}

impl Relay {
    /// `harm` is asked with the number of each connection.
    pub fn to(port: u16, harm: impl Fn(usize) -> Harm + Send + 'static) -> Self {
        Self::at("127.0.0.1:0", port, harm)
    }

    pub fn at(address: &str, port: u16, harm: impl Fn(usize) -> Harm + Send + 'static) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let state = Arc::new(Counts { gate: u64::MAX.into(), ..Counts::default() });
        let counts = state.clone();
        spawn(move || {
            for (number, client) in listener.incoming().flatten().enumerate() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
                let _ = (from.set_nodelay(true), to.set_nodelay(true));
                spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
                let (counts, harm) = (counts.clone(), harm(number));
                spawn(move || pass(server, client, harm, &counts));
            }
        });
        Self { url: format!("http://{address}"), address, state }
    }

    /// Holds back everything after so many more bytes.
    pub fn hold_after(&self, bytes: u64) {
        self.state.gate.store(self.passed() + bytes, SeqCst);
    }

    pub fn wait_until_held(&self) {
        crate::support::wait_until("the relay holds", || {
            self.passed() >= self.state.gate.load(SeqCst)
        });
    }

    pub fn release(&self) {
        self.state.gate.store(u64::MAX, SeqCst);
    }

    pub fn passed(&self) -> u64 {
        self.state.passed.load(SeqCst)
    }

    /// How many connections were cut or stalled.
    pub fn harmed(&self) -> u64 {
        self.state.harmed.load(SeqCst)
    }
}

fn pass(mut server: TcpStream, mut client: TcpStream, harm: Harm, counts: &Counts) {
    let mut left = if let Harm::CutAfter(n) | Harm::StallAfter(n) = harm { n } else { u64::MAX };
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = server.read(&mut buffer[..left.min(16 << 10) as usize]) {
        while counts.passed.load(SeqCst) >= counts.gate.load(SeqCst) {
            sleep(Duration::from_millis(20));
        }
        if client.write_all(&buffer[..length]).is_err() {
            break;
        }
        counts.passed.fetch_add(length as u64, SeqCst);
        left -= length as u64;
        if let Harm::Throttle(pause) = harm {
            sleep(pause);
        }
    }
    if left == 0 {
        counts.harmed.fetch_add(1, SeqCst);
        if let Harm::StallAfter(_) = harm {
            // The other direction keeps the connection open until the client gives up.
            return;
        }
    }
    let _ = client.shutdown(Shutdown::Both);
}

/// Cuts, stalls or slows the first connections, each after some progress.
pub fn troubled(number: usize) -> Harm {
    match number {
        1 => Harm::StallAfter(200_000),
        // Late, as a connection that is only slow may be kept and carry all the rest.
        5 => Harm::Throttle(Duration::from_millis(3)),
        _ => Harm::CutAfter(150_000 + 70_001 * (number as u64 % 7)),
    }
}
