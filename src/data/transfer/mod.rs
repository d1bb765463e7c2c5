//! What every transfer runs on: threads, limits, retries and reports of progress.

pub mod buffers;
mod cache;
pub mod child;
pub mod engine;
pub mod limits;
pub mod progress;
pub mod retry;
pub mod session;
