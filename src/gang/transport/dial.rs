//! A node's way to the hub: dial until admitted.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::inbox::{Inbox, Input, KnownHub};
use super::link;
use super::setup::JoinOptions;
use super::socket::{HANDSHAKE_DEADLINE, connect, listen, resolve};
use super::tls::{self, Binding, Prover};
use crate::base::error::Error;
use crate::gang::protocol::action::Event;
use crate::gang::protocol::ids::Counters;
use crate::gang::protocol::message::{
    Answer, Hello, MAX_OPENING_BYTES, Opening, PROTOCOL, Purpose,
};

/// The pause between tries grows with the wait: quick for a hub that is just starting, and gentle
/// on name servers when hundreds of nodes wait for minutes.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Ends when admitted or refused for good; the caller holds the deadline.
pub async fn dial(setup: Rc<JoinOptions>, counters: Counters, inbox: Inbox) {
    let started = Instant::now();
    loop {
        let input = try_once(&setup, counters).await;
        let settled = !matches!(input, Input::Event(Event::DialFailed(_)));
        if inbox.send(input).await.is_err() || settled {
            return;
        }
        sleep((started.elapsed() / 32).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn try_once(setup: &JoinOptions, counters: Counters) -> Input {
    let (host, port) = destination(setup);
    let mut why = "its name does not resolve".to_owned();
    for address in resolve(host, port).await.unwrap_or_default() {
        why = match connect(address).await {
            Ok(tcp) => match timeout(HANDSHAKE_DEADLINE, greet(setup, tcp, counters)).await {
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

async fn greet(setup: &JoinOptions, tcp: TcpStream, counters: Counters) -> io::Result<Input> {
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
        counters,
    };
    let opening = Opening { protocol: PROTOCOL, purpose: Purpose::Join(Box::new(hello)) };
    link::write(&mut stream, &opening).await?;
    let answer = tokio::select! {
        answer = link::read(&mut stream, MAX_OPENING_BYTES) => answer?,
        error = answer_callbacks(callback, &binding) => return Err(error),
    };
    Ok(Input::Event(match answer {
        Answer::Welcome { proof, login_key } => {
            if binding.accepts(Prover::Hub, token, proof.as_deref()) {
                let key = tls::hub_key(&stream).unwrap_or_default();
                let hub = KnownHub { address, key, dialled_from };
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

fn destination(setup: &JoinOptions) -> (&str, u16) {
    let hub = &setup.rules.listed[&setup.rules.hub];
    (hub.host.as_deref().unwrap_or_default(), setup.port.unwrap_or_default())
}

pub async fn attach_shell(hub: KnownHub, ticket: String, inbox: Inbox) {
    let attach = async {
        let mut stream = tls::connect(connect(hub.address).await?, Some(&hub.key)).await?;
        let opening = Opening { protocol: PROTOCOL, purpose: Purpose::Attach { ticket } };
        link::write(&mut stream, &opening).await.map(|()| stream)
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
