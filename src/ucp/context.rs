//! A UCP context: one choice of transports and settings.

use std::ffi::CString;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::{io, slice};

use parking_lot::Mutex;
use ucx_sys as sys;

use super::process::{quietly, unless_exiting};
use super::settings::Options;
use super::{Complaints, Status};
use crate::memory::{Keep, Region};
use crate::process::fork::UcxUser;
use crate::{ErrorKind, Result, error};

pub(crate) struct Context {
    raw: sys::ucp_context_h,
    api: &'static sys::Api,
    /// A bit for each `ucs_memory_type_t` that it can move.
    memory_types: u64,
    is_for_rdma: bool,
    /// A worker was destroyed with requests unfinished. Unregistering their memory could finish one.
    stranded: Mutex<bool>,
    _user: UcxUser,
}

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// `options` override the environment.
    pub(crate) fn new(options: &Options) -> Result<Arc<Self>> {
        Self::open(options, false)
    }

    /// One whose registrations a peer's adapter may use, which takes the RMA feature.
    pub(crate) fn for_rdma(options: &Options) -> Result<Arc<Self>> {
        Self::open(options, true)
    }

    fn open(options: &Options, is_for_rdma: bool) -> Result<Arc<Self>> {
        let api = &super::load()?.api;
        unless_exiting(|| Self::init(&Config::new(api, options)?, is_for_rdma))
            .unwrap_or_else(|| Err(error!(Shutdown, "the process is exiting")))
    }

    fn init(config: &Config, is_for_rdma: bool) -> Result<Arc<Self>> {
        let (api, _user) = (config.api, UcxUser::new());
        // Without TAG, UCX would choose transports that cannot wake a sleeper.
        let features = sys::UCP_FEATURE_TAG
            | sys::UCP_FEATURE_STREAM
            | sys::UCP_FEATURE_AM
            | sys::UCP_FEATURE_WAKEUP
            | if is_for_rdma { sys::UCP_FEATURE_RMA } else { 0 };
        let params = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
                .into(),
            features: features.into(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut raw = null_mut();
        let complaints = Complaints::from_now();
        // SAFETY: the parameters and the configuration are valid for the call.
        let status = unsafe {
            (api.ucp_init_version)(
                sys::UCP_API_MAJOR,
                sys::UCP_API_MINOR,
                &params,
                config.raw,
                &mut raw,
            )
        };
        Status::check(status).map_err(|status| {
            let cause = complaints.on_this_thread().unwrap_or_default();
            status.explain(ErrorKind::UcxUnavailable, "UCX cannot start", &cause)
        })?;
        let mut attributes = sys::ucp_context_attr_t {
            field_mask: sys::UCP_ATTR_FIELD_MEMORY_TYPES.into(),
            ..Default::default()
        };
        // SAFETY: the context is live. On failure no memory type is set.
        unsafe { (api.ucp_context_query)(raw, &mut attributes) };
        let memory_types = attributes.memory_types;
        Ok(Arc::new(Self {
            raw,
            api,
            memory_types,
            is_for_rdma,
            stranded: Mutex::new(false),
            _user,
        }))
    }

    pub(super) fn raw(&self) -> sys::ucp_context_h {
        self.raw
    }

    pub(super) fn api(&self) -> &'static sys::Api {
        self.api
    }

    pub(super) fn is_for_rdma(&self) -> bool {
        self.is_for_rdma
    }

    pub(super) fn note_stranded_requests(&self) {
        *self.stranded.lock() = true;
    }

    /// Whether UCX can be given device memory. If not, it would read it as host memory and crash.
    pub(crate) fn supports_cuda(&self) -> bool {
        self.memory_types & (1 << sys::UCS_MEMORY_TYPE_CUDA) != 0
    }

    #[cfg(feature = "cli")]
    pub(crate) fn memory_types(&self) -> u64 {
        self.memory_types
    }

    /// Whether this build of UCX has the option.
    pub(crate) fn takes_option(&self, name: &str, value: &str) -> bool {
        let options = vec![(name.into(), value.into())];
        unless_exiting(|| Config::new(self.api, &options).is_ok()).unwrap_or(false)
    }

    /// Whether it has a transport that leaves the host.
    pub(crate) fn has_network(&self) -> bool {
        const LOCAL: [&str; 6] = ["self/", "cuda", "gdr_copy/", "rocm", "ze_", "gaudi"];
        let is_local = |name: &String| LOCAL.iter().any(|start| name.starts_with(start));
        // If it cannot be asked, connecting will tell.
        self.transports().map_or(true, |all| !all.iter().all(is_local))
    }

    /// Whether its workers can open the RDMA connection manager.
    pub(crate) fn has_rdmacm(&self) -> bool {
        let is_loaded = |text: String| text.lines().any(|line| line.ends_with(" rdmacm"));
        Path::new("/dev/infiniband/rdma_cm").exists() && self.describe().map_or(true, is_loaded)
    }

    /// Each transport with its device, such as `tcp/lo`.
    pub(crate) fn transports(&self) -> io::Result<Vec<String>> {
        // UCX has no query for them. It prints a line for each: `# resource 0 : … tcp/lo`.
        let description = self.describe()?;
        let resources = description.lines().filter(|line| line.contains(" resource "));
        Ok(resources.filter_map(|line| Some(line.rsplit_once(' ')?.1.into())).collect())
    }

    fn describe(&self) -> io::Result<String> {
        let (mut text, mut len) = (null_mut(), 0);
        // SAFETY: the context is live, and `text` and `len` outlive the stream. Once that has
        // closed, they describe an allocation that is ours to read and free.
        unsafe {
            let stream = libc::open_memstream(&raw mut text, &raw mut len);
            if stream.is_null() {
                return Err(io::Error::last_os_error());
            }
            unless_exiting(|| (self.api.ucp_context_print_info)(self.raw, stream));
            if libc::fclose(stream) != 0 || text.is_null() {
                return Err(io::Error::last_os_error());
            }
            let copy =
                String::from_utf8_lossy(slice::from_raw_parts(text.cast(), len)).into_owned();
            libc::free(text.cast());
            Ok(copy)
        }
    }

    /// Registers `region` until the result is dropped, which must be before the memory is freed.
    pub(crate) fn register(self: &Arc<Self>, region: &Region) -> Result<Keep> {
        let _context = region.device().map(|device| device.enter()).transpose()?;
        let registration = self.map(region).map_err(|status| {
            status.explain(ErrorKind::Other, "cannot register the memory", "send it unregistered")
        })?;
        Ok(Arc::new(registration))
    }

    /// As `register`, with the region's GPU already current.
    pub(super) fn map(self: &Arc<Self>, region: &Region) -> Result<Registration, Status> {
        let params = sys::ucp_mem_map_params_t {
            field_mask: (sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH)
                .into(),
            address: region.as_ptr().cast(),
            length: region.len(),
            ..Default::default()
        };
        let mut raw = null_mut();
        // SAFETY: the region is live memory.
        Status::check(unsafe { (self.api.ucp_mem_map)(self.raw, &params, &mut raw) })?;
        Ok(Registration { context: self.clone(), raw, on_host: region.device().is_none() })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: workers and registrations keep the context alive, so none is left.
        let clean_up = || unsafe { (self.api.ucp_cleanup)(self.raw) };
        // UCX warns of the registrations of requests that died with their worker.
        unless_exiting(|| quietly(clean_up));
    }
}

pub(crate) struct Registration {
    context: Arc<Context>,
    raw: sys::ucp_mem_h,
    on_host: bool,
}

impl Registration {
    pub(super) fn raw(&self) -> sys::ucp_mem_h {
        self.raw
    }

    /// What a peer's adapter needs in order to reach the memory.
    pub(super) fn key(&self) -> Option<Vec<u8>> {
        let (api, mut start, mut len) = (self.context.api, null_mut(), 0);
        // SAFETY: both handles are live. On success UCX lends that many bytes until they are released.
        let pack = || unsafe {
            Status::check((api.ucp_rkey_pack)(self.context.raw, self.raw, &mut start, &mut len))
                .ok()?;
            let key = slice::from_raw_parts(start.cast(), len).to_vec();
            (api.ucp_rkey_buffer_release)(start);
            Some(key)
        };
        unless_exiting(pack)?
    }

    pub(super) fn is_of(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.context, context)
    }
}

// SAFETY: the handle is only ever unmapped, under the context's lock.
unsafe impl Send for Registration {}
// SAFETY: a shared reference gives only the handle, which UCX lets any thread pass to a request.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        let stranded = self.context.stranded.lock();
        if *stranded && self.on_host {
            return;
        }
        // SAFETY: both handles are live, and so is the worker of any request that this finishes.
        unless_exiting(|| unsafe { (self.context.api.ucp_mem_unmap)(self.context.raw, self.raw) });
    }
}

struct Config {
    raw: *mut sys::ucp_config_t,
    api: &'static sys::Api,
}

impl Config {
    fn new(api: &'static sys::Api, options: &Options) -> Result<Self> {
        let mut raw = null_mut();
        let complaints = Complaints::from_now();
        // SAFETY: null asks for the default prefix and no file.
        Status::check(unsafe { (api.ucp_config_read)(null(), null(), &mut raw) }).map_err(
            |status| {
                let cause = complaints.on_this_thread().unwrap_or("its log names one".into());
                let remedy = format!("{cause}; correct that, in the environment or in ucx.conf");
                status.explain(ErrorKind::UcxUnavailable, "UCX cannot read its settings", &remedy)
            },
        )?;
        let config = Self { raw, api };
        for (name, value) in options {
            let refusal = format!("UCX does not take the option {name:?} = {value:?}");
            let (Ok(name), Ok(value)) = (CString::new(&**name), CString::new(&**value)) else {
                return Err(error!(InvalidInput, "{refusal}; remove the zero byte"));
            };
            // SAFETY: the configuration is live, and UCX copies both strings.
            Status::check(unsafe { (api.ucp_config_modify)(raw, name.as_ptr(), value.as_ptr()) })
                .map_err(|status| {
                status.explain(ErrorKind::InvalidInput, refusal, "`ucx_info -f` lists the options")
            })?;
        }
        Ok(config)
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: the configuration is live, and contexts keep their own copies.
        unsafe { (self.api.ucp_config_release)(self.raw) };
    }
}
