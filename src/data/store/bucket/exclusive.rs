//! Makes an object only if its key is free: by a condition, or else by looking before and after.

use reqwest::StatusCode;

use super::client::{Call, Client, Cloud, Refusal};
use super::wire::{self, Entry, STAMP};
use crate::data::fault::Fallible;

const TAKEN_CODES: [&str; 6] = [
    "BlobAlreadyExists",
    "DirectoryIsNotEmpty",
    "PathConflict",
    "PreconditionFailed",
    "XMinioObjectExistsAsDirectory",
    "XMinioParentIsObject",
];

pub fn if_free(cloud: Cloud, call: Call) -> Call {
    match cloud {
        Cloud::Google => call.header("x-goog-if-generation-match", 0),
        Cloud::S3 | Cloud::Azure => call.header("if-none-match", "*"),
    }
}

pub fn says_taken(refusal: &Refusal) -> bool {
    refusal.status == StatusCode::PRECONDITION_FAILED || TAKEN_CODES.contains(&&*refusal.code)
}

/// Whether the store does not know the condition.
pub fn rejects_condition(refusal: &Refusal) -> bool {
    refusal.status == StatusCode::NOT_IMPLEMENTED
        || matches!(&*refusal.code, "NotImplemented" | "InvalidArgument" | "UnsupportedHeader")
}

/// The object at a key.
pub struct Occupant {
    pub entry: Entry,
    /// `None` if trainit did not upload it, or if the store keeps no metadata.
    pub stamp: Option<String>,
}

pub async fn occupant(client: &Client, key: &str) -> Fallible<Option<Occupant>> {
    Ok(wire::head(client, key).await?.map(|answer| Occupant {
        entry: Entry::answered(key, &answer),
        stamp: wire::metadata(client, answer.headers(), STAMP).map(Into::into),
    }))
}
