//! Asks UCX what it can use on this machine, apart from any choice that this library makes.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::{io, ptr, slice};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use ucx_sys::{Api, ucp_context_attr_t, ucp_context_h, ucp_params_t};

/// `ucs_memory_type_t`, in order.
const MEMORY_TYPES: [&str; 9] = [
    "host",
    "cuda",
    "cuda-managed",
    "rocm",
    "rocm-managed",
    "rdma",
    "ze-host",
    "ze-device",
    "ze-managed",
];

/// What a plain UCX context finds, within the limits that the environment sets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// Each transport with its device, such as `tcp/lo`.
    pub transports: Vec<String>,
    /// UCX's names for the kinds of memory that it can move.
    pub memory_types: Vec<String>,
}

impl Inventory {
    /// Makes a context, asks it, and destroys it.
    pub fn take() -> Result<Self> {
        let context = PlainContext::new(&ucx_sys::load()?.api)?;
        let types = context.memory_types()?;
        let supported = MEMORY_TYPES.iter().enumerate().filter(|(bit, _)| types & (1 << bit) != 0);
        // UCX has no query for transports. It prints a line for each: `# resource 0 : … tcp/lo`.
        let description = context.describe()?;
        let resources = description.lines().filter(|line| line.contains(" resource "));
        Ok(Self {
            transports: resources
                .filter_map(|line| Some(line.rsplit_once(' ')?.1.into()))
                .collect(),
            memory_types: supported.map(|(_, name)| name.to_string()).collect(),
        })
    }
}

struct PlainContext {
    api: &'static Api,
    handle: ucp_context_h,
}

impl PlainContext {
    fn new(api: &'static Api) -> Result<Self> {
        let params = ucp_params_t {
            field_mask: ucx_sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: ucx_sys::UCP_FEATURE_TAG.into(),
            ..Default::default()
        };
        let (major, minor) = (ucx_sys::UCP_API_MAJOR, ucx_sys::UCP_API_MINOR);
        let mut handle = ptr::null_mut();
        // SAFETY: `params` sets the one field that its mask names. A null configuration makes UCX
        // read its own.
        check(api, unsafe {
            api.ucp_init_version(major, minor, &params, ptr::null(), &mut handle)
        })?;
        Ok(Self { api, handle })
    }

    fn memory_types(&self) -> Result<u64> {
        let field_mask = ucx_sys::UCP_ATTR_FIELD_MEMORY_TYPES.into();
        let mut attributes = ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context is alive, and UCX writes only the field that the mask names.
        check(self.api, unsafe { self.api.ucp_context_query(self.handle, &mut attributes) })?;
        Ok(attributes.memory_types)
    }

    fn describe(&self) -> io::Result<String> {
        let (mut text, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the context is alive, and `text` and `len` outlive the stream. Once that has
        // closed, they describe an allocation that is ours to read and free.
        unsafe {
            let stream = libc::open_memstream(&raw mut text, &raw mut len);
            if stream.is_null() {
                return Err(io::Error::last_os_error());
            }
            self.api.ucp_context_print_info(self.handle, stream);
            if libc::fclose(stream) != 0 || text.is_null() {
                return Err(io::Error::last_os_error());
            }
            let copy =
                String::from_utf8_lossy(slice::from_raw_parts(text.cast(), len)).into_owned();
            libc::free(text.cast());
            Ok(copy)
        }
    }
}

impl Drop for PlainContext {
    fn drop(&mut self) {
        // SAFETY: the context has no workers, and is not used again.
        unsafe { self.api.ucp_cleanup(self.handle) }
    }
}

fn check(api: &Api, status: ucx_sys::ucs_status_t) -> Result<()> {
    if status == ucx_sys::UCS_OK {
        return Ok(());
    }
    // SAFETY: UCX returns a static C string for any status.
    let reason = unsafe { CStr::from_ptr(api.ucs_status_string(status)) };
    bail!("UCX cannot list its transports: {}", reason.to_string_lossy())
}
