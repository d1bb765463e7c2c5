//! Remembers where the hub has sent each file. The hub limits how often it may be asked, and the
//! signed links that it answers with serve any number of ranges until they expire.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use reqwest::{Response, StatusCode};
use url::Url;

use super::client::Client;
use crate::data::fault::Fallible;

/// Locked while the hub is asked, so that the other ranges wait for that answer.
type Link = Arc<tokio::sync::Mutex<Option<Url>>>;

#[derive(Default)]
pub struct Links(parking_lot::Mutex<HashMap<Url, Link>>);

impl Links {
    pub async fn get(&self, client: &Client, file: Url, range: &Range<u64>) -> Fallible<Response> {
        let link = self.0.lock().entry(file.clone()).or_default().clone();
        let mut known = link.lock().await;
        if let Some(old) = known.clone() {
            drop(known);
            let answer = client.ask(old.clone(), Some(range)).await?;
            if !may_have_expired(answer.status()) {
                return client.successful(answer);
            }
            known = link.lock().await;
            // Another range may have renewed it meanwhile.
            if let Some(new) = known.take().filter(|new| *new != old) {
                *known = Some(new.clone());
                drop(known);
                return client.successful(client.ask(new, Some(range)).await?);
            }
        }
        let answer = client.ask(file, Some(range)).await?;
        // A link whose server is only busy is still good.
        if !may_have_expired(answer.status()) {
            *known = Some(answer.url().clone());
        }
        client.successful(answer)
    }

    pub fn forget(&self, file: &Url) {
        self.0.lock().remove(file);
    }
}

/// CDNs differ in how they say so.
fn may_have_expired(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 401 | 403 | 404 | 410)
}
