//! A node's way to the hub: dial until admitted.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::connection;
use super::inbox::{Inbox, Input, KnownHub, Stream};
use super::setup::JoinOptions;
use super::socket::{HANDSHAKE_DEADLINE, connect, listen, resolve};
use crate::base::error::Error;
use crate::base::tls::{self, Binding, Prover};
use crate::gang::protocol::action::Event;
use crate::gang::protocol::ids::{ConnectionId, Past};
use crate::gang::protocol::message::{
    Answer, Hello, MAX_OPENING_BYTES, Opening, PROTOCOL, Purpose,
};

/// The pause between tries grows with the wait: quick for a hub that is just starting, and gentle
/// on name servers when hundreds of nodes wait for minutes.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The kernel would repeat a lost first packet only after a second, and then ever more slowly.
const REDIAL_INTERVAL: Duration = Duration::from_millis(150);
/// How long the first handshake of a redial is left alone, and the longest that any is. A hub that
/// is only busy should not get ever more of them.
const HANDSHAKE_HEAD_START: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];
const LOOK_UP_INTERVAL: Duration = Duration::from_secs(1);

/// Ends when admitted or refused for good; the caller holds the deadline.
pub async fn dial(setup: Rc<JoinOptions>, past: Past, inbox: Inbox) {
    let started = Instant::now();
    loop {
        let input = try_once(&setup, past).await;
        let settled = !matches!(input, Input::Event(Event::DialFailed(_)));
        if inbox.send(input).await.is_err() || settled {
            return;
        }
        sleep((started.elapsed() / 32).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn try_once(setup: &JoinOptions, past: Past) -> Input {
    let (host, port) = destination(setup);
    let mut why = "its name does not resolve".to_owned();
    for address in resolve(host, port).await.unwrap_or_default() {
        why = match connect(address).await {
            Ok(tcp) => match timeout(HANDSHAKE_DEADLINE, greet(setup, tcp, past)).await {
                Ok(Ok(input)) => return input,
                Ok(Err(error)) => format!("port {port} does not answer as trainit: {error}"),
                Err(_) => format!("port {port} is open, but nothing answers"),
            },
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                format!("nothing listens on port {port} yet")
            }
            Err(error) => format!("cannot reach {address}: {error}"),
        };
    }
    Input::Event(Event::DialFailed(why))
}

async fn greet(setup: &JoinOptions, tcp: TcpStream, past: Past) -> io::Result<Input> {
    let (dialled_from, address) = (tcp.local_addr()?.ip(), tcp.peer_addr()?);
    let mut stream = tls::connect(tcp, None).await?;
    let binding = Binding::of(&stream)?;
    let (identity, token) = (&setup.identity, setup.identity.token.as_ref());
    let callback = token.is_none().then(|| listen(None, 0)).transpose()?;
    let callback_address = callback.as_ref().map(TcpListener::local_addr).transpose()?;
    let mut registration = setup.registration.clone();
    registration.peer.address = Some(dialled_from);
    let hello = Hello {
        job_id: identity.job_id.clone(),
        shape: identity.shape.clone(),
        program: identity.program.clone(),
        proof: token.map(|token| binding.prove(Prover::Follower, token)),
        callback_port: callback_address.map(|address| address.port()),
        registration,
        past,
    };
    let opening = Opening { protocol: PROTOCOL, purpose: Purpose::Join(Box::new(hello)) };
    connection::write(&mut stream, &opening).await?;
    let answer = tokio::select! {
        answer = connection::read(&mut stream, MAX_OPENING_BYTES) => answer?,
        error = answer_callbacks(callback, &binding) => return Err(error),
    };
    Ok(Input::Event(match answer {
        Answer::Welcome { proof, login_key, ticket } => {
            if binding.accepts(Prover::Hub, token, proof.as_deref()) {
                let key = tls::hub_key(&stream).unwrap_or_default();
                let hub = KnownHub { address, key, dialled_from, ticket };
                return Ok(Input::Admitted(stream, hub, login_key));
            }
            Event::DialFailed("what answers there cannot prove the job's token".to_owned())
        }
        Answer::Refused { reason, retry: true } => Event::DialFailed(reason),
        Answer::Refused { reason, retry: false } => {
            let (shape, (host, port)) = (&identity.shape, destination(setup));
            let error = Error::settings(format!("the leader `{host}` refused this node: {reason}"));
            Event::Refused(error.hint(format!(
                "give every node the same trainit, token and settings (here: {shape}); \
                 if another job uses port {port}, set --gang-port"
            )))
        }
    }))
}

/// Ends when a hub answers; the caller holds the deadline.
pub async fn redial(setup: Rc<JoinOptions>, hub: KnownHub, id: ConnectionId, inbox: Inbox) {
    let input = tokio::select! {
        stream = reach_again(&hub) => match stream {
            Some(stream) => Input::Redialled(stream, id),
            None => Input::Event(Event::HubReplaced(id)),
        },
        () = find_successor(&setup, &hub) => Input::Event(Event::HubReplaced(id)),
    };
    // The inbox closes only when the node is leaving.
    let _ = inbox.send(input).await;
}

/// `None` if another hub has its address now.
async fn reach_again(hub: &KnownHub) -> Option<Stream> {
    let (mut calls, mut handshakes) = (FuturesUnordered::new(), FuturesUnordered::new());
    let (mut next_call, mut head_start) = (Instant::now(), HANDSHAKE_HEAD_START[0]);
    loop {
        tokio::select! {
            () = tokio::time::sleep_until(next_call.into()) => {
                calls.push(connect(hub.address));
                next_call = Instant::now() + REDIAL_INTERVAL;
            }
            Some(call) = calls.next() => if let Ok(tcp) = call {
                calls.clear();
                handshakes.push(timeout(HANDSHAKE_DEADLINE, tls::connect(tcp, Some(&hub.key))));
                next_call = Instant::now() + head_start;
                head_start = HANDSHAKE_HEAD_START[1].min(head_start * 2);
            },
            Some(handshake) = handshakes.next() => match handshake {
                Ok(Ok(stream)) => return Some(stream),
                Ok(Err(error)) if tls::is_other_hub(&error) => return None,
                // A relay may accept calls that it cannot pass on.
                _ => next_call = next_call.min(Instant::now() + REDIAL_INTERVAL),
            },
        }
    }
}

/// Returns once the leader's name has moved to another hub, as that of a pod does.
async fn find_successor(setup: &JoinOptions, hub: &KnownHub) {
    let (host, port) = destination(setup);
    loop {
        sleep(LOOK_UP_INTERVAL).await;
        let addresses = resolve(host, port).await.filter(|all| !all.contains(&hub.address));
        for address in addresses.unwrap_or_default() {
            let call = async { tls::connect(connect(address).await?, Some(&hub.key)).await };
            if let Ok(Err(error)) = timeout(HANDSHAKE_DEADLINE, call).await
                && tls::is_other_hub(&error)
            {
                return;
            }
        }
    }
}

fn destination(setup: &JoinOptions) -> (&str, u16) {
    let hub = &setup.rules.listed[&setup.rules.hub];
    (hub.host.as_deref().unwrap_or_default(), setup.port.unwrap_or_default())
}

pub async fn attach_shell(hub: KnownHub, ticket: String, inbox: Inbox) {
    let attach = async {
        let mut stream = tls::connect(connect(hub.address).await?, Some(&hub.key)).await?;
        let opening = Opening { protocol: PROTOCOL, purpose: Purpose::Attach { ticket } };
        connection::write(&mut stream, &opening).await.map(|()| stream)
    };
    match timeout(HANDSHAKE_DEADLINE, attach).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => drop(inbox.send(Input::ShellAttached(stream)).await),
        Err(error) => tracing::warn!("cannot open a shell for the leader: {error}"),
    }
}

async fn answer_callbacks(listener: Option<TcpListener>, binding: &Binding) -> io::Error {
    let Some(listener) = listener else { return std::future::pending().await };
    loop {
        match listener.accept().await {
            // The fingerprint is no secret, and fits any socket's buffer.
            Ok((mut caller, _)) => drop(caller.write_all(&binding.fingerprint()).await),
            Err(error) => return error,
        }
    }
}
