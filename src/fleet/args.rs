//! The command line of `trainit fleet`. Each option outranks the job file's key of the same name.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;

use crate::job::settings::Flags;
use crate::job::settings::fleet::JobName;
use crate::job::settings::value::{OptionalPath, Timer, Value};

const HOSTS: &str = "Fleet";

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  trainit fleet init -f job.yaml              fetch the data and build, on every host
  trainit fleet run -f job.yaml               run the job and show its output
  trainit fleet run -f job.yaml --detach      start it and return
  trainit fleet -f job.yaml logs -f           follow it from any terminal
  trainit fleet exec -f job.yaml nvidia-smi   run a command on every host")]
pub struct Args {
    /// The job file, in YAML
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = HOSTS)]
pub struct Common {
    /// Show what would be done on each host, and connect to none
    #[arg(long, global = true)]
    pub dry_run: bool,
    /// Only these hosts, by address (not for `run`)
    #[arg(long, global = true, value_name = "A,B", value_delimiter = ',')]
    pub only: Vec<String>,
    /// The job's name on the hosts, the same from any folder [default: the job file's name,
    /// within its folder]
    #[arg(long, global = true, value_parser = JobName::parse)]
    pub name: Option<JobName>,
    /// A static trainit for the hosts; repeat it for hosts of several architectures
    #[arg(long, global = true, value_name = "FILE")]
    pub binary: Vec<PathBuf>,
    /// The private key, as for `ssh -i`
    #[arg(short, long, global = true, value_name = "FILE")]
    pub identity: Option<PathBuf>,
    /// A file with the password of the hosts that ask for one
    #[arg(long, global = true, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Ask for one password and give it to every host that wants one
    #[arg(long, global = true)]
    pub same_password: bool,
    /// The ssh configuration, as for `ssh -F`
    #[arg(short = 'F', long, global = true, value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
    /// An option as for `ssh -o`; repeatable
    #[arg(short = 'o', long, global = true, value_name = "NAME=VALUE")]
    pub ssh_option: Vec<String>,
    /// How long a host may take to answer, at login and later [default: 30s]
    #[arg(long, global = true, value_name = "TIME", value_parser = Duration::parse)]
    pub connect_timeout: Option<Duration>,
}

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Fetch what is missing, run the steps that are out of date, and export the variables
    Init(Flags),
    /// As init, and also fetch what has changed at the sources
    Update(Flags),
    /// Remove what init recorded; the files that runs left stay, unless you ask
    Delete {
        #[command(flatten)]
        job: JobArgs,
        /// Remove the uncollected files of the job's runs instead
        #[arg(long)]
        runs: bool,
        /// Remove both
        #[arg(long, conflicts_with = "runs")]
        all: bool,
    },
    /// Copy the scripts, run the job on every host, and collect its record
    Run {
        #[command(flatten)]
        options: RunOptions,
        #[command(flatten)]
        flags: Flags,
    },
    /// Show the state of the job's latest run
    Status {
        #[command(flatten)]
        job: JobArgs,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the output of the job's latest run
    Logs(Logs),
    /// Stop the job on every host, and collect its record
    Stop {
        #[command(flatten)]
        job: JobArgs,
        /// Kill it at once, with no grace period
        #[arg(long)]
        kill: bool,
    },
    /// Run a command in every host's folder, with the exported variables
    Exec {
        #[command(flatten)]
        job: JobArgs,
        /// The program and its arguments, which may hold a host's `vars` such as %{python}
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = HOSTS)]
pub struct RunOptions {
    /// Return once the job has started; it outlives the connection
    #[arg(short, long)]
    pub detach: bool,
    /// Stop the job after this long, and exit 75
    #[arg(long, value_name = "TIME", value_parser = Timer::parse)]
    pub time_limit: Option<Timer>,
    /// Copy this folder to a fresh working folder on every host
    #[arg(long, value_name = "DIR", value_parser = OptionalPath::parse)]
    pub scripts: Option<OptionalPath>,
    /// Keep the working folders even if they hold nothing uncollected
    #[arg(long)]
    pub keep: bool,
}

/// For the commands that need only the list of hosts.
#[derive(Debug, clap::Args)]
pub struct JobArgs {
    /// The job file, in YAML
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The hosts, where no job file lists them
    #[arg(long, value_name = "A,B")]
    hosts: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct Logs {
    /// Alone, the same as --follow; with a value, the same as --file
    #[arg(short = 'f', value_name = "FILE", num_args = 0..=1, default_missing_value = "")]
    file_or_follow: Vec<std::ffi::OsString>,
    /// Go on until the job ends, and exit with its code
    #[arg(long)]
    follow: bool,
    /// Start with each host's last N lines
    #[arg(short = 'n', long, value_name = "N")]
    pub tail: Option<usize>,
    /// The job file, in YAML
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The hosts, where no job file lists them
    #[arg(long, value_name = "A,B")]
    hosts: Option<String>,
}

impl Args {
    /// What `trainit run` would have been given.
    pub fn flags(&self) -> Flags {
        let of = |file: Option<PathBuf>, hosts: &Option<String>| {
            let given = Vec::from_iter(hosts.clone().map(|hosts| ("hosts", hosts)));
            Flags { file, given, ..Flags::default() }
        };
        let flags = match &self.action {
            Action::Init(flags) | Action::Update(flags) | Action::Run { flags, .. } => {
                flags.clone()
            }
            Action::Delete { job, .. }
            | Action::Status { job, .. }
            | Action::Stop { job, .. }
            | Action::Exec { job, .. } => of(job.file.clone(), &job.hosts),
            Action::Logs(logs) => {
                let short = logs.file_or_follow.iter().rfind(|value| !value.is_empty());
                of(logs.file.clone().or(short.map(PathBuf::from)), &logs.hosts)
            }
        };
        Flags { file: flags.file.or(self.file.clone()), ..flags }
    }
}

impl Action {
    /// Whether it builds, and brings the hosts' folders up to date.
    pub fn provisions(&self) -> bool {
        matches!(self, Self::Init(_) | Self::Update(_) | Self::Run { .. })
    }
}

impl Logs {
    pub fn follows(&self) -> bool {
        self.follow || self.file_or_follow.iter().any(|value| value.is_empty())
    }
}
