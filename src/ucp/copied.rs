//! A datatype whose memory UCX cannot register, since it sees it only through these callbacks. It copies
//! the data through the small buffers that it registered when the worker was made.
//!
//! An operation's buffer, and its state, is the address and the length of some host memory. The
//! operation keeps both that pair and the memory.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

use ucx_sys as sys;

pub(super) fn datatype(api: &sys::Api) -> sys::ucp_datatype_t {
    static DATATYPE: OnceLock<sys::ucp_datatype_t> = OnceLock::new();
    *DATATYPE.get_or_init(|| {
        let operations = sys::ucp_generic_dt_ops_t {
            start_pack: Some(start_pack),
            start_unpack: Some(start_unpack),
            packed_size: Some(packed_size),
            pack: Some(pack),
            unpack: Some(unpack),
            finish: Some(finish),
        };
        let mut datatype = 0;
        // SAFETY: UCX copies the table.
        let status = unsafe { (api.ucp_dt_create_generic)(&operations, null_mut(), &mut datatype) };
        assert_eq!(status, sys::UCS_OK, "this only allocates a few bytes");
        datatype
    })
}

extern "C" fn start_pack(_: *mut c_void, buffer: *const c_void, _: usize) -> *mut c_void {
    buffer.cast_mut()
}

extern "C" fn start_unpack(_: *mut c_void, buffer: *mut c_void, _: usize) -> *mut c_void {
    buffer
}

extern "C" fn finish(_: *mut c_void) {}

unsafe extern "C" fn packed_size(state: *mut c_void) -> usize {
    // SAFETY: UCX passes the state of an operation that has not ended.
    unsafe { rest(state, 0) }.1
}

unsafe extern "C" fn pack(
    state: *mut c_void,
    offset: usize,
    into: *mut c_void,
    room: usize,
) -> usize {
    // SAFETY: the operation has not ended, so its memory is live, and UCX's buffer has that room.
    unsafe {
        let (from, left) = rest(state, offset);
        from.copy_to_nonoverlapping(into.cast(), left.min(room));
        left.min(room)
    }
}

unsafe extern "C" fn unpack(
    state: *mut c_void,
    offset: usize,
    from: *const c_void,
    len: usize,
) -> sys::ucs_status_t {
    // SAFETY: the operation is a receive that has not ended, so its memory is live and its to write.
    // UCX's buffer has that length.
    unsafe {
        let (into, room) = rest(state, offset);
        if len > room {
            return sys::UCS_ERR_MESSAGE_TRUNCATED;
        }
        into.copy_from_nonoverlapping(from.cast(), len);
    }
    sys::UCS_OK
}

/// The start and the length of what lies past `offset`.
///
/// # Safety
///
/// `state` points at a live pair.
unsafe fn rest(state: *mut c_void, offset: usize) -> (*mut u8, usize) {
    // SAFETY: the caller's promise.
    let [address, len] = unsafe { *state.cast::<[usize; 2]>() };
    let offset = offset.min(len);
    (with_exposed_provenance_mut(address + offset), len - offset)
}
