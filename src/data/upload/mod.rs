//! Copies results to a store.
//!
//! Each node has a `sender` for each of its `folder`s. One node's `coordinator` directs all senders
//! of one URL, by `messages` between `peers`. `conflicts` says whose bytes take a path, and `saves`
//! in which order the files appear.

mod conflicts;
mod coordinator;
mod folder;
mod markers;
mod messages;
mod nested_urls;
mod older_saves;
mod output;
mod peers;
mod saves;
mod sender;
mod summary;

use std::path::Path;

use futures::future::join_all;
use indexmap::IndexMap;
use tracing::warn;

use self::coordinator::Coordinator;
pub use self::folder::Baseline;
pub use self::markers::is_marker;
use self::messages::Attendance;
use self::nested_urls::NestedUrls;
pub use self::output::{Output, Reach, UploadContext};
pub use self::peers::Peers;
use self::peers::Senders;
use self::sender::Sender;
use super::fault::Fallible;
use super::location::Location;
use super::store::sink::Outgoing;
use super::store::url::read_only;
use super::target::Target;
use super::transfer::Session;
use crate::base::error::Error;
use crate::base::secret::redact_url;

pub fn check(output: &Output) -> Result<(), Error> {
    let to = Location::parse(&output.url)?;
    if !to.store().is_ok_and(|store| store.is_writable()) {
        return Err(read_only());
    }
    if let Location::Local(_) = to {
        if to.identity() == Location::Local(output.dir.clone()).identity() {
            return Err(Error::settings("a folder cannot be uploaded to itself")
                .hint("give another URL, or drop the output"));
        }
        Location::refuse_mistyped(&output.url)?;
    }
    refuse_variables(&output.url)
}

/// Every run would write to the one folder of that name. A password or a signature may hold a `$`.
fn refuse_variables(url: &str) -> Result<(), Error> {
    let path = url.split('?').next().and_then(|start| start.rsplit('@').next()).unwrap_or_default();
    let names_variable =
        |rest: &str| rest.starts_with(|c: char| c.is_ascii_uppercase() || "({".contains(c));
    if url.starts_with("./") || !path.split('$').skip(1).any(names_variable) {
        return Ok(());
    }
    Err(Error::settings("it holds a variable that no shell has expanded")
        .hint("write its value out; for a local path of that name, start with ./"))
}

/// Notes what each output's folder holds, so that the upload can tell what the job wrote.
pub async fn record_baselines(outputs: &mut [Output]) {
    for output in outputs {
        let (dir, to) = (output.dir.clone(), Location::parse(&output.url).ok());
        let walk = move || Baseline::of(&dir, to.as_ref().and_then(Location::path));
        output.before = tokio::task::spawn_blocking(walk).await.unwrap_or_default();
    }
}

pub fn try_writing(session: &Session, outputs: &[Output]) -> Fallible<()> {
    let tries = outputs.iter().map(|output| async move {
        let doing = format!("cannot upload to {}", redact_url(&output.url));
        let writing = async {
            let target = Target::open(session, &output.url, &output.env)?;
            target.retry(|| target.sink.try_writing(Path::new(""))).await
        };
        writing.await.map_err(|fault| fault.context(doing))
    });
    session.block_on(futures::future::try_join_all(tries)).map(drop)
}

pub fn file(session: &Session, path: &Path, url: &str, env: &[(String, String)]) -> Fallible<()> {
    let put = async {
        let (target, file) = (Target::open(session, url, env)?, Outgoing::open(path)?);
        let draft = target.send(&file, Path::new(""), None).await?;
        target.publish(draft).await
    };
    let doing = format!("cannot upload to {}", redact_url(url));
    session.block_on(put).map_err(|fault| fault.context(doing))
}

/// Tries every output, even after one has failed: this may be the last chance to save them.
pub fn outputs(
    session: &Session,
    outputs: &[Output],
    context: &UploadContext,
    peers: Peers,
) -> Fallible<()> {
    let (mut stores, mut result) = (Vec::new(), Ok(()));
    for output in outputs {
        match Target::open(session, &output.url, &output.env) {
            Ok(target) => stores.push((output, target)),
            Err(fault) => result = result.and(Err(fault.context(summary::failing(output)))),
        }
    }
    let senders = stores.iter().map(|(output, target)| Sender::new(output, target, context));
    let senders = Vec::from_iter(senders);
    let senders = Vec::from_iter(&senders);
    let sending_ahead = async {
        join_all(senders.iter().map(|sender| sender.send_ahead())).await;
        std::future::pending().await
    };
    let directed = session.block_on(async {
        tokio::select! {
            directed = direct(&senders, peers) => directed,
            never = sending_ahead => never,
        }
    });
    let results = senders.iter().map(|sender| sender.summary.take().result(sender.output));
    results.fold(result, Result::and).and(directed)
}

async fn direct(senders: &[&Sender<'_>], mut peers: Peers) -> Fallible<()> {
    let attendance = peers.attendance;
    let (was_coordinated, mut result) = if peers.is_coordinator() {
        let senders = Senders { own: senders, peers: Some(&mut peers) };
        (true, Coordinator { senders, attendance }.upload_shared().await)
    } else {
        (peers.is_connected() && peers.serve(senders).await, Ok(()))
    };
    // What remains has a URL of its own, or has lost its coordinator, or never had one.
    let mut remaining = IndexMap::<&str, Vec<&Sender>>::new();
    for sender in senders.iter().filter(|sender| !sender.is_finished.get()) {
        remaining.entry(&sender.target.identity).or_default().push(sender);
    }
    let mut nested = NestedUrls::among(remaining.keys().copied());
    for (url, senders) in remaining {
        let attendance = match senders.iter().find(|sender| sender.output.reach == Reach::OneUrl) {
            None => Attendance::Whole,
            Some(_) if attendance == Attendance::Unreachable => attendance,
            Some(sender) => {
                let dir = sender.output.dir.display();
                warn!("no leader directs this node any more, so it uploads {dir} on its own");
                Attendance::Scattered
            }
        };
        let coordinator =
            Coordinator { senders: Senders { own: &senders, peers: None }, attendance };
        result = result.and(coordinator.upload_alone(!was_coordinated, url, &mut nested).await);
    }
    result
}
