//! Every setting, defined once. A line here gives it its flag, its variable and its job-file key.

use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;

use super::checkpoint::Saves;
use super::command::{EnvFlag, Words};
use super::expand::{Entry, Inherited, Variables};
use super::fleet::Fleet;
use super::hosts::{Address, Host};
use super::layers::Layers;
use super::roles::{RoleSettings, Roles};
use super::schema::{self, Schema};
use super::setup::Setup;
use super::text::{Env, Text, TextEnv};
use super::transfers::{Source, Upload};
use super::value::{
    Frameworks, HyperparameterStyle, LogFormat, LogLevel, Nodes, Nproc, Preload, Ranks,
    RemoteShell, Restarts, Switch, Timer, Value,
};
use crate::base::cluster::Role;
use crate::base::sourced::{Sourced, value};
use crate::data::checkpoint::{Keep, Resume};
use crate::data::{LimitSettings, Unpack, UnsafeEntries};
use crate::job::launcher::Launcher;
use crate::os::host::Facts;

/// The only version of the job file so far, and what a file with no `version` is taken to be.
pub const VERSION: u32 = 1;

/// One setting as the command line shows it.
pub struct Spec {
    pub name: &'static str,
    pub value_name: &'static str,
    pub heading: &'static str,
    pub help: &'static str,
    pub switch: bool,
    pub schema: fn() -> Schema,
}

macro_rules! settings {
    (
        $($heading:literal {
            $(#[doc = $help:literal] $field:ident: $type:ty = $name:literal $value:literal;)*
        })*
        job file only {
            $(#[doc = $key_help:literal] $key_field:ident: $key_type:ty = $key:literal;)*
        }
    ) => {
        /// What the user asked for. `None` leaves the choice to the platform, then to the default.
        #[derive(Debug, Clone, Default)]
        pub struct Settings {
            $($(#[doc = $help] pub $field: Option<Sourced<$type>>,)*)*
            $(#[doc = $key_help] pub $key_field: Option<Sourced<$key_type>>,)*
            /// The command: from the command line, else from the job file.
            pub command: Vec<Text>,
            /// Where the job file's variables get their values.
            pub inherited: Inherited,
            /// Another node on this machine has taken the lead of the elastic job.
            pub lead_is_taken: bool,
            /// From `TRAINIT_TOKEN` or the token file.
            pub token: Option<crate::base::secret::Secret>,
        }

        pub const SPECS: &[Spec] = &[$($(Spec {
            name: $name,
            value_name: $value,
            heading: $heading,
            help: $help,
            switch: <$type as Value>::SWITCH,
            schema: <$type as Value>::schema,
        },)*)*];

        /// The name, help and schema of each key that has no flag.
        pub const FILE_ONLY_KEYS: &[(&str, &str, fn() -> Schema)] =
            &[$(($key, $key_help, <$key_type as Value>::schema),)*];

        impl Settings {
            pub(super) fn gather(layers: &mut Layers) -> Self {
                Self {
                    $($($field: layers.get($name),)*)*
                    $($key_field: layers.file.sourced($key),)*
                    ..Self::default()
                }
            }
        }
    };
}

settings! {
    "Processes" {
        /// Who starts the ranks: process, node, mpi or leader [default: process]
        launcher: Launcher = "launcher" "KIND";
        /// Ranks on this node: a number, auto, gpu or cpu [default: 1 for process, else auto]
        nproc_per_node: Nproc = "nproc-per-node" "N";
        /// Whose variables to set: torch, jax, tensorflow, paddle or none [default: torch,jax]
        framework: Frameworks = "framework" "NAME,...";
        /// The framework's first port, and %{port} [default: the platform's, else 29500]
        base_port: u16 = "base-port" "PORT";
        /// Set a variable for the command; repeatable
        env: TextEnv = "env" "NAME=VALUE";
        /// Add FLAG and the variable's value to the command, if it is not empty; repeatable
        flags_from_env: IndexMap<String, EnvFlag> = "flags-from-env" "NAME=FLAG";
        /// How `train` passes SageMaker's hyperparameters: toolkit, json, bare-flags, key-value or hydra
        hyperparameter_style: HyperparameterStyle = "hyperparameter-style" "STYLE";
        /// Where the command runs [default: the current folder]
        workdir: PathBuf = "workdir" "DIR";
        /// Import these Python modules ahead of each attempt; auto takes the script's own
        preload: Preload = "preload" "MODULE,...";
        /// Options for mpirun, split as a shell would; each replaces the default of its name
        mpi_options: Words = "mpi-options" "OPTIONS";
        /// How mpi and leader reach the workers: auto, sshd or builtin [default: auto]
        remote_shell: RemoteShell = "remote-shell" "KIND";
    }
    "Cluster" {
        /// Read this platform's variables instead of detecting one; none reads none
        platform: String = "platform" "NAME";
        /// Every node, leader first, each as [ROLE=]HOST[:PORT]
        hosts: Vec<Host> = "hosts" "A,B";
        /// The first training node, where the platform does not name it
        leader: Address = "leader" "HOST";
        /// The number of training nodes, or a range within which they may come and go
        nnodes: Nodes = "nnodes" "N|MIN:MAX";
        /// This node's place among the training nodes, or within its role
        node_rank: u32 = "node-rank" "I";
        /// This node's role: worker, chief, ps, controller or evaluator
        role: Role = "role" "ROLE";
        /// This machine's place in the host list; it then runs every role listed there
        host_index: u32 = "host-index" "I";
        /// This node's name, where the host name is not the one the platform knows it by
        node_name: String = "node-name" "NAME";
        /// Nodes join only a job of the same id [default: the platform's]
        job_id: String = "job-id" "ID";
        /// The control channel between nodes: auto, on or off [default: auto]
        gang: Switch = "gang" "WHEN";
        /// The control channel's port [default: 29300; under Slurm, from the job id]
        gang_port: u16 = "gang-port" "PORT";
        /// The network interface for traffic between nodes [default: the one that reaches them]
        interface: String = "interface" "NAME";
        /// A file with a secret that every node must prove it has; or set TRAINIT_TOKEN
        token_file: PathBuf = "token-file" "FILE";
        /// Allow remote execution with no token, though addresses prove nothing
        trust_network: bool = "trust-network" "BOOL";
    }
    "Data" {
        /// Stage a file, folder or archive before the command starts; repeatable
        data: Vec<Source> = "data" "[DEST=]SOURCE";
        /// Which archives to unpack: auto, always or never [default: auto]
        unpack: Unpack = "unpack" "WHEN";
        /// Upload a folder when the ranks have ended; repeatable
        output: Vec<Upload> = "output" "DIR=URL";
        /// Devices, and names and links that leave DEST: refuse, skip or keep-links [default: refuse]
        unsafe_entries: UnsafeEntries = "unsafe-entries" "HOW";
        /// The most entries that a source's archives may unpack to [default: 50000000]
        max_entries: u32 = "max-entries" "N";
        /// The most that a source's archives may unpack to [default: 16TiB]
        max_unpacked_size: bytesize::ByteSize = "max-unpacked-size" "SIZE";
        /// Replace a transfer's connection when it is silent for this long [default: 30s]
        idle_timeout: Duration = "idle-timeout" "TIME";
        /// Give up a transfer after retrying for this long without progress [default: 3m]
        retry_timeout: Duration = "retry-timeout" "TIME";
        /// The most requests that a transfer has under way at once [default: 32, or up to 64 for large files]
        connections: u32 = "connections" "N";
        /// Pass downloads from node to node: auto, on or off [default: auto]
        share_downloads: Switch = "share-downloads" "WHEN";
        /// Skip the data and the setup steps, because this node has them already
        prepared: bool = "prepared" "BOOL";
    }
    "Checkpoints" {
        /// Keep the whole saves in DIR safe at URL, and restore them before each attempt
        checkpoint: Saves = "checkpoint" "DIR[=URL]";
        /// How many generations stay at that URL: a number, or all [default: 3]
        keep_checkpoints: Keep = "keep-checkpoints" "N";
        /// The generation that the first attempt gets: latest, none or its number [default: latest]
        resume: Resume = "resume" "WHICH";
    }
    "Deadlines and failures" {
        /// How long to wait for every node to join [default: 15m]
        join_timeout: Duration = "join-timeout" "TIME";
        /// How long to wait for more nodes once the MIN of --nnodes are ready [default: 30s]
        last_call: Duration = "last-call" "TIME";
        /// How long a node may be silent before it counts as lost [default: 30s]
        peer_timeout: Duration = "peer-timeout" "TIME";
        /// Fail when no rank shows activity for this long [default: off]
        stall_timeout: Timer = "stall-timeout" "TIME";
        /// How often the whole job restarts after a failure [default: 0]
        max_restarts: Restarts = "max-restarts" "N";
        /// From SIGTERM to SIGKILL [default: 30s after a failure; no limit after a stop]
        grace: Duration = "grace" "TIME";
        /// Keep a failed container up for this long, for debugging [default: off]
        keep_alive: Timer = "keep-alive" "TIME";
    }
    "Output and state" {
        /// Also write each rank's output to a file in this folder
        log_dir: PathBuf = "log-dir" "DIR";
        /// Start each line with its host and rank: auto, on or off [default: auto]
        log_prefix: Switch = "log-prefix" "WHEN";
        /// text or json [default: text]
        log_format: LogFormat = "log-format" "FORMAT";
        /// Show only these ranks' output, such as 0,4-7 [default: all]
        log_ranks: Ranks = "log-ranks" "RANKS";
        /// trainit's own messages: error, warn, info or debug [default: info]
        log_level: LogLevel = "log-level" "LEVEL";
        /// A writable folder for this node's runtime files
        run_dir: PathBuf = "run-dir" "DIR";
        /// Where to write the cause of a failure [default: /dev/termination-log in a pod]
        termination_log: PathBuf = "termination-log" "FILE";
    }
    "Monitoring" {
        /// Leave a record in this folder: phases, resource samples, metrics and a log per process
        record: PathBuf = "record" "DIR";
        /// Pick a figure out of the output with the first group of a pattern; repeatable
        metrics: Env = "metrics" "NAME=REGEX";
        /// How often the record samples CPU, memory, network, RDMA and GPUs [default: 5s]
        sample_interval: Timer = "sample-interval" "TIME";
        /// Add a row for the run to this CSV file, or off [default: off; results.csv for fleet]
        results: PathBuf = "results" "FILE";
        /// Add a column of your own to that row; repeatable
        labels: Env = "labels" "NAME=VALUE";
    }
    job file only {
        /// Each role's own command, arguments, variables and ending
        roles: Roles = "roles";
        /// Shell commands that prepare each node
        setup: Vec<Setup> = "setup";
        /// How `trainit fleet` reaches the hosts, and what it copies to and from them
        fleet: Fleet = "fleet";
    }
}

pub fn job_file_schema() -> Schema {
    let own = [
        ("version", "The version of this format", serde_json::json!({"enum": [VERSION]})),
        ("command", "The command: a list, or one string split as a shell would", Words::schema()),
    ];
    let settings = SPECS.iter().map(|spec| (spec.name, spec.help, (spec.schema)()));
    let sections = FILE_ONLY_KEYS.iter().map(|&(name, help, schema)| (name, help, schema()));
    schema::document(own.into_iter().chain(settings).chain(sections))
}

impl Settings {
    pub fn of_role(&self, role: Role) -> RoleSettings {
        self.roles.as_ref().and_then(|roles| roles.value.get(&role)).cloned().unwrap_or_default()
    }

    pub fn variables(&self, role: &RoleSettings) -> Variables {
        let of_job = self.env.iter().flat_map(|env| env.value.clone()).map(|pair| (pair, false));
        let all = of_job.chain(role.env.clone().into_iter().map(|pair| (pair, true)));
        let entries = all.map(|((name, text), is_of_role)| Entry { name, text, is_of_role });
        let (inherited, keeps_checkpoints) = (self.inherited.clone(), self.keeps_checkpoints());
        Variables { entries: entries.collect(), inherited, keeps_checkpoints }
    }

    pub fn keeps_checkpoints(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|saves| saves.value.dir.is_some())
    }

    /// The job's own value of a variable, as `Variables::preview` gives it.
    pub fn env_value(&self, name: &str, facts: &Facts) -> Option<String> {
        self.variables(&RoleSettings::default()).preview_of(name, facts)
    }

    pub fn transfer_limits(&self) -> LimitSettings {
        LimitSettings {
            max_entries: value(&self.max_entries).map(Into::into),
            max_unpacked_size: value(&self.max_unpacked_size).map(|size| size.as_u64()),
            idle_timeout: value(&self.idle_timeout),
            retry_timeout: value(&self.retry_timeout),
            connections: value(&self.connections),
        }
    }

    /// Every variable that the job file names.
    pub fn variables_named(&self) -> Vec<&str> {
        let mut texts = Vec::from_iter(&self.command);
        texts.extend(self.env.iter().flat_map(|env| env.value.values()));
        for role in self.roles.iter().flat_map(|roles| roles.value.values()) {
            let words = role.command.iter().flatten().chain(&role.args).chain(&role.first_args);
            texts.extend(words.chain(role.env.values()));
        }
        for source in self.data.iter().flat_map(|data| &data.value) {
            texts.extend([&source.source, &source.dest].into_iter().chain(source.env.values()));
        }
        texts.extend(self.output.iter().flat_map(|all| &all.value).flat_map(|o| [&o.dir, &o.url]));
        texts
            .extend(self.checkpoint.iter().flat_map(|it| it.value.dir.iter().chain(&it.value.url)));
        texts.extend(self.setup.iter().flat_map(|all| &all.value).flat_map(|s| s.env.values()));
        let names: indexmap::IndexSet<_> = texts.into_iter().flat_map(Text::variables).collect();
        names.into_iter().collect()
    }
}
