//! Looking at a job from outside: before it runs, while it runs and afterwards.

pub mod doctor;
pub mod report;
pub mod status;
