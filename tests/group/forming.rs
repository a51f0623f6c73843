//! Forming a group by address or by folder, and who is refused.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::{join_all, select_all};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use ucx_comm::{ErrorKind, Group, GroupBuilder};

use crate::network::Network;
use crate::ranks::run;
use crate::support::{LOOPBACK, Peer, Role, assert_error, assert_pending, eventually};
use crate::work;

const NETWORK: Network = Network::SharedMemory;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Place {
    Address(SocketAddr),
    Folder(PathBuf),
}

impl Place {
    fn builder(&self, rank: usize, size: usize) -> GroupBuilder {
        let builder = Group::builder(rank, size).job("ours");
        match self {
            Self::Address(address) => builder.address((*address).into()),
            Self::Folder(folder) => builder.folder(folder).ip(NETWORK.ip()),
        }
    }

    /// Both kinds. The socket keeps the port from being given out, and does not listen on it.
    fn both() -> ([Self; 2], (TempDir, tokio::net::TcpSocket)) {
        let (folder, socket) = (TempDir::new().unwrap(), tokio::net::TcpSocket::new_v4().unwrap());
        socket.set_reuseaddr(true).unwrap();
        socket.bind(LOOPBACK.parse().unwrap()).unwrap();
        let places =
            [Self::Address(socket.local_addr().unwrap()), Self::Folder(folder.path().into())];
        (places, (folder, socket))
    }
}

/// Says when it starts, and then whether it has joined. If so, it works once it is told to.
#[track_caller]
fn member() -> Role<(Place, usize, usize)> {
    Role::new(async |parent, (place, rank, size): (Place, usize, usize)| {
        let context = NETWORK.context();
        parent.tell(());
        let joined = place.builder(rank, size).join(&context).await;
        parent.tell(joined.as_ref().err().map(ToString::to_string));
        let Ok(group) = joined else { return };
        parent.hear::<()>().await;
        work::all_to_all(&group, 100).await;
        group.close().await.unwrap();
    })
}

async fn started(peer: Peer) -> Peer {
    peer.hear::<()>().await;
    peer
}

async fn formed(peers: &[Peer]) {
    for peer in peers {
        assert_eq!(peer.hear::<Option<String>>().await, None);
    }
}

async fn finish(peers: &[Peer]) {
    peers.iter().for_each(|peer| peer.tell(()));
    join_all(peers.iter().map(Peer::join)).await;
}

fn has_files(folder: &Path) -> bool {
    let mut files = std::fs::read_dir(folder).unwrap();
    files.any(|file| file.unwrap().metadata().is_ok_and(|file| file.len() > 0))
}

#[test]
fn ranks_start_in_any_order() {
    let member = member();
    run(async {
        let (places, _kept) = Place::both();
        for (place, order) in places.iter().flat_map(|one| [(one, [0, 2, 1]), (one, [2, 1, 0])]) {
            let mut peers = Vec::new();
            for rank in order {
                peers.push(started(member.spawn((place.clone(), rank, 3))).await);
            }
            formed(&peers).await;
            finish(&peers).await;
        }
    });
}

#[test]
fn strangers_are_refused_by_name_and_harm_nobody() {
    let member = member();
    run(async {
        let ((places, _kept), context) = (Place::both(), NETWORK.context());
        for place in places {
            let start = |rank| started(member.spawn((place.clone(), rank, 3)));
            let mut peers = join_all([0, 1, 1].map(start)).await;
            // Whichever of the two comes second is refused.
            let outcomes = peers[1..].iter().map(|peer| Box::pin(peer.hear::<Option<String>>()));
            let (refusal, index, _) = select_all(outcomes).await;
            peers.remove(1 + index).join().await;
            let holder =
                |peer: &Peer, rank| format!("rank {rank} is taken by process {}", peer.id());
            assert!(refusal.as_ref().unwrap().contains(&holder(&peers[1], 1)), "{refusal:?}");

            let refused = async |builder: GroupBuilder, words: &str| {
                let error = builder.join(&context).await.unwrap_err();
                assert_error(&error, ErrorKind::InvalidInput, &["refused", words]);
            };
            refused(place.builder(0, 3), &holder(&peers[0], 0)).await;
            refused(place.builder(2, 4), "rank 2 of 4, and the group has 3").await;
            if let Place::Address(_) = place {
                let words = r#"job "theirs", and this is job "ours""#;
                refused(place.builder(2, 3).job("theirs"), words).await;
                refused(place.builder(0, 3).job("theirs"), words).await;
            }

            peers.push(start(2).await);
            formed(&peers).await;
            refused(place.builder(2, 3), &holder(&peers[2], 2)).await;
            finish(&peers).await;
        }
    });
}

#[test]
fn a_time_out_names_the_ranks_that_never_came() {
    const SHORT: Duration = Duration::from_secs(6);
    run(async {
        let ((places, _kept), context) = (Place::both(), NETWORK.context());
        let join = async |builder: GroupBuilder| builder.join(&context).await.unwrap_err();
        join_all(places.iter().map(async |place| {
            let error = join(place.builder(1, 8).timeout(Duration::from_millis(100))).await;
            assert_error(&error, ErrorKind::TimedOut, &["rank 0 never came"]);

            // Rank 0 gives up first, and tells the other.
            let errors = [place.builder(0, 8).timeout(SHORT), place.builder(2, 8)].map(join);
            for error in join_all(errors).await {
                assert_error(&error, ErrorKind::TimedOut, &["ranks 1, 3 to 7 never came"]);
            }
            // The other gives up first, and asks.
            let error = tokio::select! {
                error = join(place.builder(0, 3)) => panic!("{error}"),
                error = join(place.builder(1, 3).timeout(SHORT)) => error,
            };
            assert_error(&error, ErrorKind::TimedOut, &["rank 2 never came"]);
        }))
        .await;
    });
}

#[test]
fn a_rank_that_dies_while_it_waits_can_be_replaced() {
    let member = member();
    run(async {
        let ([place, _], _kept) = Place::both();
        let start = |rank| started(member.spawn((place.clone(), rank, 3)));
        let mut peers = join_all([0, 1, 1].map(start)).await;
        // The refusal of one shows that the other has joined.
        let outcomes = peers[1..].iter().map(|peer| Box::pin(peer.hear::<Option<String>>()));
        let (_, refused, _) = select_all(outcomes).await;
        peers.remove(2 - refused).kill().await;
        peers[1] = start(1).await;
        peers.push(start(2).await);
        formed(&peers).await;
        finish(&peers).await;
    });
}

#[test]
fn a_file_that_a_killed_run_has_left_is_replaced() {
    let member = member();
    run(async {
        let ([_, place], (folder, _socket)) = Place::both();
        let killed = member.spawn((place.clone(), 0, 2));
        eventually(|| has_files(folder.path())).await;
        killed.kill().await;

        let second = started(member.spawn((place.clone(), 1, 2))).await;
        assert_pending(second.hear::<()>()).await;
        let peers = [started(member.spawn((place, 0, 2))).await, second];
        formed(&peers).await;
        finish(&peers).await;
        assert!(!has_files(folder.path()));
    });
}

#[test]
fn jobs_share_a_folder_and_rank_0_can_be_given_its_socket() {
    run(async {
        let (([_, folder], _kept), context) = (Place::both(), NETWORK.context());
        let socket = TcpListener::bind(LOOPBACK).unwrap();
        let address = Place::Address(socket.local_addr().unwrap());
        let builders = [
            (1, folder.builder(0, 2).job("one")),
            (2, folder.builder(0, 2).job("two")),
            (2, folder.builder(1, 2).job("two")),
            (1, folder.builder(1, 2).job("one")),
            (3, address.builder(0, 2).listener(socket)),
            (3, address.builder(1, 2)),
        ];
        join_all(builders.map(async |(job, builder)| {
            let group = builder.join(&context).await.unwrap();
            let all = group.all_gather(work::message(job, 0)).await.unwrap();
            all.iter().for_each(|message| work::check(message, job, 0));
            group.close().await.unwrap();
        }))
        .await;
    });
}

#[test]
fn wrong_options_are_named() {
    run(async {
        let (context, folder) = (NETWORK.context(), TempDir::new().unwrap());
        let missing = Place::Folder(folder.path().join("missing"));
        for (builder, words) in [
            (Group::builder(0, 0), "cannot have 0 ranks"),
            (Group::builder(2, 2), "no rank 2 in a group of 2"),
            (Group::builder(0, 2), "an `address` or a `folder`"),
            (Group::builder(1, 2).listener(TcpListener::bind(LOOPBACK).unwrap()), "for rank 0"),
            (missing.builder(0, 2), "cannot write"),
            (Group::builder(0, 2).address("127.0.0.1:0".parse().unwrap()), "port 0"),
            (Group::builder(1, 2).address("127.0.0.1:0".parse().unwrap()), "port 0"),
        ] {
            assert_error(
                &builder.join(&context).await.unwrap_err(),
                ErrorKind::InvalidInput,
                &[words],
            );
        }
    });
}
