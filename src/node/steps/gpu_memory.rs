//! Between attempts, waits until the driver has freed the last ranks' GPU memory. It does that
//! some time after their processes are gone, and new ranks would run out of memory meanwhile.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::node::process::environment::Environment;
use crate::node::process::off_loop;
use crate::node::state::rounded;
use crate::os::runner;

const DEADLINE: Duration = Duration::from_secs(50);
const POLL: Duration = Duration::from_millis(200);
/// What the driver and other small users may add.
const SLACK_MIB: u64 = 512;

/// The MiB in use on each of the job's GPUs, by its index.
type Usage = BTreeMap<u32, u64>;

/// What was in use without the job's ranks; `None` while that is not known, as with no GPU.
#[derive(Default)]
pub struct AwaitGpuMemory(Rc<RefCell<Option<Usage>>>);

#[async_trait(?Send)]
impl Step for AwaitGpuMemory {
    async fn prepare(&self, node: &Node) -> Outcome {
        let (baseline, env) = (self.0.clone(), node.script_env());
        // The ranks need not wait for it, as they take longer to reach a GPU.
        tokio::task::spawn_local(async move { baseline.replace(query(&env, DEADLINE).await) });
        Ok(())
    }

    fn prepares_in_parallel(&self) -> bool {
        true
    }

    async fn between_attempts(&self, node: &Node) {
        let Some(baseline) = self.0.borrow().clone() else { return };
        let (began, env, mut has_said) = (Instant::now(), node.script_env(), false);
        while let Some(now) =
            query(&env, DEADLINE.saturating_sub(began.elapsed()).max(POLL * 10)).await
        {
            let extra =
                |(gpu, used): (&u32, &u64)| Some((*gpu, used.checked_sub(*baseline.get(gpu)?)?));
            let Some((gpu, mib)) = now.iter().filter_map(extra).find(|(_, mib)| *mib > SLACK_MIB)
            else {
                if has_said {
                    tracing::info!("the GPUs' memory is free after {}", rounded(began.elapsed()));
                }
                return;
            };
            if began.elapsed() >= DEADLINE {
                tracing::warn!(
                    "GPU {gpu} still holds {mib} MiB more than before the job; going on all the same"
                );
                // It may be another job's, which later restarts should not wait for again.
                self.0.replace(Some(now));
                return;
            }
            if !std::mem::replace(&mut has_said, true) {
                tracing::info!("waiting for GPU {gpu} to free {mib} MiB of the last attempt");
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

async fn query(env: &Environment, deadline: Duration) -> Option<Usage> {
    let mut command = runner::command("nvidia-smi", env.iter());
    command.args(["--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]);
    let output = off_loop::helper_output(command, deadline).await.ok()?;
    let visible = env.get("CUDA_VISIBLE_DEVICES").map(|list| list.to_string_lossy());
    let text = String::from_utf8_lossy(&output.stdout);
    let usage = Usage::from_iter(text.lines().filter_map(|line| parse(line, visible.as_deref())));
    Some(usage).filter(|usage| !usage.is_empty())
}

/// nvidia-smi lists every GPU, whichever the job may use.
fn parse(line: &str, visible: Option<&str>) -> Option<(u32, u64)> {
    let [index, uuid, used] = Vec::from_iter(line.split(',').map(str::trim))[..] else {
        return None;
    };
    let names_it = |name: &str| {
        name == index || (name.starts_with("GPU-") && uuid.starts_with(name)) || name.contains("%{")
    };
    let is_visible = visible.is_none_or(|list| list.split(',').map(str::trim).any(names_it));
    index.parse().ok().zip(used.parse().ok()).filter(|_| is_visible)
}
