//! Nodes that restore the same files get them from each other.

use crate::bucket::site_on;
use crate::support::Minio;

#[test]
fn new_nodes_take_one_copy_from_the_store() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    site.run("a b c", "", "fill step-1/rank$RANK 8192 $RANK");
    let fetched = relay.downloads.mib_during(|| site.run("d e f", "", ""));
    assert!((24..=30).contains(&fetched), "{fetched} MiB for 24");
    let whole = "step-1/rank0=0*8192K step-1/rank1=1*8192K step-1/rank2=2*8192K";
    ["d", "e", "f"].iter().for_each(|disk| assert_eq!(site.dir(disk), whole));
}

#[test]
fn a_replacement_gets_the_save_from_the_node_that_wrote_it() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let mut job = site.start("a b", "--max-restarts 1");
    job.on(0, "fill step-1/model 8192; mark 1");
    job.wait_until_safe("step-1");
    job.kill(1);
    let fetched = relay.downloads.mib_during(|| {
        job.bring_back(1, "c");
        job.next_attempt();
    });
    assert_eq!((fetched, site.dir("c")), (0, "step-1/.metadata=1 step-1/model=x*8192K".into()));
    job.end();
}

#[test]
fn a_copy_that_has_rotted_on_a_peer_gives_way_to_the_stores() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let mut job = site.start("a b", "--max-restarts 1");
    job.on(0, "fill step-1/model 4096; mark 1");
    job.wait_until_safe("step-1");
    job.kill(1);
    job.leader().wait_for("restart 1 of 1");
    site.sh("printf y 1<>a/out/step-1/model");
    let fetched = relay.downloads.mib_during(|| {
        job.bring_back(1, "c");
        job.next_attempt();
    });
    assert!(fetched >= 4, "{fetched} MiB");
    assert_eq!(site.dir("c"), "step-1/.metadata=1 step-1/model=x*4096K");
    job.end()[1].assert_stderr_has("fetching them again without other nodes");
}
