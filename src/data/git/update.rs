//! Brings a checkout to the commit that a ref names, without losing the user's work.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::command::{Git, paths};
use super::record::CheckoutRecord;
use crate::base::error::Error;
use crate::data::dest::manifest::Entry;
use crate::data::dest::{self, Dest, Part, SetAside, checkout, in_use};
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::id::Id;

/// git itself knows what a tracked file should hold.
const TRACKED: Entry = Entry::File { size: 0, time: None, own: false };
/// This many of the longest names fit on a command line.
const NAMES_AT_ONCE: usize = 256;

/// Returns the commit.
pub fn run(
    git: &Git,
    dest: &Dest,
    part: &Part,
    reference: Option<&str>,
    record: &mut CheckoutRecord,
) -> Fallible<String> {
    let is_in_use = dest.is_in_use(part.id);
    configure(git)?;
    let (commit, branch) = fetch(git, reference)?;
    let (head, unfinished) = (git.resolve("HEAD")?, record.switching);
    let changes = unfinished || head.as_ref() != Some(&commit);
    if changes && is_in_use {
        return Err(in_use(format_args!("the checkout in {}", git.folder.display())));
    }
    if let Some(head) = head.as_ref().filter(|_| !unfinished && head != record.commit) {
        refuse_to_abandon(git, head, &commit, "")?;
    }
    if let Some(branch) = &branch {
        // The branch is reset below, even if it is not the one that is checked out.
        if let Some(tip) = git.resolve(&format!("refs/heads/{branch}"))?
            && Some(&tip) != record.commit.as_ref()
            && !record.tips.contains(&(branch.clone(), tip.clone()))
        {
            refuse_to_abandon(git, &tip, &commit, &format!(" on {branch}"))?;
        }
        record.tips.insert((branch.clone(), commit.clone()));
    }
    if changes {
        if !unfinished {
            clear_the_way(git, dest, &part.under, &commit)?;
            // The dry run refuses to overwrite edits. After it, a later run may force the switch.
            git.run(&["update-index", "-q", "--refresh"]).ok();
            let mut trees = vec!["read-tree", "--dry-run", "-m", "-u"];
            trees.extend(head.as_deref().into_iter().chain([commit.as_str()]));
            git.run(&trees)?;
        }
        record.switching = true;
        record.save(&git.folder, dest.flush)?;
    }
    let mut checkout = vec!["checkout", "--progress"];
    checkout.extend(unfinished.then_some("--force"));
    checkout.extend(branch.as_deref().map_or(vec!["--detach"], |branch| vec!["-B", branch]));
    checkout.push(&commit);
    if let Err(fault) = git.run(&checkout) {
        record.switching = unfinished || matches!(fault, Fault::Cancelled);
        return Err(fault);
    }
    if let Some(branch) = &branch {
        record.tips.retain(|(name, tip)| name != branch || *tip == commit);
        git.run(&["config", &format!("branch.{branch}.remote"), "origin"])?;
        git.run(&["config", &format!("branch.{branch}.merge"), &format!("refs/heads/{branch}")])?;
    }
    (record.commit, record.switching) = (Some(commit.clone()), false);
    let update = || git.run(&["submodule", "update", "--init", "--recursive", "--progress"]);
    let submodules = git.folder.join(".gitmodules").exists().then(update).transpose();
    if restore_missing(git)? || changes {
        record.copy = Some(Id::random().to_string());
    }
    list_files(git, dest.flush)?;
    if changes && dest.flush {
        dest.flush_all()?;
    }
    submodules.map(|_| commit)
}

fn configure(git: &Git) -> Fallible<()> {
    git.run(&["init", "--quiet"])?;
    git.run(&["config", "remote.origin.url", &git.public_url()])?;
    git.run(&["config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*"])?;
    let exclude = git.folder.join(".git/info/exclude");
    let patterns = fs::read_to_string(&exclude).unwrap_or_default();
    if !patterns.lines().any(|line| line == ".trainit-*") {
        fs::create_dir_all(git.folder.join(".git/info")).writing(&exclude)?;
        fs::write(&exclude, patterns + "\n.trainit-*\n").writing(&exclude)?;
    }
    Ok(())
}

/// The commit that the ref names, and the branch, if it is one.
fn fetch(git: &Git, reference: Option<&str>) -> Fallible<(String, Option<String>)> {
    const FETCH: &[&str] = &["fetch", "--progress", "--no-recurse-submodules"];
    git.run(&[FETCH, &["--force", "--prune", "--tags", "origin"]].concat())?;
    let name = reference.map_or_else(|| default_branch(git), |name| Ok(name.into()))?;
    if name != "HEAD"
        && let Some(commit) = git.resolve(&format!("refs/remotes/origin/{name}"))?
    {
        return Ok((commit, Some(name)));
    }
    let is_hash = name.len() >= 7 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut commit = if is_hash { git.resolve(&name)? } else { None };
    if commit.is_none() {
        // A tag that is here may be an earlier source's. Other refs and commits may not be here.
        git.run(&[FETCH, &["origin", &name]].concat())?;
        commit = git.resolve("FETCH_HEAD")?;
    }
    Ok((commit.ok_or_else(|| Fault::data(format!("`{name}` names no commit")))?, None))
}

fn default_branch(git: &Git) -> Fallible<String> {
    let head = git.run(&["ls-remote", "--symref", "origin", "HEAD"])?;
    let head = String::from_utf8_lossy(&head);
    let branch = head.strip_prefix("ref: refs/heads/").and_then(|rest| rest.split('\t').next());
    Ok(branch.unwrap_or("HEAD").into())
}

fn refuse_to_abandon(git: &Git, tip: &str, next: &str, place: &str) -> Fallible<()> {
    if git.run(&["rev-list", "-n1", tip, "--not", next, "--remotes", "--tags"])?.is_empty() {
        return Ok(());
    }
    let message = format!("{} has commits of its own{place}", git.folder.display());
    Err(Error::settings(message).hint("push them, or reset the checkout").into())
}

/// Moves the untracked files whose places the commit needs. git would stop at some, and overwrite
/// the ignored ones without a word.
fn clear_the_way(git: &Git, dest: &Dest, under: &Path, commit: &str) -> Fallible<()> {
    let index = git.run(&["ls-files", "-z"])?;
    let tracked: HashSet<_> =
        paths(&index).flat_map(Path::ancestors).chain([Path::new("")]).collect();
    dest::remove_tracked(dest, |path| {
        path.strip_prefix(under).is_ok_and(|it| tracked.contains(it))
    })?;
    let mut aside = SetAside::new(dest);
    // Each is `MODE TYPE HASH<tab>PATH`, and a folder comes before what is in it.
    for line in git.run(&["ls-tree", "-z", "-r", "-t", commit])?.split(|&byte| byte == 0) {
        let mut fields = line.splitn(4, |byte| b" \t".contains(byte));
        let mut field = || fields.next().unwrap_or_default();
        let (_, kind, hash, name) = (field(), field(), field(), OsStr::from_bytes(field()));
        let (path, place) = (Path::new(name), git.folder.join(name));
        // What lies behind a tracked link is not in the checkout's way.
        let is_link = |folder: &Path| git.folder.join(folder).is_symlink();
        let found = match place.symlink_metadata() {
            Ok(found) if !tracked.contains(path) => found,
            _ => continue,
        };
        if (found.is_dir() && kind != b"blob") || path.ancestors().skip(1).any(is_link) {
            continue;
        }
        let hash_it = [OsStr::new("hash-object"), OsStr::new("--"), name];
        if found.is_file() && git.run(&hash_it)?.trim_ascii() == hash {
            std::fs::remove_file(&place).writing(&place)?;
        } else {
            aside.take(&under.join(path), "is in the way of the checkout")?;
        }
    }
    Ok(())
}

/// Returns whether any tracked file was missing.
pub fn restore_missing(git: &Git) -> Fallible<bool> {
    let missing = git.run(&["ls-files", "-z", "--deleted"])?;
    for names in Vec::from_iter(paths(&missing)).chunks(NAMES_AT_ONCE) {
        let command = ["checkout-index", "--quiet", "-u", "--"].map(Path::new);
        // It fails, harmlessly, for a name whose place an overlay has taken.
        if let Err(Fault::Cancelled) = git.run(&[&command, names].concat()) {
            return Err(Fault::Cancelled);
        }
    }
    Ok(!missing.is_empty())
}

/// The list lets the checkout be removed without the files that were added to it.
fn list_files(git: &Git, flush: bool) -> Fallible<()> {
    let tracked = git.run(&["ls-files", "-z", "--recurse-submodules"])?;
    let added = ["diff-index", "--cached", "-z", "--name-only", "--diff-filter=A", "HEAD", "--"];
    let added = git.run(&added)?;
    let (added, mut last_folder) = (paths(&added).collect::<HashSet<_>>(), None);
    checkout::state(&git.folder)?.write_list(checkout::MANIFEST, flush, |list| {
        for path in paths(&tracked).filter(|path| !added.contains(path)) {
            list.entry(TRACKED, path)?;
            if last_folder.replace(path.parent()) != Some(path.parent()) {
                // A submodule's `.git` is a file.
                let markers = path.ancestors().skip(1).map(|folder| folder.join(".git"));
                for marker in markers.filter(|marker| git.folder.join(marker).is_file()) {
                    list.entry(TRACKED, &marker)?;
                }
            }
        }
        Ok(())
    })
}
