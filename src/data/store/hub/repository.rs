//! A repository's commits and files, as the hub's API lists them.

use std::sync::Arc;

use reqwest::header::{HeaderMap, LINK};
use serde_json::Value;
use url::Url;

use super::address::{HubUrl, stays_inside};
use super::client::Client;
use super::refusal;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::net;
use crate::data::store::glob::Glob;
use crate::data::store::object::{Object, split_key};
use crate::data::transfer::{Agreement, Progress, retry};

// A version starts with what its hash is of: a large file, a file in git, or only git's pointer.
pub const SHA256: &str = "sha256:";
pub const GIT_BLOB: &str = "git:";
const POINTER: &str = "pointer:";

pub struct Repository {
    pub url: HubUrl,
    pub client: Client,
    pub progress: Arc<Progress>,
    pub agreement: Option<Arc<dyn Agreement>>,
}

pub struct File {
    pub path: String,
    pub size: u64,
    /// The kind of hash, a colon, and its digits.
    pub version: String,
}

impl File {
    /// The file as an object below the folder `base`.
    pub fn object(self, base: &Arc<str>) -> Object {
        Object {
            name: self.path[base.len()..].into(),
            base: base.clone(),
            size: Some(self.size),
            version: Some(self.version),
            ranged: true,
            ..Object::default()
        }
    }
}

/// The files that a URL's path means.
pub enum Selection {
    One(File),
    /// With the folder that they are named from, which ends in a slash unless it is empty.
    Below(String, Vec<File>),
}

impl Repository {
    /// The commit that the URL's revision is at now, or was when the job's first node asked.
    pub async fn resolve(&self) -> Fallible<String> {
        if is_hash(&self.url.revision) {
            return Ok(self.url.revision.clone());
        }
        let url = self.api("revision", &self.url.revision, "");
        let answer = self.client.successful(self.client.ask(url, None).await?)?;
        let about = json(&net::read_text(answer, self.client.limits.idle_timeout).await?)?;
        let found = about["sha"].as_str().filter(|sha| is_hash(sha)).ok_or_else(unfit)?.into();
        let Some(agreement) = &self.agreement else { return Ok(found) };
        let HubUrl { kind, repository, revision, .. } = &self.url;
        let agreed = agreement.settle(&format!("hf://{kind}/{repository}@{revision}"), found).await;
        Some(agreed).filter(|sha| is_hash(sha)).ok_or_else(unfit)
    }

    /// The file, the folder or the matches at the URL's path, whichever is found first.
    pub async fn select(&self, commit: &str) -> Fallible<Selection> {
        let path = &self.url.path;
        let folder = if path.is_empty() { String::new() } else { format!("{path}/") };
        // A name that is no valid pattern may still be a file's.
        let glob = Glob::new(path);
        let base = if let Ok(Some(glob)) = &glob { &glob.base } else { &folder };
        let mut files = self.tree(commit, base, true).await?;
        if files.is_empty() && !path.is_empty() && *base == folder {
            files = self.tree(commit, split_key(path).0, false).await?;
        }
        if let Some(index) = files.iter().position(|file| file.path == *path) {
            return Ok(Selection::One(files.swap_remove(index)));
        }
        let is_folder = files.iter().any(|file| file.path.starts_with(&folder));
        let glob = if is_folder { None } else { glob? };
        files.retain(|file| match &glob {
            Some(glob) => file.path.starts_with(&glob.base) && glob.matches(&file.path),
            None => file.path.starts_with(&folder),
        });
        if files.is_empty() {
            let what = if glob.is_some() { "file that matches" } else { "such file or folder" };
            return Err(Error::data(format!("the repository has no {what}"))
                .hint("check the path and the revision; `*` stays within one name")
                .into());
        }
        Ok(Selection::Below(glob.map_or(folder, |glob| glob.base), files))
    }

    /// Where the hub sends a file, or a link to it.
    pub fn file_url(&self, commit: &str, path: &str) -> Url {
        let kind = Some(self.url.kind).filter(|kind| *kind != "models");
        let parts = kind.into_iter().chain(self.url.repository.split('/'));
        self.client.url(&Vec::from_iter(parts.chain(["resolve", commit]).chain(path.split('/'))))
    }

    fn api(&self, question: &str, revision: &str, folder: &str) -> Url {
        let parts = ["api", self.url.kind].into_iter().chain(self.url.repository.split('/'));
        let parts = parts.chain([question, revision]).chain(folder.split_terminator('/'));
        self.client.url(&Vec::from_iter(parts))
    }

    /// The files in a folder, or none if there is no such folder.
    async fn tree(&self, commit: &str, folder: &str, is_recursive: bool) -> Fallible<Vec<File>> {
        let mut url = self.api("tree", commit, folder);
        url.set_query(is_recursive.then_some("recursive=true"));
        let (mut files, mut may_be_absent) = (Vec::new(), !folder.is_empty());
        loop {
            // Each page is retried by itself, as a new start would spend the rate limit again.
            let page = || self.page(&url, may_be_absent);
            let (entries, next) =
                retry(&self.url.repository, &self.client.limits, &self.progress, page).await?;
            for entry in entries.iter().filter(|entry| entry["type"] == "file") {
                files.push(file(entry)?);
            }
            match next {
                None => return Ok(files),
                Some(next) if next == url => return Err(unfit()),
                Some(next) => (url, may_be_absent) = (next, false),
            }
        }
    }

    /// Its entries, and the next page.
    async fn page(&self, url: &Url, may_be_absent: bool) -> Fallible<(Vec<Value>, Option<Url>)> {
        let answer = self.client.ask(url.clone(), None).await?;
        if may_be_absent && refusal::lacks_entry(&answer) {
            return Ok((Vec::new(), None));
        }
        let answer = self.client.successful(answer)?;
        let next = next_link(answer.headers()).map(|link| answer.url().join(link));
        let next = next.transpose().map_err(|_| unfit())?;
        match json(&net::read_text(answer, self.client.limits.idle_timeout).await?)? {
            Value::Array(entries) => Ok((entries, next)),
            _ => Err(unfit()),
        }
    }
}

fn file(entry: &Value) -> Fallible<File> {
    let path = entry["path"].as_str().ok_or_else(unfit)?;
    if !stays_inside(path) {
        return Err(Fault::data(format!("{} leads outside the destination", shown(path.as_ref()))));
    }
    let blob = entry["oid"].as_str().filter(|oid| is_hash(oid)).ok_or_else(unfit)?;
    // The hub masks the hashes of a gated repository, and has none for what only Xet stores.
    let version = match entry["lfs"]["oid"].as_str().filter(|oid| is_hash(oid)) {
        Some(sha256) => format!("{SHA256}{sha256}"),
        None if entry["lfs"].is_null() && entry["xetHash"].is_null() => format!("{GIT_BLOB}{blob}"),
        None => format!("{POINTER}{blob}"),
    };
    Ok(File { path: path.into(), size: entry["size"].as_u64().ok_or_else(unfit)?, version })
}

/// Of SHA-1 or SHA-256, in full.
fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
}

/// The target in `<URL>; rel="next"`.
fn next_link(headers: &HeaderMap) -> Option<&str> {
    let values = headers.get_all(LINK).into_iter().filter_map(|value| value.to_str().ok());
    let mut links = values.flat_map(|value| value.split('<')).filter_map(|it| it.split_once('>'));
    links.find(|(_, about)| about.replace(['"', ' '], "").contains(";rel=next")).map(|it| it.0)
}

fn json(text: &str) -> Fallible<Value> {
    serde_json::from_str(text)
        .map_err(|why| if why.is_eof() { Fault::closed_early() } else { unfit() })
}

fn unfit() -> Fault {
    Error::settings("the answer is not one that the hub gives")
        .hint("check HF_ENDPOINT, and that no proxy asks to sign in")
        .into()
}
