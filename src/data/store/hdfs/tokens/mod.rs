//! Delegation tokens, which stand in for Kerberos in every request to a secure cluster.

mod given;
mod handover;
mod issuer;
pub mod login;
pub mod token;
