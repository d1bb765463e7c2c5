//! Waits until every host's name resolves, which scripts take for granted.

use std::time::{Duration, Instant};

use futures::StreamExt;

use crate::base::error::{Error, Result};
use crate::dropin::sagemaker::spec::Spec;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const REMINDER: Duration = Duration::from_secs(30);
/// Each look-up takes a thread.
const PARALLEL_LOOKUPS: usize = 16;

pub async fn wait_for(spec: &Spec, timeout: Duration) -> Result<()> {
    let hosts = &spec.config.resources.hosts;
    let in_studio = spec.facts.var("SM_STUDIO_LOCAL_MODE");
    if hosts.len() == 1 || in_studio.is_some_and(|mode| mode.eq_ignore_ascii_case("true")) {
        return Ok(());
    }
    let mut missing: Vec<&str> = hosts.iter().map(String::as_str).collect();
    if tokio::time::timeout(timeout, resolve_all(&mut missing)).await.is_ok() {
        return Ok(());
    }
    let (names, timeout) = (missing.join(", "), humantime::format_duration(timeout));
    let message = format!("these hosts never resolved within {timeout}: {names}");
    Err(Error::infrastructure(message).hint(
        "read their logs first; if they were still starting, raise TRAINIT_JOIN_TIMEOUT. \
         SM_STUDIO_LOCAL_MODE=true skips this wait",
    ))
}

async fn resolve_all(missing: &mut Vec<&str>) {
    let (mut pause, mut remind_at) = (FIRST_PAUSE, Instant::now() + LONGEST_PAUSE);
    loop {
        let look_up =
            |host| async move { (host, tokio::net::lookup_host((host, 0)).await.is_ok()) };
        let mut answers =
            futures::stream::iter(missing.clone()).map(look_up).buffer_unordered(PARALLEL_LOOKUPS);
        while let Some((host, resolved)) = answers.next().await {
            missing.retain(|other| !resolved || *other != host);
        }
        if missing.is_empty() {
            return;
        }
        if Instant::now() >= remind_at {
            tracing::info!("waiting for these hosts to resolve: {}", missing.join(", "));
            remind_at += REMINDER;
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
