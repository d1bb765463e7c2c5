//! Runs whole gangs against seeded schedules of delays, resets, cuts, crashes, stops and failures.
//!
//! Each container holds the product's `Endpoint`. `network` stands in for the transport, `schedule`
//! for the clock and the platform, and `supervisor` for the node.

mod checks;
mod network;
mod scale;
mod schedule;
mod supervisor;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;

use self::world::World;

const FAILED: &str = "failed with seed";

fn simulate(seeds: Range<u64>) {
    let run = |seed| {
        let world = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            world.run();
            world.check_endings();
            world.kinds_seen()
        });
        world.unwrap_or_else(|why| {
            let text = why.downcast_ref::<&str>().map(|text| text.to_string());
            let text = text.or(why.downcast_ref::<String>().cloned()).unwrap_or_default();
            [format!("{FAILED} {seed}: {text}")].into()
        })
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let mut seen = BTreeMap::<String, u64>::new();
    std::thread::scope(|scope| {
        let share = |first| {
            let own = seeds.clone().skip(first).step_by(threads);
            scope.spawn(move || Vec::from_iter(own.flat_map(run)))
        };
        for thread in Vec::from_iter((0..threads).map(share)) {
            thread.join().unwrap().into_iter().for_each(|it| *seen.entry(it).or_default() += 1);
        }
    });
    let failed = Vec::from_iter(seen.keys().filter(|kind| kind.starts_with(FAILED)));
    assert!(
        failed.is_empty(),
        "{} schedules: {:#?}",
        failed.len(),
        &failed[..failed.len().min(20)]
    );
    println!("{seen:#?}");
    // The schedules must reach every kind of event and ending, or the checks prove little.
    let codes = ["code 0", "code 1", "code 65", "code 75", "code 143"];
    let survived = [
        "restart",
        "large restart",
        "leader's return",
        "elastic leader's return",
        "blips",
        "spare",
        "shrinking",
        "growth",
        "notice",
        "secured save",
        "failing node",
        "kill of a cut-off node",
    ];
    let survived = survived.map(|event| format!("survived: {event}"));
    for kind in codes.map(String::from).into_iter().chain(survived) {
        let count = seen.get(&kind).copied().unwrap_or(0);
        assert!(count * 2000 > seeds.end - seeds.start, "{kind}: {seen:?}");
    }
}

#[test]
fn no_schedule_hangs_succeeds_falsely_or_mixes_attempts() {
    simulate(0..10_000);
}

#[test]
#[ignore = "heavy: 100,000 schedules"]
fn nor_does_any_of_many_more() {
    simulate(10_000..110_000);
}
