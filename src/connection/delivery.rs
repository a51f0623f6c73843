//! One tag or message on the receiving side, from its announcement until it has landed.

use bytes::Bytes;

use crate::Result;
use crate::memory::{AnyBuffer, Frame, Frames, Message, collect_small};
use crate::progress::Job;
use crate::protocol::descriptor::{self, Bulk, Segment};
use crate::protocol::{FrameInfo, MemoryKind};

/// Payloads up to this size are queued without an allocation.
pub(super) const TINY: usize = 64;

pub(crate) struct Delivery {
    /// Its place among the session's arrivals.
    pub(super) order: u64,
    /// The credit that is still to be returned for it.
    pub(super) charge: Charge,
    pub(super) body: Body,
}

/// What a delivery holds of its sender's credit, and of the budget for eager messages.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub(super) credit: usize,
    pub(super) eager: usize,
}

impl Charge {
    pub(super) const NONE: Self = Self { credit: 0, eager: 0 };
}

impl Delivery {
    pub(super) const BLANK: Self =
        Self { order: 0, charge: Charge::NONE, body: Body::Tiny { len: 0, bytes: [0; TINY] } };
}

pub(super) enum Body {
    Tiny {
        len: usize,
        bytes: [u8; TINY],
    },
    /// A tag's payload, all here.
    Bytes(Bytes),
    /// A message, all here.
    Message(Message),
    /// A tag or message that is all here, in memory that it must be copied out of: the peer's send
    /// buffer, or a record that the host pool's limit has not counted.
    /// With whether each frame should then get an allocation of its own.
    Transient(Message, bool),
    Unfinished(Box<Unfinished>),
    /// A Python peer's message, whose description is still being received.
    Announcing(Job<Result<Box<Unfinished>>>),
}

/// The general form of a [`Body`]: frames that are here, on their way, or still with the sender.
pub(super) struct Unfinished {
    /// A message with no frames.
    pub(super) header: Message,
    pub(super) infos: Vec<FrameInfo>,
    pub(super) slots: Vec<Slot>,
    pub(super) pending: Option<PendingBulk>,
    pub(super) moving: Option<Job<Result<Landed>>>,
    /// The UCX tag of what has been set moving.
    pub(super) transfer: Option<u64>,
    /// Some of what is moving goes to a caller's buffer.
    pub(super) fills_buffers: bool,
}

impl Unfinished {
    /// A message of which nothing is moving yet.
    pub(super) fn new(
        header: Message,
        infos: Vec<FrameInfo>,
        slots: Vec<Slot>,
        pending: Option<PendingBulk>,
    ) -> Box<Self> {
        Box::new(Self {
            header,
            infos,
            slots,
            pending,
            moving: None,
            transfer: None,
            fills_buffers: false,
        })
    }
}

/// Frames that have arrived, each with its index.
pub(super) type Landed = Vec<(usize, Slot)>;

/// Bulk data that the sender holds ready.
#[derive(Clone)]
pub(super) struct PendingBulk {
    pub(super) tag: u64,
    /// `None` from a Python peer.
    pub(super) bulk: Option<Bulk>,
    pub(super) segments: Vec<Segment>,
}

/// Why bulk data is not wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The application has declined the message, or has never asked for it. The send succeeds.
    Declined,
    /// The application has given up on the message. The send fails.
    Discarded,
}

#[derive(Clone)]
pub(super) enum Slot {
    /// It has not arrived, or is not wanted.
    Absent,
    Frame(Frame),
    /// Here, in memory that it must be copied out of.
    Transient(Frame),
    /// In a buffer that a caller gave.
    Buffer(Box<AnyBuffer>),
}

/// Where the receiver wants a frame.
#[derive(Clone, Default)]
pub(crate) enum Target {
    /// In the context's pool of the kind that was sent, beside its neighbours if it was packed.
    #[default]
    Default,
    Pool(Pool),
    Buffer(Box<AnyBuffer>),
    Nowhere,
    /// It is on its way to where it was wanted.
    Met,
}

/// One of the context's pools.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pool {
    Host,
    /// By the GPU's ordinal.
    Device(usize),
}

impl Pool {
    /// The one in the same memory as `frame`.
    pub(super) fn beside(frame: &Frame) -> Self {
        frame.as_device().map_or(Self::Host, |frame| Self::Device(frame.ordinal()))
    }
}

impl Body {
    /// A tag's payload, if it is all here.
    #[inline]
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Tiny { len, bytes } => Some(&bytes[..*len]),
            Self::Bytes(bytes) => Some(bytes),
            Self::Transient(message, _) => Some(message.frames().first()?.as_host()?),
            _ => None,
        }
    }

    /// The size and kind of a tag's payload.
    pub(super) fn info(&self) -> FrameInfo {
        match self {
            Self::Unfinished(unfinished) if !unfinished.infos.is_empty() => unfinished.infos[0],
            _ => FrameInfo::new(self.bytes().map_or(0, <[u8]>::len), MemoryKind::Host),
        }
    }
}

impl Slot {
    pub(super) fn into_buffer(self) -> AnyBuffer {
        match self {
            Self::Absent => Frame::default().into(),
            Self::Frame(frame) | Self::Transient(frame) => frame.into(),
            Self::Buffer(buffer) => *buffer,
        }
    }

    #[inline]
    pub(super) fn into_frame(self) -> Frame {
        match self {
            Self::Absent => Frame::default(),
            Self::Frame(frame) | Self::Transient(frame) => frame,
            Self::Buffer(buffer) => buffer.into_frame(),
        }
    }
}

/// Views of the frames that lie in `bytes` as [`descriptor::padded`] puts them.
#[inline]
pub(super) fn padded_frames(bytes: &Bytes, lens: impl Iterator<Item = usize>) -> Frames {
    let mut end = 0;
    collect_small(lens.map(|len| {
        if len == 0 {
            return Frame::default();
        }
        let start = descriptor::inline_offset(end);
        end = start + len;
        Frame::Host(bytes.slice(start..end))
    }))
}
