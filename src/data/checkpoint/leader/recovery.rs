//! Works out what is whole from the store, the last verdict and what the nodes' disks hold.

use std::collections::HashSet;
use std::rc::Rc;

use tracing::{info, warn};

use super::state::{Company, Leader, now, title};
use crate::data::checkpoint::adopt::adopt;
use crate::data::checkpoint::advance::{Deletions, advance};
use crate::data::checkpoint::case::Case;
use crate::data::checkpoint::judge::{Writers, judge};
use crate::data::checkpoint::messages::{JobMark, Memory, Spare, Survey};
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
    pub spare: Spare,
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
    let spare = match () {
        () if committed.is_rewound && is_new_job => Spare::All,
        () if memory.as_ref().is_some_and(|memory| !is_usable(memory) || !follows(memory)) => {
            Spare::Unstored
        }
        () => Spare::Nothing,
    };
    let Some(memory) = memory.filter(is_usable) else {
        return Start {
            whole: Catalog::new(stored.clone()).into(),
            attempt: None,
            size: None,
            spare,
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
        spare,
    }
}

pub async fn recover(
    leader: &Leader,
    company: &Company,
    start: &Start,
    surveys: Vec<Survey>,
    is_new_job: bool,
) -> Recovered {
    let [mut after_verdict, mut foreign] = [(); 2].map(|()| Sight::of_none_yet());
    let (mut is_open, mut heard, mut touched) = (false, 0, HashSet::new());
    let known =
        start.whole.snapshot.entries.iter().map(|it| (&it.name, &it.kind, it.size, it.time));
    let known: HashSet<_> = known.collect();
    for Survey { attempt, is_open: was_cut_off, mut sight, .. } in surveys {
        // A kill can come between a verdict or a restore and its entry in the node's ledger.
        sight.changes.retain(|it| {
            !known.contains(&(&it.entry.name, &it.entry.kind, it.entry.size, it.entry.time))
        });
        touched.extend(sight.changes.iter().map(|change| change.entry.name.clone()));
        touched.extend(sight.deleted.iter().map(|(_, name)| name.clone()));
        if attempt.is_some() && attempt == start.attempt {
            (is_open, heard) = (is_open || was_cut_off, heard + 1);
            after_verdict.add(sight);
        } else if !was_cut_off {
            foreign.add(sight);
        }
    }
    let size = start.size.unwrap_or(company.size);
    after_verdict.is_of_all = heard >= size.folders;
    let mut torn = Vec::new();
    if !is_open {
        torn = take_out_unfinished(&start.whole, &mut after_verdict, leader, size);
    }
    let case = Case::new(&start.whole, &after_verdict, &leader.rules, size);
    let go_on = async |writers, deletions| {
        let verdict = judge(&case, writers);
        let next = advance(&case, &verdict, deletions, now());
        let is_news = !verdict.accepted.is_empty() || !next.removed.is_empty();
        let whole = if is_news { Rc::new(next.catalog) } else { start.whole.clone() };
        (without_lost(leader, company, whole, &touched).await, !verdict.accepted.is_empty())
    };
    let follows_disk = !is_open && leader.vault.is_none();
    let deletions = if follows_disk { Deletions::Always } else { Deletions::WithASave };
    let (mut whole, _) =
        go_on(if is_open { Writers::Dead } else { Writers::Succeeded }, deletions).await;

    let written = |catalog: &Catalog| newest(catalog).map(|save| save.written);
    if is_open && written(&whole) < written(&start.whole) {
        let has_no_other = leader.committed().number.is_none();
        let last_resort = Writers::Interrupted { went_on: false };
        let (lost, (other, is_news)) = (
            title(&start.whole),
            match has_no_other {
                true => go_on(last_resort, Deletions::Always).await,
                false => (whole.clone(), false),
            },
        );
        if is_news && written(&other) > written(&whole) {
            let name = title(&other);
            warn!(
                "checkpoint: {name} was never seen whole, but looks it, and has replaced the last save that was"
            );
            whole = other;
        } else {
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

/// The job ended well, so somebody else has made these changes. Only half saves do not stay.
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
