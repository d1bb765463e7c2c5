//! Finds the files in a folder that are parts of one archive. Names and sizes suggest a set, and
//! its content decides, since archives that stand alone and plain data are numbered too.

mod name;
mod reader;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt, stream};

use self::name::Digits;
pub use self::name::Name;
pub use self::reader::Reader;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::format::endings::{self, ZIP};
use crate::data::format::foreign::Foreign;
use crate::data::format::sniff::{Format, LONGEST_TAIL, end_record};
use crate::data::format::tar_header::BLOCK;
use crate::data::request::Unpack;
use crate::data::store::{Kind, Object};

const SETS_AT_ONCE: usize = 8;
/// A part may begin as an archive does by chance, but hardly this many in a row.
const MOST_SAMPLES: usize = 8;

/// How many parts each split archive has, by the name of the first. In a listing that has been
/// gathered, the others come straight after that.
#[derive(Default)]
pub struct Sets(HashMap<PathBuf, u32>);

impl Sets {
    pub fn parts_from(&self, first: &Object) -> Option<u32> {
        self.0.get(&first.name).copied().filter(|_| first.kind == Kind::File)
    }

    /// Divides a listing into sets and single objects.
    pub fn units(&self, objects: &[Object]) -> impl Iterator<Item = Range<usize>> {
        let from = |start: usize| {
            Some(start..start + self.parts_from(objects.get(start)?).unwrap_or(1) as usize)
        };
        std::iter::successors(from(0), move |unit| from(unit.end))
    }
}

/// Finds the sets in a sorted listing, and moves the parts of each together.
pub fn gather(objects: &mut Vec<Object>, unpack: Unpack, reader: &Reader) -> Fallible<Sets> {
    if unpack == Unpack::Never {
        return Ok(Sets::default());
    }
    let checks = stream::iter(candidates(objects, unpack)).map(|run| async move {
        Ok::<_, Fault>(run.is_one_archive(reader).await?.then_some(run.indices))
    });
    let found: Vec<_> = reader.session.block_on(checks.buffered(SETS_AT_ONCE).try_collect())?;
    let (mut sets, mut places) = (Sets::default(), HashMap::new());
    for indices in found.into_iter().flatten() {
        if indices.iter().any(|index| places.contains_key(index)) {
            continue;
        }
        sets.0.insert(objects[indices[0]].name.clone(), indices.len() as u32);
        places.extend(indices.iter().enumerate().map(|(nth, &index)| (index, (indices[0], nth))));
    }
    if !places.is_empty() {
        let mut numbered: Vec<_> = objects.drain(..).enumerate().collect();
        numbered.sort_by_key(|(index, _)| places.get(index).copied().unwrap_or((*index, 0)));
        objects.extend(numbered.into_iter().map(|(_, object)| object));
    }
    Ok(sets)
}

/// Files whose names count up.
struct Run<'a> {
    digits: Digits,
    names: Vec<Name<'a>>,
    objects: Vec<&'a Object>,
    indices: Vec<usize>,
}

/// The runs that are worth a look inside.
fn candidates(objects: &[Object], unpack: Unpack) -> Vec<Run<'_>> {
    let names = || {
        let files = objects.iter().enumerate();
        let files = files.filter(|(_, object)| object.kind == Kind::File && object.size.is_some());
        files.flat_map(|(index, Object { name, .. })| {
            let is_unpacked = unpack == Unpack::Always || endings::is_compressed_tar(name);
            let names =
                [Name::parse(name), is_unpacked.then(|| Name::before_ending(name)).flatten()];
            names.into_iter().flatten().map(move |name| (name, index))
        })
    };
    // Nearly any name can be read as having a counter, so only these start a group.
    let starts = names()
        .filter(|(name, _)| (name.names_archive() && name.is_padded()) || name.may_be_first());
    let mut groups: BTreeMap<_, _> = starts.map(|(name, _)| (name.pattern, Vec::new())).collect();
    if !groups.is_empty() {
        for (name, index) in names() {
            groups.entry(name.pattern).and_modify(|group| group.push((name, index)));
        }
    }
    let runs = groups.into_values().flat_map(Digits::runs).map(|(digits, members)| {
        let (names, indices): (_, Vec<usize>) = members.into_iter().unzip();
        let objects = indices.iter().map(|&index| &objects[index]).collect();
        Run { digits, names, objects, indices }
    });
    runs.filter(Run::is_candidate).collect()
}

impl Run<'_> {
    fn is_candidate(&self) -> bool {
        match self.names[..] {
            [] => false,
            [only] => only.names_archive() && only.is_padded(),
            [first, ..] => first.names_archive() || (first.may_be_first() && self.is_cut_evenly()),
        }
    }

    /// Whether the sizes are as `split -b` or `split -n` leaves them.
    fn is_cut_evenly(&self) -> bool {
        let sizes: Vec<_> = self.objects.iter().filter_map(|object| object.size).collect();
        let [first, ref middle @ .., last] = sizes[..] else { return false };
        let is_round = first.is_multiple_of(1000) || first.is_multiple_of(1024);
        first >= BLOCK as u64
            && middle.iter().all(|size| size.abs_diff(first) <= 1)
            && last < first.saturating_add(sizes.len() as u64)
            && (is_round || !middle.is_empty() || last.abs_diff(first) <= 1)
    }

    /// Fails if it is one archive, but not all of it.
    async fn is_one_archive(&self, reader: &Reader<'_>) -> Fallible<bool> {
        let (first, is_named) = (self.names[0], self.names[0].names_archive());
        let (format, head) = reader.head(&self.objects).await?;
        let starts_archive = match format {
            Format::Tar(_) => true,
            Format::Zip => endings::has(first.archive(), ZIP),
            Format::Foreign(_) => Foreign::named(first.archive()).is_some(),
            Format::Doubtful(_) | Format::Other if !is_named => false,
            Format::Doubtful(Some(_)) if first.may_be_first() => true,
            _ if first.is_later() && first.is_padded() => return Err(self.lacks_first()),
            _ => endings::has(first.archive(), ZIP) && self.ends_zip(reader).await?,
        };
        if !starts_archive || self.stand_alone(format, reader).await? {
            return Ok(false);
        }
        if !first.may_be_first() || (format == Format::Tar(None) && self.may_lack_first(&head)) {
            return Err(self.lacks_first());
        }
        let mut pairs = self.names.iter().zip(&self.names[1..]);
        match pairs.find(|(before, name)| !self.digits.follows(before.counter, name.counter)) {
            Some((before, _)) => Err(self.lacks(&self.digits.next(before.counter)).into()),
            None => Ok(true),
        }
    }

    /// Whether each file is an archive of its own.
    async fn stand_alone(&self, format: Format, reader: &Reader<'_>) -> Fallible<bool> {
        let (first, later) = (self.objects[0], &self.objects[1..]);
        match format {
            _ if !later.is_empty() => {}
            // It is unpacked anyway, and says so if it is cut short.
            Format::Tar(Some(_)) => return Ok(true),
            // What is smaller than one part still gets the first number.
            _ if self.names[0].may_be_first() && self.names[0].counter != "01" => return Ok(false),
            _ => {}
        }
        for object in later.iter().filter(|object| object.size != Some(0)).take(MOST_SAMPLES) {
            if matches!(reader.head(&[object]).await?.0, Format::Doubtful(_) | Format::Other) {
                return Ok(false);
            }
        }
        // `split` cuts a plain tar between blocks, and so often right before a header.
        Ok(match format {
            Format::Tar(None) => reader.tail(first, 2 * BLOCK as u64).await? == [0; 2 * BLOCK],
            Format::Zip => end_record(&reader.tail(first, LONGEST_TAIL).await?).is_some(),
            _ => true,
        })
    }

    /// Whether these are the parts of a zip that has something before its first entry.
    async fn ends_zip(&self, reader: &Reader<'_>) -> Fallible<bool> {
        let last = self.objects[self.objects.len() - 1];
        Ok(end_record(&reader.tail(last, LONGEST_TAIL).await?).is_some())
    }

    /// What is left of a plain tar without its part `00` may look whole. Few count from `01`, so
    /// that is believed only of a tar that starts as most do, with a folder.
    fn may_lack_first(&self, head: &[u8]) -> bool {
        let header = head.first_chunk::<BLOCK>().map(|block| tar::Header::from_byte_slice(block));
        self.names[0].counter == "01" && !header.is_some_and(|header| header.entry_type().is_dir())
    }

    fn lacks_first(&self) -> Fault {
        let first = self.names[0];
        let error = self.lacks(&self.digits.first(first.counter.len()));
        match first.may_be_first() {
            true => error.hint(
                "upload it, or if the parts count from 1, add it as an empty file; \
                 `unpack: never` copies the files as they are",
            ),
            false => error,
        }
        .into()
    }

    fn lacks(&self, counter: &str) -> Error {
        let missing = shown(Path::new(&self.names[0].with_counter(counter)));
        let present = shown(&self.objects[0].name);
        Error::data(format!(
            "{present} is a part of a split archive, and its part {missing} is missing"
        ))
        .hint("upload that part; `unpack: never` copies the files as they are")
    }
}
