//! Staging and uploading, through the built binary, against real servers wherever one can be had.

#[path = "../support/mod.rs"]
mod support;

mod archives;
mod bucket_credentials;
mod bucket_mock;
mod bucket_reads;
mod bucket_writes;
mod checkpoints;
mod clashes;
mod clouds;
mod commits;
mod earlier_jobs;
mod formats;
mod fuzzing;
mod generations;
mod git;
mod hdfs;
mod hdfs_uploads;
mod http;
mod hub;
mod jobs;
mod kerberos;
mod keyless;
mod kit;
mod losses;
mod parts;
mod refusals;
mod released;
mod resume;
mod reuse;
mod room;
mod s3;
mod saved_files;
mod servers;
mod set_aside;
mod shards;
mod skips;
mod state_files;
mod viewfs;
mod web_sources;
mod webhdfs;
