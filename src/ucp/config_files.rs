//! The `ucx.conf` files, read as UCX reads them. It does not say what it found there.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use ucx_sys::Ucx;

/// Each setting's name without `UCX_`, its value, and the file that has the last word on it.
pub(super) type FileSettings = BTreeMap<String, (String, PathBuf)>;

/// Like UCX, this reads them once in the life of the process.
pub(super) fn read(ucx: &Ucx) -> &'static FileSettings {
    static READ: OnceLock<FileSettings> = OnceLock::new();
    READ.get_or_init(|| {
        let mut settings = FileSettings::new();
        for file in folders(ucx).filter_map(|folder| folder.join("ucx.conf").canonicalize().ok()) {
            let text = fs::read(&file).unwrap_or_default();
            for (name, value) in parse(&String::from_utf8_lossy(&text), &ucx.machine) {
                settings.insert(name.into(), (value.into(), file.clone()));
            }
        }
        settings
    })
}

/// From the weakest. UCX's first is fixed when it is built: for a system's UCX it is `/etc/ucx`, and
/// for any other it is the second.
fn folders(ucx: &Ucx) -> impl Iterator<Item = PathBuf> {
    let is_systems = ["/usr/lib", "/usr/lib64", "/lib", "/lib64"];
    let system = is_systems.iter().any(|lib| ucx.path.starts_with(lib)).then(|| "/etc/ucx".into());
    let beside = ucx.path.parent().map(|lib| lib.join("../etc/ucx"));
    let named = ["HOME", "UCX_CONFIG_DIR"].map(|name| env::var_os(name).map(PathBuf::from));
    [system, beside].into_iter().chain(named).chain([Some(Path::new(".").into())]).flatten()
}

/// A line such as `CPU vendor=AMD` ends its section, unless it describes this `machine`.
fn parse<'a>(text: &'a str, machine: &[(&str, String)]) -> Vec<(&'a str, &'a str)> {
    let (mut settings, mut skipping) = (Vec::new(), false);
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        skipping &= !line.starts_with('[');
        let Some((name, value)) = line.split_once(['=', ':']).filter(|_| !skipping) else {
            continue;
        };
        let comment = [" ;", "\t;"].iter().filter_map(|start| value.find(start)).min();
        let (name, value) = (name.trim(), value[..comment.unwrap_or(value.len())].trim());
        if let Some((_, actual)) = machine.iter().find(|(label, _)| *label == name) {
            skipping = !matches(value, actual);
        }
        settings.extend(name.strip_prefix("UCX_").map(|name| (name, value)));
    }
    settings
}

fn matches(pattern: &str, text: &str) -> bool {
    let (Ok(pattern), Ok(text)) = (CString::new(pattern), CString::new(text)) else { return false };
    // SAFETY: both are C strings.
    unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), libc::FNM_CASEFOLD) == 0 }
}

#[cfg(test)]
mod tests {
    #[test]
    fn comments_and_sections_for_other_machines_are_left_out() {
        let text = "UCX_A = 1 ; why\n# UCX_B=2\n[theirs]\nCPU vendor=Other\nUCX_C=3\n\
                    [ours]\nCPU vendor=ac*\nUCX_D=mlx5_0:1\n";
        let machine = [("CPU vendor", "Acme".to_owned())];
        assert_eq!(super::parse(text, &machine), [("A", "1"), ("D", "mlx5_0:1")]);
    }
}
