//! Which job the flags of `run`, `train`, `local`, `plan` and `doctor` mean, and who runs it.

use crate::base::error::{Error, Result};
use crate::dropin;
use crate::fleet::local::{self, Copy};
use crate::job::plan::{Job, Preset};
use crate::job::platform::sagemaker;
use crate::job::settings::{Flags, Settings};
use crate::node;
use crate::os::host::{self, Facts};

/// A rehearsal decides these itself.
const CLUSTER_SETTINGS: &[&str] =
    &["platform", "hosts", "leader", "node-rank", "role", "host-index"];

pub fn run(mut flags: Flags, facts: &Facts) -> Result<u8> {
    if dropin::names_start_script(&flags.command, facts) {
        return train(flags, facts);
    }
    let appended = drop_appended_train(&mut flags, facts);
    if appended {
        dropin::clear_reports(facts);
    }
    let wants_train = appended && flags.command.is_empty();
    start(flags, facts, wants_train)
}

pub fn train(mut flags: Flags, facts: &Facts) -> Result<u8> {
    // An entrypoint of `trainit train` gets the word a second time from SageMaker.
    flags.command.pop_if(|word| word == "train");
    dropin::clear_reports(facts);
    start(flags, facts, true)
}

/// A command of the user's own, as from a job file, outranks the platform's launcher.
fn start(flags: Flags, facts: &Facts, wants_train: bool) -> Result<u8> {
    let mut settings = Settings::load(&flags, facts)?;
    if wants_train && !has_command(&settings) {
        let (job, step) = dropin::job(&settings, facts, dropin::Purpose::Run)?;
        return Ok(node::run(job, step));
    }
    let mut jobs = runnable_jobs(&settings, facts)?;
    if jobs.iter().any(has_lost_the_lead) {
        settings.lead_is_taken = true;
        jobs = runnable_jobs(&settings, facts)?;
    }
    Ok(match <[Job; 1]>::try_from(jobs) {
        Ok([job]) => {
            let step = dropin::step_for_command(&job);
            node::run(job, step)
        }
        Err(jobs) => {
            local::run_copies(jobs.iter().map(|job| copy_for(job, flags.clone())).collect(), None)
        }
    })
}

/// Several nodes with no rank may run at the leader's address. The first of them leads.
fn has_lost_the_lead(job: &Job) -> bool {
    let Some((size, port)) = job.cluster.elastic.zip(job.gang_port()) else { return false };
    let leads = size.is_open && job.cluster.me == job.cluster.hub;
    leads && !host::claim_port(port) && size.leads_by_address
}

pub fn local(nodes: u32, flags: &Flags, facts: &Facts) -> Result<u8> {
    let is_ours = |(name, value): &&(&str, String)| {
        CLUSTER_SETTINGS.contains(name) || (*name == "nnodes" && !value.contains(':'))
    };
    if let Some((name, _)) = flags.given.iter().find(is_ours) {
        let message = format!("`trainit local` makes its own cluster, so it takes no --{name}");
        let but = if *name == "nnodes" { " but a range" } else { "" };
        return Err(Error::settings(message + but));
    }
    let copies = local::rehearsal(nodes, &flags.to_args())?;
    let jobs_of = |copy: &Copy| {
        let facts = facts.with_env(&copy.env);
        runnable_jobs(&Settings::load(flags, &facts)?, &facts)
    };
    // Checked once here, so that a mistake is reported once and not by every node.
    let is_elastic = jobs_of(&copies[0])?[0].cluster.elastic.is_some();
    let leads = |copy| jobs_of(copy).is_ok_and(|jobs| jobs.iter().any(Job::is_leader));
    let leader = is_elastic.then(|| copies.iter().position(leads)).flatten();
    Ok(local::run_copies(copies, leader))
}

/// What these flags would run on this host: a job for each of its roles, and at least one.
pub fn jobs(mut flags: Flags, facts: &Facts) -> Result<Vec<Job>> {
    let wants_train = flags.command == ["train"];
    if wants_train {
        flags.command.clear();
    }
    drop_appended_train(&mut flags, facts);
    let settings = Settings::load(&flags, facts)?;
    if wants_train && !has_command(&settings) {
        Ok(vec![dropin::job(&settings, facts, dropin::Purpose::Show)?.0])
    } else {
        Job::for_each_role(&settings, facts, &Preset::default())
    }
}

/// SageMaker starts the image with the argument `train`, which lands after an entrypoint's command.
/// Where `SM_TRAINING_ENV` is set, another launcher took that word, and this one is the user's.
fn drop_appended_train(flags: &mut Flags, facts: &Facts) -> bool {
    let is_entrypoint = || facts.var("SM_TRAINING_ENV").is_none() && sagemaker::is_present(facts);
    flags.command.pop_if(|word| word == "train" && is_entrypoint()).is_some()
}

fn has_command(settings: &Settings) -> bool {
    let mut roles = settings.roles.iter().flat_map(|roles| roles.value.values());
    !settings.command.is_empty() || roles.any(|role| role.command.is_some())
}

fn runnable_jobs(settings: &Settings, facts: &Facts) -> Result<Vec<Job>> {
    let jobs = Job::for_each_role(settings, facts, &Preset::default())?;
    if jobs.iter().any(|job| job.command.args.is_empty()) {
        let hint =
            "run `trainit -- COMMAND`, or give `command` in a job file; see `trainit --help`";
        return Err(Error::settings("there is no command to run").hint(hint));
    }
    Ok(jobs)
}

/// The copy of trainit that runs one of this host's roles.
fn copy_for(job: &Job, mut flags: Flags) -> Copy {
    flags.set("role", job.me().role);
    flags.set("node-rank", job.me().node_rank);
    Copy { args: vec!["run".into()], hidden_args: flags.to_args(), env: Vec::new() }
}
