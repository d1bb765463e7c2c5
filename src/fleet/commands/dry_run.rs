//! `--dry-run`: what a command would do on each host, with secrets hidden.

use crate::base::error::Result;
use crate::base::secret::{redact_args, redact_credentials, redact_url, redact_value};
use crate::base::sourced::Origin;
use crate::base::words::{quoted, shell_line};
use crate::fleet::args::Action;
use crate::fleet::operator::host_plan::HostPlan;
use crate::fleet::operator::job::FleetJob;
use crate::fleet::operator::scripts::Scripts;
use crate::job::plan::{Job, Plan};
use crate::job::settings::SetupStep;

type Lines = Vec<(&'static str, String)>;

pub fn describe(job: &FleetJob, action: &Action) -> Result<String> {
    let mut text = String::new();
    let builds: Lines = job.build_steps.values().map(|step| ("build", step_line(step))).collect();
    if action.provisions() && !builds.is_empty() {
        text += &section("this machine", &builds);
    }
    let scripts = if matches!(action, Action::Run { .. }) { Scripts::of(job)? } else { None };
    for host in job.chosen_hosts() {
        let mut lines = vec![("login", login(host)), ("folder", quoted(&host.target.dir))];
        if action.provisions() {
            lines.extend(provisioning(job, host)?);
        }
        lines.extend(scripts.iter().map(|scripts| ("scripts", scripts.summary())));
        match action {
            Action::Run { .. } => {
                for task in &host.tasks {
                    lines.extend(processes(task)?.into_iter().map(|line| ("start", line)));
                }
                lines.extend(saves(job, host).map(|line| ("saves", line)));
                lines.extend(job.fleet.collect.iter().map(|pattern| ("collect", quoted(pattern))));
            }
            Action::Exec { command, .. } => {
                let words = command.iter().map(|word| host.expand(word));
                lines.push(("exec", shell_line(redact_args(&words.collect::<Result<Vec<_>>>()?))));
            }
            Action::Delete { runs, all, .. } => {
                if !runs {
                    lines.push(("delete", "what init recorded in that folder".into()));
                }
                if *runs || *all {
                    lines.push(("delete", format!("the files that runs of {} left", job.name)));
                }
            }
            Action::Stop { .. } => lines.push(("stop", job.name.clone())),
            _ => {}
        }
        text += &section(&host.target.name, &lines);
    }
    Ok(text)
}

fn section(title: &str, lines: &Lines) -> String {
    let lines = lines.iter().map(|(label, line)| format!("  {label:<8}{line}\n"));
    format!("{title}:\n{}", lines.collect::<String>())
}

fn login(HostPlan { target, .. }: &HostPlan) -> String {
    let port = target.port.map(|port| format!(" -p {port}")).unwrap_or_default();
    let user = target.user.as_ref().map(|user| format!("{}@", quoted(user))).unwrap_or_default();
    format!("ssh{port} {user}{}", target.ssh_host)
}

fn provisioning(job: &FleetJob, host: &HostPlan) -> Result<Lines> {
    let mut lines = Lines::new();
    for request in &host.data {
        let dest = redact_url(&request.dest.to_string_lossy());
        lines.push(("data", format!("{} -> {dest}", redact_url(&request.source))));
    }
    for entry in &job.fleet.build {
        let products = entry.products.join(" ");
        if let Some(dest) = &entry.dest {
            lines.push(("copy", format!("{products} -> {}", dest.display())));
        }
        if let Some(install) = &entry.install {
            let install = script(&host.expand(install)?);
            lines.push(("install", format!("{install}  # with {products}")));
        }
    }
    lines.extend(host.setup.iter().map(|step| ("setup", step_line(step))));
    let exports = &job.fleet.exports;
    lines.extend(exports.values.iter().map(|(name, value)| ("export", assignment(name, value))));
    for (name, folders) in &exports.paths {
        lines.push(("export", format!("{name}={}:${name}", folders.join(":"))));
    }
    Ok(lines)
}

/// The folder is shown as it was written, because only the host knows where the run will work.
fn saves(job: &FleetJob, host: &HostPlan) -> Option<String> {
    let url = &host.tasks.iter().find_map(|task| task.checkpoint.as_ref())?.url;
    let dir = job.settings.checkpoint.as_ref()?.value.dir.as_ref()?.to_string();
    let dir = host.expand(&dir).unwrap_or(dir);
    Some(dir + &url.as_ref().map(|url| format!(" -> {}", redact_url(url))).unwrap_or_default())
}

fn processes(task: &Job) -> Result<Vec<String>> {
    let plan = Plan::provisional(task)?;
    let line = |process: &crate::job::plan::Process| {
        let mut variables = plan.node_env.clone();
        variables.extend(process.env.clone());
        // The host works these out from its own CPUs.
        variables.retain(|name, set| {
            !name.ends_with("_THREADS") || matches!(set.origin, Origin::Env(_))
        });
        let variables = variables.iter().map(|(name, set)| assignment(name, &set.value) + " ");
        let (me, command) = (task.me(), shell_line(redact_args(&process.argv)));
        format!("{} {}: {}{command}", me.role, me.index, variables.collect::<String>())
    };
    Ok(plan.processes.iter().map(line).collect())
}

fn step_line(step: &SetupStep) -> String {
    let dir = step.dir.iter().map(|dir| format!("cd {} && ", quoted(&dir.to_string_lossy())));
    let env = step.env.iter().map(|(name, value)| assignment(name, value) + " ");
    dir.chain(env).chain([script(&step.run)]).collect()
}

fn script(text: &str) -> String {
    redact_args(&redact_credentials(text).split(' ').collect::<Vec<_>>()).join(" ")
}

fn assignment(name: &str, value: &str) -> String {
    format!("{name}={}", quoted(&redact_value(name, value)))
}
