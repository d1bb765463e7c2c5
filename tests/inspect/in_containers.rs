//! As users reach them: by `docker run` and `docker exec`.

use crate::support::{Rig, TRAINIT, wait_until};

#[test]
fn status_on_a_worker_shows_the_whole_job_and_a_neighbour_sees_nothing() {
    let rig = Rig::new("image-busybox");
    let job = ["--hosts=a,b", "--", "sh", "-c", "echo up; sleep 600"];
    let nodes = ["a", "b"]
        .map(|name| rig.node(name).options(["--user=12345", "--read-only"]).args(job).start());
    nodes[1].wait_for("] up");
    wait_until("it shows both ranks", || {
        let shown = nodes[1].exec([TRAINIT, "status"]).stdout;
        shown.contains("rank 0") && shown.contains("rank 1")
    });
    let neighbour = rig.node("c").beside(&nodes[1]).args(["status"]).start();
    neighbour.wait().assert_code(75).assert_stderr_has("no trainit job answers");
}

#[test]
fn doctor_finds_what_a_default_container_lacks() {
    let rig = Rig::new("image-busybox");
    let doctor = rig.node("a").options(["--read-only", "--shm-size=64m"]);
    let ended = doctor.args(["doctor", "--launcher=mpi", "--data=/bin/sh"]).start().wait();
    ended
        .assert_code(1)
        .assert_stdout_has("problem  mpi")
        .assert_stdout_has("problem  data folder");
    ended.assert_stdout_has("it holds only 64.0 MiB");
}
