//! Reads what lies at a job's URL, without trainit.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt};
use serde::Deserialize;
use tokio::runtime::Runtime;

use crate::diary::Checked;
use crate::support::Minio;
use crate::view::View;

pub const BOOKKEEPING: &str = ".trainit-checkpoints/";
pub const MANIFESTS: &str = ".trainit-checkpoints/generations/";

/// One server for many jobs.
pub struct Bucket {
    pub minio: Minio,
    client: AmazonS3,
    runtime: Runtime,
}

#[derive(Clone)]
pub enum Store {
    Folder(std::sync::Arc<Bucket>, String),
    LocalPath(PathBuf),
}

#[derive(Deserialize)]
pub struct Generation {
    pub is_supplement: bool,
    snapshot: Snapshot,
}

#[derive(Deserialize)]
struct Snapshot {
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    node: usize,
    stored: Option<Stored>,
}

#[derive(Deserialize)]
struct Stored {
    key: String,
}

/// All the objects at a URL.
pub struct Contents {
    pub objects: BTreeMap<String, Vec<u8>>,
}

impl Bucket {
    pub fn start() -> Self {
        let minio = Minio::start();
        #[expect(deprecated, reason = "the client needs some provider, and speaks no TLS here")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut client = AmazonS3Builder::new().with_bucket_name("bucket").with_allow_http(true);
        for (name, value) in minio.aim(&mut Command::new("")).get_envs() {
            if let Ok(key) = name.to_str().unwrap().to_lowercase().parse() {
                client = client.with_config(key, value.unwrap().to_str().unwrap());
            }
        }
        Self { minio, client: client.build().unwrap(), runtime: Runtime::new().unwrap() }
    }

    async fn keys(&self, folder: &str) -> Vec<String> {
        let listed: Vec<_> = self.client.list(Some(&folder.into())).try_collect().await.unwrap();
        listed.iter().map(|object| object.location.as_ref()[folder.len() + 1..].into()).collect()
    }

    async fn read(&self, key: &str) -> Option<Vec<u8>> {
        match self.client.get(&object_store::path::Path::parse(key).unwrap()).await {
            Err(object_store::Error::NotFound { .. }) => None,
            found => found.unwrap().bytes().await.ok().map(Vec::from),
        }
    }
}

impl Store {
    pub fn url(&self) -> String {
        match self {
            Self::Folder(_, folder) => format!("s3://bucket/{folder}"),
            Self::LocalPath(path) => path.display().to_string(),
        }
    }

    /// Reads until the manifests have stayed the same throughout, as a node may still be at work.
    pub fn contents(&self) -> Contents {
        let manifests = |keys: Vec<String>| keys.into_iter().filter(|key| number_of(key).is_some());
        loop {
            let before = self.keys(MANIFESTS);
            let objects = self.keys("").into_iter().filter_map(|key| self.read(key));
            let contents = Contents { objects: objects.collect() };
            let read = contents.objects.keys().cloned().collect();
            if manifests(before.clone()).eq(manifests(read))
                && manifests(before).eq(manifests(self.keys(MANIFESTS)))
            {
                return contents;
            }
        }
    }

    /// In order, and each from the URL down.
    fn keys(&self, below: &str) -> Vec<String> {
        let mut keys = match self {
            Self::Folder(bucket, folder) => {
                let folder = format!("{folder}/{below}");
                bucket.runtime.block_on(bucket.keys(folder.trim_end_matches('/')))
            }
            Self::LocalPath(root) => View::of(&root.join(below)).files.into_keys().collect(),
        };
        keys.sort();
        keys.iter().map(|key| format!("{below}{key}")).collect()
    }

    fn read(&self, key: String) -> Option<(String, Vec<u8>)> {
        let bytes = match self {
            Self::Folder(bucket, folder) => {
                bucket.runtime.block_on(bucket.read(&format!("{folder}/{key}")))
            }
            Self::LocalPath(root) => std::fs::read(root.join(&key)).ok(),
        };
        Some((key, bytes?))
    }
}

/// The number of the manifest at a key.
pub fn number_of(key: &str) -> Option<u64> {
    key.strip_prefix(MANIFESTS)?.strip_suffix(".json")?.parse().ok()
}

impl Contents {
    /// By their numbers, without the void ones.
    pub fn generations(&self) -> Checked<BTreeMap<u64, Generation>> {
        #[derive(Deserialize)]
        struct Manifest {
            generation: Option<Generation>,
        }
        let mut generations = BTreeMap::new();
        for (key, bytes) in &self.objects {
            let Some(number) = number_of(key) else { continue };
            let manifest: Manifest =
                serde_json::from_slice(bytes).map_err(|why| format!("{key} is damaged: {why}"))?;
            generations.extend(manifest.generation.map(|generation| (number, generation)));
        }
        Ok(generations)
    }

    /// The folder that a generation gives a node.
    pub fn restore(&self, generation: &Generation, node: usize) -> Checked<View> {
        let mut view = View::default();
        for versions in generation.snapshot.entries.chunk_by(|a, b| a.name == b.name) {
            let entry = versions.iter().find(|entry| entry.node == node).unwrap_or(&versions[0]);
            if let Some(Stored { key }) = &entry.stored {
                let bytes = self.objects.get(key).ok_or(format!("a lost object, {key}"))?;
                view.files.insert(entry.name.clone(), bytes.clone());
            } else {
                view.folders.insert(entry.name.clone());
            }
        }
        Ok(view)
    }

    /// What another tool would take for saves.
    pub fn plain_files(&self) -> View {
        let mut files = self.objects.clone();
        files.retain(|key, _| !key.split('/').any(|name| name.starts_with(".trainit")));
        View { files, ..View::default() }
    }
}

impl Generation {
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.snapshot.entries.iter().filter_map(|entry| Some(entry.stored.as_ref()?.key.as_str()))
    }
}
