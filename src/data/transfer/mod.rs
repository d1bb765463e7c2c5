//! What every transfer runs on: threads, limits, retries and reports of progress.

pub mod buffers;
pub mod child;
pub mod limits;
pub mod progress;
pub mod retry;
pub mod session;
