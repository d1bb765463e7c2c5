//! A disk that is too small is foreseen from the listing, and nothing is refused that fits.

use crate::kit::Scratch;
use crate::support::{Finished, Rig};

/// Runs a script in `/disk`, which holds 24 MiB. `/in` is served at `$WEB`.
fn on_a_small_disk(script: &str) -> Finished {
    let rig = Rig::new("image-busybox");
    let script = format!(
        "httpd -p 127.0.0.1:80 -h /in; WEB=http://127.0.0.1; cd /disk
         fill() {{ head -c $(($2 << 20)) /dev/urandom >$1; }}; {script}"
    );
    let node = rig.node("small").options(["--tmpfs=/disk:size=24m", "--tmpfs=/in"]);
    node.args(["sh", "-ec", &script]).start().wait()
}

#[test]
fn what_cannot_fit_is_refused_before_anything_is_written() {
    on_a_small_disk(
        r#"refused() { code=0; "$@" || code=$?; [ $code = 75 ]; }
        fill /in/large 30; cp /in/large /in/large.zip; fill /in/a 14; fill /in/b 14
        refused trainit fetch $WEB/large out
        refused trainit fetch $WEB/large.zip out
        refused trainit --data out=$WEB/a --data out=/in/b -- true
        trainit fetch $WEB/a out; cp /in/a /old; fill /in/a 15
        refused trainit fetch $WEB/a out; cmp /old out/a"#,
    )
    .assert_success()
    .assert_stderr_has("the disk is too small: `out` needs at least 30.0 MiB more, and 24.0 MiB")
    .assert_stderr_has("needs at least 28.0 MiB more")
    .assert_stderr_has("needs at least 15.0 MiB more, and 10.0 MiB are free")
    .assert_stderr_has("choose a larger volume")
    .assert_lacks("the disk is full");
}

#[test]
fn holes_padding_and_what_has_arrived_need_no_room() {
    on_a_small_disk(
        r#"fill /in/holes 1; truncate -s 40M /in/holes; echo x >>/in/holes; truncate -s 80M /in/holes
        trainit fetch /in/holes out; cmp /in/holes out/holes; rm -r out
        echo x >/x; tar -cf /in/padded.tar -C / x; truncate -s 30M /in/padded.tar
        trainit fetch $WEB/padded.tar out; cmp /x out/x; rm -r out
        fill /in/large 20; echo no >/in/b.tgz
        job() { trainit --data out=$WEB/large --data out=/in/b.tgz -- cmp /in/large out/large; }
        job && exit 1; job && exit 1
        mv .trainit-for-out.work/* .trainit-for-out.work/an-earlier-boot
        tar -czf /in/b.tgz -C / x; job"#,
    )
    .assert_success()
    .assert_stderr_has("`out` may not fit: it needs about 30.0 MiB more")
    .assert_stderr_has("resuming with 19.0 MiB of 20.0 MiB")
    .assert_lacks("too small");
}

#[test]
fn a_local_file_is_copied_whole_wherever_its_holes_are() {
    let s = Scratch::new();
    s.sh("mkdir in; cd in; truncate -s 17M empty late; echo x >>late; seq 999999 >early
          truncate -s 17M early; cat early late >none");
    s.fetch("in", "out").assert_success();
    s.sh("diff -r in out");
    s.fetch("in/late", "one").assert_success();
    s.sh("cmp in/late one/late; [ $(stat -c %b one/late) -le $(($(stat -c %b in/late) + 64)) ]");
}
