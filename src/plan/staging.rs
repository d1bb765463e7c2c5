//! Which data this node stages, and which folders it uploads.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Job;
use super::placeholders::names_in;
use crate::cluster::{Member, Role};
use crate::data::{Output, Reach, Request, Shard, Stager, Stock, check_output, check_url, limits};
use crate::digest::Digest;
use crate::error::Error;
use crate::settings::{Problems, Settings, Source, Upload};
use crate::sourced::Sourced;

impl Job {
    pub(super) fn requests(&self, settings: &Settings, problems: &mut Problems) -> Vec<Request> {
        let Some(sources) = &settings.data else { return Vec::new() };
        let mut requests = Vec::new();
        for source in sources.value.iter().filter(|source| takes(source, self.me().role)) {
            if source.shard && self.decided.open_total.is_some() {
                let message = format!("{}: a shard needs the number of workers", sources.origin);
                problems.push(Error::settings(message).hint("pass --nnodes N"));
            }
            // A source is left alone: it fails by itself if it is misspelt.
            let spelt = self.refuse_unknown_names(&source.dest);
            problems.check(spelt.map_err(|why| why.context(&sources.origin)));
            let node = |member: &Member| (member.role, member.node_rank);
            let takers = self.cluster.members.iter().filter(|member| takes(source, member.role));
            let takers: BTreeSet<_> = takers.map(node).collect();
            let index = takers.range(..node(self.me())).count() as u32;
            requests.push(Request {
                source: self.node_text(&source.source, &sources.origin, problems),
                dest: self.in_workdir(self.node_text(&source.dest, &sources.origin, problems)),
                unpack: source
                    .unpack
                    .or(settings.unpack.as_ref().map(|u| u.value))
                    .unwrap_or_default(),
                sha256: source.sha256.clone(),
                shard: source.shard.then_some(Shard { index, count: takers.len() as u32 }),
                overlay: source.overlay,
                env: transfer_limits(settings).into_iter().chain(source.env.clone()).collect(),
                unsafe_entries: settings
                    .unsafe_entries
                    .as_ref()
                    .map(|u| u.value)
                    .unwrap_or_default(),
                ..Request::default()
            });
        }
        for request in requests.iter().filter(|request| !request.source.is_empty()) {
            problems.check(check_url(&request.source).map_err(|why| why.context(&sources.origin)));
        }
        requests
    }

    /// Tells staging which files on a shared volume are those of this job's other nodes.
    pub(super) fn stager(&self, settings: &Settings) -> Stager {
        let (members, me) = (&self.cluster.members, self.me());
        let sources = settings.data.as_ref().map_or(&[][..], |sources| &sources.value);
        let mut key = Digest::default();
        for Source { source, dest, roles, .. } in sources {
            key.add(source).add(dest).add(format!("{roles:?}"));
        }
        key.add(members.first().and_then(|first| first.host.as_deref()).unwrap_or(""));
        key.add(self.decided.base_port.to_le_bytes());
        let has_peers = members.len() > 1 || self.decided.open_total.is_some();
        let others = sources.iter().filter(|source| {
            !takes(source, me.role) && members.iter().any(|member| takes(source, member.role))
        });
        let others = others.filter_map(|Source { source, dest, .. }| {
            Some((self.in_workdir(self.expand(dest).ok()?), self.expand(source).ok()?))
        });
        Stager::Job { key: has_peers.then(|| key.finish()), others: others.collect() }
    }

    pub(super) fn uploads(&self, settings: &Settings, problems: &mut Problems) -> Vec<Output> {
        let Some(uploads) = &settings.output else { return Vec::new() };
        let me = self.me();
        let same_node = |other: &Member| (other.role, other.node_rank) == (me.role, me.node_rank);
        let first_copy = !self.cluster.members[..self.cluster.me].iter().any(same_node);
        let joining = self.cluster.members.iter().filter(|member| member.joins).count();
        let has_peers = joining > 1 || self.decided.open_total.is_some();
        let mut outputs = Vec::new();
        for (number, Upload { dir, url }) in uploads.value.iter().enumerate() {
            let names = names_in(url.as_ref());
            let has = |name: &str| names.iter().any(|found| found == name);
            let has_own_url = has("node_rank") || (has("role") && has("role_index"));
            let output = Output {
                dir: self.in_workdir(self.node_text(dir, &uploads.origin, problems)),
                url: self.node_text(url, &uploads.origin, problems),
                env: transfer_limits(settings),
                number,
                before: Stock::default(),
                reach: match () {
                    () if !has_peers => Reach::NoOthers,
                    () if has_own_url => Reach::OwnUrls,
                    () => Reach::OneUrl,
                },
            };
            // Found now, and not after hours of training.
            let checked =
                [dir, url].into_iter().try_for_each(|text| self.refuse_unknown_names(text));
            let checked = checked.and_then(|()| refuse_shell_notation(dir));
            let checked = checked.and_then(|()| match output.url.is_empty() {
                true => Ok(()),
                false => check_output(&output),
            });
            problems.check(checked.map_err(|why| why.context(&uploads.origin)));
            // A server's %{node_rank} would give it a training node's URL.
            if first_copy && (me.role.trains() || has("role") || !has_own_url) {
                outputs.push(output);
            }
        }
        outputs
    }

    /// As `node_text`, for text that is no setting.
    pub fn expand(&self, text: &str) -> crate::error::Result<String> {
        self.with_node_values(|values| values.expand_str(text)).unwrap_or_else(|| Ok(text.into()))
    }

    /// The text with the placeholders that have one value for the whole node filled in.
    pub(super) fn node_text(&self, text: &str, origin: &str, problems: &mut Problems) -> String {
        let expanded = self.with_node_values(|values| values.expand_str(text));
        expanded
            .and_then(|text| problems.check(text.map_err(|why| why.context(origin))))
            .unwrap_or_default()
    }

    /// A relative path means the same to trainit as to the command.
    fn in_workdir(&self, path: String) -> std::path::PathBuf {
        self.workdir.clone().unwrap_or_default().join(path)
    }
}

fn refuse_shell_notation(dir: &str) -> crate::error::Result<()> {
    if dir.starts_with("./")
        || !(dir.starts_with("~/") || dir.starts_with('$') || dir.contains('*'))
    {
        return Ok(());
    }
    Err(Error::settings(format!("no shell has expanded `{dir}`"))
        .hint("name one folder or file in full; for a path of that very name, start with ./"))
}

fn takes(source: &Source, role: Role) -> bool {
    match &source.roles[..] {
        // A share that went to a server would be trained on by nobody.
        [] => role.trains() || !source.shard,
        roles => roles.contains(&role),
    }
}

/// Staging reads its limits as variables, so that one source's `env` can overrule them.
pub fn transfer_limits(settings: &Settings) -> Vec<(String, String)> {
    let time = |time: &Option<Sourced<Duration>>| {
        time.as_ref().map(|time| humantime::format_duration(time.value).to_string())
    };
    let size = settings.max_unpacked_size.as_ref().map(|size| size.value.as_u64().to_string());
    let values = [
        (limits::MAX_ENTRIES, settings.max_entries.as_ref().map(|n| n.value.to_string())),
        (limits::MAX_UNPACKED_SIZE, size),
        (limits::IDLE_TIMEOUT, time(&settings.idle_timeout)),
        (limits::RETRY_TIMEOUT, time(&settings.retry_timeout)),
        (limits::CONNECTIONS, settings.connections.as_ref().map(|n| n.value.to_string())),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}
