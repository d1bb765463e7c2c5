//! The subcommands and their arguments. The comments on them are the help text.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::data;
use crate::job::settings::Flags;

/// Each node of a rehearsal is a process with its own sockets and pipes.
const MAX_NODES: i64 = 1024;

const ABOUT: &str = "\
The entrypoint of a distributed training container.

Examples:
  trainit -- python train.py
      Run this node's share of the job, on whichever platform started the container.
  trainit --launcher mpi --data hdfs://namenode:8020/corpus.tar.gz -- python train.py
      Unpack the data on every node, then run mpirun on the leader.
  trainit --hosts 10.0.0.1,10.0.0.2 --nproc-per-node gpu -- python train.py
      Describe the cluster by hand, and start a rank for each GPU.
  trainit local -n 2 -- python train.py
      Rehearse a two-node job on this machine.
  trainit plan -f job.yaml
      Show what would happen, and why.";

const SETTINGS: &str = "\
Each setting is also a variable and a key of the job file: --join-timeout, TRAINIT_JOIN_TIMEOUT and
join-timeout. A flag outranks a variable, then come the file, the platform and the default.";

#[derive(Debug, Parser)]
#[command(
    name = "trainit",
    version,
    about = ABOUT,
    after_help = SETTINGS,
    override_usage = "trainit [OPTIONS] -- COMMAND...\n       trainit SUBCOMMAND [OPTIONS]",
    subcommand_value_name = "SUBCOMMAND",
    subcommand_help_heading = "Subcommands",
    args_conflicts_with_subcommands = true,
    disable_help_subcommand = true,
    max_term_width = 100
)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Option<Action>,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Run this node's share of the job (the default)
    #[command(after_help = SETTINGS)]
    Run(Flags),
    /// Do what the launcher of SageMaker or PaddleCloud would do
    #[command(after_help = SETTINGS)]
    Train(Flags),
    /// Show what would happen, and why; no network, no writes
    Plan(Plan),
    /// Stage a file, folder or archive, and exit
    Fetch(data::fetch::Args),
    /// Rehearse a job of several nodes on this machine
    Local {
        /// How many nodes to rehearse
        #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_NODES))]
        nodes: u32,
        #[command(flatten)]
        flags: Flags,
    },
    /// Check what a job would need in this image or pod, with a remedy for each finding
    Doctor(Plan),
    /// Show what the job in this container is doing, on every node
    Status {
        /// Print one JSON object a line, for each job
        #[arg(long)]
        json: bool,
        /// Show this job alone, where several run
        #[arg(long, value_name = "ID")]
        job_id: Option<String>,
    },
    /// Draw a finished run as one HTML page
    Report {
        /// A job's --run-dir or --record folder, or a fleet run's record
        run_dir: PathBuf,
        /// Where to write the page, or - for stdout [default: RUN_DIR/report.html]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Copy this binary into a shared volume, as a Kubernetes init container does
    Install {
        /// The folder that gets the file `trainit`; it is made if missing
        dir: PathBuf,
    },
    /// Prepare plain machines and run jobs on them, over ssh
    Fleet(Box<crate::fleet::Args>),
    #[command(skip)]
    Generate(Generate),
}

#[derive(Debug, clap::Args)]
pub struct Plan {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub flags: Flags,
}

/// Write the completions, manual pages and job-file schema
#[derive(Debug, clap::Parser)]
#[command(bin_name = "trainit __generate")]
pub struct Generate {
    /// A folder such as /usr/local/share; it is made if missing
    pub dir: PathBuf,
}
