//! What nodes say to the leader, and to each other, about shared downloads.

use std::net::SocketAddr;
use std::ops::Range;

use bytes::Bytes;
use crc_fast::CrcAlgorithm::Crc64Nvme;
use serde::{Deserialize, Serialize};

/// Names a source's line. It is too short to be the key of any file.
pub type LineId = u64;

/// How to get bytes from a node. Only admitted nodes are shown it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub node: usize,
    pub name: String,
    /// A loopback address stands for the leader's machine.
    pub address: SocketAddr,
    pub tls_key: String,
    pub password: String,
}

/// Whom a node is to ask, in this order.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub suppliers: Vec<Card>,
    /// How many of them are still fetching. The others follow, and only hold bytes.
    pub fetching: usize,
}

/// Carried by the control channel.
#[derive(Serialize, Deserialize)]
pub enum Note {
    /// To the leader. A node that is not fetching only passes on what it has.
    Stand {
        line: LineId,
        card: Card,
        is_fetching: bool,
    },
    Placed {
        line: LineId,
        place: Place,
    },
    /// To the leader: that supplier is slow, damages bytes or cannot be reached.
    Complain {
        line: LineId,
        of: usize,
    },
    /// To the leader: names that may move, each with a revision.
    Propose {
        in_use: Vec<(String, String)>,
        wanted: Vec<(String, String)>,
    },
    Agreed {
        name: String,
        revision: String,
    },
}

/// One node's request to another, for these pieces of a file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ask {
    pub key: u128,
    pub pieces: Range<u32>,
}

pub enum Frame {
    /// Ahead of the first piece, unless it is the default.
    Traits(Traits),
    Piece(Piece),
    /// The next piece is on its way to this node.
    Waiting,
    /// It ends the answer early.
    Lacks,
}

/// What the store told of an object only as it was read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Traits {
    pub is_encoded: bool,
    pub time: Option<(i64, u32)>,
}

#[derive(Clone)]
pub struct Piece {
    pub bytes: Bytes,
    /// Made by the node that had them from the store.
    pub sum: u64,
}

impl Piece {
    pub fn new(bytes: Bytes) -> Self {
        Self { sum: crc_fast::checksum(Crc64Nvme, &bytes), bytes }
    }

    pub fn is_sound(&self) -> bool {
        crc_fast::checksum(Crc64Nvme, &self.bytes) == self.sum
    }
}
