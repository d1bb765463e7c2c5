//! The source is as docs/architecture.md says: its paths exist, and imports run downwards only.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::repo;

type Module = Vec<String>;
/// For each part of a folder, the other parts that it imports, each with an example.
type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// A folder's `mod.rs`, which is one of its parts like any other.
const ITSELF: &str = "mod.rs";

fn read_modules(path: &Path, mut module: Module, modules: &mut BTreeMap<Module, String>) {
    if path.is_dir() {
        for entry in std::fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
            let name = entry.file_stem().unwrap().to_str().unwrap().to_owned();
            read_modules(&entry, [&module[..], &[name]].concat(), modules);
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        module.pop_if(|name| name == "mod" || name == "main");
        modules.insert(module, std::fs::read_to_string(path).unwrap());
    }
}

/// Every `a::b::c` outside comments and unit tests, with `a::{b, c}` spelled out.
fn paths(source: &str) -> Vec<Vec<String>> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let spaced = code.collect::<Vec<_>>().join(" ").replace("::{", " « ").replace("::", " › ");
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let spaced: String =
        spaced.chars().map(|c| if is_word(c) { c.into() } else { format!(" {c} ") }).collect();
    let (mut found, mut groups, mut path) = (Vec::new(), Vec::<Vec<String>>::new(), Vec::new());
    let mut continues = false;
    for token in spaced.split_whitespace() {
        if token == "«" {
            groups.push(std::mem::take(&mut path));
        } else if token != "›" {
            if !continues {
                found.push(std::mem::take(&mut path));
            }
            if token == "}" {
                groups.pop();
            } else if token.starts_with(is_word) || continues {
                if !continues {
                    path = groups.last().cloned().unwrap_or_default();
                }
                path.push(token.to_owned());
            }
        }
        continues = token == "›";
    }
    found.into_iter().filter(|path| path.len() > 1).collect()
}

/// The module of this crate that a path in `from` leads to, if any.
fn resolve(from: &Module, path: &[String], modules: &BTreeMap<Module, String>) -> Option<Module> {
    let ups = path.iter().take_while(|word| *word == "super").count();
    let whole = match path[0].as_str() {
        "crate" => path[1..].to_vec(),
        "self" => [from, &path[1..]].concat(),
        "super" => [&from[..from.len() - ups], &path[ups..]].concat(),
        _ if modules.contains_key(&[from, &path[..1]].concat()) => [from, path].concat(),
        _ => return None,
    };
    (0..=whole.len()).rev().map(|end| whole[..end].to_vec()).find(|to| modules.contains_key(to))
}

/// An import counts in the folder where the ways to its two ends part.
fn graphs(modules: &BTreeMap<Module, String>) -> BTreeMap<Module, Graph> {
    let mut graphs = BTreeMap::<Module, Graph>::new();
    for (from, source) in modules {
        for path in paths(source) {
            let Some(to) = resolve(from, &path, modules).filter(|to| to != from) else { continue };
            let depth = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            let part = |module: &Module| module.get(depth).cloned().unwrap_or(ITSELF.into());
            let imports = graphs.entry(to[..depth].to_vec()).or_default().entry(part(from));
            let example = format!("src/{} uses {}", from.join("/"), path.join("::"));
            imports.or_default().entry(part(&to)).or_insert(example);
        }
    }
    graphs
}

fn reaches<'a>(graph: &'a Graph, from: &'a str, goal: &str, seen: &mut BTreeSet<&'a str>) -> bool {
    let mut next = graph.get(from).into_iter().flat_map(BTreeMap::keys);
    from == goal || (seen.insert(from) && next.any(|part| reaches(graph, part, goal, seen)))
}

/// The imports that lie on a circle.
fn circles(modules: &BTreeMap<Module, String>) -> Vec<String> {
    let mut found = Vec::new();
    for (folder, graph) in graphs(modules) {
        for (from, imports) in &graph {
            for (to, example) in imports {
                if reaches(&graph, to, from, &mut BTreeSet::new()) {
                    found.push(format!("in src/{}, {from} -> {to}: {example}", folder.join("/")));
                }
            }
        }
    }
    found
}

fn sources() -> BTreeMap<Module, String> {
    let mut modules = BTreeMap::new();
    read_modules(&repo("src"), Vec::new(), &mut modules);
    modules
}

#[test]
fn no_files_or_folders_import_each_other_in_a_circle() {
    let found = circles(&sources());
    assert!(found.is_empty(), "\n{}\n", found.join("\n"));
}

#[test]
fn a_circle_is_found_however_its_imports_are_spelled() {
    let count = |leaf: &str| {
        let files = [
            ("a", "mod b; mod c; pub use self::{b::B, c::{C, d::D}};"),
            ("a/b", "fn f() { crate::a::c::g() }"),
            ("a/c", "pub mod d;"),
            ("a/c/d", leaf),
        ];
        let module = |name: &str| name.split('/').map(String::from).collect();
        circles(&files.map(|(name, source)| (module(name), source.to_owned())).into()).len()
    };
    assert_eq!(count("use super::C; // crate\n/// [`crate::a::B`]\n"), 0);
    assert_eq!(count("use crate::a::{b::{self, B}, c::C};"), 2);
    assert_eq!(count("fn f() -> super::super::b::B {}"), 2);
    assert_eq!(count("use crate::a::*;"), 4);
}

#[test]
fn each_folder_imports_only_those_below_it_in_the_docs() {
    let page = std::fs::read_to_string(repo("docs/architecture.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| `"));
    let names = table.map_while(|row| row.strip_prefix("| `")?.split('`').next());
    let order: Vec<_> = [ITSELF].into_iter().chain(names).collect();
    let place = |name: &str| {
        order.iter().position(|row| *row == name).unwrap_or_else(|| panic!("`{name}` has no row"))
    };
    for (from, imports) in &graphs(&sources())[&Vec::new()] {
        for (to, example) in imports {
            assert!(place(to) > place(from), "{example}");
        }
    }
}

#[test]
fn the_source_files_that_the_guides_name_exist() {
    for page in ["docs/architecture.md", "CONTRIBUTING.md"] {
        let text = std::fs::read_to_string(repo(page)).unwrap();
        let is_source = |word: &&str| {
            let is_path = [".rs", ".c", "/"].iter().any(|ending| word.ends_with(ending));
            is_path && !word.contains("NAME")
        };
        let paths: Vec<_> = text.split('`').skip(1).step_by(2).filter(is_source).collect();
        assert!(paths.len() > 10, "{page}: {paths:?}");
        for path in paths {
            assert!(repo("src").join(path).exists() || repo(path).exists(), "{page} names {path}");
        }
    }
}
