//! What mpirun and the user's tools call as `ssh HOST COMMAND`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use tokio::sync::Mutex;

use super::session::{read_frame, send_stream, tag, write_frame};
use crate::base::error::{Context, Error, Result};
use crate::job::programs::REMOTE_SHELL;
use crate::node::helper_socket::{self, Reply, Request};
use crate::node::process::environment::Environment;
use crate::node::process::run_dir::own_path;

/// What ssh exits with when the fault is its own.
const SSH_FAILED: u8 = 255;
/// The options of ssh(1) that take a value.
const TAKES_VALUE: &str = "BDEFIJLOPQRSWbceilmopw";

#[derive(Debug, PartialEq)]
struct Invocation {
    host: String,
    command: OsString,
    reads_stdin: bool,
    in_background: bool,
}

pub fn run(arguments: &[OsString]) -> u8 {
    crate::os::init::release_signals();
    connect(arguments).unwrap_or_else(|error| {
        tracing::error!("{error}");
        SSH_FAILED
    })
}

fn connect(arguments: &[OsString]) -> Result<u8> {
    let (Some(call), Ok(run_dir)) = (parse(arguments), helper_socket::run_dir_from_environment())
    else {
        return Err(become_real_ssh(arguments, "no host of this job is named"));
    };
    if call.in_background {
        let mut again = Command::new(own_path()?);
        again.arg0(REMOTE_SHELL).args(["-n", "--", &call.host]).arg(&call.command);
        return again.spawn().map(|_| 0).or_infrastructure("going to the background");
    }
    let route = helper_socket::ask(&run_dir, &Request::Route { host: call.host.clone() }, None);
    match route.or_infrastructure("reaching trainit")? {
        (Reply::Ssh { argv }, _) => {
            let stdin = if call.reads_stdin { Stdio::inherit() } else { Stdio::null() };
            let error =
                Command::new(&argv[0]).args(&argv[1..]).arg(call.command).stdin(stdin).exec();
            Err(error).or_infrastructure("running ssh")
        }
        (Reply::Tunnel, stream) => tunnel(stream, &call)
            .or_infrastructure(format_args!("the shell on {} ended", call.host)),
        (Reply::Refused(reason), _) => Err(Error::settings(reason)),
        _ => Err(become_real_ssh(arguments, &format!("`{}` is not a node of this job", call.host))),
    }
}

/// Hosts outside the job, such as a git server, are the image's own client's business.
fn become_real_ssh(arguments: &[OsString], why: &str) -> Error {
    let own = std::env::current_exe().ok();
    let env = Environment::of_this_process();
    let real = env.programs("ssh").find(|path| path.canonicalize().ok() != own);
    match real.map(|ssh| Command::new(ssh).args(arguments).exec()) {
        Some(error) => Error::infrastructure(format!("running ssh: {error}")),
        None => Error::settings(format!("{why}, and the image has no ssh client"))
            .hint("the job's hosts are in the file that TRAINIT_HOSTFILE names"),
    }
}

/// Options are dropped: the job decides the port, the user and the keys.
fn parse(arguments: &[OsString]) -> Option<Invocation> {
    let (mut host, mut reads_stdin, mut words) = (None, true, arguments.iter().peekable());
    let (mut options_ended, mut in_background) = (false, false);
    // As in ssh, options may also follow the host.
    while let Some(word) = words
        .next_if(|word| host.is_none() || (!options_ended && word.as_bytes().starts_with(b"-")))
    {
        let word = word.to_str()?;
        match word.strip_prefix('-').filter(|_| !options_ended) {
            Some("-") => options_ended = true,
            Some(letters) => {
                let value_at = letters.find(|letter| TAKES_VALUE.contains(letter));
                let switches = &letters[..value_at.unwrap_or(letters.len())];
                reads_stdin &= !switches.contains('n');
                in_background |= switches.contains('f');
                if value_at.is_some_and(|at| at + 1 == letters.len()) {
                    words.next();
                }
            }
            None => host = word.rsplit('@').next().map(String::from),
        }
    }
    let command = words.cloned().collect::<Vec<_>>().join(" ".as_ref());
    let command = if command.is_empty() { "exec /bin/sh".into() } else { command };
    Some(Invocation { host: host?, command, reads_stdin, in_background })
}

fn tunnel(stream: UnixStream, call: &Invocation) -> io::Result<u8> {
    stream.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let code = runtime.block_on(async {
        let (mut reader, writer) = tokio::net::UnixStream::from_std(stream)?.into_split();
        let writer = Mutex::new(writer);
        write_frame(&writer, tag::COMMAND, call.command.as_bytes()).await?;
        crate::os::init::release_code();
        let input = async {
            // If the other end is gone, the reader below says so.
            let _ = match call.reads_stdin {
                true => send_stream(tokio::io::stdin(), tag::STDIN, &writer).await,
                false => write_frame(&writer, tag::STDIN, &[]).await,
            };
            std::future::pending().await
        };
        let output = async {
            loop {
                match read_frame(&mut reader).await? {
                    (tag::STDOUT, bytes) => {
                        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?
                    }
                    (tag::STDERR, bytes) => io::stderr().write_all(&bytes)?,
                    (_, code) => return Ok(code.first().copied().unwrap_or(SSH_FAILED)),
                }
            }
        };
        tokio::select! {
            never = input => never,
            code = output => code,
        }
    });
    // The thread that reads stdin may never return.
    runtime.shutdown_background();
    code
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_ssh_command_lines_as_tools_write_them() {
        for (line, host, command, reads_stdin) in [
            ("-x algo-2 orted -mca ess env", "algo-2", "orted -mca ess env", true),
            ("-o StrictHostKeyChecking=no -p 22 me@w1 true", "w1", "true", true),
            ("-2 -a -x -lroot w1 ls -l", "w1", "ls -l", true),
            ("w1 -p 22 -n hostname", "w1", "hostname", false),
            ("-ni key -- w1 -x", "w1", "-x", false),
            ("-onone=1 w1", "w1", "exec /bin/sh", true),
        ] {
            let words: Vec<_> = line.split(' ').map(OsString::from).collect();
            let expected = Invocation {
                host: host.into(),
                command: command.into(),
                reads_stdin,
                in_background: false,
            };
            assert_eq!(parse(&words), Some(expected), "{line}");
        }
        assert_eq!(parse(&["-V".into()]), None);
    }
}
