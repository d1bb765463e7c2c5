//! Receives the files that a build on the operator's machine made, and copies or installs them.

use std::fs;
use std::path::{Path, PathBuf};

use tracing::info;

use super::work::{Work, shell_step};
use crate::base::digest::Digest;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Outcome;
use crate::fleet::agent::created::Created;
use crate::fleet::agent::folder::StateFile;
use crate::fleet::agent::owners::{Owner, Owners};
use crate::fleet::files;
use crate::fleet::protocol::{Product, Reply};

pub fn deliver(work: &mut Work, position: usize, product: &Product) -> Outcome {
    let Product { name, dest, install, uninstall, .. } = product;
    // Hosts store the digest, so this text must not change.
    let options = format!("{dest:?} {install:?} {uninstall:?}");
    let digest = Some(Digest::of([&product.digest, &options]));
    let entry = work.inventory.products.entry(name.clone()).or_default();
    if entry.digest == digest && entry.files.iter().all(|file| file.exists()) {
        return Ok(());
    }
    let (was, earlier) = (entry.digest.take(), std::mem::take(&mut entry.files));
    if was.is_some() && was != digest {
        refuse_if_in_use(work, name)?;
    }

    let received = tempfile::Builder::new().prefix("products-").tempdir_in(&work.folder.state);
    let received = received.or_infrastructure("cannot store the copied files")?;
    work.session.reply(&Reply::Wants(position));
    work.session.receive_archive(received.path())?;
    let mut names = files::walk(received.path(), |_| false).or_infrastructure(name)?;
    names.retain(|name| received.path().join(name).is_file());

    let home = dest.as_ref().map_or(received.path().to_owned(), |dest| Path::new(".").join(dest));
    let files: Vec<_> = names.iter().map(|name| home.join(name)).collect();
    let mut created = Created::load(work.folder)?;
    // An old wheel beside the new one would confuse `pip install *.whl`.
    earlier.iter().try_for_each(|file| created.remove_file(file).map(drop))?;
    if dest.is_some() {
        let mut moves = names.iter().zip(&files);
        let moved: Result<()> = moves.try_for_each(|(name, to)| {
            let aside = put(&received.path().join(name), to, &mut created)?;
            work.changes.extend(aside.map(|aside| format!("set aside {}", aside.display())));
            Ok(())
        });
        created.save(work.folder)?;
        moved?;
        work.inventory.products.entry(name.clone()).or_default().files = files.clone();
    }
    work.inventory.save(work.folder)?;

    if let Some(install) = install {
        let step = shell_step(format!("the installation of {name}"), install, files);
        info!("running {}", step.name);
        work.run_watched(step)?;
    }
    let entry = work.inventory.products.entry(name.clone()).or_default();
    (entry.digest, entry.uninstall) = (digest, uninstall.clone());
    work.changes.push(format!("{} {name}", if install.is_some() { "installed" } else { "copied" }));
    Ok(work.inventory.save(work.folder)?)
}

fn refuse_if_in_use(work: &Work, product: &str) -> Result<()> {
    let needs_it = |owner: &Owner| {
        !owner.project.is(&work.job.project)
            && owner.uses.as_ref().is_some_and(|uses| uses.products.contains(product))
    };
    match Owners::running(work.folder, |owner| owner.is_some_and(needs_it))? {
        Some(job) if job != work.job.key => {
            let message = format!("the running job `{job}` uses another {product}");
            Err(Error::settings(message).hint("wait for it, or give this job its own `dir`"))
        }
        _ => Ok(()),
    }
}

/// Moves a file into place. If one of the user's was in the way, returns its new name.
fn put(from: &Path, to: &Path, created: &mut Created) -> Result<Option<PathBuf>> {
    let doing = format!("cannot write {}", to.display());
    let folder = to.parent().unwrap_or(Path::new("."));
    let is_taken = to.is_symlink() || to.is_file();
    let is_users = is_taken && !created.is_unchanged_file(to) && !has_same_bytes(from, to);
    let aside = is_users.then(|| unused_name(to));
    created.expect_folder(folder);
    (aside.as_ref().map_or(Ok(()), |aside| fs::rename(to, aside)))
        .and_then(|()| fs::create_dir_all(folder))
        // The destination may be on another file system.
        .and_then(|()| fs::rename(from, to).or_else(|_| fs::copy(from, to).map(drop)))
        .or_infrastructure(doing)?;
    created.add(to);
    Ok(aside)
}

fn has_same_bytes(a: &Path, b: &Path) -> bool {
    let digest = |path: &Path| {
        let (file, mut digest) = (fs::File::open(path).ok()?, Digest::default());
        digest.add_reader(file).ok()?;
        Some(digest.finish())
    };
    b.is_file() && digest(a).is_some_and(|ours| Some(ours) == digest(b))
}

/// `NAME.~1~`, as `cp --backup` would call it.
fn unused_name(path: &Path) -> PathBuf {
    let mut names = (1..).map(|number| path.with_added_extension(format!("~{number}~")));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}
