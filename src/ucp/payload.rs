//! The memory of an operation, in the forms in which UCX is told of it.

use std::ffi::c_void;
use std::sync::Arc;

use ucx_sys as sys;

use super::context::Registration;
use super::copied;
use crate::memory::{IoVec, Region};

pub(crate) struct Payload {
    /// Declared before the memory, so that it is dropped first.
    form: Form,
    /// Keeps the memory, and a list's entries.
    owner: Region,
}

enum Form {
    /// UCX registers it if it sees fit.
    Whole,
    Registered(Arc<Registration>),
    /// Shared memory and TCP copy a list without registering it.
    List(Arc<IoVec>),
    /// A list of one entry, which no transport can register.
    Copied(Arc<IoVec>),
}

impl Payload {
    /// `registration` is of the worker's context, and covers `region`.
    pub(crate) fn registered(region: Region, registration: Arc<Registration>) -> Self {
        Self { owner: region, form: Form::Registered(registration) }
    }

    /// Has UCX copy host memory through its own buffers. Device memory it gets as it is.
    pub(crate) fn copied(region: Region) -> Self {
        match IoVec::of(&region).filter(|_| region.len() > 0).map(Arc::new) {
            Some(list) => Self { owner: Region::holding(list.clone()), form: Form::Copied(list) },
            None => region.into(),
        }
    }

    /// For registered memory, the key to all of its registration.
    pub(crate) fn key(&self) -> Option<Vec<u8>> {
        let _context = self.owner.device().map(|device| device.enter()).transpose().ok()?;
        self.registration()?.key()
    }

    pub(super) fn owner(&self) -> &Region {
        &self.owner
    }

    pub(super) fn registration(&self) -> Option<&Arc<Registration>> {
        if let Form::Registered(registration) = &self.form { Some(registration) } else { None }
    }

    /// Sets the datatype, and returns the buffer and count that go with it.
    pub(super) fn describe(
        &self,
        api: &sys::Api,
        params: &mut sys::ucp_request_param_t,
    ) -> (*mut c_void, usize) {
        const { assert!(size_of::<sys::ucp_dt_iov_t>() == size_of::<[usize; 2]>()) };
        let (datatype, list) = match &self.form {
            Form::List(list) => (sys::UCP_DATATYPE_IOV.into(), list),
            Form::Copied(list) => (copied::datatype(api), list),
            Form::Whole | Form::Registered(_) => {
                return (self.owner.as_ptr().cast(), self.owner.len());
            }
        };
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = datatype;
        (list.entries().as_ptr().cast_mut().cast(), list.entries().len())
    }
}

impl From<Region> for Payload {
    fn from(region: Region) -> Self {
        Self { owner: region, form: Form::Whole }
    }
}

impl From<IoVec> for Payload {
    fn from(list: IoVec) -> Self {
        let list = Arc::new(list);
        Self { owner: Region::holding(list.clone()), form: Form::List(list) }
    }
}
