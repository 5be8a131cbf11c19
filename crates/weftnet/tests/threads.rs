//! Threads that use one manager side by side. Their connections move between the manager's pollers.
#![allow(clippy::unwrap_used)]

mod common;

use std::thread;

use common::{free_port, manager, pattern};
use tokio::runtime::Builder;
use weftnet::{ConnectOptions, Connection, ListenOptions, Manager};

fn block_on<F: Future>(future: F) -> F::Output {
    Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

async fn open_pairs(manager: &Manager, count: usize) -> Vec<(Connection, Connection)> {
    let (listener, mut pairs) = (manager.listen(free_port(0), ListenOptions::default()).await.unwrap(), Vec::new());
    for _ in 0..count {
        let dialled = manager.connect(listener.address(), ConnectOptions::default()).await.unwrap();
        pairs.push((dialled, listener.accept().await.unwrap()));
    }
    pairs
}

/// Enough round trips for both connections to move to this thread's poller, and then a burst that is left unread.
async fn use_pair((a, b): &(Connection, Connection), round: usize) {
    for index in 0..if round > 0 { 200 } else { 0 } {
        assert_eq!(b.recv().await.unwrap().unwrap().data, pattern(index, round - 1));
    }
    for index in 0..60 {
        let message = pattern(if index == 50 { 200_000 } else { index }, round);
        a.send(&message).await.unwrap();
        b.send(b.recv().await.unwrap().unwrap().data).await.unwrap();
        assert_eq!(a.recv().await.unwrap().unwrap().data, message);
    }
    for index in 0..200 {
        a.send(pattern(index, round)).await.unwrap();
    }
}

/// Only some of a manager's tcp connections get a queue of their own, and this opens more than that.
#[test]
fn connections_that_threads_pass_around_lose_nothing() {
    const THREADS: usize = 4;
    const PAIRS_EACH: usize = 3;
    let manager = manager();
    let mut pairs = block_on(open_pairs(&manager, THREADS * PAIRS_EACH));
    for round in 0..THREADS + 1 {
        thread::scope(|scope| {
            for own in pairs.chunks(PAIRS_EACH) {
                scope.spawn(move || {
                    block_on(futures_util::future::join_all(own.iter().map(|pair| use_pair(pair, round))))
                });
            }
        });
        pairs.rotate_left(1);
    }
    for (a, b) in &pairs {
        block_on(a.flush()).unwrap();
        assert_eq!((a.stats().messages_sent, b.stats().messages_sent), (260 * 5, 60 * 5));
    }
    block_on(manager.close()).unwrap();
}

#[test]
fn a_parked_reader_is_woken_after_another_thread_has_moved_its_connection() {
    let manager = manager();
    let pairs = block_on(open_pairs(&manager, 2));
    let ((a, b), busy) = (&pairs[0], &pairs[1]);
    for round in 0..10 {
        thread::scope(|scope| {
            let reader = scope.spawn(|| block_on(a.recv()).unwrap().unwrap());
            // This thread owns the first poller, so the sender needs another.
            scope.spawn(|| block_on(use_pair(busy, round)));
            scope.spawn(|| {
                block_on(async {
                    for _ in 0..100 {
                        a.send("ping").await.unwrap();
                        b.recv().await.unwrap().unwrap();
                    }
                    b.send("at last").await.unwrap();
                });
            });
            assert_eq!(reader.join().unwrap().data, "at last");
        });
    }
}
