//! Seeing a header, and then choosing where each frame lands.

use ucx_comm::Placement;

use super::*;

/// Runs `here` against a peer that sends `count` messages of one frame for each path, all at once.
fn with_messages(count: u64, here: impl AsyncFn(&Here)) {
    pair(
        async |side| {
            here(side).await;
            assert_usable(&side.endpoint).await;
        },
        async |Side { endpoint, .. }| {
            let sends = (0..count).map(|seed| endpoint.send_message(message(seed, &PATHS)));
            try_join_all(sends).await.unwrap();
            assert_usable(endpoint).await;
        },
    );
}

#[test]
fn a_header_shows_the_frames_before_they_move() {
    with_messages(1, async |Side { context, endpoint, .. }| {
        let incoming = endpoint.recv_header().await.unwrap();
        assert_eq!(incoming.header::<u64>().unwrap(), 0);
        assert_eq!(incoming.raw_header(), message(0, &[]).raw_header());
        let frames = incoming.frames().iter().map(|frame| (frame.len(), frame.kind()));
        assert!(frames.eq(PATHS.map(|len| (len, MemoryKind::Host))));
        assert!(context.host_pool().stats().peak_used < MIB);
        assert_message(&incoming.accept().await.unwrap(), 0, &PATHS);
    });
}

#[test]
fn a_frame_lands_in_the_callers_buffer() {
    with_messages(3, async |Side { endpoint, .. }| {
        for (i, len) in PATHS.into_iter().enumerate() {
            let mut incoming = endpoint.recv_header().await.unwrap();
            let buffer = vec![0xee; len + 5];
            let address = buffer.as_ptr();
            let lease = incoming.place_into(i, buffer).unwrap();
            let received = incoming.accept().await.unwrap();
            assert_message(&received, i as u64, &PATHS);
            assert_eq!(received.frames()[i].as_host().unwrap().as_ptr(), address);

            let lease = lease.into_inner().expect_err("the message still views the buffer");
            drop(received);
            let buffer = lease.into_inner().unwrap();
            assert_pattern(&buffer[..len], frame_seed(i as u64, i as u64), len);
            assert_eq!(buffer[len..], [0xee; 5]);
        }
    });
}

#[test]
fn frames_land_where_the_callers_allocator_says() {
    with_messages(1, async |Side { endpoint, .. }| {
        let mut incoming = endpoint.recv_header().await.unwrap();
        let mut addresses = Vec::new();
        let allocated = incoming.allocate_with(|_, frame| {
            let buffer = vec![0; frame.len()];
            addresses.push(buffer.as_ptr());
            Ok::<_, Error>(buffer)
        });
        allocated.unwrap();
        let received = incoming.accept().await.unwrap();
        assert_message(&received, 0, &PATHS);
        assert!(received.frames().iter().map(|f| f.as_host().unwrap().as_ptr()).eq(addresses));
    });
}

#[test]
fn a_failing_allocator_loses_nothing() {
    with_messages(1, async |Side { endpoint, .. }| {
        let mut incoming = endpoint.recv_header().await.unwrap();
        let allocated = incoming.allocate_with(|i, frame| match i {
            0 => Ok(vec![0; frame.len()]),
            _ => Err(std::io::Error::other("full")),
        });
        assert_eq!(allocated.unwrap_err().to_string(), "full");
        incoming.put_back();
        assert_message(&endpoint.recv_message().await.unwrap(), 0, &PATHS);
    });
}

#[test]
fn a_frame_placed_nowhere_is_empty() {
    with_messages(3, async |Side { endpoint, .. }| {
        for skipped in 0..PATHS.len() {
            let mut incoming = endpoint.recv_header().await.unwrap();
            incoming.place(skipped, Placement::Nowhere).unwrap();
            let mut sizes = PATHS;
            sizes[skipped] = 0;
            assert_message(&incoming.accept().await.unwrap(), skipped as u64, &sizes);
        }
    });
}

#[test]
fn a_bad_placement_is_refused_and_can_be_corrected() {
    with_messages(1, async |Side { endpoint, .. }| {
        let mut incoming = endpoint.recv_header().await.unwrap();
        let error = incoming.place(3, Placement::Host).unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &["3"]);
        let error = incoming.place_into(3, vec![0; MIB]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        let error = incoming.place_into(2, vec![0; MIB - 1]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BufferTooSmall);
        assert_eq!(error.into_buffer().unwrap().len(), MIB - 1);

        incoming.place(2, Placement::Nowhere).unwrap();
        incoming.place(2, Placement::Host).unwrap();
        assert_message(&incoming.accept().await.unwrap(), 0, &PATHS);
    });
}

#[test]
fn a_header_can_be_held_while_later_messages_are_received() {
    with_messages(3, async |Side { endpoint, .. }| {
        let first = endpoint.recv_header().await.unwrap();
        let second = endpoint.recv_header().await.unwrap();
        assert_message(&endpoint.recv_message().await.unwrap(), 2, &PATHS);
        assert_message(&second.accept().await.unwrap(), 1, &PATHS);
        assert_message(&first.accept().await.unwrap(), 0, &PATHS);
    });
}

#[test]
fn declining_or_dropping_releases_the_sender() {
    with_messages(3, async |Side { endpoint, .. }| {
        let mut declined = endpoint.recv_header().await.unwrap();
        let lease = declined.place_into(2, vec![0xee; MIB]).unwrap();
        declined.decline();
        assert!(lease.into_inner().unwrap() == vec![0xee; MIB]);
        drop(endpoint.recv_header().await.unwrap());
        assert_message(&endpoint.recv_message().await.unwrap(), 2, &PATHS);
    });
}

#[test]
fn a_message_put_back_is_next() {
    with_messages(2, async |Side { endpoint, .. }| {
        let mut incoming = endpoint.recv_header().await.unwrap();
        incoming.place(2, Placement::Nowhere).unwrap();
        incoming.put_back();
        for seed in 0..2 {
            assert_message(&endpoint.recv_message().await.unwrap(), seed, &PATHS);
        }
    });
}

#[test]
fn without_packing_a_kept_frame_pins_only_itself() {
    const SHAPE: [usize; 200] = [1000; 200];
    Pair::new().configure(|builder| builder.packing(false)).run(
        async |Side { context, endpoint, .. }| {
            let received = endpoint.recv_message().await.unwrap();
            assert_message(&received, 1, &SHAPE);
            let _kept = received.into_frames().swap_remove(100);
            assert!(context.host_pool().stats().used < 10 * 1000);
        },
        async |there| there.endpoint.send_message(message(1, &SHAPE)).await.unwrap(),
    );
}
