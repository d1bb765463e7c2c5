//! Everything that reaches stdout, stderr and log files: the ranks' output and trainit's messages.

mod console;
mod files;
mod lines;
pub mod messages;
mod mode;
mod pump;
pub mod volume;

use std::time::{Duration, Instant};

pub use self::console::Stream;
pub use self::files::LogFile;
pub use self::lines::Style;
pub use self::mode::{Mode, mode, set_mode, wait_up_to};
pub use self::pump::{Activity, Observer, Pump, Tail};

/// Only a process outside the job can still hold a pipe open.
const OPEN_PIPE_DEADLINE: Duration = Duration::from_millis(500);
const CATCH_UP_DEADLINE: Duration = Duration::from_millis(500);

/// Waits until all output is written, for as long as readers and volumes keep taking it, and says
/// what was dropped.
pub async fn flush() {
    let started = Instant::now();
    // Each stage is asked in the order in which output flows, so that none is missed on its way.
    wait_up_to(Duration::MAX, || {
        let pumping = pump::any_has_more(started.elapsed() < OPEN_PIPE_DEADLINE);
        pumping | files::hold_up_exit(started) | console::holds_up_exit()
    })
    .await;
    files::report_losses();
    console::report_losses();
    wait_up_to(Duration::MAX, console::holds_up_exit).await;
}

/// Gives the last output of processes that have ended a moment to reach their files.
pub async fn let_files_catch_up() {
    wait_up_to(CATCH_UP_DEADLINE, || pump::any_has_more(false) || files::are_behind()).await;
}
