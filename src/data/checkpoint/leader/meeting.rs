//! Before each attempt: finds out who shares a folder and what to go on from, and restores that.

use std::collections::HashSet;
use std::rc::Rc;

use tracing::{info, warn};

use super::recovery::{self, Start};
use super::state::{Committed, Company, Held, Leader, title};
use super::uploads::Waited;
use crate::base::error::Error;
use crate::base::outcome::Failure;
use crate::data::checkpoint::messages::{
    Ask, Attempt, Introduction, JobMark, Reply, Restore, Survey,
};
use crate::data::checkpoint::newest::newest;
use crate::data::checkpoint::salvage::salvage;
use crate::data::checkpoint::saves::Catalog;
use crate::data::checkpoint::settings::Resume;
use crate::data::generation::{Entry, FileId, JobSize, Snapshot};
use crate::data::id::Id;
use crate::data::names::Name;
use crate::data::vault::Found;

/// How often files may turn out to be gone while they are uploaded for the other nodes.
const TRIES: u32 = 3;

pub enum Abort {
    /// The gang knows, and decides what follows.
    NodeLost,
    Failed(Failure),
    /// The fault is that node's alone.
    NodeFailed(usize, Failure),
}

impl<T: Into<Failure>> From<T> for Abort {
    fn from(failure: T) -> Self {
        Self::Failed(failure.into())
    }
}

impl Leader {
    /// Returns the save to resume from.
    pub async fn meet(&self, attempt: Attempt) -> Result<Option<Name>, Abort> {
        self.uploads.borrow().fatal.clone().map_or(Ok(()), Err)?;
        let (company, mark) = self.introduce(attempt).await?;
        let (is_new_leader, is_new_job) = (self.job.borrow().is_none(), mark.is_none());
        let job = self.job.borrow().clone();
        let job = match job {
            Some(job) => job,
            None => self.open_store(mark).await?,
        };
        let keepers = company.keepers.iter().map(|&node| (node, company.place_of(node))).collect();
        let ask = Ask::Survey { keepers };
        let surveys = self.ask_all(&company, &company.attempt.nodes, ask).await?;
        let survey = |reply| if let Reply::Surveyed(survey) = reply { Some(*survey) } else { None };
        let mut surveys: Vec<Survey> = surveys.into_iter().filter_map(survey).collect();

        let start = match is_new_leader {
            true => recovery::start(self, &mut surveys, &job, is_new_job),
            false => Start {
                whole: self.whole(),
                attempt: Some(self.company().token.clone()),
                size: Some(self.company().size),
                is_diverged: false,
            },
        };
        let recovered = recovery::recover(self, &company, &start, surveys, is_new_job).await;
        // From here on an uploader asks the new nodes, and a further meeting goes on from this one.
        let company = Rc::new(company);
        let has_new_keeper = company.keepers.iter().any(|it| !self.company().keepers.contains(it));
        self.job.replace(Some(job));
        self.company.replace(company.clone());
        self.set_whole(recovered.whole);
        self.leftovers.borrow_mut().is_diverged |= start.is_diverged;
        self.leftovers.borrow_mut().torn.extend(recovered.torn);
        self.share(&company, !is_new_job).await?;

        let (whole, committed) = (self.whole(), self.committed());
        let remembered = self.remember(whole.snapshot.clone(), &company).await;
        let restore = Restore {
            snapshot: committed.locate(&whole.snapshot),
            generation: committed.number,
            run: self.run(),
            attempt: company.token.clone(),
            leftovers: self.leftovers.borrow().clone(),
            is_restart: !is_new_job,
        };
        self.ask_all(&company, &company.keepers, Ask::Restore(restore)).await?;
        if remembered.is_err() {
            // The restore may have made room.
            self.remember(whole.snapshot.clone(), &company).await?;
        }
        self.leftovers.take();
        self.release(Vec::new());
        match &self.vault {
            Some(_) if committed.number.is_some() && !self.has_safe_save() => {
                self.announce_safe(committed.number, &committed.catalog, None);
            }
            None if newest(&whole).is_some() => self.announce_safe(None, &whole, None),
            None => self.announce(|standing| standing.safe = None),
            Some(_) => {}
        }
        self.announce_again();
        if self.vault.is_none() && company.keepers.len() > 1 && (is_new_job || has_new_keeper) {
            warn!(
                "checkpoint: the nodes do not share their folder, so with no URL each keeps only its own files, and a new one has none"
            );
        }
        Ok(newest(&whole).map(|save| save.name))
    }

    async fn ask_all(
        &self,
        company: &Company,
        nodes: &[usize],
        ask: Ask,
    ) -> Result<Vec<Reply>, Abort> {
        let answers = self.nodes.put(nodes, ask).into_iter().zip(nodes);
        let replies = answers.map(async |(answer, &node)| match answer.await {
            Some(answer) => {
                answer.map_err(|failure| Abort::NodeFailed(node, company.on(node, failure)))
            }
            None => Err(Abort::NodeLost),
        });
        futures::future::try_join_all(replies).await
    }

    /// Also returns the job's mark, if any node has begun an attempt before.
    async fn introduce(&self, attempt: Attempt) -> Result<(Company, Option<JobMark>), Abort> {
        let mut company =
            Company { attempt, token: Id::random().to_string(), ..Company::default() };
        // The leader keeps its own folder, whoever shares it.
        let mut order = company.attempt.nodes.clone();
        order.sort_by_key(|&node| node != self.setup.me);
        let replies = self.ask_all(&company, &order, Ask::Introduce).await?;
        let introduction = |reply| if let Reply::Introduced(it) = reply { Some(it) } else { None };
        let all: Vec<Introduction> = replies.into_iter().filter_map(introduction).collect();
        if let Some((other, &node)) = all.iter().zip(&order).find(|(it, _)| it.url != all[0].url) {
            let [own, other] = [&all[0], other].map(|it| it.url.as_deref().unwrap_or("no URL"));
            let error =
                Error::settings(format!("checkpoints go to {other}, but on the leader to {own}"));
            let failure = company.on(node, error.hint("give every node the same URL").into());
            return Err(Abort::NodeFailed(node, failure));
        }
        let mark = all.iter().find_map(|it| it.job.clone());
        let tokens = self.ask_all(&company, &company.attempt.nodes, Ask::FindToken(all)).await?;
        let keeper = |(reply, &own): (Reply, &usize)| match reply {
            Reply::Token(Some(first)) => order.get(first).copied().unwrap_or(own),
            _ => own,
        };
        let keepers = Vec::from_iter(tokens.into_iter().zip(&company.attempt.nodes).map(keeper));
        company.keeper_of = keepers.iter().map(|&node| company.place_of(node)).collect();
        let own =
            company.attempt.nodes.iter().zip(&keepers).filter(|(node, keeper)| node == keeper);
        company.keepers = own.map(|(&node, _)| node).collect();
        company.size =
            JobSize { ranks: company.attempt.ranks, folders: company.keepers.len() as u32 };
        Ok((company, mark))
    }

    async fn open_store(&self, mark: Option<JobMark>) -> Result<JobMark, Error> {
        let resume = self.setup.settings.resume;
        let open = async |asked, needs_latest| match &self.vault {
            Some(vault) => vault.open(asked, needs_latest, mark.is_some()).await,
            None => Ok(Found::default()),
        };
        let mut found = open(None, resume == Resume::Latest).await?;
        // `--resume` holds until the job has committed a generation of its own.
        let is_rewound = resume != Resume::Latest
            && mark.as_ref().is_none_or(|mark| mark.first_latest == found.latest_number);
        match resume {
            Resume::Generation(number) if is_rewound => found = open(Some(number), false).await?,
            _ if !is_rewound && found.latest.is_none() && resume != Resume::Latest => {
                found = open(None, true).await?
            }
            _ => {}
        }
        let Found { latest, latest_number, asked } = found;
        let run = latest.as_ref().map(|latest| latest.run.clone()).unwrap_or_default();
        self.latest.replace(latest_number.map(|number| (number, run)));
        let sequence = [&latest, &asked].into_iter().flatten().map(|it| it.snapshot.sequence).max();
        let (number, snapshot) =
            if is_rewound { asked } else { latest }.map(|it| (it.number, it.snapshot)).unzip();
        let job = mark.unwrap_or(JobMark { id: rand::random(), first_latest: latest_number });
        let lineage = snapshot.as_ref().filter(|_| !is_rewound).map_or(job.id, |it| it.lineage);
        let snapshot =
            Snapshot { lineage, sequence: sequence.unwrap_or(0), ..snapshot.unwrap_or_default() };
        self.committed.replace(Committed::new(number, snapshot, is_rewound).into());
        Ok(job)
    }

    /// Files reach other nodes through the store, so those that any node lacks go there first.
    async fn share(&self, company: &Company, is_restart: bool) -> Result<(), Abort> {
        let Some(vault) = &self.vault else { return Ok(()) };
        let patience =
            if is_restart { self.setup.restart_patience } else { self.setup.final_patience };
        for _ in 0..TRIES {
            let (whole, committed) = (self.whole(), self.committed());
            let is_unstored = |entry: &&Entry| committed.lacks(entry) && !entry.is_log;
            let unstored =
                Vec::from_iter(whole.snapshot.entries.iter().filter(is_unstored).cloned());
            let holders = self.holders(company, unstored.clone(), false).await;
            if !unstored.is_empty() && holders.len() < company.keepers.len() {
                let error = Error::infrastructure("a node cannot read its checkpoint folder")
                    .hint("check its volume");
                return Err(if self.nodes.has_lost(&company.keepers) {
                    Abort::NodeLost
                } else {
                    error.into()
                });
            }
            let is_lost = |id: &FileId| !holders.iter().any(|(_, has)| has.contains_key(id));
            let lost: HashSet<_> = unstored.iter().map(|entry| entry.id).filter(is_lost).collect();
            if !lost.is_empty() {
                self.set_whole(Catalog::new(salvage(&whole, &committed.catalog, &lost)).into());
                continue;
            }
            let lacks = |(node, has): &(usize, Held)| {
                let mut own = whole.snapshot.for_node(company.place_of(*node)).filter(is_unstored);
                own.any(|entry| has.get(&entry.id) != Some(&true))
            };
            if !holders.iter().any(lacks) {
                return Ok(());
            }
            info!(
                "checkpoint: uploading {} to {} first, for the nodes that lack it",
                title(&whole),
                vault.name
            );
            match self.wait_for_uploads(patience).await {
                Waited::Stored => return Ok(()),
                Waited::Stuck(_) => {}
                Waited::Failed(failure) => return Err(failure.into()),
            }
        }
        let error = Error::infrastructure("the checkpoint folder keeps changing between attempts");
        Err(error.hint("stop whatever else writes to it").into())
    }
}
