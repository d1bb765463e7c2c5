//! The modules depend on each other in the order that docs/architecture.md gives.

use std::path::{Path, PathBuf};

use crate::support::repo;

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn each_module_uses_only_those_after_it() {
    let page = std::fs::read_to_string(repo("docs/architecture.md")).unwrap();
    let table = page.split("\n## ").next().unwrap().lines().filter(|line| line.starts_with("| `"));
    let order: Vec<_> = table
        .flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2))
        .collect();
    let place = |module: &str| {
        order
            .iter()
            .position(|&name| name == module)
            .unwrap_or_else(|| panic!("`{module}` has no row"))
    };
    for file in sources(&repo("src")).into_iter().filter(|file| *file != repo("src/main.rs")) {
        let top = file.strip_prefix(repo("src")).unwrap().iter().next().unwrap();
        let own = top.to_str().unwrap().trim_end_matches(".rs");
        for rest in std::fs::read_to_string(&file).unwrap().split("crate::").skip(1) {
            let names = rest
                .strip_prefix('{')
                .map_or(vec![rest], |list| list.split('}').next().unwrap().split(", ").collect());
            for used in names
                .iter()
                .map(|name| name.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap())
            {
                assert!(place(used) >= place(own), "{} uses `{used}`", file.display());
            }
        }
    }
}
