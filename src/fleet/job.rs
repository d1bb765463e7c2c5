//! The job as the fleet sees it: for each host, how to log in and what its nodes will need.
//! The nodes' own planner decides the latter, so every mistake shows before the first login.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;

use super::args::{Action, Args};
use super::identity::Project;
use super::ports::Ports;
use super::protocol::Env;
use super::ssh::{self, Target};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::{Secret, TOKEN_VARIABLE};
use crate::base::sourced::{Origin, Sourced};
use crate::base::words::quoted;
use crate::data;
use crate::job::plan::{Job, Preset};
use crate::job::settings::fleet::{Fleet, JobName, Login};
use crate::job::settings::value::OptionalPath;
use crate::job::settings::{
    self, Expander, FILE_VARIABLE, Flags, Inherited, OFF, Problems, Settings, SetupStep,
    into_string, variable_for,
};
use crate::os::host::{Facts, read_text};

const DEFAULT_DIR: &str = "trainit-fleet";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// On plain hosts the fleet is the platform, so the timer after a stop is its to set.
const GRACE: Duration = Duration::from_secs(30);
/// Settings that the fleet decides for each node.
const OURS: [&str; 8] =
    ["host-index", "node-rank", "role", "job-id", "token-file", "record", "results", "prepared"];

pub struct FleetJob {
    pub name: String,
    /// Whether the user gave the name, which then means one job whatever the project.
    pub is_named: bool,
    pub project: Project,
    /// The job file's folder, which its paths on this machine are relative to.
    pub base: PathBuf,
    /// The job file, for the nodes.
    pub text: String,
    pub hosts: Vec<Host>,
    pub fleet: Fleet,
    pub ssh: ssh::Options,
    pub binaries: Vec<PathBuf>,
    pub scripts: Option<PathBuf>,
    runs: PathBuf,
    pub results: Option<PathBuf>,
    pub labels: IndexMap<String, String>,
    pub grace: Duration,
    /// The operator's `TRAINIT_` settings, and the variables of `flags-from-env`.
    pub forwarded: Env,
    /// The steps of the `build` entries that have one, by the entry's position.
    pub build_steps: BTreeMap<usize, SetupStep>,
    settings: Settings,
    flags: Flags,
    only: Vec<String>,
    password_files: Vec<PathBuf>,
}

pub struct Host {
    pub target: Target,
    /// One for each of its roles. Empty for a command that needs no plan.
    pub tasks: Vec<Job>,
    pub data: Vec<data::Request>,
    pub setup: Vec<SetupStep>,
    /// For its steps and for `exec`.
    pub env: Env,
}

impl FleetJob {
    pub fn load(args: &Args, facts: &Facts) -> Result<Self> {
        let mut flags = args.flags();
        flags.file = flags.file.or_else(|| facts.var(FILE_VARIABLE).map(PathBuf::from));
        let settings = Settings { inherited: Inherited::Unknown, ..Settings::load(&flags, facts)? };
        let Some(listed) = settings.hosts.as_ref().filter(|hosts| !hosts.value.is_empty()) else {
            return Err(Error::settings("there are no hosts")
                .hint("pass a job file that lists `hosts` with -f FILE, or pass --hosts A,B"));
        };
        let fleet = settings.fleet.clone().map(|fleet| fleet.value).unwrap_or_default();
        let (common, file) = (&args.common, flags.file.as_deref());
        let base = file.and_then(Path::parent).unwrap_or(Path::new(""));
        let base = absolute(&Path::new(".").join(base))?;
        let in_file = |path: &PathBuf| from(&base, path);
        let forwarded = forwarded(&settings, facts);

        let stem = file.and_then(Path::file_stem).unwrap_or_default().to_string_lossy();
        let name = common.name.clone().or(fleet.name.clone());
        let is_named = name.is_some();
        let name = name.unwrap_or_else(|| JobName::nearest_to(&stem)).0;

        let given = Login {
            identity: common.identity.as_deref().map(absolute).transpose()?,
            password_file: common.password_file.as_deref().map(absolute).transpose()?,
            ..Login::default()
        };
        let default_login = given.or(&fleet.login);
        let needs_plan = !matches!(
            args.action,
            Action::Delete { .. } | Action::Status { .. } | Action::Logs(_) | Action::Stop { .. }
        );
        let (mut hosts, mut password_files) = (Vec::new(), Vec::new());
        let mut problems = Problems::default();
        for (index, entry) in listed.value.iter().enumerate() {
            let login = entry.login.clone().or(&default_login);
            let password_file = login.password_file.as_ref().map(in_file);
            let earlier = listed.value[..index].iter().filter(|e| e.address == entry.address);
            let target = Target {
                index,
                name: match earlier.count() {
                    0 => entry.address.clone(),
                    twins => format!("{}+{twins}", entry.address),
                },
                ssh_host: entry.ssh_host.clone().unwrap_or_else(|| entry.address.clone()),
                port: login.ssh_port,
                user: login.user,
                identity: login.identity.as_ref().map(in_file),
                password: password_file.as_ref().and_then(|file| problems.check(password(file))),
                dir: remote_dir(login.dir.as_deref().unwrap_or(DEFAULT_DIR)),
            };
            password_files.extend(password_file);
            let tasks = needs_plan.then(|| problems.check(plan(&settings, index, &forwarded)));
            hosts.push(Host::new(target, tasks.flatten().unwrap_or_default(), &settings));
        }
        check(args, &hosts, &mut problems);
        let prepares =
            matches!(args.action, Action::Init(_) | Action::Update(_) | Action::Run { .. });
        let build_steps = prepares.then(|| problems.check(build_steps(&fleet, facts))).flatten();
        problems.finish()?;
        if prepares {
            idle_settings(&settings, facts).iter().for_each(|warning| tracing::warn!("{warning}"));
        }

        let extra = fleet.ssh_options.iter().map(|option| option.0.clone());
        let results = match &settings.results {
            None => Some(base.join("results.csv")),
            Some(set) if set.value == Path::new(OFF) => None,
            Some(set) if set.is_from_job_file() => Some(in_file(&set.value)),
            Some(set) => Some(absolute(&set.value)?),
        };
        let text = file.map(read_text).transpose();
        let scripts = match &args.action {
            Action::Run { options, .. } => options.scripts.clone().map(|OptionalPath(dir)| dir),
            _ => None,
        };
        Ok(Self {
            name,
            is_named,
            project: Project::at(&base, &facts.hostname)?,
            scripts: scripts.unwrap_or(fleet.scripts.as_ref().map(in_file)),
            text: text
                .or_error(ErrorKind::Settings, "cannot read the job file")?
                .unwrap_or_default(),
            ssh: ssh::Options {
                config: common.ssh_config.clone().or(fleet.ssh_config.as_ref().map(in_file)),
                extra: common.ssh_option.iter().cloned().chain(extra).collect(),
                timeout: (common.connect_timeout.or(fleet.connect_timeout))
                    .map_or(CONNECT_TIMEOUT, |timeout| timeout.max(Duration::from_secs(1))),
                same_password: common.same_password,
            },
            binaries: common
                .binary
                .iter()
                .cloned()
                .chain(fleet.binaries.iter().map(in_file))
                .collect(),
            runs: in_file(&fleet.runs.clone().unwrap_or_else(|| "trainit-runs".into())),
            labels: settings.labels.clone().map(|labels| labels.value).unwrap_or_default(),
            grace: settings.grace.as_ref().map_or(GRACE, |grace| grace.value),
            only: common.only.clone(),
            build_steps: build_steps.unwrap_or_default(),
            settings,
            results,
            hosts,
            fleet,
            forwarded,
            flags,
            password_files,
            base,
        })
    }

    /// The variables that a host has to be asked for.
    pub fn variables_named(&self) -> Vec<String> {
        self.settings.variables_named().into_iter().map(Into::into).collect()
    }

    /// The host once more, now that it has told its variables.
    pub fn with_variables(&self, host: &Host, told: Env, will_run: bool) -> Result<Host> {
        let told = told.into_iter().chain(self.forwarded.clone()).collect();
        let mut settings = Settings { inherited: Inherited::Told(told), ..self.settings.clone() };
        if !will_run {
            // What only a run uses may name variables that are not set yet.
            (settings.command, settings.output) = Default::default();
            for role in settings.roles.iter_mut().flat_map(|roles| roles.value.values_mut()) {
                role.command = None;
            }
        }
        let tasks = plan(&settings, host.target.index, &self.forwarded)?;
        Ok(Host::new(host.target.clone(), tasks, &settings))
    }

    pub fn chosen_hosts(&self) -> Vec<&Host> {
        let is_chosen =
            |host: &&Host| self.only.is_empty() || self.only.contains(&host.target.name);
        self.hosts.iter().filter(is_chosen).collect()
    }

    /// Where a run's record goes on this machine.
    pub fn record_of(&self, name: &str, id: &str) -> PathBuf {
        self.runs.join(format!("{name}-{id}"))
    }

    /// Files on this machine that must not travel with the scripts.
    pub fn own_files(&self) -> impl Iterator<Item = &PathBuf> {
        let keys = self.hosts.iter().filter_map(|host| host.target.identity.as_ref());
        keys.chain(&self.password_files).chain(&self.results).chain([&self.runs])
    }

    /// For `trainit run` on the host, after the paths that only the host knows.
    pub fn node_args(&self, host: &Host, id: &str, ports: Ports) -> Vec<String> {
        let mut flags = Flags { file: None, ..self.flags.clone() };
        flags.given.retain(|(name, _)| !OURS.contains(name) && *name != "data");
        let planned = self.ports(&[]);
        if ports.gang != planned.gang {
            flags.set("gang-port", ports.gang);
        }
        if ports.base != planned.base {
            flags.set("base-port", ports.base);
        }
        flags.set("host-index", host.target.index);
        // Machines made from one image often share a host name, and logs should tell them apart.
        flags.set("node-name", &host.target.name);
        flags.set("job-id", id);
        flags.set("prepared", true);
        flags.set("results", OFF);
        flags.set("grace", humantime::format_duration(self.grace));
        flags.to_args().iter().map(|arg| arg.to_string_lossy().into_owned()).collect()
    }

    /// The job's ports, beside other jobs that have `taken`.
    pub fn ports(&self, taken: &[Ports]) -> Ports {
        let task = self.hosts.iter().find_map(Host::main_task);
        task.map(|task| Ports::of(task).clear_of(task, taken)).unwrap_or_default()
    }

    /// Such as ` -f job.yaml`, for a command that a message suggests.
    pub fn flags_to_repeat(&self) -> String {
        let flag = |file: &PathBuf| format!(" -f {}", quoted(&file.to_string_lossy()));
        let is_by_flag = self.is_named && self.fleet.name.as_ref().is_none_or(|n| n.0 != self.name);
        let name = is_by_flag.then(|| format!(" --name {}", self.name));
        self.flags.file.iter().map(flag).chain(name).collect()
    }
}

impl Host {
    /// A host prepares once for all its roles.
    fn new(target: Target, tasks: Vec<Job>, settings: &Settings) -> Self {
        let mut data = Vec::new();
        for request in tasks.iter().flat_map(|task| &task.data) {
            if !data.contains(request) {
                data.push(request.clone());
            }
        }
        // By position in the job file, so that steps for different roles keep their order.
        let mut steps: BTreeMap<usize, Vec<SetupStep>> = BTreeMap::new();
        for task in &tasks {
            let all = settings.setup.iter().flat_map(|setup| &setup.value).enumerate();
            let own = all.filter(|(_, s)| s.roles.is_empty() || s.roles.contains(&task.me().role));
            for ((position, _), mut step) in own.zip(task.setup.clone()) {
                if let Some(workdir) = &task.workdir {
                    step.dir = Some(workdir.join(step.dir.unwrap_or_default()));
                }
                let variants = steps.entry(position).or_default();
                variants.extend((!variants.contains(&step)).then_some(step));
            }
        }
        let mut host = Self {
            target,
            tasks,
            data,
            setup: steps.into_values().flatten().collect(),
            env: Env::new(),
        };
        let vars = host.main_task().map(Job::step_env).unwrap_or_default();
        host.env = vars.into_iter().map(|(name, set)| (name, set.value)).collect();
        host
    }

    /// A server sees no GPUs, and a build may need them.
    fn main_task(&self) -> Option<&Job> {
        self.tasks.iter().find(|task| task.me().role.trains()).or(self.tasks.first())
    }

    pub fn expand(&self, text: &str) -> Result<String> {
        self.main_task().map_or_else(|| Ok(text.into()), |task| task.expand(text))
    }
}

/// The host's jobs, as far as they can be known from here.
fn plan(settings: &Settings, index: usize, forwarded: &Env) -> Result<Vec<Job>> {
    let host_index = Some(Sourced::new(index as u32, "the fleet"));
    let settings = Settings { host_index, role: None, node_rank: None, ..settings.clone() };
    // Nothing of this machine's hardware applies. A host with no `devices` counts its own GPUs later.
    let stand_ins = [("TRAINIT_SYSROOT", "/dev/null"), ("CUDA_VISIBLE_DEVICES", "0")];
    let forwarded = forwarded.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let env = forwarded.chain(stand_ins).map(|(name, value)| (name.into(), value.into())).collect();
    let hostname = settings.hosts.as_ref().map(|hosts| hosts.value[index].address.clone());
    let facts = Facts { env, hostname: hostname.unwrap_or_default(), ..Facts::default() };
    Job::for_each_role(&settings, &facts, &Preset::default())
}

fn forwarded(settings: &Settings, facts: &Facts) -> Env {
    let theirs = settings::given_by_variables(facts).into_iter();
    let theirs = theirs.filter(|given| !OURS.contains(&given.setting));
    let names = settings.flags_from_env.iter().flat_map(|flags| flags.value.keys());
    let names = names.filter(|name| *name != TOKEN_VARIABLE);
    let for_flags = names.filter_map(|name| Some((name.clone(), facts.var(name)?.into())));
    theirs.map(|given| (variable_for(given.setting), given.text.into())).chain(for_flags).collect()
}

/// They run on this machine, so they get its variables.
fn build_steps(fleet: &Fleet, facts: &Facts) -> Result<BTreeMap<usize, SetupStep>> {
    let inherited = |name: &str| facts.env.get(std::ffi::OsStr::new(name)).cloned();
    let expander = Expander::new(&[], &|text| Ok(text.into()), &inherited);
    let mut steps = BTreeMap::new();
    for (position, entry) in fleet.build.iter().enumerate() {
        let Some(settings::Setup { run, dir, env, inputs, .. }) = entry.step.clone() else {
            continue;
        };
        let env = env.into_iter().map(|(name, text)| {
            let value = expander.value(&name, &text).and_then(into_string);
            Ok((name, value.map_err(|why| why.context(format!("build step {}", position + 1)))?))
        });
        steps.insert(position, SetupStep { run, dir, env: env.collect::<Result<_>>()?, inputs });
    }
    Ok(steps)
}

/// What no node will report, because it never reaches one or is overruled there.
fn idle_settings(settings: &Settings, facts: &Facts) -> Vec<String> {
    fn origin<T>(setting: &Option<Sourced<T>>) -> Option<&Origin> {
        setting.as_ref().map(|setting| &setting.origin)
    }
    let Settings { host_index, node_rank, role, job_id, token_file, record, .. } = settings;
    let ours = [
        origin(host_index),
        origin(node_rank),
        origin(role),
        origin(job_id),
        origin(token_file),
        origin(record),
    ];
    let overruled = |origin| format!("{origin} has no effect, because `fleet` decides it");
    settings
        .idle_variables(facts)
        .into_iter()
        .chain(ours.into_iter().flatten().map(overruled))
        .collect()
}

fn check(args: &Args, hosts: &[Host], problems: &mut Problems) {
    let names = || hosts.iter().map(|host| host.target.name.as_str());
    for unknown in args.common.only.iter().filter(|name| !names().any(|known| known == *name)) {
        let problem = Error::settings(format!("--only: `{unknown}` is not one of the hosts"));
        let nearest = settings::nearest(unknown, names()).unwrap_or_default();
        problems.push(problem.hint(format!("the nearest is `{nearest}`")));
    }
    let Action::Run { flags, .. } = &args.action else { return };
    if !args.common.only.is_empty() {
        problems.add("--only: a run takes every host; pass --hosts to run on others");
    }
    if flags.command.iter().any(|word| word.to_str().is_none()) {
        problems.add("the command is not UTF-8");
    }
    if hosts.iter().flat_map(|host| &host.tasks).any(|task| task.program.command.is_empty()) {
        let problem = Error::settings("there is no command to run");
        problems.push(problem.hint("give `command` in the job file, or put one after `--`"));
    }
}

fn password(file: &Path) -> Result<Secret> {
    let doing = format!("cannot read the password file {}", file.display());
    let text = read_text(file).or_error(ErrorKind::Settings, doing)?;
    Ok(Secret::new(text.lines().next().unwrap_or_default()))
}

/// In a form that no shell or program takes for anything but a path.
fn remote_dir(dir: &str) -> String {
    match dir {
        "~" => ".".into(),
        _ if dir.starts_with('/') => dir.into(),
        _ => format!("./{}", dir.strip_prefix("~/").unwrap_or(dir)),
    }
}

/// A path that the job file gives.
fn from(base: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path)
        .or_error(ErrorKind::Settings, format_args!("bad path {}", path.display()))
}
