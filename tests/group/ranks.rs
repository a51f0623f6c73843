//! Starts the ranks of a test.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use ucx_comm::{Context, Group, GroupBuilder};

use crate::network::Network;
use crate::support::{Control, Flavor, Peer, Role, Runner};

/// Up to twenty processes may share two busy cores.
pub fn run<T>(body: impl Future<Output = T>) -> T {
    Runner::new().deadline(Duration::from_secs(240)).run(body)
}

/// What a process needs to join.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub rank: usize,
    pub size: usize,
    pub folder: PathBuf,
    pub network: Network,
}

impl Seat {
    pub fn builder(&self) -> GroupBuilder {
        Group::builder(self.rank, self.size).folder(&self.folder).ip(self.network.ip())
    }

    pub async fn join(&self) -> Group {
        self.join_with(&self.network.context()).await
    }

    pub async fn join_with(&self, context: &Context) -> Group {
        self.builder().join(context).await.unwrap()
    }
}

/// The processes of one group, by rank.
pub struct Ranks {
    pub peers: Vec<Peer>,
    _folder: TempDir,
}

impl Ranks {
    pub fn start(role: &Role<Seat>, size: usize, network: Network) -> Self {
        let folder = TempDir::new().unwrap();
        let seat = |rank| Seat { rank, size, folder: folder.path().into(), network };
        Self { peers: (0..size).map(|rank| role.spawn(seat(rank))).collect(), _folder: folder }
    }

    pub async fn join(&self) {
        join_all(self.peers.iter().map(Peer::join)).await;
    }

    /// Returns once every rank has reached its own `meet`, and lets them go on only then.
    pub async fn meet(&self) {
        join_all(self.peers.iter().map(|peer| peer.hear::<()>())).await;
        self.peers.iter().for_each(|peer| peer.tell(()));
    }
}

/// A rank that joins, runs `body`, and closes the group.
#[track_caller]
pub fn rank(flavor: Flavor, body: impl AsyncFnOnce(&Group, Control)) -> Role<Seat> {
    Role::on(flavor, async |parent, seat: Seat| {
        let group = seat.join().await;
        body(&group, parent).await;
        for (_, link) in group.links() {
            assert_eq!(link.transports().host(), seat.network.transport());
        }
        group.close().await.unwrap();
    })
}

/// Runs `body` on each rank of a group of each size, on each network.
#[track_caller]
pub fn on_each(sizes: &[usize], body: impl AsyncFnOnce(&Group)) {
    run_each(&rank(Flavor::CurrentThread, async |group, _| body(group).await), sizes);
}

pub fn run_each(role: &Role<Seat>, sizes: &[usize]) {
    run(async {
        for network in Network::ALL {
            for &size in sizes {
                eprintln!("{size} ranks, {network:?}");
                Ranks::start(role, size, network).join().await;
            }
        }
    });
}
