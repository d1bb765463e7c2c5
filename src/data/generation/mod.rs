//! The stored form of checkpoints: what a folder held, and the manifest that commits it.

mod manifest;
mod pending;
mod snapshot;

pub use self::manifest::{BOOKKEEPING, Generation, MANIFESTS, manifest_key, number_of};
pub use self::pending::{Listed, PENDING, PENDING_VERSION, Pending};
pub use self::snapshot::{Entry, FileId, JobSize, Kind, Snapshot, Stored};
