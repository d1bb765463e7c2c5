//! The files by which frameworks tell that a save is whole, and the names that they give to saves.

use std::sync::LazyLock;

use regex::Regex;

/// These name the save that they vouch for: DeepSpeed's, Megatron's and TensorFlow's.
const POINTERS: [&str; 3] = ["latest", "latest_checkpointed_iteration.txt", "checkpoint"];

fn pattern(text: &str) -> Option<Regex> {
    Regex::new(&format!("(?i-u){text}")).ok()
}

/// These vouch for the folder that they lie in: the Hugging Face Trainer's and its sharded weights',
/// `torch.distributed.checkpoint`'s, Orbax's, and what scripts tend to call theirs.
static FOLDER_MARKER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    pattern(concat!(
        r"^(trainer_state\.json|[ -~]*\.index\.json|(__\d+)?\.metadata|commit_success\.txt|",
        r"_checkpoint_metadata|[._]?(success|done|completed?|commit|committed|finished)(\.txt)?)$",
    ))
});
static STEP: LazyLock<Option<Regex>> = LazyLock::new(|| {
    pattern(
        r"(?:step|iter|iteration|epoch|ckpt|checkpoint|snapshot|save|model|weights)[-_=.]?(\d+)",
    )
});
/// The numbers in such names count the pieces of one save.
static PIECE: LazyLock<Option<Regex>> =
    LazyLock::new(|| pattern(r"rank|shard|part|node|host|proc|worker|\d-of-\d|_fsdp_"));

fn matches(pattern: &Option<Regex>, name: &str) -> bool {
    pattern.as_ref().is_some_and(|pattern| pattern.is_match(name))
}

pub fn is_pointer(file_name: &str) -> bool {
    POINTERS.contains(&file_name)
}

pub fn is_marker(file_name: &str) -> bool {
    is_pointer(file_name) || matches(&FOLDER_MARKER, file_name)
}

pub fn is_piece(name: &str) -> bool {
    matches(&PIECE, name)
}

/// The step in a name such as `checkpoint-500` or `epoch=3-step=500.ckpt`.
pub fn step_of(name: &str) -> Option<u64> {
    // In TensorFlow's `ckpt-3.data-00000-of-00001` the step and the piece are both there.
    let name = name.split(".data-").next().filter(|name| !is_piece(name))?;
    STEP.as_ref()?.captures_iter(name).last()?[1].parse().ok()
}

/// Whether a pointer with this text means the save called `name`.
pub fn points_at(text: &str, name: &str) -> bool {
    let step = text.parse().ok().or_else(|| step_of(text));
    text == name || (step.is_some() && step == step_of(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_told_from_a_piece() {
        for (name, step) in [
            ("checkpoint-500", Some(500)),
            ("epoch=3-step=500.ckpt", Some(500)),
            ("iter_0001000", Some(1000)),
            ("ckpt-3.data-00000-of-00002", Some(3)),
            ("model-00001-of-00004.safetensors", None),
            ("mp_rank_00_model_states.pt", None),
            ("rng_state_1.pth", None),
        ] {
            assert_eq!(step_of(name), step, "{name}");
        }
    }

    #[test]
    fn markers_are_known_by_their_whole_name() {
        for name in ["latest", ".metadata", "__3.metadata", "model.safetensors.index.json", "DONE"]
        {
            assert!(is_marker(name), "{name}");
        }
        for name in ["latest.pt", "metadata", "checkpoint.pt", "undone", "trainer_state.json.bak"] {
            assert!(!is_marker(name), "{name}");
        }
    }
}
