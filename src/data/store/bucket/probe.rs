//! Writes the empty object that shows whether a bucket takes uploads.

use std::time::Duration;

use super::client::{Answer, Call, Client};

const MORE_TRIES: usize = 4;

/// All nodes probe at once, and MinIO denies a write into a folder that it is removing because
/// another's probe has just left it empty. So only a denial that lasts counts.
pub async fn write(client: &Client, call: &Call) -> Answer {
    for _ in 0..MORE_TRIES {
        match client.ask(call).await? {
            Err(refusal) if refusal.code == "AccessDenied" => {}
            answer => return Ok(answer),
        }
        tokio::time::sleep(Duration::from_millis(rand::random_range(10..100))).await;
    }
    client.ask(call).await
}
