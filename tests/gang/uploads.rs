//! What `--output` leaves in a store: a folder here. tests/data has the other stores.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::support::{Finished, Process, Signal, binary, run, trainit, wait_until};
use crate::{IDLE, Job, all_end};

/// A job whose nodes each have a disk of their own, and one store.
struct Site {
    job: Job,
    nodes: usize,
}

impl Site {
    fn new(nodes: usize, options: &str, script: &str) -> Self {
        let mut job = Job::new(nodes, options, script);
        job.options.push(format!("--output=out={}/store", job.dir.path().display()));
        (0..nodes).for_each(|rank| fs::create_dir(job.dir.path().join(rank.to_string())).unwrap());
        Self { job, nodes }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.job.dir.path().join(name)
    }

    fn sh(&self, script: &str) {
        run(Command::new("sh").args(["-ec", script]).current_dir(self.path(""))).assert_success();
    }

    fn start(&self, rank: usize) -> Process {
        self.job.start_with(rank, |node| node.current_dir(self.path(&rank.to_string())))
    }

    fn start_all(&self) -> Vec<Process> {
        (0..self.nodes).map(|rank| self.start(rank)).collect()
    }

    #[track_caller]
    fn run(&self, code: i32) -> Vec<Finished> {
        all_end(&self.start_all(), code, "")
    }

    /// As `name=text`, with the time left out of the names of folders that have one.
    fn store(&self) -> String {
        let mut found = BTreeMap::new();
        collect(&self.path("store"), "", &mut found);
        Vec::from_iter(found.iter().map(|(name, text)| format!("{name}={text}"))).join(" ")
    }

    /// What appears in these folders of the store, and with `-` what goes, while the job runs.
    fn events(&self, folders: &[&str]) -> String {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        let watch = |folder| {
            let path = self.path("store").join(folder);
            fs::create_dir_all(&path).unwrap();
            let kinds = AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE;
            (inotify.add_watch(&path, kinds).unwrap(), folder)
        };
        let watches: HashMap<_, &&str> = folders.iter().map(watch).collect();
        self.run(0);
        let events = std::iter::from_fn(|| inotify.read_events().ok()).flatten();
        let events = events.filter_map(|event| {
            let name =
                event.name?.into_string().ok().filter(|name| !name.starts_with(".trainit-"))?;
            let sign = if event.mask.contains(AddWatchFlags::IN_DELETE) { "-" } else { "" };
            Some(format!("{sign}{}{name}", watches[&event.wd]))
        });
        Vec::from_iter(events).join(" ")
    }
}

fn collect(folder: &Path, prefix: &str, found: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        let name = name.trim_start_matches(".trainit-").split("-20").next().unwrap();
        match fs::read_to_string(entry.path()) {
            Ok(text) => drop(found.insert(format!("{prefix}{name}"), text.trim().into())),
            Err(_) => collect(&entry.path(), &format!("{prefix}{name}/"), found),
        }
    }
}

/// `save NODE PATH TIME [TEXT]` writes a file on that node, dated so many seconds after 1970.
const SAVE: &str = r#"save() { [ $1 = $NODE ] || return 0
    mkdir -p "$(dirname out/$2)"; echo ${4:-$3} >out/$2; touch -d @$3 out/$2; }"#;

#[test]
fn every_nodes_files_arrive_and_other_bytes_at_one_path_are_kept_beside() {
    let script = r#"mkdir out; cd out; echo $NODE >shard$NODE; echo same >config; echo $NODE >log
        echo $((NODE > 0)) >pair; [ $NODE = 0 ] || echo $NODE >workers
        case $NODE in 0) echo old >log.node-1; echo file >mixed;; 1) mkdir mixed; echo 1 >mixed/in;; esac
        echo $NODE >"$(printf 'odd\377%%41')""#;
    let site = Site::new(3, "", script);
    site.run(0)[2].assert_stderr_has("`log.node-2`");
    assert_eq!(
        site.store(),
        "config=same log=0 log.node-1=old log.node-1.2=1 log.node-2=2 mixed.node-0=file mixed/in=1 \
         odd\u{fffd}%41=0 odd\u{fffd}%41.node-1=1 odd\u{fffd}%41.node-2=2 pair=0 pair.node-1=1 \
         shard0=0 shard1=1 shard2=2 workers=1 workers.node-2=2"
    );
}

#[test]
fn a_shard_that_one_node_saved_anew_beats_the_copy_that_the_leader_staged() {
    let mut site = Site::new(2, "", "echo new$NODE >out/shard$NODE; chmod -R a+rX out");
    site.sh("for n in 0 1; do mkdir $n/out; echo old | tee $n/out/shard0 >$n/out/shard1; done");
    site.run(0);
    assert_eq!(site.store(), "shard0=new0 shard0.node-1=old shard1=new1 shard1.node-0=old");

    // Copies that came from the store are not put back beside their successors.
    site.sh("rm -r */out store/*; echo old | tee store/shard0 >store/shard1");
    site.job.options.push(format!("--data=out={}", site.path("store").display()));
    site.run(0);
    assert_eq!(site.store(), "shard0=new0 shard1=new1");
}

#[test]
fn outputs_whose_urls_lie_in_each_other_lose_nothing() {
    let script = "mkdir -p out/logs logs; echo 1 >out/logs/t; echo 22 >logs/t; cp -p logs/t logs/u; cp -p logs/u out/logs";
    for nodes in [1, 2] {
        let mut site = Site::new(nodes, "", script);
        site.job.options.push(format!("--output=logs={}", site.path("store/logs").display()));
        site.run(0);
        assert_eq!(site.store(), "logs/t=1 logs/t.node-0=22 logs/u=22");
    }
}

#[test]
fn a_shared_folder_goes_up_once_with_what_its_links_lead_to_on_each_node() {
    let site =
        Site::new(2, "", "echo $NODE >out/shard$NODE; echo $NODE >local; echo $NODE >>out/log");
    site.sh("mkdir shared; ln -s ../shared 0/out; ln -s ../shared 1/out; ln -s /proc/self/cwd/local shared/own");
    let ended = site.run(0);
    ended[0].assert_stderr_has(": 4 files");
    ended[1].assert_stderr_has(": 1 file");
    assert!(site.store().ends_with(" own=0 own.node-1=1 shard0=0 shard1=1"), "{}", site.store());
    assert_eq!(fs::read_dir(site.path("shared")).unwrap().count(), 4);
}

#[test]
fn a_listing_that_no_single_message_holds_still_arrives() {
    let script = r#"mkdir out; cd out; seq -f "$NODE-$(printf %0200d 0)-%g" $((NODE * 6000)) | xargs -r touch"#;
    let mut site = Site::new(2, "", script);
    // In memory, where flushing so many files takes no time.
    let store = tempfile::tempdir_in("/dev/shm").unwrap();
    *site.job.options.last_mut().unwrap() = format!("--output=out={}", store.path().display());
    site.run(0);
    assert_eq!(fs::read_dir(store.path()).unwrap().count(), 6000);
}

#[test]
fn the_newest_save_goes_first_in_the_order_of_writing_and_its_markers_last() {
    let script = format!(
        "{SAVE}
        save 0 step1/a 1; save 1 step1/b 2; save 0 step1/.metadata 3
        save 1 step2/z 4; save 0 step2/y 5; save 0 step2/.metadata 6; save 0 latest 7 step2
        save 1 step2/x 8; head -c 60M /dev/zero >big; [ $NODE = 0 ] || mv big out/step2/big
        touch -c -d @9 out/step2/big"
    );
    assert_eq!(
        Site::new(2, "", &script).events(&["", "step1/", "step2/"]),
        "step2/z step2/y step2/x step2/big step2/.metadata latest step1/a step1/b step1/.metadata"
    );
}

#[test]
fn a_save_that_is_replaced_in_place_has_no_marker_meanwhile() {
    let script = format!(
        "{SAVE}; save 0 last/a 1 new; save 1 last/b 2 new; save 0 last/.metadata 3 same; save 0 latest 4 last"
    );
    let site = Site::new(2, "", &script);
    site.sh("mkdir -p store/last; cd store; echo last >latest; cd last; echo old | tee a >b; echo same >.metadata");
    let events = site.events(&["", "last/"]);
    let withdrawn = ["-latest -last/.metadata", "-last/.metadata -latest"];
    let rest = withdrawn.iter().find_map(|start| events.strip_prefix(start));
    assert_eq!(rest, Some(" last/a last/b last/.metadata latest"), "{events}");
    assert_eq!(site.store(), "last/.metadata=same last/a=new last/b=new latest=last");
}

#[test]
fn a_failure_on_any_node_keeps_the_copies_that_are_replaced() {
    let script = "mkdir out; echo torn >out/shard$NODE; echo same >out/config; touch ../wrote$NODE
        [ $NODE = 0 ] || { until [ -e ../wrote0 ]; do sleep .01; done; exit 3; }";
    let site = Site::new(2, "", script);
    site.sh("mkdir store; cd store; echo good | tee shard0 >shard1; echo same >config");
    site.run(3)[0].assert_stderr_has("`.trainit-replaced-20");
    assert_eq!(
        site.store(),
        "config=same replaced/shard0=good replaced/shard1=good shard0=torn shard1=torn"
    );
}

#[test]
fn a_save_that_a_crash_tore_is_not_mixed_into_the_whole_one_in_the_store() {
    let markers =
        "c/.metadata c/model.safetensors.index.json c/__0.metadata c/checkpoint latest DONE";
    for (marker, is_staged) in markers.split(' ').flat_map(|it| [(it, false), (it, true)]) {
        let site =
            Site::new(1, "", "mkdir -p out/c; echo torn >out/c/a; echo new >out/log; exit 3");
        site.sh(&format!("mkdir -p store/c; cd store; echo good | tee c/a >c/b; echo c >{marker}"));
        if is_staged {
            site.sh("cp -r store 0/out");
        }
        site.run(3)[0].assert_stderr_has("`unfinished-20");
        let store = site.store().replace(&format!("{marker}=c "), "");
        assert_eq!(store, "c/a=good c/b=good log=new unfinished/c/a=torn");
        assert!(site.path("store").join(marker).exists());
    }
}

#[test]
fn a_new_marker_replaces_a_save_after_a_failure_only_with_all_its_shards() {
    for (shards, expected) in [
        (
            "c/s0",
            "c/DONE=old c/config=old c/s0=old c/s1=old unfinished/c/DONE=new unfinished/c/s0=new",
        ),
        (
            "c/s0 c/s1",
            "c/DONE=new c/config=old c/s0=new c/s1=new replaced/c/DONE=old replaced/c/s0=old replaced/c/s1=old",
        ),
    ] {
        let script = format!("mkdir -p out/c; cd out; echo new | tee {shards} c/DONE; exit 3");
        let site = Site::new(1, "", &script);
        site.sh("mkdir -p store/c; cd store/c; echo old | tee s0 s1 config DONE");
        site.run(3);
        assert_eq!(site.store(), expected);
    }
}

fn saving_then_idle() -> String {
    format!(
        "{SAVE}; save 0 c/a 1; save 1 c/b 2; save 2 c/c 3; save 0 c/.metadata 4; echo $NODE >out/log; {IDLE}"
    )
}

fn started(site: &Site) -> Vec<Process> {
    let nodes = site.start_all();
    nodes.iter().for_each(|node| drop(node.wait_for("up ")));
    nodes
}

#[test]
fn a_save_does_not_look_whole_without_a_node_that_was_lost() {
    let site = Site::new(3, "", &saving_then_idle());
    let nodes = started(&site);
    nodes[2].signal(Signal::SIGKILL);
    all_end(&nodes[..2], 75, "lost node")[0].assert_stderr_has("`c/.metadata` got the ending");
    assert_eq!(site.store(), "c/.metadata.unconfirmed=4 c/a=1 c/b=2 log=0 log.node-1=1");
}

#[test]
fn nor_does_it_once_an_empty_node_has_taken_that_ones_place() {
    let script =
        format!("[ -e ../again ] && exit; {}", saving_then_idle().replace("touch -d @$3", "touch"));
    let site = Site::new(2, "--max-restarts 1", &script);
    let mut nodes = started(&site);
    site.sh("touch again; rm -r 1/out");
    nodes[1].signal(Signal::SIGKILL);
    nodes[0].wait_for("restart 1 of 1");
    nodes[1] = site.start(1);
    all_end(&nodes, 0, "");
    assert_eq!(site.store(), "c/.metadata.unconfirmed=4 c/a=1 log=0");
}

#[test]
fn workers_that_lose_the_leader_upload_alone_and_replace_nothing() {
    let site = Site::new(3, "", &saving_then_idle());
    site.sh("mkdir -p store/c; echo old >store/c/b");
    let nodes = started(&site);
    nodes[0].signal(Signal::SIGKILL);
    all_end(&nodes[1..], 75, "on its own");
    let store = site.store();
    let logs = store.strip_prefix("c/b=old c/b.node-1=2 c/c=3 ");
    assert!(matches!(logs, Some("log=1 log.node-2=2" | "log=2 log.node-1=1")), "{store}");
}

#[test]
fn without_a_control_channel_no_nodes_bytes_are_lost() {
    let site =
        Site::new(3, "--gang off", "mkdir out; echo new >out/shard$NODE; echo $NODE >out/log");
    site.sh("mkdir store; echo old >store/shard1; touch -d yesterday store/shard1");
    site.run(0);
    let store = site.store();
    for kept in ["log=0 ", "=1 ", "=2 ", "replaced/shard1=old shard0=new shard1=new shard2=new"] {
        assert!(store.contains(kept), "{kept} in {store}");
    }
}

#[test]
fn urls_with_the_node_rank_keep_the_nodes_apart() {
    let mut site = Site::new(3, "", "[ $NODE = 0 ] || { mkdir out; echo $NODE >out/log; }");
    site.job.options.last_mut().unwrap().push_str("/%{node_rank}");
    site.run(0);
    assert_eq!(site.store(), "1/log=1 2/log=2");
}

#[test]
fn a_success_fails_if_no_node_has_the_folder() {
    for (nodes, own_urls) in [(1, ""), (2, ""), (2, "/%{node_rank}")] {
        let mut site = Site::new(nodes, "", "mkdir outs");
        site.job.options.last_mut().unwrap().push_str(own_urls);
        all_end(&site.start_all(), 65, "`out`: no node has it");
    }
    Site::new(2, "", "[ $NODE = 0 ] || mkdir out").run(0);
    Site::new(2, "", "exit 3").run(3);
}

#[test]
fn a_second_upload_sends_only_what_changed_and_times_are_kept() {
    let site = Site::new(1, "", "true");
    site.sh("mkdir -p 0/out/d; cd 0/out; echo 1 | tee a >d/b; touch -d @5 a d/b; touch -d @7 d");
    site.run(0);
    let copy = |name: &str| fs::metadata(site.path("store").join(name)).unwrap();
    assert_eq!([copy("a").mtime(), copy("d").mtime()], [5, 7]);
    let untouched = copy("a").ino();
    site.sh("echo 2 >0/out/d/b; touch -d @5 0/out/d/b");
    site.run(0)[0].assert_stderr_has(": 1 file").assert_stderr_has("1 unchanged");
    assert_eq!((site.store(), copy("a").ino()), ("a=1 d/b=2".into(), untouched));
}

#[test]
fn what_cannot_be_read_holds_back_nothing_else_and_is_named() {
    let site = Site::new(1, "", "");
    fs::copy(binary(), site.path("trainit")).unwrap();
    site.sh("mkdir -p store out/lost+found out/step1 out/step2; echo 1 | tee out/step1/a out/step1/DONE \
             out/step2/a out/step2/DONE; ln -s nowhere out/dangling; chmod 0 out/lost+found; chmod 777 . store");
    let upload = || {
        // Through a shell, which waits out another test's hold on the fresh copy.
        let mut command = Command::new("sh");
        command.args([
            "-c",
            "until ./trainit -V; do :; done; exec ./trainit --output=out=store -- true",
        ]);
        if nix::unistd::getuid().is_root() {
            command.uid(65534).gid(65534);
        }
        run(command.current_dir(site.path("")).env_clear().env("PATH", "/usr/bin:/bin"))
    };
    upload().assert_success();
    site.sh("rm -r store/*; cd out; mkdir shut; touch shut/in step2/b; ln -s shut/in link; chmod 0 shut step2/b");
    upload().assert_code(2).assert_stderr_has("`link`, `shut`, `step2/b`: cannot read");
    assert_eq!(site.store(), "step1/DONE=1 step1/a=1 step2/DONE.unconfirmed=1 step2/a=1");
    site.sh("chmod 700 out/shut out/lost+found");
}

#[test]
fn a_file_that_is_written_to_throughout_is_never_published_as_a_mix() {
    const SIZE: u64 = 24 << 20;
    let site = Site::new(1, "", "true");
    site.sh("mkdir 0/out store; echo old >store/model");
    let [model, log] =
        ["model", "log"].map(|name| fs::File::create(site.path("0/out").join(name)).unwrap());
    [&model, &log].iter().for_each(|file| file.set_len(SIZE).unwrap());
    let node = site.start(0);
    let mut round = 0u64;
    while node.is_running() {
        round += 1;
        [0, SIZE - 8].iter().for_each(|&at| model.write_all_at(&round.to_le_bytes(), at).unwrap());
        log.write_all_at(b"x", SIZE + round - 1).unwrap();
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
    // On a busy machine this thread may pause for a whole upload.
    let (ended, stored) = (node.wait(), fs::read(site.path("store/model")).unwrap());
    if stored == b"old\n" {
        ended.assert_code(65).assert_stderr_has("`model`: it kept changing");
    } else {
        let round_at = |at: u64| u64::from_le_bytes(stored[at as usize..][..8].try_into().unwrap());
        assert!(round_at(0).abs_diff(round_at(SIZE - 8)) <= 1);
    }
    let copy = fs::read(site.path("store/log")).unwrap();
    assert!(
        copy.len() as u64 >= SIZE && fs::read(site.path("0/out/log")).unwrap().starts_with(&copy)
    );
}

#[test]
fn a_leader_that_dies_during_the_upload_leaves_no_worker_waiting() {
    let script = "mkdir out; echo $NODE >out/shard$NODE; [ $NODE = 1 ] || truncate -s 2G out/big; touch -c -d @1 out/big";
    let site = Site::new(2, "", script);
    let nodes = site.start_all();
    wait_until("the leader uploads", || {
        let mut entries = fs::read_dir(site.path("store")).into_iter().flatten().flatten();
        entries.any(|entry| entry.metadata().is_ok_and(|found| found.len() > 100))
    });
    nodes[0].signal(Signal::SIGKILL);
    nodes[1].wait().assert_code(75);
    assert_eq!(fs::read(site.path("store/shard1")).unwrap(), b"1\n");
}

#[test]
fn mistakes_show_before_the_command_starts() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), "").unwrap();
    for (output, saying) in [
        ("out=s3:/bucket/run", "write s3://bucket/run"),
        ("out=gs:bucket", "write gs://bucket"),
        ("out=hdfs//nn/run", "write hdfs://nn/run"),
        ("out=me@host:runs", "over ssh"),
        ("out=host:/runs", "over ssh"),
        ("out=10.0.0.5:runs", "over ssh"),
        ("out=file:/tmp/x", "write file:///tmp/x"),
        ("out=store/run-$JOB_ID", "no shell has expanded"),
        ("out/*.pt=store", "no shell has expanded"),
        ("out=store/{node_rank}", "write %{node_rank}"),
        ("out=store/%{node_rank", "write %{node_rank}"),
        ("out=$(BUCKET)/run", "no shell has expanded it"),
        ("out=\"s3://bucket\"", "what stands before the scheme"),
        ("out=store/%{node-rank}", "did you mean %{node_rank}?"),
        ("out-%{job}=store", "%{job} is no placeholder"),
        ("out=file", "is not a folder"),
        ("out=file/below", "is not a folder"),
        ("out/opt=adam=store", "may be `out/opt` or `out/opt=adam`"),
    ] {
        run(trainit().current_dir(&dir).args(["--output", output, "--", "touch", "ran"]))
            .assert_code(2)
            .assert_stderr_has(saying);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "{output}");
    }
    run(trainit().current_dir(&dir).args(["doctor", "--output=out=file/below"]))
        .assert_code(1)
        .assert_stdout_has("is not a folder");
}

#[test]
fn an_equals_sign_or_a_colon_may_stand_in_a_path() {
    let site = Site::new(1, "", "");
    site.sh("mkdir -p corpus/year=2024; echo rows >corpus/year=2024/part");
    let job = |args: &str| {
        let script = "mkdir -p out/lr=0.1; cp data/part out/lr=0.1";
        run(trainit()
            .current_dir(site.path(""))
            .args(args.split(' '))
            .args(["--", "sh", "-c", script]))
    };
    job("--data corpus/year=2024 --output out/lr=0.1=store/at=12:30").assert_success();
    assert_eq!(site.store(), "at=12:30/part=rows");
    job("--data corpus/year=2025").assert_code(65).assert_stderr_has("corpus/year=2025");
    site.sh("mkdir 2024");
    job("--data corpus/year=2024").assert_code(2).assert_stderr_has("as both exist");
}
