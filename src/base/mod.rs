//! Small types and notations that every other part shares.

pub mod cluster;
pub mod crypto;
pub mod digest;
pub mod duration;
pub mod error;
pub mod frame;
pub mod outcome;
pub mod plural;
pub mod python;
pub mod secret;
pub mod shell;
pub mod sourced;
pub mod stored;
pub mod table;
pub mod tls;
pub mod words;
