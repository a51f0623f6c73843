//! Keys by which a peer's RDMA adapter reaches our memory, and ours the peer's.

use std::ptr::null_mut;

use ucx_sys as sys;

use super::Status;
use super::endpoints::OpenEndpoint;

/// Some of a peer's registered memory.
#[derive(Clone, Copy)]
pub(crate) struct RemoteMemory<'a> {
    /// From a trusted peer: UCX parses it without a length.
    pub(crate) key: &'a [u8],
    pub(crate) address: usize,
}

/// A peer's key, unpacked. It is dropped only under its worker's lock, and before that is destroyed.
pub(super) struct RemoteKey {
    raw: sys::ucp_rkey_h,
    api: &'static sys::Api,
}

impl RemoteKey {
    /// # Safety
    ///
    /// The result is used and dropped only while the endpoint's worker lives, in serialized calls.
    pub(super) unsafe fn unpack(
        api: &'static sys::Api,
        endpoint: &OpenEndpoint,
        key: &[u8],
    ) -> Result<Self, Status> {
        if key.is_empty() {
            return Err(Status::INVALID);
        }
        let mut raw = null_mut();
        // SAFETY: the endpoint is open, and its peer has packed the key.
        Status::check(unsafe {
            (api.ucp_ep_rkey_unpack)(endpoint.raw(), key.as_ptr().cast(), &mut raw)
        })?;
        Ok(Self { raw, api })
    }

    pub(super) fn raw(&self) -> sys::ucp_rkey_h {
        self.raw
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: `unpack`'s caller vouches for the worker, and the requests that used it have ended.
        unsafe { (self.api.ucp_rkey_destroy)(self.raw) };
    }
}
