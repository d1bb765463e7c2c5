//! What is waiting to be written to the record.

use std::sync::mpsc::SyncSender;

use super::view;
use crate::node::state::NodeState;
use crate::record::{Node, Reading};

/// Beyond this many unwritten readings the series has gaps, though the figures count them all.
const MAX_READINGS: usize = 100_000;
/// The writer is woken whenever this many more are waiting.
const READINGS_A_WRITE: usize = 5_000;

pub struct Pending {
    /// What the record has besides the node's state. Setting `ended` asks for the last write.
    pub node: Node,
    pub readings: Vec<Reading>,
    pub written_readings: u64,
    pub wake_writer: SyncSender<()>,
}

impl Pending {
    pub fn queue(&mut self, reading: Reading) {
        if self.readings.len() >= MAX_READINGS {
            self.node.dropped_readings += 1;
            return;
        }
        self.readings.push(reading);
        if self.readings.len().is_multiple_of(READINGS_A_WRITE) {
            // One waiting wake-up is enough.
            let _ = self.wake_writer.try_send(());
        }
    }

    pub fn with(&self, state: &NodeState) -> Node {
        view::of(&state.lock(), &self.node)
    }
}
