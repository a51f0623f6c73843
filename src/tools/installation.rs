//! The loaded UCX, in a form that a child can send and a report can print.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Table;
use crate::{Scope, SetBy, UcxInfo};

/// Which UCX a process loaded, and how it is set up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installation {
    /// Such as `1.21.0`.
    pub version: String,
    /// The file that holds `libucp`.
    pub path: String,
    /// How it was found.
    pub origin: String,
    /// Whether it can move device memory.
    pub supports_cuda: bool,
    settings: Vec<Setting>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Setting {
    name: String,
    value: String,
    set_by: String,
    scope: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<String>,
}

/// A setting that two processes do not have alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Difference {
    /// With `UCX_`.
    pub name: String,
    /// Its value in each, unless that is UCX's default.
    pub values: [Option<String>; 2],
}

impl Installation {
    /// The value of a setting, named with `UCX_`, for connections between hosts.
    pub fn value_of(&self, name: &str) -> Option<&str> {
        Some(&self.setting(name)?.value)
    }

    /// The `ucx.conf` that a setting's value comes from.
    pub fn file_that_sets(&self, name: &str) -> Option<&str> {
        self.setting(name)?.file.as_deref()
    }

    fn setting(&self, name: &str) -> Option<&Setting> {
        self.settings
            .iter()
            .find(|setting| setting.name == name && setting.scope != "shared memory")
    }

    /// The settings that are not the same here and in `other`.
    pub fn compare(&self, other: &Self) -> Vec<Difference> {
        let all = self.settings.iter().chain(&other.settings);
        let names: BTreeSet<_> = all.map(|setting| &setting.name).collect();
        let pairs = names.into_iter().map(|name| Difference {
            name: name.clone(),
            values: [self, other].map(|side| side.value_of(name).map(String::from)),
        });
        pairs.filter(|Difference { values: [ours, theirs], .. }| ours != theirs).collect()
    }

    /// The settings that differ from UCX's defaults, with who set each.
    pub fn settings_table(&self) -> Table {
        let row = |Setting { name, value, set_by, scope, file }: &Setting| {
            let file = file.as_ref().map_or(String::new(), |file| format!(" {file}"));
            let scope = if scope == "all" { String::new() } else { format!(", for {scope}") };
            (name.clone(), format!("{value} (set by the {set_by}{file}{scope})"))
        };
        self.settings.iter().map(row).collect()
    }
}

impl From<&UcxInfo> for Installation {
    fn from(ucx: &UcxInfo) -> Self {
        let (major, minor, patch) = ucx.version();
        Self {
            version: format!("{major}.{minor}.{patch}"),
            path: ucx.path().display().to_string(),
            origin: ucx.origin().into(),
            supports_cuda: ucx.supports_cuda(),
            settings: ucx.settings().iter().map(Setting::from).collect(),
        }
    }
}

impl From<&crate::Setting> for Setting {
    fn from(setting: &crate::Setting) -> Self {
        let set_by = match setting.set_by {
            SetBy::Environment => "environment",
            SetBy::File => "file",
            SetBy::Application => "application",
            SetBy::Library => "library",
        };
        let scope = match setting.scope {
            Scope::All => "all",
            Scope::Network => "network",
            Scope::SharedMemory => "shared memory",
        };
        Self {
            name: format!("UCX_{}", setting.name),
            value: setting.value.clone(),
            set_by: set_by.into(),
            scope: scope.into(),
            file: setting.file.as_ref().map(|file| file.display().to_string()),
        }
    }
}
