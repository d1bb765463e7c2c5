//! Requests and pieces on a connection, and the connections to one node.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Buf;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::hearing::Hearing;
use super::link::{Frames, Link, SILENCE};
use super::messages::{Ask, Card, Frame, Piece};
use super::sealed::Sealed;
use super::shelf::PIECE;
use crate::base::frame;
use crate::base::secret::Secret;

/// It allows for one lost packet. A firewall that drops them all costs this much, once.
pub const CONNECT_DEADLINE: Duration = Duration::from_millis(1500);
/// When an unused connection is closed by the node that accepted it.
const IDLE: Duration = Duration::from_secs(60);
const SUM_BYTES: usize = 8;
const LONGEST_REQUEST: usize = 256;

const ASK: u8 = 1;
const TRAITS: u8 = 2;
const BYTES: u8 = 3;
const WAITING: u8 = 4;
const LACKS: u8 = 5;

pub struct Wire(pub Sealed);

impl Wire {
    pub async fn read_ask(&mut self) -> io::Result<Ask> {
        timeout(IDLE, self.0.readable()).await??;
        match self.0.read(LONGEST_REQUEST).await? {
            (ASK, json) => Ok(serde_json::from_slice(&json)?),
            _ => Err(frame::garbled()),
        }
    }

    pub async fn write_frame(&mut self, frame: Frame) -> io::Result<()> {
        match frame {
            Frame::Traits(traits) => self.0.write(TRAITS, &[&serde_json::to_vec(&traits)?]).await,
            Frame::Piece(Piece { bytes, sum }) => {
                self.0.write(BYTES, &[&sum.to_be_bytes(), &bytes]).await
            }
            Frame::Waiting => self.0.write(WAITING, &[]).await,
            Frame::Lacks => self.0.write(LACKS, &[]).await,
        }
    }

    async fn read_frame(&mut self) -> io::Result<Frame> {
        let (tag, mut bytes) = self.0.read(SUM_BYTES + PIECE as usize).await?;
        Ok(match tag {
            TRAITS => Frame::Traits(serde_json::from_slice(&bytes)?),
            BYTES if bytes.len() >= SUM_BYTES => {
                Frame::Piece(Piece { sum: bytes.get_u64(), bytes })
            }
            WAITING => Frame::Waiting,
            LACKS => Frame::Lacks,
            _ => return Err(frame::garbled()),
        })
    }
}

pub struct Connections {
    address: SocketAddr,
    card: Card,
    hearing: Hearing,
    unused: Arc<Mutex<Vec<(Wire, Instant)>>>,
}

impl Connections {
    pub fn new(address: SocketAddr, card: Card) -> Self {
        Self { address, card, hearing: Hearing::default(), unused: Arc::default() }
    }

    async fn dial(&self) -> io::Result<Wire> {
        let Self { address, card, hearing, .. } = self;
        let tcp = hearing.unless_silent_for(CONNECT_DEADLINE, TcpStream::connect(address)).await;
        let tcp = tcp.map_err(|cause| io::Error::other(format!("at {address}: {cause}")))?;
        let key = hex::decode(&card.tls_key).map_err(io::Error::other)?;
        let password = Secret::new(&card.password);
        let greeting = Sealed::connect(tcp, &key, &password);
        let mut sealed = hearing.unless_silent_for(SILENCE, greeting).await?;
        sealed.hearing = hearing.clone();
        Ok(Wire(sealed))
    }
}

#[async_trait]
impl Link for Connections {
    async fn ask(&self, ask: Ask) -> io::Result<Frames> {
        let unused = {
            let mut unused = self.unused.lock();
            unused.retain(|(wire, since)| since.elapsed() < IDLE / 2 && !wire.0.is_worn());
            unused.pop()
        };
        let mut wire = match unused {
            Some((wire, _)) => wire,
            None => self.dial().await?,
        };
        // It fits any socket's buffer.
        wire.0.write(ASK, &[&serde_json::to_vec(&ask)?]).await?;
        let start = (Some(wire), ask.pieces.len(), self.unused.clone());
        let frames = stream::try_unfold(start, |(wire, mut left, unused)| async move {
            let Some(mut wire) = wire else { return Ok(None) };
            let frame = wire.read_frame().await.inspect_err(|_| unused.lock().clear())?;
            match frame {
                Frame::Piece(_) if left > 1 => left -= 1,
                Frame::Piece(_) | Frame::Lacks => {
                    unused.lock().push((wire, Instant::now()));
                    return Ok(Some((frame, (None, 0, unused))));
                }
                Frame::Traits(_) | Frame::Waiting => {}
            }
            Ok(Some((frame, (Some(wire), left, unused))))
        });
        Ok(frames.boxed())
    }
}
