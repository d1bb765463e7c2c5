//! Which data this node stages, which steps it runs, and which folders it uploads.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::base::cluster::{Member, Role};
use crate::base::digest::Digest;
use crate::base::error::{Error, Result, excerpt};
use crate::base::sourced::{Origin, Sourced, value};
use crate::data::{Baseline, Output, Reach, Request, Shard, Stager, check_output, check_url};
use crate::job::plan::job::Job;
use crate::job::plan::placeholders::names_in;
use crate::job::settings::{
    DEFAULT_DEST, Env, Inherited, Problems, Settings, SetupStep, Source, Text, TextEnv, Upload,
    canonical,
};

impl Job {
    /// The platform's sources, then the user's.
    pub(super) fn sources(
        &self,
        of_platform: &[Request],
        settings: &Settings,
        problems: &mut Problems,
    ) -> Vec<Request> {
        if is_prepared(settings) {
            return Vec::new();
        }
        let adapt = |request: &Request| Request {
            unpack: value(&settings.unpack).unwrap_or(request.unpack),
            dest: self.in_workdir(&request.dest),
            ..request.clone()
        };
        of_platform.iter().map(adapt).chain(self.users_sources(settings, problems)).collect()
    }

    fn users_sources(&self, settings: &Settings, problems: &mut Problems) -> Vec<Request> {
        let Some(Sourced { value: sources, origin }) = &settings.data else { return Vec::new() };
        let mut requests = Vec::new();
        for source in sources.iter().filter(|source| takes(source, self.me().role)) {
            if source.shard && self.open_total.is_some() {
                problems.advise(
                    format!("{origin}: a shard needs the number of workers"),
                    "pass --nnodes N",
                );
            }
            // Only the destination: a misspelt source fails when it is read.
            let spelt = self.refuse_unknown_names(&source.dest);
            problems.check_at(origin, spelt.and_then(|()| refuse_boolean(&source.dest)));
            let node = |member: &Member| (member.role, member.node_rank);
            let takers = self.cluster.members.iter().filter(|member| takes(source, member.role));
            let takers: BTreeSet<_> = takers.map(node).collect();
            let index = takers.range(..node(self.me())).count() as u32;
            let parts = self.dest_and_source(source);
            let Some((dest, url)) = problems.check_at(origin, parts) else { continue };
            if let Some(url) = self.checkable(&source.source, &url) {
                problems.check_at(origin, check_url(&url));
            }
            let env = self.node_vars(&source.env, origin, problems);
            requests.push(Request {
                source: url,
                dest: self.in_workdir(dest),
                unpack: source.unpack.or(value(&settings.unpack)).unwrap_or_default(),
                sha256: source.sha256.clone(),
                shard: source.shard.then_some(Shard { index, count: takers.len() as u32 }),
                overlay: source.overlay,
                env: env.into_iter().collect(),
                unsafe_entries: value(&settings.unsafe_entries).unwrap_or_default(),
                ..Request::default()
            });
        }
        requests
    }

    fn dest_and_source(&self, source: &Source) -> Result<(String, String)> {
        let whole = source.whole.as_ref().and_then(|whole| self.node_path(whole).ok());
        match whole.filter(|path| Path::new(path).exists()) {
            Some(path) => Ok((DEFAULT_DEST.into(), path)),
            None => Ok((self.node_path(&source.dest)?, self.node_path(&source.source)?)),
        }
    }

    pub(super) fn steps(&self, settings: &Settings, problems: &mut Problems) -> Vec<SetupStep> {
        let setup = settings.setup.as_ref().filter(|_| !is_prepared(settings));
        let Some(Sourced { value: steps, origin }) = setup else { return Vec::new() };
        let role = self.me().role;
        let own = steps.iter().filter(|step| step.roles.is_empty() || step.roles.contains(&role));
        let steps = own.map(|step| SetupStep {
            run: problems.check_at(origin, self.expand(&step.run)).unwrap_or_default(),
            dir: step.dir.clone(),
            env: self.node_vars(&step.env, origin, problems),
            inputs: step.inputs.clone(),
        });
        steps.collect()
    }

    /// Tells staging which files on a shared volume are those of this job's other nodes.
    pub(super) fn stager(&self, settings: &Settings) -> Stager {
        let (members, me) = (&self.cluster.members, self.me());
        let sources = settings.data.as_ref().map_or(&[][..], |sources| &sources.value);
        let mut key = Digest::default();
        for Source { source, dest, roles, .. } in sources {
            key.add(source.to_string()).add(dest.to_string()).add(format!("{roles:?}"));
        }
        key.add(members.first().and_then(|first| first.host.as_deref()).unwrap_or(""));
        key.add(self.network.base_port.value.to_le_bytes());
        let has_peers = members.len() > 1 || self.open_total.is_some();
        let is_taken = |source: &Source| members.iter().any(|member| takes(source, member.role));
        let others = sources.iter().filter(|source| !takes(source, me.role) && is_taken(source));
        let others = others.filter_map(|source| {
            let (dest, source) = self.dest_and_source(source).ok()?;
            Some((self.in_workdir(dest), source))
        });
        Stager::Job { key: has_peers.then(|| key.finish()), others: others.collect() }
    }

    pub(super) fn has_peers(&self) -> bool {
        self.cluster.members.iter().filter(|member| member.joins).count() > 1
            || self.open_total.is_some()
    }

    pub(super) fn uploads(
        &self,
        settings: &Settings,
        has_peers: bool,
        problems: &mut Problems,
    ) -> Vec<Output> {
        let Some(Sourced { value: uploads, origin }) = &settings.output else { return Vec::new() };
        let me = self.me();
        let same_node = |other: &Member| (other.role, other.node_rank) == (me.role, me.node_rank);
        let first_copy = !self.cluster.members[..self.cluster.me].iter().any(same_node);
        let mut outputs = Vec::new();
        for (number, Upload { dir, url }) in uploads.iter().enumerate() {
            let names: Vec<_> = url.plain_parts().into_iter().flat_map(names_in).collect();
            let mut path =
                |text| problems.check_at(origin, self.node_path(text)).unwrap_or_default();
            let has = |name: &str| names.iter().any(|found| found == name);
            let has_own_url = has("node_rank") || (has("role") && has("role_index"));
            let output = Output {
                dir: self.in_workdir(path(dir)),
                url: path(url),
                env: Vec::new(),
                number,
                before: Baseline::default(),
                reach: match () {
                    () if !has_peers => Reach::NoOthers,
                    () if has_own_url => Reach::OwnUrls,
                    () => Reach::OneUrl,
                },
            };
            // Found now, and not after hours of training.
            problems.check_at(origin, self.check_upload(dir, url, &output));
            // Servers count %{node_rank} from 0 too, so they would overwrite a training node's upload.
            if first_copy && (me.role.trains() || has("role") || !has_own_url) {
                outputs.push(output);
            }
        }
        outputs
    }

    fn check_upload(&self, dir: &Text, url: &Text, output: &Output) -> Result<()> {
        self.refuse_unknown_names(dir)?;
        self.refuse_unknown_names(url)?;
        refuse_shell_notation(dir)?;
        refuse_boolean(url)?;
        let url = self.checkable(url, &output.url).filter(|url| !url.is_empty());
        url.map_or(Ok(()), |url| check_output(&Output { url, ..output.clone() }))
    }

    pub(super) fn node_path(&self, text: &Text) -> Result<String> {
        let path = self.expand_text(None, text)?;
        if path.is_empty() && text.as_plain().is_none() {
            let message = format!("{} comes to nothing", excerpt(&text.to_string()));
            return Err(Error::settings(message).hint("give the variable a value or a default"));
        }
        Ok(path)
    }

    fn node_vars(&self, env: &TextEnv, origin: &Origin, problems: &mut Problems) -> Env {
        let expand = |(name, text): (&String, &Text)| {
            Some((name.clone(), problems.check_at(origin, self.expand_text(Some(name), text))?))
        };
        env.iter().filter_map(expand).collect()
    }

    /// The URL to check for typos, or `None` while its variables are unknown. A dollar that comes
    /// from `$$` or from a variable's value is meant, so the checks do not see it.
    pub(super) fn checkable(&self, text: &Text, url: &str) -> Option<String> {
        let is_written = text.plain_parts().iter().any(|part| part.to_string_lossy().contains('$'));
        match self.user.variables.inherited {
            Inherited::Unknown if !text.variables().is_empty() => None,
            _ => Some(if is_written { url.into() } else { url.replace('$', "_") }),
        }
    }

    /// A relative path means the same to trainit as to the command.
    pub(super) fn in_workdir(&self, path: impl AsRef<Path>) -> PathBuf {
        self.workdir.clone().unwrap_or_default().join(path)
    }
}

/// A node that is prepared needs none of the variables that its data and steps name.
fn is_prepared(settings: &Settings) -> bool {
    value(&settings.prepared) == Some(true)
}

/// Someone who writes `off` wants no folder of that name. `no` passes: it is also a language.
pub(super) fn refuse_boolean(path: &Text) -> Result<()> {
    let path = path.to_string();
    if !["true", "false", "off"].contains(&canonical(&path).as_str()) {
        return Ok(());
    }
    Err(Error::settings(format!("expected a path, found `{path}`"))
        .hint(format!("write ./{path} for a folder of that name")))
}

pub(super) fn refuse_shell_notation(text: &Text) -> Result<()> {
    let dir = text.to_string();
    let has_dollar = dir.starts_with('$') && text.as_plain().is_some();
    if dir.starts_with("./") || !(dir.starts_with("~/") || has_dollar || dir.contains('*')) {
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
