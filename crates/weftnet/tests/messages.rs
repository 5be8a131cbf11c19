mod common;

use std::time::Duration;

use common::{free_port, manager, pair, pair_with, pattern, region_of};
use tokio::time::timeout;
use weftnet::{Buffers, ConnectOptions, ConnectionOptions, ErrorKind, ListenOptions, Mesh, PoolSize, Region};

const SIZES: [usize; 12] = [0, 1, 7, 8, 100, 1000, 1001, 5000, 70_000, 1_049_600, 1_049_632, 5 << 20];

#[tokio::test]
async fn every_size_arrives_both_ways_with_unequal_pools_on_one_rail_and_two() {
    for rails in [1, 2] {
        let small = Buffers::Own(PoolSize { count: 3, size: 40_000 });
        let (a, b) = pair_with(
            rails,
            ConnectionOptions::default().send_buffers(small).receive_buffers(small),
            ConnectionOptions::default(),
        )
        .await;
        let send = async |connection: &weftnet::Connection| {
            for (tag, size) in SIZES.into_iter().enumerate() {
                connection.send_tagged(pattern(size, tag), (tag as u64) << 30).await.unwrap();
            }
            connection.end().await.unwrap();
        };
        let receive = async |connection: &weftnet::Connection| {
            for (tag, size) in SIZES.into_iter().enumerate() {
                let message = connection.recv().await.unwrap().unwrap();
                assert!(message.data == pattern(size, tag) && message.tag == (tag as u64) << 30, "size {size}");
            }
            assert_eq!(connection.recv().await.unwrap(), None);
            connection.closed().await.unwrap();
        };
        tokio::join!(send(&a), send(&b), receive(&a), receive(&b));
        assert_eq!(a.stats().rails.iter().filter(|rail| rail.bytes_sent > 100_000).count(), rails);
    }
}

#[tokio::test]
async fn batches_mix_with_single_messages_and_placed_ones() {
    let (a, b) = pair().await;
    let sizes = (0..30_000).map(|index| if index % 5000 == 0 { 600_000 } else { index % 200 });
    let sent: Vec<_> = sizes.enumerate().map(|(index, size)| pattern(size, index)).collect();
    let send = async {
        for some in sent.chunks(7000) {
            a.send_many(&some.iter().map(Vec::as_slice).collect::<Vec<_>>(), 1 << 40).await.unwrap();
        }
    };
    let receive = async {
        let mut got = Vec::new();
        while got.len() < sent.len() {
            got.push(b.recv().await.unwrap().unwrap().data.to_vec());
            if got.len() < sent.len() {
                let batch = b.recv_many().await.unwrap().unwrap();
                assert!(batch.iter().all(|(_, tag)| tag == 1 << 40));
                got.extend(batch.iter().map(|(data, _)| data.to_vec()));
            }
        }
        got
    };
    assert!(tokio::join!(send, receive).1 == sent);

    // A place is named by the count of messages before it, which batches must keep right.
    let (large, mut region) = (pattern(1 << 20, 1), Region::new(1 << 20).unwrap());
    let (placed, sent) = tokio::join!(b.recv_into(&mut region), a.send_zero_copy(&large, &[], 0));
    assert!(sent.is_ok() && placed.unwrap() == Some((1 << 20, 0)) && region[..] == large[..]);

    let too_large = vec![0; (64 << 20) + 1];
    assert_eq!(a.send_many(&[b"kept", &too_large, b"not sent"], 0).await.unwrap_err().kind(), ErrorKind::MessageSize);
    a.end().await.unwrap();
    assert!(b.recv_many().await.unwrap().unwrap().iter().eq([(&b"kept"[..], 0)]));
    assert!(b.recv_many().await.unwrap().is_none());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn many_threads_share_a_connection_and_each_keeps_its_order() {
    let (a, b) = pair().await;
    let send = |sender| {
        let a = a.clone();
        tokio::spawn(async move {
            for count in 0..5000u32 {
                a.send_tagged(count.to_le_bytes(), sender).await.unwrap();
            }
        })
    };
    let senders: Vec<_> = (0..4).map(send).collect();
    let mut counts = [0u32; 4];
    while counts != [5000; 4] {
        let message = b.recv().await.unwrap().unwrap();
        assert_eq!(message.data[..], counts[message.tag as usize].to_le_bytes());
        counts[message.tag as usize] += 1;
    }
    for sender in senders {
        sender.await.unwrap();
    }
}

#[tokio::test]
async fn a_full_window_holds_the_sender_and_a_dropped_send_sends_nothing() {
    let (a, b) =
        pair_with(1, ConnectionOptions::default(), ConnectionOptions::default().receive_window_bytes(1000)).await;
    assert!(a.try_send([1; 900], 0).unwrap());
    assert!(!a.try_send([2; 900], 0).unwrap());
    assert!(timeout(Duration::from_millis(50), a.send([3; 900])).await.is_err());
    let (sent, first) = tokio::join!(a.send([4; 900]), b.recv());
    sent.unwrap();
    assert_eq!((first.unwrap().unwrap().data[0], b.recv().await.unwrap().unwrap().data[0]), (1, 4));
}

#[tokio::test]
async fn dropping_a_connection_still_delivers() {
    let (a, b) = pair().await;
    for count in 0..100u8 {
        a.send([count; 1000]).await.unwrap();
    }
    drop(a);
    for count in 0..100u8 {
        assert_eq!(b.recv().await.unwrap().unwrap().data[..], [count; 1000]);
    }
    b.closed().await.unwrap();
}

#[tokio::test]
async fn a_destroyed_peer_is_a_reset() {
    let (a, b) = pair().await;
    a.destroy();
    let error = b.recv().await.unwrap_err();
    assert_eq!((error.kind(), error.address()), (ErrorKind::Reset, Some(b.remote_address())));
    assert_eq!(a.send("late").await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_region_goes_into_a_region_and_what_does_not_fit_stays_unread() {
    let (a, b) = pair().await;
    let (mut source, mut target) = (region_of(&pattern(1 << 20, 3)), Region::new(2 << 20).unwrap());
    let parts = [source.slice(..).unwrap()];
    let (received, sent) = tokio::join!(b.recv_into(&mut target), a.send_zero_copy(b"head", &parts, 9));
    assert_eq!((sent.unwrap(), received.unwrap()), ((), Some((4 + (1 << 20), 9))));
    assert!(target[..4] == *b"head" && target[4..][..1 << 20] == source[..]);
    drop(parts);
    assert!(source.get_mut().is_some() && target.get_mut().is_some());

    a.send([5; 100]).await.unwrap();
    assert_eq!(b.recv_into(&mut Region::new(99).unwrap()).await.unwrap_err().kind(), ErrorKind::MessageSize);
    assert_eq!(b.recv().await.unwrap().unwrap().data.len(), 100);
}

#[tokio::test]
async fn dropping_calls_and_regions_in_flight_loses_nothing() {
    let (a, b) = pair().await;
    for round in 0..12 {
        let (expected, mut target) = (pattern(600_000, round), Region::new(600_000).unwrap());
        let parts = [region_of(&expected).slice(..).unwrap()];
        let patience = async { (0..round).for_each(|_| std::thread::sleep(Duration::from_micros(40))) };
        let is_received = tokio::select! {
            biased;
            received = b.recv_into(&mut target) => received.unwrap().is_some(),
            sent = a.send_zero_copy(&[], &parts, 0) => sent.is_err(),
            () = patience => false,
        };
        drop(parts);
        let arrived = if is_received { target.to_vec() } else { b.recv().await.unwrap().unwrap().data.to_vec() };
        assert!(arrived == expected, "round {round}");
    }
}

#[tokio::test]
async fn the_secret_and_admit_keep_callers_out() {
    let with = |secret: &str, name: &str| ConnectionOptions::default().secret(secret).metadata(name);
    let manager = manager();
    let listener = manager
        .listen(free_port(0), ListenOptions::from(with("key", "")).admit(|_, name| name == b"friend"))
        .await
        .unwrap();
    let call = async {
        for (options, kind) in
            [(with("guess", "friend"), ErrorKind::Auth), (with("key", "stranger"), ErrorKind::Rejected)]
        {
            assert_eq!(manager.connect(listener.address(), options).await.unwrap_err().kind(), kind);
        }
        manager.connect(listener.address(), with("key", "friend")).await.unwrap()
    };
    assert_eq!(tokio::join!(call, listener.accept()).1.unwrap().peer_metadata(), b"friend");
    listener.close().await;
    assert_eq!(
        manager.connect(listener.address(), ConnectOptions::default()).await.unwrap_err().kind(),
        ErrorKind::Refused
    );
}

#[tokio::test]
async fn mesh_members_that_dial_at_once_share_one_connection() {
    let manager = manager();
    let listen = async || Mesh::listen(&manager, free_port(0), ListenOptions::default()).await.unwrap();
    let (a, b) = (listen().await, listen().await);
    let dial = async |from: &Mesh, to: &Mesh| from.peer(to.address(), ConnectOptions::default()).await;
    let (first, second, back) = tokio::join!(dial(&a, &b), dial(&a, &b), dial(&b, &a));
    first.unwrap().send("one").await.unwrap();
    second.unwrap().send("two").await.unwrap();
    let back = back.unwrap();
    assert_eq!([back.recv().await.unwrap().unwrap().data, back.recv().await.unwrap().unwrap().data], ["one", "two"]);
    assert_eq!((a.peers().len(), b.accept().await.unwrap().0), (1, a.id()));
    assert_eq!(dial(&a, &a).await.unwrap_err().kind(), ErrorKind::OutOfRange);
    a.close().await.unwrap();
    back.closed().await.unwrap();
    assert!(b.peers().is_empty());
}
