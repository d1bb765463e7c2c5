//! A hub with one repository, `lab/net`, and the CDN that it sends large files to.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use percent_encoding::percent_decode_str;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::{Value, json};

use crate::bucket_mock::parameter;
use crate::kit::{Scratch, sha256};
use crate::servers::{Answer, Asked, Web};

/// Files above this size are not in git itself.
const LARGE: usize = 100;
const PAGE: usize = 3;

type Files = BTreeMap<String, Vec<u8>>;

pub struct Hub {
    pub web: Web,
    pub cdn: Web,
    pub state: Arc<State>,
}

#[derive(Default)]
pub struct State {
    commits: Mutex<BTreeMap<String, Files>>,
    refs: Mutex<BTreeMap<String, String>>,
    /// Links that were signed with a lower number have expired.
    pub key: AtomicUsize,
}

pub fn refusal(status: u16, code: &str) -> Answer {
    Answer::new(status, "").with("X-Error-Code", code)
}

impl Hub {
    pub fn plain() -> Self {
        Self::start(|_, _| None)
    }

    /// `script` may answer in the place of the hub or the CDN, whose paths start with `/cdn/`.
    pub fn start(
        script: impl Fn(&Asked, &State) -> Option<Answer> + Send + Sync + 'static,
    ) -> Self {
        let (state, script) = (Arc::new(State::default()), Arc::new(script));
        let (own, scripted) = (state.clone(), script.clone());
        let cdn = Web::start(move |asked| scripted(asked, &own).unwrap_or_else(|| own.cdn(asked)));
        let (own, url) = (state.clone(), cdn.url.clone());
        let web = Web::start(move |it| script(it, &own).unwrap_or_else(|| own.hub(it, &url)));
        Self { web, cdn, state }
    }

    pub fn commit(&self, branch: &str, files: &[(&str, &[u8])]) -> String {
        self.state.commit(branch, files)
    }

    pub fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs([("HF_ENDPOINT", &self.web.url), ("HTTPS_PROXY", &self.web.url)])
    }

    pub fn fetching(&self, s: &Scratch, source: &str, dest: &str) -> Command {
        let mut fetch = s.fetching(source, dest);
        self.aim(&mut fetch);
        fetch
    }

    /// How often the hub was asked for a file whose path ends so.
    pub fn resolves(&self, ending: &str) -> usize {
        let is_one = |it: &&Asked| it.target.contains("/resolve/") && it.target.ends_with(ending);
        self.web.asked().iter().filter(is_one).count()
    }
}

fn git_blob(content: &[u8]) -> String {
    let object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &object))
}

fn entry(path: &str, content: &[u8]) -> Value {
    let size = content.len();
    let mut entry = json!({"type": "file", "path": path, "size": size, "oid": git_blob(content)});
    if size > LARGE {
        entry["oid"] = git_blob(b"a pointer").into();
        entry["lfs"] = json!({"oid": sha256(content), "size": size, "pointerSize": 130});
    }
    entry
}

fn parts(asked: &Asked) -> Vec<String> {
    let path = asked.target.split('?').next().unwrap();
    let decode = |part| percent_decode_str(part).decode_utf8().unwrap().into_owned();
    path.split('/').skip(1).map(decode).collect()
}

impl State {
    pub fn commit(&self, branch: &str, files: &[(&str, &[u8])]) -> String {
        let mut commits = self.commits.lock().unwrap();
        let commit = git_blob(commits.len().to_string().as_bytes());
        let files = files.iter().map(|&(path, content)| (path.into(), content.into()));
        commits.insert(commit.clone(), files.collect());
        self.refs.lock().unwrap().insert(branch.into(), commit.clone());
        commit
    }

    fn hub(&self, asked: &Asked, cdn: &str) -> Answer {
        let parts = parts(asked);
        let parts = Vec::from_iter(parts.iter().map(String::as_str));
        let (question, revision, path) = match parts[..] {
            ["api", "models" | "datasets", "lab", "net", question, revision, ref path @ ..]
            | ["lab", "net", question, revision, ref path @ ..]
            | ["datasets", "lab", "net", question, revision, ref path @ ..] => {
                (question, revision, path.join("/"))
            }
            ["api", "resolve-cache", revision, ref path @ ..] => ("raw", revision, path.join("/")),
            _ => return refusal(401, "RepoNotFound"),
        };
        let commit = self.refs.lock().unwrap().get(revision).cloned().unwrap_or(revision.into());
        let commits = self.commits.lock().unwrap();
        let Some(files) = commits.get(&commit) else { return refusal(404, "RevisionNotFound") };
        let after_commit = asked.target.split_once(&commit).unwrap_or_default().1;
        match (question, files.get(&path)) {
            ("revision", _) => Answer::new(200, json!({"sha": commit}).to_string()),
            ("tree", _) => tree(asked, files, &path),
            (_, None) => refusal(404, "EntryNotFound"),
            ("raw", Some(content)) => Answer::file(asked, content, "1"),
            (_, Some(content)) if content.len() > LARGE => {
                let link =
                    format!("{cdn}/cdn/{commit}{after_commit}?sig={}", self.key.load(SeqCst));
                Answer::new(302, "Found").with("Location", link)
            }
            _ => Answer::new(307, "")
                .with("Location", format!("/api/resolve-cache/{commit}{after_commit}")),
        }
    }

    fn cdn(&self, asked: &Asked) -> Answer {
        if parameter(asked, "sig") != Some(self.key.load(SeqCst).to_string()) {
            return Answer::new(403, "expired");
        }
        let parts = parts(asked);
        Answer::file(asked, &self.commits.lock().unwrap()[&parts[1]][&parts[2..].join("/")], "1")
    }
}

fn tree(asked: &Asked, files: &Files, folder: &str) -> Answer {
    let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    let is_recursive = parameter(asked, "recursive").is_some_and(|it| it == "true");
    let mut entries = BTreeMap::new();
    for (path, content) in files {
        let Some(rest) = path.strip_prefix(&prefix) else { continue };
        if let Some((inner, _)) = rest.split_once('/') {
            let path = format!("{prefix}{inner}");
            let oid = git_blob(b"a tree");
            entries.insert(
                path.clone(),
                json!({"type": "directory", "path": path, "size": 0, "oid": oid}),
            );
        }
        if is_recursive || !rest.contains('/') {
            entries.insert(path.clone(), entry(path, content));
        }
    }
    if entries.is_empty() {
        return refusal(404, "EntryNotFound");
    }
    let start = parameter(asked, "cursor").map_or(0, |cursor| cursor.parse().unwrap());
    let page = Value::from_iter(entries.values().skip(start).take(PAGE).cloned());
    let answer = Answer::new(200, page.to_string());
    if start + PAGE >= entries.len() {
        return answer;
    }
    let url = format!("http://{}{}", asked.header("host"), asked.target.split('?').next().unwrap());
    let next = format!("{url}?recursive={is_recursive}&cursor={}", start + PAGE);
    answer.with("Link", format!(r#"<{url}>; rel="first", <{next}>; rel="next""#))
}
