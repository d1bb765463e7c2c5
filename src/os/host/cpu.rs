//! How many CPUs this container may use.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::{Pid, SysconfVar, sysconf};

use super::facts::{Facts, SYSROOT};

impl Facts {
    /// The machine's CPUs, whatever this container is allowed.
    pub fn host_cpus(&self) -> u32 {
        let online = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
        online.and_then(|count| u32::try_from(count).ok()).unwrap_or(1).max(1)
    }

    /// The CPUs that this process may be scheduled on. The kernel applies the cpuset to it.
    pub fn visible_cpus(&self) -> u32 {
        let listed = || {
            let status = self.read("/proc/self/status")?;
            let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
            count_ranges(list)
        };
        let affinity = || {
            let set = sched_getaffinity(Pid::from_raw(0)).ok()?;
            Some((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count() as u32)
        };
        // The file lists CPUs that are offline too, so only a stand-in root uses it.
        let count = if self.var(SYSROOT).is_some() { listed() } else { None };
        count.or_else(affinity).unwrap_or_else(|| self.host_cpus()).max(1)
    }

    /// The CPUs that can be kept busy under the cpuset and the quota: at least one.
    pub fn cpus(&self) -> u32 {
        self.visible_cpus().min(self.cpu_quota().unwrap_or(u32::MAX)).max(1)
    }

    /// The tightest quota, in whole CPUs, of this process's cgroup and those above it.
    fn cpu_quota(&self) -> Option<u32> {
        let quota = |group: &String| {
            let read = |file| self.read(&format!("{group}/{file}"));
            match read("cpu.max") {
                Some(limit) => ratio(limit.split_once(' ')?),
                None => ratio((&read("cpu.cfs_quota_us")?, &read("cpu.cfs_period_us")?)),
            }
        };
        self.cgroups("cpu").iter().filter_map(quota).min()
    }
}

/// `None` for `max` and `-1`, which mean no limit.
fn ratio((quota, period): (&str, &str)) -> Option<u32> {
    u32::try_from(quota.parse::<u64>().ok()?.checked_div(period.parse().ok()?)?).ok()
}

/// How many numbers a list such as `0-3,8` holds.
pub(super) fn count_ranges(list: &str) -> Option<u32> {
    list.split(',').map(str::trim).try_fold(0u32, |count, range| {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        count.checked_add(high.parse::<u32>().ok()?.checked_sub(low.parse().ok()?)?)?.checked_add(1)
    })
}
