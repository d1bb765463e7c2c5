//! Frames over an established connection.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::inbox::{Inbox, Input, Stream, Task, spawn};
use crate::gang::protocol::action::Event;
use crate::gang::protocol::link::Received;
use crate::gang::protocol::message::{self, Frame};

/// Each this much of a long frame shows that the connection works.
const PART_BYTES: usize = 16 << 10;
/// For the last frames, which fit the kernel's buffer unless the other end has stopped reading.
const FLUSH_DEADLINE: Duration = Duration::from_millis(100);

pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    read_in_parts(stream, limit, async || {}).await
}

/// An error of kind `Other` is about the frame, and any other about the connection.
async fn read_in_parts<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
    between_parts: impl AsyncFn(),
) -> io::Result<T> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).await?;
    let (length, mut body) = (message::body_length(header, limit)?, Vec::new());
    loop {
        // Memory is taken as bytes arrive, not on the sender's word.
        let start = body.len();
        body.resize(length.min(start + PART_BYTES), 0);
        stream.read_exact(&mut body[start..]).await?;
        if body.len() == length {
            return message::decode(&body);
        }
        between_parts().await;
    }
}

pub async fn write(stream: &mut Stream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&message::encode(message)).await?;
    stream.flush().await
}

/// Sending never waits. Dropping it closes it at once.
pub struct Connection {
    outbox: mpsc::UnboundedSender<Bytes>,
    _reader: Task,
    writer: Task,
}

impl Connection {
    pub fn open<T: DeserializeOwned + 'static>(
        stream: Stream,
        limit: usize,
        inbox: Inbox,
        wrap: impl Fn(Received<T>) -> Event + 'static,
    ) -> Self {
        let (outbox, mut frames) = mpsc::unbounded_channel::<Bytes>();
        let (mut reader, mut writer) = tokio::io::split(stream);
        let receive = async move {
            // The inbox closes only when the node is leaving.
            let tell = async |received| drop(inbox.send(Input::Event(wrap(received))).await);
            let last = loop {
                match read_in_parts(&mut reader, limit, async || tell(Received::Part).await).await {
                    Ok(frame) => tell(Received::Frame(frame)).await,
                    // Another connection would bring the same frame again.
                    Err(it) if it.kind() == ErrorKind::Other => break Received::Frame(Frame::Bye),
                    Err(_) => break Received::Closed,
                }
            };
            tell(last).await;
        };
        // A failed write is not reported: the reader fails too, once it has read what is left.
        let transmit = async move {
            while let Some(frame) = frames.recv().await {
                if writer.write_all(&frame).await.and(writer.flush().await).is_err() {
                    return;
                }
            }
        };
        Self { outbox, _reader: spawn(receive), writer: spawn(transmit) }
    }

    pub fn send(&self, frame: Bytes) {
        let _ = self.outbox.send(frame);
    }

    pub async fn close(self) {
        drop(self.outbox);
        // What is not written by then is given up.
        let _ = tokio::time::timeout(FLUSH_DEADLINE, self.writer).await;
    }
}
