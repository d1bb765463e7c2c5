//! What every transfer runs on: threads, limits, retries and reports of progress.

pub mod buffers;
pub mod child;
pub mod connections;
pub mod engine;
pub mod limits;
pub mod progress;
pub mod retry;
pub mod session;
mod tuner;

pub use self::child::Child;
pub use self::engine::Engine;
pub use self::limits::{LimitSettings, Limits, Tally};
pub use self::progress::{Progress, Report};
pub use self::retry::{Backoff, retry, within};
pub use self::session::{Agreement, Session};
