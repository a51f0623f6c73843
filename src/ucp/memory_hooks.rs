//! UCX's hooks on `munmap` and its kin, and their self-test, which is unsafe beside other threads.
//!
//! Each `ucp_init` tests the hooks with `brk(NULL)`, which stores its result in the C library's record
//! of where the heap ends, without `malloc`'s lock. If the main thread grows the heap at that moment,
//! the record goes back, and glibc aborts with "break adjusted to free malloc space". We make a context
//! for each peer on this host, on a thread of its own.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use ucx_sys as sys;

/// Has UCX test its hooks now and, if they work, never again.
pub(super) fn test_once(api: &sys::Api) {
    let event = sys::UCM_EVENT_VM_UNMAPPED as c_int;
    // SAFETY: the handler is a plain function that touches nothing. UCX neither installs nor tests an
    // event that is called external, but hooks that are already in place go on reporting it, so its
    // registration caches still hear of all memory that is unmapped.
    unsafe {
        if (api.ucm_set_event_handler)(event, 0, Some(ignore), null_mut()) == sys::UCS_OK {
            (api.ucm_unset_event_handler)(event, Some(ignore), null_mut());
            (api.ucm_set_external_event)(event);
        }
    }
}

extern "C" fn ignore(_: sys::ucm_event_type_t, _: *mut sys::ucm_event_t, _: *mut c_void) {}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local!(static SEEN: Cell<(u32, u32)> = const { Cell::new((0, 0)) });

    extern "C" fn count(kind: sys::ucm_event_type_t, event: *mut sys::ucm_event_t, _: *mut c_void) {
        let (self_tests, unmappings) = SEEN.get();
        if kind == sys::UCM_EVENT_VM_UNMAPPED {
            SEEN.set((self_tests, unmappings + 1));
        // SAFETY: the other event that this handles is `brk`.
        } else if unsafe { (*event).brk.as_ref().addr }.is_null() {
            SEEN.set((self_tests + 1, unmappings));
        }
    }

    #[test]
    fn a_new_context_leaves_the_heap_alone_and_the_hooks_still_work() {
        let api = &crate::ucp::load().unwrap().api;
        let events = (sys::UCM_EVENT_BRK | sys::UCM_EVENT_VM_UNMAPPED) as c_int;
        let listen_only = events | sys::UCM_EVENT_FLAG_NO_INSTALL as c_int;
        // SAFETY: the handler is a plain function, and allocates nothing.
        let status =
            unsafe { (api.ucm_set_event_handler)(listen_only, 0, Some(count), null_mut()) };
        assert_eq!(status, sys::UCS_OK);

        let _context = crate::ucp::Context::new(&Vec::new()).unwrap();
        let (self_tests, unmappings) = SEEN.get();
        drop(memmap2::MmapMut::map_anon(4096).unwrap());
        assert_eq!(self_tests, 0);
        assert!(SEEN.get().1 > unmappings);
    }
}
