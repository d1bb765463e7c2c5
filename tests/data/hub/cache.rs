//! `hf://` sources in the hub's cache.

use std::process::Command;

use super::mock::Hub;
use super::{FILES, WEIGHTS};
use crate::kit::{Scratch, sha256};
use crate::support::{Process, run};

const CACHE: &str = ".cache/huggingface/hub";
const FOLDER: &str = ".cache/huggingface/hub/models--lab--net";

/// A file of `main`, found as the hub's client finds it.
fn cached(s: &Scratch, folder: &str, path: &str) -> Vec<u8> {
    s.read(&format!("{folder}/snapshots/{}/{path}", s.text(&format!("{folder}/refs/main"))))
}

#[test]
fn the_cache_is_known_by_the_clients_variables_or_by_its_name() {
    let (s, hub) = (Scratch::new(), Hub::plain());
    s.sh("echo x >x; tar czf packed x; mkdir real; ln -s real linked");
    let packed = s.read("packed");
    hub.commit("main", &[&FILES[..], &[("d/p.tar.gz", &packed), ("twin.bin", WEIGHTS)]].concat());
    for (variable, value, dest, folder) in [
        ("HF_HOME", "", CACHE, FOLDER),
        ("XDG_CACHE_HOME", "xdg", "xdg/huggingface/hub/", "xdg/huggingface/hub/models--lab--net"),
        ("HF_HOME", "~/linked", "./real/hub", "real/hub/models--lab--net"),
        ("HF_HUB_CACHE", "own", "own", "own/models--lab--net"),
        ("HF_HOME", "", "any/models--net", "any/models--net"),
    ] {
        run(hub.fetching(&s, "hf://lab/net", dest).env(variable, value)).assert_success();
        FILES.iter().for_each(|(path, content)| assert_eq!(cached(&s, folder, path), *content));
        assert_eq!(cached(&s, folder, "d/p.tar.gz"), packed);
        assert_eq!(cached(&s, folder, "twin.bin"), WEIGHTS);
        assert_eq!(s.sh(&format!("ls -A {folder}/.. | wc -l")), "1");
    }
    let mut sharded = hub.fetching(&s, "hf://lab/net", CACHE);
    run(sharded.arg("--shard=0/2")).assert_code(2).assert_stderr_has("plain folder");
}

fn job(s: &Scratch, hub: &Hub, sources: &[&str], script: &str) -> Command {
    let data = sources.iter().map(|it| format!("{{source: 'hf://{it}', dest: {CACHE}}}"));
    let mut job = s.job(&Vec::from_iter(data).join(", "), script);
    hub.aim(&mut job);
    job
}

/// Links `model.bin` of a commit to its blob, as the client does, and returns the link.
fn link_weights(s: &Scratch, commit: &str) -> String {
    let link = format!("{FOLDER}/snapshots/{commit}/model.bin");
    s.sh(&format!("mkdir -p $(dirname {link}); ln -s ../../blobs/{} {link}", sha256(WEIGHTS)));
    link
}

#[test]
fn jobs_share_a_cache_and_a_new_commit_brings_only_its_changes() {
    let (s, hub) = (Scratch::new(), Hub::plain());
    let job = |sources: &[&str], script| job(&s, &hub, sources, script);
    hub.commit("main", &FILES);
    let running =
        Process::spawn(&mut job(&["datasets/lab/net/en"], "echo training; exec sleep 99"));
    running.wait_for("training");
    let model = ["lab/net/config.json", "lab/net/*.bin"];
    run(&mut job(&model, "true")).assert_success().assert_lacks("warning");
    hub.commit("main", &[("config.json", b"[]"), ("model.bin", WEIGHTS)]);
    run(&mut job(&model, "true")).assert_success().assert_lacks("warning");
    assert_eq!(cached(&s, FOLDER, "config.json"), b"[]");
    assert_eq!(cached(&s, FOLDER, "model.bin"), WEIGHTS);
    assert_eq!(hub.resolves("model.bin"), 1);
    assert_eq!(s.sh(&format!("ls {FOLDER}/snapshots | wc -l")), "2");
    assert_eq!(cached(&s, &format!("{CACHE}/datasets--lab--net"), "en/test.csv"), b"test");
}

#[test]
fn what_the_client_has_cached_stays_and_is_downloaded_only_if_it_is_damaged() {
    for (blob, resolves) in [(WEIGHTS, 0), (&[b'x'; WEIGHTS.len()], 1)] {
        let (s, hub) = (Scratch::new(), Hub::plain());
        let (old, name) = (hub.commit("main", &[("model.bin", WEIGHTS)]), sha256(WEIGHTS));
        s.write(&format!("{FOLDER}/blobs/{name}"), blob);
        s.write(&format!("{FOLDER}/refs/main"), &old);
        let link = link_weights(&s, &old);
        // The client's own commit comes first, so that its link is one that trainit stages too.
        for files in [&FILES[..], &[("config.json", b"[]")], &FILES[..1]] {
            run(&mut hub.fetching(&s, "hf://lab/net", CACHE)).assert_success();
            assert_eq!(s.read(&link), WEIGHTS);
            hub.commit("main", files);
        }
        assert_eq!(cached(&s, FOLDER, "config.json"), b"[]");
        assert_eq!(hub.resolves("model.bin"), resolves);
    }
}

#[test]
fn what_trainit_has_cached_stays_for_the_client() {
    let (s, hub) = (Scratch::new(), Hub::plain());
    let stage = |source: &str| {
        let done = run(&mut job(&s, &hub, &[source], "true"));
        done.assert_success().assert_lacks("warning").assert_lacks("removing");
    };
    let first = hub.commit("main", &FILES);
    stage("lab/net");
    let link = link_weights(&s, &"0".repeat(40));
    for source in ["lab/net/config.json".into(), format!("lab/net@{first}/empty")] {
        stage(&source);
        FILES.iter().for_each(|(path, content)| assert_eq!(cached(&s, FOLDER, path), *content));
    }
    hub.commit("main", &[("config.json", b"[]")]);
    stage("lab/net");
    assert_eq!(cached(&s, FOLDER, "config.json"), b"[]");
    assert_eq!(s.read(&link), WEIGHTS);
}

#[test]
fn a_fleet_knows_each_repository_by_its_own_folder() {
    let (s, hub) = (Scratch::new(), Hub::plain());
    hub.commit("main", &FILES);
    let job = "data: ['hub=hf://lab/net', 'hub=hf://datasets/lab/net/en']\n\
               fleet: {exports: {HF_HUB_CACHE: hub}}";
    let fleet = |action| run(hub.aim(&mut s.fleet(job, &[action])));
    fleet("init").assert_success().assert_stdout_has("fetched hub/models--lab--net");
    // The cache itself has not become a destination, with bookkeeping in it or beside it.
    assert_eq!(
        s.sh("ls -A host/hub; ls -A host | grep for-hub || true"),
        "datasets--lab--net\nmodels--lab--net"
    );
    s.sh("rm -r host/hub/datasets--lab--net");
    fleet("init").assert_success().assert_stdout_has("restored hub/datasets--lab--net");
    fleet("delete").assert_success().assert_stdout_has("left hub/models--lab--net: it is in");
    assert_eq!(cached(&s, "host/hub/models--lab--net", "model.bin"), WEIGHTS);
    assert_eq!(s.sh("find host/hub -name '.trainit*'"), "");
}
