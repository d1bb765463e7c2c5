//! Folders that the job writes to, and data that it reads.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

use super::findings::{Findings, Verdict};
use crate::base::error::{Error, Result};
use crate::base::secret::redact_url;
use crate::data;
use crate::data::checkpoint::Checkpoint;
use crate::job::plan::{Job, saves_as_output};
use crate::node::process::run_dir::RunDir;
use crate::os::host::shortages::Space;

/// A job retries for minutes; someone at a prompt wants to hear sooner.
const STORE_DEADLINE: Duration = Duration::from_secs(20);
const RETRY_FOR: Duration = Duration::from_secs(3);
const CHECK_ACCESS: &str = "check the address, the credentials and the network";

pub async fn check(job: &Job, found: &mut Findings) {
    let verdict = Verdict::problem_if(job.needs_remote_shell() || job.node.run_dir.is_some());
    match RunDir::create(job) {
        Ok(dir) => found.ok("run directory", dir.path().parent().unwrap_or(dir.path()).display()),
        Err(error) => found.error(verdict, "run directory", error, ""),
    }
    let workdir = job.workdir.as_deref().unwrap_or(".".as_ref());
    writable(found, Verdict::Warning, "working folder", workdir);
    let record = job.telemetry.as_ref().and_then(|wanted| wanted.record.as_ref());
    let is_apart = |logs: &&PathBuf| record.is_none_or(|record| !logs.starts_with(record));
    if let Some(dir) = job.logs.dir.as_ref().filter(is_apart) {
        writable(found, Verdict::Problem, "log folder", dir);
    }
    if let Some(dir) = record {
        writable(found, Verdict::Problem, "record folder", dir);
    }
    let limits = data::LimitSettings { retry_timeout: Some(RETRY_FOR), ..job.limits.transfers };
    let client = data::Client::new(&job.facts, limits);
    for output in &job.outputs {
        writable(found, Verdict::Problem, "output folder", &output.dir);
        try_writing(found, &client, "output", output).await;
    }
    if let Some(Checkpoint { dir, url, .. }) = &job.checkpoint {
        writable(found, Verdict::Problem, "checkpoint folder", dir);
        if let Some(url) = url {
            try_writing(found, &client, "checkpoint", &saves_as_output(dir, url)).await;
        }
    }
    for request in &job.data {
        let free = writable(found, Verdict::Problem, "data folder", &request.dest);
        let name = redact_url(&request.source);
        match in_time(&name, client.probe(request)).await {
            Ok(Some(extent)) => {
                let (files, size, dest) =
                    (extent.files, ByteSize(extent.bytes), request.dest.display());
                if free.is_some_and(|free| free < extent.bytes) {
                    let detail = format!("{name} holds {size}, more than is free in {dest}");
                    found.warn("data", detail, "unless it is there already, mount a larger volume");
                } else {
                    found.ok("data", format!("{name} can be read (files: {files}, {size})"));
                }
            }
            Ok(None) => found.ok("data", format!("{name} answers")),
            Err(error) => found.error(Verdict::Problem, "data", error, CHECK_ACCESS),
        }
    }
}

async fn try_writing(
    found: &mut Findings,
    client: &data::Client,
    check: &'static str,
    output: &data::Output,
) {
    let name = redact_url(&output.url);
    match in_time(&name, client.try_outputs(std::slice::from_ref(output))).await {
        Ok(()) => found.ok(check, format!("{name} can be written")),
        Err(error) => found.error(Verdict::Problem, check, error, CHECK_ACCESS),
    }
}

async fn in_time<T>(name: &str, asking: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(STORE_DEADLINE, asking).await;
    answer.unwrap_or_else(|_| Err(Error::infrastructure(format!("{name} does not answer"))))
}

/// Creates a file in the nearest folder that exists, and returns the free space there.
fn writable(
    found: &mut Findings,
    otherwise: Verdict,
    check: &'static str,
    dir: &Path,
) -> Option<u64> {
    let dir = std::path::absolute(dir).unwrap_or_else(|_| PathBuf::from(dir));
    let existing = dir.ancestors().find(|ancestor| ancestor.exists())?;
    let free = Space::of(existing).map(|space| space.free);
    let room = ByteSize(free.unwrap_or(0));
    match tempfile::tempfile_in(existing) {
        Ok(_) => found.ok(check, format!("{} is writable, with {room} free", dir.display())),
        Err(error) => found.add(
            otherwise,
            check,
            format!("cannot write in {}: {}", existing.display(), error.kind()),
            "mount a volume there that this user may write to, or choose another folder",
        ),
    }
    free
}
