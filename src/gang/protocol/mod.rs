//! The gang's messages and state machines. Events and the time come in, and actions go out.
//!
//! Every node has a `follower`, and the leader also has the `hub`. An `endpoint` is all that runs
//! on one node, and is what both the transport and the simulation drive. A `link` between the two
//! halves outlives its connections, so neither half ever sees a blip.

pub mod action;
mod downlinks;
pub mod endpoint;
mod follower;
mod hub;
pub mod ids;
pub mod link;
pub mod membership;
pub mod message;
pub mod rules;
mod seating;
#[cfg(test)]
mod simulation;
pub mod status;
mod uplink;
