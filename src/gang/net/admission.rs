//! The hub's door. Nothing gets past it, or costs more than a bounded wait, unless it is a node of
//! this job.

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
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::link::Stream;
use super::tls::{self, Binding, Prover};
use super::{CONNECT_DEADLINE, HANDSHAKE_DEADLINE, connect, link, resolve};
use crate::base::cluster::{Role, is_local_address};
use crate::base::error::{Context, Result};
use crate::gang::Identity;
use crate::gang::message::{Answer, Entrant, Hello, MAX_OPENING_BYTES, Opening, PROTOCOL, Purpose};

/// Handshakes allowed beyond one for each seat. The oldest makes way, so idlers lock nobody out.
const SPARE_HANDSHAKES: usize = 128;
/// More ranks than this on one node is not a real job, and would cost every node memory.
const MAX_PROCS: u32 = 4096;

pub enum Arrival {
    /// A confirmed node, still to be answered: its seat may be taken.
    Node {
        entrant: Entrant,
        stream: Stream,
        proof: Option<Vec<u8>>,
    },
    Shell {
        ticket: String,
        stream: Stream,
    },
    Refused {
        seat: usize,
        why: String,
    },
}

pub struct Door {
    identity: Rc<Identity>,
    acceptor: TlsAcceptor,
    /// What the first node of each role runs.
    programs: RefCell<HashMap<Role, Vec<String>>>,
}

struct Refusal {
    reason: String,
    retry: bool,
    /// False for another job's node, which says nothing about any seat of ours.
    explains_absence: bool,
}

impl Door {
    pub fn new(identity: Rc<Identity>, own_role: Role) -> Result<Self> {
        let acceptor = tls::acceptor().or_infrastructure("making the control channel's key")?;
        let programs = RefCell::new([(own_role, identity.program.clone())].into());
        Ok(Self { identity, acceptor, programs })
    }

    pub async fn serve<E: From<Arrival> + 'static>(
        self,
        listener: TcpListener,
        inbox: mpsc::Sender<E>,
    ) {
        let door = Rc::new(self);
        let mut handshakes = VecDeque::<AbortOnDropHandle<()>>::new();
        loop {
            let accepted = listener.accept().await;
            handshakes.retain(|handshake| !handshake.is_finished());
            if accepted.is_err()
                || handshakes.len() >= door.identity.members.len() + SPARE_HANDSHAKES
            {
                handshakes.pop_front();
            }
            let Ok((tcp, source)) = accepted else {
                // Out of descriptors, most likely; one has just been freed.
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            let (door, inbox) = (door.clone(), inbox.clone());
            handshakes.push_back(AbortOnDropHandle::new(tokio::task::spawn_local(async move {
                match timeout(HANDSHAKE_DEADLINE, door.greet(tcp, source)).await {
                    Ok(Ok(Some(arrival))) => drop(inbox.send(arrival.into()).await),
                    Ok(Ok(None)) => {}
                    Ok(Err(error)) => {
                        tracing::debug!("ignored a connection from {source}: {error}")
                    }
                    Err(_) => tracing::debug!("ignored an idle connection from {source}"),
                }
            })));
        }
    }

    async fn greet(&self, tcp: TcpStream, source: SocketAddr) -> io::Result<Option<Arrival>> {
        tcp.set_nodelay(true)?;
        let mut stream: Stream = self.acceptor.accept(tcp).await?.into();
        let opening: serde_json::Value = link::read(&mut stream, MAX_OPENING_BYTES).await?;
        // The version is read first, as the rest may differ between versions.
        if opening["protocol"] != PROTOCOL {
            let reason = format!(
                "it runs trainit {}, which speaks another protocol",
                env!("CARGO_PKG_VERSION")
            );
            link::write(&mut stream, &Answer::Refused { reason, retry: false }).await?;
            return Ok(None);
        }
        let hello = match Opening::deserialize(opening)?.purpose {
            Purpose::Attach { ticket } => return Ok(Some(Arrival::Shell { ticket, stream })),
            Purpose::Join(hello) => *hello,
        };
        let binding = Binding::of(&stream)?;
        match self.confirm(&hello, &binding, source.ip().to_canonical()).await {
            Ok(entrant) => {
                let token = self.identity.token.as_ref();
                let proof = token.map(|token| binding.prove(Prover::Hub, token));
                Ok(Some(Arrival::Node { entrant, stream, proof }))
            }
            Err(Refusal { reason, retry, explains_absence }) => {
                tracing::debug!("refused a node at {source}: {reason}");
                let why = format!("refused: {reason}");
                link::write(&mut stream, &Answer::Refused { reason, retry }).await?;
                Ok(explains_absence.then_some(Arrival::Refused { seat: hello.entrant.seat, why }))
            }
        }
    }

    async fn confirm(
        &self,
        hello: &Hello,
        binding: &Binding,
        source: IpAddr,
    ) -> Result<Entrant, Refusal> {
        let ours = &self.identity;
        let refuse = |reason: String, retry| Refusal { reason, retry, explains_absence: true };
        if hello.job_id != ours.job_id {
            // It may be an earlier job that is still ending, so the node keeps trying.
            let refusal = refuse("the port belongs to another job".to_owned(), true);
            return Err(Refusal { explains_absence: false, ..refusal });
        }
        if !binding.accepts(Prover::Member, ours.token.as_ref(), hello.proof.as_deref()) {
            return Err(refuse("the two nodes do not have the same token".to_owned(), false));
        }
        let mut entrant = hello.entrant.clone();
        let fits = hello.shape == ours.shape && entrant.peer.procs <= MAX_PROCS;
        let Some(listed) = ours.members.get(entrant.seat).filter(|_| fits) else {
            return Err(refuse("the two nodes describe different jobs".to_owned(), false));
        };
        // Nothing else tells this job's nodes from those of another that was given the same leader.
        if ours.token.is_none() && ours.job_id.is_none() && listed.host.is_none() {
            let mut programs = self.programs.borrow_mut();
            let usual = programs.entry(listed.role).or_insert_with(|| hello.program.clone());
            if differ(usual, &hello.program) {
                let reason = "the two nodes run different programs or scripts; if they are one \
                              job, give both the same --job-id or token";
                return Err(refuse(reason.to_owned(), false));
            }
        }
        let source = behind_relay(source, entrant.peer.address);
        let address = match &listed.host {
            None => source,
            Some(host) if ours.token.is_some() || ours.trust_network => {
                let known: Vec<_> =
                    resolve(host, 0).await.iter().flatten().map(SocketAddr::ip).collect();
                known.first().copied().filter(|_| !known.contains(&source)).unwrap_or(source)
            }
            Some(host) => call_back(host, hello.callback_port.unwrap_or(0), binding)
                .await
                .map_err(|why| refuse(why, true))?,
        };
        entrant.peer.member.host = listed.host.clone().or(Some(address.to_string()));
        entrant.peer.address = Some(address);
        Ok(entrant)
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
