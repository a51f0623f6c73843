//! What ranks say to each other over their links.

use std::fmt;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Message};

/// Of all that is in this file and in `meeting/wire.rs`.
pub(super) const VERSION: u16 = 1;

/// The header of each of a link's channels.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) group: u64,
    pub(super) from: usize,
    pub(super) to: usize,
}

/// A message on a link's control channel.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Control {
    Accepted,
    /// Both ranks have dialled, and the other connection is the link.
    Crossed,
    Failed(Failure),
    /// The sender has begun to close, after so many collectives.
    Closing {
        after: u64,
    },
    /// The sender has messages for a shuffle, which need this much room.
    Request {
        shuffle: u64,
        units: u32,
    },
    /// There is room for the oldest request.
    Grant {
        shuffle: u64,
    },
    Abort {
        shuffle: u64,
        reason: String,
    },
}

/// Why a group can run no more collectives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) rank: usize,
    pub(super) cause: Cause,
    pub(super) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Cause {
    Lost,
    GaveUp,
    OutOfStep,
    Malformed,
}

impl Failure {
    pub(super) fn to_error(&self) -> Error {
        let kind = match self.cause {
            Cause::Lost => ErrorKind::ConnectionLost,
            Cause::GaveUp => ErrorKind::Reset,
            Cause::OutOfStep => ErrorKind::InvalidInput,
            Cause::Malformed => ErrorKind::Protocol,
        };
        Error::new(kind, &self.text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Barrier,
    Broadcast,
    Gather,
    AllGather,
    AllToAll,
    Shuffle,
    Close,
}

/// In the order of their numbers on the wire.
const OPERATIONS: [(Operation, &str); 7] = [
    (Operation::Barrier, "barrier"),
    (Operation::Broadcast, "broadcast"),
    (Operation::Gather, "gather"),
    (Operation::AllGather, "all_gather"),
    (Operation::AllToAll, "all_to_all"),
    (Operation::Shuffle, "shuffle"),
    (Operation::Close, "close"),
];

/// Comes before the header of each message of a collective, and shows when ranks are out of step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub(super) operation: Operation,
    pub(super) root: u32,
    /// How many collectives came before.
    pub(super) number: u64,
}

impl Call {
    const LEN: usize = 13;

    pub(super) fn wrap(self, message: Message) -> Message {
        let mut header = Vec::with_capacity(Self::LEN + message.raw_header().len());
        header.put_u8(self.operation as u8);
        header.put_u32_le(self.root);
        header.put_u64_le(self.number);
        header.put_slice(message.raw_header());
        message.with_header(header.into())
    }

    pub(super) fn unwrap(message: Message) -> Option<(Self, Message)> {
        let mut header = message.raw_header().clone();
        let (operation, _) = *OPERATIONS.get(usize::from(header.try_get_u8().ok()?))?;
        let (root, number) = (header.try_get_u32_le().ok()?, header.try_get_u64_le().ok()?);
        Some((Self { operation, root, number }, message.with_header(header)))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", OPERATIONS[self.operation as usize].1)?;
        if matches!(self.operation, Operation::Broadcast | Operation::Gather) {
            write!(f, " with root {}", self.root)?;
        }
        write!(f, " (collective number {})", self.number)
    }
}

/// Comes before the header of each message of a shuffle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Destination {
    pub(super) shuffle: u64,
    /// `None` in a sender's last message, which holds nothing else.
    pub(super) partition: Option<usize>,
}

impl Destination {
    const LEN: usize = 16;

    pub(super) fn wrap(self, message: Message) -> Message {
        let mut header = Vec::with_capacity(Self::LEN + message.raw_header().len());
        header.put_u64_le(self.shuffle);
        header.put_u64_le(self.partition.map_or(u64::MAX, |partition| partition as u64));
        header.put_slice(message.raw_header());
        message.with_header(header.into())
    }

    pub(super) fn unwrap(message: Message) -> Option<(Self, Message)> {
        let destination = Self::read(message.raw_header())?;
        let header = message.raw_header().slice(Self::LEN..);
        Some((destination, message.with_header(header)))
    }

    pub(super) fn read(mut header: &[u8]) -> Option<Self> {
        let (shuffle, partition) = (header.try_get_u64_le().ok()?, header.try_get_u64_le().ok()?);
        Some(Self { shuffle, partition: (partition != u64::MAX).then_some(partition as usize) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_keep_their_bytes_and_short_ones_are_refused() {
        let call = Call { operation: Operation::Gather, root: 3, number: 258 };
        let wrapped = call.wrap(Message::from_raw_header("hi"));
        assert_eq!(&wrapped.raw_header()[..], b"\x02\x03\0\0\0\x02\x01\0\0\0\0\0\0hi");
        let (read, message) = Call::unwrap(wrapped).unwrap();
        assert_eq!((read, &message.raw_header()[..]), (call, &b"hi"[..]));

        let destination = Destination { shuffle: 1, partition: Some(2) };
        let wrapped = destination.wrap(Message::from_raw_header("hi"));
        assert_eq!(&wrapped.raw_header()[..], b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0hi");
        assert_eq!(Destination::unwrap(wrapped).unwrap().0, destination);

        for len in 0..Call::LEN {
            let short = Message::from_raw_header(vec![0; len]);
            assert!(Call::unwrap(short.clone()).is_none() && Destination::unwrap(short).is_none());
        }
        assert!(Call::unwrap(Message::from_raw_header(vec![7; 13])).is_none());
        assert!(OPERATIONS.iter().enumerate().all(|(number, (one, _))| *one as usize == number));
    }
}
