//! What Hadoop's errors mean, whether a NameNode sent them or the `hadoop` command printed them.

use std::time::SystemTime;

use hdfs_native::HdfsError;

use crate::base::error::Error;
use crate::data::fault::{Fault, scrub};

const USE_THE_COMMAND: &str = "set TRAINIT_HDFS_CLIENT=hadoop to use the image's `hadoop` command";
const KERBEROS_REQUIRED: &str = "the server asks for Kerberos";
const TOKEN_REFUSED: &str = "the NameNode refused the token";
const UNKNOWN_OPERATION: [&str; 4] =
    ["No enum const", "UnsupportedOperation", "QueryParamException", "Invalid HTTP GET operation"];
const REFUSED: [&str; 7] = [
    "Permission denied",
    "AccessControlException",
    "AuthorizationException",
    "InvalidToken",
    "AccessDenied",
    "Access denied",
    "Forbidden",
];
const FULL: [&str; 4] =
    ["QuotaExceeded", "QuotaByStorageType", " quota ", "directory item limit of"];
const IN_THE_WAY: [&str; 8] = [
    "ParentNotDirectory",
    "FileAlreadyExists",
    "PathIsNotEmptyDirectory",
    "must both be directories",
    "is not a directory",
    "Is not a directory",
    "Is a directory",
    "destination directory is not empty",
];
const INVALID: [&str; 17] = [
    "InvalidPath",
    "Invalid path",
    "Invalid file name",
    "Invalid name",
    "not a valid DFS filename",
    "Pathname too long",
    "path component name limit",
    "is a reserved name",
    "IllegalArgument",
    "UnsupportedOperation",
    "SnapshotAccessControl",
    "UnresolvedPath",
    "UnresolvedLink",
    "NoLocationException",
    "RpcNoSuch",
    "VersionMismatch",
    "can't be moved",
];
const ABSENT: [&str; 3] =
    ["': No such file or directory", "FileNotFoundException", "File does not exist"];
const RETRYABLE: [&str; 15] = [
    "Call From",
    "Connection re",
    "timed out",
    "Timeout",
    "UnknownHost",
    "standby",
    "safe mode",
    "Could not obtain block",
    "Cannot obtain block length",
    "could only be ",
    "All datanodes",
    "Unable to close file",
    "Premature EOF",
    "local exception",
    "signal: ",
];

pub fn absent() -> Fault {
    Error::data("there is no such file or folder").hint("check the path").into()
}

/// For a file where a folder must be, or a folder where a file must be.
pub fn in_the_way(path: &str, found: &str) -> Fault {
    let wanted = if found == "file" { "a folder is needed" } else { "a file is to go" };
    let error = Error::settings(format!("{path} is a {found}, and {wanted} there"));
    error.hint(format!("choose another URL, or move that {found} away")).into()
}

pub fn is_in_the_way(fault: &Fault) -> bool {
    fault.is_refusal() && says(&fault.to_string(), &IN_THE_WAY)
}

pub fn folder_gone() -> Fault {
    Fault::Retryable("its folder was removed meanwhile".into())
}

pub fn draft_gone(path: &str) -> Fault {
    Error::infrastructure(format!("the upload was removed from {path} before it was published"))
        .hint("check that nothing else clears that folder while the job runs")
        .into()
}

pub fn kerberos_required() -> Fault {
    Error::settings(KERBEROS_REQUIRED)
        .hint("point HADOOP_CONF_DIR at the cluster's site configuration")
        .into()
}

pub fn is_kerberos_required(fault: &Fault) -> bool {
    fault.to_string().contains(KERBEROS_REQUIRED)
}

pub fn is_token_refused(fault: &Fault) -> bool {
    fault.to_string().contains(TOKEN_REFUSED)
}

pub fn is_unknown_operation(fault: &Fault) -> bool {
    says(&fault.to_string(), &UNKNOWN_OPERATION)
}

/// Whether the cluster uses something that only Hadoop's own client knows.
pub fn is_beyond_us(fault: &Fault) -> bool {
    matches!(fault, Fault::Fatal(error) if error.hint.as_deref() == Some(USE_THE_COMMAND))
}

pub fn clock_skew(server: &str, its_time: SystemTime) -> Fault {
    let (distance, side) =
        its_time.elapsed().map_or_else(|it| (it.duration(), "behind"), |it| (it, "ahead of"));
    let distance = humantime::format_duration(std::time::Duration::from_secs(distance.as_secs()));
    Error::settings(format!("this machine's clock is {distance} {side} that of {server}"))
        .hint("set the clock, for example with NTP; Kerberos usually allows five minutes")
        .into()
}

fn first_line(text: &str) -> String {
    scrub(text.lines().next().unwrap_or_default())
}

/// Sorts an exception that a server has thrown.
pub fn exception(class: &str, trace: &str) -> Fault {
    let class = class.rsplit('.').next().unwrap_or_default();
    let cause = format!("{class}: {}", first_line(trace));
    match class {
        "FileNotFoundException" => absent(),
        "SafeModeException" | "RetriableException" | "StandbyException" => Fault::Retryable(cause),
        _ if cause.contains("InvalidToken") => {
            let reason = cause.rsplit("InvalidToken: ").next().unwrap_or_default();
            Fault::Retryable(format!("{TOKEN_REFUSED}: {reason}"))
        }
        _ => permanent(&cause).unwrap_or(Fault::Retryable(cause)),
    }
}

pub fn fault(error: HdfsError) -> Fault {
    match error {
        HdfsError::FileNotFound(_) => absent(),
        HdfsError::RPCError(class, trace) | HdfsError::FatalRPCError(class, trace) => {
            exception(&class, &trace)
        }
        // The library turns to Kerberos if its token is about to end.
        HdfsError::OperationFailed(cause) if cause.contains("libgssapi") => {
            exception("InvalidToken", "it has reached the end of its life")
        }
        HdfsError::DataTransferError(cause) if cause.starts_with("All DataNodes failed") => {
            let advice = "if their addresses cannot be reached from here, set dfs.client.use.datanode.hostname";
            Fault::Retryable(format!("no DataNode that holds the block answered ({advice})"))
        }
        HdfsError::SASLError(_)
        | HdfsError::NoSASLMechanism
        | HdfsError::UnsupportedFeature(_)
        | HdfsError::UnsupportedErasureCodingPolicy(_) => {
            Error::settings(error.to_string()).hint(USE_THE_COMMAND).into()
        }
        HdfsError::InvalidPath(_)
        | HdfsError::InvalidArgument(_)
        | HdfsError::UrlParseError(_)
        | HdfsError::AlreadyExists(_)
        | HdfsError::IsADirectoryError(_) => Error::settings(first_line(&error.to_string())).into(),
        HdfsError::IOError(cause) => Fault::Retryable(format!("cannot talk to HDFS: {cause}")),
        _ => Fault::Retryable(first_line(&error.to_string())),
    }
}

/// The error, if it is one that no retry would mend.
fn permanent(cause: &str) -> Option<Fault> {
    let error = if says(cause, &INVALID) {
        Error::settings(cause)
            .hint("check the path; HDFS takes no `:` in a name, and no very long one")
    } else if says(cause, &IN_THE_WAY) {
        Error::settings(cause).hint("one name is wanted both as a file and as a folder")
    } else if says(cause, &REFUSED) {
        Error::settings(format!("access was refused: {cause}"))
            .hint("check the permissions; HADOOP_USER_NAME or the Kerberos ticket chooses the user")
    } else if says(cause, &FULL) {
        Error::infrastructure(cause).hint("free space or names in HDFS, or have the quota raised")
    } else {
        return None;
    };
    Some(error.into())
}

fn says(words: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| words.contains(phrase))
}

/// What `hadoop fs -VERB` itself said, one line for each path. Its loggers' noise may name any
/// exception, such as that for a log file that cannot be opened.
pub fn error_lines(stderr: &str) -> Vec<&str> {
    let is_own = |line: &&str| {
        let verb = line.split_once(": ").map_or("", |(verb, _)| verb.trim_start_matches('-'));
        ["ls", "stat", "cat", "cp", "put", "mv", "mkdir", "rm", "rmdir"].contains(&verb)
    };
    stderr.lines().filter(is_own).collect()
}

pub fn says_absent(line: &str) -> bool {
    says(line, &ABSENT) && !says(line, &REFUSED)
}

/// Sorts a failure of the command. Data is missing only if nothing else went wrong.
pub fn judge(stderr: &str) -> Fault {
    let no_ticket =
        ["GSS initiate failed", "Failed to find any Kerberos tgt", "Client cannot authenticate"];
    if says(stderr, &no_ticket) {
        return Error::settings("the cluster requires Kerberos, and there is no valid ticket")
            .hint("run kinit first, or name a ticket cache in KRB5CCNAME")
            .into();
    }
    if stderr.contains("SIMPLE authentication is not enabled") {
        let cause = "the cluster requires Kerberos, and Hadoop's configuration does not say so";
        let hint = "point HADOOP_CONF_DIR at the cluster's site configuration";
        return Error::settings(cause).hint(hint).into();
    }
    let error_lines = error_lines(stderr);
    let (line, words) = match error_lines.iter().find(|line| !says_absent(line)) {
        Some(&line) => (line, line),
        None if !error_lines.is_empty() => return absent(),
        None => {
            let mut lines = stderr.lines().filter(|line| !line.starts_with(['\t', ' ']));
            let last = lines.rfind(|line| !line.is_empty()).unwrap_or_default();
            if says_absent(last) {
                return absent();
            }
            (last, stderr)
        }
    };
    let cause = format!("hadoop: {}", scrub(line));
    match permanent(&cause) {
        Some(fault) if !line.contains("UnknownHost") => fault,
        _ if says(words, &RETRYABLE) => Fault::Retryable(cause),
        _ => {
            Error::settings(cause).hint("check that `hadoop fs -ls URL` works in the image").into()
        }
    }
}
