//! `--preload`: keeps a Python process in waiting for each of the node's next ranks.
//!
//! A `standby` is the rank's own command, which `sitecustomize.py` holds up once it has imported.
//! It is never forked, so its threads, random state and hash seed are those of a new process.

mod pool;
mod standby;

pub use self::pool::Pool;
