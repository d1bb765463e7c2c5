//! Decides, from a file's content, its name and the setting, whether to unpack it.

use std::path::Path;

use tracing::warn;

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::format::codec::Codec;
use crate::data::format::endings::{self, TAR, ZIP};
use crate::data::format::foreign::Foreign;
use crate::data::format::sniff::Format;
use crate::data::request::Unpack;
use crate::data::source::{Item, parts};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Treatment {
    Tar(Option<Codec>),
    Zip,
    Copy,
}

impl Treatment {
    pub fn of(item: &Item, found: Format) -> Fallible<Self> {
        let insisted = item.source.single && item.source.request.unpack == Unpack::Always;
        let promised = insisted || item.is_joined() || has_archive_name(item);
        let part = parts::Name::of_archive(&item.object().name);
        let is_lone_part = item.source.single && part.is_some();
        let archive = part.as_ref().map_or(&*item.object().name, |part| part.archive());
        let foreign = match found {
            Format::Foreign(kind) => Some(kind),
            Format::Tar(_) | Format::Zip => None,
            Format::Doubtful(_) | Format::Other => Foreign::named(archive),
        };
        if let Some(kind) = foreign {
            return refuse_or_copy(item, archive, kind, promised);
        }
        // A zip is known by its end, and anything may precede it.
        let may_be_zip = endings::has(archive, ZIP) || (insisted && found == Format::Other);
        match found {
            Format::Tar(codec) if codec.is_some() || promised || item.source.unpacks_all() => {
                Ok(Self::Tar(codec))
            }
            Format::Zip if promised || is_lone_part => Ok(Self::Zip),
            _ if is_lone_part && part.is_some_and(|part| part.is_later()) => Err(lone_part()),
            _ if promised && may_be_zip => Ok(Self::Zip),
            Format::Doubtful(codec) if promised => Ok(Self::Tar(codec)),
            Format::Doubtful(codec @ Some(_)) if is_lone_part => Ok(Self::Tar(codec)),
            _ if promised => Err(no_archive()),
            _ => Ok(Self::Copy),
        }
    }
}

/// Whether the name promises an archive of a kind that this source unpacks.
pub fn has_archive_name(item: &Item) -> bool {
    let name = &item.object().name;
    endings::is_compressed_tar(name)
        || (item.source.unpacks_all() && (endings::has(name, TAR) || endings::has(name, ZIP)))
}

/// An error where a tar or zip in its place would have been unpacked.
fn refuse_or_copy(item: &Item, name: &Path, kind: &Foreign, promised: bool) -> Fallible<Treatment> {
    let what = format!("it is {}, which trainit cannot unpack", kind.what);
    let holds_many = kind.is_archiver || (item.source.single && name.extension().is_none());
    if promised || endings::has(name, kind.tar_endings) || (holds_many && item.source.unpacks_all())
    {
        let hint = "repack it as a tar or zip, or copy it as it is with `unpack: never`";
        return Err(Error::data(what).hint(hint).into());
    }
    // Such as `table.csv.lzo`, which stays as `table.csv.gz` does.
    let is_one_file = !kind.is_archiver && endings::has(name, kind.endings);
    if !is_one_file || item.source.single {
        let warning = || warn!("{}: {what}; such files are copied as they are", item.name());
        item.source.packed_warning.call_once(warning);
    }
    Ok(Treatment::Copy)
}

pub fn no_archive() -> Fault {
    Error::data("it is neither a tar nor a zip archive, or is cut short or corrupt")
        .hint("check that it is not an error page; `unpack: never` copies it as it is")
        .into()
}

fn lone_part() -> Fault {
    Error::data("it is only one part of a split archive")
        .hint("name the folder that holds all the parts; `unpack: never` copies it as it is")
        .into()
}

/// Nothing in a listing shows that the last parts are missing: the archive just ends early.
pub fn explain(item: &Item, fault: Fault) -> Fault {
    let is_part = item.is_joined() || parts::Name::of_archive(&item.object().name).is_some();
    match fault {
        Fault::Fatal(error) if is_part && error == Fault::cut_short().into_error() => {
            if item.source.single {
                return lone_part();
            }
            Error::data("the split archive is cut short: its last part is missing or incomplete")
                .hint("upload all its parts; `unpack: never` copies the files as they are")
                .into()
        }
        // The usual advice for a corrupt archive is not enough here.
        Fault::Fatal(error)
            if item.is_joined() && error.hint == Fault::corrupt("").into_error().hint =>
        {
            let hint = "if these files are not the parts of one archive, rename them or set \
                        `unpack: never`; otherwise split and upload it again";
            error.hint(hint).into()
        }
        fault => fault,
    }
}
