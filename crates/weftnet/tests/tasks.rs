//! The async API shares its thread, keeps its deadlines, and survives a caller's panic.

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake};
use std::time::Duration;

use common::{free_port, manager, pair};
use weftnet::{ConnectOptions, ConnectionOptions, ErrorKind, ListenOptions, Mesh};

fn spawn_flag() -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(false));
    let theirs = flag.clone();
    tokio::spawn(async move { theirs.store(true, SeqCst) });
    flag
}

#[tokio::test]
async fn loops_that_never_have_to_wait_let_other_tasks_run() {
    let (a, b) = pair().await;
    let has_run = spawn_flag();
    for _ in 0..500 {
        a.send([0; 8]).await.unwrap();
    }
    assert!(has_run.load(SeqCst));

    a.flush().await.unwrap();
    let has_run = spawn_flag();
    for _ in 0..500 {
        b.recv().await.unwrap();
    }
    assert!(has_run.load(SeqCst));
}

#[tokio::test]
async fn a_future_that_is_kept_and_not_polled_holds_up_no_other_connection() {
    let manager = manager();
    let listener = manager.listen(free_port(0), ListenOptions::default()).await.unwrap();
    let open = async || {
        (
            manager.connect(listener.address(), ConnectOptions::default()).await.unwrap(),
            listener.accept().await.unwrap(),
        )
    };
    let ((idle, idle_peer), (a, b)) = (open().await, open().await);
    let mut kept = std::pin::pin!(idle.recv());
    tokio::select! { biased; _ = &mut kept => panic!("nothing was sent"), () = async {} => {} }
    for count in 0..100u8 {
        a.send([count]).await.unwrap();
        assert_eq!(b.recv().await.unwrap().unwrap().data[..], [count]);
    }
    idle_peer.send("late").await.unwrap();
    assert_eq!(kept.await.unwrap().unwrap().data, "late");
}

#[tokio::test]
async fn a_panic_in_admit_turns_that_caller_down_and_no_other() {
    let manager = manager();
    let named = |name: &str| ListenOptions::from(ConnectionOptions::default().metadata(name));
    let picky = named("").admit(|_, name| name == b"friend" || panic!("a stranger"));
    let host = Mesh::listen(&manager, free_port(0), picky).await.unwrap();
    for (name, refusal) in [("stranger", Some(ErrorKind::Rejected)), ("friend", None)] {
        let caller = Mesh::listen(&manager, free_port(0), named(name)).await.unwrap();
        let outcome = caller.peer(host.address(), ConnectOptions::default()).await;
        assert_eq!(outcome.err().map(|error| error.kind()), refusal);
    }
}

#[tokio::test]
async fn peer_keeps_its_own_deadline_behind_another_callers_retry() {
    let manager = manager();
    let mesh = Mesh::listen(&manager, free_port(0), ListenOptions::default()).await.unwrap();
    let gone = manager.listen(free_port(0), ListenOptions::default()).await.unwrap();
    gone.close().await;
    let dial = |timeout| mesh.peer(gone.address(), ConnectOptions::default().retry(true).timeout(timeout));
    let hasty = async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        dial(Duration::from_millis(100)).await
    };
    tokio::select! {
        patient = dial(Duration::from_secs(60)) => panic!("the patient call ended first: {patient:?}"),
        hasty = hasty => assert_eq!(hasty.unwrap_err().kind(), ErrorKind::TimedOut),
    }
}

/// Each size takes another way: packed, a record in a lent tail of the page, a page that is kept, and many pages.
const SIZES: [usize; 6] = [16, 700, 20_000, 200_000, 900_000, 2_500_000];

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_that_share_a_manager_and_its_connections_keep_each_senders_order() {
    let (senders, each) = (3, 4 * common::seeds().end as usize);
    let message = |sender: usize, count: usize| common::pattern(SIZES[(sender + count) % SIZES.len()], count);
    let manager = manager();
    let listener = manager.listen(free_port(0), ListenOptions::default()).await.unwrap();
    let mut tasks = tokio::task::JoinSet::new();
    for _ in 0..2 {
        let writer = manager.connect(listener.address(), ConnectOptions::default()).await.unwrap();
        let reader = listener.accept().await.unwrap();
        for sender in 0..senders {
            let writer = writer.clone();
            tasks.spawn(async move {
                for count in 0..each {
                    writer.send_tagged(message(sender, count), sender as u64).await.unwrap();
                }
            });
        }
        tasks.spawn(async move {
            let mut counts = vec![0; senders];
            while let Some(received) = reader.recv().await.unwrap() {
                let sender = received.tag as usize;
                assert!(received.data == message(sender, counts[sender]), "{} of {sender} differs", counts[sender]);
                counts[sender] += 1;
            }
            assert_eq!(counts, vec![each; senders]);
        });
    }
    tasks.join_all().await;
}

#[tokio::test]
async fn a_waker_that_panics_does_not_stop_its_connection() {
    struct Panicking(AtomicBool);
    impl Wake for Panicking {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let ((a, b), panicking) = (pair().await, Arc::new(Panicking(false.into())));
    // This wait polls nothing, so only a notice wakes it.
    let mut closed = std::pin::pin!(b.closed());
    assert!(closed.as_mut().poll(&mut Context::from_waker(&panicking.clone().into())).is_pending());
    a.send("first").await.unwrap();
    a.flush().await.unwrap();
    while !panicking.0.load(SeqCst) {
        tokio::task::yield_now().await;
    }
    a.send("second").await.unwrap();
    for expected in ["first", "second"] {
        assert_eq!(b.recv().await.unwrap().unwrap().data, expected);
    }
}
