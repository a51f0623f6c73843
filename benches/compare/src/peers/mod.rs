//! The contenders' own loops, each run by a member of a team.

mod copy;
#[cfg(feature = "iceoryx2")]
mod iceoryx;
mod ours;
mod regions;
mod sockets;
mod ucx;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;

use crate::job::Peer;
use crate::link::{ABSENT, Role};
use crate::member::{Member, pin};

pub fn serve(role: Role) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    if role.peer == Peer::OursSpawned {
        pin(&role.cores)?;
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let task = runtime.spawn(async { ours::serve(Member::new(role)?).await });
        return runtime.block_on(task)?;
    }
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        let member = Member::new(role)?;
        match member.role.peer {
            Peer::Ours | Peer::OursTcp => ours::serve(member).await,
            Peer::Tuned | Peer::TunedTcp | Peer::Stock | Peer::StockTcp | Peer::Undetected => {
                ucx::serve(member).await
            }
            Peer::Tcp => sockets::serve_tcp(member).await,
            Peer::Unix => sockets::serve_unix(member).await,
            Peer::Copy => copy::serve(member).await,
            #[cfg(feature = "iceoryx2")]
            Peer::Iceoryx => iceoryx::serve(member).await,
            peer => {
                eprintln!("built without {}", peer.label());
                std::process::exit(ABSENT)
            }
        }
    })
}
