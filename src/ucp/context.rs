//! A UCP context: one choice of transports and settings.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use parking_lot::Mutex;
use ucx_sys as sys;

use super::Status;
use super::process::{quietly, unless_exiting};
use super::settings::Options;
use crate::memory::{Keep, Region};
use crate::{ErrorKind, Result, error};

pub(crate) struct Context {
    raw: sys::ucp_context_h,
    api: &'static sys::Api,
    cuda: bool,
    /// A worker was destroyed with requests unfinished. Unregistering their memory could finish one.
    stranded: Mutex<bool>,
}

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// `options` override the environment.
    pub(crate) fn new(options: &Options) -> Result<Arc<Self>> {
        let api = &super::load()?.api;
        unless_exiting(|| Self::init(&Config::new(api, options)?))
            .unwrap_or_else(|| Err(error!(Shutdown, "the process is exiting")))
    }

    fn init(config: &Config) -> Result<Arc<Self>> {
        let api = config.api;
        // Without TAG, UCX would choose transports that cannot wake a sleeper.
        let features = sys::UCP_FEATURE_TAG
            | sys::UCP_FEATURE_STREAM
            | sys::UCP_FEATURE_AM
            | sys::UCP_FEATURE_WAKEUP;
        let params = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
                .into(),
            features: features.into(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut raw = null_mut();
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
            let devices = std::env::var("UCX_NET_DEVICES").unwrap_or_else(|_| "all".into());
            let remedy = format!(
                "check that UCX_NET_DEVICES ({devices:?}) names a device that is up, that UCX_TLS \
                 allows a network transport such as tcp, and the limit on open files"
            );
            status.explain(ErrorKind::UcxUnavailable, "UCX cannot start", &remedy)
        })?;
        let mut attributes = sys::ucp_context_attr_t {
            field_mask: sys::UCP_ATTR_FIELD_MEMORY_TYPES.into(),
            ..Default::default()
        };
        // SAFETY: the context is live. On failure no memory type is set.
        unsafe { (api.ucp_context_query)(raw, &mut attributes) };
        let cuda = attributes.memory_types & (1 << sys::UCS_MEMORY_TYPE_CUDA) != 0;
        Ok(Arc::new(Self { raw, api, cuda, stranded: Mutex::new(false) }))
    }

    pub(super) fn raw(&self) -> sys::ucp_context_h {
        self.raw
    }

    pub(super) fn api(&self) -> &'static sys::Api {
        self.api
    }

    pub(super) fn note_stranded_requests(&self) {
        *self.stranded.lock() = true;
    }

    /// Whether UCX can be given device memory. If not, it would read it as host memory and crash.
    pub(crate) fn supports_cuda(&self) -> bool {
        self.cuda
    }

    /// Registers `region` until the result is dropped, which must be before the memory is freed.
    pub(crate) fn register(self: &Arc<Self>, region: &Region) -> Result<Keep> {
        let _context = region.device().map(|device| device.enter()).transpose()?;
        let registration = self.map(region).map_err(|status| {
            status.explain(ErrorKind::Other, "cannot register the memory", "check `ulimit -l`")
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

pub(super) struct Registration {
    context: Arc<Context>,
    raw: sys::ucp_mem_h,
    on_host: bool,
}

impl Registration {
    pub(super) fn raw(&self) -> sys::ucp_mem_h {
        self.raw
    }
}

// SAFETY: the handle is only ever unmapped, under the context's lock.
unsafe impl Send for Registration {}
// SAFETY: a shared reference allows nothing.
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
        // SAFETY: null asks for the default prefix and no file.
        Status::check(unsafe { (api.ucp_config_read)(null(), null(), &mut raw) }).map_err(
            |status| {
                let remedy = "correct or unset the UCX_* variable that the log names";
                status.explain(ErrorKind::UcxUnavailable, "UCX cannot read its settings", remedy)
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
