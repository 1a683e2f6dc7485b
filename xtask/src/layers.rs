//! Keeps `lb-ebpf` in layers: a module uses only its own layer and those below, and never in a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use syn::visit::{self, Visit};

/// From the top. The crate's root lies above them all.
const LAYERS: [&[&str]; 5] = [
    &["pipeline"],
    &["stages"],
    &["flows"],
    &["context"],
    &["packet", "maps"],
];

/// A module's path from the crate's root.
type Module = Vec<String>;

pub fn check(source_folder: &Path) -> Result<()> {
    let mut sources = BTreeMap::new();
    for file in walkdir::WalkDir::new(source_folder) {
        let file = file?.into_path();
        if file.is_file() {
            let name = file.strip_prefix(source_folder)?.with_extension("");
            sources.insert(name.display().to_string(), fs::read_to_string(&file)?);
        }
    }
    check_sources(&sources)
}

/// The keys are file names without `.rs`.
fn check_sources(sources: &BTreeMap<String, String>) -> Result<()> {
    let module_of = |file: &String| -> Module {
        let names = file
            .split('/')
            .filter(|name| !["main", "mod"].contains(name));
        names.map(String::from).collect()
    };
    let modules: BTreeSet<_> = sources.keys().map(module_of).collect();
    let mut uses = BTreeMap::new();
    for (file, source) in sources {
        let (module, mut paths) = (module_of(file), Paths::default());
        paths.visit_file(&syn::parse_file(source).with_context(|| format!("in {file}.rs"))?);
        let used = (paths.found.iter()).filter_map(|path| resolve(&module, path, &modules));
        let used: BTreeSet<_> = used.filter(|used| *used != module).collect();
        for used in &used {
            ensure!(
                layer(used)? >= layer(&module)?,
                "{file}.rs uses crate::{}, which lies in a layer above it",
                used.join("::")
            );
        }
        uses.insert(module, used);
    }
    while let Some(leaf) = uses.iter().find(|(_, used)| used.is_empty()) {
        let leaf = leaf.0.clone();
        uses.remove(&leaf);
        uses.values_mut().for_each(|used| _ = used.remove(&leaf));
    }
    let stuck: Vec<_> = uses.keys().map(|module| module.join("::")).collect();
    ensure!(stuck.is_empty(), "there is an import cycle among {stuck:?}");
    Ok(())
}

/// `None` for the root.
fn layer(module: &Module) -> Result<Option<usize>> {
    let find = |top: &String| {
        let layer = LAYERS
            .iter()
            .position(|names| names.contains(&top.as_str()));
        layer.with_context(|| format!("the module {top} is in none of the layers {LAYERS:?}"))
    };
    module.first().map(find).transpose()
}

/// The file that a path leads into.
fn resolve(from: &Module, path: &[String], modules: &BTreeSet<Module>) -> Option<Module> {
    let mut target = from.clone();
    for name in path {
        match name.as_str() {
            "crate" => target.clear(),
            "super" => _ = target.pop(),
            "self" => {}
            _ => target.push(name.clone()),
        }
    }
    let prefixes = (0..=target.len()).rev().map(|length| &target[..length]);
    prefixes
        .map(Vec::from)
        .find(|prefix| modules.contains(prefix))
}

/// Every path that a file imports or spells out.
#[derive(Default)]
struct Paths {
    found: Vec<Vec<String>>,
    prefix: Vec<String>,
}

impl Paths {
    fn add(&mut self, last: Option<&syn::Ident>) {
        let path = self
            .prefix
            .iter()
            .cloned()
            .chain(last.map(ToString::to_string));
        self.found.push(path.collect());
    }
}

impl Visit<'_> for Paths {
    fn visit_use_tree(&mut self, tree: &syn::UseTree) {
        match tree {
            syn::UseTree::Path(path) => {
                self.prefix.push(path.ident.to_string());
                self.visit_use_tree(&path.tree);
                self.prefix.pop();
            }
            syn::UseTree::Name(name) => self.add(Some(&name.ident)),
            syn::UseTree::Rename(rename) => self.add(Some(&rename.ident)),
            syn::UseTree::Glob(_) => self.add(None),
            syn::UseTree::Group(_) => visit::visit_use_tree(self, tree),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names = path
            .segments
            .iter()
            .map(|segment| segment.ident.to_string());
        self.found.push(names.collect());
        visit::visit_path(self, path);
    }

    /// The path in `pub(super)` is no use of that module.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(changes: &[(&str, &str)]) -> Option<String> {
        let base = [
            ("main", "use crate::stages::select; struct Shared;"),
            ("stages/mod", "mod select; mod retry;"),
            ("stages/select", "use {super::retry, crate::maps::*};"),
            ("stages/retry", "pub(super) fn retry() {}"),
            ("maps", "use core::ptr;"),
        ];
        let files = base.iter().chain(changes);
        let sources = files.map(|(file, source)| (file.to_string(), source.to_string()));
        check_sources(&sources.collect())
            .err()
            .map(|error| error.to_string())
    }

    #[test]
    fn a_use_of_a_higher_layer_and_a_cycle_within_one_are_both_found() {
        assert_eq!(complaint(&[]), None);
        for upward in [
            "use crate::{stages::{retry::retry as again}};",
            "fn f() { super::stages::retry::retry() }",
            "use crate::Shared;",
        ] {
            assert!(complaint(&[("maps", upward)]).unwrap().contains("above"));
        }
        let cycle = complaint(&[("stages/retry", "use super::select::Choice;")]);
        assert!(cycle.unwrap().contains("cycle"));
    }
}
