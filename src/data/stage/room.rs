//! Foresees a full disk from the listing. It refuses only what cannot fit, and warns of the rest.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bytesize::ByteSize;
use tracing::warn;

use crate::base::error::Error;
use crate::data::archive::treatment::has_archive_name;
use crate::data::dest::{Volume, Work};
use crate::data::fault::{Fallible, shown};
use crate::data::format::endings::{self, ZIP};
use crate::data::request::Unpack;
use crate::data::share::spooled_bytes;
use crate::data::source::Item;
use crate::data::store::Kind;

/// A file up to this size may lie in its inode.
const LARGEST_INLINE: u64 = 1024;
const USUAL_BLOCK: u64 = 4096;

#[derive(Default)]
struct Need {
    /// Of the files that are copied.
    plain: u64,
    /// Of archives as they are packed, which is seldom more than they unpack to.
    packed: u64,
    /// A remote zip is saved before it is unpacked.
    largest_zip: u64,
}

fn free_bytes(volume: &Volume) -> u64 {
    volume.free.saturating_add(spooled_bytes())
}

/// `missing` is all that `dest` lacks, of all its sources.
pub fn foresee<'a>(
    dest: &Path,
    work: &Work,
    missing: impl Iterator<Item = &'a Item>,
) -> Fallible<()> {
    let Some(volume) = work.volume() else { return Ok(()) };
    let free = free_bytes(&volume);
    let files =
        Vec::from_iter(missing.filter(|it| it.object().kind == Kind::File && it.size() > 0));
    // The exact need takes a look at each file.
    if files.iter().fold(0, |sum: u64, it| sum.saturating_add(in_blocks(it.size(), &volume)))
        <= free
    {
        return Ok(());
    }
    let mut need = Need::default();
    files
        .iter()
        .filter(|item| !work.has(item))
        .try_for_each(|item| need.add(item, work, &volume))?;
    let (least, likely) =
        (need.plain.max(need.largest_zip), need.plain.saturating_add(need.packed));
    let (dest, has) = (shown(dest), ByteSize(free));
    if least > free && volume.is_exact() {
        let least = ByteSize(least);
        let cause = format!(
            "the disk is too small: {dest} needs at least {least} more, and {has} are free"
        );
        let hint = "free space there, or choose a larger volume; \
                    files that are replaced keep their room until all new ones have arrived";
        return Err(Error::infrastructure(cause).hint(hint).into());
    }
    if likely > free {
        warn!("{dest} may not fit: it needs about {} more, and {has} are free", ByteSize(likely));
    }
    Ok(())
}

impl Need {
    fn add(&mut self, item: &Item, work: &Work, volume: &Volume) -> Fallible<()> {
        let local =
            item.source.store.open_local(item.object()).map_err(|it| it.context(item.name()))?;
        let size = in_blocks(item.size(), volume).saturating_sub(work.bytes_held(item));
        let is_unpacked = item.source.request.unpack != Unpack::Never
            && (item.is_joined() || has_archive_name(item));
        if is_unpacked {
            self.packed = self.packed.saturating_add(size);
            if local.is_none() && endings::has(&item.object().name, ZIP) {
                self.largest_zip = self.largest_zip.max(size);
            }
            return Ok(());
        }
        let size = match local {
            Some(file) if volume.may_clone(&file) => 0,
            // Holes stay holes.
            Some(file) => file.metadata().map_or(0, |it| size.min(it.blocks().saturating_mul(512))),
            None => size,
        };
        self.plain = self.plain.saturating_add(size);
        Ok(())
    }
}

fn in_blocks(size: u64, volume: &Volume) -> u64 {
    let block = if size <= LARGEST_INLINE { 1 } else { volume.block.min(USUAL_BLOCK) };
    size.div_ceil(block).saturating_mul(block)
}
