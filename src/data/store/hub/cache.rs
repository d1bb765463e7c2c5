//! The layout in which the hub's client keeps a repository, and so finds it with no download.
//!
//! In `models--OWNER--NAME`, `refs/REV` holds a commit, and `snapshots/COMMIT/PATH` is a link to
//! `blobs/HASH`. A blob keeps its name from commit to commit, so only changed files are fetched.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::address::HubUrl;
use super::repository::File;
use super::settings;
use crate::base::error::{Error, Result};
use crate::data::fault::OnDisk;
use crate::data::names::is_hub_cache_folder;
use crate::data::request::{Request, Unpack};
use crate::data::store::digest::{Check, Digest};
use crate::data::store::object::{Kind, Object};
use crate::data::store::reading::Body;
use crate::data::store::url::Address;
use crate::os::host::Facts;

const PIECE: u64 = 256 << 10;

/// The requests as they are to be staged. One for the cache goes to its repository's folder there, so
/// that jobs with other repositories do not remove its files, nor wait for them. Placing a request
/// again changes nothing.
pub fn placed(requests: &[Request], facts: &Facts) -> Result<Vec<Request>> {
    let mut placed: Vec<_> = requests.iter().map(|it| place(it, facts)).collect::<Result<_>>()?;
    for (dest, source) in placed.iter_mut().flat_map(|request| request.stager.others_mut()) {
        // Their own variables are not known here, but may be those of a request.
        let mut envs = requests.iter().map(|request| &request.env[..]).chain([&[][..]]);
        if let Some(url) = hub_url(source).and_then(Result::ok)
            && envs.any(|env| is_cache(dest, &facts.with_env(env)))
        {
            dest.push(folder_name(&url));
        }
    }
    Ok(placed)
}

fn hub_url(source: &str) -> Option<Result<HubUrl>> {
    Address::of(source.trim()).filter(|at| at.scheme == "hf").map(|at| HubUrl::parse(&at))
}

fn is_cache(dest: &Path, facts: &Facts) -> bool {
    settings::cache(facts).is_some_and(|cache| resolved(&cache) == resolved(dest))
}

fn folder_name(url: &HubUrl) -> String {
    format!("{}--{}", url.kind, url.repository.replace('/', "--"))
}

fn place(request: &Request, facts: &Facts) -> Result<Request> {
    let mut request = request.clone();
    let Some(url) = hub_url(&request.source).transpose()? else { return Ok(request) };
    if is_cache(&request.dest, &facts.with_env(&request.env)) {
        request.dest.push(folder_name(&url));
    }
    if is_hub_cache_folder(&request.dest) {
        if request.shard.is_some() || request.sha256.is_some() {
            return Err(Error::settings("`shard` and `sha256` do not apply to the hub's cache")
                .hint("choose a plain folder as the destination, or pin the files with @COMMIT"));
        }
        request.unpack = Unpack::Never;
    }
    Ok(request)
}

/// Without links, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let real = |part: &Path| Some(part.canonicalize().ok()?.join(path.strip_prefix(part).ok()?));
    path.ancestors().find_map(real).unwrap_or(path.clone())
}

pub struct Cache {
    folder: PathBuf,
    /// The blobs that lie there already and have their hashes.
    sound: Mutex<HashSet<PathBuf>>,
}

impl Cache {
    pub fn at(dest: &Path) -> Option<Self> {
        is_hub_cache_folder(dest).then(|| Self { folder: dest.into(), sound: Mutex::default() })
    }

    /// Notes whether the client has downloaded this blob, undamaged.
    pub async fn look_for(&self, blob: &Object, digest: Digest) {
        let size = blob.size.unwrap_or(0);
        let Some(mut pieces) = self.open(blob, 0..size) else { return };
        let mut check = Check::listed(digest, size);
        while let Some(Ok(bytes)) = pieces.next().await {
            check.update(&bytes);
            // Lets a stop through.
            tokio::task::yield_now().await;
        }
        if check.finish().is_ok() {
            self.sound.lock().insert(blob.name.clone());
        }
    }

    /// A range of a blob that `look_for` has found.
    pub fn read(&self, blob: &Object, range: Range<u64>) -> Option<Body> {
        self.sound.lock().contains(&blob.name).then(|| self.open(blob, range))?
    }

    fn open(&self, blob: &Object, range: Range<u64>) -> Option<Body> {
        let path = self.folder.join(&blob.name);
        path.metadata().ok().filter(|found| found.is_file() && Some(found.len()) == blob.size)?;
        let file = fs::File::open(&path).ok()?;
        let piece = move |start: u64| {
            let mut bytes = vec![0; PIECE.min(range.end - start) as usize];
            file.read_exact_at(&mut bytes, start).reading(&path).map(|()| Bytes::from(bytes))
        };
        Some(stream::iter(range.step_by(PIECE as usize)).map(piece).boxed())
    }
}

/// Each blob's `base` is the path of a file that has its content.
pub fn objects(revision: &str, commit: &str, files: Vec<File>) -> Vec<Object> {
    let mut objects = Vec::new();
    for file in files {
        let blob = format!("blobs/{}", file.version.rsplit(':').next().unwrap_or_default());
        let up = "../".repeat(file.path.split('/').count() + 1);
        objects.push(Object {
            name: format!("snapshots/{commit}/{}", file.path).into(),
            kind: Kind::Link(format!("{up}{blob}").into()),
            version: Some(file.version.clone()),
            ..Object::default()
        });
        let base = file.path.as_str().into();
        objects.push(Object { name: blob.into(), ..file.object(&base) });
    }
    if revision != commit {
        objects.push(Object {
            name: format!("refs/{revision}").into(),
            size: Some(commit.len() as u64),
            version: Some(commit.into()),
            ranged: true,
            ..Object::default()
        });
    }
    objects
}

/// The path in the repository of a file with the object's content. A ref has none.
pub fn origin(object: &Object) -> Option<&str> {
    Some(&*object.base).filter(|path| !path.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::request::Stager;

    #[test]
    fn the_sources_of_other_roles_are_placed_too_and_only_once() {
        let facts = Facts::default().with_env(&[("HF_HUB_CACHE".into(), "cache".into())]);
        let request = |dest: &str, other: &str| {
            let others = [(other, "hf://o/b"), ("plain", "hf://o/c"), ("cache", "s3://box/d")];
            let others = others.map(|(dest, source)| (dest.into(), source.into())).into();
            let (stager, unpack) = (Stager::Job { key: None, others }, Unpack::Never);
            [Request {
                source: "hf://o/a".into(),
                dest: dest.into(),
                stager,
                unpack,
                ..Request::default()
            }]
        };
        let expected = request("cache/models--o--a", "cache/models--o--b");
        assert_eq!(placed(&request("cache", "cache"), &facts).unwrap(), expected);
        assert_eq!(placed(&expected, &facts).unwrap(), expected);
    }
}
