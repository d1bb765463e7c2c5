//! The files that Hadoop and Spark leave beside their output, and that are not data.

use std::path::Path;

use tracing::warn;

use crate::base::error::Error;
use crate::data::fault::{Fallible, shown};
use crate::data::store::{Kind, Object};

/// A task's output before it is committed, or a copy under way.
fn is_half_written(path: &Path) -> bool {
    path.iter().map(|name| name.as_encoded_bytes()).any(|name| {
        name == b"_temporary"
            || name.starts_with(b".spark-staging-")
            || name.starts_with(b".hive-staging")
            || name.strip_suffix(b".crc").unwrap_or(name).ends_with(b"._COPYING_")
    })
}

/// Says something about the data, and is staged with it.
fn is_marker(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    matches!(name, b"_SUCCESS" | b"_metadata" | b"_common_metadata")
        || name.ends_with(b".crc")
        || name.starts_with(b"_started_")
        || name.starts_with(b"_committed_")
}

pub fn is_data(object: &Object) -> bool {
    object.kind != Kind::Folder && !is_marker(&object.name) && !is_half_written(&object.name)
}

pub fn require_data(objects: &[Object]) -> Fallible<()> {
    if objects.iter().any(is_data) {
        return Ok(());
    }
    let error = match objects.iter().find(|object| object.kind != Kind::Folder) {
        None => Error::data("there are no files there").hint("check the path"),
        Some(file) => Error::data(format!(
            "there are no files with data there, only markers or half-written ones such as {}",
            shown(&file.name)
        ))
        .hint("check the path, and that the job which writes it has finished and had output"),
    };
    Err(error.into())
}

pub fn leave_out_half_written(objects: &mut Vec<Object>, source: &str) {
    let left_out = objects.extract_if(.., |object| is_half_written(&object.name));
    let mut files = left_out.filter(|object| object.kind != Kind::Folder);
    if let Some(first) = files.next() {
        let others = match files.count() {
            0 => String::new(),
            count => format!(", and {count} more"),
        };
        warn!(
            "{source}: left out the half-written {}{others}; \
             if something still writes there, the data is not complete",
            shown(&first.name)
        );
    }
}
