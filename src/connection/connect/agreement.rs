//! The settings on which two peers must agree, and which UCX assumes without checking.

use std::net::SocketAddr;

use crate::protocol::hello::Properties;
use crate::ucp::queue::{self, DIMENSIONS};
use crate::ucp::settings::{self, Setting};
use crate::ucp::{self, Lane};
use crate::{Error, Result, error};

/// A transport sends pieces as large as its own receive buffers, and a smaller one overruns. These
/// are the start of each transport's name, the names of that setting with the strongest first, and
/// its default.
const SEGMENTS: [(&str, &[&str], u64); 3] = [
    ("tcp", &["TCP_RX_SEG_SIZE", "RX_SEG_SIZE"], 64 << 10),
    (
        "rc_",
        &["RC_MLX5_SEG_SIZE", "RC_VERBS_SEG_SIZE", "RC_SEG_SIZE", "IB_SEG_SIZE", "SEG_SIZE"],
        8256,
    ),
    ("dc_", &["DC_MLX5_SEG_SIZE", "RC_SEG_SIZE", "IB_SEG_SIZE", "SEG_SIZE"], 8256),
];
/// UCX has two sets of protocols, and a large message between the one and the other never arrives.
const PROTOCOLS: &str = "PROTO_ENABLE";
/// The most memory that a peer's settings can have this process give to one queue.
const LARGEST_QUEUE: u64 = 64 << 20;

/// Those of the settings that the user has chosen.
pub(super) fn properties(settings: &[Setting]) -> Properties {
    let segments = SEGMENTS
        .into_iter()
        .map(|(_, names, _)| (names[0].to_owned(), settings::users_choice(settings, names)));
    let queue = DIMENSIONS
        .into_iter()
        .map(|(name, _)| (format!("MM_{name}"), queue::users_choice(settings, name)));
    let sized =
        |(name, setting): (_, Option<&Setting>)| Some((name, settings::size(&setting?.value)?));
    let protocols =
        settings::switch(settings, &[PROTOCOLS]).map(|on| (PROTOCOLS.into(), on.into()));
    segments.chain(queue).filter_map(sized).chain(protocols).collect()
}

/// Fails unless the two can exchange large messages through `lanes`.
pub(super) fn check(
    lanes: &[Lane],
    ours: &Properties,
    theirs: &Properties,
    peer: SocketAddr,
) -> Result<()> {
    let is_on = |side: &Properties| side.get(PROTOCOLS) != Some(&0);
    if is_on(ours) != is_on(theirs) {
        return Err(other_switch(PROTOCOLS, is_on(ours), peer));
    }
    check_segments(lanes, ours, theirs, peer)
}

/// The error for a peer that has a switch the other way.
pub(super) fn other_switch(name: &str, is_on_here: bool, peer: SocketAddr) -> Error {
    let (ours, theirs) = if is_on_here { ("y", "n") } else { ("n", "y") };
    error!(
        Protocol,
        "UCX_{name} is {ours} here and {theirs} at {peer}; give both the same value, or unset it on both"
    )
}

/// The error for a peer whose UCX has another major or minor version. Such a pair may fail to connect,
/// or pass small messages and then hang or abort on a large one.
pub(super) fn other_release(peer: SocketAddr, (major, minor): (u16, u16)) -> Error {
    let ours = ucp::load().map(|ucx| ucx.version.to_string()).unwrap_or_default();
    error!(
        Protocol,
        "{peer} runs UCX {major}.{minor} and this process runs {ours}, but different UCX releases do \
         not work together; install the same one on both"
    )
}

fn check_segments(
    lanes: &[Lane],
    ours: &Properties,
    theirs: &Properties,
    peer: SocketAddr,
) -> Result<()> {
    for (transport, names, default) in SEGMENTS {
        let name = names[0];
        let [ours, theirs] =
            [ours, theirs].map(|side| side.get(name).map_or(default, |&size| size));
        if ours != theirs && lanes.iter().any(|lane| lane.transport.starts_with(transport)) {
            return Err(error!(
                Protocol,
                "UCX_{name} is {ours} bytes here and {theirs} at {peer}, and UCX crashes on a segment \
                 that is larger than its own; give both the same value, or unset it on both"
            ));
        }
    }
    Ok(())
}

/// The shape of both sides' queues. A side that has not set a dimension takes the other's.
pub(super) fn queue_shape(ours: &Properties, theirs: &Properties) -> Result<[u64; 3]> {
    let mut shape = DIMENSIONS.map(|(_, value)| value);
    for (index, (name, usual)) in DIMENSIONS.into_iter().enumerate() {
        let name = format!("MM_{name}");
        let (here, there) = (ours.get(&name).copied(), theirs.get(&name).copied());
        shape[index] = here.or(there).unwrap_or(usual);
        let acceptable = match here {
            Some(here) => there.is_none_or(|there| there == here),
            // A queue may be short, but our records need the room in its elements.
            None => (index == 0 || shape[index] >= usual) && (there.is_none() || is_modest(shape)),
        };
        if !acceptable {
            return Err(error!(
                Protocol,
                "UCX_{name} is {} here and {} there; give both the same value",
                here.unwrap_or(usual),
                there.unwrap_or(usual)
            ));
        }
    }
    Ok(shape)
}

fn is_modest([elements, element, segment]: [u64; 3]) -> bool {
    elements.saturating_mul(element.saturating_add(segment)) <= LARGEST_QUEUE
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(ours: &[(&str, u64)], theirs: &[(&str, u64)]) -> Option<[u64; 3]> {
        let [ours, theirs] = [ours, theirs]
            .map(|side| side.iter().map(|&(name, value)| (name.to_owned(), value)).collect());
        queue_shape(&ours, &theirs).ok()
    }

    #[test]
    fn a_side_takes_what_only_the_other_has_set() {
        let (long, wide) = ([("MM_FIFO_SIZE", 512)], [("MM_SEG_SIZE", 16384)]);
        assert_eq!(shape(&[], &[]), Some([64, 128, 8256]));
        assert_eq!(shape(&long, &wide), Some([512, 128, 16384]));
        assert_eq!(shape(&wide, &long), Some([512, 128, 16384]));
    }

    #[test]
    fn a_conflict_or_a_peers_extreme_value_is_refused() {
        assert_eq!(shape(&[("MM_FIFO_SIZE", 32)], &[("MM_FIFO_SIZE", 512)]), None);
        for extreme in [("MM_FIFO_SIZE", u64::MAX), ("MM_SEG_SIZE", 8), ("MM_SEG_SIZE", 1 << 30)] {
            assert_eq!(shape(&[], &[extreme]), None);
            assert!(shape(&[extreme], &[extreme]).is_some());
        }
    }
}
