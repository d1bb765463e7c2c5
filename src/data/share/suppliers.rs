//! The nodes that one download may read from, and how each of them is doing.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::link::Link;
use super::messages::Ask;

const NEWS_PATIENCE: Duration = Duration::from_millis(100);
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Untried,
    Good,
    /// It is used again once it answers.
    Down,
    Shunned,
}

pub struct Supplier {
    pub node: usize,
    pub name: String,
    pub link: Box<dyn Link>,
    standing: watch::Sender<Standing>,
    first_failure: OnceLock<Instant>,
    meter: Mutex<Meter>,
}

/// What a supplier has sent, and for how long anything was expected of it.
#[derive(Default)]
struct Meter {
    requests: usize,
    busy_since: Option<Instant>,
    reading: Reading,
}

#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub bytes: u64,
    pub busy: Duration,
}

impl Supplier {
    /// No read waits for one that was out of reach before.
    pub fn new(node: usize, name: String, link: Box<dyn Link>, was_down: bool) -> Self {
        let standing =
            watch::Sender::new(if was_down { Standing::Down } else { Standing::Untried });
        Self { node, name, link, standing, first_failure: OnceLock::new(), meter: Mutex::default() }
    }

    pub fn is_good(&self) -> bool {
        *self.standing.borrow() == Standing::Good
    }

    pub fn may_help(&self) -> bool {
        matches!(*self.standing.borrow(), Standing::Good | Standing::Untried)
    }

    pub async fn tried(&self) {
        self.until(|standing| standing != Standing::Untried).await;
    }

    pub fn is_down(&self) -> bool {
        *self.standing.borrow() == Standing::Down
    }

    async fn until(&self, holds: impl Fn(Standing) -> bool) {
        // This holds the sender, so the wait cannot fail.
        let _ = self.standing.subscribe().wait_for(|&standing| holds(standing)).await;
    }

    pub async fn given_up(&self) {
        self.until(|standing| standing != Standing::Good).await;
    }

    pub async fn found_wanting(&self) {
        self.until(|standing| matches!(standing, Standing::Down | Standing::Shunned)).await;
    }

    /// Returns whether that is a change.
    fn set(&self, next: Standing) -> bool {
        if next != Standing::Good {
            self.first_failure.get_or_init(Instant::now);
        }
        self.standing.send_if_modified(|standing| {
            *standing != Standing::Shunned && std::mem::replace(standing, next) != next
        })
    }

    pub fn fail(&self, cause: &std::io::Error) {
        if self.set(Standing::Down) {
            info!("cannot get data from node {}: {cause}; going on without it", self.name);
        }
    }

    pub fn shun(&self, because: &str) {
        if self.set(Standing::Shunned) {
            warn!("node {} {because}; going on without it", self.name);
        }
    }

    /// Asks for nothing, at first and whenever it is down. Each rest is longer, as a node that
    /// keeps failing holds reads up each time.
    pub async fn keep_trying(&self) {
        let mut rest = FIRST_REST;
        loop {
            let answer = async { self.link.ask(Ask::default()).await?.next().await.transpose() };
            match answer.await {
                Ok(_) => drop(self.set(Standing::Good)),
                Err(cause) => self.fail(&cause),
            }
            self.until(|standing| standing == Standing::Down).await;
            sleep(rest).await;
            rest = LONGEST_REST.min(rest * 2);
        }
    }

    pub fn begin_request(&self) {
        let mut meter = self.meter.lock();
        meter.requests += 1;
        meter.busy_since.get_or_insert_with(Instant::now);
    }

    pub fn end_request(&self) {
        let mut meter = self.meter.lock();
        meter.requests -= 1;
        if meter.requests == 0
            && let Some(since) = meter.busy_since.take()
        {
            meter.reading.busy += since.elapsed();
        }
    }

    pub fn count(&self, bytes: usize) {
        self.meter.lock().reading.bytes += bytes as u64;
    }

    /// Since the last call.
    pub fn take_reading(&self) -> Reading {
        let (mut meter, now) = (self.meter.lock(), Instant::now());
        let running = meter.busy_since.as_mut().map(|since| now - std::mem::replace(since, now));
        meter.reading.busy += running.unwrap_or_default();
        std::mem::take(&mut meter.reading)
    }
}

#[derive(Clone, Default)]
pub struct Suppliers {
    pub list: Vec<Arc<Supplier>>,
    /// As in `Place`.
    pub fetching: usize,
}

impl Suppliers {
    /// It may still be untried. `None` stands for the store.
    pub fn first(&self, lacking: &[usize]) -> Option<&Arc<Supplier>> {
        self.list.iter().find(|it| it.may_help() && !lacking.contains(&it.node))
    }

    pub fn has(&self, node: usize) -> bool {
        self.list.iter().any(|it| it.node == node)
    }

    /// Until when the leader may yet name others in place of one that has just failed.
    pub fn awaits_news(&self) -> Option<Instant> {
        let latest = self.list.iter().filter_map(|it| it.first_failure.get()).max()?;
        Some(*latest + NEWS_PATIENCE).filter(|&until| until > Instant::now())
    }

    /// Whether the line has changed, so that a request under way should go to another node.
    pub fn has_better_than(&self, current: Option<&Arc<Supplier>>, lacking: &[usize]) -> bool {
        self.first(lacking).is_some_and(|first| {
            first.is_good()
                && current.is_none_or(|current| !Arc::ptr_eq(current, first))
                && self.list.iter().take(self.fetching).any(|it| Arc::ptr_eq(it, first))
        })
    }
}
