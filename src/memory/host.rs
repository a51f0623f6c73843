//! Pools of host memory.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Once};

use bytes::{Buf, Bytes, BytesMut};
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::arena::{Arena, Block, Slab};
use super::region::Span;
use super::shared_slab::SharedSlab;
use super::{PoolOptions, PoolStats, Region, lasting};
use crate::{Result, error};

/// The alignment of received host frames.
pub(crate) const HOST_ALIGN: usize = 64;

/// A pool of host memory. Reusing its buffers saves the page faults of a fresh allocation.
///
/// Clones name the same pool, and buffers may outlive it.
#[derive(Clone)]
pub struct HostPool {
    arena: Arc<Arena>,
    /// The loans made from a shareable pool.
    loans: Option<Arc<dyn Reclaim>>,
}

/// Holds buffers of a pool for others, and lets go of those that are free again when it is asked.
pub(crate) trait Reclaim: Send + Sync {
    fn reclaim(&self);
}

impl HostPool {
    /// A pool of your own, apart from the context's.
    ///
    /// # Errors
    ///
    /// If the options contradict each other, or there is no room for the initial size.
    pub fn new(options: PoolOptions) -> Result<Self> {
        let arena = Arena::new("host pool", options.resolve(None)?, private_slab)?;
        Ok(Self { arena, loans: None })
    }

    pub(crate) fn shareable(options: &PoolOptions, loans: Arc<dyn Reclaim>) -> Result<Self> {
        let arena = Arena::new("shared pool", options.resolve(None)?, shareable_slab)?;
        Ok(Self { arena, loans: Some(loans) })
    }

    /// A buffer of `len` bytes, aligned to 256. It holds zeros, or what an earlier buffer held.
    ///
    /// Once the process has a connection by RDMA, a call that makes the pool grow also registers the
    /// new memory, which takes about as long as writing to all of it.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the pool or the machine is full.
    pub fn alloc(&self, len: usize) -> Result<HostBuffer> {
        self.take(len).inspect(|_| lasting::register_new())
    }

    /// The pool's current and peak use.
    pub fn stats(&self) -> PoolStats {
        self.reclaim();
        self.arena.stats()
    }

    /// Returns unused slabs to the system, but for the initial one. That includes slabs that were lent
    /// from, which peers still have mapped.
    pub fn trim(&self) {
        self.reclaim();
        self.arena.trim();
    }

    pub(crate) fn region(&self, len: usize) -> Result<Region> {
        Ok(self.take(len)?.0.into())
    }

    /// Like [`alloc`](Self::alloc), but leaves a new slab to be registered off the runtime.
    pub(crate) fn take(&self, len: usize) -> Result<HostBuffer> {
        self.reclaim();
        self.arena.alloc(len).map(HostBuffer)
    }

    pub(crate) fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    fn reclaim(&self) {
        self.loans.iter().for_each(|loans| loans.reclaim());
    }
}

impl fmt::Debug for HostPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostPool").field(&self.arena.stats()).finish()
    }
}

pub(super) fn private_slab(len: usize) -> Result<Slab> {
    let map: MmapRaw = MmapOptions::new()
        .len(len)
        .map_anon()
        .map_err(|cause| error!(OutOfMemory from cause, "cannot allocate {len} bytes on the host: {cause}"))?
        .into();
    // Only a hint: a kernel without huge pages refuses it.
    let _ = map.advise(Advice::HugePage);
    Ok(Slab { span: Span::host(map.as_mut_ptr(), len), file: None, _owner: Arc::new(map) })
}

fn shareable_slab(len: usize) -> Result<Slab> {
    // Tried first, since a private mapping is refused at once if the machine cannot hold it.
    let fallback = private_slab(len)?;
    match SharedSlab::new(len) {
        Ok((slab, id)) => Ok(Slab {
            span: Span::host(slab.as_ptr(), len),
            file: Some(id),
            _owner: Arc::new(slab),
        }),
        Err(cause) => {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!(
                    "no room for {len} bytes of shared memory ({cause}), so buffers from the shared \
                     pool will be copied, not lent; raise the limits on open files and file size"
                );
            });
            Ok(fallback)
        }
    }
}

/// A writable buffer from a [`HostPool`], to which its memory returns.
pub struct HostBuffer(Block);

impl HostBuffer {
    /// Makes the buffer immutable and cheap to clone and slice, without a copy.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block alone owns this part of an initialized host slab.
        unsafe { std::slice::from_raw_parts(self.0.span.as_ptr(), self.0.span.len) }
    }
}

impl DerefMut for HostBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.span.as_ptr(), self.0.span.len) }
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for HostBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl From<HostBuffer> for Bytes {
    fn from(buffer: HostBuffer) -> Self {
        buffer.freeze()
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer").field("len", &self.len()).finish()
    }
}

/// An empty heap buffer with room for `len` bytes, of which the one at `offset` will be aligned.
pub(crate) fn aligned_buffer(len: usize, offset: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(len + HOST_ALIGN);
    let padding = (buffer.as_ptr().addr() + offset).wrapping_neg() % HOST_ALIGN;
    buffer.resize(padding, 0);
    buffer.advance(padding);
    buffer
}

/// A copy of `bytes` in which the one at `offset` is aligned.
#[inline]
pub(crate) fn aligned_copy(bytes: &[u8], offset: usize) -> Bytes {
    #[repr(align(64))]
    struct Aligned([u8; 0]);
    static EMPTY: Aligned = Aligned([]);

    if bytes.is_empty() {
        return Bytes::from_static(&EMPTY.0);
    }
    let mut buffer = aligned_buffer(bytes.len(), offset);
    buffer.extend_from_slice(bytes);
    buffer.freeze()
}
