//! Buckets without keys.
