//! `--fetch-ucx`: installs NVIDIA's UCX wheel into the user's cache folder.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use ucx_sys::LoadError;

/// The wheels for x86-64 and AArch64.
const REQUIREMENT: &str = "libucx-cu12==1.21.0 \
    --hash=sha256:975d167df36dde7488838998d12329e52a2ecfdf120318689f56a4283fcc2e5e \
    --hash=sha256:fabca9bd270b4726083c4d4da2cfa4d54b2163688b2f6df202171eeadd3f5e51\n";

/// Makes sure that this process and its children can load UCX, downloading it if need be.
///
/// Call it before anything else: it may restart the program.
pub fn fetch_ucx() -> Result<()> {
    let Err(problem) = ucx_sys::load() else { return Ok(()) };
    let cache = ucx_sys::cache_dir()
        .context("there is no cache folder to fetch UCX into; set HOME or XDG_CACHE_HOME")?;
    let prefix = cache.join("libucx");
    if !cache.exists() {
        eprintln!("Fetching UCX into {}", cache.display());
        install(&cache).with_context(|| format!("cannot fetch UCX into {}", cache.display()))?;
        if matches!(problem, LoadError::NotFound(_)) {
            return Ok(());
        }
    }
    if env::var_os("LIBUCX_DIR").is_some_and(|chosen| chosen == prefix) {
        bail!("the fetched UCX is unusable; delete {} and try again ({problem})", cache.display());
    }

    // The unusable copy may come first in the search order, and once loaded it cannot be unloaded.
    eprintln!("The first UCX found is unusable; running with LIBUCX_DIR={}", prefix.display());
    let mut restart = Command::new(env::current_exe()?);
    Err(restart.args(env::args_os().skip(1)).env("LIBUCX_DIR", prefix).exec())
        .context("cannot restart with the fetched UCX")
}

/// Installs beside `cache` and renames, so that no one ever finds half a copy.
fn install(cache: &Path) -> Result<()> {
    let parent = cache.parent().context("the cache folder has no parent")?;
    fs::create_dir_all(parent)?;
    let scratch = tempfile::tempdir_in(parent)?;
    let (requirements, target) = (scratch.path().join("ucx.txt"), scratch.path().join("target"));
    fs::write(&requirements, REQUIREMENT)?;

    let status = Command::new("python3")
        .args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-user"])
        .args(["--require-hashes", "--no-deps", "--only-binary=:all:"])
        .args(["--requirement".as_ref(), requirements.as_os_str()])
        .args(["--target".as_ref(), target.as_os_str()])
        .env("PIP_ROOT_USER_ACTION", "ignore")
        .env("PIP_REQUIRE_VIRTUALENV", "false")
        .stdin(Stdio::null())
        .stdout(io::stderr())
        .status()
        .context("cannot run `python3 -m pip`; install Python 3 and pip")?;
    ensure!(status.success(), "pip failed ({status}); see its message above");

    match fs::rename(&target, cache) {
        // Another process fetched it meanwhile.
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        result => Ok(result?),
    }
}
