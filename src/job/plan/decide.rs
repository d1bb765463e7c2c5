//! Decides every setting of a job: the user's, else the preset's, the platform's or the default.

mod doubts;
mod inherited;
mod network;
mod ranks;
mod variables;

use std::time::Duration;

use super::Attempt;
use super::fitting::Sighting;
use super::job::{Job, Limits, LogPrefix, Logs};
use super::placeholders::HostVars;
use super::program::Preset;
use crate::base::cluster::{Cluster, Role};
use crate::base::error::{Error, Result};
use crate::base::sourced::{Origin, Sourced, Vars};
use crate::job::platform::{self, Description, Site, Told};
use crate::job::settings::value::{Nproc, Switch};
use crate::job::settings::{
    Ending, Framework, Launcher, OFF, Problems, RemoteShell, RoleSettings, Settings, Variables,
};
use crate::os::host::Facts;

const JOIN_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const PEER_TIMEOUT: Duration = Duration::from_secs(30);
const FAILURE_GRACE: Duration = Duration::from_secs(30);
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";

/// What planning needs of a job and the supervisor does not.
#[derive(Debug, Clone)]
pub struct Decided {
    pub base_port: u16,
    pub frameworks: Vec<Sourced<Framework>>,
    /// Whether to add network and thread variables.
    pub tunes: bool,
    /// `env`, as `Variables::preview` gives it.
    pub user_vars: Vars,
    pub variables: Variables,
    pub host_vars: HostVars,
    pub role: RoleSettings,
    /// Zero too where nothing needs to know.
    pub gpus: u32,
    pub has_only_cpus: bool,
    pub cpus: Option<u32>,
    pub sighting: Sighting,
    /// Nobody chose the launcher, so it follows from a script that may yet arrive or change.
    pub launcher_follows_script: bool,
    /// Whether known launchers are completed and checked.
    pub fits_launchers: bool,
    /// The ranks that a launcher should start here, even if the command runs as one process.
    pub launcher_procs: u32,
    pub procs_are_set: bool,
    pub is_drop_in: bool,
    pub managed: bool,
    pub open_total: Option<u32>,
    pub size_known: bool,
    pub frameworks_are_set: bool,
    pub leader_is_set: bool,
    pub port_is_set: bool,
    pub cluster_is_set: bool,
    /// Where each decision came from, by its name in `trainit plan`.
    pub origins: Vec<(&'static str, Origin)>,
}

impl Job {
    pub fn base_port(&self) -> u16 {
        self.decided.base_port
    }

    /// Whether nobody chose the setting, given by its name in `trainit plan`.
    pub fn is_default(&self, setting: &str) -> bool {
        self.decided
            .origins
            .iter()
            .any(|(name, origin)| *name == setting && *origin == Origin::Default)
    }

    /// This machine's jobs: one, unless the host list gives it several roles.
    pub fn for_each_role(settings: &Settings, facts: &Facts, preset: &Preset) -> Result<Vec<Self>> {
        let (said, problems) = match &preset.description {
            Some(description) => (description.clone(), Problems::default()),
            None => platform::describe(settings, facts)?,
        };
        let sites = platform::assemble(&said, problems, settings, facts)?;
        let decide = |site| {
            let (problems, warnings) = (Problems::default(), said.warnings.clone());
            Deciding { settings, facts, preset, said: &said, problems, warnings }.job(site)
        };
        sites.into_iter().map(decide).collect()
    }

    /// This node's job, for a caller that runs just one.
    pub fn new(settings: &Settings, facts: &Facts, preset: &Preset) -> Result<Self> {
        let jobs = <[Self; 1]>::try_from(Self::for_each_role(settings, facts, preset)?);
        let several = |_| Error::settings("this host has several roles").hint("pass --role");
        jobs.map(|[job]| job).map_err(several)
    }
}

struct Deciding<'a> {
    settings: &'a Settings,
    facts: &'a Facts,
    preset: &'a Preset,
    said: &'a Description,
    problems: Problems,
    warnings: Vec<String>,
}

fn value<T: Clone>(setting: &Option<Sourced<T>>) -> Option<T> {
    setting.as_ref().map(|setting| setting.value.clone())
}

fn or_default<T>(told: Told<T>, default: T) -> Sourced<T> {
    told.sourced().unwrap_or_else(|| Sourced::new(default, Origin::Default))
}

impl Deciding<'_> {
    fn job(mut self, site: Site) -> Result<Job> {
        let Self { settings, facts, preset, said, .. } = self;
        let cluster = &site.cluster;
        let me = &cluster.members[cluster.me];
        let roles = settings.roles.as_ref();
        let role = roles.and_then(|roles| roles.value.get(&me.role)).cloned().unwrap_or_default();
        let mut program = preset.program.clone().with_settings(settings, &role, facts);
        let has_copies = said.copies.is_some() && me.role.trains();
        let (variables, user_vars) = self.user_vars(&role, me.role);
        let by_user =
            Told::new(role.nproc_per_node, format!("`nproc-per-node` of role {}", me.role))
                .or((&settings.nproc_per_node).into());
        let procs_are_set = by_user.value.is_some();
        let nodes = cluster.members.iter().filter(|member| member.role.trains()).count() as u32;
        let may_be_several = cluster.members.len() > 1 || procs_are_set;
        let sighting = self.sighting(&program, &user_vars);
        let asks_for_several = by_user.value.is_some_and(|nproc| nproc != Nproc::Count(1));
        let launcher = self.launcher(&sighting, has_copies, may_be_several, asks_for_several);
        let managed = said.managed || (said.elastic && launcher.value == Launcher::Node);
        if me.role == Role::Controller
            && !me.joins
            && said.managed
            && launcher.value.needs_remote_shell()
        {
            let problem = Error::settings(
                "this pod is the launcher of a platform's own MPI job, whose workers do not run trainit",
            );
            self.problems.push(problem.hint(
                "run mpirun as the command, or use a job without the platform's MPI support",
            ));
        }

        program.vars =
            self.platform_vars(&site, launcher.value).into_iter().chain(program.vars).collect();
        let gpus = std::cell::LazyCell::new(|| {
            // A list with a placeholder gives each rank a part of what the node has.
            let of_node = |name: &str| user_vars.get(name).filter(|set| !set.value.contains("%{"));
            let set = |name: &str| of_node(name).or(program.vars.get(name));
            facts.gpus_under(|name| set(name).map(|set| &*set.value).or(facts.var_or_empty(name)))
        });
        let lists_gpus = user_vars.contains_key(VISIBLE_GPUS)
            || program.vars.contains_key(VISIBLE_GPUS)
            || facts.var_or_empty(VISIBLE_GPUS).is_some();
        let own_call = sighting.call.as_ref().filter(|_| launcher.value != Launcher::Process);
        let by_launcher = own_call.and_then(|call| call.ranks_a_node(nodes.max(1)));
        let asked = by_user
            .or(Told::new(preset.nproc.map(Nproc::Count), &preset.origin))
            .or(Told::new(by_launcher.map(Nproc::Count), "the launcher's own options"));
        let procs = match () {
            () if !me.role.trains() => Sourced::new(0, format!("a {} holds no rank", me.role)),
            () if has_copies => self.one_rank_a_copy(&asked),
            () => self.procs(asked.clone(), launcher.value, cluster, &|| *gpus, lists_gpus),
        };
        // A script that is given a number of ranks expects their variables, even for one.
        let distributed = (may_be_several || procs.value > 1) && !managed;
        let launcher_procs = match procs.origin == Origin::Default && distributed {
            true => self.could_run(&|| *gpus, lists_gpus).value.max(1),
            false => procs.value,
        };
        if sighting.hidden.calls.is_empty() && procs.origin == Origin::Default {
            self.warn_of_idle_devices(cluster, &|| *gpus, lists_gpus);
        }
        let frameworks = self.frameworks(distributed, &sighting);
        let gpus = if distributed || !frameworks.is_empty() { *gpus } else { 0 };
        let base_port = self.base_port(distributed);
        let gang_port = self.gang_port();
        let gang = self.gang(cluster, launcher.value, &gang_port, &base_port, managed);
        let interface = self.interface();
        let runs_alone = settings
            .platform
            .as_ref()
            .is_some_and(|name| name.value.trim().eq_ignore_ascii_case("none"));
        let wants_peers = distributed && !runs_alone;
        self.warn_of_other_clusters(&site, managed);
        if wants_peers {
            self.warn_of_inherited_clusters(
                cluster,
                procs.value,
                launcher.value == Launcher::Process,
            );
        }
        let is_tensorflow = facts.var("TF_CONFIG").is_some()
            || frameworks.iter().any(|f| f.value == Framework::Tensorflow);

        let is_each_rank = settings.launcher.is_some() && launcher.value == Launcher::Process;
        let fits_launchers = (distributed || (!managed && launcher.value != Launcher::Process))
            && me.role.trains()
            && preset.launcher.is_none()
            && !is_each_rank;
        let origins = vec![
            ("node_rank", site.rank_origin.clone()),
            ("num_nodes", site.size_origin.clone()),
            ("leader", site.leader_origin.clone()),
            ("launcher", launcher.origin),
            ("nproc_per_node", procs.origin),
            ("base_port", base_port.origin),
            ("gang_port", gang_port.origin),
            ("interface", interface.origin),
        ];
        let decided = Decided {
            base_port: base_port.value,
            frameworks,
            tunes: preset.frameworks.is_none() && (distributed || settings.interface.is_some()),
            user_vars,
            variables,
            host_vars: self.host_vars(&site),
            gpus,
            has_only_cpus: distributed && gpus == 0 && !facts.has_other_accelerators(),
            launcher_follows_script: sighting.call.is_none()
                && settings.launcher.is_none()
                && preset.launcher.is_none()
                && asks_for_several
                && !has_copies,
            sighting,
            fits_launchers,
            launcher_procs,
            procs_are_set,
            is_drop_in: preset.frameworks.is_some(),
            cpus: said.cpus,
            managed,
            open_total: said.open_total,
            size_known: site.size_known,
            frameworks_are_set: settings.framework.is_some() || preset.frameworks.is_some(),
            leader_is_set: settings.leader.is_some()
                || runs_alone
                || (settings.hosts.is_some() && said.leader.value.is_some()),
            port_is_set: settings.base_port.is_some(),
            cluster_is_set: settings.hosts.is_some()
                || settings.node_rank.is_some()
                || settings.nnodes.is_some(),
            role,
            origins,
        };
        let mut mpi = preset.mpi.clone();
        mpi.options.extend(value(&settings.mpi_options).unwrap_or_default().0);
        let in_pod = facts.var("KUBERNETES_SERVICE_HOST").map(|_| "/dev/termination-log".into());
        let node_name = value(&settings.node_name).or(said.node_name.value.clone());
        let mut job = Job {
            facts: facts.clone(),
            node_name: node_name.unwrap_or_else(|| facts.hostname.clone()),
            rename_host: said.rename_host,
            launcher: launcher.value,
            procs: procs.value,
            // With no gang, nothing tells a node that the others have finished.
            ending: match gang {
                Some(_) => decided
                    .role
                    .ending
                    .unwrap_or_else(|| ending(cluster, launcher.value, is_tensorflow)),
                None => Ending::Awaited,
            },
            workdir: value(&settings.workdir).or(preset.workdir.clone()),
            gang,
            interface: interface.value,
            remote_shell: value(&settings.remote_shell).unwrap_or(RemoteShell::Auto),
            mpi,
            limits: self.limits(),
            logs: self.logs(),
            run_dir: value(&settings.run_dir),
            termination_log: value(&settings.termination_log).or(in_pod).filter(|file| file != OFF),
            data: [&said.data[..], &preset.data].concat(),
            outputs: Vec::new(),
            setup: Vec::new(),
            monitor: None,
            warnings: self.warnings,
            cluster: site.cluster,
            program,
            decided,
        };

        job.correct_inherited(settings);
        let problems = &mut self.problems;
        for of_platform in &mut job.data {
            of_platform.env.extend(super::transfer_limits(settings));
            of_platform.unpack = value(&settings.unpack).unwrap_or(of_platform.unpack);
            of_platform.dest = job.workdir.clone().unwrap_or_default().join(&of_platform.dest);
        }
        let requests = job.requests(settings, problems);
        job.data.extend(requests);
        let stager = job.stager(settings);
        job.data.iter_mut().for_each(|request| request.stager = stager.clone());
        job.outputs = job.uploads(settings, problems);
        job.setup = job.setup_steps(settings, problems);
        if value(&settings.prepared) == Some(true) {
            (job.data, job.setup) = Default::default();
        }
        job.monitor = super::monitoring::Wanted::of(settings, problems);
        job.warnings.extend(job.spelling_warnings());
        job.warnings.extend(job.idle_settings(settings));
        if distributed {
            job.warnings.extend(job.resource_warnings());
        }
        problems.check(job.plan(&job.provisional_roster(), &Attempt::default()));
        problems.finish().map(|()| job)
    }

    fn limits(&self) -> Limits {
        let settings = self.settings;
        Limits {
            join_timeout: value(&settings.join_timeout).unwrap_or(JOIN_TIMEOUT),
            peer_timeout: value(&settings.peer_timeout).unwrap_or(PEER_TIMEOUT),
            stall_timeout: value(&settings.stall_timeout).and_then(|timer| timer.0),
            max_restarts: value(&settings.max_restarts).map_or(0, |count| count.0),
            stop_grace: value(&settings.grace).or(self.said.stop_grace),
            failure_grace: value(&settings.grace).unwrap_or(FAILURE_GRACE),
            keep_alive: value(&settings.keep_alive).and_then(|timer| timer.0),
        }
    }

    fn logs(&self) -> Logs {
        let Self { settings, preset, .. } = *self;
        Logs {
            dir: value(&settings.log_dir),
            prefix: match value(&settings.log_prefix) {
                Some(Switch::On) => LogPrefix::On,
                Some(Switch::Off) => LogPrefix::Off,
                Some(Switch::Auto) | None => preset.log_prefix.unwrap_or_default(),
            },
            format: value(&settings.log_format).unwrap_or_default(),
            level: value(&settings.log_level).or(preset.log_level).unwrap_or_default(),
            ranks: value(&settings.log_ranks).and_then(|ranks| ranks.0),
        }
    }
}

/// Servers never return. Nor do workers that a controller drives, or a chief with servers.
fn ending(cluster: &Cluster, launcher: Launcher, is_tensorflow: bool) -> Ending {
    // A server that never joins may be Vertex AI's Reduction Server, which drives nobody.
    let has = |role| {
        cluster.members.iter().any(|member| member.role == role && (member.joins || is_tensorflow))
    };
    let controls =
        cluster.members.iter().any(|member| member.role == Role::Controller && member.joins);
    let driven =
        !launcher.needs_remote_shell() && (controls || (has(Role::Chief) && has(Role::Ps)));
    match cluster.members[cluster.me].role {
        Role::Ps => Ending::Stopped,
        Role::Worker if driven => Ending::Stopped,
        Role::Controller if launcher.needs_remote_shell() => Ending::Stopped,
        _ => Ending::Awaited,
    }
}
