//! CUDA IPC: naming our allocations to other processes, and mapping theirs.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
use parking_lot::Mutex;

use super::driver::{Device, Doing, off_the_runtime};
use crate::memory::{Keep, Region, Span};
use crate::protocol::Allocation;
use crate::{Result, error};

/// For each GPU, an allocation that is only there for peers to try mapping.
static PROBES: Mutex<BTreeMap<usize, (Allocation, Keep)>> = Mutex::new(BTreeMap::new());

impl Device {
    /// The allocation that holds `address`, if another process can map it. The first call for one
    /// takes half a millisecond.
    pub(in crate::memory) fn export(self, address: usize) -> Option<Allocation> {
        /// The last that were asked for, since a pool's few slabs are asked for with every message.
        static RECENT: Mutex<[Option<Allocation>; 16]> = Mutex::new([None; 16]);

        super::bind_thread();
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut values = [0u64; 4];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        // SAFETY: CUDA only looks the address up, and writes at most eight bytes to each place.
        unsafe {
            let (attributes, places) = (attributes.as_mut_ptr(), places.as_mut_ptr());
            sys::cuPointerGetAttributes(4, attributes, places, address as u64).result().ok()?;
        }
        let ([is_capable, id, start, len], mut handle) = (values, [0u64; 8]);
        if is_capable == 0 {
            return None;
        }
        let place = id as usize % RECENT.lock().len();
        if let Some(known) = RECENT.lock()[place].filter(|known| known.id == id) {
            return Some(known);
        }
        let _context = self.enter().ok()?;
        // SAFETY: a handle is 64 bytes, and CUDA checks the address.
        unsafe { sys::cuIpcGetMemHandle(handle.as_mut_ptr().cast(), start) }.result().ok()?;
        let allocation = Allocation { id, address: start as usize, len: len as usize, handle };
        Some(*RECENT.lock()[place].insert(allocation))
    }

    /// Another process's allocation, as memory of this GPU. The mapping keeps it allocated, even
    /// after its owner has freed it or died.
    pub(crate) fn map(self, allocation: &Allocation) -> Result<Region> {
        let _context = self.enter()?;
        let (mut address, mut start, mut len) = (0, 0, 0);
        // SAFETY: a handle is any 64 bytes, and CUDA checks them.
        unsafe {
            open(
                &mut address,
                std::mem::transmute::<[u64; 8], sys::CUipcMemHandle>(allocation.handle),
            )
        }
        .result()
        .doing("mapping the peer's memory")?;
        let keep = Arc::new(Mapping { device: self, address });
        // SAFETY: CUDA only looks the address up.
        unsafe { sys::cuMemGetAddressRange_v2(&mut start, &mut len, address) }
            .result()
            .doing("measuring the peer's memory")?;
        if allocation.len > len - (address - start) as usize {
            return Err(error!(Protocol, "the peer's allocation is shorter than it says"));
        }
        let (address, len) = (address as usize, allocation.len);
        Ok(Region { span: Span { address, len, device: Some(self), in_place: false }, keep })
    }

    /// What a peer maps in order to learn whether it can map any of this GPU's memory.
    pub(crate) fn probe(self) -> Option<Allocation> {
        let mut probes = PROBES.lock();
        if let Some((allocation, _)) = probes.get(&self.0) {
            return Some(*allocation);
        }
        let slab = self.slab(256).ok()?;
        let allocation = self.export(slab.span.address)?;
        probes.insert(self.0, (allocation, slab._owner));
        Some(allocation)
    }

    /// Fails if the memory of the process that sent `probe` cannot be mapped. A process has no need
    /// to map its own.
    pub(crate) fn try_mapping(self, probe: &Allocation) -> Result<()> {
        let is_own = PROBES.lock().values().any(|(own, _)| own == probe);
        if is_own { Ok(()) } else { self.map(probe).map(drop) }
    }
}

/// Calls the function that UCX calls. cudarc would go past a library that has been preloaded in order
/// to share out the GPU, and the probe must fail where UCX does.
///
/// # Safety
///
/// A context is current.
unsafe fn open(address: &mut sys::CUdeviceptr, handle: sys::CUipcMemHandle) -> sys::CUresult {
    type Open =
        unsafe extern "C" fn(*mut sys::CUdeviceptr, sys::CUipcMemHandle, u32) -> sys::CUresult;
    // SAFETY: whoever defines this name gives it CUDA's signature, and null becomes `None`.
    static PRELOADED: LazyLock<Option<Open>> = LazyLock::new(|| unsafe {
        std::mem::transmute::<*mut c_void, _>(libc::dlsym(
            libc::RTLD_DEFAULT,
            c"cuIpcOpenMemHandle_v2".as_ptr(),
        ))
    });
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the caller's promise, and CUDA writes only the address.
    unsafe {
        match *PRELOADED {
            Some(open) => open(address, handle, flags),
            None => sys::cuIpcOpenMemHandle_v2(address, handle, flags),
        }
    }
}

struct Mapping {
    device: Device,
    address: sys::CUdeviceptr,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { device, address } = *self;
        off_the_runtime(move || {
            let _context = device.enter();
            // SAFETY: no region is left, so nothing uses this opening. CUDA counts the others.
            unsafe { sys::cuIpcCloseMemHandle(address) };
        });
    }
}
