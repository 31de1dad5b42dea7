//! A module imports only from the rows below its own in the table that opens `src/lib.rs`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Some(path.into())
            .filter(|_| path.extension().is_some_and(|it| it == "rs"))
            .into_iter()
            .collect(),
    }
}

/// The modules that `code` reaches through `crate::`, or by climbing out with `super::`.
fn imports(code: &str, depth: usize) -> Vec<String> {
    let word =
        |text: &str| text.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let code = code
        .split("#[cfg(test)]\nmod tests {")
        .enumerate()
        .map(|(inner, part)| part.replace(&"super::".repeat(depth + inner), "crate::"));
    let code: String = code.collect();
    let paths = code.split("crate::").skip(1);
    paths
        .flat_map(|path| match path.strip_prefix('{') {
            Some(group) => group.split('}').next().unwrap().split(',').map(word).collect(),
            None => vec![word(path)],
        })
        .collect()
}

#[test]
fn imports_go_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let map = fs::read_to_string(root.join("lib.rs")).unwrap();
    let mut rows = HashMap::new();
    for (row, line) in map.lines().filter(|line| line.starts_with("//! | [")).enumerate() {
        let names = line.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
        rows.extend(names.map(|name| (name.to_owned(), row)));
    }
    let mut checked = 0;
    for file in sources(&root) {
        let relative = file.strip_prefix(&root).unwrap().with_extension("");
        let parts: Vec<_> =
            relative.iter().map(|part| part.to_str().unwrap()).filter(|it| *it != "mod").collect();
        if matches!(parts[0], "lib" | "main") {
            continue;
        }
        let own = rows.get(parts[0]).unwrap_or_else(|| panic!("{} is not in the table", parts[0]));
        for import in imports(&fs::read_to_string(&file).unwrap(), parts.len()) {
            let is_below = import == parts[0] || rows.get(&import).is_some_and(|row| row > own);
            assert!(is_below, "{} imports {import}, which is not below it", file.display());
            checked += 1;
        }
    }
    assert!(checked > 100);
}

#[test]
fn every_way_to_import_is_seen() {
    let code = "use crate::{a, b}; use super::super::c::X; use super::d; fn f() { crate::e::g() }";
    assert_eq!(imports(code, 2), ["a", "b", "c", "e"]);
}
