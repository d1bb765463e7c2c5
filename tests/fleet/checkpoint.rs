//! No command of a fleet loses a save.

use crate::site::Site;

/// Makes the save after the one that it is given, in the folder `$1`.
const TRAIN: &str = r#"
step=$(( $(cat "${TRAINIT_RESUME_FROM:-/none}/model.pt" 2>/dev/null || echo 0) + 1 ))
mkdir -p "$1/step-$step"; echo $step >"$1/step-$step/model.pt"; echo "made $step""#;

#[test]
fn saves_in_the_hosts_folder_outlive_runs_and_delete() {
    let site = Site::new(2);
    site.write("src/train.sh", TRAIN);
    let job = "checkpoint: $FLEET_DIR/out\ncommand: sh train.sh $FLEET_DIR/out\n\
               setup: [mkdir -p out]\nfleet: {dir: w, scripts: src}";
    site.job(2, job);
    site.fleet("run -f job.yaml").assert_success().assert_stdout_has("made 1");
    site.fleet("status -f job.yaml").assert_stdout_has("checkpoint: `step-1` is safe, and ");
    site.fleet("delete -f job.yaml --all").assert_success();
    let second = site.fleet("run -f job.yaml");
    assert_eq!(second.assert_success().stdout.matches("made 2").count(), 2, "{second}");
    second.assert_lacks("set aside");
}

#[test]
fn a_fresh_folder_gets_its_saves_from_the_url() {
    let site = Site::new(1);
    site.write("src/train.sh", TRAIN);
    // As a rehearsal on the operator's machine leaves it.
    site.write("src/.trainit-for-out.checkpoint/rehearsal", "");
    site.job(1, "checkpoint: out=/var/tmp/store\ncommand: sh train.sh out\nfleet: {scripts: src}");
    site.fleet("run -f job.yaml").assert_success().assert_stdout_has("made 1");
    site.fleet("run -f job.yaml").assert_success().assert_stdout_has("made 2");
    assert_eq!(site.on(0, "find /home/ada -name rehearsal"), "");
}
