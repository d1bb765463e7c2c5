//! A node's knowledge of the job's checkpoints, as the record and `trainit status` give it.

use crate::data::Moment;
use crate::data::checkpoint::SafeSave;
use crate::node::state::Snapshot;
use crate::record::{Checkpoints, Save, Time};

/// The node's file is rewritten at each save, so it must not grow with every one.
const MAX_EARLIER: usize = 200;

pub fn checkpoints(state: &Snapshot, ended: Option<Time>) -> Option<Checkpoints> {
    let standing = state.checkpoint.as_ref()?;
    let earlier = match state.safe_saves.split_last() {
        Some((last, earlier)) if standing.safe.as_ref() == Some(last) => earlier,
        _ => &state.safe_saves,
    };
    let safe = standing.safe.as_ref().map(save);
    Some(Checkpoints {
        age_at_end: safe.as_ref().zip(ended).map(|(safe, ended)| safe.age_at(ended)),
        safe,
        trouble: standing.trouble.clone(),
        earlier: earlier[earlier.len().saturating_sub(MAX_EARLIER)..].iter().map(save).collect(),
    })
}

pub fn save(safe: &SafeSave) -> Save {
    let time = |nanos: Moment| (nanos / 1_000_000) as f64 / 1000.0;
    Save {
        generation: safe.generation,
        name: safe.name.clone(),
        saved: time(safe.saved),
        committed: safe.committed.map(time),
        bytes: safe.bytes,
        sent_bytes: safe.sent_bytes,
    }
}
