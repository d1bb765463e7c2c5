//! Framed messages over an established connection.

use std::io;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::inbox::{Inbox, Input, Stream, Task, spawn};
use crate::gang::protocol::action::Event;
use crate::gang::protocol::message;

pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).await?;
    let length = message::body_length(header, limit)?;
    // Memory is taken as bytes arrive, not on the sender's word.
    let mut body = Vec::new();
    stream.take(length as u64).read_to_end(&mut body).await?;
    message::decode(&body)
}

pub async fn write(stream: &mut Stream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&message::encode(message)).await?;
    stream.flush().await
}

/// Sending never waits. Dropping the link closes it.
pub struct Link {
    outbox: mpsc::UnboundedSender<Bytes>,
    _task: Task,
}

impl Link {
    /// `wrap` gets each message, and then `None` when the link closes or sends a malformed one.
    pub fn open<T: DeserializeOwned + 'static>(
        stream: Stream,
        limit: usize,
        inbox: Inbox,
        wrap: impl Fn(Option<T>) -> Event + 'static,
    ) -> Self {
        let (outbox, mut frames) = mpsc::unbounded_channel::<Bytes>();
        let (mut reader, mut writer) = tokio::io::split(stream);
        let task = spawn(async move {
            let receive = async {
                while let Ok(message) = read(&mut reader, limit).await {
                    // The inbox closes only when the node is leaving.
                    let _ = inbox.send(Input::Event(wrap(Some(message)))).await;
                }
                let _ = inbox.send(Input::Event(wrap(None))).await;
            };
            // A failed write is not reported: the reader fails too, once it has read what is left.
            let transmit = async {
                while let Some(frame) = frames.recv().await {
                    writer.write_all(&frame).await?;
                    writer.flush().await?;
                }
                io::Result::Ok(())
            };
            let _ = tokio::join!(receive, transmit);
        });
        Self { outbox, _task: task }
    }

    pub fn send(&self, frame: Bytes) {
        let _ = self.outbox.send(frame);
    }
}
