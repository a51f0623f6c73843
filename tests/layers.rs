//! The source keeps to the layers in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom. The files at the top of `src/`, the public handles, are above them all.
const LAYERS: [&str; 10] = [
    "error",
    "process",
    "protocol",
    "memory",
    "ucp",
    "progress",
    "same_host",
    "transfer",
    "one_sided",
    "connection",
];
/// What `lib.rs` brings up from the bottom layer.
const ERRORS: [&str; 5] = ["BufferError", "Error", "ErrorKind", "Result", "error"];

#[test]
fn a_layer_uses_only_those_below_it() {
    for (height, layer) in LAYERS.iter().enumerate() {
        for file in sources(&src().join(layer)) {
            for path in paths_in(&file, "crate::") {
                let first = path.split("::").next().unwrap();
                let allowed = ERRORS.contains(&first) || LAYERS[..=height].contains(&first);
                assert!(allowed, "{} uses crate::{path}", file.display());
            }
        }
    }
}

#[test]
fn the_files_of_connection_have_no_import_cycle() {
    let root = src().join("connection");
    let mut imports = BTreeMap::new();
    for file in sources(&root).into_iter().filter(|file| !file.ends_with("tests.rs")) {
        let mut used = BTreeSet::new();
        let module = file.with_extension("");
        let folder = module.parent().unwrap();
        let own = if module.ends_with("mod") { folder } else { &module };
        for (prefix, base) in [("crate::connection::", &*root), ("super::", folder)] {
            let first = |path: String| base.join(path.split("::").next().unwrap());
            used.extend(paths_in(&file, prefix).into_iter().map(first));
        }
        // To use a folder is to use all that is in it.
        if own != folder && folder != root {
            imports.entry(folder.to_owned()).or_insert_with(BTreeSet::new).insert(own.to_owned());
        }
        imports.entry(own.to_owned()).or_default().extend(used);
    }
    assert!(imports.len() > 20, "the files were not found");
    // A name that is not a file comes from the folder's `mod.rs`, which imports them all.
    for (file, used) in &imports {
        let other = used.iter().find(|used| !imports.contains_key(*used));
        assert_eq!(other, None, "{} must name the file that it uses", file.display());
    }
    while let Some(leaf) = imports.iter().find(|(_, used)| used.is_empty()).map(|(a, _)| a.clone())
    {
        imports.remove(&leaf);
        imports.values_mut().for_each(|used| _ = used.remove(&leaf));
    }
    assert!(imports.is_empty(), "these are in a cycle, or use one: {imports:#?}");
}

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|file| file.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// What follows `prefix` in the file's code, with each name of a `{…}` list by itself.
fn paths_in(file: &Path, prefix: &str) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code: String = text.lines().map(|line| line.split("//").next().unwrap()).collect();
    let name = |text: &str| {
        let in_path = |letter: &char| letter.is_alphanumeric() || "_:".contains(*letter);
        text.trim().chars().take_while(in_path).collect::<String>()
    };
    let after = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(name).collect(),
        None => vec![name(rest)],
    });
    after.filter(|path| !path.is_empty()).collect()
}
