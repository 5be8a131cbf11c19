use std::net::TcpListener;
use std::time::Duration;

use weftnet::{
    Access, ConnectOptions, Connection, ConnectionOptions, ErrorKind, ListenOptions, Manager, Mesh, PublishOptions,
    Publisher, Region, Subscriber,
};

use crate::common::{free_port, manager, pair, start};
use crate::first_bytes;
use crate::relay::Relay;

const SOON: Duration = Duration::from_millis(50);

/// A connection on which nothing passes while the rest of the result is kept.
async fn cut_off(manager: &Manager) -> (Connection, (Relay, Connection)) {
    let (relay, ours, theirs) = Relay::open(manager, ConnectionOptions::default()).await;
    relay.hold();
    (ours, (relay, theirs))
}

#[tokio::test]
async fn a_manager_closes_what_is_held_dropped_unaccepted_or_dialling() {
    let (ours, theirs, options) = (manager(), manager(), ConnectOptions::default);
    let near = ours.listen(free_port(0), ListenOptions::default()).await.unwrap();
    let far = theirs.listen(free_port(0), ListenOptions::default()).await.unwrap();
    let dial = async || (ours.connect(far.address(), options()).await.unwrap(), far.accept().await.unwrap());
    let ((held, held_peer), (dropped, dropped_peer), (failed, _failed_peer)) =
        (dial().await, dial().await, dial().await);
    let unaccepted_peer = theirs.connect(near.address(), options()).await.unwrap();
    unaccepted_peer.send("").await.and(unaccepted_peer.flush().await).unwrap();
    failed.destroy();
    failed.closed().await.unwrap_err();
    held.send([1]).await.and(dropped.send(vec![2; 30 << 20]).await).unwrap();
    drop(dropped);
    assert_eq!(ours.connections(), std::slice::from_ref(&held));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let dialling = start(ours.connect(silent.local_addr().unwrap(), options())).await;

    ours.close().await.unwrap();
    assert_eq!(dropped_peer.stats().unread_bytes, 30 << 20);
    assert_eq!((first_bytes(&held_peer).await, first_bytes(&dropped_peer).await), (vec![1], vec![2]));
    unaccepted_peer.closed().await.unwrap();
    assert!(ours.connections().is_empty());
    for error in [
        dialling.await.unwrap_err(),
        near.accept().await.unwrap_err(),
        ours.listen(free_port(0), ListenOptions::default()).await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Closed);
    }
    theirs.listen(near.address(), ListenOptions::default()).await.unwrap();
    ours.close().await.unwrap();
}

#[tokio::test]
async fn a_managers_close_fails_for_a_connection_that_is_held_or_dropped_and_cannot_close() {
    for is_dropped in [false, true] {
        let manager = manager();
        let (ours, _theirs) = cut_off(&manager).await;
        ours.send("lost").await.unwrap();
        let _held = Some(ours).filter(|_| !is_dropped);
        let error = manager.close_within(SOON).await.unwrap_err();
        assert!(error.kind() == ErrorKind::TimedOut && error.to_string().contains("within 50 ms"), "{error}");
    }
}

#[tokio::test]
async fn a_subscriber_ends_with_its_manager() {
    let (ours, theirs) = (manager(), manager());
    let publisher = Publisher::listen(&theirs, free_port(0), PublishOptions::default()).await.unwrap();
    let subscriber = Subscriber::connect(&ours, publisher.address(), ConnectOptions::default()).await.unwrap();
    let mut subscription = subscriber.subscribe(["t"], Default::default()).await.unwrap();
    ours.close().await.unwrap();
    while subscription.recv().await.is_some() {}
    assert!(!subscriber.is_connected());
}

#[tokio::test]
async fn a_close_and_a_revoke_keep_their_deadlines() {
    let (ours, _theirs) = cut_off(&manager()).await;
    assert!(ours.close_within(SOON).await.unwrap_err().to_string().contains("could not close within 50 ms"));

    let (ours, _theirs) = cut_off(&manager()).await;
    let exposure = ours.expose_region(Region::new(100).unwrap(), Access::Write).unwrap();
    assert!(exposure.revoke_within(SOON).await.get_mut().is_some());
    assert!(ours.closed().await.unwrap_err().to_string().contains("could not revoke within 50 ms"));

    let (a, _b) = pair().await;
    a.expose(vec![0].into()).unwrap().revoke_within(Duration::MAX).await;
    let _unused = a.reserve(1).await.unwrap();
    assert_eq!(a.close_within(SOON).await.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test]
async fn a_mesh_reports_how_each_member_left() {
    let manager = manager();
    let listen = async || Mesh::listen(&manager, free_port(0), ListenOptions::default()).await.unwrap();
    let (hub, crashing, staying) = (listen().await, listen().await, listen().await);
    for member in [&crashing, &staying] {
        hub.peer(member.address(), ConnectOptions::default()).await.unwrap();
    }
    crashing.accept().await.unwrap().1.destroy();
    let (id, outcome) = hub.next_disconnect().await.unwrap();
    assert_eq!((id, outcome.unwrap_err().kind()), (crashing.id(), ErrorKind::Reset));
    hub.close_within(Duration::from_secs(60)).await.unwrap();
    assert!(hub.next_disconnect().await.is_some_and(|(id, outcome)| id == staying.id() && outcome.is_ok()));
    assert!(hub.next_disconnect().await.is_none());
}

#[tokio::test]
async fn a_second_close_of_a_mesh_waits_for_what_the_first_has_not_delivered() {
    let manager = manager();
    let listen = async || Mesh::listen(&manager, free_port(0), ListenOptions::default()).await.unwrap();
    let (hub, member) = (listen().await, listen().await);
    let connection = hub.peer(member.address(), ConnectOptions::default()).await.unwrap();
    let (_, far_end) = member.accept().await.unwrap();
    let permit = connection.reserve(1).await.unwrap();
    drop(start(hub.close()).await);
    let mut second = Box::pin(hub.close());
    assert!(tokio::time::timeout(SOON, &mut second).await.is_err());
    permit.send([7]).unwrap();
    second.await.unwrap();
    assert_eq!(first_bytes(&far_end).await, [7]);
}
