//! Carries requests to WebHDFS, the HTTP interface of HDFS.

pub mod answer;
pub mod client;
pub mod servers;
