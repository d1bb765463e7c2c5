//! Remembers what went to URLs that lie in each other, so that no output replaces another's files.

use super::messages::{Entry, Name, name_of};

pub struct NestedUrls {
    folders: Vec<Name>,
    /// Each is named by its whole URL.
    uploaded: Vec<Entry>,
}

impl NestedUrls {
    pub fn among<'u>(urls: impl Iterator<Item = &'u str>) -> Self {
        Self { folders: urls.map(folder_of).collect(), uploaded: Vec::new() }
    }

    /// The files that earlier outputs have put below `url`.
    pub fn files_at(&self, url: &str) -> Vec<Entry> {
        let folder = folder_of(url);
        let below = |entry: &Entry| {
            Some(Entry { name: entry.name.strip_prefix(&folder)?.into(), ..entry.clone() })
        };
        self.uploaded.iter().filter_map(below).collect()
    }

    pub fn note(&mut self, url: &str, files: Vec<Entry>) {
        let folder = folder_of(url);
        let overlaps = |other: &Name| other.starts_with(&folder) || folder.starts_with(other);
        if self.folders.iter().any(|other| *other != folder && overlaps(other)) {
            let whole = |entry: Entry| Entry { name: format!("{folder}{}", entry.name), ..entry };
            self.uploaded.extend(files.into_iter().map(whole));
        }
    }
}

fn folder_of(url: &str) -> Name {
    name_of(url.trim_end_matches('/').as_ref()) + "/"
}
