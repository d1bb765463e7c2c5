//! Where this node's script saves, and where the saves go.

use std::path::{Component, Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::staging::{refuse_boolean, refuse_shell_notation};
use crate::base::error::{Error, Result};
use crate::base::secret::redact_url;
use crate::base::sourced::{Origin, Sourced, value};
use crate::data::checkpoint::{Checkpoint, Keep, Resume};
use crate::data::{Baseline, Output, Reach, Request, check_output};
use crate::job::plan::job::Job;
use crate::job::plan::placeholders::names_in;
use crate::job::settings::{Inherited, Problems, RESUME_VARIABLE, Settings, Text};

const KEEP: Keep = Keep::Newest(3);
/// The placeholders that have another value on each node.
const PER_NODE: [&str; 5] = ["node_rank", "role", "role_index", "endpoint", "nproc_per_node"];

impl Job {
    pub(super) fn saves(
        &self,
        of_platform: &[Request],
        settings: &Settings,
        problems: &mut Problems,
        warnings: &mut Vec<String>,
    ) -> Option<Checkpoint> {
        check_companions(settings, problems, warnings);
        let Sourced { value: saves, origin } = settings.checkpoint.as_ref()?;
        let dir = saves.dir.as_ref()?;
        let me = self.me();
        let has_others = self.cluster.members.len() > 1;
        if !me.joins || (has_others && !self.has_gang() && !me.role.trains()) {
            let role = me.role;
            warnings.push(format!(
                "{origin} has no effect on this {role}, which runs beside the job without joining it"
            ));
            return None;
        }
        problems.check_at(origin, self.check_gang());
        problems.check(self.check_resume_variable());
        let dir = problems.check_at(origin, self.folder_of_saves(dir))?;
        let url = saves.url.as_ref().map(|url| self.url_of_saves(url, &dir)).transpose();
        let url = problems.check_at(origin, url)?;

        // A node that is prepared stages nothing, but has the data all the same.
        let sources = settings.data.iter().flat_map(|sources| &sources.value);
        let of_user = sources.filter_map(|source| self.node_path(&source.dest).ok());
        let dests = of_platform.iter().map(|it| it.dest.clone()).chain(of_user.map(Into::into));
        let staged = dests.map(|dest| absolute(&self.in_workdir(dest)));
        let telemetry = self.telemetry.iter().flat_map(|it| [&it.record, &it.results]);
        let own_logs = [&self.logs.dir, &self.node.run_dir, &self.node.termination_log];
        let own_logs = own_logs.into_iter().chain(telemetry).flatten().map(|path| absolute(path));
        // A folder that holds all of `dir` would hide every save.
        let leaves_saves = |path: &PathBuf| !without_dots(&dir).starts_with(without_dots(path));
        Some(Checkpoint {
            url,
            keep: value(&settings.keep_checkpoints).unwrap_or(KEEP),
            resume: value(&settings.resume).unwrap_or_default(),
            marker: saves.marker.clone(),
            logs: saves.logs.clone(),
            restore: saves.restore,
            staged: staged.filter(leaves_saves).collect(),
            own_logs: own_logs.filter(leaves_saves).collect(),
            dir,
        })
    }

    fn check_gang(&self) -> Result<()> {
        let is_alone =
            self.size_is_known && self.trainers().count() <= 1 && self.open_total.is_none();
        if self.has_gang() || is_alone {
            return Ok(());
        }
        let size = if self.size_is_known { "" } else { " and --nnodes N" };
        Err(Error::settings("the nodes need the control channel to agree that a save is whole")
            .hint(format!("pass --gang on{size}, and run trainit on every node")))
    }

    /// A fixed value would send every restart back to the same save.
    fn check_resume_variable(&self) -> Result<()> {
        let variables = &self.user.variables;
        if variables.follows_saves(RESUME_VARIABLE, &self.facts) {
            return Ok(());
        }
        Err(Error::settings(format!("`env` replaces {RESUME_VARIABLE}, which trainit sets")).hint(
            format!(
                "drop it; in the job file, ${{{RESUME_VARIABLE}:-PATH}} gives a first run PATH"
            ),
        ))
    }

    fn folder_of_saves(&self, text: &Text) -> Result<PathBuf> {
        self.refuse_unknown_names(text)?;
        refuse_shell_notation(text)?;
        refuse_boolean(text)?;
        let dir = self.node_path(text)?;
        if dir.contains("://") || dir.split('/').next().is_some_and(|start| start.ends_with(':')) {
            let url = redact_url(&dir);
            return Err(Error::settings(format!("`{url}` is a URL, and not a folder"))
                .hint(format!("put the folder that the script saves in first, as in out={url}")));
        }
        let names_variable =
            |rest: &str| rest.starts_with(|c: char| c.is_ascii_uppercase() || "({".contains(c));
        let has_variable = text.as_plain().is_some() && dir.split('$').skip(1).any(names_variable);
        if dir == "~" || (has_variable && !dir.starts_with("./")) {
            return Err(Error::settings(format!("no shell has expanded `{dir}`"))
                .hint("name the folder in full; for one of that very name, start with ./"));
        }
        let path = absolute(&self.in_workdir(&dir));
        let is_known = matches!(self.user.variables.inherited, Inherited::Own);
        if dir.is_empty() || (is_known && without_dots(&path).parent().is_none()) {
            return Err(Error::settings(format!("`{dir}` is no folder for saves alone"))
                .hint("name the folder that the script saves in"));
        }
        Ok(path)
    }

    fn url_of_saves(&self, text: &Text, dir: &Path) -> Result<String> {
        self.refuse_unknown_names(text)?;
        refuse_boolean(text)?;
        // The preview also shows the placeholders that come in through `env`.
        let names = names_in(&self.user.variables.preview(text, &self.facts));
        let differs = |name: &&String| {
            PER_NODE.contains(&name.as_str())
                || name.ends_with("RANK")
                || self.user.of_host.contains_key(*name)
        };
        if let Some(name) = names.iter().find(differs) {
            let name = if name.starts_with('$') { name.clone() } else { format!("%{{{name}}}") };
            return Err(Error::settings(format!("{name} gives each node another URL"))
                .hint("drop it: a generation holds the files of all nodes, at one URL"));
        }
        let url = self.node_path(text)?;
        if url.trim().is_empty() {
            return Err(Error::settings("the URL is empty").hint("give one, or leave it out"));
        }
        let Some(checkable) = self.checkable(text, &url) else { return Ok(url) };
        // A fleet plans on another machine, in another current folder.
        let is_here = matches!(self.user.variables.inherited, Inherited::Own);
        if is_here || !dir.starts_with(absolute(".".as_ref())) {
            refuse_nesting(dir, &url)?;
        }
        check_output(&saves_as_output(dir, &checkable)).map(|()| url)
    }
}

/// For the checks that a URL can be written.
pub fn saves_as_output(dir: &Path, url: &str) -> Output {
    let (env, before, reach) = (Vec::new(), Baseline::default(), Reach::OneUrl);
    Output { dir: dir.into(), url: url.into(), env, number: 0, reach, before }
}

/// `resume` and `keep-checkpoints` mean something only beside `checkpoint`.
fn check_companions(settings: &Settings, problems: &mut Problems, warnings: &mut Vec<String>) {
    let keep = settings.keep_checkpoints.as_ref().map(|keep| &keep.origin);
    let resume = settings.resume.as_ref();
    let Some(saves) = settings.checkpoint.as_ref().filter(|_| settings.keeps_checkpoints()) else {
        for origin in keep.into_iter().chain(resume.map(|resume| &resume.origin)) {
            match origin {
                Origin::Flag(_) => problems.advise(
                    format!("{origin} needs --checkpoint"),
                    "add --checkpoint DIR=URL; a flag of your script goes after the script's name",
                ),
                _ if settings.checkpoint.is_some() => {}
                _ => warnings.push(format!("{origin} has no effect without `checkpoint`")),
            }
        }
        return;
    };
    if saves.value.url.is_some() {
        return;
    }
    // The job file's count was meant for the job file's URL, which a flag has taken away.
    let is_overruled =
        |origin: &&Origin| matches!(origin, Origin::JobFile { .. }) && !saves.is_from_job_file();
    let generation = resume.filter(|resume| matches!(resume.value, Resume::Generation(_)));
    let keep = keep.filter(|origin| !is_overruled(origin));
    for origin in keep.into_iter().chain(generation.map(|resume| &resume.origin)) {
        problems.advise(
            format!("{origin} is about the generations at a URL, and {} has none", saves.origin),
            "write the checkpoint as DIR=URL, or drop this setting",
        );
    }
}

fn refuse_nesting(dir: &Path, url: &str) -> Result<()> {
    let store = match url.trim().split_once("://") {
        None => PathBuf::from(url.trim()),
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("file") => {
            let path = path.strip_prefix("localhost").unwrap_or(path);
            percent_decode_str(path).decode_utf8_lossy().as_ref().into()
        }
        Some(_) => return Ok(()),
    };
    let (dir, store) = (without_dots(dir), without_dots(&absolute(&store)));
    let (inner, outer) = match () {
        () if store == dir => {
            return Err(Error::settings("a folder cannot be uploaded to itself")
                .hint("give another URL, or the folder alone if it is durable"));
        }
        () if store.starts_with(&dir) => (store, dir),
        () if dir.starts_with(&store) => (dir, store),
        () => return Ok(()),
    };
    Err(Error::settings(format!("{} lies inside {}", inner.display(), outer.display()))
        .hint("keep the folder and the URL apart, or give the folder alone if it is durable"))
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into()).components().collect()
}

/// Only for comparing: behind a link, `..` leads elsewhere.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(plain.pop()),
            _ => plain.push(part),
        }
    }
    plain
}
