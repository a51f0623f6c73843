//! Why a listener turns a connection request down, in a form that reaches the client.
//!
//! UCX's own rejection carries no reason. But its TCP connection manager answers a request with a
//! status byte, and fails the client's endpoint with whatever that holds. So a listener writes that
//! answer itself, with a status from the ranges that UCX leaves unused.

use std::net::SocketAddr;

use super::agreement;
use crate::protocol::hello::ClientId;
use crate::ucp::{Status, UcxSocket};
use crate::{Error, ErrorKind, error};

/// The status for UCX 1.[`FIRST_MINOR`]. Each later release has the next lower one.
const FIRST_RELEASE: i8 = -40;
const FIRST_MINOR: u8 = 18;
const RELEASES: u8 = 32;
const OTHERS: [(Refusal, i8); 6] = [
    (Refusal::UnifiedMode, -72),
    (Refusal::AllDevices, -73),
    (Refusal::Descriptors, -74),
    (Refusal::Backlog, -75),
    (Refusal::DataPort, -76),
    (Refusal::Interface, -77),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// With the major and minor version of the other side's UCX.
    Release((u8, u8)),
    UnifiedMode,
    AllDevices,
    Descriptors,
    Backlog,
    DataPort,
    Interface,
}

impl Refusal {
    /// What keeps UCX on the one side from reading the other's request or answer, if anything.
    pub(super) fn between(ours: ClientId, theirs: ClientId) -> Option<Self> {
        if ours.ucx != theirs.ucx {
            Some(Self::Release(theirs.ucx))
        } else if ours.unified_mode != theirs.unified_mode {
            Some(Self::UnifiedMode)
        } else {
            (ours.all_devices != theirs.all_devices).then_some(Self::AllDevices)
        }
    }

    /// The one for a listener's failure to get a worker for its client.
    pub(super) fn for_lack_of_worker(error: &Error) -> Option<Self> {
        match error.kind() {
            ErrorKind::LimitExceeded => Some(Self::Descriptors),
            ErrorKind::AddressInUse => Some(Self::DataPort),
            ErrorKind::InvalidAddress | ErrorKind::Unsupported => Some(Self::Interface),
            _ => None,
        }
    }

    /// Answers the request that came on `socket`. It has yet to be rejected, to free it.
    pub(super) fn send(self, socket: &UcxSocket) {
        if let Some(code) = self.encode() {
            socket.refuse_request(code);
        }
    }

    /// The one that a client's endpoint has failed with, if any.
    pub(super) fn received(status: Status) -> Option<Self> {
        Self::decode(status.code())
    }

    /// The error for the side that is `ours`.
    pub(super) fn explain(self, ours: ClientId, peer: SocketAddr) -> Error {
        let cause = match self {
            Self::Release((major, minor)) => {
                return agreement::other_release(peer, (major.into(), minor.into()));
            }
            Self::UnifiedMode => {
                return agreement::other_switch("UNIFIED_MODE", ours.unified_mode, peer);
            }
            Self::AllDevices => {
                return agreement::other_switch("CM_USE_ALL_DEVICES", ours.all_devices, peer);
            }
            Self::Descriptors => "it is short of open files; try later, or raise its `ulimit -n`",
            Self::Backlog => {
                "too many clients wait to be accepted; try later, or raise its `max_pending_connections`"
            }
            Self::DataPort => "it has no free port for data; widen its UCX_TCP_PORT_RANGE",
            Self::Interface => {
                "its settings rule that address out; use one that its UCX_NET_DEVICES and \
                 UCX_TCP_AF_PRIO allow"
            }
        };
        error!(Unreachable, "cannot connect to {peer}: the listener refused, since {cause}")
    }

    fn encode(self) -> Option<i8> {
        if let Self::Release((1, minor)) = self {
            let index = minor.checked_sub(FIRST_MINOR).filter(|&index| index < RELEASES)?;
            return FIRST_RELEASE.checked_sub_unsigned(index);
        }
        OTHERS.into_iter().find(|&(refusal, _)| refusal == self).map(|(_, code)| code)
    }

    fn decode(code: i8) -> Option<Self> {
        let releases = (FIRST_MINOR..FIRST_MINOR + RELEASES).map(|minor| Self::Release((1, minor)));
        let mut all = releases.chain(OTHERS.map(|(refusal, _)| refusal));
        all.find(|refusal| refusal.encode() == Some(code))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_status_that_ucx_leaves_unused_has_at_most_one_meaning() {
        let known = (i8::MIN..=i8::MAX).filter(|&code| Refusal::decode(code).is_some());
        assert!(known.eq(-77..=-40));
        assert_eq!(Refusal::decode(-44), Some(Refusal::Release((1, 22))));
        for release in [(1, 17), (1, 50), (2, 21)] {
            assert_eq!(Refusal::Release(release).encode(), None);
        }
    }
}
