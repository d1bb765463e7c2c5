//! Asks the programs that come with accelerators' drivers.

use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::secret::TOKEN_VARIABLE;

/// `nvidia-smi` takes seconds to wake eight idle GPUs, and hangs on a broken one.
const TOOL_TIMEOUT: Duration = Duration::from_secs(60);

/// How many GPUs that `nvidia-smi` lists.
pub fn listed_gpus(nvidia_smi: &Path) -> Option<u32> {
    let list = output_of(nvidia_smi, "--list-gpus")?;
    Some(list.lines().filter(|line| line.starts_with("GPU ")).count() as u32)
}

/// What a vendor's tool prints, or `None` if it fails or hangs.
pub fn output_of(tool: &Path, argument: &str) -> Option<String> {
    let mut command = Command::new(tool);
    command.env_remove(TOKEN_VARIABLE);
    command.arg(argument).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let Some(output) = read_before(child.stdout.take()?, Instant::now() + TOOL_TIMEOUT) else {
        let tool = tool.display();
        tracing::warn!("`{tool} {argument}` did not finish, so its devices are not counted");
        // One that is stuck in its driver cannot be waited for; the init reaps it.
        let _ = child.kill();
        return None;
    };
    child.wait().ok()?.success().then(|| String::from_utf8_lossy(&output).into_owned())
}

/// Uses no thread, since the supervisor has yet to fork.
fn read_before(mut pipe: impl Read + AsFd, deadline: Instant) -> Option<Vec<u8>> {
    let (mut output, mut buffer) = (Vec::new(), [0; 4096]);
    loop {
        let left = PollTimeout::try_from(deadline.checked_duration_since(Instant::now())?).ok()?;
        if poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], left) == Ok(1) {
            match pipe.read(&mut buffer).ok()? {
                0 => return Some(output),
                count => output.extend(&buffer[..count]),
            }
        }
    }
}
