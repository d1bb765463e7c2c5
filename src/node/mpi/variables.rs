//! MPI's settings that differ from node to node. They are variables, set by each node for itself,
//! and the user's own values win.

use std::ffi::OsString;
use std::path::Path;

use crate::node::process::environment::Environment;
use crate::os::host::read_text;

/// The shell that starts the shim sets these, and they describe it alone.
const SHELL_OWN: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];
const SCHEDULER_MARKERS: [&str; 4] = ["SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID"];

pub struct Node<'a> {
    pub interface: Option<&'a str>,
    pub user_options: &'a [String],
    /// From `parameters_in_files`.
    pub in_files: &'a [String],
    /// For MPI's session files. It is removed with the job, as mpirun may have to be killed.
    pub scratch: &'a Path,
    /// The same, for shared-memory segments.
    pub shared_memory: &'a Path,
    /// More ranks than cores share this machine.
    pub crowded: bool,
}

impl Node<'_> {
    /// For mpirun and its daemons.
    pub fn set_for_daemons(&self, env: &mut Environment) {
        env.set("TMPDIR", self.scratch);
        env.default_to("OMPI_ALLOW_RUN_AS_ROOT", "1");
        env.default_to("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        // Open MPI wants both, and a uid with no passwd entry has neither.
        env.default_to("HOME", self.scratch);
        env.set("SHELL", "/bin/bash");
        let interface = self.interface_unless_chosen(env, &["oob_tcp_if_", "prte_if_"]);
        // Open MPI 5 refuses loopback between daemons; on one machine any interface will do.
        if let Some(interface) = interface.filter(|&name| name != "lo") {
            env.set("OMPI_MCA_oob_tcp_if_include", interface);
            env.set("PRTE_MCA_prte_if_include", interface);
        }
    }

    pub fn set_for_rank(&self, env: &mut Environment) {
        env.default_to("HOME", self.scratch);
        // Copying straight between processes needs the right to trace them, which containers lack.
        env.default_to("OMPI_MCA_btl_vader_single_copy_mechanism", "none");
        env.default_to("OMPI_MCA_smsc", "^cma");
        env.default_to("OMPI_MCA_btl_vader_backing_directory", self.shared_memory);
        env.default_to("OMPI_MCA_btl_base_warn_component_unused", "0");
        if self.crowded {
            env.default_to("OMPI_MCA_mpi_yield_when_idle", "1");
        }
        if let Some(interface) = self.interface_unless_chosen(env, &["btl_tcp_if_"]) {
            env.set("OMPI_MCA_btl_tcp_if_include", interface);
            env.default_to("FI_TCP_IFACE", interface);
            env.default_to("FI_SOCKETS_IFACE", interface);
        }
    }

    /// Open MPI refuses to have interfaces both included and excluded.
    fn interface_unless_chosen(&self, env: &Environment, parameters: &[&str]) -> Option<&str> {
        let names = env.iter().filter_map(|(name, _)| name.to_str());
        let mut given =
            names.chain(self.user_options.iter().chain(self.in_files).map(String::as_str));
        let is_chosen = given.any(|word| parameters.iter().any(|name| word.contains(name)));
        self.interface.filter(|_| !is_chosen)
    }
}

/// Makes MPI start its daemons with `ssh`. Seeing a scheduler's variables, it would use `srun` or
/// the like, and start them outside the job's containers.
pub fn bypass_scheduler(env: &mut Environment) {
    // Since 23.11 Slurm sets these itself, and ssh would be handed its option for srun.
    let is_slurms = |(name, value): &(&OsString, &OsString)| {
        name.to_str().is_some_and(|name| name.contains("HYDRA_"))
            && (*value == "slurm" || *value == "--external-launcher")
    };
    let kept = env.iter().filter(|pair| !is_slurms(pair));
    *env = kept.map(|(name, value)| (name.clone(), value.clone())).collect::<Vec<_>>().into();
    if !SCHEDULER_MARKERS.iter().any(|name| env.get(name).is_some()) {
        return;
    }
    for name in ["OMPI_MCA_plm", "OMPI_MCA_ras", "PRTE_MCA_plm", "PRTE_MCA_ras"] {
        env.default_to(name, "^slurm,gridengine,tm,pbs,lsf");
    }
    env.default_to("HYDRA_RMK", "user");
    env.default_to("HYDRA_BOOTSTRAP", "ssh");
    env.default_to("I_MPI_HYDRA_BOOTSTRAP", "ssh");
}

/// The names that Open MPI's parameter files set. Images for Horovod often choose interfaces there.
/// This blocks for as long as the volumes of `HOME` and `PATH` do.
pub fn parameters_in_files(env: &Environment) -> Vec<String> {
    let own = env.get("HOME").map(|home| Path::new(home).join(".openmpi/mca-params.conf"));
    let installed = env.programs("mpirun").next().and_then(|mpirun| {
        Some(mpirun.canonicalize().ok()?.parent()?.with_file_name("etc/openmpi-mca-params.conf"))
    });
    let packaged = installed.as_ref().filter(|file| file.starts_with("/usr/etc"));
    let packaged = packaged.map(|_| "/etc/openmpi/openmpi-mca-params.conf".into());
    let mut names = Vec::new();
    for text in [own, installed, packaged].iter().flatten().filter_map(|file| read_text(file).ok())
    {
        let settings = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        names.extend(settings.filter_map(|line| Some(line.split_once('=')?.0.to_owned())));
    }
    names
}

/// The node's own environment, plus what mpirun added to the one that its daemon was given.
pub fn for_rank(node: &Environment, daemon: &Environment, shim: &Environment) -> Environment {
    let mut env = node.clone();
    for (name, value) in shim.iter() {
        if daemon.get(name) != Some(value) && !SHELL_OWN.iter().any(|own| name == own) {
            env.set(name, value);
        }
    }
    env
}
