//! HDFS over HTTP.
