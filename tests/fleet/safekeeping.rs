//! The fleet removes nothing that is not its own, and trusts nothing that has gone.

use crate::site::{Site, assert_rows, row};

#[test]
fn delete_spares_what_a_step_only_moved_and_data_that_others_staged() {
    let Some(site) = Site::new(1) else { return };
    site.write("ours", "");
    site.write("theirs", "");
    site.job(
        1,
        "data: [code=/shared/work/ours, pool=/shared/work/ours]\n\
         setup: [{run: touch built, dir: code}, 'test -e moved || mv notes moved']\nfleet: {dir: w}",
    );
    site.on(
        0,
        "su ada -c 'mkdir ~/w; cd ~/w; touch notes; trainit fetch /shared/work/theirs pool'",
    );
    site.fleet("init -f job.yaml").assert_success();

    site.on(0, "rm /home/ada/w/code/*");
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["changed restored code, ran 2"]);
    assert_eq!(site.on(0, "ls /home/ada/w/code"), "built\nours\n");

    site.fleet("delete -f job.yaml").assert_success().assert_stdout_has("left pool");
    assert_eq!(site.on(0, "cd /home/ada/w; ls . pool"), ".:\nmoved\npool\n\npool:\nours\ntheirs\n");
}

#[test]
fn a_working_folder_with_the_only_copy_of_the_results_is_kept() {
    let Some(site) = Site::new(1) else { return };
    site.write("scripts/train", "#!/bin/sh\nmkdir out; echo weights >out/model");
    for (rest, code) in [("fleet: {collect: modle}", 0), ("output: [out=/dev/null/out]", 65)] {
        site.job(1, rest);
        let described =
            row(site.fleet("run -f job.yaml --scripts=scripts ./train").assert_code(code), "node1");
        let (_, kept) = described.split_once("kept ").unwrap();
        assert_eq!(site.on(0, &format!("cat {kept}/out/model")), "weights\n");
    }
}
