//! What a download tells about the files that it shares.

use std::fs::File;

use crate::data::id::Id;
use crate::data::store::Object;

/// Each has a size above zero, and can be read in ranges.
pub trait Files: Send + Sync {
    fn count(&self) -> usize;

    fn object(&self, index: usize) -> &Object;

    fn bytes(&self) -> u64 {
        (0..self.count()).filter_map(|index| self.object(index).size).fold(0, u64::saturating_add)
    }

    /// Names these very bytes. Only a node that has listed the source can know it.
    fn key(&self, object: &Object) -> Option<Id>;

    /// The file that has the object's bytes as they were sent, if there is one.
    fn open(&self, index: usize) -> Option<File>;
}
