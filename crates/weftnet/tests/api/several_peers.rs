//! Several addresses are the rails of one peer. These lead to more than one.

use std::time::Duration;

use weftnet::{ConnectOptions, ConnectionOptions, ErrorKind, Publisher, RpcClient, RpcServer, Service, Subscriber};

use crate::common::{free_port, manager};

#[tokio::test]
async fn addresses_of_two_listeners_fail_every_kind_of_dial() {
    let (manager, options) = (manager(), ConnectionOptions::default);
    let listen = async || manager.listen(free_port(0), options()).await.unwrap();
    let serve = async || RpcServer::listen(&manager, free_port(0), Service::new(), options()).await.unwrap();
    let publish = async || Publisher::listen(&manager, free_port(0), options()).await.unwrap();
    let listeners = [listen().await, listen().await];
    let servers = [serve().await, serve().await];
    let publishers = [publish().await, publish().await];
    let patient = || ConnectOptions::default().retry(true);
    for error in [
        manager.connect(listeners.each_ref().map(|it| it.address().clone()), patient()).await.err(),
        RpcClient::connect(&manager, servers.each_ref().map(|it| it.address().clone()), patient()).await.err(),
        Subscriber::connect(&manager, publishers.each_ref().map(|it| it.address().clone()), patient()).await.err(),
    ] {
        let error = error.unwrap();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("different listeners"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_rail_that_turns_out_later_to_lead_elsewhere_says_so() {
    let manager = manager();
    let listen = async |address| manager.listen(address, ConnectionOptions::default()).await.unwrap();
    let (listener, late) = (listen(free_port(0)).await, listen(free_port(0)).await);
    let addresses = [listener.address().clone(), late.address().clone()];
    late.close().await;
    let connection = manager.connect(&addresses[..], ConnectionOptions::default()).await.unwrap();
    let leads_elsewhere = || Vec::from_iter(connection.stats().rails.iter().map(|rail| rail.leads_elsewhere));
    assert_eq!(leads_elsewhere(), [false, false]);
    let _other = listen(addresses[1].clone()).await;
    let found_out = async {
        while leads_elsewhere() != [false, true] {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), found_out).await.unwrap();
    connection.send("still here").await.unwrap();
    assert_eq!(listener.accept().await.unwrap().recv().await.unwrap().unwrap().data, "still here");
}
