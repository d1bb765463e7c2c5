//! The completions and manual pages, in the programs that read them.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use crate::share;
use crate::support::{need, repo, run, trainit};

/// A line typed so far, a word that must be offered, and one that must not.
const CASES: [(&str, &str, &str); 7] = [
    ("trainit pl", "plan", "fetch"),
    ("trainit ", "local", "__generate"),
    ("trainit --join-t", "--join-timeout", "--peer-timeout"),
    ("trainit --launcher ", "mpi", "torch"),
    ("trainit local --framework ", "tensorflow", "mpi"),
    ("trainit fetch --sh", "--shard", "--launcher"),
    ("trainit fleet st", "stop", "fetch"),
];

fn assert_completes(
    shell: &str,
    more: &[(&str, &str, &str)],
    script: impl Fn(&Path, &str) -> Command,
) {
    let shells = need("shells");
    let share = share();
    for (line, offered, not_offered) in CASES.iter().chain(more) {
        let mut command = script(&shells.join("bin").join(shell), line);
        let done = run(command.current_dir(&share).env("HOME", share.path()));
        let words: Vec<_> = done.assert_success().stdout.split_whitespace().collect();
        assert!(words.contains(offered) && !words.contains(not_offered), "{line:?}: {words:?}");
    }
}

#[test]
fn bash_completes() {
    let script = r#"
        source bash-completion/completions/trainit
        read -ra COMP_WORDS <<<"$0"
        [[ $0 != *" " ]] || COMP_WORDS+=("")
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _trainit trainit "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    assert_completes("bash", &[], |bash, line| {
        let mut bash = Command::new(bash);
        bash.args(["-c", script, line]);
        bash
    });
}

#[test]
fn fish_completes() {
    let script = "source fish/vendor_completions.d/trainit.fish; complete -C $argv[1] | cut -f1";
    assert_completes("fish", &[("trainit -- cat zs", "zsh/", "local")], |fish, line| {
        let mut fish = Command::new(fish);
        fish.args(["--no-config", "-c", script, line]);
        fish
    });
}

#[test]
fn zsh_completes() {
    assert_completes("zsh", &[("trainit -- cat zs", "zsh", "local")], |zsh, line| {
        let mut command = Command::new(zsh);
        command.arg("-f").arg(repo("tests/dist/complete.zsh")).arg(zsh).arg(line);
        command
    });
}

#[test]
fn every_subcommand_and_flag_is_in_the_manual() {
    let shells = need("shells");
    let share = share();
    let mut waiting = vec![Vec::<String>::new()];
    let mut pages = 0;
    while let Some(words) = waiting.pop() {
        let name = [&["trainit".to_owned()], &words[..]].concat().join("-");
        let mut mandoc = Command::new(shells.join("bin/mandoc"));
        mandoc.args(["-Thtml", "-Werror"]).arg(share.path().join(format!("man/man1/{name}.1")));
        let page = run(&mut mandoc);
        page.assert_success().assert_stdout_has(concat!("trainit ", env!("CARGO_PKG_VERSION")));
        pages += 1;

        let help = run(trainit().args(&words).arg("--help")).assert_success().stdout.clone();
        let first_words =
            help.lines().filter_map(|line| line.split([' ', '[']).find(|w| !w.is_empty()));
        for flag in first_words.filter(|word| word.starts_with("--")) {
            page.assert_stdout_has(flag);
        }
        let listed = help.lines().skip_while(|line| !line.ends_with("ommands:")).skip(1);
        let names =
            listed.take_while(|line| !line.is_empty()).map(|l| l[2..].split(' ').next().unwrap());
        let names = names.filter(|name| !["", "help"].contains(name));
        waiting.extend(names.map(|name| [&words[..], &[name.to_owned()]].concat()));
    }
    assert!(pages > 5, "only {pages} pages were read");
}

#[test]
fn a_folder_that_cannot_be_made_is_named() {
    let share = share();
    let file = share.path().join("file");
    File::create(&file).unwrap();
    run(trainit().arg("__generate").arg(&file))
        .assert_code(2)
        .assert_stderr_has("cannot write under");
    assert!(fs::metadata(file).unwrap().is_file());
}
