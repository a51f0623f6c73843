//! What the wire says of a frame.

/// Where bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Memory that the CPU addresses.
    Host,
    /// A CUDA GPU's memory.
    Device,
}

/// What is known of a payload before it is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameInfo {
    len: usize,
    kind: MemoryKind,
}

impl FrameInfo {
    pub(crate) fn new(len: usize, kind: MemoryKind) -> Self {
        Self { len, kind }
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the sender holds it.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }
}
