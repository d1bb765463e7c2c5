//! Brings a source's objects into the work folder, each by the way that suits it.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::ranges::Downloader;
use crate::data::archive::treatment::{self, Treatment, has_archive_name};
use crate::data::archive::{self, Share};
use crate::data::dest::{Purpose, Work};
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::request::Unpack;
use crate::data::source::Item;
use crate::data::source::input::Input;
use crate::data::store::transfer::Readable;
use crate::data::transfer::Session;

/// What all archives together may read ahead of their decompressors.
const READ_AHEAD: u64 = 80 << 20;
/// More would not fit the memory budget, nor find the bandwidth.
const MOST_ARCHIVES: usize = 16;
/// Above this a plain file or a zip is worth starting again in parallel ranges.
const LARGE: u64 = 16 << 20;
/// Up to this, an encoded file takes longer to ask for than to decode.
const SMALL: u64 = 1 << 20;

/// Downloads files of one source.
pub fn run(session: &Session, work: &Arc<Work>, items: Vec<Item>) -> Fallible<()> {
    let Some(first) = items.first() else { return Ok(()) };
    let downloader = &Downloader::new(work, &first.source);
    let (plain, mut ordered): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| {
        let likely_archive = item.source.request.unpack != Unpack::Never
            && (item.source.single || item.is_joined() || has_archive_name(item));
        in_any_order(item) && !likely_archive
    });
    let is_small_file = |item: &Item| item.comes_in_order() && item.size() <= SMALL;
    let (small, others): (Vec<_>, Vec<_>) =
        downloader.files(session, plain)?.into_iter().partition(is_small_file);
    ordered.extend(others);
    // These wait for the store, not for a core.
    let share = Share { cores: 1, peers: MOST_ARCHIVES };
    let each =
        |session: &Session, (): &mut (), item: &Item| in_order(session, downloader, item, share);
    let threads = small.first().map_or(1, |item| item.source.limits.connections);
    session.for_each(&small, threads.min(MOST_ARCHIVES), || Ok(()), each)?;
    // The largest start first, so that none of them is left to run alone at the end.
    ordered.sort_by_key(|item| Reverse(item.size()));
    let threads = session.cores.clamp(2, MOST_ARCHIVES).min(ordered.len()).max(1);
    let total = ordered.iter().fold(1, |sum: u64, item| sum.saturating_add(item.size()));
    let each = |session: &Session, (): &mut (), item: &Item| {
        // An archive that is most of the work gets most of the cores.
        let by_size = (session.cores as f64 * item.size() as f64 / total as f64).round() as usize;
        let share = Share { cores: by_size.max(session.cores / threads), peers: threads };
        in_order(session, downloader, item, share)
    };
    session.for_each(&ordered, threads, || Ok(()), each)
}

fn in_any_order(item: &Item) -> bool {
    // Checksums are checked on that way, which takes such a file in one piece if it must.
    item.checksum().is_some() || (item.object().ranged && !item.comes_in_order())
}

fn in_order(session: &Session, downloader: &Downloader, item: &Item, share: Share) -> Fallible<()> {
    let work = &downloader.work;
    let named = |fault: Fault| fault.context(item.name());
    let confirm = || session.block_on(item.confirm());
    match read(session, downloader, item, share) {
        Ok(Arrived::File(file)) => {
            confirm().and_then(|()| work.finish_file(item, &file)).map_err(named)
        }
        Ok(Arrived::Tree) => confirm().and_then(|()| work.finish_tree(item)).map_err(named),
        // What looks corrupt may only have been replaced in mid-transfer.
        Err(fault) if fault.is_about_data() => match confirm() {
            Err(Fault::Changed) => Err(Fault::Changed),
            _ => Err(named(treatment::explain(item, fault))),
        },
        Err(fault) => Err(named(fault)),
    }
}

enum Arrived {
    File(Arc<File>),
    Tree,
}

fn read(
    session: &Session,
    downloader: &Downloader,
    item: &Item,
    share: Share,
) -> Fallible<Arrived> {
    let (work, object, name) = (&downloader.work, item.object(), &item.object().name);
    let local = item.source.store.open_local(object)?;
    let reader = local.as_ref().map(File::try_clone).transpose().reading(name)?;
    let mut input = Input::open(session, item, reader, READ_AHEAD / share.peers as u64);
    let seekable = local.filter(|_| object.size.is_some() && !item.is_joined());
    let treatment = match item.source.request.unpack {
        Unpack::Never => Treatment::Copy,
        _ => Treatment::of(item, input.sniff()?)?,
    };
    if let Some(file) = seekable.as_ref().filter(|_| treatment == Treatment::Copy) {
        work.refuse_to_replace(item, file)?;
    }
    let is_better_in_ranges = in_any_order(item) && item.size() > LARGE && !item.is_joined();
    match (treatment, seekable) {
        (Treatment::Tar(codec), _) => {
            archive::unpack_tar(session, work, item, share, codec, &mut input)?;
            input.finish()?;
            Ok(Arrived::Tree)
        }
        // A zip's index is at its end, so it must be at hand as a whole.
        (Treatment::Zip, None) if is_better_in_ranges => {
            input.abandon();
            let file = downloader.known(session, item, Purpose::Zip)?;
            let unpacked = archive::unpack_zip(session, work, item, share, &file);
            if !matches!(unpacked, Err(Fault::Cancelled)) {
                work.remove_zip(item);
            }
            unpacked.map(|()| Arrived::Tree)
        }
        (Treatment::Zip, seekable) => {
            let file = match seekable {
                Some(file) => input.finish().map(|()| file)?,
                None => copy(work, item, input, work.scratch_file()?)?,
            };
            archive::unpack_zip(session, work, item, share, &file)?;
            Ok(Arrived::Tree)
        }
        (_, Some(file)) if item.checks().is_empty() && item.size() > LARGE => {
            input.abandon();
            copy_in_kernel(session, work, item, file).map(Arc::new).map(Arrived::File)
        }
        _ if is_better_in_ranges => {
            input.abandon();
            downloader.known(session, item, Purpose::File).map(Arrived::File)
        }
        _ => copy(work, item, input, work.create_file(item)?).map(Arc::new).map(Arrived::File),
    }
}

fn copy(work: &Work, item: &Item, mut input: Input, mut file: File) -> Fallible<File> {
    let mut length = 0;
    while let Some(bytes) = input.next_chunk()? {
        file.write_all(&bytes).writing(&item.object().name)?;
        work.options.wrote(&file, length..length + bytes.len() as u64);
        length += bytes.len() as u64;
    }
    input.finish()?;
    Ok(file)
}

/// Shares the blocks where the file system can, and leaves holes as they are.
fn copy_in_kernel(session: &Session, work: &Work, item: &Item, mut from: File) -> Fallible<File> {
    let (mut file, name) = (work.create_file(item)?, &item.object().name);
    let mut offset = 0;
    loop {
        session.check()?;
        let start = match lseek(&from, offset as i64, Whence::SeekData) {
            Ok(start) => start as u64,
            Err(Errno::ENXIO) => break,
            // The file system knows nothing of holes.
            Err(_) => offset,
        };
        let hole = lseek(&from, start as i64, Whence::SeekHole).ok().map(|hole| hole as u64);
        let end = hole.filter(|&hole| hole > start).unwrap_or(u64::MAX);
        session.progress.add(start.saturating_sub(offset));
        offset = start;
        from.seek(SeekFrom::Start(start)).reading(name)?;
        file.seek(SeekFrom::Start(start)).writing(name)?;
        while offset < end {
            session.check()?;
            let mut step = (&from).take(LARGE.min(end - offset));
            let copied = std::io::copy(&mut step, &mut file).writing(name)?;
            if copied == 0 {
                return Ok(file);
            }
            work.options.wrote(&file, offset..offset + copied);
            session.progress.add(copied);
            offset += copied;
        }
    }
    if offset < item.size() {
        file.set_len(item.size()).writing(name)?;
        session.progress.add(item.size() - offset);
    }
    Ok(file)
}
