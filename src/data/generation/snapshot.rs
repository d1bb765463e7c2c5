//! The state of a checkpoint folder over all nodes, at a moment when no save was under way.

use serde::{Deserialize, Serialize};

use crate::data::folders::Moment;
use crate::data::names::Name;

/// Names one version of one file. It is random, and travels with the file to other nodes.
pub type FileId = u64;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Random. It is new after `--resume` has gone back, and for an empty store.
    #[serde(default)]
    pub lineage: u64,
    /// Counts the times that something was found whole, across restarts.
    pub sequence: u64,
    /// When that last happened.
    pub taken: Moment,
    pub size: JobSize,
    /// The first `sequence` that had this size.
    pub size_since: u64,
    /// Sorted by name, then by node. A name has several only if several nodes wrote it.
    pub entries: Vec<Entry>,
}

/// Saves have the same files only while this stays the same.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSize {
    pub ranks: u32,
    /// Nodes that share the folder count once.
    pub folders: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Name,
    /// The place in rank order of the node that wrote it.
    pub node: u32,
    pub id: FileId,
    pub kind: Kind,
    pub size: u64,
    pub time: Moment,
    pub mode: u32,
    /// The user and the group, if trainit ran as another user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<(u32, u32)>,
    /// The `sequence` that brought it. Zero for what was there before, and is no save.
    pub written: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_log: bool,
    /// The save that it names, if it is a file such as `latest`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub points_to: Option<Name>,
    /// In a manifest, every file has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<Stored>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    File,
    Folder,
    /// With its target.
    Link(Name),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    /// Below the checkpoint's URL.
    pub key: Name,
    /// CRC-64/NVME. A zip file holds its own CRC-32, which would cancel out in another.
    pub checksum: u64,
}

impl Snapshot {
    /// One entry for each name: the node's own, or else the lowest node's.
    pub fn for_node(&self, node: u32) -> impl Iterator<Item = &Entry> {
        let versions = self.entries.chunk_by(|a, b| a.name == b.name);
        versions.map(move |all| all.iter().find(|entry| entry.node == node).unwrap_or(&all[0]))
    }

    /// With no entries.
    pub fn header(&self) -> Self {
        Self { entries: Vec::new(), ..*self }
    }

    pub fn sort(&mut self) {
        self.entries.sort_by(|a, b| (&a.name, a.node).cmp(&(&b.name, b.node)));
    }
}
