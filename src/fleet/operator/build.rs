//! Runs the job file's `build` entries on the operator's machine.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::job::FleetJob;
use crate::base::digest::Digest;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::fleet::files::Globs;
use crate::job::settings::fleet::Build;
use crate::node::process::script::Script;
use crate::node::steps::setup::{self, Setup};
use crate::os::host::Facts;

/// The files that one `build` entry has made.
pub struct Built<'a> {
    pub entry: &'a Build,
    /// What the hosts know it by, so no two entries have the same.
    pub name: String,
    /// Each file, and its name on the hosts.
    pub files: Vec<(PathBuf, PathBuf)>,
    pub digest: String,
}

/// An entry that lists its `inputs` is skipped while they stay the same.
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
            let runtime = runtime.or_infrastructure("cannot start")?;
            runtime.block_on(setup.run(async |step| run(step, &dir)))?;
        }
        let files = find()?;
        let mut digest = Digest::default();
        for (path, name) in &files {
            let read = File::open(path).and_then(|file| digest.add_reader(file).map(drop));
            read.or_infrastructure(format_args!("cannot read {}", path.display()))?;
            digest.add(name.as_os_str().as_encoded_bytes());
        }
        let mut name = entry.products.join(" ");
        name.extend(entry.dir.iter().map(|dir| format!(" of {}", dir.display())));
        if built.iter().any(|earlier| earlier.name == name) {
            name += &format!(" (entry {number})");
        }
        if !files.is_empty() {
            built.push(Built { entry, name, files, digest: digest.finish() });
        }
    }
    Ok(built)
}

fn run(step: Script, dir: &Path) -> Outcome {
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

/// Each product and its name on the hosts, as `cp -r` would give it: `dist/*.whl` yields bare
/// names, and `dist` yields `dist/...`.
fn products(dir: &Path, patterns: &[String]) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut found = Vec::new();
    for pattern in patterns {
        let paths = Globs::new(&[pattern])?.files_in(dir);
        let paths = paths.or_infrastructure(format_args!("cannot look for `{pattern}`"))?;
        if paths.is_empty() {
            let message = format!("no file in {} matches the product `{pattern}`", dir.display());
            let hint = "`products` is relative to the entry's `dir`";
            return Err(Error::settings(message).hint(hint));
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
