//! Finds what a pattern matches, name by name, so that only folders on the way are listed.

use futures::{StreamExt, TryStreamExt, stream};

use super::file_system::{FileSystem, Status};
use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::data::store::glob::Glob;
use crate::data::store::hdfs::faults::is_in_the_way;
use crate::data::store::hdfs::path::{names, with_slash};
use crate::data::store::object::split_key;

const LISTINGS_AT_ONCE: usize = 8;
const MOST_ALTERNATIVES: usize = 10_000;

pub async fn matches(files: &dyn FileSystem, pattern: &str) -> Fallible<Vec<Status>> {
    let mut all = Vec::new();
    for pattern in alternatives(pattern)? {
        let mut found = vec![Status { path: "/".into(), is_folder: true, size: 0, time: 0 }];
        for name in Vec::from_iter(names(&pattern)) {
            let glob = Glob::new(name)?;
            found.retain(|it| it.is_folder);
            let steps = stream::iter(found).map(|folder| step(files, folder, name, glob.as_ref()));
            found = steps.buffered(LISTINGS_AT_ONCE).try_concat().await?;
        }
        all.extend(found);
    }
    all.sort_by(|a, b| a.path.cmp(&b.path));
    all.dedup_by(|a, b| a.path == b.path);
    Ok(all)
}

async fn step(
    files: &dyn FileSystem,
    folder: Status,
    name: &str,
    glob: Option<&Glob>,
) -> Fallible<Vec<Status>> {
    let found = match glob {
        Some(glob) => files.children(&folder.path).await.map(|mut children| {
            children.retain(|child| glob.matches(split_key(&child.path).1));
            children
        }),
        None => files.status(&(with_slash(&folder.path) + name)).await.map(|it| vec![it]),
    };
    match found {
        Err(fault) if fault.is_about_data() || is_in_the_way(&fault) => Ok(Vec::new()),
        found => found,
    }
}

/// Spells out the groups that hold a slash, as in `{a/x,b}`.
fn alternatives(pattern: &str) -> Fallible<Vec<String>> {
    let (mut done, mut left) = (Vec::new(), vec![pattern.to_owned()]);
    while let Some(pattern) = left.pop() {
        match group_with_slash(&pattern).as_deref() {
            Some(marks @ &[open, .., close]) => left.extend(marks.windows(2).map(|ends| {
                [&pattern[..open], &pattern[ends[0] + 1..ends[1]], &pattern[close + 1..]].concat()
            })),
            _ => done.push(pattern),
        }
        if done.len() + left.len() > MOST_ALTERNATIVES {
            let error = Error::settings("the pattern has too many alternatives");
            return Err(error.hint("name a folder that holds them all").into());
        }
    }
    Ok(done)
}

/// Where the first such group has its braces and its own commas.
fn group_with_slash(pattern: &str) -> Option<Vec<usize>> {
    let (mut marks, mut depth, mut chars) = (Vec::new(), 0, pattern.char_indices());
    while let Some((at, c)) = chars.next() {
        match (c, depth) {
            ('\\', _) => drop(chars.next()),
            ('{', 0) => (marks, depth) = (vec![at], 1),
            ('{', _) => depth += 1,
            (',', 1) => marks.push(at),
            ('}', 1) if pattern[marks[0]..at].contains('/') => {
                return Some([marks, vec![at]].concat());
            }
            ('}', 1..) => depth -= 1,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_groups_with_a_slash_are_spelled_out() {
        let mut all = alternatives(r"/{a,b}/{x/{1,2},\,y,{p/q,r}}/*").unwrap();
        all.sort();
        assert_eq!(all, [r"/{a,b}/\,y/*", "/{a,b}/p/q/*", "/{a,b}/r/*", "/{a,b}/x/{1,2}/*"]);
        assert!(alternatives(&"{a/,b}".repeat(40)).is_err());
    }
}
