use std::time::Duration;

use weftnet::{Buffers, ConnectionOptions, ErrorKind, PoolSize};

use crate::common::{pair, pair_with, pattern, start};
use crate::{end_and_read, pair_with_full_window};

#[tokio::test]
async fn gathered_parts_are_one_message() {
    let (a, b) = pair().await;
    for sizes in [&[][..], &[0, 3, 0, 4], &[5, 3 << 20, 1, 2 << 20]] {
        let parts: Vec<_> = sizes.iter().map(|&size| pattern(size, size)).collect();
        let slices: Vec<_> = parts.iter().map(Vec::as_slice).collect();
        let ((), message) = tokio::try_join!(a.send_gathered(&slices, 7), b.recv()).unwrap();
        assert!(message.is_some_and(|message| message.data == parts.concat() && message.tag == 7));
    }
}

#[tokio::test]
async fn a_permit_waits_for_room_and_keeps_it_from_later_sends() {
    let (a, b) = pair_with_full_window().await;
    let reserving = start(a.reserve(900)).await;
    b.recv().await.unwrap();
    let permit = reserving.await.unwrap();
    assert!(!a.try_send([2], 0).unwrap());
    let later = start(a.send([3])).await;
    permit.send([1; 900]).unwrap();
    later.await.unwrap();
    assert_eq!(b.recv().await.unwrap().unwrap().data[0], 1);
    assert_eq!(a.reserve(1).await.unwrap().send([4; 2]).unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(a.reserve(usize::MAX).await.unwrap_err().kind(), ErrorKind::MessageSize);
    assert_eq!(end_and_read(&a, &b).await, [3]);
}

#[tokio::test]
async fn a_permit_sends_more_than_the_pool_holds_without_waiting() {
    let (a, b) = pair().await;
    let large = pattern(30 << 20, 0);
    a.reserve(large.len()).await.unwrap().send_tagged(&large, 1).unwrap();
    assert!(b.recv().await.unwrap().unwrap().data == large);
}

#[tokio::test]
async fn lent_buffers_are_sent_or_given_back_and_starve_no_other_send() {
    let two = ConnectionOptions::default().send_buffers(Buffers::Own(PoolSize { count: 2, size: 1000 }));
    let (a, b) = pair_with(1, two, ConnectionOptions::default()).await;
    let (mut first, second) = (a.acquire_buffer().await.unwrap(), a.acquire_buffer().await.unwrap());
    assert_eq!((first.len(), a.available_buffers(), a.take_min_available_buffers()), (1000, 0, 0));
    let (cancelled, waiting) = (start(a.acquire_buffer()).await, start(a.acquire_buffer()).await);
    drop(cancelled);
    a.send([1; 5000]).await.unwrap();
    drop(second);
    assert_eq!(waiting.await.unwrap().send(1001, 0).await.unwrap_err().kind(), ErrorKind::OutOfRange);
    first[..3].copy_from_slice(b"two");
    first.send(3, 9).await.unwrap();

    assert_eq!(b.recv().await.unwrap().unwrap().data[..], [1; 5000]);
    assert!(b.recv().await.unwrap().is_some_and(|message| message.data == "two" && message.tag == 9));
    for number in 0..200 {
        let mut buffer = a.acquire_buffer().await.unwrap();
        buffer[0] = number;
        buffer.send(1, 0).await.unwrap();
    }
    assert!(end_and_read(&a, &b).await.into_iter().eq(0..200));
}

/// If the send waited for the only buffer, whose own send is behind it, neither would finish.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_send_goes_on_when_another_thread_borrows_the_last_buffer() {
    const EACH: usize = 5000;
    let one = ConnectionOptions::default().send_buffers(Buffers::Own(PoolSize { count: 1, size: 1000 }));
    let (a, b) = pair_with(1, one, ConnectionOptions::default()).await;
    let (copier, borrower) = (a.clone(), a.clone());
    tokio::spawn(async move {
        for number in 0..EACH {
            copier.send_tagged([number as u8; 900], 0).await.unwrap();
        }
    });
    tokio::spawn(async move {
        for number in 0..EACH {
            let mut buffer = borrower.acquire_buffer().await.unwrap();
            buffer[0] = number as u8;
            buffer.send(1, 1).await.unwrap();
        }
    });
    let mut counts = [0; 2];
    while counts != [EACH; 2] {
        let message = tokio::time::timeout(Duration::from_secs(30), b.recv()).await.unwrap().unwrap().unwrap();
        let count = &mut counts[message.tag as usize];
        assert_eq!(message.data[0], *count as u8);
        *count += 1;
    }
}

#[tokio::test]
async fn capabilities_are_what_both_ends_allow() {
    let receiver = ConnectionOptions::default().send_buffers(Buffers::None).max_message_size(123);
    let (a, b) = pair_with(1, ConnectionOptions::default(), receiver).await;
    let (ours, theirs) = (a.capabilities(), b.capabilities());
    assert_eq!((ours.send, ours.receive, ours.max_message_size), (true, false, 123));
    assert_eq!((theirs.send, theirs.receive), (false, true));
}
