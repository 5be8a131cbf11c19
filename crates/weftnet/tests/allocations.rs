//! A small message allocates nothing, once its connection is warm.
#![allow(clippy::unwrap_used)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::pair;

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: the system's allocator does the work, and the counter needs no memory.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The fewest allocations of this thread in one of several rounds. A round in which a queue grows, or the thread sleeps, has more.
async fn fewest_allocations(mut round: impl AsyncFnMut()) -> usize {
    let mut fewest = usize::MAX;
    for _ in 0..50 {
        let before = ALLOCATIONS.get();
        round().await;
        fewest = fewest.min(ALLOCATIONS.get() - before);
    }
    fewest
}

#[tokio::test]
async fn the_counter_sees_an_allocation() {
    assert_eq!(fewest_allocations(async || drop(std::hint::black_box(Box::new(1)))).await, 1);
}

#[tokio::test]
async fn round_trips_allocate_nothing() {
    let (a, b) = pair().await;
    let round = async || {
        for _ in 0..20 {
            a.send([0; 64]).await.unwrap();
            b.send(b.recv().await.unwrap().unwrap().data).await.unwrap();
            a.recv().await.unwrap().unwrap();
        }
    };
    assert_eq!(fewest_allocations(round).await, 0);
}

/// A page that is too large for the slab gets a block of its own.
#[tokio::test]
async fn a_burst_between_halves_allocates_only_for_its_pages() {
    let (a, b) = pair().await;
    let ((mut sender, _), (_, mut receiver)) = (a.split(), b.split());
    let round = async || {
        for _ in 0..500 {
            sender.send([0; 64]).await.unwrap();
        }
        for _ in 0..500 {
            receiver.recv_borrowed().await.unwrap().unwrap();
        }
    };
    let allocations = fewest_allocations(round).await;
    assert!(allocations <= 6, "{allocations}");
}
