//! Brings a host's folder to the state that the job file describes.

mod delete;
mod products;
mod sources;
mod work;

use std::fs;
use std::path::Path;

pub use self::delete::delete;
use self::work::Work;
use super::exports;
use super::folder::{Folder, StateFile};
use super::inventory::Inventory;
use super::owners::Owners;
use super::run_dir::RunDir;
use super::session::{Session, hung_up};
use crate::base::error::Context;
use crate::base::outcome::Failure;
use crate::base::secret;
use crate::data::{self, Staged};
use crate::fleet::protocol::{Provision, Reply};
use crate::node::Phase;
use crate::node::steps::setup::{self, Setup};
use crate::os::host::Facts;
use crate::record;

pub fn apply(folder: &Folder, wanted: &Provision, session: &Session) -> Result<Reply, Failure> {
    wanted.env.iter().for_each(|(name, value)| secret::withhold(name, value));
    remove_other_binaries(folder);
    let (inventory, job, env) = (Inventory::load(folder)?, &wanted.job, &wanted.env);
    let work = Work { folder, session, job, inventory, env, changes: Vec::new() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.or_infrastructure("cannot start")?;
    let applied = runtime.block_on(session.hangup.run_until_cancelled(provision(work, wanted)));
    runtime.shutdown_background();
    applied.ok_or_else(hung_up)?
}

async fn provision(mut work: Work<'_>, wanted: &Provision) -> Result<Reply, Failure> {
    let exports = exports::adopted(&work.inventory.exports, &wanted.exports, wanted.occasion);
    // The records must name the folders that the data really goes to. An export may decide that.
    let facts = Facts::probe().with_env(&exports::variables(&work.folder.dir, &exports));
    let requests = data::placed(&wanted.data, &facts.with_env(&wanted.env))?;
    Owners::update(work.folder, work.job, |uses| {
        uses.dests.extend(requests.iter().map(|request| request.dest.clone()));
        uses.products.extend(wanted.products.iter().map(|product| product.name.clone()));
    })?;
    // The exports come first, so that the steps see them.
    if exports != work.inventory.exports {
        work.inventory.exports = exports;
        work.inventory.save(work.folder)?;
    }
    // Only a phase that changed something is recorded.
    let (mut phases, mut started, mut changes) = (Vec::new(), record::now(), 0);
    let mut end_phase = |phase: Phase, work: &Work| {
        let (name, ended) = (phase.name().into(), record::now());
        let phase = record::Phase { name, started, ended: Some(ended) };
        phases.extend((work.changes.len() > changes).then_some(phase));
        (started, changes) = (ended, work.changes.len());
    };
    let mut staged = sources::stage(&mut work, &requests, wanted).await?;
    end_phase(Phase::Data, &work);
    for (position, product) in wanted.products.iter().enumerate() {
        products::deliver(&mut work, position, product)?;
        staged.push(Staged { fingerprint: product.digest.clone() });
    }
    let scope = work.scope();
    let setup = Setup {
        base: Path::new("."),
        scope: &scope,
        steps: &wanted.setup,
        staged: &staged,
        env: &wanted.env,
        facts: &work.facts()?,
        name: &setup::step_name,
    };
    let ran = setup.run(async |step| work.run_watched(step)).await?;
    work.note("ran", ran, "setup step");
    end_phase(Phase::Setup, &work);
    let written = exports::write_file(&work.folder.dir, &work.inventory.exports)
        .or_infrastructure(format_args!("cannot write {}", exports::FILE))?;
    work.changes.extend(written.then(|| format!("wrote {}", exports::FILE)));
    Ok(Reply::Changes(work.changes, phases))
}

/// Removes other builds of trainit and unfinished uploads, unless a running job may need one.
fn remove_other_binaries(folder: &Folder) {
    let Ok(own) = std::env::current_exe() else { return };
    let is_other = |name: &String| name.starts_with("trainit-") && !own.ends_with(name);
    let others: Vec<_> = folder.state_names().filter(is_other).collect();
    if !others.is_empty() && RunDir::running(folder).next().is_none() {
        // One that stays only takes up space.
        others.iter().for_each(|name| drop(fs::remove_file(folder.state.join(name))));
    }
}
