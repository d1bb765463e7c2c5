//! The one binary works in any image, under any user.

use crate::job::assert_fails;
use crate::support::{Rig, TRAINIT, image, need};

/// With no files but Docker's own, names can only be resolved by the binary itself.
#[test]
fn scratch_containers_find_each_other_and_fetch_by_name() {
    let (rig, busybox) = (Rig::new("image-scratch"), image("image-busybox"));
    rig.write("www/samples.txt", "0 1 2");
    let store = rig.node("store").image(&busybox).option("--network-alias=files.team.test");
    let store = store.entrypoint("httpd").args(["-f", "-h", "/shared/www"]).start();
    store.wait_until_started();

    let by_search_list = ("a", "--dns-search=team.test".to_owned(), "files");
    let by_hosts_file = ("b", format!("--add-host=listed:{}", rig.address("store")), "listed");
    let nodes = [by_search_list, by_hosts_file].map(|(name, option, store)| {
        let data = format!("--data=/data=http://{store}/samples.txt");
        rig.node(name)
            .option(option)
            .args(["--hosts=a,b", &data, "--", TRAINIT, "--version"])
            .start()
    });
    for node in &nodes {
        node.wait().assert_success().assert_stdout_has(env!("CARGO_PKG_VERSION"));
        assert_eq!(node.read("/data/samples.txt").as_deref(), Some("0 1 2"));
    }
}

#[test]
fn names_may_resolve_late_and_follow_ndots() {
    let rig = Rig::new("image-busybox");
    let job = ["--hosts=a,b", "--", "cat", "/data/which"];
    let worker = rig.node("b").options(["--dns-search=test", "--dns-option=ndots:2"]);
    let worker = worker.args(["--data=/data=http://files.team/which"]).args(job).start();
    worker.wait_for("its name does not resolve");
    worker.wait_for("retrying");

    // The decoy would win if the name were first tried as it stands. The real store comes first, as the worker keeps asking.
    let serve = |name: &str, alias: &str| {
        rig.write(&format!("{name}/which"), name);
        let store = rig.node(name).option(format!("--network-alias={alias}")).entrypoint("httpd");
        let store = store.args(["-f", "-h", &format!("/shared/{name}")]).start();
        store.wait_until_started();
        store
    };
    let _stores = [serve("real", "files.team.test"), serve("decoy", "files.team")];
    let leader = rig.node("a").options(["--dns-search=test", "--dns-option=ndots:2"]);
    let leader = leader.args(["--data=/data=http://files.team/which"]).args(job).start();
    for node in [leader, worker] {
        node.wait().assert_success().assert_stdout_has("] real");
    }
}

#[test]
fn a_busybox_userland_runs_a_job_under_a_user_with_no_name() {
    let rig = Rig::new("image-busybox");
    let script = r#"echo "rank $RANK of $WORLD_SIZE as $(id -u)"; [ $RANK = 0 ] || exit 7"#;
    let nodes = ["a", "b"].map(|name| {
        rig.node(name)
            .option("--user=12345")
            .args(["--hosts=a,b", "--", "sh", "-c", script])
            .start()
    });
    assert_fails(&nodes[0], 7, &["rank 1"]);
    assert_fails(&nodes[1], 7, &["rank 1"]).assert_stdout_has("rank 1 of 2 as 12345");
}

#[test]
fn the_training_image_has_no_keys() {
    let rig = Rig::new("image-mpi");
    let search = "test -x /usr/sbin/sshd && ! grep -rls 'PRIVATE KEY' /etc /root /home";
    rig.node("a").args(["sh", "-c", search]).start().wait().assert_success();
}

#[test]
fn local_rehearses_an_mpi_job_without_root() {
    let (rig, digits) = (Rig::new("image-mpi"), need("digits"));
    let end = rig
        .node("laptop")
        .options(["--user=nobody", "--cap-drop=ALL", "--workdir=/tmp"])
        .mount(digits.join("digits.tar.gz"), "/digits.tar.gz")
        .mount(crate::support::repo("examples/digits"), "/example")
        .args(["local", "-n", "2", "--launcher=mpi", "--data=/digits.tar.gz"])
        .args(["--", "python3", "/example/train.py"])
        .start()
        .wait();
    end.assert_success()
        .assert_stdout_has("rank 1 of 2 has 750")
        .assert_stdout_has("test accuracy");
}
