//! A node's way to the hub: dial until admitted.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::link::Stream;
use super::tls::{self, Binding, Prover};
use super::{HANDSHAKE_DEADLINE, connect, link, listen, resolve};
use crate::base::error::Error;
use crate::gang::Identity;
use crate::gang::message::{Answer, Entrant, Hello, MAX_OPENING_BYTES, Opening, PROTOCOL, Purpose};

/// The pause between tries grows with the wait: quick for a hub that is just starting, and gentle
/// on name servers when hundreds of nodes wait for minutes.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub enum Progress {
    Admitted(Box<Admitted>),
    NotYet { why: String },
    Never(Error),
}

pub struct Admitted {
    pub stream: Stream,
    pub hub: KnownHub,
    pub own_address: IpAddr,
    pub login_key: Option<String>,
}

/// The hub that admitted this node, and no other.
#[derive(Clone)]
pub struct KnownHub {
    address: SocketAddr,
    key: Vec<u8>,
}

impl KnownHub {
    pub async fn attach(self, ticket: String) -> io::Result<Stream> {
        let attach = async {
            let mut stream = tls::connect(connect(self.address).await?, Some(&self.key)).await?;
            let opening = Opening { protocol: PROTOCOL, purpose: Purpose::Attach { ticket } };
            link::write(&mut stream, &opening).await?;
            Ok(stream)
        };
        timeout(HANDSHAKE_DEADLINE, attach).await?
    }
}

pub struct Dialler {
    pub identity: Rc<Identity>,
    pub host: String,
    pub port: u16,
    pub entrant: Entrant,
}

impl Dialler {
    /// Ends when admitted or refused for good; the caller holds the deadline.
    pub async fn run<E: From<Progress>>(self, inbox: mpsc::Sender<E>) {
        let started = Instant::now();
        loop {
            let progress = self.try_once().await;
            let settled = !matches!(progress, Progress::NotYet { .. });
            if inbox.send(progress.into()).await.is_err() || settled {
                return;
            }
            sleep((started.elapsed() / 32).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    async fn try_once(&self) -> Progress {
        let port = self.port;
        let mut why = "its name does not resolve".to_owned();
        for address in resolve(&self.host, port).await.unwrap_or_default() {
            why = match connect(address).await {
                Ok(tcp) => match timeout(HANDSHAKE_DEADLINE, self.handshake(tcp, address)).await {
                    Ok(Ok(progress)) => return progress,
                    Ok(Err(error)) => format!("port {port} does not answer as trainit: {error}"),
                    Err(_) => format!("port {port} is open, but nothing answers"),
                },
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    format!("nothing listens on port {port} yet")
                }
                Err(error) => format!("cannot reach {address}: {error}"),
            };
        }
        Progress::NotYet { why }
    }

    async fn handshake(&self, tcp: TcpStream, address: SocketAddr) -> io::Result<Progress> {
        let own_address = tcp.local_addr()?.ip();
        let mut stream = tls::connect(tcp, None).await?;
        let binding = Binding::of(&stream)?;
        let token = self.identity.token.as_ref();
        let callback = token.is_none().then(|| listen(None, 0)).transpose()?;
        let mut entrant = self.entrant.clone();
        entrant.peer.address = Some(own_address);
        let hello = Hello {
            job_id: self.identity.job_id.clone(),
            shape: self.identity.shape.clone(),
            program: self.identity.program.clone(),
            proof: token.map(|token| binding.prove(Prover::Member, token)),
            callback_port: callback
                .as_ref()
                .map(TcpListener::local_addr)
                .transpose()?
                .map(|a| a.port()),
            entrant,
        };
        let opening = Opening { protocol: PROTOCOL, purpose: Purpose::Join(Box::new(hello)) };
        link::write(&mut stream, &opening).await?;
        let answer = tokio::select! {
            answer = link::read(&mut stream, MAX_OPENING_BYTES) => answer?,
            error = answer_callbacks(callback, &binding) => return Err(error),
        };
        Ok(match answer {
            Answer::Welcome { proof, .. }
                if !binding.accepts(Prover::Hub, token, proof.as_deref()) =>
            {
                Progress::NotYet {
                    why: "what answers there cannot prove the job's token".to_owned(),
                }
            }
            Answer::Welcome { login_key, .. } => {
                let hub = KnownHub { address, key: tls::hub_key(&stream).unwrap_or_default() };
                Progress::Admitted(Box::new(Admitted { stream, hub, own_address, login_key }))
            }
            Answer::Refused { reason, retry: true } => Progress::NotYet { why: reason },
            Answer::Refused { reason, retry: false } => Progress::Never(
                Error::settings(format!("the leader `{}` refused this node: {reason}", self.host))
                    .hint(format!(
                        "give every node the same trainit, token and settings (here: {}); \
                         if another job uses port {}, set --gang-port",
                        self.identity.shape, self.port
                    )),
            ),
        })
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
