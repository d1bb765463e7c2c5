//! Stands between a job and MinIO, and lets a kill land at a request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{sleep, spawn};

use crate::diary::Diary;
use crate::killer::Killer;
use crate::listener::Listener;
use crate::scenario::{Aim, Fate, Kill};

pub fn start(minio_port: u16, killer: Arc<Killer>, diary: Arc<Diary>) -> Listener {
    Listener::start(move |client| {
        let server = TcpStream::connect(("127.0.0.1", minio_port)).unwrap();
        server.set_nodelay(true).unwrap();
        let at_answer = Arc::new(Mutex::new(None));
        let (from, to) = (server.try_clone().unwrap(), client.try_clone().unwrap());
        let (due, striker) = (at_answer.clone(), killer.clone());
        spawn(move || pass_answers(from, to, &due, &striker));
        let mut requests = BufReader::new(client);
        while let Some((line, request)) = read_request(&mut requests) {
            diary.note(format!("    {line}"));
            if let Some(kill) = phase_of(&line).and_then(|phase| killer.take_if_due(phase)) {
                match kill.request {
                    Fate::Unanswered => *at_answer.lock().unwrap() = Some(kill),
                    Fate::Lost => {
                        killer.strike(kill);
                        break;
                    }
                    Fate::Late(delay) => {
                        killer.strike(kill);
                        sleep(delay);
                        diary.note(format!("    late: {line}"));
                        // The store drops the work of a client that has gone.
                        let mut server = TcpStream::connect(("127.0.0.1", minio_port)).unwrap();
                        let _ = (server.write_all(&request), server.read(&mut [0]));
                        break;
                    }
                }
            }
            if (&server).write_all(&request).is_err() {
                break;
            }
        }
        let _ = server.shutdown(Shutdown::Both);
    })
}

fn pass_answers(
    mut server: TcpStream,
    mut client: TcpStream,
    due: &Mutex<Option<Kill>>,
    killer: &Killer,
) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = server.read(&mut buffer).unwrap_or(0);
        if let Some(kill) = due.lock().unwrap().take() {
            killer.strike(kill);
        }
        if length == 0 || client.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = client.shutdown(Shutdown::Both);
}

/// The method and the keys that it is about, and all of its bytes.
fn read_request(client: &mut impl BufRead) -> Option<(String, Vec<u8>)> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        client.read_line(&mut head).ok().filter(|&length| length > 0)?;
    }
    let length = head
        .to_lowercase()
        .split_once("\ncontent-length: ")
        .map_or(0, |(_, rest)| rest.lines().next().unwrap().parse().unwrap());
    let mut body = vec![0; length];
    client.read_exact(&mut body).ok()?;
    let mut line = head.split(" HTTP/").next()?.to_owned();
    if line.starts_with("POST") && line.contains("?delete") {
        let body = String::from_utf8_lossy(&body);
        let keys = body.split("<Key>").skip(1).filter_map(|rest| rest.split('<').next());
        line = format!("DELETE {}", keys.collect::<Vec<_>>().join(" "));
    }
    Some((line, [head.as_bytes(), &body].concat()))
}

/// Listings, probes and notes of what is pending are no phase of their own.
fn phase_of(line: &str) -> Option<Aim> {
    let (method, target) = line.split_once(' ')?;
    let is_file = !target.contains(".trainit") || target.contains("/objects/");
    let is_manifest = target.contains("/generations/");
    match method {
        "PUT" | "POST" if is_file || is_manifest => Some(Aim::Uploading),
        "DELETE" if (is_file || is_manifest) && !target.contains('?') => Some(Aim::Pruning),
        "GET" if is_file && !target.contains('?') => Some(Aim::Restoring),
        _ => None,
    }
}
