//! Accepts connections for the hub, and confirms that each is from a node of this job. Any other
//! costs a bounded wait at most.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::connection;
use super::inbox::{Inbox, Input, Stream, Task, spawn};
use super::setup::JoinOptions;
use super::socket::{self, CONNECT_DEADLINE, HANDSHAKE_DEADLINE, connect, resolve};
use crate::base::cluster::{Member, Role, is_local_address};
use crate::base::error::{Context, Error, Result};
use crate::base::tls::{self, Binding, Prover};
use crate::gang::protocol::action::Event;
use crate::gang::protocol::membership::{Absence, Join};
use crate::gang::protocol::message::{
    Answer, Hello, MAX_OPENING_BYTES, Opening, PROTOCOL, Purpose, Registration,
};

/// Handshakes allowed beyond one for each node. The oldest makes way, so idlers lock nobody out.
const SPARE_HANDSHAKES: usize = 128;
/// More ranks than this on one node is not a real job, and would cost every node memory.
const MAX_PROCS: u32 = 4096;

pub struct Admission {
    setup: Rc<JoinOptions>,
    acceptor: TlsAcceptor,
    /// What the first node of each role runs.
    programs: RefCell<HashMap<Role, Vec<String>>>,
}

struct Refusal {
    reason: String,
    retry: bool,
}

impl Admission {
    /// Listens until the handle is dropped.
    pub fn start(setup: Rc<JoinOptions>, port: u16, inbox: Inbox) -> Result<Task> {
        let JoinOptions { rules, identity, .. } = &*setup;
        let own = &rules.listed[&rules.hub];
        let listener = socket::listen(socket::only_address(rules), port).map_err(|error| {
            Error::infrastructure(format!("cannot listen on the control port {port}: {error}"))
                .hint("if another job shares this network, give each its own --gang-port")
        })?;
        let (acceptor, _) =
            tls::acceptor().or_infrastructure("making the control channel's key")?;
        let programs = RefCell::new([(own.role, identity.program.clone())].into());
        Ok(spawn(Rc::new(Self { setup, acceptor, programs }).serve(listener, inbox)))
    }

    async fn serve(self: Rc<Self>, listener: TcpListener, inbox: Inbox) {
        let mut handshakes = VecDeque::<Task>::new();
        let rules = &self.setup.rules;
        let most = rules.listed.len() + rules.elastic.map_or(0, |it| it.max) + SPARE_HANDSHAKES;
        loop {
            let accepted = listener.accept().await;
            handshakes.retain(|handshake| !handshake.is_finished());
            if accepted.is_err() || handshakes.len() >= most {
                handshakes.pop_front();
            }
            let Ok((tcp, source)) = accepted else {
                // Out of descriptors, most likely; one has just been freed.
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            handshakes.push_back(spawn(self.clone().handshake(tcp, source, inbox.clone())));
        }
    }

    async fn handshake(self: Rc<Self>, tcp: TcpStream, source: SocketAddr, inbox: Inbox) {
        match timeout(HANDSHAKE_DEADLINE, self.greet(tcp, source)).await {
            Ok(Ok(Some(input))) => drop(inbox.send(input).await),
            Ok(Ok(None)) => {}
            Ok(Err(error)) => tracing::debug!("ignored a connection from {source}: {error}"),
            Err(_) => tracing::debug!("ignored an idle connection from {source}"),
        }
    }

    async fn greet(&self, tcp: TcpStream, source: SocketAddr) -> io::Result<Option<Input>> {
        tcp.set_nodelay(true)?;
        let mut stream = Stream::new(self.acceptor.accept(tcp).await?.into());
        let opening: serde_json::Value = connection::read(&mut stream, MAX_OPENING_BYTES).await?;
        // The version is read first, as the rest may differ between versions.
        if opening["protocol"] != PROTOCOL {
            let version = env!("CARGO_PKG_VERSION");
            let reason = format!("it runs trainit {version}, which speaks another protocol");
            connection::write(&mut stream, &Answer::Refused { reason, retry: false }).await?;
            return Ok(None);
        }
        let hello = match Opening::deserialize(opening)?.purpose {
            Purpose::Attach { ticket } => return Ok(Some(Input::ShellArrived(stream, ticket))),
            Purpose::Resume { ticket, connection } => {
                return Ok(Some(Input::Resumed(stream, ticket, connection)));
            }
            Purpose::Join(hello) => *hello,
        };
        let binding = Binding::of(&stream)?;
        match self.confirm(&hello, &binding, source.ip().to_canonical()).await {
            Ok(registration) => {
                let token = self.setup.identity.token.as_ref();
                let proof = token.map(|token| binding.prove(Prover::Hub, token));
                let (past, reached_at) = (hello.past, reached_at(&stream, &registration));
                let join = Box::new(Join { registration, past, reached_at });
                Ok(Some(Input::Confirmed(stream, join, proof)))
            }
            Err(Refusal { reason, retry }) => {
                tracing::debug!("refused a node at {source}: {reason}");
                let absent = Event::Absent(hello.registration.id, Absence::Refused(reason.clone()));
                connection::write(&mut stream, &Answer::Refused { reason, retry }).await?;
                // Another job's node says nothing about why one of ours is missing.
                Ok((hello.job_id == self.setup.identity.job_id).then_some(Input::Event(absent)))
            }
        }
    }

    async fn confirm(
        &self,
        hello: &Hello,
        binding: &Binding,
        source: IpAddr,
    ) -> Result<Registration, Refusal> {
        let ours = &self.setup.identity;
        let refuse = |reason: &str, retry| Refusal { reason: reason.to_owned(), retry };
        if hello.job_id != ours.job_id {
            // It may be an earlier job that is still ending, so the node keeps trying.
            return Err(refuse("the port belongs to another job", true));
        }
        if !binding.accepts(Prover::Follower, ours.token.as_ref(), hello.proof.as_deref()) {
            return Err(refuse("the two nodes do not have the same token", false));
        }
        let mut registration = hello.registration.clone();
        let fits = hello.shape == ours.shape && registration.peer.procs <= MAX_PROCS;
        // In an open job, any worker counts as one that is listed without a host.
        let is_open = self.setup.rules.elastic.is_some_and(|size| size.is_open);
        let unlisted = Some(Member { host: None, ..registration.peer.member.clone() });
        let unlisted = unlisted.filter(|it| is_open && it.role == Role::Worker && it.joins);
        let listed = self.setup.rules.listed.get(&registration.id).or(unlisted.as_ref());
        let Some(listed) = listed.filter(|_| fits) else {
            return Err(refuse("the two nodes describe different jobs", false));
        };
        // Nothing else tells this job's nodes from those of another that was given the same leader.
        if ours.token.is_none() && ours.job_id.is_none() && listed.host.is_none() {
            let mut programs = self.programs.borrow_mut();
            let usual = programs.entry(listed.role).or_insert_with(|| hello.program.clone());
            if differ(usual, &hello.program) {
                let reason = "the two nodes run different programs or scripts; if they are one \
                              job, give both the same --job-id or token";
                return Err(refuse(reason, false));
            }
        }
        let source = behind_relay(source, registration.peer.address);
        let address = match &listed.host {
            None => source,
            Some(host) if ours.token.is_some() || ours.trust_network => {
                let known: Vec<_> =
                    resolve(host, 0).await.iter().flatten().map(SocketAddr::ip).collect();
                known.first().copied().filter(|_| !known.contains(&source)).unwrap_or(source)
            }
            Some(host) => call_back(host, hello.callback_port.unwrap_or(0), binding)
                .await
                .map_err(|why| refuse(&why, true))?,
        };
        registration.peer.member.host = listed.host.clone().or(Some(address.to_string()));
        registration.peer.address = Some(address);
        Ok(registration)
    }
}

/// `train.py` and `/code/train.py` may be one script.
fn differ(one: &[String], other: &[String]) -> bool {
    let is_same = |(one, other): (&String, &String)| {
        let [one, other] = [one, other].map(|path| Path::new(path.trim_start_matches("./")));
        one.ends_with(other) || other.ends_with(one)
    };
    let is_known = !one.is_empty() && !other.is_empty();
    is_known && !(one.len() == other.len() && one.iter().zip(other).all(is_same))
}

/// A mesh's sidecar passes connections on from an address of the hub's own machine, such as
/// 127.0.0.6 or ::6. The node's word is then all that tells where it is.
fn behind_relay(source: IpAddr, claimed: Option<IpAddr>) -> IpAddr {
    let is_here = || {
        is_local_address(source)
            || crate::os::host::interfaces().iter().any(|own| own.addresses.contains(&source))
    };
    let claimed = claimed.filter(|&claimed| claimed != source && !is_local_address(claimed));
    claimed.filter(|_| is_here()).unwrap_or(source)
}

/// The hub's address as that node knows it. A sidecar may hand the link over on loopback.
fn reached_at(stream: &Stream, node: &Registration) -> Option<IpAddr> {
    let own = stream.get_ref().0.local_addr().ok()?.ip().to_canonical();
    let elsewhere = node.peer.address.filter(|&at| is_local_address(own) && !is_local_address(at));
    Some(elsewhere.and_then(socket::address_towards).unwrap_or(own))
}

/// Asks whoever is at the listed address whether this session is theirs.
async fn call_back(host: &str, port: u16, binding: &Binding) -> Result<IpAddr, String> {
    let addresses = resolve(host, port).await;
    for address in addresses.ok_or_else(|| format!("the leader cannot resolve `{host}`"))? {
        let ask = async {
            let mut answer = vec![0; binding.fingerprint().len()];
            connect(address).await?.read_exact(&mut answer).await?;
            io::Result::Ok(answer)
        };
        if let Ok(Ok(answer)) = timeout(CONNECT_DEADLINE * 2, ask).await
            && answer == binding.fingerprint()
        {
            return Ok(address.ip());
        }
    }
    Err(format!(
        "the leader could not confirm the node at `{host}`; \
         behind a firewall or NAT, give all nodes a token"
    ))
}
