//! While the job runs: looks at all folders whenever one has changed, and records what is whole.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tracing::{debug, info, warn};

use super::habits::Habits;
use super::state::{Leader, Reminder, now, rounded, title};
use crate::data::checkpoint::advance::{Advance, Deletions, advance};
use crate::data::checkpoint::case::Case;
use crate::data::checkpoint::judge::{PATIENCE, QUIET, SETTLED, Verdict, Writers, judge};
use crate::data::checkpoint::messages::{Ask, Looked, Notice, Record, Reply};
use crate::data::checkpoint::newest::newest;
use crate::data::checkpoint::sight::{Change, Ranks, Sight};
use crate::data::checkpoint::study::say;
use crate::data::generation::{Entry, Kind};
use crate::data::names::Name;

/// Between looks that changes ask for. Looking takes at most a tenth of the time, within these.
const SHORTEST_PAUSE: Duration = Duration::from_millis(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// When the log first says what holds a save up: if nothing is written, and if something is.
const LONG_WAIT: Duration = Duration::from_secs(10);
const LONG_WRITE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Watcher {
    /// When to look next, and how soon that may be.
    pub due: Option<Instant>,
    earliest: Option<Instant>,
    /// Since when a marker has proven a save and the folders have not come to rest.
    proven_since: Option<Instant>,
    held_since: Option<Instant>,
    reminder: Reminder,
    /// What has held something up without holding up the saves after it.
    harmless: Option<String>,
    habits: Habits,
}

/// The last look of a job.
pub struct Ending {
    pub writers: Writers,
    pub is_of_all: bool,
    /// The files that are of no whole save, and why.
    pub left_out: Vec<Entry>,
    pub obstacle: Option<String>,
}

impl Watcher {
    pub fn stir(&mut self) {
        let soonest = self.earliest.unwrap_or_else(Instant::now);
        self.due = Some(self.due.map_or(soonest, |due| due.min(soonest)));
    }

    pub async fn look(&mut self, leader: &Leader) {
        let began = Instant::now();
        let is_hurried = self.proven_since.is_some_and(|since| since.elapsed() >= QUIET);
        let (base, size) = (leader.whole(), leader.company().size);
        let (sight, ranks) = leader.gather(Vec::new(), false).await;
        let seen_at = Instant::now();
        let habits = self.habits.doubts(seen_at);
        let case = Case { habits, ..Case::new(&base, &sight, &leader.rules, size) };
        let verdict = judge(&case, Writers::of(&ranks, is_hurried));
        let logs = self.habits.note(&sight, &verdict, &leader.rules, seen_at);
        if let Some(first) = logs.first() {
            info!("checkpoint: {}", say(first, "never rests, so it counts as a log"));
            leader.nodes.tell(&leader.company().keepers, Notice::Logs(logs));
        }
        let pause = (began.elapsed() * 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.earliest = Some(Instant::now() + pause);
        match verdict.is_at_rest {
            true => self.proven_since = None,
            false => self.proven_since = self.proven_since.or(verdict.has_proof.then_some(began)),
        }
        let is_pending = sight.changes.iter().any(Change::is_data);
        let may_have_deleted = leader.vault.is_none() && !sight.deleted.is_empty();
        let next =
            [SETTLED, 2 * SETTLED, QUIET].into_iter().find_map(|it| it.checked_sub(sight.still));
        let is_stale = sight.changes.iter().all(|it| !it.is_data() || it.still > PATIENCE + QUIET);
        let later = Duration::from_secs(if is_stale { 30 } else { 1 }).max(pause);
        self.due = match next {
            Some(next) if is_pending || may_have_deleted || self.proven_since.is_some() => {
                Some(seen_at + next)
            }
            _ => is_pending.then_some(seen_at + later),
        };

        if !verdict.accepted.is_empty() || (may_have_deleted && verdict.is_at_rest) {
            let (hold, version) = (names(&sight, &verdict), version(&sight, &verdict));
            let habits = case.habits.clone();
            drop(case);
            drop(sight);
            if leader.confirm(hold, version, is_hurried, habits).await {
                self.harmless = self.harmless.take().or(self.held_since.and(verdict.obstacle));
                (self.held_since, self.reminder, self.habits) = Default::default();
            } else {
                self.stir();
            }
        } else if let Some(why) =
            verdict.obstacle.filter(|why| is_pending && self.harmless.as_ref() != Some(why))
        {
            let waited = self.held_since.get_or_insert(began).elapsed();
            if self
                .reminder
                .is_due(waited, if sight.still >= QUIET { LONG_WAIT } else { LONG_WRITE })
            {
                let is_log = why.ends_with("keeps changing") || why.ends_with("open for writing");
                let remedy =
                    if is_log { "; if it is a log, name it in the job file's `logs`" } else { "" };
                let (waited, safe) = (rounded(waited), leader.last_safe());
                warn!("checkpoint: no save has been whole for {waited}: {why}{remedy}; {safe}");
                leader.announce(|standing| standing.trouble = Some(why));
            }
        } else if !is_pending && self.held_since.take().is_some() {
            self.reminder = Reminder::default();
        }
    }
}

fn names(sight: &Sight, verdict: &Verdict) -> Vec<(u32, Name)> {
    let files = verdict.accepted.iter().map(|&at| &sight.changes[at].entry);
    files.map(|file| (file.node, file.name.clone())).collect()
}

/// The same only for the same versions of the same files. Nodes list them in a fixed order.
fn version(sight: &Sight, verdict: &Verdict) -> u64 {
    let mut hasher = DefaultHasher::new();
    for file in verdict.accepted.iter().map(|&at| &sight.changes[at].entry) {
        (file.node, &file.name, file.size, file.time).hash(&mut hasher);
    }
    hasher.finish()
}

impl Leader {
    async fn gather(&self, hold: Vec<(u32, Name)>, is_last: bool) -> (Sight, Vec<Ranks>) {
        let company = self.company();
        let answers = self.nodes.put(&company.attempt.nodes, Ask::Look { hold, is_last });
        let answers =
            join_all(answers.into_iter().map(async |it| (it.await, Instant::now()))).await;
        let (mut all, mut states, mut open) = (Sight::of_none_yet(), Vec::new(), HashSet::new());
        let last = answers.iter().map(|(_, heard)| *heard).max();
        for ((answer, heard), &keeper) in answers.into_iter().zip(&company.keeper_of) {
            let Some(Ok(Reply::Looked(Looked { mut sight, writing, ranks }))) = answer else {
                all.is_of_all = false;
                states.push(Ranks::Broken);
                continue;
            };
            // Each node counts ages from its own reply.
            let since = last.map_or(Duration::ZERO, |last| last - heard);
            sight
                .changes
                .iter_mut()
                .for_each(|change| change.age = change.age.saturating_add(since));
            open.extend(writing.into_iter().map(|name| (keeper, name)));
            all.add(sight);
            states.push(ranks);
        }
        for change in all.changes.iter_mut().filter(|_| !open.is_empty()) {
            change.is_open = open.contains(&(change.entry.node, change.entry.name.clone()));
        }
        (all, states)
    }

    /// Looks again, with the files held. If the verdict is the same, then all nodes were in that
    /// state at one moment, between the two looks.
    async fn confirm(
        &self,
        hold: Vec<(u32, Name)>,
        first: u64,
        is_hurried: bool,
        habits: Vec<String>,
    ) -> bool {
        let (base, (sight, ranks)) = (self.whole(), self.gather(hold, false).await);
        let case = Case { habits, ..Case::new(&base, &sight, &self.rules, self.company().size) };
        let verdict = judge(&case, Writers::of(&ranks, is_hurried));
        if version(&sight, &verdict) != first {
            return false;
        }
        let deletions = if self.vault.is_some() { Deletions::WithASave } else { Deletions::Always };
        let next = advance(&case, &verdict, deletions, now());
        drop(case);
        drop(sight);
        if !verdict.accepted.is_empty() || !next.removed.is_empty() {
            self.record(next).await;
        }
        true
    }

    /// Nothing runs any more, so one look is enough.
    pub async fn last_look(&self, succeeded: bool) -> Ending {
        let (base, committed, size) = (self.whole(), self.committed(), self.company().size);
        let (sight, ranks) = self.gather(Vec::new(), true).await;
        let writers = match Writers::of(&ranks, false) {
            _ if succeeded && sight.is_of_all => Writers::Succeeded,
            Writers::Alive { .. } => Writers::Dead,
            writers => writers,
        };
        let case = Case::new(&base, &sight, &self.rules, size);
        let verdict = judge(&case, writers);
        // What the script has removed need not be uploaded first.
        let is_unstored = base.snapshot.entries.iter().any(|it| committed.lacks(it) && !it.is_log);
        let follows_disk = self.vault.is_none() || (is_unstored && writers == Writers::Succeeded);
        let next = advance(
            &case,
            &verdict,
            if follows_disk { Deletions::Always } else { Deletions::WithASave },
            now(),
        );
        // Logs alone must not make the choice of `--resume` the latest generation.
        let has_logs = next.accepted.iter().any(|it| it.is_log && it.kind != Kind::Folder);
        let has_logs = has_logs
            && !(committed.is_rewound
                && base.snapshot.sequence == committed.catalog.snapshot.sequence);
        let discarded: HashSet<_> = next.discarded.iter().cloned().collect();
        if !verdict.accepted.is_empty()
            || !next.removed.is_empty()
            || has_logs
            || !discarded.is_empty()
        {
            self.record(next).await;
        }
        let accepted: HashSet<_> = verdict.accepted.iter().collect();
        let changes = sight.changes.iter().enumerate();
        let left_out = changes.filter(|(at, change)| {
            change.is_data() && !accepted.contains(at) && !discarded.contains(&change.entry.name)
        });
        let left_out =
            left_out.map(|(_, change)| Entry { id: rand::random(), ..change.entry.clone() });
        Ending {
            writers,
            is_of_all: sight.is_of_all,
            left_out: left_out.collect(),
            obstacle: verdict.obstacle,
        }
    }

    async fn record(&self, Advance { catalog, accepted, removed, discarded }: Advance) {
        let (company, is_save) =
            (self.company(), catalog.snapshot.taken != self.whole().snapshot.taken);
        let mut failure = self.remember(catalog.snapshot.clone(), &company).await.err();
        let (sequence, catalog) = (catalog.snapshot.sequence, Rc::new(catalog));
        let record = Arc::new(Record { sequence, accepted, removed, discarded });
        let answers = self.nodes.put(&company.keepers, Ask::Record(record));
        self.set_whole(catalog.clone());
        self.release(Vec::new());
        for (answer, &node) in join_all(answers).await.into_iter().zip(&company.keepers) {
            failure = failure.or(answer.and_then(Result::err).map(|why| company.on(node, why)));
        }
        // The upload goes on all the same, and a full disk is the script's to report.
        failure
            .iter()
            .for_each(|why| warn!("checkpoint: cannot note what is whole: {}", why.summary));
        match &self.vault {
            _ if !is_save => {}
            Some(_) => debug!("checkpoint: {} is whole", title(&catalog)),
            None if newest(&catalog).is_none() => {}
            None => {
                info!("checkpoint: {} is whole", title(&catalog));
                self.announce_safe(None, &catalog, Some(0));
            }
        }
    }
}
