//! Sends a request's body, and tells a slow link from a stalled one.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::StreamExt;
use reqwest::{Body, Client, Request, Response};

use super::call::Call;
use crate::data::fault::{Fallible, Fault};
use crate::data::net;
use crate::data::transfer::within;

const PIECE: usize = 128 << 10;
const LOOKS_PER_SILENCE: u32 = 4;

/// Gives up once nothing has moved for `silence`.
pub async fn send(
    client: &Client,
    mut request: Request,
    call: &Call,
    silence: Duration,
) -> Fallible<Response> {
    let body = call.body.clone();
    if call.length() <= PIECE as u64 / 8 {
        *request.body_mut() = (!body.is_empty()).then(|| body.into());
        return within(silence, client.execute(request)).await?.map_err(net::request_fault);
    }
    let taken = Arc::new(AtomicUsize::new(0));
    let counter = taken.clone();
    let piece = move |start| Ok(body.slice(start..body.len().min(start + PIECE)));
    let pieces = match &call.body_on_disk {
        Some((file, range)) => file.pieces(range.clone()),
        None => futures::stream::iter((0..call.body.len()).step_by(PIECE)).map(piece).boxed(),
    };
    let pieces = pieces.inspect(move |_| {
        counter.fetch_add(1, Relaxed);
    });
    *request.body_mut() = Some(Body::wrap_stream(pieces));
    let mut answer = std::pin::pin!(client.execute(request));
    let (mut state, mut since) = ((0, Vec::new()), Instant::now());
    loop {
        if let Ok(answer) = within(silence / LOOKS_PER_SILENCE, &mut answer).await {
            return answer.map_err(net::request_fault);
        }
        let now = (taken.load(Relaxed), send_queues());
        if now != state {
            (state, since) = (now, Instant::now());
        } else if since.elapsed() >= silence {
            let silence = humantime::format_duration(silence);
            return Err(Fault::Retryable(format!("nothing was taken or answered for {silence}")));
        }
    }
}

/// The bytes that wait in each socket. The kernel takes megabytes at once, and only its queue
/// shows them leave. The HTTP client does not say which socket is whose, so all long queues count:
/// a stall is noticed once the uploads beside it have ended.
fn send_queues() -> Vec<(RawFd, libc::c_int)> {
    /// More than a request's head or a heartbeat.
    const LONG: libc::c_int = 8 << 10;
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let sockets = entries.filter(|entry| {
        let target = std::fs::read_link(entry.path()).unwrap_or_default();
        target.as_os_str().as_encoded_bytes().starts_with(b"socket:")
    });
    let queues = sockets.filter_map(|entry| {
        let (socket, mut queued) = (entry.file_name().to_str()?.parse().ok()?, 0);
        // SAFETY: the call changes nothing and writes one int, to `queued`. If the descriptor was
        // closed or reused meanwhile, it fails or tells of another queue.
        unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut queued) };
        (queued >= LONG).then_some((socket, queued))
    });
    queues.collect()
}
