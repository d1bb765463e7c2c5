//! Runs a node's share of the work on a thread of its own, and is the node's handle to it.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::{LocalSet, spawn_local};
use tracing::info;

use super::host::Setup;
use super::leader::Leader;
use super::member::Member;
use super::messages::{Ask, Attempt, Call, Message, Notice};
use super::post::{Delivery, Outbox};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Failure, Outcome};
use crate::data::names::{Name, path_of};
use crate::data::notes::{Assembler, PeerEvent};
use crate::data::share::Sharing;
use crate::data::transfer::Engine;
use crate::data::vault::Vault;

/// What the node waits for.
#[derive(Default)]
struct News {
    prepared: Option<Result<()>>,
    go: Option<(u32, Result<Option<Name>, Failure>)>,
    /// The leader may still ask this node for something.
    is_needed: bool,
    /// On the leader's own node: how often `Notice::Secured` has come.
    secured: u32,
    /// On the leader's own node.
    outcome: Option<Outcome>,
}

pub struct Checkpoints {
    setup: Arc<Setup>,
    outbox: Outbox,
    news: watch::Receiver<News>,
}

impl Checkpoints {
    /// It starts to prepare at once.
    pub fn start(
        engine: Arc<Engine>,
        sharing: Option<Arc<Sharing>>,
        setup: Setup,
        outgoing: UnboundedSender<(Vec<usize>, String)>,
    ) -> Result<Self> {
        let vault = setup
            .settings
            .url
            .as_deref()
            .map(|url| Vault::new(engine, sharing, url))
            .transpose()?;
        let ((own, deliveries), (told, news)) =
            (unbounded_channel(), watch::channel(News::default()));
        let (outbox, setup) = (Outbox { me: setup.me, others: outgoing, own }, Arc::new(setup));
        let doing = "cannot start the checkpoints' thread";
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .or_infrastructure(doing)?;
        let (own_setup, own_outbox) = (setup.clone(), outbox.clone());
        let run = move || {
            LocalSet::new()
                .block_on(&runtime, serve(own_setup, vault, own_outbox, deliveries, told));
        };
        std::thread::Builder::new()
            .name("checkpoint".into())
            .spawn(run)
            .or_infrastructure(doing)?;
        Ok(Self { setup, outbox, news })
    }

    pub fn hear(&self, event: PeerEvent) {
        // The thread lives as long as the process.
        let _ = self.outbox.own.send(Delivery::Peer(event));
    }

    async fn wait<T>(&self, read: impl Fn(&News) -> Option<T>) -> Result<T> {
        let mut news = self.news.clone();
        let found =
            news.wait_for(|news| read(news).is_some()).await.ok().and_then(|news| read(&news));
        found.ok_or_else(|| Error::infrastructure("the checkpoints' thread has ended"))
    }

    pub async fn prepared(&self) -> Result<()> {
        self.wait(|news| news.prepared.clone()).await?
    }

    /// Returns once this node's folder is restored, with the save to resume from. At least one of
    /// the nodes that start first has to be `calling`.
    pub async fn meet(
        &self,
        attempt: Attempt,
        is_calling: bool,
    ) -> Result<Option<PathBuf>, Failure> {
        let number = attempt.number;
        if is_calling {
            self.outbox.send(&[self.setup.leader], Message::Call(Call::Begin(attempt)));
        }
        let name =
            self.wait(|news| news.go.clone().filter(|(attempt, _)| *attempt == number)).await?.1?;
        let dir = std::path::absolute(&self.setup.settings.dir)
            .or_infrastructure("the checkpoint folder")?;
        let path = name
            .map(|name| dir.components().chain(path_of(&name).components()).collect::<PathBuf>());
        match &path {
            Some(path) => {
                info!("checkpoint: resuming from {}", path.display().to_string().escape_debug())
            }
            None => info!("checkpoint: no save yet, so this is a first run"),
        }
        Ok(path)
    }

    /// For when this node's processes have ended.
    pub fn stir(&self) {
        self.outbox.send(&[self.setup.leader], Message::Call(Call::Stirred));
    }

    /// On the leader, after a stop that the job goes on from: judges the ranks' last save, and
    /// stores it before these nodes take their files away.
    pub async fn secure(&self, leaving: Vec<usize>) -> Result<()> {
        let before = self.news.borrow().secured;
        self.outbox.send(&[self.setup.me], Message::Call(Call::Secure { leaving }));
        self.wait(|news| (news.secured > before).then_some(())).await
    }

    /// For a node that is no member now.
    pub fn stand_by(&self) {
        // The thread lives as long as the process.
        let _ = self.outbox.own.send(Delivery::StandBy);
    }

    /// Returns when the last whole save is stored. The leader's result is the job's.
    pub async fn finish(&self, succeeded: bool) -> Outcome {
        if self.setup.me != self.setup.leader {
            self.wait(|news| (!news.is_needed).then_some(())).await?;
            // An elastic job may be going on while this node uploads.
            self.stand_by();
            return Ok(());
        }
        self.outbox.send(&[self.setup.me], Message::Call(Call::Finish { succeeded }));
        // `Over` is the last notice, so by then this node has noted the last standing.
        self.wait(|news| news.outcome.clone().filter(|_| !news.is_needed)).await?
    }
}

async fn serve(
    setup: Arc<Setup>,
    vault: Option<Vault>,
    outbox: Outbox,
    mut deliveries: UnboundedReceiver<Delivery>,
    news: watch::Sender<News>,
) {
    let member = Rc::new(Member::new(setup.clone(), vault.clone(), outbox.clone()));
    let leader = (setup.me == setup.leader)
        .then(|| Rc::new(Leader::new(setup.clone(), vault, outbox.clone())));
    let (call, calls) = unbounded_channel();
    let (own, told) = (member.clone(), news.clone());
    spawn_local(async move {
        let prepared = own.prepare().await;
        told.send_modify(|news| news.prepared = Some(prepared));
        own.watch().await;
    });
    if let Some(leader) = leader.clone() {
        let uploader = leader.clone();
        spawn_local(async move { uploader.upload_forever().await });
        let told = news.clone();
        spawn_local(async move {
            let outcome = leader.conduct(calls).await;
            told.send_modify(|news| news.outcome = Some(outcome));
        });
    }
    let mut pieces = Assembler::default();
    while let Some(delivery) = deliveries.recv().await {
        let (from, message) = match delivery {
            Delivery::Own(message) => (setup.me, *message),
            Delivery::StandBy => {
                let member = member.clone();
                spawn_local(async move { member.let_go_of_folder().await });
                continue;
            }
            Delivery::Peer(event) => match (pieces.add(event), &leader) {
                (Ok(Some(whole)), _) => whole,
                (Err(node), Some(leader)) if node != setup.me => {
                    leader.nodes.lose(node);
                    continue;
                }
                (Err(node), None) if node == setup.leader => (node, Message::Notice(Notice::Over)),
                _ => continue,
            },
        };
        let member = member.clone();
        match (message, &leader) {
            (Message::Call(own), Some(leader)) => {
                if let Call::Begin(attempt) = &own {
                    leader.nodes.welcome(attempt);
                }
                // Nobody listens once the job has finished.
                let _ = call.send(own);
            }
            (Message::Reply(serial, reply), Some(leader)) => leader.nodes.hear(from, serial, reply),
            _ if from != setup.leader => {}
            (Message::Ask(serial, ask), _) => {
                if matches!(ask, Ask::Introduce) {
                    member.stop_restoring();
                    news.send_modify(|news| news.is_needed = true);
                }
                let (outbox, cancels) = (outbox.clone(), member.cancellations());
                spawn_local(async move {
                    let reply = member.answer(ask, cancels).await.map_err(Failure::from);
                    outbox.send(&[from], Message::Reply(serial, reply));
                });
            }
            (Message::Notice(Notice::Logs(names)), _) => {
                spawn_local(async move { member.take_for_logs(names).await });
            }
            (Message::Notice(Notice::Go { attempt, job, resume }), _) => {
                member.job.replace_with(|known| job.or(known.take()));
                news.send_modify(|news| news.go = Some((attempt, resume)));
            }
            (Message::Notice(Notice::Standing(standing)), _) => setup.host.note(standing),
            (Message::Notice(Notice::Release { stored, needed }), _) => {
                spawn_local(async move { member.release(stored, needed).await });
            }
            (Message::Notice(Notice::Secured), _) => news.send_modify(|news| news.secured += 1),
            (Message::Notice(Notice::StopSending), _) => member.stop_sending(),
            (Message::Notice(Notice::StopRestoring), _) => member.stop_restoring(),
            (Message::Notice(Notice::Over), _) => {
                member.stop_sending();
                member.stop_restoring();
                news.send_modify(|news| news.is_needed = false);
            }
            (Message::Call(_) | Message::Reply(..), None) => {}
        }
    }
}
