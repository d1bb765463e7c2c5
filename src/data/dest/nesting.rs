//! Destinations inside each other share the books of the outermost.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::books::{Books, is_writable, same_volume};
use crate::data::source::Id;

/// The destination that `dest` is staged as a part of, and where it lies in that one. It is the
/// outermost of the `company`, or one that it was staged with before. All paths are canonical.
pub fn root_of(dest: &Path, company: &[PathBuf]) -> (PathBuf, PathBuf) {
    let mut root = dest;
    for outer in dest.ancestors().skip(1) {
        let below = |inner: &Path| inner.strip_prefix(outer).unwrap_or(inner).to_owned();
        let is_listed = || {
            let record = Books::of(outer).ok().and_then(|books| books.record().ok());
            let mut origins = record.into_iter().flat_map(|record| record.origins.into_values());
            origins.any(|origin| origin.under == below(dest) || origin.under == below(root))
        };
        let is_company = company.iter().any(|other| other == outer) && is_writable(outer);
        // The record is JSON, which holds no other names.
        if (is_company || is_listed()) && below(dest).to_str().is_some() && same_volume(dest, outer)
        {
            root = outer;
        }
    }
    (root.to_owned(), dest.strip_prefix(root).unwrap_or(dest).to_owned())
}

/// The id, in an outer destination, of a source or object that is staged to `under`.
pub fn nested(id: Id, under: &Path) -> Id {
    under.iter().rev().fold(id, |id, name| Id::of([&id.0.to_le_bytes(), name.as_bytes()]))
}
