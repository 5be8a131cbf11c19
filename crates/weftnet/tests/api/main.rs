//! The parts of the Rust API that do not depend on the provider, so that valgrind and the emulator need not run them.
#![allow(clippy::unwrap_used)]

mod adapters;
mod arrays;
mod blocking;
mod busy_polling;
mod cancelling;
mod cancelling_patterns;
mod closing;
#[path = "../common/mod.rs"]
mod common;
mod errors;
mod feeds;
mod holding_requests;
mod listening;
mod losing_nothing;
mod process;
mod receiving;
mod relay;
mod sending;
mod services;
mod several_peers;
mod spreading;

use std::time::Duration;

use tokio::time::{sleep, timeout};
use weftnet::{Connection, ConnectionOptions};

/// Only a test that has failed waits so long.
const PATIENCE: Duration = Duration::from_secs(60);

async fn in_time<T>(future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap()
}

async fn until(is_reached: impl Fn() -> bool) {
    in_time(async {
        while !is_reached() {
            sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// The dialler's window is full of one message, which is `[0; 900]`.
async fn pair_with_full_window() -> (Connection, Connection) {
    let narrow = ConnectionOptions::default().receive_window_bytes(1000);
    let (a, b) = common::pair_with(1, ConnectionOptions::default(), narrow).await;
    a.send([0; 900]).await.unwrap();
    (a, b)
}

/// The first byte of each message, up to the end.
async fn first_bytes(connection: &Connection) -> Vec<u8> {
    let mut firsts = Vec::new();
    while let Some(message) = connection.recv().await.unwrap() {
        firsts.push(message.data[0]);
    }
    firsts
}

/// Ends the connection while its peer reads, and gives the first byte of each message that the peer gets.
async fn end_and_read(sender: &Connection, receiver: &Connection) -> Vec<u8> {
    let (ended, firsts) = tokio::join!(sender.end(), first_bytes(receiver));
    ended.unwrap();
    firsts
}
