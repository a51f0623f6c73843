//! Which build made a report.

use std::fmt;

use serde::Serialize;

/// What the build script recorded about this binary.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Build {
    version: &'static str,
    commit: &'static str,
    profile: &'static str,
    compiler: &'static str,
}

impl Build {
    /// This binary.
    pub const CURRENT: Self = Self {
        version: env!("CARGO_PKG_VERSION"),
        commit: env!("BUILD_COMMIT"),
        profile: env!("BUILD_PROFILE"),
        compiler: env!("BUILD_COMPILER"),
    };
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, commit, profile, compiler } = self;
        write!(f, "{version}, commit {commit}, {profile}, {compiler}")
    }
}
