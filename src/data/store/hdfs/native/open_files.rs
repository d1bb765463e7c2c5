//! Waits for files that are still being written. A NameNode lists such a file at the length of its
//! finished blocks, often 0.

use std::time::{Duration, Instant};

use tracing::info;

use super::file_system::FileSystem;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::store::object::Object;

/// Long enough for a writer that is just finishing. One that has died keeps its file for an hour.
const LONGEST_WAIT: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(250);

/// Fails if there are any, and with `Changed` if they were closed while it waited.
pub async fn refuse(files: &dyn FileSystem, mut open: Vec<&Object>) -> Fallible<()> {
    let (began, mut waited) = (Instant::now(), false);
    while let Some(first) = open.first() {
        let others = match open.len() {
            1 => String::new(),
            count => format!(", as are {} more", count - 1),
        };
        let what = format!("{} is still being written{others}", shown(first.key().as_ref()));
        if began.elapsed() >= LONGEST_WAIT.min(files.limits().retry_timeout) {
            let hint = "wait for its writer; if that has died, close the file with \
                        `hdfs debug recoverLease -path PATH`";
            return Err(Error::infrastructure(what).hint(hint).into());
        }
        if !std::mem::replace(&mut waited, true) {
            info!("{what}; waiting");
        }
        tokio::time::sleep(PAUSE).await;
        match files.open_among(&open).await {
            Ok(still) => open = still,
            Err(Fault::Retryable(_)) => {}
            Err(fault) => return Err(fault),
        }
    }
    if waited { Err(Fault::Changed) } else { Ok(()) }
}
