//! The way to one other node.

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::messages::{Ask, Frame};

/// How often a node that has nothing to send says so.
pub const BEAT: Duration = Duration::from_millis(500);
/// After this long without a byte, a node counts as down.
pub const SILENCE: Duration = Duration::from_secs(3);

pub type Frames = BoxStream<'static, io::Result<Frame>>;

#[async_trait]
pub trait Link: Send + Sync {
    /// The frames end with the last piece that was asked for, or with `Frame::Lacks`. Silence is an
    /// error.
    async fn ask(&self, ask: Ask) -> io::Result<Frames>;
}
