//! The memory of a tagged operation, in the two forms in which UCX is told of it.

use std::ffi::c_void;
use std::sync::Arc;

use ucx_sys as sys;

use crate::memory::{IoVec, Region};

/// UCX registers a region, so that the peer may reach it directly. A list it only ever copies.
pub(crate) struct Payload {
    /// Keeps the memory, and a list's entries.
    owner: Region,
    list: Option<Arc<IoVec>>,
}

impl Payload {
    pub(super) fn owner(&self) -> &Region {
        &self.owner
    }

    /// Sets the datatype, and returns the buffer and count that go with it.
    pub(super) fn describe(&self, params: &mut sys::ucp_request_param_t) -> (*mut c_void, usize) {
        const { assert!(size_of::<sys::ucp_dt_iov_t>() == size_of::<[usize; 2]>()) };
        let Some(list) = &self.list else { return (self.owner.as_ptr().cast(), self.owner.len()) };
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = sys::UCP_DATATYPE_IOV.into();
        (list.entries().as_ptr().cast_mut().cast(), list.entries().len())
    }
}

impl From<Region> for Payload {
    fn from(region: Region) -> Self {
        Self { owner: region, list: None }
    }
}

impl From<IoVec> for Payload {
    fn from(list: IoVec) -> Self {
        let list = Arc::new(list);
        Self { owner: Region::holding(list.clone()), list: Some(list) }
    }
}
