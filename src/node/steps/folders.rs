//! Checks the folders for runtime files, the record and the logs.

use std::{fs, io};

use async_trait::async_trait;
use futures::future::OptionFuture;
use nix::unistd::{AccessFlags, access};

use super::step::{Node, Step};
use crate::base::error::{Error, Result};
use crate::base::outcome::Outcome;
use crate::node::logs::volume::{FIRST_ANSWER, Task};

pub struct CheckFolders;

#[async_trait(?Send)]
impl Step for CheckFolders {
    async fn prepare(&self, node: &Node) -> Outcome {
        node.tools.fault.clone().map_or(Ok(()), Err)?;
        let record = OptionFuture::from(node.spawner.monitor.as_ref().map(|it| it.check()));
        let (record, logs) = tokio::join!(record, check_log_dir(node));
        Ok(record.unwrap_or(Ok(())).and(logs)?)
    }
}

/// A folder that refuses is a mistake in the settings. One that is slow to answer may recover.
async fn check_log_dir(node: &Node) -> Result<()> {
    let Some(dir) =
        node.job.logs.dir.as_ref().filter(|dir| node.spawner.record_around(dir).is_none())
    else {
        return Ok(());
    };
    let own = dir.clone();
    let check = Task::start(move || {
        fs::create_dir_all(&own)?;
        io::Result::Ok(access(&own, AccessFlags::W_OK | AccessFlags::X_OK)?)
    });
    let answer = check.within(FIRST_ANSWER).await.unwrap_or_else(|error| {
        tracing::warn!("going on without waiting for {}: {error}", dir.display());
        Ok(())
    });
    answer.map_err(|error| {
        Error::settings(format!("cannot write in {}: {error}", dir.display()))
            .hint("point --log-dir at a writable folder")
    })
}
