//! A plan as `trainit plan` shows it, with every secret hidden.

use std::fmt::{self, Display};

use indexmap::IndexMap;
use serde::Serialize;

use super::assignment::Assignment;
use super::job::{Job, SOME_SAVE};
use super::planner::{Plan, Process};
use crate::base::cluster::Role;
use crate::base::error::{Error, Result};
use crate::base::secret::{
    HIDDEN, Secret, TOKEN_VARIABLE, redact_args, redact_script, redact_url, redact_value,
};
use crate::base::sourced::Origin;
use crate::base::words::{quoted, shell_line};
use crate::data::checkpoint::{Keep, Resume};
use crate::data::{Shard, Unpack};
use crate::job::settings::Ending;
use crate::job::settings::value::choice_name;

/// Raised when a field of the JSON form changes its meaning.
const VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Summary {
    version: u32,
    platform: Option<&'static str>,
    job_id: Option<String>,
    role: Role,
    node_rank: u32,
    num_nodes: Option<u32>,
    /// Only in an elastic job, where `num_nodes` is the most and `node_rank` a likely one.
    #[serde(skip_serializing_if = "Option::is_none")]
    min_nodes: Option<u32>,
    leader: Option<String>,
    launcher: &'static str,
    nproc_per_node: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    preload: Vec<String>,
    frameworks: Vec<String>,
    base_port: u16,
    /// Null with no gang.
    gang_port: Option<u16>,
    token: bool,
    interface: Option<String>,
    ending: Ending,
    workdir: Option<String>,
    mpi_options: Vec<String>,
    limits: IndexMap<&'static str, Option<String>>,
    origins: IndexMap<&'static str, String>,
    data: Vec<Staging>,
    outputs: Vec<Upload>,
    checkpoint: Option<Saves>,
    setup: Vec<String>,
    processes: Vec<Launch>,
    warnings: Vec<String>,
    /// The plans of this host's further roles.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_roles: Vec<Summary>,
}

#[derive(Debug, Serialize)]
struct Staging {
    source: String,
    dest: String,
    unpack: Unpack,
    shard: Option<Shard>,
    overlay: bool,
}

#[derive(Debug, Serialize)]
struct Upload {
    dir: String,
    url: String,
}

#[derive(Debug, Serialize)]
struct Saves {
    dir: String,
    url: Option<String>,
    /// Null with no URL.
    keep: Option<String>,
    resume: String,
    marker: Option<String>,
    logs: Vec<String>,
    restore: String,
    /// The first process's arguments in an attempt that has a save to go on from.
    argv_with_a_save: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Launch {
    name: String,
    argv: Vec<String>,
    env: IndexMap<String, String>,
    origins: IndexMap<String, String>,
}

impl Job {
    pub fn summary(&self) -> Result<Summary> {
        let plan = Plan::provisional(self)?;
        let Self { cluster, network, limits, .. } = self;
        let token = network.gang.as_ref().and_then(|gang| gang.token.as_ref());
        let token = token.map(Secret::expose).or(self.facts.var(TOKEN_VARIABLE));
        // A very short one would match by chance.
        let to_hide = token.filter(|token| token.len() > 3);
        let hide = |text: String| to_hide.map_or(text.clone(), |it| text.replace(it, HIDDEN));
        let launch = |process: &Process| {
            let argv = redact_args(&process.argv).into_iter().map(hide).collect();
            let (mut env, mut origins) = (IndexMap::new(), IndexMap::new());
            for (name, set) in plan.node_env.iter().chain(&process.env) {
                env.insert(name.clone(), hide(redact_value(name, &set.value)));
                origins.insert(name.clone(), set.origin.to_string());
            }
            Launch { name: process.name.clone(), argv, env, origins }
        };
        let checkpoint = self.checkpoint.as_ref().map(|it| {
            let first = Assignment::provisional(self, &self.command);
            let later =
                Plan::new(self, &Assignment { resume_from: Some(SOME_SAVE.into()), ..first })?;
            Ok::<_, Error>(Saves {
                dir: redact_url(&it.dir.to_string_lossy()),
                url: it.url.as_deref().map(redact_url),
                keep: it.url.as_ref().map(|_| match it.keep {
                    Keep::Newest(count) => count.to_string(),
                    Keep::All => "all".into(),
                }),
                resume: match it.resume {
                    Resume::Latest => "latest".into(),
                    Resume::Nothing => "none".into(),
                    Resume::Generation(number) => number.to_string(),
                },
                marker: it.marker.clone(),
                logs: it.logs.clone(),
                restore: choice_name(&it.restore),
                argv_with_a_save: later
                    .processes
                    .first()
                    .map(|it| launch(it).argv)
                    .unwrap_or_default(),
            })
        });
        let origins = self.origins.iter().filter(|(_, origin)| *origin != Origin::Nowhere);
        let time = |time: Option<_>| time.map(|time| humantime::format_duration(time).to_string());
        Ok(Summary {
            version: VERSION,
            platform: cluster.platform,
            job_id: cluster.job_id.clone(),
            role: self.me().role,
            node_rank: self.me().node_rank,
            num_nodes: self.num_nodes().filter(|_| self.size_is_known),
            min_nodes: cluster.elastic.map(|size| size.min),
            preload: self.preload.words(),
            leader: self.leader_host().map(String::from),
            launcher: self.command.launcher.name,
            nproc_per_node: self.ranks.count,
            frameworks: self.frameworks.iter().map(|it| choice_name(&it.value)).collect(),
            base_port: network.base_port.value,
            gang_port: self.gang_port(),
            token: token.is_some(),
            interface: network.interface.clone(),
            ending: self.node.ending,
            workdir: self.workdir.as_ref().map(|dir| dir.display().to_string()),
            mpi_options: redact_args(&self.mpi.options),
            limits: [
                ("join_timeout", time(Some(limits.join_timeout))),
                ("peer_timeout", time(Some(limits.peer_timeout))),
                ("stall_timeout", time(limits.stall_timeout)),
                ("max_restarts", Some(limits.max_restarts.to_string())),
                ("stop_grace", time(limits.stop_grace)),
                ("failure_grace", time(Some(limits.failure_grace))),
                ("keep_alive", time(limits.keep_alive)),
            ]
            .into_iter()
            .chain(cluster.elastic.map(|_| ("last_call", time(Some(limits.last_call)))))
            .collect(),
            origins: origins.map(|(name, origin)| (*name, origin.to_string())).collect(),
            data: Vec::from_iter(self.data.iter().map(|request| Staging {
                source: redact_url(&request.source),
                dest: redact_url(&request.dest.to_string_lossy()),
                unpack: request.unpack,
                shard: request.shard,
                overlay: request.overlay,
            })),
            outputs: Vec::from_iter(self.outputs.iter().map(|output| Upload {
                dir: redact_url(&output.dir.to_string_lossy()),
                url: redact_url(&output.url),
            })),
            checkpoint: checkpoint.transpose()?,
            setup: Vec::from_iter(self.setup.iter().map(|step| hide(redact_script(&step.run)))),
            processes: plan.processes.iter().map(launch).collect(),
            warnings: self.warnings.clone(),
            other_roles: Vec::new(),
        })
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: &dyn Display| {
            let origin = self.origins.get(name).map(|origin| format!("# {origin}"));
            let line =
                format!("{name:<16}{:<24}  {}", value.to_string(), origin.unwrap_or_default());
            writeln!(f, "{}", line.trim_end())
        };
        row("platform", &self.platform.unwrap_or("none"))?;
        self.job_id.iter().try_for_each(|id| row("job_id", id))?;
        row("role", &self.role)?;
        row("node_rank", &self.node_rank)?;
        let least = self.min_nodes.map(|min| format!("{min} to ")).unwrap_or_default();
        row("num_nodes", &self.num_nodes.map_or("unknown".into(), |max| format!("{least}{max}")))?;
        self.leader.iter().try_for_each(|leader| row("leader", leader))?;
        row("launcher", &self.launcher)?;
        row("nproc_per_node", &self.nproc_per_node)?;
        if !self.preload.is_empty() {
            row("preload", &self.preload.join(","))?;
        }
        if !self.frameworks.is_empty() {
            row("frameworks", &self.frameworks.join(","))?;
            row("base_port", &self.base_port)?;
        }
        self.gang_port.iter().try_for_each(|port| row("gang_port", port))?;
        self.interface.iter().try_for_each(|interface| row("interface", interface))?;
        self.workdir.iter().try_for_each(|dir| row("workdir", dir))?;
        if self.ending == Ending::Stopped {
            row("ending", &"stopped once training has finished")?;
        }
        if !self.mpi_options.is_empty() {
            row("mpi_options", &shell_line(&self.mpi_options))?;
        }
        for Staging { source, dest, shard, overlay, .. } in &self.data {
            let share =
                shard.map(|shard| format!(" (share {} of {})", shard.index + 1, shard.count));
            let overlay = if *overlay { " (overlay)" } else { "" };
            row("data", &format_args!("{source} -> {dest}{}{overlay}", share.unwrap_or_default()))?;
        }
        self.setup.iter().try_for_each(|step| row("setup", step))?;
        for Upload { dir, url } in &self.outputs {
            row("output", &format_args!("{dir} -> {url}"))?;
        }
        if let Some(Saves { dir, url, keep, resume, marker, logs, restore, argv_with_a_save }) =
            &self.checkpoint
        {
            match url.as_ref().zip(keep.as_ref()) {
                Some((url, keep)) => row(
                    "checkpoint",
                    &format_args!(
                        "{dir} -> {url} (keep {keep}, resume {resume}, restore {restore})"
                    ),
                )?,
                None => row("checkpoint", &format_args!("{dir} (no URL, resume {resume})"))?,
            }
            marker.iter().try_for_each(|marker| row("  marker", marker))?;
            if !logs.is_empty() {
                row("  logs", &logs.join(" "))?;
            }
            if self.processes.first().is_some_and(|first| first.argv != *argv_with_a_save) {
                row("  with a save", &shell_line(argv_with_a_save))?;
            }
        }
        self.warnings.iter().try_for_each(|warning| row("warning", warning))?;

        let mut previous: Option<&Launch> = None;
        for launch in &self.processes {
            let command = shell_line(&launch.argv);
            let command = if command.is_empty() { "(no command)" } else { &command };
            writeln!(f, "\nprocess {}: {command}", launch.name)?;
            if let Some(previous) = previous.filter(|previous| !previous.env.is_empty()) {
                writeln!(f, "  as process {}, but for:", previous.name)?;
            }
            for (name, value) in &launch.env {
                if previous.is_none_or(|previous| previous.env.get(name) != Some(value)) {
                    let assignment = format!("{name}={}", quoted(value));
                    writeln!(f, "  {assignment:<38}  # {}", launch.origins[name])?;
                }
            }
            previous = Some(launch);
        }
        self.other_roles.iter().try_for_each(|other| write!(f, "\n{other}"))
    }
}
