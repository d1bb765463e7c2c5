//! This process's control groups, on either version.

use std::path::Path;

use super::facts::Facts;

/// Version 1 spells "no limit" as a number near the largest.
const NO_LIMIT: u64 = 1 << 60;

impl Facts {
    /// How many processes the kernel has killed here for lack of memory, where it tells.
    pub fn oom_kills(&self) -> Option<u64> {
        self.cgroups("memory").iter().find_map(|group| {
            let events = self.read(&format!("{group}/memory.events"));
            let events = events.or_else(|| self.read(&format!("{group}/memory.oom_control")))?;
            events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
        })
    }

    /// The tightest memory limit, in bytes.
    pub fn memory_limit(&self) -> Option<u64> {
        let limit = |group: &String| {
            let text = self.read(&format!("{group}/memory.max"));
            text.or_else(|| self.read(&format!("{group}/memory.limit_in_bytes")))?.parse().ok()
        };
        self.cgroups("memory").iter().filter_map(limit).filter(|&bytes| bytes < NO_LIMIT).min()
    }

    /// The folders that may hold a controller's files for our group and its parents, nearest first.
    pub(super) fn cgroups(&self, controller: &str) -> Vec<String> {
        let groups =
            self.read("/proc/self/cgroup").unwrap_or_else(|| format!("0::/\n1:{controller}:/"));
        let mut folders = Vec::new();
        for line in groups.lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let mut mounts = match controllers {
                "" => vec![""],
                _ if controllers.split(',').any(|name| name == controller) => {
                    vec![controllers, controller]
                }
                _ => continue,
            };
            mounts.dedup();
            // With no cgroup namespace the path is the host's, and only its last ancestor exists.
            for group in Path::new(path).ancestors().map(Path::display) {
                folders.extend(mounts.iter().map(|mount| format!("/sys/fs/cgroup/{mount}{group}")));
            }
        }
        folders
    }
}
