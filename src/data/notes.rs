//! Messages of any length between nodes, in pieces that the control channel can carry.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// What the caller carries in one go stays well below a mebibyte, however it is escaped.
const PIECE_BYTES: usize = 128 << 10;

#[derive(Debug, Clone)]
pub enum PeerEvent {
    Piece {
        from: usize,
        text: String,
    },
    /// Nothing more will come from that node.
    Left(usize),
}

/// A message is one line of JSON.
pub fn split(message: &impl Serialize, mut carry: impl FnMut(String)) {
    let line = serde_json::to_string(message).unwrap_or_default() + "\n";
    let mut rest = line.as_str();
    while !rest.is_empty() {
        let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
        carry(piece.to_owned());
        rest = after;
    }
}

#[derive(Default)]
pub struct Assembler(HashMap<usize, String>);

impl Assembler {
    /// A message with its sender, once it is whole. The error is a node that has left, or has sent
    /// what cannot be read.
    pub fn add<T: DeserializeOwned>(
        &mut self,
        event: PeerEvent,
    ) -> Result<Option<(usize, T)>, usize> {
        let (from, text) = match event {
            PeerEvent::Piece { from, text } => (from, text),
            PeerEvent::Left(node) => {
                self.0.remove(&node);
                return Err(node);
            }
        };
        self.0.entry(from).or_default().push_str(&text);
        let Some(line) = text.ends_with('\n').then(|| self.0.remove(&from)).flatten() else {
            return Ok(None);
        };
        serde_json::from_str(&line).map(|message| Some((from, message))).map_err(|_| from)
    }
}
