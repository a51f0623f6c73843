//! Records: everything between Rust peers but bulk data.

use bytes::Buf;

use super::Malformed;

/// The flow that all tags share. Every other flow is a channel.
pub const TAGS: u32 = u32::MAX;
/// The most tags that a side may have asked for at a time.
pub const MOST_WANTED: usize = 1 << 20;
/// The longest reason for a reset, in bytes.
pub const LONGEST_REASON: usize = 1024;

/// What precedes a record in its active message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The receiver's id for the connection.
    pub connection: u32,
    /// Counts active messages, since UCX keeps them in order without promising to.
    pub sequence: u8,
}

impl Prefix {
    pub const LEN: usize = 5;

    #[inline]
    pub fn encode(self) -> [u8; Self::LEN] {
        let [a, b, c, d] = self.connection.to_le_bytes();
        [a, b, c, d, self.sequence]
    }

    /// Returns the prefix and the record.
    #[inline]
    pub fn decode(mut bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        Ok((Self { connection: bytes.try_get_u32_le()?, sequence: bytes.try_get_u8()? }, bytes))
    }
}

/// `descriptor` fields are for [`descriptor::MessageDescriptor`](super::descriptor::MessageDescriptor) to decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// A tag whose payload is all here.
    Tag {
        tag: u64,
        payload: &'a [u8],
    },
    /// A tag whose payload is a descriptor's only frame.
    TagDescriptor {
        tag: u64,
        descriptor: &'a [u8],
    },
    Message {
        channel: u32,
        descriptor: &'a [u8],
    },
    Open {
        channel: u32,
        header: &'a [u8],
    },
    Credit {
        flow: u32,
        window: u64,
        connection: u64,
    },
    /// The sender waits for credit. The receiver returns all of it once the flow has nothing unread.
    Blocked {
        flow: u32,
    },
    /// The sender will send no more on the channel. A reason makes this a reset.
    End {
        channel: u32,
        reason: Option<&'a str>,
    },
    /// The sender will read no more on the channel.
    Stop {
        channel: u32,
        reason: Option<&'a str>,
    },
    /// The sender will send no more data.
    Goodbye,
    /// The sender will receive no more bulk data, and says whether it left any.
    Settled {
        complete: bool,
    },
    /// The sender has aborted, and waits for the receiver to let go of its device memory.
    Abort,
    /// The start of a record of `len` bytes, best placed so that the byte at `align` is aligned.
    First {
        len: u32,
        align: u8,
        bytes: &'a [u8],
    },
    More {
        bytes: &'a [u8],
    },
    /// From version 2: whole records, for [`unbatch`] to take apart.
    Batch {
        records: &'a [u8],
    },
    /// From version 3: so much of the budget for eager messages is free again.
    Room {
        bytes: u32,
    },
    /// From version 3: none of a transfer's bulk data is wanted any more. Its send fails, unless the
    /// message was `declined`.
    Cancel {
        transfer: u32,
        declined: bool,
    },
    /// From version 3: so many of a transfer's bytes are in frames that are not wanted.
    Decline {
        transfer: u32,
        host: u64,
        device: u64,
    },
    /// From version 3: a receive waits under the tag, so one payload may go without credit.
    Want {
        tag: u64,
    },
    /// From version 3: takes back a `Want` that has not been used.
    Unwant {
        tag: u64,
    },
    /// From version 4: for [`Control`](super::one_sided::Control) to decode.
    OneSided {
        control: &'a [u8],
    },
    /// From version 4: an [`Allocation`](super::Allocation) that the receiver is to try mapping.
    Probe {
        allocation: &'a [u8],
    },
    /// From version 4: the sender could not.
    Unmappable,
}

impl<'a> Record<'a> {
    /// The most that a [`First`](Self::First) adds to its bytes, with the prefix.
    pub const FRAGMENT_OVERHEAD: usize = Prefix::LEN + 6;

    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        // A macro, so that each field's length is known where it is copied.
        macro_rules! put {
            ($kind:literal $(, $field:expr)*) => {{
                out.push($kind);
                $(out.extend_from_slice($field);)*
            }};
        }
        let text = |reason: Option<&'a str>| reason.unwrap_or_default().as_bytes();
        match *self {
            Self::End { channel, reason } => {
                put!(7, &channel.to_le_bytes(), &[reason.is_some().into()], text(reason))
            }
            Self::Stop { channel, reason } => {
                put!(8, &channel.to_le_bytes(), &[reason.is_some().into()], text(reason))
            }
            Self::Tag { tag, payload } => put!(1, &tag.to_le_bytes(), payload),
            Self::TagDescriptor { tag, descriptor } => put!(2, &tag.to_le_bytes(), descriptor),
            Self::Message { channel, descriptor } => put!(3, &channel.to_le_bytes(), descriptor),
            Self::Open { channel, header } => put!(4, &channel.to_le_bytes(), header),
            Self::Credit { flow, window, connection } => {
                put!(5, &flow.to_le_bytes(), &window.to_le_bytes(), &connection.to_le_bytes());
            }
            Self::Blocked { flow } => put!(6, &flow.to_le_bytes()),
            Self::Goodbye => put!(9),
            Self::Settled { complete } => put!(10, &[complete.into()]),
            Self::Abort => put!(11),
            Self::First { len, align, bytes } => put!(12, &len.to_le_bytes(), &[align], bytes),
            Self::More { bytes } => put!(13, bytes),
            Self::Batch { records } => put!(14, records),
            Self::Room { bytes } => put!(15, &bytes.to_le_bytes()),
            Self::Cancel { transfer, declined } => {
                put!(16, &transfer.to_le_bytes(), &[declined.into()])
            }
            Self::Decline { transfer, host, device } => {
                put!(17, &transfer.to_le_bytes(), &host.to_le_bytes(), &device.to_le_bytes());
            }
            Self::Want { tag } => put!(18, &tag.to_le_bytes()),
            Self::Unwant { tag } => put!(19, &tag.to_le_bytes()),
            Self::OneSided { control } => put!(20, control),
            Self::Probe { allocation } => put!(21, allocation),
            Self::Unmappable => put!(22),
        }
    }

    #[inline(always)]
    pub fn decode(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        Ok(match bytes.try_get_u8()? {
            1 => Self::Tag { tag: bytes.try_get_u64_le()?, payload: bytes },
            2 => Self::TagDescriptor { tag: bytes.try_get_u64_le()?, descriptor: bytes },
            3 => Self::Message { channel: bytes.try_get_u32_le()?, descriptor: bytes },
            4 => Self::Open { channel: bytes.try_get_u32_le()?, header: bytes },
            5 => Self::Credit {
                flow: bytes.try_get_u32_le()?,
                window: bytes.try_get_u64_le()?,
                connection: bytes.try_get_u64_le()?,
            },
            6 => Self::Blocked { flow: bytes.try_get_u32_le()? },
            7 => Self::End { channel: bytes.try_get_u32_le()?, reason: reason(bytes)? },
            8 => Self::Stop { channel: bytes.try_get_u32_le()?, reason: reason(bytes)? },
            9 => Self::Goodbye,
            10 => Self::Settled { complete: bytes.try_get_u8()? != 0 },
            11 => Self::Abort,
            12 => Self::First { len: bytes.try_get_u32_le()?, align: bytes.try_get_u8()?, bytes },
            13 => Self::More { bytes },
            14 => Self::Batch { records: bytes },
            15 => Self::Room { bytes: bytes.try_get_u32_le()? },
            16 => Self::Cancel {
                transfer: bytes.try_get_u32_le()?,
                declined: bytes.try_get_u8()? != 0,
            },
            17 => Self::Decline {
                transfer: bytes.try_get_u32_le()?,
                host: bytes.try_get_u64_le()?,
                device: bytes.try_get_u64_le()?,
            },
            18 => Self::Want { tag: bytes.try_get_u64_le()? },
            19 => Self::Unwant { tag: bytes.try_get_u64_le()? },
            20 => Self::OneSided { control: bytes },
            21 => Self::Probe { allocation: bytes },
            22 => Self::Unmappable,
            _ => return Err(Malformed("a record's kind is unknown")),
        })
    }
}

/// Adds an encoded record, shorter than 64 KiB, to the end of a batch.
#[inline]
pub fn batch(records: &mut Vec<u8>, record: &[u8]) {
    records.extend_from_slice(&(record.len() as u16).to_le_bytes());
    records.extend_from_slice(record);
}

/// Takes the first record off a batch.
#[inline]
pub fn unbatch<'a>(records: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let len = records.try_get_u16_le()?;
    super::take(records, len.into())
}

/// From version 3: what a receiver on shared memory shows while it polls for the message that follows
/// `earlier` ones on the connection, on this flow and under this tag, which is zero on a channel.
#[inline]
pub fn mark(flow: u32, tag: u64, earlier: u64) -> u32 {
    let mix = |word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(flow.into()) ^ tag) ^ earlier) >> 32) as u32
}

fn reason(mut bytes: &[u8]) -> Result<Option<&str>, Malformed> {
    if bytes.try_get_u8()? == 0 {
        return Ok(None);
    }
    let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= LONGEST_REASON);
    text.map(Some).ok_or(Malformed("a reset's reason is too long or not UTF-8"))
}
