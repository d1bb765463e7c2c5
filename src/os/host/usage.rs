//! CPU, memory, network and RDMA figures from `/proc` and `/sys`. What is absent is left out.

use std::collections::BTreeMap;
use std::time::Instant;

use super::devices::RDMA_CLASS;
use super::facts::Facts;

pub type Values = BTreeMap<String, f64>;

/// `/proc/stat` counts in these on every Linux.
const TICKS_PER_SECOND: f64 = 100.0;
/// InfiniBand's data counters count words of four bytes.
const BYTES_PER_WORD: f64 = 4.0;

pub struct Usage<'a> {
    facts: &'a Facts,
    counters: Values,
    read_at: Instant,
}

impl<'a> Usage<'a> {
    pub fn new(facts: &'a Facts, now: Instant) -> Self {
        let mut usage = Self { facts, counters: Values::new(), read_at: now };
        usage.counters = usage.read_counters();
        usage
    }

    /// Levels as they are now, and rates since the last call.
    pub fn sample(&mut self, now: Instant) -> Values {
        let counters = self.read_counters();
        let seconds = now.duration_since(self.read_at).as_secs_f64();
        let mut values: Values = counters
            .iter()
            .filter_map(|(name, count)| Some((name.clone(), count - self.counters.get(name)?)))
            // A counter that wrapped or was reset says nothing about this interval.
            .filter(|(_, growth)| *growth >= 0.0 && seconds > 0.0)
            .map(|(name, growth)| (name, (growth / seconds * 1000.0).round() / 1000.0))
            .collect();
        values.extend(self.memory_bytes().map(|bytes| ("memory.bytes".to_owned(), bytes)));
        (self.counters, self.read_at) = (counters, now);
        values
    }

    /// Each counter has the name of the rate that is made from it.
    fn read_counters(&self) -> Values {
        let mut counters = Values::new();
        counters.extend(self.cpu_seconds().map(|seconds| ("cpu.cores".to_owned(), seconds)));
        self.add_network(&mut counters);
        self.add_rdma(&mut counters);
        counters
    }

    /// The top of the cgroup mount is the container in a container, and the machine otherwise.
    fn cpu_seconds(&self) -> Option<f64> {
        let v2 =
            || field(&self.facts.read("/sys/fs/cgroup/cpu.stat")?, "usage_usec").map(|us| us / 1e6);
        let v1 = || self.number("/sys/fs/cgroup/cpuacct/cpuacct.usage").map(|ns| ns / 1e9);
        let machine = || {
            let stat = self.facts.read("/proc/stat")?;
            let ticks = numbers(stat.lines().next()?.strip_prefix("cpu ")?);
            let [user, nice, system, _idle, _iowait, irq, softirq, ..] = ticks[..] else {
                return None;
            };
            Some((user + nice + system + irq + softirq) / TICKS_PER_SECOND)
        };
        v2().or_else(v1).or_else(machine)
    }

    /// The memory in use, without the file cache that the kernel can drop at once.
    fn memory_bytes(&self) -> Option<f64> {
        let cgroup = |dir: &str, usage: &str, cache: &str| {
            let droppable = field(&self.facts.read(&format!("{dir}/memory.stat"))?, cache)?;
            Some((self.number(&format!("{dir}/{usage}"))? - droppable).max(0.0))
        };
        let machine = || {
            let info = self.facts.read("/proc/meminfo")?;
            Some((field(&info, "MemTotal:")? - field(&info, "MemAvailable:")?) * 1024.0)
        };
        let v2 = || cgroup("/sys/fs/cgroup", "memory.current", "inactive_file");
        let v1 = || cgroup("/sys/fs/cgroup/memory", "memory.usage_in_bytes", "total_inactive_file");
        v2().or_else(v1).or_else(machine)
    }

    fn add_network(&self, counters: &mut Values) {
        let table = self.facts.read("/proc/net/dev").unwrap_or_default();
        for (name, columns) in table.lines().filter_map(|line| line.split_once(':')) {
            let name = name.trim();
            // A host has a veth for each container, and their traffic crosses a real interface too.
            if name == "lo" || name.starts_with("veth") {
                continue;
            }
            if let [received, _, _, _, _, _, _, _, sent, ..] = numbers(columns)[..] {
                counters.insert(format!("net.{name}.rx_bytes_per_s"), received);
                counters.insert(format!("net.{name}.tx_bytes_per_s"), sent);
            }
        }
    }

    fn add_rdma(&self, counters: &mut Values) {
        for device in self.facts.rdma_devices() {
            let ports = format!("{RDMA_CLASS}/{device}/ports");
            for port in self.facts.list(&ports) {
                for (way, words) in [("rx", "port_rcv_data"), ("tx", "port_xmit_data")] {
                    let standard = self.number(&format!("{ports}/{port}/counters/{words}"));
                    // EFA has only counters of its own.
                    let efa = || self.number(&format!("{ports}/{port}/hw_counters/{way}_bytes"));
                    let bytes = standard.map(|words| words * BYTES_PER_WORD).or_else(efa);
                    let name = format!("rdma.{device}:{port}.{way}_bytes_per_s");
                    counters.extend(bytes.map(|bytes| (name, bytes)));
                }
            }
        }
    }

    fn number(&self, path: &str) -> Option<f64> {
        self.facts.read(path)?.parse().ok()
    }
}

fn numbers(text: &str) -> Vec<f64> {
    text.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

/// The number after `key` in a file of `key value` lines.
fn field(text: &str, key: &str) -> Option<f64> {
    let mut words = text.split_whitespace();
    words.find(|word| *word == key)?;
    words.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use super::super::facts::SYSROOT;
    use super::*;

    /// The sample of a tree whose files went from their first text to their second in two seconds.
    fn sample(files: &[(&str, &str, &str)]) -> Vec<(String, f64)> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        files.iter().for_each(|(path, before, _)| write(path, before));
        let start = Instant::now();
        let facts =
            Facts::default().with_env(&[(SYSROOT.into(), root.path().display().to_string())]);
        let mut usage = Usage::new(&facts, start);
        files.iter().for_each(|(path, _, after)| write(path, after));
        usage.sample(start + Duration::from_secs(2)).into_iter().collect()
    }

    fn values(pairs: &[(&str, f64)]) -> Vec<(String, f64)> {
        pairs.iter().map(|(name, value)| (name.to_string(), *value)).collect()
    }

    const MACHINE: [(&str, &str, &str); 2] = [
        ("proc/stat", "cpu  100 0 50 900 7 0 0 0\n", "cpu  700 0 250 999 9 0 0 0\n"),
        ("proc/meminfo", "", "MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable: 60 kB\n"),
    ];

    #[test]
    fn a_container_counts_its_cgroup_and_a_machine_itself() {
        assert_eq!(sample(&MACHINE), values(&[("cpu.cores", 4.0), ("memory.bytes", 40960.0)]));
        let v2 = [
            ("sys/fs/cgroup/cpu.stat", "usage_usec 1000000\n", "usage_usec 4000000\n"),
            ("sys/fs/cgroup/memory.current", "", "5000\n"),
            ("sys/fs/cgroup/memory.stat", "", "active_file 7\ninactive_file 1000\n"),
        ];
        let v1 = [
            ("sys/fs/cgroup/cpuacct/cpuacct.usage", "0\n", "3000000000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "", "5000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "", "inactive_file 7\ntotal_inactive_file 1000\n"),
        ];
        for cgroup in [v2, v1] {
            let both = [&MACHINE[..], &cgroup].concat();
            assert_eq!(sample(&both), values(&[("cpu.cores", 1.5), ("memory.bytes", 4000.0)]));
        }
    }

    #[test]
    fn network_rates_are_per_interface() {
        let before = "face |bytes\n  lo: 1 0 0 0 0 0 0 0 1 0\n ib0:1000 1 0 0 0 0 0 0 50 1\n";
        let after = "face |bytes\n  lo: 9 0 0 0 0 0 0 0 9 0\n ib0:3000 2 0 0 0 0 0 0 70 2\n";
        assert_eq!(
            sample(&[("proc/net/dev", before, after)]),
            values(&[("net.ib0.rx_bytes_per_s", 1000.0), ("net.ib0.tx_bytes_per_s", 10.0)])
        );
    }

    #[test]
    fn rdma_words_become_bytes_and_a_reset_counter_is_left_out() {
        let files = [
            ("sys/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data", "100\n", "600\n"),
            ("sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data", "100\n", "3\n"),
            ("sys/class/infiniband/efa_0/ports/1/hw_counters/tx_bytes", "0\n", "64\n"),
        ];
        assert_eq!(
            sample(&files),
            values(&[
                ("rdma.efa_0:1.tx_bytes_per_s", 32.0),
                ("rdma.mlx5_0:1.rx_bytes_per_s", 1000.0)
            ])
        );
    }
}
