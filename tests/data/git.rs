//! Real repositories.

use crate::kit::Scratch;
use crate::servers::{Answer, Web};
use crate::support::{Process, Signal, run, wait_until};

const GIT: &str =
    "export GIT_{AUTHOR,COMMITTER}_NAME=test GIT_{AUTHOR,COMMITTER}_EMAIL=test@localhost
    commit() { git add -A; git commit -qm \"$1\"; }";

fn repository(s: &Scratch) -> String {
    s.sh(&format!(
        "{GIT}; git init -qb main origin; cd origin; echo 1 | tee version old; commit first; git tag v1
         git checkout -qb feature/x; echo x >version; commit feature
         git checkout -q main; echo 2 >version; commit second"
    ));
    format!("git+file://{}", s.path("origin").display())
}

#[test]
fn any_ref_is_checked_out() {
    let s = Scratch::new();
    let url = repository(&s);
    let hash = format!("@{}", s.sh("git -C origin rev-parse --short=10 v1"));
    for (reference, version) in
        [("", "2"), ("@v1", "1"), ("@feature/x", "x"), (&hash, "1"), ("@refs/heads/main", "2")]
    {
        s.fetch(&format!("{url}{reference}"), "code").assert_success();
        assert_eq!(
            s.sh("cat code/version; git -C code status --porcelain"),
            version,
            "{reference}"
        );
    }
    s.fetch(&format!("{url}@absent"), "code").assert_code(65).assert_stderr_has("absent");
    s.sh("git clone -q --no-tags origin fork");
    s.fetch(&format!("git+file://{}@v1", s.path("fork").display()), "code").assert_code(65);
    s.fetch(&format!("{url}-absent"), "other").assert_code(65);
    s.fetch(&url, "origin").assert_code(2).assert_stderr_has("did not make");
}

#[test]
fn a_refresh_follows_the_branch_and_loses_no_work() {
    let s = Scratch::new();
    let url = repository(&s);
    s.fetch(&url, "code").assert_success();
    s.sh(&format!("{GIT}; touch code/built; cd origin; rm old; echo 3 >version; git commit -qa --amend -m rewritten"));
    s.fetch(&url, "code").assert_success();
    assert_eq!(
        s.sh("ls code; cat code/version; git -C code rev-parse --abbrev-ref @{u}"),
        "built\nversion\n3\norigin/main"
    );

    s.sh(&format!("{GIT}; echo mine >code/version; cd origin; echo 4 >version; commit fourth"));
    for _ in 0..2 {
        s.fetch(&url, "code").assert_code(2).assert_stderr_has("version");
    }
    s.sh(&format!("{GIT}; cd code; commit mine"));
    s.fetch(&url, "code").assert_code(2).assert_stderr_has("commits of its own");
    assert_eq!(s.text("code/version"), "mine\n");
}

#[test]
fn commits_on_a_branch_that_is_not_checked_out_are_kept() {
    let s = Scratch::new();
    let url = repository(&s);
    s.fetch(&url, "code").assert_success();
    // What the remote has dropped meanwhile is not the user's.
    s.fetch(&format!("{url}@v1"), "code").assert_success();
    s.sh(&format!("{GIT}; git -C origin commit -q --amend -m rewritten"));
    s.fetch(&url, "code").assert_success();

    s.sh(&format!("{GIT}; cd code; touch mine; commit mine; git checkout -q v1"));
    s.fetch(&url, "code").assert_code(2).assert_stderr_has("commits of its own on main");
    assert_eq!(s.sh("git -C code log -1 --format=%s main"), "mine");
}

#[test]
fn a_kill_in_mid_checkout_is_repaired() {
    let s = Scratch::new();
    let url = repository(&s);
    s.sh(&format!(
        "{GIT}; cd origin; echo 'version filter=slow' >.gitattributes; commit attributes"
    ));
    s.write(
        ".gitconfig",
        format!(
            "[filter \"slow\"]\nsmudge = touch {} && sleep 2 && cat\n",
            s.path("reached").display()
        ),
    );
    let doomed = Process::spawn(&mut s.fetching(&url, "code"));
    wait_until("the checkout is under way", || s.path("reached").exists());
    doomed.signal(Signal::SIGKILL);
    doomed.wait();
    s.write(".gitconfig", "");
    s.fetch(&url, "code").assert_success();
    assert_eq!(s.sh("cat code/version; git -C code status --porcelain"), "2");
}

#[test]
fn submodules_come_along() {
    let s = Scratch::new();
    repository(&s);
    s.sh(&format!("{GIT}; git init -qb main outer; cd outer; git -c protocol.file.allow=always submodule add -q ../origin lib; commit lib"));
    s.write(".gitconfig", "[protocol \"file\"]\nallow = always\n");
    s.fetch("git+outer@main", "code").assert_success();
    assert_eq!(s.text("code/lib/version"), "2\n");
}

#[test]
fn a_password_is_sent_but_neither_stored_nor_shown() {
    let s = Scratch::new();
    repository(&s);
    s.sh("git -C origin update-server-info");
    let root = s.path("origin/.git");
    let web = Web::start(move |asked| {
        match std::fs::read(root.join(asked.target[3..].split('?').next().unwrap())) {
            _ if asked.header("authorization") != "Basic bWU6aGlkZGVu" => {
                Answer::new(401, "").with("WWW-Authenticate", "Basic")
            }
            Ok(content) => Answer::new(200, content),
            Err(_) => Answer::new(404, ""),
        }
    });
    s.fetch(&format!("git+http://me:hidden@127.0.0.1:{}/r@main", web.port), "code")
        .assert_success()
        .assert_lacks("hidden");
    assert_eq!(s.sh("cat code/version; ! grep -r hidden code"), "2");
    run(&mut s.fetching(&format!("git+{}/r", web.url), "denied"))
        .assert_code(2)
        .assert_stderr_has("without a prompt");
}

#[test]
fn a_checkout_that_is_not_named_any_more_goes_unless_it_holds_work() {
    let s = Scratch::new();
    let url = repository(&s);
    s.sh("mkdir plain; echo 3 >plain/version");
    s.stage("plain").assert_success();
    s.stage(&url).assert_success().assert_lacks("aside");
    assert_eq!(s.sh("ls -A data | xargs; touch data/built"), ".git old version");
    s.stage("plain").assert_success().assert_lacks("aside");
    assert_eq!(s.contents("data"), "built= version=3");

    s.stage(&url).assert_success();
    s.sh(&format!("{GIT}; cd data; echo mine >version; git commit -qam mine"));
    s.stage("plain").assert_success().assert_stderr_has("set aside");
    assert_eq!(s.contents("data"), "built= version=3");
    assert_eq!(s.sh("cd .trainit-for-data.aside/*; git log -1 --format=%s; git status -s"), "mine");
}

#[test]
fn a_checkout_does_not_change_under_a_running_job() {
    let s = Scratch::new();
    let url = repository(&s);
    let _job = s.running(&url);
    s.stage(&url).assert_success();
    s.stage(&format!("{url}@v1")).assert_code(2).assert_stderr_has("running job");
    assert_eq!(s.text("data/version"), "2\n");
}

#[test]
fn untracked_files_in_a_checkouts_way_are_set_aside() {
    let s = Scratch::new();
    let url = repository(&s);
    s.sh("mkdir code; echo 1 >code/old; echo mine >code/version");
    s.fetch(&url, "code").assert_success();
    s.sh(&format!(
        "{GIT}; echo ignored | tee code/ignored >>code/.git/info/exclude
         cd origin; echo theirs >ignored; commit third"
    ));
    s.fetch(&url, "code").assert_success();
    assert_eq!(s.set_aside("code"), "ignored=ignored version=mine");
}

#[test]
fn a_checkout_clashes_with_other_sources() {
    let s = Scratch::new();
    let url = repository(&s);
    s.sh("mkdir patch; echo 1 >patch/old; echo 3 >patch/version");
    s.stage(&format!("{url}, patch")).assert_code(65).assert_stderr_has("`data/version` would be");
    s.stage(&format!("{url}, {{source: patch, overlay: true}}")).assert_success();
    assert_eq!(s.text("data/version"), "3\n");
    s.sh(&format!("{GIT}; cd origin; echo 4 >version; commit third"));
    s.stage(&format!("{url}, {{source: patch, overlay: true}}")).assert_success();
    assert_eq!(s.text("data/version"), "3\n");
    s.stage(&url).assert_success();
    assert_eq!(s.sh("cat data/version; git -C data status --porcelain"), "4");
}

#[test]
fn a_job_does_not_replace_the_repository_that_was_fetched() {
    let s = Scratch::new();
    let url = repository(&s);
    s.sh("git clone -q origin fork");
    s.fetch(&url, "data").assert_success();
    s.stage("git+fork").assert_code(2).assert_stderr_has("`trainit fetch` put there");
    s.stage(&format!("{url}@v1")).assert_success();
}

#[test]
fn a_repository_in_the_place_of_a_checkout_is_the_users() {
    let s = Scratch::new();
    let url = repository(&s);
    s.stage(&url).assert_success();
    s.sh("rm -rf data/.git; git init -q data; mkdir plain; touch plain/f");
    s.stage(&url).assert_code(2).assert_stderr_has("did not make");
    s.stage("plain").assert_success();
    assert!(s.path("data/.git").exists());
}
