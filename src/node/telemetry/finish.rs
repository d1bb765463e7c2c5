//! Completes the record and adds the run's row to the results. They may lie on different volumes,
//! so neither waits for the other.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::monitor::Monitor;
use crate::base::error::{Context, Result};
use crate::base::secret::redact_args;
use crate::job::plan::Job;
use crate::node::logs::volume::Task;
use crate::node::logs::{self, Mode};
use crate::record::{self, LOGS_DIR, Node, Run, results};

/// For each last write. A volume that hangs must not keep the container alive.
const WRITE_DEADLINE: Duration = Duration::from_secs(20);
/// How long the leader waits for the other nodes' last writes to a shared record.
const PEERS_DEADLINE: Duration = Duration::from_secs(5);
const PEERS_DEADLINE_AFTER_A_STOP: Duration = Duration::from_secs(1);

impl Monitor {
    /// A failure is reported, and leaves the job's outcome alone.
    pub async fn finish(&self, job: &Job) {
        self.pending.lock().node.ended = Some(record::now());
        self.state.wake_writer();
        let (node, writer) = (self.pending.lock().snapshot(), self.writer.lock().take());
        let program: Vec<_> = job.command.args.iter().take(2).map(|arg| arg.text()).collect();
        let run = job.is_leader().then(|| Run {
            id: job.cluster.job_id.clone().unwrap_or_default(),
            job: redact_args(&program).join(" "),
            started: node.started,
            ended: record::now(),
            exit_code: node.exit_code.unwrap_or_default(),
            failure: node.failure.clone(),
            hosts: job.cluster.members.iter().map(|member| member.label()).collect(),
            labels: crate::base::secret::redact_labels(&self.wanted.labels),
        });
        let (recorded, added) =
            tokio::join!(self.complete_record(writer, &node), self.add_row(run, &node));
        for error in [&recorded, &added].into_iter().filter_map(|done| done.as_ref().err()) {
            warn!("{error}");
        }
        if self.dir.is_none() || recorded.is_err() {
            for (name, total) in results::totals(std::slice::from_ref(&node)) {
                let mean = results::figure_text(total.mean);
                info!("{name}: {mean} (the mean of this node's last values)");
            }
        }
    }

    async fn complete_record(&self, writer: Option<Task<()>>, node: &Node) -> Result<()> {
        let Some((dir, writer)) = self.dir.as_ref().zip(writer) else { return Ok(()) };
        let written = writer.within(WRITE_DEADLINE).await;
        let seen: u64 = node.figures().map(|figure| figure.count).sum();
        if let dropped @ 1.. = seen.saturating_sub(self.pending.lock().written_readings) {
            warn!(
                "dropped {dropped} of {seen} metric values that the record in {} did not take",
                dir.display()
            );
        }
        let doing = format!("the record in {} could not be completed", dir.display());
        written.or_infrastructure(&doing)?;
        if let Some(Err(error)) = self.opened.get() {
            // If nothing was launched, this is the job's own failure.
            return if node.launches > 0 { Err(error.clone()) } else { Ok(()) };
        }
        let logs = std::mem::take(&mut *self.log_files.lock());
        let dir = dir.join(LOGS_DIR);
        let elsewhere: Vec<_> = logs.into_iter().filter(|log| !log.starts_with(&dir)).collect();
        if elsewhere.is_empty() {
            return Ok(());
        }
        let gather = Task::start(move || gather_logs(&elsewhere, &dir));
        gather
            .within(WRITE_DEADLINE)
            .await
            .or_infrastructure("cannot add the logs to the record")?
    }

    /// The row covers the nodes that share the leader's record folder.
    async fn add_row(&self, run: Option<Run>, own: &Node) -> Result<()> {
        let Some((run, file)) = run.zip(self.wanted.results.clone()) else { return Ok(()) };
        let record = self.wanted.record.clone();
        let mut nodes = match &record {
            Some(record) if run.hosts.len() > 1 => peers(record, own).await,
            _ => Vec::new(),
        };
        nodes.push(own.clone());
        let doing = format!("cannot add a row to {}", file.display());
        let append = Task::start(move || results::append(&file, &run, &nodes, record.as_deref()));
        append.within(WRITE_DEADLINE).await.or_infrastructure(doing)?
    }
}

/// The other nodes in `record`, once they have ended or have had their time.
async fn peers(record: &Path, own: &Node) -> Vec<Node> {
    let (started, mut nodes) = (Instant::now(), Vec::new());
    loop {
        let dir = record.to_owned();
        match Task::start(move || record::nodes(&dir)).within(PEERS_DEADLINE).await {
            Ok(found) => nodes = found.unwrap_or_default(),
            Err(error) => {
                warn!("the results may lack the other nodes in {}: {error}", record.display());
                return nodes;
            }
        }
        nodes.retain(|node| (node.role, node.index) != (own.role, own.index));
        // Nodes on other volumes may have shared this one in an earlier run.
        nodes.retain(|node| node.ended.is_none_or(|ended| ended >= own.started));
        let is_stopped = logs::mode() == Mode::Stopped;
        let limit = if is_stopped { PEERS_DEADLINE_AFTER_A_STOP } else { PEERS_DEADLINE };
        if nodes.iter().all(|node| node.ended.is_some()) || started.elapsed() > limit {
            return nodes;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// For logs that went to `--log-dir`.
fn gather_logs(logs: &[PathBuf], dir: &Path) -> Result<()> {
    for log in logs {
        let copy = dir.join(log.file_name().unwrap_or_default());
        if !copy.exists() {
            std::fs::create_dir_all(dir)
                .and_then(|()| std::fs::hard_link(log, &copy))
                .or_else(|_| std::fs::copy(log, &copy).map(drop))
                .or_infrastructure(format_args!("cannot add {} to the record", log.display()))?;
        }
    }
    Ok(())
}
