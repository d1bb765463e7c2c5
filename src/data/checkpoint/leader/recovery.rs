//! Works out what is whole from the store, the last verdict and what the nodes' disks hold.

use std::collections::HashSet;
use std::rc::Rc;

use tracing::{info, warn};

use super::state::{Company, Leader, now, title};
use crate::data::checkpoint::adopt::adopt;
use crate::data::checkpoint::advance::{Deletions, advance};
use crate::data::checkpoint::case::Case;
use crate::data::checkpoint::judge::{Writers, judge};
use crate::data::checkpoint::messages::{JobMark, Memory, Survey};
use crate::data::checkpoint::newest::newest;
use crate::data::checkpoint::salvage::salvage;
use crate::data::checkpoint::saves::Catalog;
use crate::data::checkpoint::sight::Sight;
use crate::data::generation::{Entry, JobSize, Kind, Snapshot};
use crate::data::names::Name;

/// The last verdict that can be built on.
pub struct Start {
    pub whole: Rc<Catalog>,
    /// The attempt whose changes follow on it.
    pub attempt: Option<String>,
    /// That attempt's, which need not be the next one's.
    pub size: Option<JobSize>,
    /// The store has gone on from somewhere else than the last verdict on these disks.
    pub is_diverged: bool,
}

pub struct Recovered {
    pub whole: Rc<Catalog>,
    pub torn: Vec<Name>,
}

/// For a leader that has just started: a verdict from a disk if that is newer, or else the store's.
pub fn start(leader: &Leader, surveys: &mut [Survey], job: &JobMark, is_new_job: bool) -> Start {
    let (committed, latest) = (leader.committed(), leader.latest.borrow().clone());
    let stored = &committed.catalog.snapshot;
    let memory = surveys.iter_mut().filter_map(|it| it.memory.take()).max_by_key(|it| it.at);
    let url = leader.vault.as_ref().map(|vault| &vault.identity);
    let follows = |memory: &Memory| {
        let is_its_run = latest.as_ref().is_some_and(|(_, run)| *run == memory.run);
        (memory.parent == latest || is_its_run) && memory.snapshot.sequence >= stored.sequence
    };
    let is_usable = |memory: &Memory| match () {
        () if committed.is_rewound => !is_new_job && memory.job == job.id,
        () if latest.is_none() => true,
        () if memory.is_rewound || memory.url.as_ref().is_some_and(|own| Some(own) != url) => false,
        () => follows(memory) || memory.snapshot.taken > stored.taken,
    };
    let is_diverged = memory.as_ref().is_some_and(|it| !is_usable(it) || !follows(it));
    let Some(memory) = memory.filter(is_usable) else {
        return Start {
            whole: Catalog::new(stored.clone()).into(),
            attempt: None,
            size: None,
            is_diverged,
        };
    };
    let snapshot = match follows(&memory) || latest.is_none() {
        _ if committed.is_same_as(&memory.snapshot) => stored.clone(),
        true => memory.snapshot,
        false => {
            let sequence = memory.snapshot.sequence.max(stored.sequence + 1);
            Snapshot { sequence, ..(*memory.snapshot).clone() }.into()
        }
    };
    Start {
        whole: Catalog::new(snapshot).into(),
        attempt: Some(memory.attempt),
        size: Some(memory.size),
        is_diverged,
    }
}

pub async fn recover(
    leader: &Leader,
    company: &Company,
    start: &Start,
    surveys: Vec<Survey>,
    is_new_job: bool,
) -> Recovered {
    let [mut cut_off, mut edited, mut foreign] = [(); 3].map(|()| Sight::of_none_yet());
    let (mut heard, mut touched) = (0, HashSet::new());
    let known =
        start.whole.snapshot.entries.iter().map(|it| (&it.name, &it.kind, it.size, it.time));
    let known: HashSet<_> = known.collect();
    for mut survey in surveys {
        for sight in [&mut survey.cut_off, &mut survey.later] {
            // A kill can come between a verdict or a restore and its entry in the node's ledger.
            sight.changes.retain(|it| {
                !known.contains(&(&it.entry.name, &it.entry.kind, it.entry.size, it.entry.time))
            });
            touched.extend(sight.changes.iter().map(|change| change.entry.name.clone()));
            touched.extend(sight.deleted.iter().map(|(_, name)| name.clone()));
        }
        if survey.attempt.is_some() && survey.attempt == start.attempt {
            heard += 1;
            cut_off.add(survey.cut_off);
            edited.add(survey.later);
        } else {
            foreign.add(survey.later);
        }
    }
    drop(known);
    let size = start.size.unwrap_or(company.size);
    (cut_off.is_of_all, edited.is_of_all) = (heard >= size.folders, heard >= size.folders);
    let after = |base: Rc<Catalog>, sight: &Sight, writers, deletions| {
        if sight.changes.is_empty() && sight.deleted.is_empty() {
            return base;
        }
        let case = Case::new(&base, sight, &leader.rules, size);
        let verdict = judge(&case, writers);
        let next = advance(&case, &verdict, deletions, now());
        drop(case);
        if verdict.accepted.is_empty() && next.removed.is_empty() {
            base
        } else {
            next.catalog.into()
        }
    };
    let whole = after(start.whole.clone(), &cut_off, Writers::Dead, Deletions::WithASave);
    let torn = take_out_unfinished(&whole, &mut edited, leader, size);
    let deletions = if leader.vault.is_none() { Deletions::Always } else { Deletions::WithASave };
    let whole = after(whole, &edited, Writers::Succeeded, deletions);
    let mut whole = without_lost(leader, company, whole, &touched).await;

    let written = |catalog: &Catalog| newest(catalog).map(|save| save.written);
    if edited.deleted.is_empty() && written(&whole) < written(&start.whole) {
        let mut other = whole.clone();
        if leader.committed().number.is_none() {
            other = after(start.whole.clone(), &cut_off, Writers::LastResort, Deletions::Always);
            other = without_lost(leader, company, other, &touched).await;
        }
        if written(&other) > written(&start.whole) {
            let name = title(&other);
            warn!(
                "checkpoint: {name} was never seen whole, but looks it, and has replaced the last save that was"
            );
            whole = other;
        } else {
            let lost = title(&start.whole);
            warn!(
                "checkpoint: {lost} was whole, but some of its files were lost before they were stored"
            );
        }
    }
    if is_new_job
        && !leader.committed().is_rewound
        && let Some(adopted) = adopt(&whole, foreign, &leader.rules, now())
    {
        adopted.obstacle.iter().for_each(|why| {
            warn!("checkpoint: {why}, so that save is left as it is, and not kept")
        });
        whole = adopted.catalog.into();
    }
    let committed = leader.committed();
    if leader.vault.is_some() && written(&whole) > written(&committed.catalog) {
        info!(
            "checkpoint: {} is whole on the nodes' disks, and newer than the store's",
            title(&whole)
        );
    }
    Recovered { whole, torn }
}

/// A user has made these changes, or a job that ended well. Only half saves do not stay.
fn take_out_unfinished(
    base: &Catalog,
    sight: &mut Sight,
    leader: &Leader,
    size: JobSize,
) -> Vec<Name> {
    let case = Case::new(base, sight, &leader.rules, size);
    let unfinished = case.saves.iter().filter(|save| {
        let evidence = || case.weigh(save);
        let is_new = save.id.is_some() && !base.saves.contains_key(&save.id);
        is_new
            && (save.files.is_empty() || evidence().obstacle.or_else(|| evidence().doubt).is_some())
    });
    let members = unfinished.flat_map(|save| &save.members).map(|&at| &sight.changes[at].entry);
    let torn = Vec::from_iter(members.map(|entry| entry.name.clone()));
    let names: HashSet<_> = torn.iter().collect();
    sight.changes.retain(|change| !names.contains(&change.entry.name));
    torn
}

async fn without_lost(
    leader: &Leader,
    company: &Company,
    whole: Rc<Catalog>,
    touched: &HashSet<Name>,
) -> Rc<Catalog> {
    let committed = leader.committed();
    // A folder with no URL is taken to be durable, so a file is there unless a node has seen it go.
    let may_be_lost = |entry: &&Entry| match entry.kind {
        Kind::File => {
            committed.lacks(entry) && (leader.vault.is_some() || touched.contains(&entry.name))
        }
        _ => false,
    };
    let doubtful = Vec::from_iter(whole.snapshot.entries.iter().filter(may_be_lost).cloned());
    let mut lost: HashSet<_> = doubtful.iter().map(|entry| entry.id).collect();
    let holders = leader.holders(company, doubtful, false).await;
    // What is only held comes back through the store.
    let is_there = |in_place: &bool| *in_place || leader.vault.is_some();
    lost.retain(|id| !holders.iter().any(|(_, has)| has.get(id).is_some_and(is_there)));
    // A node that gives no answer has lost nothing yet, and this meeting ends without it.
    match lost.is_empty() || holders.len() < company.keepers.len() {
        true => whole,
        false => Catalog::new(salvage(&whole, &committed.catalog, &lost)).into(),
    }
}
