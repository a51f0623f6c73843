//! Where UCX may be installed, in order of preference.

use std::path::{Path, PathBuf};
use std::{env, fmt};

pub(crate) const LIBUCP: &str = "libucp.so.0";

/// How the loaded UCX was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The process had already loaded it.
    Process,
    /// Under the prefix in `LIBUCX_DIR`.
    LibucxDir,
    /// In the active conda environment.
    Conda,
    /// In the active virtual environment's `libucx` wheel.
    Virtualenv,
    /// In [`cache_dir`], where `--fetch-ucx` puts it.
    Fetched,
    /// On the dynamic linker's search path.
    System,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Process => "already in the process",
            Self::LibucxDir => "LIBUCX_DIR",
            Self::Conda => "the conda environment",
            Self::Virtualenv => "the virtual environment",
            Self::Fetched => "the fetched copy",
            Self::System => "the system",
        })
    }
}

/// The folder into which `--fetch-ucx` unpacks the `libucx` wheel, if the user has a cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("ucx-comm/libucx-1.21.0"))
}

/// The first copy that is installed for this user, short of the system's.
pub(crate) fn installed() -> Option<(Origin, PathBuf)> {
    let conda = || library_in(&variable("CONDA_PREFIX")?);
    let fetched = || library_in(&cache_dir()?.join("libucx"));
    None.or_else(|| Some((Origin::Conda, conda()?)))
        .or_else(|| Some((Origin::Virtualenv, in_virtualenv()?)))
        .or_else(|| Some((Origin::Fetched, fetched()?)))
}

fn in_virtualenv() -> Option<PathBuf> {
    let root = glob::Pattern::escape(variable("VIRTUAL_ENV")?.to_str()?);
    glob::glob(&format!("{root}/lib/python*/site-packages/libucx"))
        .ok()?
        .find_map(|prefix| library_in(&prefix.ok()?))
}

pub(crate) fn library_in(prefix: &Path) -> Option<PathBuf> {
    ["lib", "lib64"]
        .into_iter()
        .map(|folder| prefix.join(folder).join(LIBUCP))
        .find(|library| library.exists())
}

pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
