//! UCX's effects on the whole process: its signal handlers, its log, and its destructors.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use ucx_sys::{self as sys, Ucx};

use crate::process::fork;
use crate::{Result, error};

/// The signals that loading UCX may take, each with the variable by which a user asks for that.
const SIGNALS: [(c_int, &str); 5] = [
    (libc::SIGHUP, "UCX_DEBUG_SIGNO"),
    (libc::SIGILL, "UCX_HANDLE_ERRORS"),
    (libc::SIGSEGV, "UCX_HANDLE_ERRORS"),
    (libc::SIGBUS, "UCX_HANDLE_ERRORS"),
    (libc::SIGFPE, "UCX_HANDLE_ERRORS"),
];
/// How long `exit` waits for another thread to come out of UCX.
pub(crate) const EXIT_WAIT: Duration = Duration::from_secs(2);

static EXITING: AtomicBool = AtomicBool::new(false);
static GATE: RwLock<()> = RwLock::new(());
static RUNNING: Mutex<Vec<Weak<dyn Freeze>>> = Mutex::new(Vec::new());

thread_local!(static QUIET: Cell<bool> = const { Cell::new(false) });

/// Loads UCX. If the process had it already, its signals and log are left to whoever loaded it.
pub(crate) fn load() -> Result<&'static Ucx> {
    static LOADED: OnceLock<&'static Ucx> = OnceLock::new();
    static LOADING: Mutex<()> = Mutex::new(());

    fork::check()?;
    let _loading = LOADING.lock();
    if let Some(ucx) = LOADED.get() {
        return Ok(ucx);
    }
    let before = SIGNALS.map(|(signal, _)| action_of(signal));
    let loaded = sys::load();
    for ((signal, variable), action) in SIGNALS.into_iter().zip(before) {
        if action_of(signal).sa_sigaction == action.sa_sigaction
            || std::env::var_os(variable).is_some()
        {
            continue;
        }
        match &loaded {
            // SAFETY: this puts back the handler that UCX saved.
            Ok(ucx) => unsafe { (ucx.api.ucs_debug_disable_signal)(signal) },
            // SAFETY: this puts back the action from before a release that was refused.
            Err(_) => drop(unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) }),
        }
    }
    let ucx = loaded.map_err(|cause| error!(UcxUnavailable, "{cause}"))?;
    if ucx.origin != sys::Origin::Process && std::env::var_os("UCX_LOG_FILE").is_none() {
        // SAFETY: no context exists yet, so no other thread is logging.
        unsafe { (ucx.api.ucs_log_push_handler)(Some(log)) };
    }
    super::memory_hooks::test_once(&ucx.api);
    // SAFETY: the handler is a plain function. Registered after the load, it runs before UCX's
    // destructors.
    unsafe { libc::atexit(at_exit) };
    tracing::debug!("loaded {ucx:?}");
    Ok(LOADED.get_or_init(|| ucx))
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: with no new action this only fills in the old one, which is plain data.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    }
}

/// Something that calls UCX from its own threads until told never to again.
pub(crate) trait Freeze: Send + Sync {
    fn freeze(&self);
}

pub(crate) fn freeze_at_exit(running: Weak<dyn Freeze>) {
    let mut all = RUNNING.lock();
    if EXITING.load(Ordering::Acquire) {
        // `at_exit` may already have been through the list.
        drop(all);
        return freeze(&running);
    }
    all.retain(|other| other.strong_count() > 0);
    all.push(running);
}

/// Makes UCX calls outside any worker's lock, unless the process is exiting, or UCX is its parent's.
pub(super) fn unless_exiting<T>(calls: impl FnOnce() -> T) -> Option<T> {
    if fork::has_inherited_ucx() {
        return None;
    }
    let _gate = GATE.read_recursive();
    (!EXITING.load(Ordering::Acquire)).then(calls)
}

/// Keeps other threads out of UCX while its destructors run.
extern "C" fn at_exit() {
    EXITING.store(true, Ordering::Release);
    if fork::has_inherited_ucx() {
        // Those threads are in the parent, and may have left their locks held.
        return;
    }
    drop(GATE.try_write_for(EXIT_WAIT));
    let running = std::mem::take(&mut *RUNNING.lock());
    running.iter().for_each(freeze);
}

fn freeze(running: &Weak<dyn Freeze>) {
    if let Some(engine) = running.upgrade() {
        engine.freeze();
        std::mem::forget(engine);
    }
}

/// Logs what UCX says during `calls` at debug level, for complaints that are expected.
pub(crate) fn quietly<T>(calls: impl FnOnce() -> T) -> T {
    let outer = QUIET.replace(true);
    let output = calls();
    QUIET.set(outer);
    output
}

unsafe extern "C" {
    fn vsnprintf(
        into: *mut c_char,
        len: usize,
        format: *const c_char,
        arguments: *mut c_void,
    ) -> c_int;
}

unsafe extern "C" fn log(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _component: *const sys::ucs_log_component_config_t,
    format: *const c_char,
    arguments: *mut c_void,
) -> sys::ucs_log_func_rc_t {
    if EXITING.load(Ordering::Relaxed) {
        return sys::UCS_LOG_FUNC_RC_STOP;
    }
    let mut line = [0u8; 2048];
    // SAFETY: UCX passes a format with its arguments, and the length is the buffer's.
    unsafe { vsnprintf(line.as_mut_ptr().cast(), line.len(), format, arguments) };
    let text = CStr::from_bytes_until_nul(&line).unwrap_or_default().to_string_lossy();
    if level <= sys::UCS_LOG_LEVEL_WARN {
        super::complaints::note(&text);
    }
    // A subscriber's panic must not unwind into C.
    let _ = std::panic::catch_unwind(|| match level {
        _ if QUIET.get() => tracing::debug!(target: "ucx", "{text}"),
        sys::UCS_LOG_LEVEL_FATAL | sys::UCS_LOG_LEVEL_ERROR => {
            tracing::error!(target: "ucx", "{text}")
        }
        sys::UCS_LOG_LEVEL_WARN => tracing::warn!(target: "ucx", "{text}"),
        sys::UCS_LOG_LEVEL_DIAG | sys::UCS_LOG_LEVEL_INFO | sys::UCS_LOG_LEVEL_PRINT => {
            tracing::info!(target: "ucx", "{text}");
        }
        sys::UCS_LOG_LEVEL_DEBUG => tracing::debug!(target: "ucx", "{text}"),
        _ => tracing::trace!(target: "ucx", "{text}"),
    });
    sys::UCS_LOG_FUNC_RC_STOP
}
