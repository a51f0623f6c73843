//! Peers that run as different users, who cannot attach each other's shared memory.

use std::net::SocketAddr;

use ucx_comm::{Message, Transport};

use crate::common::{ANY_PORT, assert_echoes, serve_echoes};
use crate::support::{Link, MIB, Role, assert_pattern, fill, run};

const ROOT: u32 = 0;
const USER: u32 = 60_001;
const OTHER_USER: u32 = 60_002;

#[test]
#[ignore = "needs root"]
fn different_users_connect_over_tcp() {
    let server = Role::new(async |parent, user| {
        become_user(user);
        let listener = Link::SharedMemory.context().listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        serve_echoes(listener).await
    });
    let client = Role::new(async |parent, (user, address): (u32, SocketAddr)| {
        become_user(user);
        let context = Link::SharedMemory.context();
        let endpoint = context.connect(address).await.unwrap();
        assert_echoes(&endpoint).await;

        let mut shareable = context.shared_pool().alloc(MIB).unwrap();
        fill(1, &mut shareable);
        let message = Message::new(&()).unwrap().with_frame(shareable.freeze());
        endpoint.send_message(message).await.unwrap();
        let echoed = endpoint.recv_message().await.unwrap();
        assert_pattern(echoed.frames()[0].as_host().unwrap(), 1, MIB);
        endpoint.close().await.unwrap();
        parent.tell(endpoint.transports().host() == Transport::SharedMemory);
    });
    for (listens, connects) in [(USER, USER), (USER, OTHER_USER), (ROOT, USER), (USER, ROOT)] {
        run(async {
            let server = server.spawn(listens);
            let client = client.spawn((connects, server.hear().await));
            let shares_memory: bool = client.hear().await;
            assert_eq!(shares_memory, listens == connects, "user {connects} to user {listens}");
            client.join().await;
        });
    }
}

/// Changes user once UCX is loaded, since it may be installed where only root can read it.
#[expect(unsafe_code)]
pub fn become_user(id: u32) {
    drop(Link::SharedMemory.context());
    // SAFETY: these take only integers. libc applies the first two to every thread.
    unsafe {
        assert_eq!(libc::setgid(id), 0);
        assert_eq!(libc::setuid(id), 0);
        // As if it had been started by that user.
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 1), 0);
    }
}
