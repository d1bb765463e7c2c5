//! Directs the senders of one URL, so that the store never shows a save as whole before it is.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use indexmap::IndexMap;
use tracing::warn;

use super::conflicts::{Copies, Copy};
use super::messages::{Attendance, Candidate, Comparison, Entry, Name, Policy, Reply, Task};
use super::nested_urls::NestedUrls;
use super::older_saves;
use super::peers::{SenderRef, Senders};
use super::saves::{Files, Saves};
use crate::base::error::Error;
use crate::data::fault::Fallible;

/// So many of the newest saves go up each on its own. Older ones go together, up to these sizes.
const SAVES_IN_TURN: usize = 8;
const BATCH_FILES: usize = 1000;
const BATCH_BYTES: u64 = 256 << 20;
/// Each draft that waits to be published holds files open.
const MOST_SENT_AHEAD: usize = 64;
/// Nodes with no coordinator may publish one name at once. After this long each looks again.
const RECHECK_DELAY: Duration = Duration::from_secs(1);

pub struct Coordinator<'a, 's> {
    pub senders: Senders<'a, 's>,
    pub attendance: Attendance,
}

/// One file on its way: whose it is, which path's copy, and the name that it gets.
struct Placement {
    sender: usize,
    path: usize,
    to: Name,
}

/// The upload to one URL, as far as it has come.
struct Upload<'h> {
    group: &'h [SenderRef],
    copies: Copies,
    /// Each path, as its first copy describes it.
    entries: Vec<Entry>,
    saves: Saves,
    /// Markers that are still to be published and have not been withdrawn, by what they cover.
    pending_markers: HashMap<String, Files>,
    /// Files and folders that will not reach the store.
    gaps: Vec<Name>,
    /// Senders whose folders another one lists.
    sharers: HashSet<usize>,
    /// The job failed, and the store has not been searched for saves that it would tear.
    may_tear: bool,
}

impl Coordinator<'_, '_> {
    /// Uploads what the nodes have in common, and leaves to each what has a URL of its own.
    pub async fn upload_shared(mut self) -> Fallible<()> {
        let (group, all_answered) = self.senders.all().await;
        if !all_answered {
            self.attendance = Attendance::Reduced;
        }
        let mut by_url = IndexMap::<&str, Vec<SenderRef>>::new();
        for (sender, url) in group.iter().filter_map(|it| Some((it, it.offer.url.as_ref()?))) {
            by_url.entry(url).or_default().push(sender.clone());
        }
        let mut nested = NestedUrls::among(by_url.keys().copied());
        for (url, mut group) in by_url {
            group.sort_by_key(|sender| sender.offer.precedence);
            nested.note(url, self.upload(&group, &nested.files_at(url)).await);
            self.senders.ask(group.iter().map(|sender| (sender, Task::Finish))).await;
        }
        self.senders.end();
        require_folders(&group)
    }

    /// Uploads this node's senders only. `checks_folders` is set if no other coordinator has looked
    /// for missing folders.
    pub async fn upload_alone(
        mut self,
        checks_folders: bool,
        url: &str,
        nested: &mut NestedUrls,
    ) -> Fallible<()> {
        let ((group, _), others) = (self.senders.all().await, nested.files_at(url));
        nested.note(url, self.upload(&group, &others).await);
        if self.attendance.is_apart() && group.iter().any(|sender| sender.offer.exists) {
            tokio::time::sleep(RECHECK_DELAY).await;
            self.upload(&group, &others).await;
        }
        self.senders.ask(group.iter().map(|sender| (sender, Task::Finish))).await;
        // Other nodes may have the folder, but a leader without it is most likely a mistake.
        match checks_folders && group.iter().all(|sender| sender.offer.precedence == 0) {
            true => require_folders(&group),
            false => Ok(()),
        }
    }

    /// Returns the files. `others` are those that other outputs have put at this URL.
    async fn upload(&mut self, group: &[SenderRef], others: &[Entry]) -> Vec<Entry> {
        let mut state = self.survey(group).await;
        state.copies.yield_to(others);
        let saves = std::mem::take(&mut state.saves.newest_first);
        let one_by_one = group.iter().map(|sender| sender.offer.one_by_one).min().unwrap_or(0);
        let (in_turn, mut older) = saves.split_at(saves.len().min(SAVES_IN_TURN));
        for save in in_turn.chunks(1) {
            self.batch(&mut state, save, one_by_one).await;
        }
        while !older.is_empty() {
            let (mut files, mut bytes) = (0, 0);
            let fitting = older.iter().take_while(|save| {
                files += save.len();
                bytes += save.iter().map(|&path| state.entries[path].size).sum::<u64>();
                files <= BATCH_FILES && bytes <= BATCH_BYTES
            });
            let batch;
            (batch, older) = older.split_at(fitting.count().max(1));
            self.batch(&mut state, batch, one_by_one.min(1)).await;
        }
        state.entries
    }

    async fn survey<'h>(&mut self, group: &'h [SenderRef]) -> Upload<'h> {
        let sharers = self.find_sharers(group).await;
        let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let terms = Policy {
            attendance: self.attendance,
            keeps: self.attendance != Attendance::Whole
                || group.iter().any(|it| !it.offer.succeeded),
            stamp: now.replace(['-', ':'], ""),
        };
        let list = |place| Task::List { terms: terms.clone(), is_shared: sharers.contains(&place) };
        let replies = self.senders.ask(group.iter().enumerate().map(|(at, it)| (it, list(at))));
        let (mut listings, mut gaps) = (Vec::new(), Vec::new());
        if matches!(terms.attendance, Attendance::Reduced | Attendance::Scattered) {
            gaps.push(Name::new());
        }
        for reply in replies.await {
            let (files, unread) = match reply {
                Some(Reply::Listed { files, unread }) => (files, unread),
                _ => (Vec::new(), vec![Name::new()]),
            };
            listings.push(files);
            gaps.extend(unread);
        }
        let copies = Copies::of(listings);
        let entries = Vec::from_iter(copies.paths.iter().map(|copies| copies[0].entry.clone()));
        let saves = Saves::of(&entries);
        let mut pending_markers = HashMap::<String, Files>::new();
        for (&marker, cover) in &saves.markers {
            pending_markers.entry(cover.clone()).or_default().push(marker);
        }
        let may_tear = terms.keeps && !terms.attendance.is_apart();
        Upload { group, copies, entries, saves, pending_markers, gaps, sharers, may_tear }
    }

    /// The senders that see an earlier one's folder as their own.
    async fn find_sharers(&mut self, group: &[SenderRef]) -> HashSet<usize> {
        if group.len() < 2 {
            return HashSet::new();
        }
        let left = self.senders.ask(group.iter().map(|sender| (sender, Task::LeaveToken))).await;
        let token = |reply| if let Some(Reply::Token(token)) = reply { token } else { None };
        let tokens = Vec::from_iter(left.into_iter().map(token));
        let earlier = |place: usize| tokens[..place].iter().flatten().cloned().collect();
        let looks = group.iter().enumerate().map(|(at, it)| (it, Task::FindToken(earlier(at))));
        let found = self.senders.ask(looks).await.into_iter().map(token);
        found.enumerate().filter_map(|(place, token)| token.map(|_| place)).collect()
    }

    async fn batch(&mut self, state: &mut Upload<'_>, saves: &[Files], one_by_one: usize) {
        let files = self.assign(state, saves).await;
        let mut comparisons = self.examine(state, &files).await;
        if comparisons.contains(&Comparison::Replaces) && self.protect_older_saves(state).await {
            comparisons = self.examine(state, &files).await;
        }
        let replaced = files.iter().zip(&comparisons).filter(|(_, s)| **s == Comparison::Replaces);
        let outdated = state.outdated_markers(replaced.map(|(file, _)| file));

        let mut due = HashMap::<usize, Vec<&Placement>>::new();
        for (file, comparison) in files.iter().zip(comparisons) {
            let is_due = match comparison {
                Comparison::Needless => false,
                Comparison::Unchanged => outdated.contains(&file.path),
                Comparison::New | Comparison::Replaces => true,
            };
            if is_due {
                due.entry(file.path).or_default().push(file);
            }
        }
        let changed = |save: &Files| save.iter().copied().filter(|p| due.contains_key(p)).collect();
        let changed = Vec::from_iter(saves.iter().map(changed));
        let waves = state.saves.waves(&state.entries, &changed, one_by_one);
        let files_of =
            |wave: &Files| Vec::from_iter(wave.iter().flat_map(|path| &due[path]).copied());

        // Files that appear in turn still travel together, from all nodes at once.
        let few = waves.iter().filter(|wave| wave.len() <= MOST_SENT_AHEAD).flat_map(files_of);
        let plain = few.filter(|file| !state.saves.markers.contains_key(&file.path));
        let mut ahead = by_sender(plain.map(|file| (file.sender, state.name(file))));
        ahead.values_mut().for_each(|names| names.truncate(MOST_SENT_AHEAD));
        self.tell(state.group, &ahead, Task::SendAhead).await;
        if !outdated.is_empty() {
            // The old save stays whole for as long as it can.
            self.tell(state.group, &ahead, |_| Task::Settle).await;
            let markers = outdated.iter().map(|&path| &state.copies.paths[path][0]);
            let markers = by_sender(markers.map(|copy| (copy.sender, copy.entry.name.clone())));
            self.tell(state.group, &markers, Task::Withdraw).await;
        }
        for wave in &waves {
            self.publish(state, files_of(wave)).await;
        }
        for path in saves.iter().flatten() {
            let cover = state.saves.markers.get(path);
            let markers = cover.and_then(|cover| state.pending_markers.get_mut(cover));
            markers.into_iter().for_each(|markers| markers.retain(|marker| marker != path));
        }
    }

    /// Returns whether any file has just been given another place.
    async fn protect_older_saves(&mut self, state: &mut Upload<'_>) -> bool {
        let Some(first) = state.group.first().filter(|_| state.may_tear) else { return false };
        state.may_tear = false;
        let task = match self.senders.ask([(first, Task::ListStore)]).await.pop().flatten() {
            Some(Reply::Stored(Some(stored))) => {
                Task::Detour(older_saves::would_tear(&state.entries, &state.saves, &stored))
            }
            _ => Task::ReplaceNothing,
        };
        self.senders.ask(state.group.iter().map(|sender| (sender, task.clone()))).await;
        !matches!(task, Task::Detour(names) if names.is_empty())
    }

    async fn assign(&mut self, state: &mut Upload<'_>, saves: &[Files]) -> Vec<Placement> {
        let (paths, group) = (saves.iter().flatten().copied(), state.group);
        let same_sized = paths.clone().flat_map(|path| state.copies.same_sized(path));
        let same_sized = by_sender(same_sized.map(|copy| (copy.sender, copy.entry.name.clone())));
        let mut hashes = HashMap::new();
        let replies = self.tell(group, &same_sized, Task::Hash).await;
        for ((&sender, names), reply) in same_sized.iter().zip(replies) {
            let Some(Reply::Hashes(found)) = reply else { continue };
            hashes.extend(names.iter().map(|name| (sender, name.clone())).zip(found));
        }
        let hash_of = |copy: &Copy| hashes.get(&(copy.sender, copy.entry.name.clone()))?.as_deref();
        let mut files = Vec::new();
        for path in paths {
            let placed = state.copies.settle(path, hash_of, |sender| &group[sender].offer.node);
            files.extend(placed.into_iter().map(|(sender, to)| Placement { sender, path, to }));
        }
        files
    }

    async fn examine(&mut self, state: &Upload<'_>, files: &[Placement]) -> Vec<Comparison> {
        let asked = by_sender(files.iter().map(|file| {
            let mut others = state.copies.paths[file.path].iter().skip(1);
            let is_superseded = others.any(|it| it.sender == file.sender && !it.entry.is_fresh);
            (file.sender, Candidate { name: state.name(file), to: file.to.clone(), is_superseded })
        }));
        let replies = self.tell(state.group, &asked, Task::Examine).await;
        let comparisons = replies.into_iter().map(|reply| match reply {
            Some(Reply::Standings(comparisons)) => comparisons.into_iter(),
            _ => Vec::new().into_iter(),
        });
        let mut comparisons: HashMap<_, _> = asked.keys().zip(comparisons).collect();
        let next = |file: &Placement| comparisons.get_mut(&file.sender).and_then(Iterator::next);
        files.iter().map(next).map(|comparison| comparison.unwrap_or(Comparison::New)).collect()
    }

    async fn publish(&mut self, state: &mut Upload<'_>, files: Vec<&Placement>) {
        let describe = |file| (state.name(file), state.lacks_something(file.path));
        let files = by_sender(files.into_iter().map(|file| (file.sender, describe(file))));
        let replies = self.tell(state.group, &files, Task::Publish).await;
        for (files, reply) in files.values().zip(replies) {
            match reply {
                Some(Reply::Missed(names)) => state.gaps.extend(names),
                _ => state.gaps.extend(files.iter().map(|(name, _)| name.clone())),
            }
        }
    }

    async fn tell<T: Clone>(
        &mut self,
        group: &[SenderRef],
        lists: &BTreeMap<usize, Vec<T>>,
        task: impl Fn(Vec<T>) -> Task,
    ) -> Vec<Option<Reply>> {
        self.senders.ask(lists.iter().map(|(&at, list)| (&group[at], task(list.clone())))).await
    }
}

impl Upload<'_> {
    fn name(&self, file: &Placement) -> Name {
        self.entries[file.path].name.clone()
    }

    /// The markers whose old copies would vouch for a mix of two saves.
    fn outdated_markers<'p>(
        &mut self,
        replaced: impl Iterator<Item = &'p Placement>,
    ) -> HashSet<usize> {
        let mut outdated = HashSet::new();
        for file in replaced.filter(|file| !self.saves.markers.contains_key(&file.path)) {
            let ends = file.to.match_indices('/').map(|(slash, _)| slash + 1).chain([0]);
            let markers = ends.filter_map(|end| self.pending_markers.remove(&file.to[..end]));
            outdated.extend(markers.flatten());
        }
        outdated
    }

    /// Whether `path` is a marker, and some of what it vouches for may not be in the store.
    fn lacks_something(&self, path: usize) -> bool {
        let Some(cover) = self.saves.markers.get(&path) else { return false };
        let is_hit = |gap: &Name| {
            gap.is_empty() || gap.starts_with(cover) || cover.starts_with(&format!("{gap}/"))
        };
        // A node that replaced a lost one has its part of the save only if it has the same disk.
        let marker = &self.entries[path];
        let covered = self.copies.paths.iter().flatten();
        let covered = covered.filter(|copy| copy.entry.name.starts_with(cover));
        let came_too_late = |(place, sender): (usize, &SenderRef)| {
            sender.offer.came_at.is_some_and(|came| marker.is_fresh && marker.time < came)
                && !self.sharers.contains(&place)
                && covered.clone().all(|copy| copy.sender != place)
        };
        self.gaps.iter().any(is_hit) || self.group.iter().enumerate().any(came_too_late)
    }
}

fn by_sender<T>(items: impl Iterator<Item = (usize, T)>) -> BTreeMap<usize, Vec<T>> {
    let mut lists = BTreeMap::<usize, Vec<T>>::new();
    items.for_each(|(sender, item)| lists.entry(sender).or_default().push(item));
    lists
}

/// An output that no node has is a misspelt name, more often than not.
fn require_folders(group: &[SenderRef]) -> Fallible<()> {
    let mut exists = BTreeMap::<usize, (bool, &SenderRef)>::new();
    for sender in group {
        exists.entry(sender.offer.number).or_insert((false, sender)).0 |= sender.offer.exists;
    }
    let missing = exists.values().filter(|(exists, _)| !exists);
    let missing = Vec::from_iter(missing.map(|(_, sender)| format!("`{}`", sender.offer.dir)));
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("nothing was uploaded from {}: no node has it", missing.join(" or "));
    if group.iter().all(|sender| sender.offer.succeeded) {
        let hint = "give --output the folder that the command writes";
        return Err(Error::data(message).hint(hint).into());
    }
    warn!("{message}");
    Ok(())
}
