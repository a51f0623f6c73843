//! Device memory from other allocators.

use std::mem::zeroed;

use ucx_comm::cudarc::driver::{result, sys};
use ucx_comm::{Foreign, Slice};

use crate::fixture::echo;
use crate::*;

const LEN: usize = 256 * MIB;

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn plain_memory_moves_in_place_once_registered() {
    // SAFETY: `round_trip` has made a context current.
    round_trip(true, |_| unsafe {
        let address = result::malloc_sync(LEN).unwrap();
        (address, Box::new(move || result::free_sync(address).unwrap()))
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn stream_ordered_memory_is_staged() {
    // SAFETY: as above, and the closure keeps the stream alive.
    round_trip(false, |Gpu { stream, .. }| unsafe {
        let address = result::malloc_async(stream.cu_stream(), LEN).unwrap();
        let stream = stream.clone();
        (address, Box::new(move || result::free_async(address, stream.cu_stream()).unwrap()))
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn managed_memory_is_staged() {
    // SAFETY: as above.
    round_trip(false, |_| unsafe {
        let address =
            result::malloc_managed(LEN, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL).unwrap();
        (address, Box::new(move || result::free_sync(address).unwrap()))
    });
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn virtual_memory_is_staged() {
    // SAFETY: as above. Zero is a valid value of each field, and is GPU 0 in a location.
    round_trip(false, |_| unsafe {
        let mut properties: sys::CUmemAllocationProp = zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: properties.location, flags };
        let (mut handle, mut address) = (0, 0);
        sys::cuMemCreate(&mut handle, LEN, &properties, 0).result().unwrap();
        sys::cuMemAddressReserve(&mut address, LEN, 0, 0, 0).result().unwrap();
        sys::cuMemMap(address, LEN, 0, handle, 0).result().unwrap();
        sys::cuMemRelease(handle).result().unwrap();
        sys::cuMemSetAccess(address, LEN, &access, 1).result().unwrap();
        let free = move || {
            sys::cuMemUnmap(address, LEN).result().unwrap();
            sys::cuMemAddressFree(address, LEN).result().unwrap();
        };
        (address, Box::new(free))
    });
}

type Free = Box<dyn FnMut() + Send>;

struct Owner(Free);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0();
    }
}

/// Sends most of an allocation, and receives it back a few bytes along; before and after registering.
fn round_trip(exportable: bool, allocate: impl Fn(&Gpu) -> (u64, Free)) {
    const MOVED: usize = LEN - 100;
    pair(
        async |Side { context, endpoint, link, .. }| {
            let gpu = Gpu::new(context);
            let stream = gpu.stream.cu_stream();
            let (address, free) = allocate(&gpu);
            // SAFETY: the owner frees the memory, which is used only between operations.
            let foreign = unsafe {
                Foreign::device(address, LEN, 0, Owner(free)).unwrap().on_stream(stream.cast())
            };

            for (seed, registered) in [(1, false), (2, true)] {
                if registered {
                    foreign.register(context).unwrap();
                }
                let mut expected = pattern(seed, LEN);
                // SAFETY: the allocation holds `LEN` bytes, and `expected` outlives the send.
                unsafe { result::memcpy_htod_async(address, &expected, stream) }.unwrap();

                let before = endpoint.stats().staged_bytes;
                endpoint
                    .send(TAG, Slice::new(foreign.clone(), 1..1 + MOVED).unwrap())
                    .await
                    .unwrap();
                let target = Slice::new(foreign.clone(), 8..8 + MOVED).unwrap();
                endpoint.recv_into(TAG, target).await.unwrap();
                let in_place = exportable && registered && *link == Link::SharedMemory;
                let staged = (endpoint.stats().staged_bytes - before) as usize;
                // The echo is from a pool, and so on one host is copied straight to any memory.
                let received = if *link == Link::SharedMemory { 0 } else { MOVED };
                assert_eq!(staged, if in_place { 0 } else { MOVED + received });

                let mut found = vec![0_u8; LEN];
                // SAFETY: as above, and this copy is over when it returns.
                unsafe { result::memcpy_dtoh_sync(&mut found, address) }.unwrap();
                expected.copy_within(1..1 + MOVED, 8);
                assert!(found == expected);
            }
            foreign.released().await;
            endpoint.close().await.unwrap();
        },
        echo,
    );
}
