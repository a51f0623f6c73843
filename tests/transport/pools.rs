//! Host pools and their options.

use ucx_comm::PoolOptions;

use super::*;

fn context(options: PoolOptions) -> Result<Context, Error> {
    Link::Tcp.builder().host_pool(options).build()
}

#[test]
fn buffers_are_aligned_and_do_not_overlap() {
    let context = Link::Tcp.context();
    for pool in [context.host_pool(), context.shared_pool()] {
        let sizes = [0, 1, 63, 64, 65, 4097, 70_000, 3 * MIB + 1].repeat(8);
        let mut buffers: Vec<_> = sizes.iter().map(|&len| pool.alloc(len).unwrap()).collect();
        (0..).zip(&mut buffers).for_each(|(seed, buffer)| fill(seed, buffer));
        for ((seed, buffer), len) in (0..).zip(buffers).zip(sizes) {
            assert!(len == 0 || buffer.as_ptr().addr().is_multiple_of(64));
            assert_pattern(&buffer.freeze(), seed, len);
        }
    }
}

#[test]
fn current_and_peak_use_are_tracked() {
    let context = Link::Tcp.context();
    let pool = context.host_pool();
    let first = pool.alloc(MIB).unwrap();
    let view = pool.alloc(2 * MIB).unwrap().freeze().slice(..10);
    assert_eq!(pool.stats().used, 3 * MIB);
    drop(first);
    assert_eq!(pool.stats().used, 2 * MIB);
    drop(view);
    let stats = pool.stats();
    assert_eq!((stats.used, stats.peak_used, stats.allocations), (0, 3 * MIB, 2));
}

#[test]
fn freed_memory_is_reused_until_it_is_trimmed() {
    let context = Link::Tcp.context();
    let pool = context.host_pool();
    drop(pool.alloc(10 * MIB).unwrap());
    let reserved = pool.stats().reserved;
    assert!(reserved >= 10 * MIB);
    for _ in 0..100 {
        drop(pool.alloc(10 * MIB).unwrap());
    }
    assert_eq!(pool.stats().reserved, reserved);
    pool.trim();
    assert_eq!(pool.stats().reserved, 0);
}

#[test]
fn the_initial_size_is_reserved_at_once() {
    let context = context(PoolOptions::new().initial_size("32 MiB")).unwrap();
    let pool = context.host_pool();
    assert_eq!((pool.stats().reserved, pool.stats().used), (32 * MIB, 0));
    let _buffer = pool.alloc(16 * MIB).unwrap();
    assert_eq!(pool.stats().reserved, 32 * MIB);
}

#[test]
fn memory_above_the_release_threshold_is_given_back() {
    let context = context(PoolOptions::new().release_threshold(MIB)).unwrap();
    drop(context.host_pool().alloc(100 * MIB).unwrap());
    assert!(context.host_pool().stats().reserved <= MIB);
}

#[test]
fn the_maximum_size_holds_and_all_of_it_can_be_used() {
    let context = context(PoolOptions::new().max_size(8 * MIB)).unwrap();
    let pool = context.host_pool();
    let held: Vec<_> = (0..8).map(|_| pool.alloc(MIB).unwrap()).collect();
    assert_error(&pool.alloc(MIB).unwrap_err(), ErrorKind::OutOfMemory, &["max_size"]);
    drop(held);
    assert_eq!(pool.alloc(8 * MIB).unwrap().len(), 8 * MIB);
    assert!(pool.stats().reserved <= 8 * MIB);
}

#[test]
fn an_impossible_size_is_an_error() {
    let context = Link::Tcp.context();
    for len in [1 << 60, usize::MAX - 1, usize::MAX] {
        assert_eq!(context.host_pool().alloc(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(context.shared_pool().alloc(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn an_exhausted_pool_loses_no_message() {
    Pair::new().configure_here(|b| b.host_pool(PoolOptions::new().max_size(8 * MIB))).run(
        async |Side { context, endpoint, .. }| {
            let hog = context.host_pool().alloc(6 * MIB).unwrap();
            assert_eq!(endpoint.recv(TAG).await.unwrap_err().kind(), ErrorKind::OutOfMemory);
            assert_eq!(endpoint.recv_message().await.unwrap_err().kind(), ErrorKind::OutOfMemory);
            drop(hog);
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, 4 * MIB);
            assert_message(&endpoint.recv_message().await.unwrap(), 2, &[MIB, 3 * MIB]);
        },
        async |Side { endpoint, .. }| {
            let (tagged, whole) = join!(
                endpoint.send(TAG, pattern(1, 4 * MIB)),
                endpoint.send_message(message(2, &[MIB, 3 * MIB])),
            );
            tagged.unwrap();
            whole.unwrap();
        },
    );
}

#[test]
fn a_buffer_outlives_its_context() {
    let mut buffer = Link::Tcp.context().host_pool().alloc(MIB).unwrap();
    fill(1, &mut buffer);
    assert_pattern(&buffer, 1, MIB);
}

#[test]
fn bad_options_are_refused_by_name() {
    let new = PoolOptions::new;
    for (options, words) in [
        (new().initial_size("2 GB").max_size("1 GB"), &["initial_size", "max_size"][..]),
        (new().release_threshold("2 GB").max_size("1 GB"), &["release_threshold", "max_size"]),
        (new().max_size("plenty"), &["max_size", "plenty"]),
        (new().initial_size(1.5), &["initial_size"]),
        (new().initial_size(f64::NAN), &["initial_size"]),
    ] {
        assert_error(&context(options).unwrap_err(), ErrorKind::InvalidInput, words);
    }
}

#[test]
fn a_full_pool_waits_for_a_loan_that_another_thread_is_taking_back() {
    /// Says when its drop has begun, and takes a while over it.
    struct Slow(ucx_comm::HostBuffer, std::sync::mpsc::Sender<()>);

    impl AsRef<[u8]> for Slow {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Slow {
        fn drop(&mut self) {
            self.1.send(()).unwrap();
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    let pair = Pair::new().only(Link::SharedMemory);
    pair.configure_here(|b| b.shared_pool(PoolOptions::new().max_size(2 * MIB))).run(
        async |Side { context, endpoint, peer, .. }| {
            let (pool, (begun, dropping)) = (context.shared_pool(), std::sync::mpsc::channel());
            let all = Bytes::from_owner(Slow(pool.alloc(2 * MIB).unwrap(), begun));
            drop(endpoint.send(TAG, all).await.unwrap());
            peer.meet().await;
            std::thread::scope(|scope| {
                scope.spawn(|| pool.stats());
                dropping.recv_timeout(Duration::from_secs(10)).unwrap();
                assert_eq!(pool.alloc(2 * MIB).unwrap().len(), 2 * MIB);
            });
        },
        async |Side { endpoint, peer, .. }| {
            drop(endpoint.recv(TAG).await.unwrap());
            peer.meet().await;
        },
    );
}
