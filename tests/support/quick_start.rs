//! The setting with which tests start their processes.

/// UCX spins for 50 ms at each of its memory hooks, in case another thread is in the function that it
/// patches. A process that a test has just started has no busy thread, so far less will do.
pub const QUICK_START: (&str, &str) = ("UCX_MEM_BISTRO_GRACE_DURATION", "5ms");
