//! The job as the fleet sees it, from the job file, the command line and the operator's variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::host_plan::{self, HostPlan};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::{Secret, TOKEN_VARIABLE};
use crate::base::sourced::{Origin, Sourced};
use crate::base::words::quoted;
use crate::fleet::args::{Action, Args, Common, RunOptions};
use crate::fleet::protocol::{Env, Ports, Project};
use crate::fleet::ssh::{self, Ssh, Target};
use crate::job::settings::fleet::{Fleet, JobName, Login};
use crate::job::settings::{
    self, Expander, FILE_VARIABLE, Flags, Inherited, OFF, Problems, Settings, SetupStep,
    into_string, variable_for,
};
use crate::os::host::{Facts, read_text};

const DEFAULT_DIR: &str = "trainit-fleet";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// On plain hosts the fleet is the platform, so it decides how long a stop may take.
const GRACE: Duration = Duration::from_secs(30);
/// Settings that the fleet decides for each node.
const DECIDED_BY_FLEET: [&str; 8] =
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
    pub hosts: Vec<HostPlan>,
    pub fleet: Fleet,
    pub scripts: Option<PathBuf>,
    pub results: Option<PathBuf>,
    /// The operator's `TRAINIT_` settings, and the variables of `flags-from-env`.
    pub forwarded: Env,
    /// The steps of the `build` entries that have one, by the entry's position.
    pub build_steps: BTreeMap<usize, SetupStep>,
    pub settings: Settings,
    given: Common,
    flags: Flags,
    password_files: Vec<PathBuf>,
}

impl FleetJob {
    pub fn load(args: &Args, facts: &Facts) -> Result<Self> {
        let (given, mut flags) = (args.common.clone(), args.flags());
        flags.file = flags.file.or_else(|| facts.var(FILE_VARIABLE).map(PathBuf::from));
        let settings = Settings { inherited: Inherited::Unknown, ..Settings::load(&flags, facts)? };
        let Some(listed) = settings.hosts.as_ref().filter(|hosts| !hosts.value.is_empty()) else {
            return Err(Error::settings("there are no hosts")
                .hint("pass a job file that lists `hosts` with -f FILE, or pass --hosts A,B"));
        };
        let fleet = settings.fleet.clone().map(|fleet| fleet.value).unwrap_or_default();
        let file = flags.file.as_deref();
        let base = file.and_then(Path::parent).unwrap_or(Path::new(""));
        let base = absolute(&Path::new(".").join(base))?;
        let in_file = |path: &PathBuf| resolve(&base, path);
        let forwarded = forwarded(&settings, facts);

        let stem = file.and_then(Path::file_stem).unwrap_or_default().to_string_lossy();
        let name = given.name.clone().or(fleet.name.clone());
        let is_named = name.is_some();
        let name = name.unwrap_or_else(|| JobName::nearest_to(&stem)).0;

        let default_login = Login {
            identity: given.identity.as_deref().map(absolute).transpose()?,
            password_file: given.password_file.as_deref().map(absolute).transpose()?,
            ..Login::default()
        }
        .or(&fleet.login);
        let provisions = args.action.provisions();
        let needs_plan = provisions || matches!(args.action, Action::Exec { .. });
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
            let tasks =
                needs_plan.then(|| problems.check(host_plan::tasks(&settings, index, &forwarded)));
            hosts.push(HostPlan::new(target, tasks.flatten().unwrap_or_default(), &settings));
        }
        check(args, &hosts, &mut problems);
        let build_steps = provisions.then(|| problems.check(build_steps(&fleet, facts))).flatten();
        problems.finish()?;
        if provisions {
            idle_settings(&settings, facts).iter().for_each(|warning| tracing::warn!("{warning}"));
        }

        let results = match &settings.results {
            None => Some(base.join("results.csv")),
            Some(set) if set.value == Path::new(OFF) => None,
            Some(set) if set.is_from_job_file() => Some(in_file(&set.value)),
            Some(set) => Some(absolute(&set.value)?),
        };
        let scripts = match &args.action {
            Action::Run { options: RunOptions { scripts: Some(dir), .. }, .. } => dir.0.clone(),
            _ => fleet.scripts.as_ref().map(in_file),
        };
        if scripts.is_some() && matches!(args.action, Action::Run { .. }) {
            warn_of_fresh_saves(&settings);
        }
        let text = file.map_or(Ok(String::new()), read_text);
        Ok(Self {
            project: Project::at(&base, &facts.hostname)?,
            text: text.or_error(ErrorKind::Settings, "cannot read the job file")?,
            build_steps: build_steps.unwrap_or_default(),
            flags,
            name,
            is_named,
            scripts,
            settings,
            results,
            hosts,
            fleet,
            forwarded,
            given,
            password_files,
            base,
        })
    }

    pub fn ssh(&self) -> Result<Ssh> {
        let (given, fleet, in_file) = (&self.given, &self.fleet, |path| resolve(&self.base, path));
        let extra = fleet.ssh_options.iter().map(|option| &option.0);
        let timeout = given.connect_timeout.or(fleet.connect_timeout).unwrap_or(CONNECT_TIMEOUT);
        let options = ssh::Options {
            config: given.ssh_config.clone().or(fleet.ssh_config.as_deref().map(in_file)),
            extra: given.ssh_option.iter().chain(extra).cloned().collect(),
            timeout: timeout.max(Duration::from_secs(1)),
            same_password: given.same_password,
        };
        let mut binaries = given.binary.clone();
        binaries.extend(fleet.binaries.iter().map(|path| in_file(path)));
        Ssh::new(options, &binaries, &Vec::from_iter(self.hosts.iter().map(|host| &host.target)))
    }

    pub fn grace(&self) -> Duration {
        self.settings.grace.as_ref().map_or(GRACE, |grace| grace.value)
    }

    /// Plans the host again, with the values that it has for the job file's variables.
    pub fn with_variables(&self, host: &HostPlan, told: Env, will_run: bool) -> Result<HostPlan> {
        let told = told.into_iter().chain(self.forwarded.clone()).collect();
        let mut settings =
            Settings { inherited: Inherited::Reported(told), ..self.settings.clone() };
        if !will_run {
            // What only a run uses may name variables that are not set yet.
            (settings.command, settings.output) = Default::default();
            (settings.checkpoint, settings.keep_checkpoints, settings.resume) = Default::default();
            for role in settings.roles.iter_mut().flat_map(|roles| roles.value.values_mut()) {
                role.command = None;
            }
        }
        let tasks = host_plan::tasks(&settings, host.target.index, &self.forwarded)?;
        Ok(HostPlan::new(host.target.clone(), tasks, &settings))
    }

    pub fn chosen_hosts(&self) -> impl Iterator<Item = &HostPlan> {
        let only = &self.given.only;
        self.hosts.iter().filter(|host| only.is_empty() || only.contains(&host.target.name))
    }

    fn records(&self) -> PathBuf {
        resolve(&self.base, self.fleet.runs.as_deref().unwrap_or("trainit-runs".as_ref()))
    }

    /// Where a run's record goes on this machine.
    pub fn record_of(&self, name: &str, id: &str) -> PathBuf {
        self.records().join(format!("{name}-{id}"))
    }

    /// Files on this machine that must not travel with the scripts.
    pub fn own_files(&self) -> impl Iterator<Item = PathBuf> {
        let keys = self.hosts.iter().filter_map(|host| host.target.identity.as_ref());
        keys.chain(&self.password_files).chain(&self.results).cloned().chain([self.records()])
    }

    /// The arguments of `trainit run` on the host, which adds the paths that only it knows.
    pub fn node_args(&self, host: &HostPlan, id: &str, ports: Ports) -> Vec<String> {
        let mut flags = Flags { file: None, ..self.flags.clone() };
        flags.given.retain(|(name, _)| !DECIDED_BY_FLEET.contains(name) && *name != "data");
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
        flags.set("grace", humantime::format_duration(self.grace()));
        flags.to_args().iter().map(|arg| arg.to_string_lossy().into_owned()).collect()
    }

    /// The job's ports, given those that other running jobs have taken.
    pub fn ports(&self, taken: &[Ports]) -> Ports {
        self.hosts.iter().find_map(|host| host.ports(taken)).unwrap_or_default()
    }

    /// Such as ` -f job.yaml`, for a command that a message suggests.
    pub fn flags_to_repeat(&self) -> String {
        let flag = |file: &PathBuf| format!(" -f {}", quoted(&file.to_string_lossy()));
        let is_by_flag = self.is_named && self.fleet.name.as_ref().is_none_or(|n| n.0 != self.name);
        let name = is_by_flag.then(|| format!(" --name {}", self.name));
        self.flags.file.iter().map(flag).chain(name).collect()
    }
}

fn forwarded(settings: &Settings, facts: &Facts) -> Env {
    let theirs = settings::given_by_variables(facts).into_iter();
    let theirs = theirs.filter(|given| !DECIDED_BY_FLEET.contains(&given.setting));
    let names = settings.flags_from_env.iter().flat_map(|flags| flags.value.keys());
    let names = names.filter(|name| *name != TOKEN_VARIABLE);
    let for_flags = names.filter_map(|name| Some((name.clone(), facts.var(name)?.into())));
    theirs.map(|given| (variable_for(given.setting), given.text.into())).chain(for_flags).collect()
}

/// The `build` steps run on this machine, so they are expanded with its variables.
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

/// Warnings about settings that have no effect. No node sees these, so none would report them.
fn idle_settings(settings: &Settings, facts: &Facts) -> Vec<String> {
    fn origin<T>(setting: &Option<Sourced<T>>) -> Option<&Origin> {
        setting.as_ref().map(|setting| &setting.origin)
    }
    let Settings { host_index, node_rank, role, job_id, token_file, record, .. } = settings;
    let of_node = [origin(host_index), origin(node_rank), origin(role)];
    let ours = [of_node, [origin(job_id), origin(token_file), origin(record)]].concat();
    let overruled = |origin| format!("{origin} has no effect, because `fleet` decides it");
    [settings.idle_variables(facts), ours.into_iter().flatten().map(overruled).collect()].concat()
}

/// With `scripts`, each run has a new working folder. Only a URL would bring its saves along.
fn warn_of_fresh_saves(settings: &Settings) {
    let Some(Sourced { value: saves, origin }) = &settings.checkpoint else { return };
    let Some(dir) = saves.dir.as_ref().filter(|_| saves.url.is_none()) else { return };
    let dir = dir.to_string();
    let is_outside = dir.starts_with(['/', '$'])
        || settings.workdir.as_ref().is_some_and(|workdir| workdir.value.is_absolute());
    if !is_outside {
        tracing::warn!(
            "{origin}: the next run will not find the saves in `{dir}`, as each run with `scripts` \
             starts in a new folder; give a URL, or save under $FLEET_DIR"
        );
    }
}

fn check(Args { common: given, action, .. }: &Args, hosts: &[HostPlan], problems: &mut Problems) {
    let names = || hosts.iter().map(|host| host.target.name.as_str());
    for unknown in given.only.iter().filter(|name| !names().any(|known| known == *name)) {
        let problem = Error::settings(format!("--only: `{unknown}` is not one of the hosts"));
        let nearest = settings::nearest(unknown, names()).unwrap_or_default();
        problems.push(problem.hint(format!("the nearest is `{nearest}`")));
    }
    let Action::Run { flags, .. } = action else { return };
    if !given.only.is_empty() {
        problems.add("--only: a run takes every host; pass --hosts to run on others");
    }
    if flags.command.iter().any(|word| word.to_str().is_none()) {
        problems.add("the command is not UTF-8");
    }
    if hosts.iter().flat_map(|host| &host.tasks).any(|task| task.command.args.is_empty()) {
        let problem = Error::settings("there is no command to run");
        problems.push(problem.hint("give `command` in the job file, or put one after `--`"));
    }
}

fn password(file: &Path) -> Result<Secret> {
    let doing = format!("cannot read the password file {}", file.display());
    let text = read_text(file).or_error(ErrorKind::Settings, doing)?;
    Ok(Secret::new(text.lines().next().unwrap_or_default()))
}

/// A host's folder, in a form that no shell or program takes for anything but a path.
fn remote_dir(dir: &str) -> String {
    match dir {
        "~" => ".".into(),
        _ if dir.starts_with('/') => dir.into(),
        _ => format!("./{}", dir.strip_prefix("~/").unwrap_or(dir)),
    }
}

/// Resolves a path from the job file, which is relative to the file's folder or to `~`.
fn resolve(base: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path)
        .or_error(ErrorKind::Settings, format_args!("bad path {}", path.display()))
}
