//! mpirun and horovodrun, which run on the leader and reach the other nodes by `ssh`.

use crate::base::error::Result;
use crate::job::programs::fit::{Fit, Place, is_loopback};
use crate::job::programs::options::{Opt, Options, Syntax};
use crate::job::programs::program::KnownProgram;

/// `HOST slots=N` lines, as Open MPI, DeepSpeed and Horovod read them.
pub const HOSTFILE: &str = "hostfile";
/// `HOST:N` lines, for MPICH and Intel MPI.
pub const HYDRA_HOSTFILE: &str = "hydra-hostfile";
/// The name under which mpirun finds trainit's replacement for `ssh`.
pub const REMOTE_SHELL: &str = "trainit-rsh";

const TOTAL: &[&str] = &["np", "n", "c", "num-proc"];
const EACH: &[&str] = &["npernode", "N", "ppn", "perhost"];
const HOST_LIST: &[&str] = &["H", "host", "hosts"];
#[rustfmt::skip]
const HOST_FILES: &[&str] = &[
    "hostfile", "f", "machinefile", "default-hostfile", "rankfile", "rf", "app", "configfile",
    "host-discovery-script",
];

pub const MPIRUN: KnownProgram = KnownProgram {
    #[rustfmt::skip]
    executables: &[
        "mpirun", "mpirun.openmpi", "mpirun.mpich", "mpiexec", "mpiexec.openmpi", "mpiexec.mpich",
        "mpiexec.hydra", "orterun", "prterun",
    ],
    daemons: &["orted", "prte", "prted", "hydra_pmi_proxy", "hydra_bstrap_pr"],
    syntax: Syntax {
        switches: "allow-run-as-root oversubscribe nooversubscribe tag-output timestamp-output \
            merge-stderr-to-stdout report-bindings display-map display-allocation nolocal version \
            use-hwthread-cpus pernode bynode byslot bycore v verbose q quiet l prepend-rank d V rr \
            genvall genvnone envall envnone print-rank-map leave-session-attached debug-daemons",
        pairs: "mca gmca omca gomca prtemca pmixmca gpmixmca genv env",
        anywhere: "",
    },
    spans_nodes: |_| true,
    names_hosts,
    ranks_a_node,
    ..KnownProgram::new("mpirun", fit_mpirun)
};

pub const HOROVODRUN: KnownProgram = KnownProgram {
    executables: &["horovodrun"],
    modules: &["horovod.runner.launch"],
    syntax: Syntax {
        switches: "verbose disable-cache gloo mpi jsrun autotune hierarchical-allreduce \
            hierarchical-allgather timeline-mark-cycles stall-check tcp cb check-build t \
            mpi-threads-disable log-with-timestamp log-without-timestamp log-hide-timestamp \
            prefix-output-with-timestamp",
        pairs: "blacklist-cooldown-range",
        anywhere: "",
    },
    spans_nodes: |_| true,
    names_hosts,
    ranks_a_node,
    ..KnownProgram::new("horovodrun", fit_horovodrun)
};

fn names_hosts(options: &Options) -> bool {
    options.has(HOST_LIST) || options.has(HOST_FILES)
}

fn ranks_a_node(options: &Options, nodes: u32) -> Option<u32> {
    let total = options.number(TOTAL).filter(|_| !names_hosts(options));
    asked_of_each(options).map(|(_, each)| each).or(total.map(|total| total.div_ceil(nodes)))
}

/// The ranks a node, from `-npernode 4` or `--map-by ppr:4:node`.
fn asked_of_each(options: &Options) -> Option<(&Opt, u32)> {
    let mapped = options.get(&["map-by"]).and_then(|option| {
        let (each, _) = option.value.strip_prefix("ppr:")?.split_once(":node")?;
        Some((option, each.parse().ok()?))
    });
    options.get(EACH).zip(options.number(EACH)).or(mapped)
}

/// Checks the call, and returns whether it is to be given the job's hosts.
fn wants_hosts(fit: &Fit) -> Result<bool> {
    let (options, shape) = (fit.options, fit.shape);
    let (nodes, ranks) = (shape.nodes(), shape.procs.iter().sum::<u32>());
    if shape.place != Place::OnTheLeader || (nodes == 1 && !shape.procs_are_set && shape.gpus == 0)
    {
        return Ok(false);
    }
    let size = format!("the job has {ranks} ranks on {nodes} nodes");
    if names_hosts(options) {
        let has_one_place = |list: &str| {
            let mut hosts = list.split(',').map(|host| host.split(':').next());
            hosts.next().is_some_and(|first| hosts.all(|host| host == first))
        };
        let is_local = |list: &str| has_one_place(list) && list.split(',').all(is_loopback);
        let local = options.get(HOST_LIST).filter(|hosts| is_local(&hosts.value));
        return fit.refuse(local.filter(|_| shape.is_command && nodes > 1), size).map(|()| false);
    }
    let each = asked_of_each(options).map(|(option, each)| (option, each.saturating_mul(nodes)));
    let misfits = |&(_, total): &(_, u32)| total < nodes || (shape.procs_are_set && total != ranks);
    let misfit = options.get(TOTAL).zip(options.number(TOTAL)).or(each).filter(misfits);
    // A script may run a tool on fewer ranks than the job has.
    fit.refuse(misfit.map(|(option, _)| option).filter(|_| shape.is_command), size)?;
    Ok(misfit.is_none_or(|(_, total)| total > 1))
}

/// This sets variables, since the MPI flavours agree on neither the flag nor the file's form.
fn fit_mpirun(fit: &mut Fit) -> Result<()> {
    if fit.shape.place == Place::OnTheLeader {
        fit.offer("OMPI_ALLOW_RUN_AS_ROOT", 1, false);
        fit.offer("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", 1, false);
    }
    if !wants_hosts(fit)? {
        return Ok(());
    }
    let [slots, hydra] = [HOSTFILE, HYDRA_HOSTFILE].map(|name| fit.shape.folder.join(name));
    let files = [
        ("OMPI_MCA_orte_default_hostfile", &slots),
        ("PRTE_MCA_prte_default_hostfile", &slots),
        ("HYDRA_HOST_FILE", &hydra),
        ("I_MPI_HYDRA_HOST_FILE", &hydra),
    ];
    if fit.shape.nodes() > 1 && files.iter().all(|(name, _)| (fit.given)(name).is_none()) {
        fit.fitted.lacks.push("--hostfile $TRAINIT_HOSTFILE".into());
    }
    files.into_iter().for_each(|(name, file)| fit.offer(name, file.display(), false));
    // A rank that is bound to one core would share it with its data loaders.
    fit.offer("OMPI_MCA_hwloc_base_binding_policy", "none", false);
    fit.offer("PRTE_MCA_hwloc_default_binding_policy", "none", false);
    Ok(())
}

fn fit_horovodrun(fit: &mut Fit) -> Result<()> {
    if wants_hosts(fit)? {
        let shape = fit.shape;
        fit.add(TOTAL, &[&"-np", &shape.procs.iter().sum::<u32>()], false);
        let file = shape.folder.join(HOSTFILE);
        fit.add(HOST_FILES, &[&"--hostfile", &file.display()], shape.nodes() > 1);
    }
    Ok(())
}
