//! Directs the senders of one URL, so that the store never shows a save as whole before it is.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use indexmap::IndexMap;
use tracing::warn;

use super::claims::{Claims, Copy};
use super::nested_urls::NestedUrls;
use super::older_saves;
use super::party::{Crew, Hand};
use super::saves::{Files, Saves};
use super::talk::{Candidate, Company, Entry, Name, Reply, Standing, Task, Terms};
use crate::base::error::Error;
use crate::data::fault::Fallible;

/// So many of the newest saves go up each on its own. Older ones go together, up to these sizes.
const SAVES_IN_TURN: usize = 8;
const BATCH_FILES: usize = 1000;
const BATCH_BYTES: u64 = 256 << 20;
/// Each draft that waits for its turn holds files open.
const MOST_SENT_AHEAD: usize = 64;
/// Nodes that cannot talk may publish one name at once. After this long each looks again.
const SECOND_LOOK: Duration = Duration::from_secs(1);

pub struct Chair<'a, 's> {
    crew: Crew<'a, 's>,
    company: Company,
}

/// One file on its way: whose it is, which path's copy, and the name that it gets.
struct Parcel {
    hand: usize,
    path: usize,
    to: Name,
}

/// The upload to one URL, as far as it has come.
struct Agenda<'h> {
    hands: &'h [Hand],
    claims: Claims,
    /// Each path, as its first copy describes it.
    entries: Vec<Entry>,
    saves: Saves,
    /// Markers that are still to be published, and whose old copies still stand, by what they cover.
    standing: HashMap<String, Files>,
    /// Files and folders that will not reach the store.
    gaps: Vec<Name>,
    /// Senders whose folders another one lists.
    sharers: HashSet<usize>,
    /// The job failed, and the store has not been searched for saves that it would tear.
    may_tear: bool,
}

impl<'a, 's> Chair<'a, 's> {
    pub fn new(crew: Crew<'a, 's>, company: Company) -> Self {
        Self { crew, company }
    }

    /// Uploads what the nodes have in common, and leaves to each what has a URL of its own.
    pub async fn meet(mut self) -> Fallible<()> {
        let (hands, all_answered) = self.crew.hands().await;
        if !all_answered {
            self.company = Company::Reduced;
        }
        let mut by_url = IndexMap::<&str, Vec<Hand>>::new();
        for (hand, url) in hands.iter().filter_map(|hand| Some((hand, hand.offer.url.as_ref()?))) {
            by_url.entry(url).or_default().push(hand.clone());
        }
        let mut nested = NestedUrls::among(by_url.keys().copied());
        for (url, mut hands) in by_url {
            hands.sort_by_key(|hand| hand.offer.precedence);
            nested.note(url, self.upload(&hands, &nested.files_at(url)).await);
            self.crew.ask(hands.iter().map(|hand| (hand, Task::Finish))).await;
        }
        self.crew.adjourn();
        require_folders(&hands)
    }

    /// For a crew of this node's senders alone. `judges` if no meeting has looked for the folder.
    pub async fn act_alone(
        mut self,
        judges: bool,
        url: &str,
        nested: &mut NestedUrls,
    ) -> Fallible<()> {
        let ((hands, _), others) = (self.crew.hands().await, nested.files_at(url));
        nested.note(url, self.upload(&hands, &others).await);
        if self.company.is_apart() && hands.iter().any(|hand| hand.offer.exists) {
            tokio::time::sleep(SECOND_LOOK).await;
            self.upload(&hands, &others).await;
        }
        self.crew.ask(hands.iter().map(|hand| (hand, Task::Finish))).await;
        // Other nodes may have the folder, but a leader without it is most likely a mistake.
        match judges && hands.iter().all(|hand| hand.offer.precedence == 0) {
            true => require_folders(&hands),
            false => Ok(()),
        }
    }

    /// Returns the files. `others` are those that other outputs have put at this URL.
    async fn upload(&mut self, hands: &[Hand], others: &[Entry]) -> Vec<Entry> {
        let mut agenda = self.survey(hands).await;
        agenda.claims.yield_to(others);
        let saves = std::mem::take(&mut agenda.saves.newest_first);
        let one_by_one = hands.iter().map(|hand| hand.offer.one_by_one).min().unwrap_or(0);
        let (in_turn, mut older) = saves.split_at(saves.len().min(SAVES_IN_TURN));
        for save in in_turn.chunks(1) {
            self.batch(&mut agenda, save, one_by_one).await;
        }
        while !older.is_empty() {
            let (mut files, mut bytes) = (0, 0);
            let fitting = older.iter().take_while(|save| {
                files += save.len();
                bytes += save.iter().map(|&path| agenda.entries[path].size).sum::<u64>();
                files <= BATCH_FILES && bytes <= BATCH_BYTES
            });
            let batch;
            (batch, older) = older.split_at(fitting.count().max(1));
            self.batch(&mut agenda, batch, one_by_one.min(1)).await;
        }
        agenda.entries
    }

    async fn survey<'h>(&mut self, hands: &'h [Hand]) -> Agenda<'h> {
        let sharers = self.find_sharers(hands).await;
        let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let terms = Terms {
            company: self.company,
            keeps: self.company != Company::Whole || hands.iter().any(|h| !h.offer.succeeded),
            stamp: now.replace(['-', ':'], ""),
        };
        let list = |place| Task::List { terms: terms.clone(), is_shared: sharers.contains(&place) };
        let replies = self.crew.ask(hands.iter().enumerate().map(|(at, hand)| (hand, list(at))));
        let (mut listings, mut gaps) = (Vec::new(), Vec::new());
        if matches!(terms.company, Company::Reduced | Company::Scattered) {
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
        let claims = Claims::of(listings);
        let entries = Vec::from_iter(claims.paths.iter().map(|copies| copies[0].entry.clone()));
        let saves = Saves::of(&Vec::from_iter(&entries));
        let mut standing = HashMap::<String, Files>::new();
        for (&marker, cover) in &saves.markers {
            standing.entry(cover.clone()).or_default().push(marker);
        }
        let may_tear = terms.keeps && !terms.company.is_apart();
        Agenda { hands, claims, entries, saves, standing, gaps, sharers, may_tear }
    }

    /// The senders that see an earlier one's folder as their own.
    async fn find_sharers(&mut self, hands: &[Hand]) -> HashSet<usize> {
        if hands.len() < 2 {
            return HashSet::new();
        }
        let left = self.crew.ask(hands.iter().map(|hand| (hand, Task::LeaveToken))).await;
        let token = |reply| if let Some(Reply::Token(token)) = reply { token } else { None };
        let tokens = Vec::from_iter(left.into_iter().map(token));
        let earlier = |place: usize| tokens[..place].iter().flatten().cloned().collect();
        let looks = hands.iter().enumerate().map(|(at, hand)| (hand, Task::FindToken(earlier(at))));
        let found = self.crew.ask(looks).await.into_iter().map(token);
        found.enumerate().filter_map(|(place, token)| token.map(|_| place)).collect()
    }

    async fn batch(&mut self, agenda: &mut Agenda<'_>, saves: &[Files], one_by_one: usize) {
        let parcels = self.assign(agenda, saves).await;
        let mut standings = self.examine(agenda, &parcels).await;
        if standings.contains(&Standing::Replaces) && self.protect_older_saves(agenda).await {
            standings = self.examine(agenda, &parcels).await;
        }
        let replaced = parcels.iter().zip(&standings).filter(|(_, s)| **s == Standing::Replaces);
        let outdated = agenda.outdated_markers(replaced.map(|(parcel, _)| parcel));

        let mut due = HashMap::<usize, Vec<&Parcel>>::new();
        for (parcel, standing) in parcels.iter().zip(standings) {
            let is_due = match standing {
                Standing::Needless => false,
                Standing::Unchanged => outdated.contains(&parcel.path),
                Standing::New | Standing::Replaces => true,
            };
            if is_due {
                due.entry(parcel.path).or_default().push(parcel);
            }
        }
        let changed = |save: &Files| save.iter().copied().filter(|p| due.contains_key(p)).collect();
        let changed = Vec::from_iter(saves.iter().map(changed));
        let waves = agenda.saves.waves(&Vec::from_iter(&agenda.entries), &changed, one_by_one);
        let parcels_of =
            |wave: &Files| Vec::from_iter(wave.iter().flat_map(|path| &due[path]).copied());

        // Files that appear in turn still travel together, from all nodes at once.
        let few = waves.iter().filter(|wave| wave.len() <= MOST_SENT_AHEAD).flat_map(parcels_of);
        let mut ahead = agenda.by_hand(few.filter(|parcel| !agenda.is_marker(parcel)), |parcel| {
            agenda.entries[parcel.path].name.clone()
        });
        ahead.values_mut().for_each(|names| names.truncate(MOST_SENT_AHEAD));
        self.tell(agenda.hands, &ahead, Task::SendAhead).await;
        if !outdated.is_empty() {
            // The old save stays whole for as long as it can.
            self.tell(agenda.hands, &ahead, |_| Task::Settle).await;
            let mut markers = BTreeMap::<usize, Vec<Name>>::new();
            for Copy { hand, entry } in outdated.iter().map(|&path| &agenda.claims.paths[path][0]) {
                markers.entry(*hand).or_default().push(entry.name.clone());
            }
            self.tell(agenda.hands, &markers, Task::Withdraw).await;
        }
        for wave in &waves {
            self.publish(agenda, parcels_of(wave)).await;
        }
        for path in saves.iter().flatten() {
            let cover = agenda.saves.markers.get(path);
            let markers = cover.and_then(|cover| agenda.standing.get_mut(cover));
            markers.into_iter().for_each(|markers| markers.retain(|marker| marker != path));
        }
    }

    /// Returns whether any file has just been given another place.
    async fn protect_older_saves(&mut self, agenda: &mut Agenda<'_>) -> bool {
        let Some(first) = agenda.hands.first().filter(|_| agenda.may_tear) else { return false };
        agenda.may_tear = false;
        let task = match self.crew.ask([(first, Task::ListStore)]).await.pop().flatten() {
            Some(Reply::Stored(Some(stored))) => {
                Task::Detour(older_saves::intruders(&agenda.entries, &agenda.saves, &stored))
            }
            _ => Task::ReplaceNothing,
        };
        self.crew.ask(agenda.hands.iter().map(|hand| (hand, task.clone()))).await;
        !matches!(task, Task::Detour(names) if names.is_empty())
    }

    async fn assign(&mut self, agenda: &mut Agenda<'_>, saves: &[Files]) -> Vec<Parcel> {
        let (paths, hands) = (saves.iter().flatten().copied(), agenda.hands);
        let mut doubtful = BTreeMap::<usize, Vec<Name>>::new();
        for copy in paths.clone().flat_map(|path| agenda.claims.doubtful(path)) {
            doubtful.entry(copy.hand).or_default().push(copy.entry.name.clone());
        }
        let mut hashes = HashMap::new();
        for ((&hand, names), reply) in
            doubtful.iter().zip(self.tell(hands, &doubtful, Task::Hash).await)
        {
            if let Some(Reply::Hashes(found)) = reply {
                hashes.extend(
                    names.iter().zip(found).map(|(name, hash)| ((hand, name.clone()), hash)),
                );
            }
        }
        let hash_of = |copy: &Copy| hashes.get(&(copy.hand, copy.entry.name.clone()))?.as_deref();
        let mut parcels = Vec::new();
        for path in paths {
            let placed = agenda.claims.settle(path, hash_of, |hand| &hands[hand].offer.node);
            parcels.extend(placed.into_iter().map(|(hand, to)| Parcel { hand, path, to }));
        }
        parcels
    }

    async fn examine(&mut self, agenda: &Agenda<'_>, parcels: &[Parcel]) -> Vec<Standing> {
        let asked = agenda.by_hand(parcels, |parcel| {
            let mut others = agenda.claims.paths[parcel.path].iter().skip(1);
            Candidate {
                name: agenda.entries[parcel.path].name.clone(),
                to: parcel.to.clone(),
                is_superseded: others.any(|copy| copy.hand == parcel.hand && !copy.entry.is_fresh),
            }
        });
        let replies = self.tell(agenda.hands, &asked, Task::Examine).await;
        let standings = replies.into_iter().map(|reply| match reply {
            Some(Reply::Standings(standings)) => standings.into_iter(),
            _ => Vec::new().into_iter(),
        });
        let mut standings: HashMap<_, _> = asked.keys().zip(standings).collect();
        let next = |parcel: &Parcel| standings.get_mut(&parcel.hand).and_then(Iterator::next);
        parcels.iter().map(next).map(|standing| standing.unwrap_or(Standing::New)).collect()
    }

    async fn publish(&mut self, agenda: &mut Agenda<'_>, parcels: Vec<&Parcel>) {
        let files = agenda.by_hand(parcels, |parcel| {
            (agenda.entries[parcel.path].name.clone(), agenda.lacks_something(parcel.path))
        });
        for (files, reply) in
            files.values().zip(self.tell(agenda.hands, &files, Task::Publish).await)
        {
            match reply {
                Some(Reply::Missed(names)) => agenda.gaps.extend(names),
                _ => agenda.gaps.extend(files.iter().map(|(name, _)| name.clone())),
            }
        }
    }

    async fn tell<T: Clone>(
        &mut self,
        hands: &[Hand],
        lists: &BTreeMap<usize, Vec<T>>,
        task: impl Fn(Vec<T>) -> Task,
    ) -> Vec<Option<Reply>> {
        self.crew.ask(lists.iter().map(|(&hand, list)| (&hands[hand], task(list.clone())))).await
    }
}

impl Agenda<'_> {
    fn by_hand<'p, T>(
        &self,
        parcels: impl IntoIterator<Item = &'p Parcel>,
        describe: impl Fn(&Parcel) -> T,
    ) -> BTreeMap<usize, Vec<T>> {
        let mut lists = BTreeMap::<usize, Vec<T>>::new();
        for parcel in parcels {
            lists.entry(parcel.hand).or_default().push(describe(parcel));
        }
        lists
    }

    fn is_marker(&self, parcel: &Parcel) -> bool {
        self.saves.markers.contains_key(&parcel.path)
    }

    /// The markers whose old copies would vouch for a mix of two saves.
    fn outdated_markers<'p>(
        &mut self,
        replaced: impl Iterator<Item = &'p Parcel>,
    ) -> HashSet<usize> {
        let mut outdated = HashSet::new();
        for parcel in replaced.filter(|parcel| !self.saves.markers.contains_key(&parcel.path)) {
            let ends = parcel.to.match_indices('/').map(|(slash, _)| slash + 1).chain([0]);
            outdated
                .extend(ends.filter_map(|end| self.standing.remove(&parcel.to[..end])).flatten());
        }
        outdated
    }

    /// Whether `path` is a marker, and some of what it vouches for may not be in the store.
    fn lacks_something(&self, path: usize) -> bool {
        let Some(cover) = self.saves.markers.get(&path) else { return false };
        let is_hit = |gap: &Name| {
            gap.is_empty() || gap.starts_with(cover) || cover.starts_with(&format!("{gap}/"))
        };
        // A node that took a lost one's place has that one's part only if it has its disk.
        let marker = &self.entries[path];
        let came_too_late = |(place, hand): (usize, &Hand)| {
            hand.offer.came_at.is_some_and(|came| marker.is_fresh && marker.time < came)
                && !self.sharers.contains(&place)
                && !self
                    .claims
                    .paths
                    .iter()
                    .flatten()
                    .any(|copy| copy.hand == place && copy.entry.name.starts_with(cover))
        };
        self.gaps.iter().any(is_hit) || self.hands.iter().enumerate().any(came_too_late)
    }
}

/// An output that no node has is a misspelt name, more often than not.
fn require_folders(hands: &[Hand]) -> Fallible<()> {
    let mut exists = BTreeMap::<usize, (bool, &Hand)>::new();
    for hand in hands {
        exists.entry(hand.offer.number).or_insert((false, hand)).0 |= hand.offer.exists;
    }
    let missing = exists.values().filter(|(exists, _)| !exists);
    let missing = Vec::from_iter(missing.map(|(_, hand)| format!("`{}`", hand.offer.dir)));
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("nothing was uploaded from {}: no node has it", missing.join(" or "));
    if hands.iter().all(|hand| hand.offer.succeeded) {
        return Err(Error::data(message)
            .hint("give --output the folder that the command writes")
            .into());
    }
    warn!("{message}");
    Ok(())
}
