//! What the kernel's scheduler has done to this thread.

/// How often it has lost its core while it could have run. Time that a hypervisor takes from the
/// whole machine does not count.
pub(crate) fn preemptions() -> i64 {
    // SAFETY: the structure is plain data, which the call only fills in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}
