//! Forming a group: every rank calls rank 0, which tells them all where the others listen.
//!
//! These calls are plain TCP. Each costs rank 0 one descriptor and no worker, can be retried cheaply,
//! and is refused by name whatever the caller's UCX.

mod first;
mod other;
mod place;
mod wire;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

pub(super) use place::Place;

use super::roster::{Member, Roster};
use super::{Group, connect};
use crate::connection::instead_of_loopback;
use crate::{Address, Context, Listener, Result, error};

pub(super) struct Terms {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) job: String,
    pub(super) ip: Option<IpAddr>,
    pub(super) is_one_host: bool,
    pub(super) timeout: Duration,
}

pub(super) async fn form(
    context: Context,
    terms: Terms,
    place: Option<Place>,
    socket: Option<TcpListener>,
) -> Result<Group> {
    match (place, socket) {
        _ if terms.size == 1 => {
            let alone =
                Member { address: SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 0), host: None };
            Ok(Group::start(&context, Roster::new(0, 0, &[alone]), None, terms.timeout))
        }
        (_, Some(socket)) => first::lead(&context, terms, place::Opened::given(socket)?).await,
        (Some(Place::Address(address)), None) if has_port_0(&address) => Err(error!(
            InvalidInput,
            "the ranks cannot find each other at port 0 of {address}; give a port, or a `folder` \
             (UCXCOMM_FOLDER), in which rank 0 tells of a free one"
        )),
        (Some(place), None) if terms.rank == 0 => match place.open(&terms).await? {
            Some(opened) => first::lead(&context, terms, opened).await,
            // The rank 0 that is there will say why this one cannot be.
            None => other::join(&context, &terms, &place).await,
        },
        (Some(place), None) => other::join(&context, &terms, &place).await,
        (None, None) => Err(error!(
            InvalidInput,
            "rank {} has no way to meet the others; give the group an `address` or a `folder`, or set \
             UCXCOMM_ADDRESS or UCXCOMM_FOLDER",
            terms.rank
        )),
    }
}

fn has_port_0(address: &Address) -> bool {
    address.as_str().rsplit_once(':').is_some_and(|(_, port)| port.parse() == Ok(0_u16))
}

/// Listens for links: where `terms` say, or else on this rank's address in the `meeting`.
async fn listen(context: &Context, terms: &Terms, meeting: IpAddr) -> Result<Listener> {
    let ip = match terms.ip {
        None if meeting.is_loopback() => instead_of_loopback(context.settings())?,
        given => given,
    };
    context.listen((ip.unwrap_or(meeting), 0)).await
}

/// Makes this rank's links of the tree.
async fn link_up(group: &Group) -> Result<()> {
    let mesh = group.mesh();
    match mesh.roster().parent() {
        Some(parent) => connect::link(mesh, parent).await.map(drop),
        None => Ok(()),
    }
}

/// How refusals tell of a process.
fn this_process() -> String {
    let system = rustix::system::uname();
    format!("process {} on {}", std::process::id(), system.nodename().to_string_lossy())
}

/// Such as "rank 3", or "ranks 1, 4 to 9".
fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|one, next| next.checked_sub(*one) == Some(1)).map(|run| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => Vec::from_iter(run.iter().map(usize::to_string)).join(", "),
    });
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, Vec::from_iter(runs).join(", "))
}

fn never_came(ranks: &[usize], size: usize) -> crate::Error {
    error!(
        TimedOut,
        "{} never came to the group of {size}; check that all were started with the same job and \
         address or folder, or raise the group's `timeout`",
        name_ranks(ranks)
    )
}
