//! Asks the programs that come with accelerators' drivers.

use std::io::ErrorKind::TimedOut;
use std::path::Path;
use std::time::Duration;

use crate::os::runner;

/// `nvidia-smi` takes seconds to wake eight idle GPUs, and hangs on a broken one.
const TOOL_TIMEOUT: Duration = Duration::from_secs(60);

/// How many GPUs `nvidia-smi` lists.
pub fn listed_gpus(nvidia_smi: &Path) -> Option<u32> {
    let list = output_of(nvidia_smi, "--list-gpus")?;
    Some(list.lines().filter(|line| line.starts_with("GPU ")).count() as u32)
}

/// What a vendor's tool prints, or `None` if it fails or hangs.
pub fn output_of(tool: &Path, argument: &str) -> Option<String> {
    let mut command = runner::command(tool, super::inherited::variables());
    command.arg(argument);
    let output = runner::blocking_output(command, TOOL_TIMEOUT);
    if output.as_ref().is_err_and(|error| error.kind() == TimedOut) {
        let tool = tool.display();
        tracing::warn!("`{tool} {argument}` did not finish, so its devices are not counted");
    }
    let output = output.ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
