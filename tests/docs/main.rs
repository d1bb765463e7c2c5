//! The documentation's commands run, its flags exist and its links lead somewhere.

#[path = "../support/mod.rs"]
mod support;

mod layers;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;

use support::{binary, repo, run, trainit};

fn pages() -> Vec<(PathBuf, String)> {
    let mut folders = vec![repo(""), repo("docs")];
    folders.extend(std::fs::read_dir(repo("examples")).unwrap().map(|entry| entry.unwrap().path()));
    let files =
        folders.iter().flat_map(std::fs::read_dir).flatten().map(|entry| entry.unwrap().path());
    let pages = files.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// The lines of fenced and indented blocks, with continued lines joined.
fn code_lines(page: &str) -> Vec<String> {
    let mut fenced = false;
    let joined = page.replace("\\\n", " ");
    let code = joined.lines().filter(|line| {
        fenced ^= line.starts_with("```");
        fenced || line.starts_with("    ")
    });
    code.map(|line| line.trim().trim_start_matches("$ ").to_owned()).collect()
}

#[test]
fn every_console_command_succeeds() {
    let path = format!("{}:/usr/bin:/bin", binary().parent().unwrap().display());
    let mut count = 0;
    for (_, page) in pages() {
        let dir = tempfile::tempdir().unwrap();
        let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
        for line in blocks.flat_map(str::lines).filter_map(|line| line.strip_prefix("$ ")) {
            run(Command::new("/bin/sh")
                .args(["-c", line])
                .current_dir(&dir)
                .env_clear()
                .env("PATH", &path))
            .assert_success();
            count += 1;
        }
    }
    assert!(count >= 6, "found only {count} commands");
}

#[test]
fn every_flag_and_make_target_in_a_command_exists() {
    let makefile = std::fs::read_to_string(repo("Makefile")).unwrap();
    let (mut helps, mut flags) = (HashMap::new(), 0);
    for (path, page) in pages() {
        for line in code_lines(&page) {
            let words: Vec<_> = line
                .split_whitespace()
                .take_while(|&word| !["--", "#", "|", "&&"].contains(&word))
                .collect();
            match words[..] {
                ["make", target, ..] => {
                    assert!(makefile.contains(&format!("\n{target}:")), "{path:?}: {line}")
                }
                ["trainit", first, ..] => {
                    let subcommand = match first {
                        "fleet" => &words[1..3],
                        _ if first.starts_with('-') => &["run"],
                        _ if first.chars().all(|c| c.is_ascii_lowercase()) => &words[1..2],
                        _ => continue,
                    };
                    let help = helps
                        .entry(subcommand.join(" "))
                        .or_insert_with(|| run(trainit().args(subcommand).arg("--help")).stdout);
                    let unquoted = line.split(['\'', '"']).step_by(2).collect::<String>();
                    for flag in words
                        .iter()
                        .filter(|word| word.starts_with("--") && unquoted.contains(*word))
                    {
                        let flag = flag.split('=').next().unwrap();
                        assert!(
                            help.split([' ', '\n', '[']).any(|word| word == flag),
                            "{path:?}: no {flag} for: {line}"
                        );
                        flags += 1;
                    }
                }
                _ => {}
            }
        }
    }
    assert!(flags >= 10, "found only {flags} flags");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(file.exists(), "{path:?}: {target}");
            let slug = |heading: &str| {
                let kept = heading
                    .to_lowercase()
                    .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
                kept.trim().replace(' ', "-")
            };
            let text = std::fs::read_to_string(&file).unwrap_or_default();
            let found = text.lines().any(|line| line.starts_with('#') && slug(line) == anchor);
            assert!(anchor.is_empty() || found, "{path:?}: {target}");
        }
    }
}

#[test]
fn the_readme_lists_every_page() {
    let readme = std::fs::read_to_string(repo("README.md")).unwrap();
    for (path, _) in pages().iter().filter(|(path, _)| path.starts_with(repo("docs"))) {
        assert!(
            readme.contains(&format!("(docs/{})", path.file_name().unwrap().display())),
            "{path:?}"
        );
    }
}
