//! Decides what lies at a path that several objects give. They must agree on it, unless the later
//! is an overlay.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::checkout;
use super::destination::Dest;
use super::manifest::{Entry, Reader, Writer};
use super::overlaps::Overlaps;
use super::plan::Plan;
use super::state::PLAN;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk, shown};
use crate::data::folders::{Folders, same_bytes};
use crate::data::id::Id;

/// Stands for a git checkout, which is no object of the plan.
const CHECKOUT: usize = usize::MAX;
/// The tracked files of the checkouts, by their paths in the outermost destination.
const TRACKED: &str = "tracked";

#[derive(Default)]
pub struct Clashes {
    pub resolved: HashMap<PathBuf, Resolution>,
    /// The sources that replace other files.
    pub overlays: HashSet<Id>,
}

pub struct Resolution {
    pub winner: usize,
    /// What will lie there.
    pub entry: Entry,
    /// The objects that have something else for this path.
    covered: Vec<usize>,
    /// The winner's content lies there already.
    pub is_in_place: bool,
}

/// What one object has for a path.
#[derive(Clone, Copy)]
struct Offer {
    object: usize,
    entry: Entry,
}

impl Clashes {
    pub fn resolve(dest: &Dest, plan: &Plan) -> Fallible<Self> {
        let mut clashes = Self::default();
        if !list_tracked(dest, plan)? && plan.objects.len() < 2 {
            return Ok(clashes);
        }
        let lists = || Ok(vec![dest.state.list(PLAN)?, Reader::open(&plan.work.dir, TRACKED)?]);
        let overlaps = Overlaps::among(lists)?;
        if overlaps.is_empty() {
            return Ok(clashes);
        }
        let mut contested = BTreeMap::<PathBuf, Vec<Offer>>::new();
        for (mut list, owner) in lists()?.into_iter().zip([None, Some(CHECKOUT)]) {
            while let Some((object, entry, path)) = list.next_entry()? {
                let entries = std::iter::once(entry).chain(std::iter::repeat(Entry::Folder(None)));
                let places = path.ancestors().zip(entries).filter(|(path, _)| overlaps.has(path));
                for (path, entry) in places.filter(|_| !entry.is_covered()) {
                    let object = owner.unwrap_or(object);
                    let offers = contested.entry(path.to_owned()).or_default();
                    // Within one archive the later entry has replaced the earlier.
                    offers.pop_if(|earlier| earlier.object == object);
                    offers.push(Offer { object, entry });
                }
            }
        }
        for (path, mut offers) in contested {
            (dest.check)()?;
            offers.retain(|offer| clashes.cover(offer.object, &path).is_none());
            if offers.len() > 1 && offers.iter().any(|offer| plan.is_new(offer.object)) {
                clashes.add(dest, plan, path, offers)?;
            }
        }
        Ok(clashes)
    }

    /// The object whose file replaces this one's `path`, or a folder above it.
    pub fn cover(&self, object: usize, path: &Path) -> Option<usize> {
        if self.resolved.is_empty() {
            return None;
        }
        let mut above = path.ancestors().filter_map(|path| self.resolved.get(path));
        above.find(|it| it.covered.contains(&object)).map(|it| it.winner)
    }

    fn add(&mut self, dest: &Dest, plan: &Plan, path: PathBuf, offers: Vec<Offer>) -> Fallible<()> {
        let found = dest.entry_at(&mut Folders::new(&dest.dir), &path)?;
        // An object that is in place has what lies there now, or else has lost the path.
        let (mut live, mut covered) = (Vec::new(), Vec::new());
        for offer @ Offer { object, entry } in offers {
            match found.filter(|&found| object == CHECKOUT || entry.has_shape_of(found)) {
                _ if plan.is_new(object) => live.push(offer),
                Some(found) if entry.is_v1() => live.push(Offer { object, entry: found }),
                Some(_) => live.push(offer),
                None => covered.push(object),
            }
        }
        let requests = live.iter().filter_map(|offer| plan.item(offer.object));
        let requests: Vec<_> = requests.map(|item| &item.source.request).collect();
        let stays_on_top = |object: usize| {
            let staged = plan.objects.get(object).and_then(|it| dest.record.source(it.source));
            let yields = |staged| requests.iter().all(|it| plan.survey.asked.yields_to(staged, it));
            plan.item(object).is_none() && staged.is_some_and(yields)
        };
        live.sort_by_key(|offer| {
            (stays_on_top(offer.object), plan.objects.get(offer.object).and_then(|it| it.wanted))
        });

        let mut first_equal = 0;
        for (index, (&lower, &upper)) in live.iter().zip(live.iter().skip(1)).enumerate() {
            if agree(dest, plan, &path, lower, upper) {
                continue;
            }
            let is_overlay = plan.item(upper.object).is_some_and(|it| it.source.request.overlay);
            if !is_overlay && !stays_on_top(upper.object) {
                return Err(clash(dest, plan, &path, lower, upper));
            }
            self.overlays.insert(plan.objects[upper.object].source);
            first_equal = index + 1;
        }
        let (lower, equal) = live.split_at(first_equal);
        let Offer { object: winner, entry } = equal[equal.len() - 1];
        // Folders merge.
        let is_lost = |offer: &&Offer| !(offer.entry.is_folder() && entry.is_folder());
        covered.extend(lower.iter().filter(is_lost).map(|offer| offer.object));
        let in_place = equal.iter().find(|offer| !plan.is_new(offer.object));
        let entry = entry.owned(in_place.is_some_and(|offer| offer.entry.is_own()));
        let is_in_place = in_place.is_some();
        self.resolved.insert(path, Resolution { winner, entry, covered, is_in_place });
        Ok(())
    }
}

/// Returns whether there is any checkout.
fn list_tracked(dest: &Dest, plan: &Plan) -> Fallible<bool> {
    let inner = dest.record.sources.values().map(|staged| &staged.under);
    let mut checkouts: HashSet<_> =
        plan.survey.asked.parts.iter().map(|it| &it.under).chain(inner).collect();
    checkouts.retain(|under| dest.has_checkout(under));
    if checkouts.is_empty() {
        return Ok(false);
    }
    let mut list = Writer::new(plan.work.dir.create(TRACKED).writing(&dest.path)?.into_std())?;
    for under in checkouts {
        let mut tracked = checkout::tracked_files(&dest.path.join(under))?;
        while let Some((_, entry, path)) = tracked.next_entry()? {
            list.entry(entry, &under.join(path))?;
        }
    }
    list.finish().map(|_| true)
}

fn agree(dest: &Dest, plan: &Plan, path: &Path, a: Offer, b: Offer) -> bool {
    let open = |offer: Offer| plan.open(&dest.dir, offer.object, path);
    match a.entry {
        _ if !plan.is_new(a.object) && !plan.is_new(b.object) => true,
        Entry::File { .. } => a.entry.has_shape_of(b.entry) && same_bytes(open(a), open(b)),
        _ => a.entry.describes(b.entry),
    }
}

fn clash(dest: &Dest, plan: &Plan, path: &Path, lower: Offer, upper: Offer) -> Fault {
    let mut sources = dest.record.sources.values();
    let checkout = sources.find(|it| it.is_checkout && path.starts_with(&it.under));
    let describe = |Offer { object, entry }| {
        let kind = match entry {
            Entry::Folder(_) => "a folder",
            Entry::Link(_) => "a link",
            _ => "a file",
        };
        let name = match (plan.item(object), plan.objects.get(object)) {
            (Some(item), _) => item.name(),
            (_, Some(other)) => format!("{} (staged earlier)", dest.record.name_of(other.source)),
            (None, None) => checkout.map_or("the git checkout".into(), |it| it.name.clone()),
        };
        format!("{kind} from {name}")
    };
    let source = |offer: Offer| plan.objects.get(offer.object).map(|object| object.source);
    let remedy = match source(lower) == source(upper) {
        true => "put each archive in a folder of its own, or set `unpack` to `never`",
        false if plan.item(lower.object).is_none() => "choose another destination, or empty it",
        false => "give each source a destination of its own",
    };
    let (path, lower, upper) = (shown(&dest.path.join(path)), describe(lower), describe(upper));
    let message = format!("{path} would be both {lower} and {upper}, and they differ");
    let hint =
        format!("{remedy}; to let the later win, give it `overlay: true` (`fetch --overlay`)");
    Error::data(message).hint(hint).into()
}
