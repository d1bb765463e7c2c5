//! Files and listings, as WebHDFS writes them in JSON.

use serde::Deserialize;

use super::file_system::Status;
use crate::data::store::hdfs::path::with_slash;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    #[serde(default)]
    pub path_suffix: String,
    pub r#type: Type,
    pub length: u64,
    pub modification_time: i64,
    pub file_id: Option<u64>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub enum Type {
    File,
    Directory,
    Symlink,
}

#[derive(Deserialize)]
pub struct FileStatus<T> {
    #[serde(rename = "FileStatus")]
    pub inner: T,
}

#[derive(Deserialize)]
pub struct Entries {
    #[serde(rename = "FileStatuses")]
    pub inner: FileStatus<Vec<Entry>>,
}

#[derive(Deserialize)]
pub struct DirectoryListing {
    #[serde(rename = "DirectoryListing")]
    pub page: Page,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    pub partial_listing: Entries,
    pub remaining_entries: u64,
}

impl Entry {
    /// `asked` is its own path, or its folder's.
    pub fn status(self, asked: &str) -> Status {
        let name = self.path_suffix;
        let path = if name.is_empty() { asked.into() } else { with_slash(asked) + &name };
        let time = self.modification_time.max(0) as u64;
        Status { path, is_folder: self.r#type == Type::Directory, size: self.length, time }
    }
}
