//! Decides which changes are whole. It sees only what it is shown, and has no clock.

use std::time::Duration;

use super::case::{Case, Changed};
use super::evidence::Evidence;
use super::naming::{VOUCHING_POINTER, last_name, without_digits};
use super::saves::Front;
use super::sight::{Check, Ranks, Stopped};
use super::study::say;

/// A script is taken to have finished saving once it has written nothing for this long.
pub const QUIET: Duration = Duration::from_secs(2);
/// After a marker: long enough for the script to rotate its saves and to name the latest.
pub const SETTLED: Duration = Duration::from_millis(200);
/// How long a save that looks unfinished is waited for.
pub const PATIENCE: Duration = Duration::from_secs(62);

/// What it means that nothing is being written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writers {
    /// With `is_hurried`, marked saves come so often that the folder is never quiet.
    Alive {
        is_hurried: bool,
    },
    Succeeded,
    /// Their stop handlers began to save, and ended by themselves.
    Stopped,
    /// They ended by themselves, but perhaps in the middle of a save.
    Interrupted {
        went_on: bool,
    },
    /// Nothing: a dead writer is quiet too.
    Dead,
    /// They are dead, and the last whole save is gone with no other to go back to.
    LastResort,
}

impl Writers {
    /// From each node's report. One that gave none is broken.
    pub fn of(nodes: &[Ranks], is_hurried: bool) -> Self {
        let stop = |ranks: &Ranks| if let Ranks::Stopped(how) = ranks { Some(*how) } else { None };
        let stops = Vec::from_iter(nodes.iter().filter_map(stop));
        let any = |is: fn(&Stopped) -> bool| stops.iter().any(is);
        let (was_saving, some_just_died) = (any(|it| it.was_saving), any(|it| !it.all_handled));
        match () {
            () if nodes.contains(&Ranks::Broken) => Self::Dead,
            () if any(|it| it.is_cut_off) && !any(|it| it.went_on) => Self::Dead,
            () if stops.len() < nodes.len() && (some_just_died || was_saving) => Self::Dead,
            () if stops.len() < nodes.len() => Self::Alive { is_hurried },
            () if some_just_died && (was_saving || !any(|it| it.any_handled)) => Self::Dead,
            () if was_saving && any(|it| it.is_odd) => Self::Dead,
            () if any(|it| it.is_odd) => Self::Interrupted { went_on: false },
            () if was_saving => Self::Interrupted { went_on: any(|it| it.went_on) },
            () if some_just_died => Self::Interrupted { went_on: true },
            () => Self::Stopped,
        }
    }
}

#[derive(Debug, Default)]
pub struct Verdict {
    /// For each of the case's saves.
    pub is_whole: Vec<bool>,
    /// Places among the changes: of the whole saves' files and of the pointers that may go along.
    pub accepted: Vec<usize>,
    /// No save is under way, so the folders are as the script meant to leave them.
    pub is_at_rest: bool,
    /// The script may have been ended in the middle of removing a save.
    pub is_cut_off: bool,
    /// The script has ended well.
    pub is_over: bool,
    /// Why something was not accepted.
    pub obstacle: Option<String>,
    /// A save is proven, whether or not it was accepted.
    pub has_proof: bool,
    /// Those of saves that are no longer written to, each as its `habit`.
    pub doubts: Vec<String>,
}

struct Weighed<'c, 'a> {
    save: &'c Changed<'a>,
    evidence: Evidence,
    /// Save after save has raised the same doubt, so this is how the script saves.
    is_usual: bool,
}

/// The same for the same doubt about another step.
fn habit(save: &Changed, evidence: &Evidence) -> Option<String> {
    let doubt = evidence.doubt.as_ref().filter(|_| save.still >= QUIET)?;
    Some(format!("{} {}", save.files.len(), without_digits(doubt)))
}

impl Weighed<'_, '_> {
    fn is_changed(&self) -> bool {
        !self.save.files.is_empty() || self.save.temporary.is_some()
    }

    /// What keeps it from being whole even when no save is under way.
    fn objection(&self, writers: Writers) -> Option<String> {
        let Self { save, evidence, is_usual } = self;
        let temporary = save.temporary.filter(|file| file.still < PATIENCE);
        let doubt = evidence.doubt.clone().filter(|_| !is_usual);
        let doubt = temporary.map(|it| say(&it.entry.name, "is temporary")).or(doubt);
        let unfinished = || Some(say(save.root, "may be unfinished"));
        match writers {
            Writers::Succeeded => {
                let cut = save.files.iter().find(|file| file.check == Check::CutShort);
                let cut = cut
                    .filter(|file| file.entry.size > 0)
                    .map(|it| say(&it.entry.name, "is cut short"));
                // The last thing that a job writes is often no save, and has no marker.
                evidence.obstacle.clone().filter(|_| save.id.is_some()).or(cut)
            }
            _ if evidence.obstacle.is_some() => evidence.obstacle.clone(),
            Writers::Alive { .. } => doubt.filter(|_| save.still < PATIENCE),
            Writers::Stopped if evidence.is_only_small && evidence.is_marked => None,
            Writers::Stopped => doubt,
            Writers::Interrupted { went_on } => {
                let is_plausible = evidence.looks_finished && (went_on || evidence.has_precedent);
                doubt.or_else(|| unfinished().filter(|_| !is_plausible))
            }
            Writers::LastResort => {
                let is_plausible = evidence.looks_finished && evidence.has_precedent;
                doubt.or_else(|| unfinished().filter(|_| !is_plausible || !evidence.is_unmixed))
            }
            Writers::Dead => doubt.or_else(unfinished),
        }
    }
}

pub fn judge(case: &Case, writers: Writers) -> Verdict {
    let all = case.saves.iter().map(|save| {
        let evidence = case.weigh(save);
        let is_usual = habit(save, &evidence).is_some_and(|it| case.habits.contains(&it));
        Weighed { save, evidence, is_usual }
    });
    let all = Vec::from_iter(all);
    let objections = Vec::from_iter(all.iter().map(|it| it.objection(writers)));
    let is_quiet = match writers {
        Writers::Alive { .. } => case.sight.still >= QUIET,
        _ => writers != Writers::Dead,
    };
    let is_ready = |at: usize| objections[at].is_none() && !all[at].save.files.is_empty();
    // What was given up long ago, or passed by a later save, is not a save under way.
    let ready = Front::of((0..all.len()).filter(|&at| is_ready(at)).map(|at| &all[at].save.id));
    let is_under_way = |&at: &usize| {
        let save = all[at].save;
        all[at].is_changed()
            && objections[at].is_some()
            && save.still < PATIENCE
            && !ready.has_passed(&save.id)
    };
    let under_way = (0..all.len()).find(is_under_way).filter(|_| writers != Writers::Succeeded);
    let open_pointer = case.pointers.iter().find(|&&at| case.sight.changes[at].is_open);
    let is_at_rest = is_quiet && under_way.is_none() && open_pointer.is_none();

    let changed = || all.iter().filter(|it| it.is_changed());
    let others = Others {
        begun: Front::of(case.saves.iter().map(|save| &save.id)),
        has_rest: changed().any(|it| it.save.id.is_none() && !it.save.is_only_code()),
        has_numbered: changed().any(|it| it.save.id.is_some()),
    };
    let stands_alone = |at: usize| stands_alone(case, &all[at], &others, writers);
    let mut is_whole =
        Vec::from_iter((0..all.len()).map(|at| (is_at_rest && is_ready(at)) || stands_alone(at)));
    if let Writers::Alive { is_hurried } = writers {
        // Between two marked saves, what came with the first goes with it.
        let is_between = is_hurried && case.sight.still >= SETTLED && under_way.is_none();
        let has_proven = is_whole.contains(&true);
        let proven =
            Front::of((0..all.len()).filter(|&at| is_whole[at]).map(|at| &all[at].save.id));
        for at in (0..all.len()).filter(|&at| is_ready(at) && has_proven) {
            is_whole[at] |= match all[at].save.id {
                Some(_) => is_between && proven.has_passed(&all[at].save.id),
                None => is_between || all[at].save.still >= QUIET || all[at].save.is_only_code(),
            };
        }
    }

    let goes_along = |&pointer: &usize| {
        let change = &case.sight.changes[pointer];
        let mut named = all.iter().zip(&is_whole).filter(|(it, _)| case.names(pointer, it.save));
        let names_base =
            || case.base.saves.keys().any(|it| case.base.is_named_by(it, &change.entry));
        !change.is_open
            && match named.find(|(it, _)| it.is_changed()) {
                Some((_, &is_whole)) => is_whole,
                None => is_at_rest || names_base(),
            }
    };
    let (mut accepted, waiting): (Vec<_>, Vec<_>) =
        case.pointers.iter().copied().partition(goes_along);
    // DeepSpeed would start over from a save that came without its `latest`.
    let vouches =
        |&at: &usize| VOUCHING_POINTER.matches(last_name(&case.sight.changes[at].entry.name));
    if !is_at_rest && waiting.iter().any(vouches) {
        for (it, is_whole) in all.iter().zip(&mut is_whole) {
            *is_whole &= it.evidence.is_marked;
        }
    }
    let whole = all.iter().zip(&is_whole).filter(|(_, is_whole)| **is_whole).map(|it| it.0.save);
    let is_file =
        |&at: &usize| case.sight.changes[at].is_data() && !case.sight.changes[at].is_temporary();
    accepted.extend(whole.flat_map(|save| &save.members).copied().filter(is_file));
    let left_out = (0..all.len()).filter(|&at| all[at].is_changed() && !is_whole[at]);
    let restless = || {
        let files = case.sight.changes.iter().filter(|change| change.is_data());
        let last = files.min_by_key(|change| change.still).filter(|_| !is_at_rest)?;
        let how = if last.is_open { "is open for writing" } else { "keeps changing" };
        Some(say(&last.entry.name, how))
    };
    let objection = under_way.into_iter().chain(left_out).find_map(|at| objections[at].clone());
    let has_proof = all.iter().any(|it| it.evidence.is_proven);
    let doubts = all.iter().filter_map(|it| habit(it.save, &it.evidence)).collect();
    let obstacle = objection.or_else(restless);
    let is_over = writers == Writers::Succeeded;
    let is_cut_off = matches!(writers, Writers::Interrupted { .. } | Writers::LastResort);
    Verdict { is_whole, accepted, is_at_rest, is_cut_off, is_over, obstacle, has_proof, doubts }
}

/// What has changed besides one save.
struct Others<'c> {
    begun: Front<'c>,
    has_rest: bool,
    has_numbered: bool,
}

/// Whether a save is whole although the folder as such is not at rest.
fn stands_alone(case: &Case, own: &Weighed, others: &Others, writers: Writers) -> bool {
    let Weighed { save, evidence, .. } = own;
    let Writers::Alive { is_hurried } = writers else {
        return evidence.is_proven && evidence.has_whole_stragglers;
    };
    let is_passed = others.begun.has_passed(&save.id);
    let Some(id) = &save.id else {
        let is_expected = is_hurried || evidence.has_precedent;
        return evidence.is_proven
            && is_expected
            && !others.has_numbered
            && case.sight.still >= SETTLED;
    };
    let is_left_alone = save.still >= QUIET && own.objection(writers).is_none();
    if is_left_alone && (evidence.is_marked || (is_passed && id.is_certain)) {
        return !save.files.is_empty();
    }
    // Where there is time, the quiet also waits for what the script writes after its marker.
    let has_settled = match (is_hurried, evidence.has_precedent, others.has_rest) {
        (true, true, false) => true,
        (true, _, true) => is_passed || case.sight.still >= SETTLED || save.still >= 2 * SETTLED,
        (true, false, false) => is_passed || save.still >= SETTLED || case.has_twin(save),
        (false, true, false) => save.still >= SETTLED,
        (false, _, _) => false,
    };
    evidence.is_proven && has_settled
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::checkpoint::fixtures::{ALIVE, SIZE, catalog, listing, sight};
    use crate::data::checkpoint::naming::Rules;

    const AT_ONCE: Duration = Duration::ZERO;
    const HURRIED: Writers = Writers::Alive { is_hurried: true };
    const HF_1: &str = "checkpoint-1/training_args.bin checkpoint-1/rng_state_0.pth \
                        checkpoint-1/trainer_state.json checkpoint-1/rng_state_1.pth@1";

    /// Each row has the earlier verdicts, the changes, and what is accepted: all, or these files.
    #[track_caller]
    fn check(marker: Option<&str>, writers: Writers, still: Duration, rows: &[(&str, &str, &str)]) {
        let rules = Rules::new(marker, &[]).unwrap();
        for (before, changes, expected) in rows {
            let (base, sight) = (catalog(before), sight(changes, still));
            let verdict = judge(&Case::new(&base, &sight, &rules, SIZE), writers);
            let all = listing(sight.changes.iter().filter(|it| it.is_data()).map(|it| &it.entry));
            let accepted = listing(verdict.accepted.iter().map(|&at| &sight.changes[at].entry));
            assert_eq!(
                accepted,
                if *expected == "all" { &all } else { *expected },
                "{before} | {changes}"
            );
            assert!(
                !accepted.is_empty() || verdict.obstacle.is_some(),
                "{changes} waits for no reason"
            );
        }
    }

    #[test]
    fn the_quiet_makes_a_save_whole_unless_something_speaks_against_it() {
        check(None, ALIVE, QUIET - SETTLED, &[("", "last.pt", ""), ("step-1/a", "step-2/a", "")]);
        check(
            None,
            ALIVE,
            QUIET,
            &[
                ("", "last.pt !train.log", "all"),
                ("", HF_1, "all"),
                ("", "model.pt !optimizer.pt", ""),
                ("", "model.pt optimizer.pt=0", ""),
                ("", "model.pt optimizer.pt.tmp", ""),
                ("", "step.txt step-1/a !step-1/b", ""),
                ("", "checkpoint-1/config.json", ""),
                ("", "checkpoint-1/rng_state_0.pth checkpoint-1/trainer_state.json", ""),
                ("", "step-1/__0_0.distcp step-1/__1_0.distcp@1", ""),
                ("", "step1-rank0.pt", ""),
                ("", "iter_0000002/mp_rank_00/model.pt", ""),
                ("", "iter_0000002/mp_rank_00/model.pt latest_checkpointed_iteration.txt>2", "all"),
                ("", "ckpt-2.data-00000-of-00001 checkpoint>ckpt-2", ""),
                ("", "ckpt-2.data-00000-of-00001 ckpt-2.index", ""),
                ("", "ckpt-2.data-00000-of-00001 ckpt-2.index checkpoint>ckpt-2", "all"),
                ("", "global_step1/mp_rank_00_model_states.pt", ""),
                ("", "global_step1/mp_rank_00_model_states.pt latest>global_step1", "all"),
                ("step-1/a step-1/b", "step-2/a", ""),
                ("step-1/a step-1/DONE", "step-2/a step-2/b", ""),
                ("step-1/a step-1/DONE", "step-1/eval.json", "all"),
                ("step-1/a step-1/b", "step-2/a step-3/a step-3/b", "step-3/a step-3/b"),
                ("global_step1/a latest>global_step1", "global_step2/a", ""),
                ("rank0.pt rank1.pt@1", "rank0.pt", ""),
                ("shard-0.pt shard-1.pt", "shard-0.pt", ""),
                ("model_0.pt model_1.pt@1", "model_1.pt@1", ""),
                ("model_0.pt model_1.pt@1", "model_0.pt model_1.pt@1", "all"),
                ("ckpt_0.pt | ckpt_1.pt", "ckpt_0.pt", "all"),
                ("state.pt state.pt@1", "state.pt@1", ""),
                ("last.pt best.pt", "last.pt", "all"),
                ("model.pt DONE", "model.pt", ""),
            ],
        );
    }

    #[test]
    fn a_doubt_ends_but_a_frameworks_marker_stays_required() {
        check(
            None,
            ALIVE,
            PATIENCE,
            &[
                ("step-1/a step-1/b", "step-2/a", "all"),
                ("", "last.pt old.tmp", "last.pt"),
                (HF_1, "checkpoint-2/training_args.bin notes.txt", "notes.txt"),
                ("m/__0_0.distcp m/.metadata", "m/__0_0.distcp", ""),
                ("", "!last.pt", ""),
            ],
        );
    }

    #[test]
    fn the_jobs_own_marker_replaces_the_others() {
        check(
            Some("*.ok"),
            ALIVE,
            PATIENCE,
            &[
                ("", "step-1/a step-1/DONE", ""),
                ("", "model.pt", ""),
                ("", "model.pt saved.ok", "all"),
                ("model.pt saved.ok", "model.pt", ""),
                ("", "step-1/a saved.ok", "all"),
                ("", "saved.ok step-1/a@1", "all"),
                ("", "config.json step-1/a step-1/all.ok", "all"),
            ],
        );
        check(
            Some("*.ok"),
            Writers::Dead,
            QUIET,
            &[("", "step-1/a saved.ok step-2/a", "saved.ok step-1/a")],
        );
    }

    #[test]
    fn a_marker_with_every_ranks_files_stands_in_for_the_quiet() {
        let hf_2 = HF_1.replace("-1/", "-2/");
        check(None, ALIVE, SETTLED, &[(HF_1, &hf_2, "all"), ("", HF_1, "")]);
        check(
            None,
            HURRIED,
            AT_ONCE,
            &[
                (HF_1, &hf_2, "all"),
                (HF_1, &hf_2.replace(" checkpoint-2/rng_state_1.pth@1", ""), ""),
                (HF_1, &hf_2.replace("checkpoint-2/rng_state_1", "!checkpoint-2/rng_state_1"), ""),
                ("step-1/a step-1/DONE", "step-2/a step-2/DONE !step-3/a", "step-2/DONE step-2/a"),
                ("step1/a latest>step1", "step2/a latest>step2", "all"),
                ("step1/a step1/b latest>step1", "step2/a latest>step2", ""),
                ("step-1/a", "step-2/a step-3/a", ""),
            ],
        );
        check(
            None,
            HURRIED,
            SETTLED,
            &[
                ("", "step-1/a step-1/DONE where.json", "all"),
                ("model.pt DONE", "model.pt DONE", "all"),
                ("model.pt DONE", "DONE model.pt", ""),
                ("m/a m/DONE o/a o/DONE", "m/a m/DONE", ""),
                ("", "epoch=0-step=5.ckpt last.ckpt", "all"),
            ],
        );
    }

    #[test]
    fn after_a_death_only_a_marker_counts() {
        check(
            None,
            Writers::Dead,
            PATIENCE,
            &[
                ("", "last.pt", ""),
                ("step-1/a", "step-2/a", ""),
                ("", "step-1/model.pt step-1/DONE notes.txt", "step-1/DONE step-1/model.pt"),
                ("", "step-1/shard0 step-1/DONE", ""),
                ("", "step-1/m/__0_0.distcp step-1/m/__1_0.distcp@1 step-1/m/.metadata", ""),
                ("", "step-1/m-1-of-2.bin step-1/DONE", ""),
                (HF_1, &HF_1.replace("-1/", "-2/"), "all"),
                (HF_1, &(HF_1.replace("-1/", "-2/") + "=4"), ""),
                ("step1/a latest>step1", "latest>step2 step2/a=1", ""),
                ("step1/a latest>step1", "latest>", ""),
            ],
        );
    }

    #[test]
    fn a_save_that_a_stop_may_have_interrupted_has_to_look_finished() {
        check(
            None,
            Writers::Stopped,
            AT_ONCE,
            &[
                ("last.pt=9", "last.pt=1", "all"),
                ("step-1/a step-1/b", "step-2/a", ""),
                ("step-1/a step-1/b step-1/DONE", "step-2/a step-2/DONE", "all"),
            ],
        );
        check(
            None,
            Writers::Interrupted { went_on: false },
            AT_ONCE,
            &[
                ("last.pt=9", "last.pt=9", "all"),
                ("last.pt=9", "last.pt=8", ""),
                ("model.pt optimizer.pt config.json", "model.pt", ""),
                ("model.pt optimizer.pt config.json", "model.pt optimizer.pt", "all"),
                ("", "step-1/a", ""),
            ],
        );
        check(
            None,
            Writers::Succeeded,
            AT_ONCE,
            &[
                ("step-1/a step-1/b", "step-2/a final/a", "all"),
                (HF_1, "checkpoint-2/training_args.bin model.safetensors", "model.safetensors"),
            ],
        );
    }

    #[test]
    fn the_last_resort_takes_no_save_that_may_be_of_two_steps() {
        check(
            None,
            Writers::LastResort,
            AT_ONCE,
            &[
                ("last.pt", "last.pt", "all"),
                ("step-1/a step-1/b@1", "step-2/a step-2/b@1", "all"),
                ("model.pt optimizer.pt", "model.pt optimizer.pt", "all"),
                ("model.pt optimizer.pt", "optimizer.pt model.pt", ""),
                ("state.pt state.pt@1", "state.pt state.pt@1", ""),
                ("rank-0.pt rank-1.pt", "rank-0.pt rank-1.pt", ""),
            ],
        );
    }

    #[test]
    fn a_save_that_latest_vouches_for_never_comes_without_it() {
        let (one, two) = ("global_step1/a global_step1/b", "global_step2/a global_step2/b");
        let rows = [("", &*format!("{one} {two} zero_to_fp32.py latest>global_step2"), "all")];
        check(None, HURRIED, QUIET, &rows);
        check(None, HURRIED, QUIET, &[("", &format!("{one} {two} !latest>"), "")]);
        let changes = format!("{one} {two} zero_to_fp32.py latest>global_step2");
        let expected = format!("{two} latest zero_to_fp32.py");
        check(None, HURRIED, AT_ONCE, &[("", &changes, &expected)]);
    }

    #[test]
    fn a_doubt_that_every_save_raises_ends() {
        let (base, sight, rules) = (catalog(""), sight("rank0.pt", QUIET), Rules::default());
        let mut case = Case::new(&base, &sight, &rules, SIZE);
        let first = judge(&case, ALIVE);
        assert!(first.accepted.is_empty());
        case.habits = first.doubts;
        assert_eq!(judge(&case, ALIVE).accepted, [0]);
    }

    #[test]
    fn only_ranks_that_ended_by_themselves_leave_a_quiet_that_counts() {
        let stopped = |handled: [bool; 2], was_saving| {
            let [any_handled, all_handled] = handled;
            Ranks::Stopped(Stopped { any_handled, all_handled, was_saving, ..Stopped::default() })
        };
        let (saver, busy, killed) =
            (stopped([true; 2], false), stopped([true; 2], true), stopped([false; 2], false));
        let handled = Stopped {
            any_handled: true,
            all_handled: true,
            was_saving: true,
            ..Stopped::default()
        };
        let cut_off = Ranks::Stopped(Stopped { is_cut_off: true, ..handled });
        let went_on = Ranks::Stopped(Stopped { went_on: true, ..handled });
        for (nodes, expected) in [
            ([cut_off, busy], Writers::Dead),
            ([cut_off, went_on], Writers::Interrupted { went_on: true }),
            ([Ranks::Running, Ranks::Running], ALIVE),
            ([Ranks::Running, Ranks::Broken], Writers::Dead),
            ([Ranks::Running, saver], ALIVE),
            ([Ranks::Running, killed], Writers::Dead),
            ([saver, saver], Writers::Stopped),
            ([saver, busy], Writers::Interrupted { went_on: false }),
            ([saver, killed], Writers::Interrupted { went_on: true }),
            ([busy, killed], Writers::Dead),
            ([killed, killed], Writers::Dead),
        ] {
            assert_eq!(Writers::of(&nodes, false), expected, "{nodes:?}");
        }
    }
}
