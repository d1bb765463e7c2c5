//! Choosing files by pattern, on either side of the connection.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet};
use walkdir::{DirEntry, WalkDir};

use super::protocol::Tar;
use crate::base::digest::Digest;
use crate::base::error::{Context, ErrorKind, Result};

/// Patterns over relative paths. `*` stays within one name, and `**` crosses folders.
pub struct Globs {
    set: GlobSet,
    /// How deep a match can lie, so that a search can leave a data set alone.
    depth: usize,
}

impl Globs {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self> {
        let (mut set, mut depth) = (GlobSet::builder(), 0);
        for pattern in patterns {
            let plain = pattern.as_ref().trim_start_matches("./").trim_end_matches('/');
            let glob = GlobBuilder::new(plain).literal_separator(true).build();
            set.add(glob.or_error(ErrorKind::Settings, "bad pattern")?);
            depth =
                depth.max(if plain.contains("**") { usize::MAX } else { plain.split('/').count() });
        }
        Ok(Self { set: set.build().or_error(ErrorKind::Settings, "bad patterns")?, depth })
    }

    pub fn matches(&self, path: &Path) -> bool {
        self.set.is_match(path)
    }

    /// The files that match, and all those inside folders that match.
    pub fn files_in(&self, root: &Path) -> io::Result<Vec<PathBuf>> {
        let is_chosen = |path: &Path| path.ancestors().any(|part| self.matches(part));
        let is_too_deep = |path: &Path| path.components().count() >= self.depth && !is_chosen(path);
        let mut paths = walk(root, is_too_deep)?;
        paths.retain(|path| is_chosen(path) && root.join(path).is_file());
        Ok(paths)
    }
}

/// Every path below `root`, relative to it, each folder before its content. Links are not
/// followed, and trainit's own bookkeeping is left out.
pub fn walk(root: &Path, skip: impl Fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
    let relative = |entry: &DirEntry| entry.path().strip_prefix(root).unwrap_or(root).to_owned();
    let is_ours = |entry: &DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".trainit");
    let is_wanted = |it: &DirEntry| it.depth() == 0 || !(is_ours(it) || skip(&relative(it)));
    let mut paths = Vec::new();
    // With the final slash, `root` itself may be a link.
    for entry in WalkDir::new(root.join("")).into_iter().filter_entry(is_wanted) {
        match entry {
            Ok(entry) => paths.extend((entry.depth() > 0).then(|| relative(&entry))),
            Err(error) if error.path().is_some_and(|path| path.ends_with("lost+found")) => {}
            Err(error) => return Err(error.into()),
        }
    }
    paths.sort();
    Ok(paths)
}

/// The paths that a pattern names, as a shell would find them. One with no `*` names itself.
pub fn expand(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut paths = vec![root.to_owned()];
    for part in Path::new(pattern).components().filter(|part| part.as_os_str() != ".") {
        let text = part.as_os_str().to_string_lossy();
        match Globs::new(&[&text]).ok().filter(|_| text.contains('*')) {
            None => paths.iter_mut().for_each(|path| path.push(part)),
            Some(glob) => {
                let entries = paths.iter().flat_map(fs::read_dir).flatten().flatten();
                let matching = entries.filter(|entry| glob.matches(entry.file_name().as_ref()));
                paths = matching.map(|entry| entry.path()).collect();
            }
        }
    }
    paths.sort();
    paths
}

/// A digest of the names and the content of these files below `root`.
pub fn digest(root: &Path, names: &[PathBuf]) -> io::Result<String> {
    let mut digest = Digest::default();
    for name in names {
        let path = root.join(name);
        // Opening a pipe would wait for ever.
        if !path.is_file() {
            return Err(naming(&path, io::ErrorKind::NotFound.into()));
        }
        digest.add(name.as_os_str().as_encoded_bytes()).add_reader(fs::File::open(path)?)?;
    }
    Ok(digest.finish())
}

pub fn add(tar: &mut Tar, path: &Path, name: &Path) -> io::Result<()> {
    tar.append_path_with_name(path, name).map_err(|error| naming(path, error))
}

fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_follows_no_link_but_its_root() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name);
        for folder in ["a/b/c", "a/.trainit-x/y", "a/skipped/z"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        for link in ["root", "a/loop"] {
            std::os::unix::fs::symlink(at("a"), at(link)).unwrap();
        }
        let found = walk(&at("root"), |path| path == "skipped").unwrap();
        assert_eq!(found, ["b", "b/c", "loop"].map(PathBuf::from));
        assert_eq!(walk(&at("absent"), |_| false).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
