//! `init` and `update`: the steps on the operator's machine, then the hosts.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::files::{self, Globs};
use super::identity::Identity;
use super::job::{FleetJob, Host};
use super::party::{Party, Seat, unexpected};
use super::protocol::{Occasion, Product, Provision, Reply, Request};
use crate::base::digest::Digest;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::job::settings::fleet::Build;
use crate::node::process::steps::Step;
use crate::node::steps::setup::{self, Setup};
use crate::os::host::Facts;

/// The files that one `build` entry has made.
pub struct Built<'a> {
    entry: &'a Build,
    /// What the hosts know it by, so no two entries have the same.
    name: String,
    /// Each file, and its name on the hosts.
    files: Vec<(PathBuf, PathBuf)>,
    digest: String,
}

/// Runs the `build` entries. One that lists its `inputs` is skipped while they stay the same.
pub fn build(job: &FleetJob) -> Result<Vec<Built<'_>>, Failure> {
    let mut built: Vec<Built> = Vec::new();
    for (number, entry) in (1..).zip(&job.fleet.build) {
        let dir = entry.dir.as_ref().map_or(job.base.clone(), |dir| job.base.join(dir));
        let find = || products(&dir, &entry.products);
        if let Some(step) = job.build_steps.get(&(number - 1)) {
            let scope = format!("build {number} in {}", dir.display());
            let steps = std::slice::from_ref(step);
            let name = &|_, _: &_| format!("build step {number}");
            let (base, facts) = (&job.base, &Facts::probe());
            let setup = Setup { base, scope: &scope, steps, staged: &[], env: &[], facts, name };
            if step.inputs.is_empty() || find().is_err() {
                setup::forget(&job.base, &scope);
            }
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            runtime
                .or_infrastructure("cannot start")?
                .block_on(setup.run(async |step| run(step, &dir)))?;
        }
        let files = find()?;
        let mut digest = Digest::default();
        for (path, name) in &files {
            let read = File::open(path).and_then(|file| digest.add_reader(file).map(drop));
            read.or_infrastructure(format_args!("cannot read {}", path.display()))?;
            digest.add(name.as_os_str().as_encoded_bytes());
        }
        let patterns = entry.products.join(" ");
        let mut name = entry
            .dir
            .as_ref()
            .map_or(patterns.clone(), |dir| format!("{patterns} of {}", dir.display()));
        if built.iter().any(|earlier| earlier.name == name) {
            name += &format!(" (entry {number})");
        }
        built.extend((!files.is_empty()).then(|| Built {
            entry,
            name,
            files,
            digest: digest.finish(),
        }));
    }
    Ok(built)
}

fn run(step: Step, dir: &Path) -> Outcome {
    let mut command = Command::new(&step.argv[0]);
    command.args(&step.argv[1..]).envs(step.env).current_dir(dir);
    // Stdout is for the table.
    let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
    match Exit::from(status.or_infrastructure("cannot run /bin/sh")?) {
        exit if exit.is_success() => Ok(()),
        exit => {
            let summary = format!("{} {exit} on this machine", step.name);
            Err(Failure::new(Cause::Step { name: step.name, exit }, summary))
        }
    }
}

/// As `cp -r` would name them: `dist/*.whl` gives bare names, and `dist` gives `dist/...`.
fn products(dir: &Path, patterns: &[String]) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut found = Vec::new();
    for pattern in patterns {
        let paths = Globs::new(std::slice::from_ref(pattern))?.files_in(dir);
        let paths = paths.or_infrastructure(format_args!("cannot look for `{pattern}`"))?;
        if paths.is_empty() {
            let message = format!("no file in {} matches the product `{pattern}`", dir.display());
            return Err(
                Error::settings(message).hint("`products` is relative to the entry's `dir`")
            );
        }
        let folders = Path::new(pattern.trim_start_matches("./")).parent().into_iter().flatten();
        let fixed =
            folders.take_while(|name| !name.to_string_lossy().contains(['*', '?', '[', '{']));
        let skipped = fixed.count();
        found
            .extend(paths.iter().map(|path| (dir.join(path), path.iter().skip(skipped).collect())));
    }
    Ok(found)
}

pub fn provision(
    party: &mut Party,
    job: &FleetJob,
    identity: &Identity,
    built: &[Built],
    occasion: Occasion,
) {
    party.each(|seat| {
        let told = with_own_variables(seat, job, Some(occasion))?;
        let host = told.as_ref().unwrap_or(seat.host);
        let link = seat.link()?;
        let mut reply =
            link.ask(&Request::Provision(wanted(job, identity, host, built, occasion)?))?;
        while let Some(Built { files, .. }) = wanted_product(&reply, built) {
            link.send_archive(|tar| {
                files.iter().try_for_each(|(path, name)| files::add(tar, path, name))
            })?;
            reply = link.reply()?;
        }
        if link.uploaded {
            seat.notes.push("copied trainit".into());
        }
        seat.accept(reply)
    });
}

/// The seat's host with the job file's variables expanded, or `None` if the file names none.
/// With no `occasion`, the host's exports stay as they are.
pub fn with_own_variables(
    seat: &mut Seat,
    job: &FleetJob,
    occasion: Option<Occasion>,
) -> Result<Option<Host>, Failure> {
    let names = job.variables_named();
    if names.is_empty() {
        return Ok(None);
    }
    let exports = occasion.map(|_| job.fleet.exports.clone()).unwrap_or_default();
    let request =
        Request::Variables { names, exports, occasion: occasion.unwrap_or(Occasion::Run) };
    match seat.link()?.ask(&request)? {
        Reply::Variables(told) => {
            Ok(Some(job.with_variables(seat.host, told, occasion == Some(Occasion::Run))?))
        }
        other => Err(unexpected(&other)),
    }
}

fn wanted_product<'a>(reply: &Reply, built: &'a [Built<'a>]) -> Option<&'a Built<'a>> {
    if let Reply::Wants(position) = reply { built.get(*position) } else { None }
}

fn wanted(
    job: &FleetJob,
    identity: &Identity,
    host: &Host,
    built: &[Built],
    occasion: Occasion,
) -> Result<Provision> {
    let expand =
        |script: &Option<String>| script.as_ref().map(|text| host.expand(text)).transpose();
    let product = |Built { entry, name, digest, .. }: &Built| {
        Ok(Product {
            name: name.clone(),
            digest: digest.clone(),
            dest: entry.dest.clone(),
            install: expand(&entry.install)?,
            uninstall: expand(&entry.uninstall)?,
        })
    };
    Ok(Provision {
        job: identity.clone(),
        occasion,
        data: host.data.clone(),
        products: built.iter().map(product).collect::<Result<_>>()?,
        setup: host.setup.clone(),
        env: host.env.clone(),
        exports: job.fleet.exports.clone(),
    })
}
