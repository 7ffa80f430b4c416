//! Checks that no crate has an import cycle between sibling modules, and that the worker's layers are independent.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::{TestRegistry, add_tests};

type ModulePath = Vec<String>;

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: sibling_modules_have_no_import_cycle, cycle_through_re_export_is_detected,
        engine_and_control_are_independent);
}

fn get_workspace_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

fn list_rust_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().unwrap().to_string_lossy();
        if path.is_dir() && name != "target" && !name.starts_with('.') {
            files.extend(list_rust_files(&path)?);
        } else if name.ends_with(".rs") {
            files.push(path);
        }
    }
    Ok(files)
}

/// Splits `source` into identifiers and punctuation, without comment lines and the inline test module.
fn split_tokens(source: &str) -> Vec<String> {
    let code = source.split("\nmod tests {").next().unwrap().lines();
    let mut spaced_code = String::new();
    for character in
        code.filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| line.chars().chain([' ']))
    {
        if character.is_alphanumeric() || character == '_' {
            spaced_code.push(character);
        } else {
            spaced_code.extend([' ', character, ' ']);
        }
    }
    spaced_code.replace(":  :", "::").split_whitespace().map(String::from).collect()
}

/// Parses the path or `use` tree at the start of `tokens`, relative to `path`, and returns the remaining tokens.
fn parse_paths<'a>(
    mut tokens: &'a [String],
    mut path: ModulePath,
    paths: &mut Vec<ModulePath>,
) -> &'a [String] {
    while let [token, rest @ ..] = tokens {
        tokens = rest;
        match token.as_str() {
            "{" => {
                while tokens[0] != "}" {
                    tokens = parse_paths(tokens, path.clone(), paths);
                    tokens = &tokens[tokens.iter().position(|token| token == "," || token == "}").unwrap()..];
                    tokens = &tokens[usize::from(tokens[0] == ",")..];
                }
                return &tokens[1..];
            }
            "crate" => path.clear(),
            "super" => _ = path.pop(),
            "self" => {}
            name => path.push(name.into()),
        }
        if tokens.first().is_none_or(|token| token != "::") {
            break;
        }
        tokens = &tokens[1..];
    }
    paths.push(path);
    tokens
}

/// Returns each import `a -> b` between sibling modules that is part of a cycle.
fn find_cyclic_imports(sources: &BTreeMap<ModulePath, String>) -> Vec<String> {
    let (mut references, mut re_exports) = (Vec::new(), BTreeMap::new());
    for (module, source) in sources {
        let tokens = split_tokens(source);
        for (index, [previous, token, next]) in tokens.array_windows().enumerate() {
            let mut paths = Vec::new();
            if previous == "use"
                || (previous != "::" && next == "::" && ["crate", "super"].contains(&token.as_str()))
            {
                parse_paths(&tokens[index + 1..], module.clone(), &mut paths);
            }
            for path in paths {
                if previous == "use" && path.len() > module.len() + 1 && path.starts_with(module) {
                    re_exports.insert([module, &path[path.len() - 1..]].concat(), path.clone());
                }
                references.push((module, path));
            }
        }
    }
    let mut imports = BTreeSet::new();
    for (module, path) in &references {
        let path = (1..=path.len()).find_map(|length| re_exports.get(&path[..length])).unwrap_or(path);
        if let Some(depth) = module.iter().zip(path).position(|(left, right)| left != right)
            && sources.contains_key(&path[..=depth])
        {
            imports.insert((module[..=depth].join("::"), path[..=depth].join("::")));
        }
    }
    // An import is in no cycle if its target imports nothing, or nothing imports its source.
    loop {
        let previous = imports.clone();
        imports.retain(|(from, to)| {
            previous.iter().any(|other| other.0 == *to) && previous.iter().any(|other| other.1 == *from)
        });
        if imports == previous {
            return imports.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
        }
    }
}

fn sibling_modules_have_no_import_cycle() -> Result<()> {
    let mut crates = BTreeMap::<PathBuf, BTreeMap<ModulePath, String>>::new();
    for file in list_rust_files(&get_workspace_root())? {
        let is_crate_root =
            |directory: &&Path| ["lib.rs", "main.rs"].iter().any(|name| directory.join(name).exists());
        let Some(root) = file.ancestors().find(is_crate_root) else { continue };
        let relative_path = file.strip_prefix(root)?.with_extension("");
        let names = relative_path.iter().map(|name| name.to_string_lossy().into_owned());
        let module = names.filter(|name| !["lib", "main", "mod"].contains(&name.as_str())).collect();
        crates
            .entry(root.into())
            .or_default()
            .entry(module)
            .or_default()
            .push_str(&std::fs::read_to_string(&file)?);
    }
    ensure!(crates.len() >= 10, "found only the crates {:?}", crates.keys());
    let cycles: BTreeMap<_, _> = crates
        .iter()
        .map(|(root, sources)| (root, find_cyclic_imports(sources)))
        .filter(|(_, imports)| !imports.is_empty())
        .collect();
    ensure!(cycles.is_empty(), "import cycles: {cycles:#?}");
    Ok(())
}

fn cycle_through_re_export_is_detected() -> Result<()> {
    let sources = [
        (vec![], "mod a; mod b; mod c; pub use b::Item;"),
        (vec!["a"], "use crate::{Item, c::{self, Other}};"),
        (vec!["b"], "fn run() { super::a::run() }"),
        (vec!["c"], "// crate::a"),
    ];
    let sources = sources.map(|(path, source)| (path.into_iter().map(String::from).collect(), source.into()));
    let imports = find_cyclic_imports(&sources.into());
    ensure!(imports == ["a -> b", "b -> a"], "{imports:?}");
    Ok(())
}

fn engine_and_control_are_independent() -> Result<()> {
    for (layer, other_layer) in [("engine", "control"), ("control", "engine")] {
        let manifest =
            std::fs::read_to_string(get_workspace_root().join(format!("worker/{layer}/Cargo.toml")))?;
        ensure!(!manifest.contains(&format!("ringleader-{other_layer}")), "{layer} depends on {other_layer}");
    }
    Ok(())
}
