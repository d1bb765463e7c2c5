//! Keeps files that can be no part of a generation.

use std::collections::HashSet;

use super::parcels::{Arrived, Mishap, assign};
use super::state::Leader;
use crate::base::error::Error;
use crate::base::outcome::Failure;
use crate::data::generation::{Entry, Kind};
use crate::data::names::now_as_name;
use crate::data::vault::Vault;

impl Leader {
    /// Keeps this job's save beside the other's generations, and fails the job.
    pub async fn give_way(&self, vault: &Vault, number: u64) {
        let (whole, committed) = (self.whole(), self.committed());
        let own = Vec::from_iter(whole.snapshot.entries.iter().filter(|it| committed.lacks(it)));
        let kept = match self.rescue(vault, "conflict", &own).await {
            Ok(place) => format!("this job's new files are in {place}"),
            Err(why) => format!("this job's save stays in its checkpoint folder ({why})"),
        };
        let error = Error::infrastructure(format!(
            "another job has committed generation {number} to {}; {kept}",
            vault.name
        ));
        let failure = Failure::from(error.hint(
            "give each job a URL of its own; if the other job has ended, run this one again",
        ));
        self.uploads.send_modify(|uploads| uploads.fatal = Some(failure.clone()));
        self.setup.host.fail(failure);
    }

    /// Uploads files that no generation can have as plain files in a new folder, and names that.
    pub async fn rescue(
        &self,
        vault: &Vault,
        word: &str,
        files: &[&Entry],
    ) -> Result<String, String> {
        let (company, folder) =
            (self.company(), format!("{word}-{}-{:04x}", now_as_name(), rand::random::<u16>()));
        let files = Vec::from_iter(files.iter().copied().filter(|entry| entry.kind == Kind::File));
        self.in_flight.replace(files.iter().map(|entry| entry.id).collect());
        let holders = self.holders(&company, files.iter().copied().cloned().collect(), true).await;
        let mut parcels = assign(&company, &files, &holders);
        let mut names = HashSet::new();
        for parcel in &mut parcels {
            let Entry { name, node, .. } = &parcel.entry;
            let ending =
                if names.insert(name.clone()) { String::new() } else { format!(".node-{node}") };
            parcel.keys = vec![format!("{folder}/{name}{ending}")];
        }
        let is_complete = files.iter().filter(|it| !it.is_log).count()
            <= parcels.iter().filter(|it| !it.entry.is_log).count();
        match self.deliver(&company, parcels, &mut Arrived::new()).await {
            Ok(()) if is_complete => Ok(format!("{}/{folder}", vault.name.trim_end_matches('/'))),
            Err(Mishap::Failed(failure)) => Err(failure.summary),
            _ => Err("some of its files were gone before they could be uploaded".into()),
        }
    }
}
