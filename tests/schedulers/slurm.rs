//! Debian's Slurm: a controller and two nodes, in containers.

use crate::support::{Finished, Node, Rig, repo, wait_until};

const NODES: [&str; 2] = ["n09", "n10"];
const REPORT: &str =
    r#"echo "rank $RANK of $WORLD_SIZE, $LOCAL_RANK on $SLURMD_NODENAME, meets at $MASTER_ADDR.""#;

fn start(rig: &Rig) -> Vec<Node> {
    let hosts = ["head", NODES[0], NODES[1]];
    let daemon = |name: &str| {
        let program = if name == "head" { "slurmctld" } else { "slurmd" };
        let script = format!(
            "mkdir -p /run/munge /tmp/state /tmp/spool && munged --force && exec {program} -D"
        );
        // Slurm looks its peers up once, which may be before their containers exist.
        rig.node(name)
            .options(hosts.map(|host| format!("--add-host={host}:{}", rig.address(host))))
            .mount(repo("tests/schedulers/slurm.conf"), "/etc/slurm/slurm.conf")
            .mount(repo("examples/slurm"), "/examples")
            .args(["sh", "-c", &script])
            .start()
    };
    let cluster = Vec::from(hosts.map(daemon));
    cluster[0].wait_for("Running as primary controller");
    let idle = || cluster[0].exec(["sinfo", "--noheader", "--states=idle", "--format=%D"]).stdout;
    wait_until("both nodes are idle", || idle().trim() == "2");
    cluster
}

#[track_caller]
fn assert_ranks(finished: &Finished, nodes: &[&str]) {
    finished.assert_success();
    for (rank, node) in nodes.iter().enumerate() {
        let local = nodes[..rank].iter().filter(|earlier| *earlier == node).count();
        let size = nodes.len();
        finished.assert_stdout_has(&format!(
            "rank {rank} of {size}, {local} on {node}, meets at {}.",
            nodes[0]
        ));
    }
    assert_eq!(finished.stdout.matches("meets at").count(), nodes.len(), "{finished}");
}

#[test]
#[ignore = "heavy: builds an image with Slurm"]
fn jobs_run_under_a_real_slurm() {
    let rig = Rig::new("slurm");
    let cluster = start(&rig);
    let shell = |line: &str, script: &str| {
        cluster[0].exec(["sh", "-c", &format!(r#"cd /shared && {line} sh -c "$0""#), script])
    };
    let [a, b] = NODES;

    shell("sbatch --wait --output=out /examples/train.sbatch", REPORT).assert_success();
    assert_ranks(&cluster[0].exec(["cat", "/shared/out"]), &[a, b]);
    assert_ranks(&shell("srun -N2 trainit --nproc-per-node 2 --", REPORT), &[a, a, b, b]);
    assert_ranks(
        &shell("srun -N2 -n3 --distribution=cyclic trainit --nproc-per-node 8 --", REPORT),
        &[a, a, b],
    );
    assert_ranks(&shell(&format!("srun -w {b} -n2 trainit --"), REPORT), &[b, b]);

    let failing = shell("srun -N2 trainit --", "[ $RANK = 1 ] && exit 3; exec sleep 600");
    failing
        .assert_code(3)
        .assert_stderr_has("rank 1 on n10")
        .assert_stderr_has("n09: task 0: Exited with exit code 3");
}
