//! The contenders' own loops, each run by a member of a team.

mod all_to_all;
mod blocks;
mod byte_stream;
mod cache;
mod copy;
#[cfg(feature = "iceoryx2")]
mod iceoryx;
mod kernel;
mod ours;
mod paced;
mod regions;
mod shuffle;
mod sockets;
mod ucx;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;

use crate::job::{Cores, Peer, Shape};
use crate::link::{ABSENT, Role};
use crate::member::{Member, pin};

pub fn serve(role: Role) -> Result<()> {
    let maximum = role.open_files.or(getrlimit(Resource::Nofile).maximum);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    if role.placement != Cores::Pinned {
        pin(&role.cores)?;
    }

    if role.peer == Peer::OursSpawned {
        pin(&role.cores)?;
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let task = runtime.spawn(async { ours::serve(Member::new(role)?).await });
        return runtime.block_on(task)?;
    }
    let runtime = if role.shape == Shape::Store && role.leads {
        Builder::new_multi_thread().worker_threads(role.followers).enable_all().build()?
    } else {
        Builder::new_current_thread().enable_all().build()?
    };
    runtime.block_on(async {
        let member = Member::new(role)?;
        match member.role.peer {
            Peer::Ours | Peer::OursTcp => match member.role.shape {
                Shape::Star => ours::serve(member).await,
                Shape::Store => ours::store::serve(member).await,
                Shape::Mesh => ours::mesh::serve(member).await,
            },
            Peer::Group => ours::group::serve(member).await,
            Peer::Tuned
            | Peer::TunedTcp
            | Peer::EagerTcp
            | Peer::Stock
            | Peer::StockTcp
            | Peer::Undetected => match member.role.shape {
                Shape::Star => ucx::serve(member).await,
                Shape::Store => ucx::store::serve(member).await,
                Shape::Mesh => ucx::mesh::serve(member).await,
            },
            Peer::Tcp => match member.role.shape {
                Shape::Star => sockets::serve_tcp(member).await,
                Shape::Store => sockets::store::serve(member).await,
                Shape::Mesh => sockets::mesh::serve(member).await,
            },
            Peer::Unix => sockets::serve_unix(member).await,
            Peer::Copy => copy::serve(member).await,
            Peer::Kernel => kernel::serve(member).await,
            #[cfg(feature = "iceoryx2")]
            Peer::Iceoryx => iceoryx::serve(member).await,
            peer => {
                eprintln!("built without {}", peer.label());
                std::process::exit(ABSENT)
            }
        }
    })
}
