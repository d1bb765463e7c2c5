//! The command line of `trainit fleet`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;

use crate::fleet::{self, Invocation};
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
    common: Common,
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = HOSTS)]
struct Common {
    /// Show what would be done on each host, and connect to none
    #[arg(long, global = true)]
    dry_run: bool,
    /// Only these hosts, by address (not for `run`)
    #[arg(long, global = true, value_name = "A,B", value_delimiter = ',')]
    only: Vec<String>,
    /// The job's name on the hosts, the same from any folder [default: the job file's name,
    /// within its folder]
    #[arg(long, global = true, value_parser = JobName::parse)]
    name: Option<JobName>,
    /// A static trainit for the hosts; repeat it for hosts of several architectures
    #[arg(long, global = true, value_name = "FILE")]
    binary: Vec<PathBuf>,
    /// The private key, as for `ssh -i`
    #[arg(short, long, global = true, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// A file with the password of the hosts that ask for one
    #[arg(long, global = true, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Ask for one password and give it to every host that wants one
    #[arg(long, global = true)]
    same_password: bool,
    /// The ssh configuration, as for `ssh -F`
    #[arg(short = 'F', long, global = true, value_name = "FILE")]
    ssh_config: Option<PathBuf>,
    /// An option as for `ssh -o`; repeatable
    #[arg(short = 'o', long, global = true, value_name = "NAME=VALUE")]
    ssh_option: Vec<String>,
    /// How long a host may take to answer, at login and later [default: 30s]
    #[arg(long, global = true, value_name = "TIME", value_parser = Duration::parse)]
    connect_timeout: Option<Duration>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Fetch what is missing, run the steps that are out of date, and export the variables
    Init(Flags),
    /// As init, and also fetch what has changed at the sources
    Update(Flags),
    /// Remove what init recorded; the files that runs left stay, unless you ask
    Delete {
        #[command(flatten)]
        job: Job,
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
        job: Job,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the output of the job's latest run
    Logs(Logs),
    /// Stop the job on every host, and collect its record
    Stop {
        #[command(flatten)]
        job: Job,
        /// Kill it at once, with no grace period
        #[arg(long)]
        kill: bool,
    },
    /// Run a command in every host's folder, with the exported variables
    Exec {
        #[command(flatten)]
        job: Job,
        /// The program and its arguments, which may hold a host's `vars` such as %{python}
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = HOSTS)]
struct RunOptions {
    /// Return once the job has started; it outlives the connection
    #[arg(short, long)]
    detach: bool,
    /// Stop the job after this long, and exit 75
    #[arg(long, value_name = "TIME", value_parser = Timer::parse)]
    time_limit: Option<Timer>,
    /// Copy this folder to a fresh working folder on every host
    #[arg(long, value_name = "DIR", value_parser = OptionalPath::parse)]
    scripts: Option<OptionalPath>,
    /// Keep the working folders even if they hold nothing uncollected
    #[arg(long)]
    keep: bool,
}

/// For the commands that need only the list of hosts.
#[derive(Debug, clap::Args)]
struct Job {
    /// The job file, in YAML
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The hosts, where no job file lists them
    #[arg(long, value_name = "A,B")]
    hosts: Option<String>,
}

#[derive(Debug, clap::Args)]
struct Logs {
    /// Alone, the same as --follow; with a value, the same as --file
    #[arg(short = 'f', value_name = "FILE", num_args = 0..=1, default_missing_value = "")]
    file_or_follow: Vec<std::ffi::OsString>,
    /// Go on until the job ends, and exit with its code
    #[arg(long)]
    follow: bool,
    /// Start with each host's last N lines
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<usize>,
    /// The job file, in YAML
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The hosts, where no job file lists them
    #[arg(long, value_name = "A,B")]
    hosts: Option<String>,
}

impl From<Args> for Invocation {
    fn from(Args { file, common, action }: Args) -> Self {
        let (action, flags) = action.split();
        Self {
            action,
            flags: Flags { file: flags.file.or(file), ..flags },
            dry_run: common.dry_run,
            only: common.only,
            name: common.name,
            binaries: common.binary,
            identity: common.identity,
            password_file: common.password_file,
            same_password: common.same_password,
            ssh_config: common.ssh_config,
            ssh_options: common.ssh_option,
            connect_timeout: common.connect_timeout,
        }
    }
}

impl Action {
    /// What to do, and the flags that `trainit run` would have been given.
    fn split(self) -> (fleet::Action, Flags) {
        use fleet::Action as To;
        let of = |Job { file, hosts }| {
            let given = Vec::from_iter(hosts.map(|hosts| ("hosts", hosts)));
            Flags { file, given, ..Flags::default() }
        };
        match self {
            Self::Init(flags) => (To::Init, flags),
            Self::Update(flags) => (To::Update, flags),
            Self::Delete { job, runs, all } => {
                (To::Delete { setup: !runs, runs: runs || all }, of(job))
            }
            Self::Run { options: RunOptions { detach, time_limit, scripts, keep }, flags } => {
                (To::Run(fleet::RunOptions { detach, time_limit, scripts, keep }), flags)
            }
            Self::Status { job, json } => (To::Status { json }, of(job)),
            Self::Logs(Logs { file_or_follow: short, follow, tail, file, hosts }) => {
                let follow = follow || short.iter().any(|value| value.is_empty());
                let file = file.or(short.iter().rfind(|value| !value.is_empty()).map(Into::into));
                (To::Logs { follow, tail }, of(Job { file, hosts }))
            }
            Self::Stop { job, kill } => (To::Stop { kill }, of(job)),
            Self::Exec { job, command } => (To::Exec(command), of(job)),
        }
    }
}
