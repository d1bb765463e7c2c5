//! What one host's nodes will need. The nodes' own planner decides it, so that every mistake shows
//! before the first login.

use std::collections::BTreeMap;

use crate::base::error::Result;
use crate::base::sourced::{Origin, Sourced};
use crate::data;
use crate::fleet::protocol::{Env, Ports};
use crate::fleet::ssh::Target;
use crate::job::plan::{Job, Preset};
use crate::job::settings::{Settings, SetupStep};
use crate::os::host::Facts;

/// Tasks count up from the base port, so each job gets this many.
const PORT_BLOCK: u16 = 100;
/// Keeps the ports below the kernel's range for outgoing connections.
const PORT_BLOCKS: u16 = 32;

pub struct HostPlan {
    pub target: Target,
    /// One for each of its roles. Empty for a command that needs no plan.
    pub tasks: Vec<Job>,
    pub data: Vec<data::Request>,
    pub setup: Vec<SetupStep>,
    /// For its steps and for `exec`.
    pub env: Env,
}

impl HostPlan {
    /// A host prepares once for all its roles.
    pub fn new(target: Target, tasks: Vec<Job>, settings: &Settings) -> Self {
        let mut data = Vec::new();
        for request in tasks.iter().flat_map(|task| &task.data) {
            if !data.contains(request) {
                data.push(request.clone());
            }
        }
        // By position in the job file, so that steps for different roles keep their order.
        let mut steps: BTreeMap<usize, Vec<SetupStep>> = BTreeMap::new();
        for task in &tasks {
            let all = settings.setup.iter().flat_map(|setup| &setup.value).enumerate();
            let own = all.filter(|(_, s)| s.roles.is_empty() || s.roles.contains(&task.me().role));
            for ((position, _), mut step) in own.zip(task.setup.clone()) {
                if let Some(workdir) = &task.workdir {
                    step.dir = Some(workdir.join(step.dir.unwrap_or_default()));
                }
                let variants = steps.entry(position).or_default();
                variants.extend((!variants.contains(&step)).then_some(step));
            }
        }
        let vars = main_task(&tasks).map(|task| task.script_env(&task.command)).unwrap_or_default();
        let env = vars.into_iter().map(|(name, set)| (name, set.value)).collect();
        Self { target, tasks, data, setup: steps.into_values().flatten().collect(), env }
    }

    /// Whether an elastic job can go on without this host, as far as its plan is known.
    pub fn is_expendable(&self) -> bool {
        !self.tasks.is_empty() && self.tasks.iter().all(Job::is_expendable)
    }

    pub fn expand(&self, text: &str) -> Result<String> {
        main_task(&self.tasks).map_or_else(|| Ok(text.into()), |task| task.expand(text))
    }

    /// The job's ports. Each that is a default moves to the nearest block that is not `taken`.
    pub fn ports(&self, taken: &[Ports]) -> Option<Ports> {
        let task = main_task(&self.tasks)?;
        let gang = task.gang_port().unwrap_or(Ports::default().gang);
        let base = task.network.base_port.value;
        let choose = |setting: &Sourced<u16>, own: u16, other: u16, step: i16| {
            let used = taken.iter().flat_map(|ports| [ports.gang, ports.base]).chain([other]);
            let is_clear = |port: &u16| used.clone().all(|used| used.abs_diff(*port) >= PORT_BLOCK);
            let is_ours_to_move = setting.origin == Origin::Default && !taken.is_empty();
            let mut blocks = (0..PORT_BLOCKS as i16).map(|n| own.wrapping_add_signed(n * step));
            blocks.find(is_clear).filter(|_| is_ours_to_move).unwrap_or(own)
        };
        Some(Ports {
            gang: choose(&task.network.gang_port, gang, base, -(PORT_BLOCK as i16)),
            base: choose(&task.network.base_port, base, gang, PORT_BLOCK as i16),
        })
    }
}

/// Steps get this task's variables. It is one that trains, because a build may need the GPUs.
fn main_task(tasks: &[Job]) -> Option<&Job> {
    tasks.iter().find(|task| task.me().role.trains()).or(tasks.first())
}

/// The host's jobs, as far as they can be known from here.
pub fn tasks(settings: &Settings, index: usize, forwarded: &Env) -> Result<Vec<Job>> {
    let host_index = Some(Sourced::new(index as u32, "the fleet"));
    let settings = Settings { host_index, role: None, node_rank: None, ..settings.clone() };
    // This machine's hardware does not apply. A host with no `devices` counts its own GPUs later.
    let stand_ins = [("TRAINIT_SYSROOT", "/dev/null"), ("CUDA_VISIBLE_DEVICES", "0")];
    let forwarded = forwarded.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let env = forwarded.chain(stand_ins).map(|(name, value)| (name.into(), value.into())).collect();
    let hostname = settings.hosts.as_ref().map(|hosts| hosts.value[index].address.clone());
    let facts = Facts { env, hostname: hostname.unwrap_or_default(), ..Facts::default() };
    Job::for_each_role(&settings, &facts, &Preset::default())
}
