//! What `--checkpoint` promises, seen from outside: real nodes on loopback, whose ranks do what the
//! test tells them. The store is a folder, or MinIO where it has to be slow or down.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)] // tests/data uses all of it.
#[path = "../data/bucket_mock.rs"]
mod bucket_mock;
#[allow(dead_code)] // The mock is built on it.
#[path = "../data/servers.rs"]
mod servers;

mod bucket;
mod site;

mod damage;
mod deaths;
mod disks;
mod keeping;
mod launchers;
mod lost_nodes;
mod no_url;
mod outages;
mod peers;
mod restoring;
mod rewinding;
mod rivals;
mod secrets;
mod sharing;
mod stops;
mod stored;
mod uploads;
mod wholeness;

use std::time::Duration;

/// These tests mostly wait for the quiet, so three run on each core unless the caller says
/// otherwise. The harness reads that setting before any test starts, hence the constructor.
#[used]
#[unsafe(link_section = ".init_array")]
static RUN_MORE_AT_ONCE: extern "C" fn() = {
    extern "C" fn set_threads() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        if std::env::var_os("RUST_TEST_THREADS").is_none() {
            // SAFETY: before `main` there is no other thread.
            unsafe { std::env::set_var("RUST_TEST_THREADS", (3 * cores).to_string()) };
        }
    }
    set_threads
};

/// Gives trainit the time to do what it must not: to take a save for whole, as it is quiet.
fn outlast_the_quiet() {
    std::thread::sleep(Duration::from_secs(3));
}

/// Runs the cases side by side, since they mostly sleep.
fn each<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}

/// The tree of these steps, as `Job::save` writes them.
fn saves(steps: &[u32], ranks: u32) -> String {
    let files = steps.iter().flat_map(|step| {
        let parts = (0..ranks).map(move |rank| format!("step-{step}/rank{rank}={step}"));
        [format!("step-{step}/.metadata={step}")].into_iter().chain(parts)
    });
    Vec::from_iter(files).join(" ")
}
