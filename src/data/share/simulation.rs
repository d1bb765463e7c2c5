//! Runs the real lines, readers and trials on simulated links and a paused clock.
//!
//! A byte here stands for a kibibyte, so that a thousand nodes fit in a test.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::exchange::{Exchange, Route};
use super::fetch::Fetch;
use super::files::Files;
use super::link::{Frames, Link, SILENCE};
use super::messages::{Ask, Card, Frame};
use super::pins::Referee;
use super::shared::{Commons, Shared};
use super::shelf::{Shelf, State};
use super::spool::Spool;
use super::stock::Stock;
use super::supply::Supply;
use super::tap::Tap;
use super::wire::CONNECT_DEADLINE;
use crate::data::fault::{Fallible, Fault};
use crate::data::id::Id;
use crate::data::notes::PeerEvent;
use crate::data::store::{Body, Listing, Object, Store};
use crate::data::transfer::Engine;

const MIB: u64 = 1024;
const PIECE: u64 = MIB / 4;
const RANGE: u64 = 16 * MIB;
const CONNECTIONS: usize = 32;
const LINK_DELAY: Duration = Duration::from_millis(1);
const STORE_DELAY: Duration = Duration::from_millis(30);

/// Sends one thing at a time.
struct Pipe {
    bytes_a_second: f64,
    free_at: Mutex<Instant>,
}

impl Pipe {
    fn new(bytes_a_second: u64) -> Self {
        Self { bytes_a_second: bytes_a_second as f64, free_at: Instant::now().into() }
    }

    fn book(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock();
        *free_at = Instant::now().max(*free_at);
        *free_at += Duration::from_secs_f64(bytes as f64 / self.bytes_a_second);
        *free_at
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Harm {
    /// Each of these after half a second.
    Killed,
    Hangs,
    Damages,
    /// To a fiftieth.
    SlowToSend,
    SlowToReceive,
    Late,
    Firewalled,
}

struct Machine {
    harm: Option<Harm>,
    up: Pipe,
    down: Pipe,
    stock: Arc<Stock>,
}

struct World {
    began: Instant,
    content: Bytes,
    store: Pipe,
    sent_by_store: AtomicU64,
    /// The store refuses every request until then.
    outage: Duration,
    refusals: AtomicU64,
    machines: Vec<Machine>,
}

impl World {
    fn suffers(&self, node: usize, harm: Harm) -> bool {
        self.machines[node].harm == Some(harm) && self.began.elapsed() > ONSET
    }
}

const ONSET: Duration = Duration::from_millis(500);

/// One node's view of the store.
struct Origin(Arc<World>, usize);

#[async_trait]
impl Store for Origin {
    async fn list(&self) -> Fallible<Listing> {
        unreachable!("the simulation knows its one object")
    }

    async fn read(&self, _: &Object, range: Range<u64>) -> Fallible<Body> {
        sleep(STORE_DELAY).await;
        let (world, node) = (self.0.clone(), self.1);
        if world.began.elapsed() < world.outage {
            world.refusals.fetch_add(1, Relaxed);
            return Err(Fault::Retryable("slow down".into()));
        }
        let piece = move |start: u64| {
            let (world, end) = (world.clone(), range.end.min(start + PIECE));
            async move {
                let bytes = world.content.slice(start as usize..end as usize);
                world.sent_by_store.fetch_add(end - start, Relaxed);
                let down = &world.machines[node].down;
                sleep_until(world.store.book(bytes.len()).max(down.book(bytes.len()))).await;
                Ok(bytes)
            }
        };
        Ok(stream::iter(range.step_by(PIECE as usize)).then(piece).boxed())
    }
}

#[derive(Clone)]
struct Cable {
    world: Arc<World>,
    supplier: usize,
    asker: usize,
}

impl Cable {
    async fn check(&self) -> io::Result<()> {
        let Self { world, supplier, .. } = self;
        if world.suffers(*supplier, Harm::Killed) {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let is_blocked = world.machines[*supplier].harm == Some(Harm::Firewalled);
        if is_blocked || world.suffers(*supplier, Harm::Hangs) {
            sleep(if is_blocked { CONNECT_DEADLINE } else { SILENCE }).await;
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }

    async fn carry(&self, mut frame: Frame) -> io::Result<Frame> {
        self.check().await?;
        if let Frame::Piece(piece) = &mut frame {
            let [from, to] = [self.supplier, self.asker].map(|node| &self.world.machines[node]);
            sleep_until(from.up.book(piece.bytes.len()).max(to.down.book(piece.bytes.len()))).await;
            if self.world.suffers(self.supplier, Harm::Damages) {
                piece.bytes = piece.bytes.iter().map(|byte| byte ^ 1).collect();
            }
        }
        Ok(frame)
    }
}

#[async_trait]
impl Link for Cable {
    async fn ask(&self, ask: Ask) -> io::Result<Frames> {
        sleep(LINK_DELAY).await;
        self.check().await?;
        let Some(supply) = Supply::new(&self.world.machines[self.supplier].stock, &ask) else {
            return Ok(stream::iter([Ok(Frame::Lacks)]).boxed());
        };
        let frames = stream::unfold((supply, self.clone()), |(mut supply, cable)| async move {
            let frame = cable.carry(supply.next().await?).await;
            Some((frame, (supply, cable)))
        });
        Ok(frames.boxed())
    }
}

struct OneFile(Object);

impl Files for OneFile {
    fn count(&self) -> usize {
        1
    }

    fn object(&self, _: usize) -> &Object {
        &self.0
    }

    fn key(&self, _: &Object) -> Option<Id> {
        Some(Id(7))
    }

    fn open(&self, _: usize) -> Option<File> {
        None
    }
}

struct Setting {
    nodes: usize,
    size: u64,
    link_rate: u64,
    store_rate: u64,
    harms: Vec<(usize, Harm)>,
    outage: Duration,
}

#[derive(Debug)]
struct Outcome {
    copies: f64,
    refusals: u64,
    /// Until the last node without a harm of its own had all.
    seconds: f64,
}

/// Connects each node to the leader, which is node 0 and keeps the lines whatever befalls it.
fn commons(world: &Arc<World>) -> Vec<Arc<Commons>> {
    let all = Arc::new(OnceLock::<Vec<Arc<Commons>>>::new());
    let of = |node: usize| {
        let ((post, mut notes), all) = (unbounded_channel::<(usize, String)>(), all.clone());
        tokio::spawn(async move {
            while let Some((to, text)) = notes.recv().await {
                all.wait()[to].exchange.lock().hear(&PeerEvent::Piece { from: node, text });
            }
        });
        let (here, mut exchange) = (
            Ipv4Addr::LOCALHOST.into(),
            Exchange::new(0, Referee::new(false, Arc::new(drop)), post),
        );
        let (name, password) = (node.to_string(), String::new());
        let address = (here, 1).into();
        exchange.card = Some(Card { node, tls_key: name.clone(), name, address, password });
        exchange.admitted(Route { own: here, leader: here });
        let (stock, world) = (world.machines[node].stock.clone(), world.clone());
        let cable = move |supplier| Cable { world: world.clone(), supplier, asker: node };
        Arc::new(Commons {
            exchange: exchange.into(),
            stock,
            connect: Box::new(move |_, card| Box::new(cable(card.node))),
            out_of_reach: Mutex::default(),
        })
    };
    all.get_or_init(|| (0..world.machines.len()).map(of).collect()).clone()
}

async fn download(world: Arc<World>, node: usize, commons: Arc<Commons>, tap: Tap, fetch: Fetch) {
    if world.machines[node].harm == Some(Harm::Late) {
        sleep(Duration::from_secs(3)).await;
    }
    let (object, size) = (fetch.shelf.files.object(0).clone(), fetch.size);
    let deadline = Instant::now() + Duration::from_secs(2);
    let _shared = Shared::begin(commons, 1, tap.clone(), fetch.into(), deadline).await;
    let (tap, object, content) = (&tap, &object, &world.content);
    let read = |start: u64| async move {
        let range = start..size.min(start + RANGE);
        let pieces: Vec<_> = loop {
            match async { tap.read(object, range.clone()).await?.try_collect().await }.await {
                Ok(pieces) => break pieces,
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        };
        assert!(pieces.concat() == content[range.start as usize..range.end as usize]);
        Fallible::Ok(())
    };
    let starts = stream::iter((0..size).step_by(RANGE as usize)).map(Ok);
    starts.try_for_each_concurrent(CONNECTIONS, read).await.unwrap();
}

fn simulate(Setting { nodes, size, link_rate, store_rate, harms, outage }: Setting) -> Outcome {
    let engine = Engine::new(&Default::default(), Default::default());
    let limits = engine.run(Default::default(), |session| Ok(session.limits)).unwrap();
    let machine = |node: usize| {
        let harm = harms.iter().find(|it| it.0 == node).map(|it| it.1);
        let pipe = |slow| Pipe::new(if harm == Some(slow) { link_rate / 50 } else { link_rate });
        let (up, down) = (pipe(Harm::SlowToSend), pipe(Harm::SlowToReceive));
        Machine { harm, up, down, stock: Arc::default() }
    };
    let run = async {
        let world = Arc::new(World {
            began: Instant::now(),
            content: (0..size).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect(),
            store: Pipe::new(store_rate),
            sent_by_store: AtomicU64::new(0),
            outage,
            refusals: AtomicU64::new(0),
            machines: (0..nodes).map(machine).collect(),
        });
        let mut unharmed = Vec::new();
        let all = commons(&world);
        for (node, commons) in all.iter().cloned().enumerate() {
            let object = Object { size: Some(size), ranged: true, ..Object::default() };
            let shelf =
                Shelf::new(Box::new(OneFile(object)), PIECE, State::Missing, Spool::new(None, 0));
            let tap = Tap::new(Box::new(Origin(world.clone(), node)));
            let memory = commons.stock.memory.clone();
            let fetch = Fetch::new(shelf.unwrap().into(), memory, tap.store.clone(), &limits);
            let download = download(world.clone(), node, commons.clone(), tap, fetch);
            match world.machines[node].harm {
                Some(harm @ (Harm::Killed | Harm::Hangs)) => {
                    let (download, leader) = (tokio::spawn(download), all[0].clone());
                    tokio::spawn(async move {
                        sleep(ONSET).await;
                        commons.exchange.lock().route = None;
                        download.abort();
                        sleep(Duration::from_millis(if harm == Harm::Killed {
                            600
                        } else {
                            30_000
                        }))
                        .await;
                        leader.exchange.lock().hear(&PeerEvent::Left(node));
                    });
                }
                Some(Harm::SlowToReceive) => drop(tokio::spawn(download)),
                _ => unharmed.push(tokio::spawn(download)),
            }
        }
        let all = futures::future::try_join_all(unharmed);
        timeout(Duration::from_secs(3600), all).await.expect("a node hangs").unwrap();
        let copies = world.sent_by_store.load(Relaxed) as f64 / size as f64;
        Outcome {
            copies,
            refusals: world.refusals.load(Relaxed),
            seconds: world.began.elapsed().as_secs_f64(),
        }
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(run)
}

/// One node alone would take 10 s.
fn ten_seconds(nodes: usize, harms: Vec<(usize, Harm)>) -> Setting {
    Setting {
        nodes,
        size: 500 * MIB,
        link_rate: 50 * MIB,
        store_rate: 50 * MIB,
        harms,
        outage: Duration::ZERO,
    }
}

#[test]
fn a_store_that_is_the_limit_sends_about_one_copy() {
    for slower in [1, 4, 40] {
        let setting = ten_seconds(8, Vec::new());
        let outcome = simulate(Setting { store_rate: setting.store_rate / slower, ..setting });
        assert!(outcome.copies <= 1.25, "{slower}: {outcome:?}");
        assert!(outcome.seconds <= 10.0 * slower as f64 * 1.3, "{slower}: {outcome:?}");
    }
}

#[test]
fn any_harm_to_any_node_costs_the_others_seconds() {
    use Harm::*;
    for harm in [Killed, Hangs, Damages, SlowToSend, SlowToReceive, Late, Firewalled] {
        for node in [0, 2] {
            let setting = ten_seconds(5, vec![(node, harm)]);
            let outcome = simulate(Setting { store_rate: 200 * MIB, ..setting });
            println!("{harm:?} {node}: {outcome:?}");
            assert!(outcome.seconds <= 14.0, "{harm:?} on {node}: {outcome:?}");
            assert!(outcome.copies <= 1.25, "{harm:?} on {node}: {outcome:?}");
        }
    }
}

#[test]
fn a_store_that_fails_is_asked_hardly_more_often_than_without_sharing() {
    let (size, outage) = (RANGE, Duration::from_secs(10));
    let outcome = simulate(Setting { size, outage, ..ten_seconds(24, Vec::new()) });
    println!("{outcome:?}");
    assert!(outcome.refusals <= 2 * 24 * 10 && outcome.seconds <= 14.0, "{outcome:?}");
}

#[test]
fn nodes_behind_firewalls_fetch_alone() {
    let setting = ten_seconds(6, (0..6).map(|node| (node, Harm::Firewalled)).collect());
    let outcome = simulate(Setting { store_rate: 300 * MIB, ..setting });
    assert!(outcome.copies >= 6.0 && outcome.seconds <= 14.0, "{outcome:?}");
}

fn thousand(size: u64) -> Outcome {
    let harms = [Harm::Killed, Harm::Hangs, Harm::Damages, Harm::Late, Harm::Firewalled];
    let harms = (0..20).map(|at| (7 + at * 51, harms[at % harms.len()])).collect();
    let rate = 1250 * MIB;
    let outcome = simulate(Setting {
        nodes: 1024,
        size,
        link_rate: rate,
        store_rate: rate,
        harms,
        outage: Duration::ZERO,
    });
    println!("1,024 nodes, {} MiB each: {outcome:?}", size / MIB);
    outcome
}

#[test]
fn a_thousand_nodes_take_about_one_copy() {
    let outcome = thousand(32 * MIB);
    assert!(outcome.copies <= 1.25 && outcome.seconds <= 20.0, "{outcome:?}");
}

#[test]
#[ignore = "it takes minutes"]
fn a_thousand_nodes_keep_the_pace_of_one() {
    let outcome = thousand(1250 * MIB);
    assert!(outcome.copies <= 1.25 && outcome.seconds <= 25.0, "{outcome:?}");
}
