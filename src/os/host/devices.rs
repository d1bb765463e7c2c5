//! Accelerators and RDMA adapters, found by their device files and never by instance type.

use super::cpu::count_ranges;
use super::facts::Facts;
use super::vendor_tools::listed_gpus;

const AMD_VENDOR: &str = "0x1002";
pub(super) const RDMA_CLASS: &str = "/sys/class/infiniband";
/// Where WSL 2 mounts the Windows driver's libraries and tools.
const WSL: &str = "/usr/lib/wsl";
/// The physical cores of a Trainium2 or Trainium3 device. Earlier devices have fewer.
const GROUPED_CORES: u32 = 8;
/// How the names of other accelerators in `/dev` start: Neuron, TPUs and Gaudi, Ascend, Cambricon,
/// Moore Threads, Tecorigin, Jetson and WSL.
#[rustfmt::skip]
const OTHER_DEVICES: [&str; 11] = [
    "neuron", "accel", "hl", "davinci", "cambricon", "mtgpu", "tcaicard", "nvhost", "nvgpu", "nvmap",
    "dxg",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RdmaPort {
    pub device: String,
    pub port: u32,
}

impl Facts {
    /// The GPUs that a process would see. A list of visible devices, when set, alone decides.
    pub fn gpus(&self) -> u32 {
        self.gpus_under(|name| self.var_or_empty(name))
    }

    /// As `gpus`, for a process whose variables are `var`.
    pub fn gpus_under<'a>(&self, var: impl Fn(&str) -> Option<&'a str>) -> u32 {
        let lists = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
        if let Some(list) = lists.into_iter().find_map(var) {
            return count_visible(list);
        }
        let nvidia = self.numbered_devices("nvidia").len();
        if nvidia == 0 && self.exists("/dev/dxg") {
            return self.wsl_gpus();
        }
        if nvidia > 0 || !self.exists("/dev/kfd") {
            return nvidia as u32;
        }
        let is_amd = |node: &&String| {
            let vendor = self.read(&format!("/sys/class/drm/{node}/device/vendor"));
            node.starts_with("renderD") && vendor.as_deref() == Some(AMD_VENDOR)
        };
        self.list("/dev/dri").iter().filter(is_amd).count() as u32
    }

    /// Whether a node with no `gpus` has accelerators that trainit does not count.
    pub fn has_other_accelerators(&self) -> bool {
        let has = |folder: &str, is_one: &dyn Fn(&str) -> bool| {
            self.list(folder).iter().any(|name| is_one(name))
        };
        let hides_gpus = self.var_or_empty("CUDA_VISIBLE_DEVICES").is_some();
        let is_listed = |name: &str| OTHER_DEVICES.iter().any(|start| name.starts_with(start));
        self.var("PJRT_DEVICE").is_some_and(|device| device != "CPU")
            || has("/dev", &is_listed)
            // Newer TPUs, and Intel's GPUs.
            || has("/dev/vfio", &|name| name.parse::<u32>().is_ok())
            || (!hides_gpus && has("/dev/dri", &|name| name.starts_with("renderD")))
    }

    /// WSL 2 has one device file for GPUs of any make, so only NVIDIA's driver can count its own.
    fn wsl_gpus(&self) -> u32 {
        let mounted = self.system_path(&format!("{WSL}/lib/nvidia-smi"));
        let listed = listed_gpus(&self.program("nvidia-smi").unwrap_or(mounted));
        listed.unwrap_or_else(|| {
            // A container may have been given the driver without its tools.
            let stores = self.list(&format!("{WSL}/drivers")).into_iter();
            let mut folders = stores.map(|store| format!("drivers/{store}")).chain(["lib".into()]);
            let is_cuda = |file: &String| file.starts_with("libcuda.so");
            folders.any(|folder| self.list(&format!("{WSL}/{folder}")).iter().any(is_cuda)).into()
        })
    }

    /// The NeuronCores of AWS Trainium and Inferentia devices that a process would see.
    pub fn neuron_cores(&self) -> u32 {
        let visible = self.var("NEURON_RT_VISIBLE_CORES").and_then(count_ranges);
        let limited = || self.var("NEURON_RT_NUM_CORES")?.parse().ok();
        let cores_of = |device: &String| {
            let count = self.read(&format!("/sys/class/neuron_device/{device}/core_count"));
            // Older drivers do not say; Trn1 and Inf2 devices have two.
            self.logical_cores(count.and_then(|count| count.parse().ok()).unwrap_or(2))
        };
        let all = || self.numbered_devices("neuron").iter().map(cores_of).sum();
        visible.or_else(limited).unwrap_or_else(all)
    }

    /// What the Neuron runtime makes of one device's cores: from Trainium2 on, pairs by default.
    pub fn logical_cores(&self, physical: u32) -> u32 {
        let names = ["NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE"];
        let single = names.into_iter().find_map(|name| self.var(name)).map(str::trim) == Some("1");
        if physical == GROUPED_CORES && !single { physical / 2 } else { physical }
    }

    pub fn rdma_devices(&self) -> Vec<String> {
        self.list(RDMA_CLASS)
    }

    /// Whether the node has one of AWS's Elastic Fabric Adapters.
    pub fn has_efa(&self) -> bool {
        self.rdma_devices().iter().any(|device| {
            let event = self.read(&format!("{RDMA_CLASS}/{device}/device/uevent"));
            device.starts_with("efa")
                || event.is_some_and(|event| event.lines().any(|line| line == "DRIVER=efa"))
        })
    }

    /// The RDMA port behind a network interface.
    pub fn rdma_port(&self, interface: &str) -> Option<RdmaPort> {
        let net = format!("/sys/class/net/{interface}");
        if let Some(device) = self.list(&format!("{net}/device/infiniband")).into_iter().next() {
            // `dev_port` counts from 0 and RDMA ports from 1.
            let index = self.read(&format!("{net}/dev_port")).and_then(|i| i.parse::<u16>().ok());
            let port = u32::from(index.unwrap_or(0)) + 1;
            let ports = self.list(&format!("{RDMA_CLASS}/{device}/ports"));
            let port = if ports.len() == 1 { ports[0].parse().unwrap_or(port) } else { port };
            return Some(RdmaPort { device, port });
        }
        // VLANs and bonds have no device of their own, but RoCE's address table names them.
        self.rdma_devices().into_iter().find_map(|device| {
            let ports = format!("{RDMA_CLASS}/{device}/ports");
            let port = self.list(&ports).into_iter().find(|port| {
                let table = format!("{ports}/{port}/gid_attrs/ndevs");
                let names =
                    |gid| self.read(&format!("{table}/{gid}")).as_deref() == Some(interface);
                self.list(&table).into_iter().any(names)
            })?;
            Some(RdmaPort { device, port: port.parse().ok()? })
        })
    }

    /// `/dev/nvidia0`, but not `/dev/nvidiactl`.
    fn numbered_devices(&self, stem: &str) -> Vec<String> {
        let mut names = self.list("/dev");
        names.retain(|name| name.strip_prefix(stem).is_some_and(|n| n.parse::<u32>().is_ok()));
        names
    }
}

/// CUDA reads the list up to its first entry that names no device, such as `-1`.
fn count_visible(list: &str) -> u32 {
    let names_a_device = |entry: &&str| {
        entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    list.split(',').map(str::trim).take_while(names_a_device).count() as u32
}
