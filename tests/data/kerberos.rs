//! Kerberos HDFS without Java.
