//! Signs of accelerators that trainit does not count, so that nothing moves their jobs to the CPU.

use super::Facts;

/// The starts of their names in `/dev`: Neuron, TPUs and Gaudi, Ascend, Cambricon, Moore Threads,
/// Tecorigin, Jetson and WSL.
#[rustfmt::skip]
const DEVICES: [&str; 11] = [
    "neuron", "accel", "hl", "davinci", "cambricon", "mtgpu", "tcaicard", "nvhost", "nvgpu", "nvmap",
    "dxg",
];

impl Facts {
    /// For a node on which `gpus` is 0.
    pub fn has_other_accelerators(&self) -> bool {
        let has = |folder: &str, is_one: &dyn Fn(&str) -> bool| {
            self.list(folder).iter().any(|name| is_one(name))
        };
        let hides_gpus = self.var_or_empty("CUDA_VISIBLE_DEVICES").is_some();
        let is_listed = |name: &str| DEVICES.iter().any(|start| name.starts_with(start));
        self.var("PJRT_DEVICE").is_some_and(|device| device != "CPU")
            || has("/dev", &is_listed)
            // Newer TPUs, and Intel's GPUs.
            || has("/dev/vfio", &|name| name.parse::<u32>().is_ok())
            || (!hides_gpus && has("/dev/dri", &|name| name.starts_with("renderD")))
    }
}
