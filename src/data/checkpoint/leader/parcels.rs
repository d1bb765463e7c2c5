//! Has the nodes upload a set of files, each once.

use std::collections::HashMap;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::state::{Company, Held, Leader};
use crate::base::outcome::Failure;
use crate::data::checkpoint::messages::{Ask, Notice, Parcel, Reply};
use crate::data::checkpoint::naming::{VOUCHING_POINTER, last_name};
use crate::data::generation::{Entry, FileId, Stored};
use crate::data::names::Name;

/// It bounds the memory that very many files take.
const MOST_IN_A_WAVE: usize = 8192;

pub type Arrived = HashMap<FileId, (Stored, u64)>;

pub enum Mishap {
    /// That file was overwritten or removed before it had been read.
    Spoiled(Name),
    NodeLost,
    Failed(Failure),
}

/// Gives each file to the node that wrote it, or else to any that has it. The others are lost.
pub fn assign(company: &Company, files: &[&Entry], holders: &[(usize, Held)]) -> Vec<Parcel> {
    let parcel = |entry: &&Entry| {
        let able =
            holders.iter().filter(|(_, has)| has.contains_key(&entry.id)).map(|(node, _)| *node);
        let writer = company.attempt.nodes.get(entry.node as usize);
        let sender = able.min_by_key(|node| Some(node) != writer)?;
        Some(Parcel { sender, entry: (*entry).clone(), keys: Vec::new() })
    };
    files.iter().filter_map(parcel).collect()
}

impl Leader {
    /// Takes out each file that has the bytes of another node's at the same path. Returns those,
    /// each with the one that goes in its place.
    pub async fn take_out_twins(
        &self,
        company: &Company,
        parcels: &mut Vec<Parcel>,
    ) -> Vec<(FileId, FileId)> {
        let alike = parcels.chunk_by(|a, b| a.entry.name == b.entry.name).flat_map(|all| {
            let has_peer = |it: &&Parcel| {
                all.iter().filter(|other| other.entry.size == it.entry.size).nth(1).is_some()
            };
            all.iter().filter(has_peer).filter(|parcel| !parcel.entry.is_log)
        });
        let alike = Vec::from_iter(alike.cloned());
        if alike.is_empty() {
            return Vec::new();
        }
        let answers = self.nodes.ask(&company.keepers, Ask::Checksums(alike)).await.into_iter();
        let checksums = answers.filter_map(|it| {
            if let Some(Ok(Reply::Checksums(all))) = it { Some(all) } else { None }
        });
        let checksums: HashMap<_, _> = checksums.flatten().collect();
        let (mut first, mut twins) = (HashMap::new(), Vec::new());
        parcels.retain(|Parcel { entry, .. }| {
            let Some(checksum) = checksums.get(&entry.id) else { return true };
            let original =
                *first.entry((entry.name.clone(), entry.size, checksum)).or_insert(entry.id);
            twins.extend((original != entry.id).then_some((entry.id, original)));
            original == entry.id
        });
        twins
    }

    /// Markers go last, for other tools that read the plain files.
    pub async fn deliver(
        &self,
        company: &Company,
        mut parcels: Vec<Parcel>,
        arrived: &mut Arrived,
    ) -> Result<(), Mishap> {
        let is_marker = |Parcel { entry, .. }: &Parcel| {
            self.rules.is_marker(&entry.name) || VOUCHING_POINTER.matches(last_name(&entry.name))
        };
        let markers = Vec::from_iter(parcels.extract_if(.., |parcel| is_marker(parcel)));
        for wave in parcels.chunks(MOST_IN_A_WAVE).chain(markers.chunks(MOST_IN_A_WAVE)) {
            let is_sender = |node: &usize| wave.iter().any(|parcel| parcel.sender == *node);
            let senders = Vec::from_iter(company.keepers.iter().copied().filter(is_sender));
            let needed = Vec::from_iter(
                wave.iter().filter(|it| !it.entry.is_log).map(|it| (it.sender, it.entry.id)),
            );
            let answers =
                self.nodes.put(&senders, Ask::Send(wave.to_vec())).into_iter().zip(&senders);
            let mut answers =
                FuturesUnordered::from_iter(answers.map(async |(it, &node)| (it.await, node)));
            let mut first = None;
            while let Some((answer, node)) = answers.next().await {
                let mishap = match answer {
                    Some(Ok(Reply::Sent(sent))) => {
                        arrived.extend(
                            sent.done.into_iter().map(|(id, stored, size)| (id, (stored, size))),
                        );
                        let failed = sent.failure.map(|why| Mishap::Failed(company.on(node, why)));
                        sent.spoiled.map(Mishap::Spoiled).or(failed)
                    }
                    Some(Err(why)) => Some(Mishap::Failed(company.on(node, why))),
                    _ => None,
                };
                let lacks = || {
                    needed.iter().any(|(sender, id)| *sender == node && !arrived.contains_key(id))
                };
                let mishap = mishap.or_else(|| lacks().then_some(Mishap::NodeLost));
                // After a failure of the store, what the others still send can be used next time.
                if first.is_none() && matches!(mishap, Some(Mishap::Spoiled(_))) {
                    self.nodes.tell(&senders, Notice::StopSending);
                }
                first = first.or(mishap);
            }
            first.map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}
