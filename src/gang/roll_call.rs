//! Carries the nodes' states to the hub, and from there to whoever asks on any node.

use tokio::sync::{mpsc, oneshot};

use super::message::{Up, encode};
use super::status::SeatStatus;
use super::{Gang, Input, Uplink};

pub(super) type Asker = oneshot::Sender<Vec<SeatStatus>>;

pub struct RollCall(mpsc::Sender<Input>);

impl RollCall {
    /// `None` when this node has no link to the hub. The caller holds the deadline.
    pub async fn ask(&self) -> Option<Vec<SeatStatus>> {
        let (asker, answer) = oneshot::channel();
        self.0.send(Input::RollCall(asker)).await.ok()?;
        answer.await.ok()
    }
}

impl Gang {
    pub fn roll_call(&self) -> RollCall {
        RollCall(self.inbox.0.clone())
    }

    pub(super) fn send_status(&self) {
        if let Uplink::Linked { link, .. } = &self.uplink {
            link.send(encode(&Up::Status((self.describe)())));
        }
    }

    pub(super) fn call_roll(&mut self, asker: Asker) {
        self.send_status();
        match &self.uplink {
            // The asker may have given up.
            Uplink::Hosted(hosting) => drop(asker.send(hosting.roll((self.describe)()))),
            Uplink::Linked { link, .. } => {
                link.send(encode(&Up::RollCall));
                self.asker = Some(asker);
            }
            _ => {}
        }
    }
}
