//! Decides what lies at a path that several objects give. They must agree on it, unless the later
//! is an overlay.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::Dest;
use super::aside::same_bytes;
use super::books::PLAN;
use super::checkout;
use super::manifest::{Entry, Reader};
use super::overlaps::Overlaps;
use super::plan::Plan;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk, shown};
use crate::data::folders::Folders;
use crate::data::id::Id;
use crate::data::transfer::session::Session;

/// Stands for a git checkout, which is no object of the plan.
const CHECKOUT: usize = usize::MAX;
/// The tracked files of the checkouts, by their paths in the outermost destination.
const TRACKED: &str = "tracked";

#[derive(Default)]
pub struct Verdict {
    pub rulings: HashMap<PathBuf, Ruling>,
    /// The sources that replace other files.
    pub overlays: HashSet<Id>,
}

pub struct Ruling {
    pub winner: usize,
    /// What will lie there.
    pub entry: Entry,
    /// The objects that have something else for this path.
    pub covered: Vec<usize>,
    /// The winner's content lies there already.
    pub is_in_place: bool,
}

impl Verdict {
    /// The object whose file replaces this one's `path`, or a folder above it.
    pub fn cover(&self, object: usize, path: &Path) -> Option<usize> {
        if self.rulings.is_empty() {
            return None;
        }
        let mut rulings = path.ancestors().filter_map(|path| self.rulings.get(path));
        rulings.find(|ruling| ruling.covered.contains(&object)).map(|ruling| ruling.winner)
    }
}

/// What one object has for a path.
#[derive(Clone, Copy)]
struct Offer {
    object: usize,
    entry: Entry,
}

impl Dest {
    pub(super) fn settle_clashes(&self, session: &Session, plan: &Plan) -> Fallible<Verdict> {
        let mut verdict = Verdict::default();
        let has_checkout = self.list_tracked(plan)?;
        if plan.objects.len() < 2 && !has_checkout {
            return Ok(verdict);
        }
        let lists = || Ok(vec![self.books.list(PLAN)?, Reader::open(&plan.work.dir, TRACKED)?]);
        let overlaps = Overlaps::among(lists)?;
        if overlaps.is_empty() {
            return Ok(verdict);
        }
        let mut contested = BTreeMap::<PathBuf, Vec<Offer>>::new();
        for (mut list, owner) in lists()?.into_iter().zip([None, Some(CHECKOUT)]) {
            while let Some((object, entry, path)) = list.next_entry()? {
                let entries = std::iter::once(entry).chain(std::iter::repeat(Entry::Folder(None)));
                let places = path.ancestors().zip(entries).filter(|(path, _)| overlaps.has(path));
                for (path, entry) in places.filter(|_| !matches!(entry, Entry::Covered { .. })) {
                    let object = owner.unwrap_or(object);
                    let offers = contested.entry(path.to_owned()).or_default();
                    // Within one archive the later entry has replaced the earlier.
                    offers.pop_if(|earlier| earlier.object == object);
                    offers.push(Offer { object, entry });
                }
            }
        }
        for (path, mut offers) in contested {
            session.check()?;
            offers.retain(|offer| verdict.cover(offer.object, &path).is_none());
            if offers.len() > 1 && offers.iter().any(|offer| plan.is_new(offer.object)) {
                let ruling = self.rule(plan, &path, offers, &mut verdict.overlays)?;
                verdict.rulings.insert(path, ruling);
            }
        }
        Ok(verdict)
    }

    fn list_tracked(&self, plan: &Plan) -> Fallible<bool> {
        let parts = plan.asked.parts.iter().map(|part| part.under.as_path());
        let inner = self.record.origins.values().map(|origin| origin.under.as_path());
        let folders = parts.chain(inner).collect::<HashSet<_>>().into_iter();
        let checkouts: Vec<_> =
            folders.filter(|at| checkout::is_ours(&self.path.join(at))).collect();
        if checkouts.is_empty() {
            return Ok(false);
        }
        let file = plan.work.dir.create(TRACKED).writing(&self.path)?;
        let mut list = super::manifest::Writer::new(file.into_std())?;
        for under in checkouts {
            let mut tracked = checkout::tracked_files(&self.path.join(under))?;
            while let Some((_, entry, path)) = tracked.next_entry()? {
                list.entry(entry, &under.join(path))?;
            }
        }
        list.finish().map(|_| true)
    }

    fn rule(
        &self,
        plan: &Plan,
        path: &Path,
        offers: Vec<Offer>,
        overlays: &mut HashSet<Id>,
    ) -> Fallible<Ruling> {
        let found = Entry::at(&mut Folders::new(&self.dir), path).reading(self.path.join(path))?;
        // An object that is in place has what lies there now, or else has lost the path.
        let (mut live, mut covered) = (Vec::new(), Vec::new());
        for Offer { object, entry } in offers {
            match found.filter(|&found| object == CHECKOUT || entry.has_shape_of(found)) {
                _ if plan.is_new(object) => live.push(Offer { object, entry }),
                Some(found) => {
                    let entry = if entry.is_vague() { found } else { entry };
                    live.push(Offer { object, entry });
                }
                None => covered.push(object),
            }
        }
        let requests = live.iter().filter_map(|offer| plan.item(offer.object));
        let requests: Vec<_> = requests.map(|item| &item.source.request).collect();
        let stays_on_top = |object: usize| {
            let origin = plan.objects.get(object).and_then(|it| self.record.origin(it.source));
            let yields = |origin| requests.iter().all(|it| plan.asked.yields_to(origin, it));
            plan.item(object).is_none() && origin.is_some_and(yields)
        };
        live.sort_by_key(|offer| {
            (stays_on_top(offer.object), plan.objects.get(offer.object).and_then(|it| it.wanted))
        });

        let mut first_equal = 0;
        for (index, pair) in live.windows(2).enumerate() {
            let (lower, upper) = (pair[0], pair[1]);
            if self.agree(plan, path, lower, upper) {
                continue;
            }
            let is_overlay = plan.item(upper.object).is_some_and(|it| it.source.request.overlay);
            if !is_overlay && !stays_on_top(upper.object) {
                return Err(self.clash(plan, path, lower, upper));
            }
            overlays.insert(plan.objects[upper.object].source);
            first_equal = index + 1;
        }
        let (lower, equal) = live.split_at(first_equal);
        let winner = equal[equal.len() - 1];
        // Folders merge.
        let is_lost = |offer: &&Offer| !(offer.entry.is_folder() && winner.entry.is_folder());
        covered.extend(lower.iter().filter(is_lost).map(|offer| offer.object));
        let in_place = equal.iter().find(|offer| !plan.is_new(offer.object));
        let is_own = in_place.is_some_and(|offer| offer.entry.is_own());
        let entry = winner.entry.owned(is_own);
        Ok(Ruling { winner: winner.object, entry, covered, is_in_place: in_place.is_some() })
    }

    fn agree(&self, plan: &Plan, path: &Path, a: Offer, b: Offer) -> bool {
        let open = |offer: Offer| plan.open(&self.dir, offer.object, path);
        match (a.entry, b.entry) {
            _ if !plan.is_new(a.object) && !plan.is_new(b.object) => true,
            (Entry::File { .. }, _) => {
                a.entry.has_shape_of(b.entry) && same_bytes(open(a), open(b))
            }
            _ => a.entry.describes(b.entry),
        }
    }

    fn clash(&self, plan: &Plan, path: &Path, lower: Offer, upper: Offer) -> Fault {
        let describe = |Offer { object, entry }| {
            let kind = match entry {
                Entry::Folder(_) => "a folder",
                Entry::Link(_) => "a link",
                _ => "a file",
            };
            let name = match (plan.item(object), plan.objects.get(object)) {
                (Some(item), _) => item.name(),
                (_, Some(other)) => {
                    format!("{} (staged earlier)", self.record.name_of(other.source))
                }
                (None, None) => self.name_of_checkout(path),
            };
            format!("{kind} from {name}")
        };
        let source = |offer: Offer| plan.objects.get(offer.object).map(|object| object.source);
        let remedy = match source(lower) == source(upper) {
            true => "put each archive in a folder of its own, or set `unpack` to `never`",
            false if plan.item(lower.object).is_none() => "choose another destination, or empty it",
            false => "give each source a destination of its own",
        };
        let (path, lower, upper) = (shown(&self.path.join(path)), describe(lower), describe(upper));
        Error::data(format!("{path} would be both {lower} and {upper}, and they differ"))
            .hint(format!(
                "{remedy}; to let the later win, give it `overlay: true` (`fetch --overlay`)"
            ))
            .into()
    }

    fn name_of_checkout(&self, path: &Path) -> String {
        let mut origins = self.record.origins.values();
        let checkout = origins.find(|it| it.is_checkout && path.starts_with(&it.under));
        checkout.map_or("the git checkout".into(), |origin| origin.name.clone())
    }
}
