//! Seeded kills of jobs that save, upload, prune and restore checkpoints. The script must never
//! see a torn or mixed save, and no committed generation may be lost.
//!
//! `KILLS_SEED=7 cargo test --test kills forty` runs one job alone, and `7..20` several.

#[path = "../support/mod.rs"]
mod support;

mod attempt;
mod diary;
mod job;
mod judge;
mod killer;
mod layout;
mod listener;
mod proxy;
mod scenario;
mod script;
mod store;
mod tripwire;
mod view;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use job::Job;
use killer::Landed;
use layout::Style;
use scenario::{Aim, Fate, KILLS_PER_JOB, Kill, Place, Scenario, Victim};
use store::Bucket;

/// They mostly sleep.
const JOBS_AT_ONCE: usize = 16;

#[test]
fn forty_kills_tear_and_lose_nothing() {
    match std::env::var("KILLS_SEED") {
        Ok(seeds) => {
            let number = |text: &str| text.parse::<u64>().expect("KILLS_SEED is N or N..M");
            let range = seeds.split_once("..").map(|(first, end)| number(first)..number(end));
            run_jobs(range.unwrap_or_else(|| number(&seeds)..number(&seeds) + 1));
        }
        Err(_) => run_jobs(0..10).assert_covers(40),
    }
}

#[test]
#[ignore = "takes minutes"]
fn five_hundred_kills_tear_and_lose_nothing() {
    run_jobs(10..135).assert_covers(500);
}

#[test]
fn without_checkpoint_the_script_sees_a_torn_save() {
    let mut scenario = Scenario { place: Place::Nowhere, shared_disk: true, ..Scenario::new(0) };
    let (aim, victim, request) = (Aim::Saving, Victim::AllNodes, Fate::Lost);
    scenario.kills = vec![Kill { after_saves: 0, aim, skip: 0, victim, fresh_disks: 0, request }];
    assert_eq!(scenario.layout.style, Style::Trainer);
    let fault = Job::new(scenario, None).run().unwrap_err();
    assert!(fault.contains("sees a torn save"), "{fault}");
}

#[test]
fn a_generation_that_vanishes_is_missed() {
    let mut job = Job::new(Scenario { place: Place::LocalPath, ..Scenario::new(1) }, None);
    job.finish().unwrap();
    std::fs::remove_dir_all(job.root.path().join("store/run").join(store::MANIFESTS)).unwrap();
    let fault = job.script.judge.lock().unwrap().check_store().map(drop).unwrap_err();
    assert!(fault.contains("is lost"), "{fault}");
}

#[derive(Default)]
struct Tally {
    kills: Vec<Landed>,
    saves: u64,
    starts: u64,
    resumes: u64,
    repeated: u64,
    failures: Vec<String>,
}

fn run_jobs(seeds: Range<u64>) -> Tally {
    if !Path::new("/proc/thread-self/children").exists() {
        support::cannot_run("a kernel that lists each process's children in /proc is needed");
    }
    let bucket = Arc::new(Bucket::start());
    let (seeds, tally) = (Mutex::new(seeds), Mutex::new(Tally::default()));
    let next_seed = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..JOBS_AT_ONCE {
            scope.spawn(|| {
                std::iter::from_fn(next_seed).for_each(|it| run_job(it, &bucket, &tally))
            });
            // Jobs that start together would want the processor at the same moments.
            std::thread::sleep(Duration::from_millis(170));
        }
    });
    let tally = tally.into_inner().unwrap();
    tally.print();
    assert!(tally.failures.is_empty(), "\n{}", tally.failures.join("\n\n"));
    tally
}

/// trainit cannot tell a long pause within a save from its end. So a job that fails after a busy
/// machine has made such a pause shows nothing, and runs again.
fn run_job(seed: u64, bucket: &Arc<Bucket>, tally: &Mutex<Tally>) {
    for tries_left in (0..3).rev() {
        let mut job = Job::new(Scenario::new(seed), Some(bucket));
        let (outcome, script) = (job.run(), job.script.clone());
        let mut tally = tally.lock().unwrap();
        if outcome.is_err() && script.progress.stalled.load(SeqCst) && tries_left > 0 {
            println!("seed {seed} runs again, as the machine stalled before {outcome:?}");
            println!("  see {}", job.keep_evidence().join("diary").display());
            tally.repeated += 1;
            continue;
        }
        tally.kills.append(&mut job.landed);
        tally.saves += script.progress.saves.load(SeqCst);
        tally.starts += script.progress.starts.load(SeqCst);
        tally.resumes += script.progress.resumes.load(SeqCst);
        if let Err(fault) = outcome {
            let kept = job.keep_evidence().join("diary");
            let failure = format!("KILLS_SEED={seed}: {fault}\n  see {}", kept.display());
            println!("{failure}\n  {:?}\n{}", script.scenario, last_lines(&script.diary.text()));
            tally.failures.push(failure);
        }
        return;
    }
}

fn last_lines(text: &str) -> &str {
    &text[text.rmatch_indices('\n').nth(60).map_or(0, |(at, _)| at + 1)..]
}

impl Tally {
    /// For each phase: kills of a node, of all nodes, of a rank, and stops.
    fn by_phase(&self) -> BTreeMap<Aim, [usize; 4]> {
        let mut counts = BTreeMap::<_, [usize; 4]>::new();
        for Landed { phase, victim, .. } in &self.kills {
            counts.entry(*phase).or_default()[match victim {
                Victim::Node(_) => 0,
                Victim::AllNodes => 1,
                Victim::Rank(_) => 2,
                Victim::Stop(_) => 3,
            }] += 1;
        }
        counts
    }

    fn print(&self) {
        println!("while        a node  all nodes  a rank  SIGTERM");
        for (phase, [node, all, rank, stop]) in self.by_phase() {
            println!("{:12}{node:7}{all:11}{rank:8}{stop:9}", format!("{phase:?}"));
        }
        let Self { kills, saves, starts, resumes, repeated, .. } = self;
        println!("{} kills, {saves} saves, {starts} starts, {resumes} from a save", kills.len());
        println!("{repeated} jobs ran again because the machine stalled");
    }

    fn assert_covers(&self, kills: usize) {
        assert_eq!(self.kills.len(), kills, "each job has {KILLS_PER_JOB}");
        assert!(self.resumes > self.starts / 6, "too few starts had a save to check");
        for phase in [Aim::Saving, Aim::Uploading, Aim::Pruning, Aim::Restoring] {
            let [node, all, ..] = self.by_phase().remove(&phase).unwrap_or_default();
            assert!(node + all > 0, "no node was killed while {phase:?}");
        }
    }
}
