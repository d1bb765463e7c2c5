//! The list of objects that are about to be written or removed. Its format is stored.

use serde::{Deserialize, Serialize};

use crate::data::names::Name;

pub const PENDING: &str = ".trainit-checkpoints/pending";

pub const PENDING_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Pending {
    pub version: u32,
    /// The first generation that may name any of the objects. Zero for objects that are being pruned.
    pub number: u64,
    pub objects: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub key: Name,
    pub size: u64,
    /// It may have grown before it was uploaded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_log: bool,
}
