//! Reading `/sys` and `/proc`, where what is missing or hidden counts as empty.

use std::fs;
use std::path::Path;

/// The file's text, trimmed.
pub(crate) fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// What is in the folder, sorted.
pub(crate) fn names(folder: &Path) -> std::vec::IntoIter<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names.into_iter()
}
