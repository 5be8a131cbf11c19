//! The owned halves of a split connection.
#![allow(clippy::unwrap_used)]

mod common;

use common::{free_port, manager, pair, pair_with, pattern, poll_once, start};
use weftnet::{
    ConnectOptions, Connection, ConnectionOptions, ErrorKind, ListenOptions, Manager, ManagerOptions, PoolSize,
    ReceiveHalf, SendHalf,
};

/// Mostly small messages, with some of every other kind between them: empty, larger than a page, and larger than the window.
fn nth_message(index: usize) -> (Vec<u8>, u64) {
    let len = match index % 1000 {
        100 => 0,
        300 => 5000,
        500 => 70_000,
        700 if index < 3000 => 3 << 20,
        _ => index % 97,
    };
    (pattern(len, index), [0, 0, 7, 1 << 40][index % 4])
}

async fn send_and_end(mut sender: SendHalf, count: usize) {
    for index in 0..count {
        let (data, tag) = nth_message(index);
        let (front, back) = data.split_at(data.len() / 2);
        match index % 50 {
            49 => sender.send_gathered(&[front, back], tag).await.unwrap(),
            _ => sender.send_tagged(&data, tag).await.unwrap(),
        }
    }
    sender.connection().end().await.unwrap();
}

/// Reads to the end, borrowing some messages and owning others. Returns how many came.
async fn check_to_end(mut receiver: ReceiveHalf) -> usize {
    for index in 0.. {
        let received = if index % 7 < 4 {
            receiver.recv_borrowed().await.unwrap().map(|(data, tag)| (data.to_vec(), tag))
        } else {
            receiver.recv().await.unwrap().map(|message| (message.data.to_vec(), message.tag))
        };
        match received {
            Some(message) => assert!(message == nth_message(index), "message {index}"),
            None => return index,
        }
    }
    unreachable!()
}

async fn exchange(a: Connection, b: Connection) {
    const COUNT: usize = 5000;
    let ends = [a, b].map(Connection::split);
    let tasks = ends
        .map(|(sender, receiver)| (tokio::spawn(send_and_end(sender, COUNT)), tokio::spawn(check_to_end(receiver))));
    for (sending, receiving) in tasks {
        sending.await.unwrap();
        assert_eq!(receiving.await.unwrap(), COUNT);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn halves_in_four_tasks_carry_every_message_in_order() {
    let (a, b) = pair().await;
    exchange(a, b).await;
}

#[tokio::test]
async fn halves_carry_every_message_through_a_narrow_window_and_over_two_rails() {
    let narrow = || ConnectionOptions::default().receive_window_bytes(20_000);
    let (a, b) = pair_with(2, narrow(), narrow()).await;
    exchange(a, b).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn halves_share_a_send_pool() {
    let manager =
        Manager::new(ManagerOptions::default().shared_send_buffers(PoolSize { count: 2, size: 65536 })).unwrap();
    let shared = || ConnectionOptions::default().send_buffers(weftnet::Buffers::Shared);
    let listener = manager.listen(free_port(0), shared()).await.unwrap();
    let a = manager.connect(listener.address(), shared()).await.unwrap();
    exchange(a, listener.accept().await.unwrap()).await;
}

#[tokio::test]
async fn the_last_message_of_a_burst_leaves_while_its_thread_is_blocked() {
    let (a, b) = pair().await;
    let (mut sender, _receiver) = a.split();
    let reading = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            for index in 0..100u8 {
                assert_eq!(b.recv().await.unwrap().unwrap().data[..], [index]);
            }
        });
    });
    for index in 0..100u8 {
        sender.send([index]).await.unwrap();
    }
    reading.join().unwrap();
}

#[tokio::test]
async fn a_direction_belongs_to_its_half_until_that_is_dropped() {
    let (a, b) = pair().await;
    let waiting = start(a.recv()).await;
    let (mut sender, mut receiver) = a.clone().split();
    let (mut second_sender, mut second_receiver) = a.clone().split();
    let refusals = [
        waiting.await.unwrap_err(),
        a.recv().await.unwrap_err(),
        a.send("refused").await.unwrap_err(),
        a.try_send("refused", 0).unwrap_err(),
        a.reserve(1).await.unwrap_err(),
        second_sender.send("refused").await.unwrap_err(),
        second_receiver.recv().await.unwrap_err(),
    ];
    for error in refusals {
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("has been split"), "{error}");
    }
    drop((second_sender, second_receiver));
    assert!(a.send("refused").await.is_err());

    for index in 0..10u8 {
        b.send([index]).await.unwrap();
        sender.send([index]).await.unwrap();
    }
    b.flush().await.unwrap();
    assert_eq!(receiver.recv_borrowed().await.unwrap(), Some((&[0][..], 0)));
    assert_eq!(receiver.recv().await.unwrap().unwrap().data[..], [1]);
    drop((sender, receiver));

    a.send([10]).await.unwrap();
    for index in 2..10 {
        assert_eq!(a.recv().await.unwrap().unwrap().data[..], [index]);
    }
    for index in 0..=10 {
        assert_eq!(b.recv().await.unwrap().unwrap().data[..], [index]);
    }
    assert_eq!((a.stats().messages_sent, a.stats().messages_received), (11, 10));
}

#[tokio::test]
async fn a_half_gets_what_was_unread_at_the_split() {
    let (a, b) = pair().await;
    for tag in 0..5 {
        b.send_tagged("early", tag).await.unwrap();
    }
    b.end().await.unwrap();
    assert_eq!(a.recv_tagged(2).await.unwrap().unwrap().tag, 2);
    let (_sender, mut receiver) = a.split();
    for tag in [0, 1, 3, 4] {
        assert_eq!(receiver.recv_borrowed().await.unwrap(), Some((&b"early"[..], tag)));
    }
    assert_eq!(receiver.recv_borrowed().await.unwrap(), None);
}

#[tokio::test]
async fn a_dropped_send_leaves_whole_or_not_at_all_and_a_dropped_receive_loses_nothing() {
    let narrow = ConnectionOptions::default().receive_window_bytes(1000);
    let (a, b) = pair_with(1, ConnectionOptions::default(), narrow).await;
    let ((mut sender, _), (_, mut receiver)) = (a.split(), b.split());
    drop(start(receiver.recv_borrowed()).await);
    for first in 0..20 {
        poll_once(sender.send(pattern(900, first)));
    }
    let sending = async {
        sender.send(pattern(900, 20)).await.unwrap();
        sender.connection().end().await.unwrap();
    };
    let reading = async {
        let mut firsts = Vec::new();
        while let Some((data, _)) = receiver.recv_borrowed().await.unwrap() {
            assert_eq!(data, pattern(900, data[0].into()));
            firsts.push(data[0]);
        }
        firsts
    };
    let ((), firsts) = tokio::join!(sending, reading);
    assert!(firsts.is_sorted_by(|a, b| a < b) && firsts[0] == 0 && firsts.ends_with(&[20]), "{firsts:?}");
}

#[tokio::test]
async fn dropping_both_halves_delivers_what_was_sent_and_closes() {
    let listener = manager().listen(free_port(0), ListenOptions::default()).await.unwrap();
    let (mut sender, receiver) =
        manager().connect(listener.address(), ConnectOptions::default()).await.unwrap().split();
    let b = listener.accept().await.unwrap();
    for index in 0..100u8 {
        sender.send([index]).await.unwrap();
    }
    drop((sender, receiver));
    for index in 0..100 {
        assert_eq!(b.recv().await.unwrap().unwrap().data[..], [index]);
    }
    assert!(b.recv().await.unwrap().is_none());
    b.close().await.unwrap();
}

#[tokio::test]
async fn halves_fail_once_the_connection_is_lost() {
    let (a, b) = pair().await;
    let (mut sender, mut receiver) = a.split();
    sender.send("first").await.unwrap();
    b.destroy();
    let kind = receiver.recv_borrowed().await.unwrap_err().kind();
    for _ in 0..3 {
        assert_eq!(sender.send("late").await.unwrap_err().kind(), kind);
    }
}
