//! Framed messages over an established connection.

use std::io;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::gang::message;

pub type Stream = tokio_rustls::TlsStream<TcpStream>;

/// What arrives on a link; `None` when it has closed or spoken nonsense.
pub type Inbound<T> = Option<T>;

pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).await?;
    let length = message::body_length(header, limit).map_err(io::Error::other)?;
    // Memory is taken as bytes arrive, not on the sender's word.
    let mut body = Vec::new();
    stream.take(length as u64).read_to_end(&mut body).await?;
    message::decode(&body).map_err(io::Error::other)
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    stream.write_all(&message::encode(message)).await?;
    stream.flush().await
}

/// Sending never waits. Dropping the link closes it.
pub struct Link {
    outbox: mpsc::UnboundedSender<Bytes>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub fn open<T: DeserializeOwned + 'static, E: 'static>(
        stream: Stream,
        limit: usize,
        inbox: mpsc::Sender<E>,
        wrap: impl Fn(Inbound<T>) -> E + 'static,
    ) -> Self {
        let (outbox, mut frames) = mpsc::unbounded_channel::<Bytes>();
        let (mut reader, mut writer) = tokio::io::split(stream);
        let task = tokio::task::spawn_local(async move {
            let receive = async {
                while let Ok(message) = read(&mut reader, limit).await {
                    // The inbox closes only when the node is leaving.
                    let _ = inbox.send(wrap(Some(message))).await;
                }
                let _ = inbox.send(wrap(None)).await;
            };
            // A failed write ends nothing: the reader finds the same, after what is still to read.
            let transmit = async {
                while let Some(frame) = frames.recv().await {
                    writer.write_all(&frame).await?;
                    writer.flush().await?;
                }
                io::Result::Ok(())
            };
            let _ = tokio::join!(receive, transmit);
        });
        Self { outbox, _task: AbortOnDropHandle::new(task) }
    }

    pub fn send(&self, frame: impl Into<Bytes>) {
        let _ = self.outbox.send(frame.into());
    }
}
