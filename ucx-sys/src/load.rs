//! Opens UCX once and checks its version.

use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{error::Error, fmt};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::Api;
use crate::search::{self, LIBUCP, Origin};

/// The oldest UCX that [`load`] accepts.
pub const OLDEST: Version = Version { major: 1, minor: 18, patch: 0 };

const INSTALL: &str = "run `local-send-recv --fetch-ucx`, or `pip install libucx-cu12==1.21.0` in \
    an active virtual environment, or `conda install -c conda-forge ucx`, or set LIBUCX_DIR to the \
    prefix of UCX 1.18 or later";

/// Finds and loads UCX. The first success is kept for the life of the process.
///
/// The search order is that of [`Origin`]'s variants, and the first copy found is the one used,
/// since a process can hold only one.
///
/// UCX is never unloaded, and keeps the callbacks that it is given. So after a success, `dlclose`
/// does not unload the shared library that contains this crate either.
pub fn load() -> Result<&'static Ucx, LoadError> {
    static LOADED: OnceLock<Ucx> = OnceLock::new();
    if let Some(ucx) = LOADED.get() {
        return Ok(ucx);
    }
    let (origin, library) = find()?;
    let ucx = Ucx::new(origin, library)?;
    stay_loaded();
    Ok(LOADED.get_or_init(|| ucx))
}

fn stay_loaded() {
    // This fails in an executable, which stays anyway.
    if let Some(this) = file_of(stay_loaded as *const _) {
        let _ = open(&this, libc::RTLD_NOLOAD);
    }
}

fn find() -> Result<(Origin, Library), LoadError> {
    if let Ok(library) = open(Path::new(LIBUCP), libc::RTLD_NOLOAD) {
        return Ok((Origin::Process, library));
    }
    let installed = match search::variable("LIBUCX_DIR") {
        Some(prefix) => {
            let library = search::library_in(&prefix).ok_or(LoadError::EmptyPrefix(prefix))?;
            Some((Origin::LibucxDir, library))
        }
        None => search::installed(),
    };
    let Some((origin, path)) = installed else {
        let library = open(Path::new(LIBUCP), 0).map_err(|e| LoadError::NotFound(cause(&e)))?;
        return Ok((Origin::System, library));
    };
    // Opened by path, so that `LD_LIBRARY_PATH` cannot mix in another release's. If one is missing,
    // opening libucp says so.
    for sibling in ["libucm.so.0", "libucs.so.0", "libuct.so.0"] {
        let _ = open(&path.with_file_name(sibling), 0);
    }
    match open(&path, 0) {
        Ok(library) => Ok((origin, library)),
        Err(error) => Err(LoadError::Broken { path, cause: cause(&error) }),
    }
}

/// Never unloads: UCX patches the process's allocation calls to point into itself.
fn open(path: &Path, flags: libc::c_int) -> Result<Library, libloading::Error> {
    // SAFETY: UCX's initializers are meant to run on any thread of any process.
    unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NODELETE | flags) }
}

fn cause(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

/// A loaded UCX.
pub struct Ucx {
    /// Its functions.
    pub api: Api,
    /// Its release.
    pub version: Version,
    /// The file that holds `libucp`.
    pub path: PathBuf,
    /// How it was found.
    pub origin: Origin,
    /// What it makes of this machine, under the labels by which a `ucx.conf` chooses its sections.
    pub machine: Vec<(&'static str, String)>,
}

impl Ucx {
    fn new(origin: Origin, library: Library) -> Result<Self, LoadError> {
        type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
        let broken =
            |path: &Path, error| LoadError::Broken { path: path.into(), cause: cause(&error) };

        // SAFETY: the function has had this signature in every release.
        let get_version = *unsafe { library.get::<GetVersion>(b"ucp_get_version") }
            .map_err(|error| broken(Path::new(LIBUCP), error))?;
        let mut version = OLDEST;
        // SAFETY: it only writes the three integers.
        unsafe { get_version(&mut version.major, &mut version.minor, &mut version.patch) };
        let path = file_of(get_version as *const _).unwrap_or_else(|| LIBUCP.into());
        if version < OLDEST {
            return Err(LoadError::TooOld { path, version });
        }
        let machine = describe_machine(&library);
        // SAFETY: the bindings come from the oldest supported headers, and UCX keeps its ABI.
        let api = unsafe { Api::from_library(library) }.map_err(|error| broken(&path, error))?;
        Ok(Self { api, version, path, origin, machine })
    }
}

impl fmt::Debug for Ucx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UCX {} at {}", self.version, self.path.display())
    }
}

/// These functions are in no installed header, so a release may lack them.
fn describe_machine(library: &Library) -> Vec<(&'static str, String)> {
    let ask = |(label, function): (_, &str)| {
        // SAFETY: each takes nothing, and returns a static C string or null.
        let text = unsafe {
            let text = library.get::<unsafe extern "C" fn() -> *const c_char>(function).ok()?();
            (!text.is_null()).then(|| CStr::from_ptr(text))?
        };
        Some((label, text.to_string_lossy().into_owned()))
    };
    let functions = [
        ("CPU vendor", "ucs_cpu_vendor_name"),
        ("CPU model", "ucs_cpu_model_name"),
        ("Product name", "ucs_sys_dmi_product_name"),
    ];
    functions.into_iter().filter_map(ask).collect()
}

fn file_of(symbol: *const libc::c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data. On success its name is a C string that lives as long as the
    // library, which is UCX or the one that is running this.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(symbol, &mut info) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// A UCX release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// Why UCX could not be loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LoadError {
    #[error("UCX is not installed ({0}); {INSTALL}")]
    NotFound(String),
    #[error("LIBUCX_DIR is {0:?}, which has no lib/{LIBUCP}; set it to UCX's prefix, or unset it")]
    EmptyPrefix(PathBuf),
    #[error("UCX {version} at {path:?} is older than {OLDEST}; {INSTALL}")]
    TooOld { path: PathBuf, version: Version },
    #[error("UCX at {path:?} does not load ({cause}); {INSTALL}")]
    Broken { path: PathBuf, cause: String },
}
