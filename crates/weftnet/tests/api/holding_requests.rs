//! What the requests of running calls can make a server hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::Semaphore;
use weftnet::{ConnectOptions, ErrorKind, ItemSender, RpcClient, RpcServer, ServeOptions, Service};

use crate::common::{free_port, manager};

/// An empty object of two bytes stands for a kilobyte.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Row {
    _cells: [[u64; 32]; 4],
}

#[tokio::test]
async fn small_requests_that_decode_into_much_make_their_calls_wait_and_hold_up_no_other_method() {
    let (manager, started, may_finish) = (manager(), Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(0)));
    let (counter, gate) = (started.clone(), may_finish.clone());
    // It streams, so a call that waits must not keep a running one from sending.
    let store = move |rows: Vec<Box<Row>>, mut to: ItemSender<usize>, _| {
        let gate = gate.clone();
        counter.fetch_add(1, SeqCst);
        async move {
            gate.acquire().await?.forget();
            Ok(to.send(&rows.len()).await?)
        }
    };
    let service = Service::new().stream("store", store).method("echo", async |text: String, _| Ok(text));
    let server = RpcServer::listen(&manager, free_port(0), service, ServeOptions::default()).await.unwrap();
    let client = RpcClient::connect(&manager, server.address(), ConnectOptions::default()).await.unwrap();
    let rows = vec![serde_json::json!({}); 100_000];
    let mut calls: Vec<_> = (0..6).map(|_| client.stream::<usize>("store", &rows).unwrap()).collect();
    let expect_started = async |count| {
        while started.load(SeqCst) < count {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(client.call::<String>("echo", "other").await.unwrap(), "other");
        assert_eq!(started.load(SeqCst), count);
    };

    expect_started(3).await;
    let mut late = client.method("store").timeout(Duration::from_millis(300)).stream::<usize>(&rows).unwrap();
    assert_eq!(late.next().await.unwrap_err().kind(), ErrorKind::TimedOut);
    expect_started(3).await;
    may_finish.add_permits(1);
    expect_started(4).await;
    may_finish.add_permits(5);
    for call in &mut calls {
        assert_eq!(call.next().await.unwrap(), Some(100_000));
    }
    expect_started(6).await;
}
