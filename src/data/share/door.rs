//! The port on which a node passes bytes on. It has no thread while nobody is connected.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::messages::Frame;
use super::sealed::Sealed;
use super::stock::Stock;
use super::supply::Supply;
use super::wire::Wire;
use crate::base::crypto::random_hex;
use crate::base::secret::Secret;
use crate::base::tls;
use crate::data::transfer::{Engine, Session};
use crate::os::listen::listen;

/// Callers that have not shown the password yet. The oldest makes way, so idlers lock nobody out.
const MOST_GREETINGS: usize = 256;
const GREETING_DEADLINE: Duration = Duration::from_secs(15);
/// For a node that has stopped reading.
const WRITE_DEADLINE: Duration = Duration::from_secs(60);
/// Descriptors may have run out.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

pub struct Door {
    pub address: SocketAddr,
    pub tls_key: String,
    pub password: String,
    _watching: AbortOnDropHandle<()>,
}

struct Keeper {
    listener: std::net::TcpListener,
    acceptor: TlsAcceptor,
    password: Secret,
    stock: Arc<Stock>,
}

impl Door {
    /// `home` only waits for a caller. Other threads serve it, as they may block. They are not those
    /// of this node's downloads, so that a slow disk does not make it look dead.
    pub fn open(only_at: Option<IpAddr>, home: &Handle, stock: Arc<Stock>) -> io::Result<Self> {
        let _context = home.enter();
        let listener = listen(only_at, 0)?.into_std()?;
        let (address, bell) =
            (listener.local_addr()?, TcpListener::from_std(listener.try_clone()?)?);
        let (acceptor, key) = tls::acceptor().map_err(io::Error::other)?;
        let password = random_hex().map_err(io::Error::other)?;
        let keeper =
            Arc::new(Keeper { listener, acceptor, password: Secret::new(&password), stock });
        let engine = Arc::new(Engine::default());
        let watch = async move {
            loop {
                let serve = async |first: std::net::TcpStream, keeper: Arc<Keeper>| {
                    let serve = move |session: &Session| {
                        session.block_on(keeper.serve_until_idle(first).map(Ok))
                    };
                    engine.detach(serve).await.map_err(io::Error::other)?
                };
                let served = match bell.accept().await.and_then(|(first, _)| first.into_std()) {
                    Ok(first) => serve(first, keeper.clone()).await,
                    Err(error) => Err(error),
                };
                if served.is_err() {
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        };
        let _watching = AbortOnDropHandle::new(home.spawn(watch));
        Ok(Self { address, tls_key: hex::encode(key), password, _watching })
    }
}

impl Keeper {
    async fn serve_until_idle(self: Arc<Self>, first: std::net::TcpStream) -> io::Result<()> {
        let listener = TcpListener::from_std(self.listener.try_clone()?)?;
        let (mut greetings, mut callers) = (JoinSet::new(), JoinSet::new());
        let greet = |tcp| timeout(GREETING_DEADLINE, self.clone().greet(tcp));
        let mut order = VecDeque::from([greetings.spawn(greet(TcpStream::from_std(first)?))]);
        while !greetings.is_empty() || !callers.is_empty() {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((tcp, _)) => {
                        order.retain(|greeting| !greeting.is_finished());
                        order.push_back(greetings.spawn(greet(tcp)));
                        if order.len() > MOST_GREETINGS {
                            order.pop_front().inspect(|oldest| oldest.abort());
                        }
                    }
                    Err(_) => sleep(PAUSE_AFTER_FAILURE).await,
                },
                Some(greeted) = greetings.join_next() => if let Ok(Ok(Ok(wire))) = greeted {
                    callers.spawn(self.clone().serve(wire));
                },
                // A caller that has failed gets its bytes elsewhere.
                Some(_) = callers.join_next() => {}
            }
        }
        Ok(())
    }

    async fn greet(self: Arc<Self>, tcp: TcpStream) -> io::Result<Wire> {
        Sealed::accept(tcp, &self.acceptor, &self.password).await.map(Wire)
    }

    async fn serve(self: Arc<Self>, mut wire: Wire) -> io::Result<()> {
        loop {
            let ask = wire.read_ask().await?;
            let Some(mut supply) = Supply::new(&self.stock, &ask) else {
                timeout(WRITE_DEADLINE, wire.write_frame(Frame::Lacks)).await??;
                continue;
            };
            while let Some(frame) = supply.next().await {
                timeout(WRITE_DEADLINE, wire.write_frame(frame)).await??;
            }
        }
    }
}
