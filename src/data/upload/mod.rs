//! Copies results to a store.
//!
//! Each node has a `sender` for each of its `folder`s. One node's `chair` directs all that write to
//! one URL, through a `party`: `claims` says whose bytes take a path, and `saves` in which order.

mod account;
mod chair;
mod claims;
mod folder;
mod markers;
mod nested_urls;
mod older_saves;
mod party;
mod saves;
mod sender;
mod shipping;
mod talk;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use futures::future::join_all;
use indexmap::IndexMap;
use tracing::warn;

use self::chair::Chair;
pub use self::folder::Stock;
use self::nested_urls::NestedUrls;
use self::party::Crew;
pub use self::party::{Mail, Party};
use self::sender::Sender;
use self::shipping::Shipping;
use self::talk::Company;
use super::fault::Fallible;
use super::location::Location;
use super::store::sink::Outgoing;
use super::store::url::read_only;
use super::transfer::session::Session;
use crate::base::error::Error;
use crate::base::secret::redact_url;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    pub dir: PathBuf,
    pub url: String,
    /// As for a `Request`.
    pub env: Vec<(String, String)>,
    /// Its place among the job's outputs, which is the same on every node.
    pub number: usize,
    pub reach: Reach,
    pub before: Stock,
}

/// Which other nodes upload the same output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    NoOthers,
    OwnUrls,
    OneUrl,
}

/// Who uploads, and after what.
#[derive(Debug, Clone)]
pub struct Occasion {
    /// Ends the names of this node's files that are kept beside another node's.
    pub node: String,
    /// The lowest takes a path. The leader's is 0.
    pub precedence: u32,
    pub succeeded: bool,
    /// When this node first started the command.
    pub launched: SystemTime,
    /// The job had run before this node joined it.
    pub came_late: bool,
}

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

pub fn take_stock(output: &Output) -> Stock {
    Stock::of(&output.dir, Location::parse(&output.url).ok().as_ref().and_then(Location::path))
}

pub fn try_writing(session: &Session, outputs: &[Output]) -> Fallible<()> {
    let tries = outputs.iter().map(|output| async move {
        let shipping = Shipping::open(session, &output.url, &output.env);
        let tried = async { shipping?.try_writing().await }.await;
        tried
            .map_err(|fault| fault.context(format!("cannot upload to {}", redact_url(&output.url))))
    });
    session.block_on(futures::future::try_join_all(tries)).map(drop)
}

pub fn file(session: &Session, path: &Path, url: &str, env: &[(String, String)]) -> Fallible<()> {
    let put = async {
        let (shipping, file) = (Shipping::open(session, url, env)?, Outgoing::open(path)?);
        let draft = shipping.send(&file, Path::new("")).await?;
        shipping.publish(draft).await
    };
    let doing = format!("cannot upload to {}", redact_url(url));
    session.block_on(put).map_err(|fault| fault.context(doing))
}

/// Tries every output, even after one has failed: this may be the last chance to save them.
pub fn outputs(
    session: &Session,
    outputs: &[Output],

    occasion: &Occasion,
    party: Party,
) -> Fallible<()> {
    let (mut stores, mut result) = (Vec::new(), Ok(()));
    for output in outputs {
        match Shipping::open(session, &output.url, &output.env) {
            Ok(shipping) => stores.push((output, shipping)),
            Err(fault) => result = result.and(Err(fault.context(account::failing(output)))),
        }
    }
    let senders = stores.iter().map(|(output, shipping)| Sender::new(output, shipping, occasion));
    let senders = Vec::from_iter(senders);
    let senders = Vec::from_iter(&senders);
    let sending_ahead = async {
        join_all(senders.iter().map(|sender| sender.send_ahead())).await;
        std::future::pending().await
    };
    let directed = session.block_on(async {
        tokio::select! {
            directed = direct(&senders, party) => directed,
            never = sending_ahead => never,
        }
    });
    senders.iter().map(|sender| sender.account.result()).fold(result, Result::and).and(directed)
}

async fn direct(senders: &[&Sender<'_>], mut party: Party) -> Fallible<()> {
    let company = party.company;
    let (has_met, mut result) = match party.is_chair() {
        true => (true, Chair::new(Crew::new(senders, Some(&mut party)), company).meet().await),
        false => (party.is_meeting() && party.serve(senders).await, Ok(())),
    };
    // What remains has a URL of its own, or has lost its chair, or never had one.
    let mut remaining = IndexMap::<&str, Vec<&Sender>>::new();
    for sender in senders.iter().filter(|sender| !sender.is_finished()) {
        remaining.entry(&sender.shipping.identity).or_default().push(sender);
    }
    let mut nested = NestedUrls::among(remaining.keys().copied());
    for (url, senders) in remaining {
        let company = match senders.iter().find(|sender| sender.output.reach == Reach::OneUrl) {
            None => Company::Whole,
            Some(_) if company == Company::Unreachable => company,
            Some(sender) => {
                let dir = sender.output.dir.display();
                warn!("the leader is gone, so this node uploads {dir} on its own");
                Company::Scattered
            }
        };
        let chair = Chair::new(Crew::new(&senders, None), company);
        result = result.and(chair.act_alone(!has_met, url, &mut nested).await);
    }
    result
}
