//! The reference pages say what the code does.

use std::collections::BTreeSet;

use crate::fixtures::{self, Fixture};
use crate::machine::Machine;
use crate::support::{repo, run, trainit};

fn page(name: &str) -> String {
    std::fs::read_to_string(repo(&format!("docs/{name}.md"))).unwrap()
}

#[test]
fn the_settings_page_lists_exactly_the_flags() {
    let help = run(trainit().args(["run", "--help"])).stdout;
    let name = |flag: &str| flag.split([' ', '[', '`']).next().unwrap().to_owned();
    let in_help = help.lines().filter_map(|line| line.strip_prefix("      --")).map(name);
    let page = page("settings");
    let on_page = page.lines().filter_map(|line| line.strip_prefix("| `--")).map(name);
    let flags: BTreeSet<_> = in_help.collect();
    assert!(flags.contains("join-timeout"));
    assert_eq!(on_page.collect::<BTreeSet<_>>(), flags);

    // Each is a key of the job file too. A key with no value is known, and sets nothing.
    Machine::new("a")
        .job(String::from_iter(flags.iter().map(|flag| format!("{flag}:\n"))))
        .plan("");
}

#[test]
fn the_job_file_on_the_settings_page_is_valid() {
    let page = page("settings");
    let job = page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(Machine::new("x").job(job).plan("--host-index 0").argv(0)[0], "/usr/bin/python3");
}

#[test]
fn every_platform_has_a_fixture_and_a_row() {
    let refusal = Machine::new("a").refuses("--platform ?", &[]).stderr;
    let names = refusal.split("choose from ").nth(1).unwrap().trim().split(", ");
    let page = page("platforms");
    for name in names.filter(|&name| name != "none") {
        assert!(
            fixtures::names().iter().any(|fixture| fixture == name),
            "no tests/plan/jobs/{name}.yaml"
        );
        assert_eq!(Fixture::load(name, str::to_owned).platform, name);
        assert!(page.contains(&format!("| `{name}` |")), "docs/platforms.md has no row for {name}");
    }
}

#[test]
fn the_frameworks_page_names_every_variable_that_is_set() {
    let page = page("frameworks");
    for gpus in [0, 2] {
        for args in ["--hosts a,b", "--hosts a,b --launcher node", "--hosts a,ps=b"] {
            let all =
                "--framework torch,jax,tensorflow,paddle --nproc-per-node 2 --interface lo -- x";
            for name in Machine::new("a").gpus(gpus).plan(&format!("{args} {all}")).envs()[0].keys()
            {
                assert!(page.contains(&format!("`{name}`")), "docs/frameworks.md lacks {name}");
            }
        }
    }
}
