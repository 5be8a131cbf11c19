//! Resuming, encryption and the counters, through the Rust API.
#![allow(clippy::unwrap_used)]

mod common;

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use common::{free_port, manager, pair_with, pattern, region_of};
use weftnet::{
    ConnectOptions, ConnectionOptions, Delivery, ErrorKind, ListenOptions, Mesh, PeerEvent, Publisher, RpcClient,
    RpcServer, Service, SubscribeOptions, Subscriber, TlsOptions, TransferOptions, WaitingFor,
};

const PATIENCE: Duration = Duration::from_secs(60);

fn openssl(line: &str, input: &[u8]) -> Vec<u8> {
    let mut command = Command::new("openssl");
    command.args(line.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut running = command.spawn().unwrap();
    running.stdin.take().unwrap().write_all(input).unwrap();
    running.wait_with_output().unwrap().stdout
}

#[tokio::test]
async fn an_encrypted_connection_that_may_resume_carries_messages_and_remote_memory() {
    let options = ConnectionOptions::default().secret("key").tls(TlsOptions::from_secret());
    let options = options.resume_timeout(Duration::from_secs(10));
    let (a, b) = pair_with(2, options.clone(), options).await;
    assert_eq!((a.id(), a.peer_certificate()), (b.id(), None));

    let bytes = pattern(300_000, 1);
    a.send(&bytes).await.unwrap();
    assert_eq!(b.recv().await.unwrap().unwrap().data, bytes);
    let exposure = a.expose(region_of(&bytes).slice(..).unwrap()).unwrap();
    let mut copy = vec![0; bytes.len()];
    b.read(&exposure.token(), &mut copy, TransferOptions::default()).await.unwrap();
    assert!(copy[..] == bytes);
    a.close().await.unwrap();
    assert_eq!(b.rail_change().await, None);
}

#[tokio::test]
async fn admit_and_both_ends_see_the_certificate_and_a_wrong_name_is_refused() {
    let new = "req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=node -addext subjectAltName=DNS:node";
    let pem = openssl(new, b"");
    let der = openssl("x509 -outform der", &pem);
    let tls = TlsOptions::certificates().identity(pem.clone(), pem.clone()).ca(pem);
    let options = |name| ConnectionOptions::default().tls(tls.clone().server_name(name));
    let expected = der.clone();
    let listening =
        ListenOptions::from(options("node")).admit_caller(move |caller| caller.certificate.as_ref() == Some(&expected));
    let (listener, dialling) = (manager().listen(free_port(0), listening).await.unwrap(), manager());

    let (a, b) = tokio::try_join!(dialling.connect(listener.address(), options("node")), listener.accept()).unwrap();
    assert_eq!([a.peer_certificate(), b.peer_certificate()], [Some(&der[..]); 2]);
    assert_eq!(dialling.connect(listener.address(), options("other")).await.unwrap_err().kind(), ErrorKind::Auth);
}

/// A certificate that vouches for itself, with its key.
fn self_signed(names: &str) -> Vec<u8> {
    openssl(&format!("req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=node -addext subjectAltName={names}"), b"")
}

fn old_and_new() -> [Vec<u8>; 2] {
    ["DNS:node"; 2].map(self_signed)
}

/// It proves the certificate, and trusts no other.
fn holding(pem: &[u8]) -> TlsOptions {
    TlsOptions::certificates().identity(pem, pem).ca(pem)
}

fn secured(pem: &[u8]) -> ConnectionOptions {
    ConnectionOptions::default().tls(holding(pem).server_name("node"))
}

/// Each renewal has a part of `new` that is sound, which must not be taken either.
fn check_bad_renewals([old, new]: &[Vec<u8>; 2], renew: impl Fn(TlsOptions) -> weftnet::Result<()>) {
    for bad in [holding(new).ca("not PEM"), holding(new).identity(&new[..], &old[..]), TlsOptions::certificates()] {
        assert_eq!(renew(bad).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn a_listener_renews_its_certificates_and_its_connections_go_on() {
    let (manager, pems @ [old, new]) = (manager(), &old_and_new());
    let listener = manager.listen(free_port(0), secured(old)).await.unwrap();
    check_bad_renewals(pems, |tls| listener.set_secure_context(tls));
    let (a, b) = tokio::try_join!(manager.connect(listener.address(), secured(old)), listener.accept()).unwrap();

    listener.set_secure_context(TlsOptions::certificates().identity(&new[..], &new[..])).unwrap();
    assert_eq!(manager.connect(listener.address(), secured(old)).await.unwrap_err().kind(), ErrorKind::Auth);
    assert_eq!(manager.connect(listener.address(), secured(new)).await.unwrap_err().kind(), ErrorKind::Auth);
    listener.set_secure_context(TlsOptions::certificates().ca(&new[..])).unwrap();
    let renewed = manager.connect(listener.address(), secured(new)).await.unwrap();
    assert_eq!(renewed.peer_certificate().unwrap(), openssl("x509 -outform der", new));
    a.send("still here").await.unwrap();
    assert_eq!(b.recv().await.unwrap().unwrap().data, "still here");

    let plain = manager.listen(free_port(0), ConnectionOptions::default()).await.unwrap();
    assert_eq!(plain.set_secure_context(holding(new)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_mesh_renews_its_certificates_for_both_directions() {
    let (manager, pems @ [old, new]) = (manager(), &old_and_new());
    let member = async |pem| Mesh::listen(&manager, free_port(0), secured(pem)).await.unwrap();
    let dial = async |from: &Mesh, to: &Mesh| from.peer(to.address(), ConnectOptions::default()).await;
    let (mesh, earlier, dialled, dialling) =
        (member(old).await, member(old).await, member(new).await, member(new).await);
    check_bad_renewals(pems, |tls| mesh.set_secure_context(tls));
    dial(&mesh, &earlier).await.unwrap();
    assert_eq!(dial(&mesh, &dialled).await.unwrap_err().kind(), ErrorKind::Auth);
    mesh.set_secure_context(holding(new)).unwrap();
    dial(&mesh, &dialled).await.unwrap();
    dial(&dialling, &mesh).await.unwrap();
    assert!(mesh.peers().contains_key(&earlier.id()));
}

async fn until_refused(mut events: tokio::sync::broadcast::Receiver<PeerEvent>) {
    while !matches!(events.recv().await.unwrap(), PeerEvent::DialFailed(error) if error.kind() == ErrorKind::Auth) {}
}

#[tokio::test]
async fn a_server_and_its_client_renew_their_certificates() {
    let (serving, pems @ [old, new]) = (manager(), &old_and_new());
    let service = Service::new().method("who", async |(): (), context| Ok(context.peer_certificate().map(Vec::from)));
    let server = RpcServer::listen(&serving, free_port(0), service, secured(old)).await.unwrap();
    check_bad_renewals(pems, |tls| server.set_secure_context(tls));
    let client = RpcClient::connect(&manager(), server.address(), secured(old)).await.unwrap();
    check_bad_renewals(pems, |tls| client.set_secure_context(tls));
    let who = async || client.call::<Vec<u8>>("who", &()).await.unwrap();
    server.set_secure_context(holding(new)).unwrap();
    assert_eq!(who().await, openssl("x509 -outform der", old));

    let events = client.events();
    serving.connections().iter().for_each(|connection| connection.destroy());
    tokio::time::timeout(PATIENCE, until_refused(events)).await.unwrap();
    client.set_secure_context(holding(new)).unwrap();
    assert_eq!(who().await, openssl("x509 -outform der", new));
    server.close().await;
    assert_eq!(server.set_secure_context(holding(old)).unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_publisher_and_its_subscriber_renew_their_certificates() {
    let (publishing, pems @ [old, new]) = (manager(), &old_and_new());
    let publisher = Publisher::listen(&publishing, free_port(0), secured(old)).await.unwrap();
    check_bad_renewals(pems, |tls| publisher.set_secure_context(tls));
    let subscriber = Subscriber::connect(&manager(), publisher.address(), secured(old)).await.unwrap();
    check_bad_renewals(pems, |tls| subscriber.set_secure_context(tls));
    publisher.publish_retained("t", "state").await.unwrap();
    let has_state = async || {
        let mut subscription = subscriber.subscribe(["t"], SubscribeOptions::default()).await.unwrap();
        matches!(subscription.recv().await, Some(Delivery::Message(message)) if message.data == "state")
    };
    publisher.set_secure_context(holding(new)).unwrap();
    assert!(has_state().await);

    let events = subscriber.events();
    publishing.connections().iter().for_each(|connection| connection.destroy());
    tokio::time::timeout(PATIENCE, until_refused(events)).await.unwrap();
    subscriber.set_secure_context(holding(new)).unwrap();
    assert!(has_state().await);
}

#[tokio::test]
async fn a_uri_as_the_server_name_must_be_one_of_the_certificates() {
    let (manager, pem) = (manager(), self_signed("URI:spiffe://lab/worker,IP:127.0.0.1"));
    let options = |name| ConnectionOptions::default().tls(holding(&pem).server_name(name));
    let listener = manager.listen(free_port(0), secured(&pem)).await.unwrap();
    manager.connect(listener.address(), options("spiffe://lab/worker")).await.unwrap();
    for name in ["spiffe://lab/work", "spiffe://lab/worker/1", "spiffe://other/worker", "lab"] {
        assert_eq!(manager.connect(listener.address(), options(name)).await.unwrap_err().kind(), ErrorKind::Auth);
    }
}

#[tokio::test]
async fn an_empty_secret_or_ca_is_refused_and_never_taken_for_none() {
    let pem = openssl("req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=node", b"");
    let (manager, options) = (manager(), ConnectionOptions::default);
    let serving = TlsOptions::certificates().identity(pem.clone(), pem.clone());
    for (options, cause) in [
        (options().secret(""), "secret"),
        (options().tls(serving.ca("")), "`TlsOptions::ca` is empty"),
        (options().tls(TlsOptions::certificates().ca(pem.clone()).identity("", pem)), "is empty"),
    ] {
        let listening = manager.listen(free_port(0), options.clone()).await.unwrap_err();
        for error in [listening, manager.connect("127.0.0.1:1", options).await.unwrap_err()] {
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[tokio::test]
async fn a_rail_joins_once_its_path_opens() {
    let options = ConnectionOptions::default();
    let listener = manager().listen("tcp://127.0.0.1:0", options.clone()).await.unwrap();
    let relay = tokio::net::TcpSocket::new_v4().unwrap();
    relay.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let rails = [listener.address().clone(), format!("tcp://{}", relay.local_addr().unwrap()).parse().unwrap()];
    let (a, b) = (manager().connect(&rails[..], options).await.unwrap(), listener.accept().await.unwrap());
    assert!(!a.stats().rails[1].up);

    let (mut near, _) = relay.listen(1).unwrap().accept().await.unwrap();
    let mut far = tokio::net::TcpStream::connect(("127.0.0.1", listener.address().port())).await.unwrap();
    let relaying = tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
    for is_up in [true, false] {
        for end in [&a, &b] {
            assert_eq!(end.rail_change().await.map(|change| (change.index, change.up)), Some((1, is_up)));
        }
        relaying.abort();
    }
    assert_eq!(b.stats().rails[1].redials, 1);
}

#[tokio::test]
async fn the_counters_show_a_reader_that_is_behind() {
    let owner = manager();
    let listener = owner.listen(free_port(0), ConnectionOptions::default().receive_window_bytes(48)).await.unwrap();
    let (a, b) = (
        owner.connect(listener.address(), ConnectionOptions::default()).await.unwrap(),
        listener.accept().await.unwrap(),
    );
    for _ in 0..3 {
        a.send(b"12345").await.unwrap();
    }
    a.flush().await.unwrap();
    assert_eq!((a.stats().waiting_for, b.stats().unread_bytes), (Some(WaitingFor::Reader), 15));
    b.recv().await.unwrap();
    assert_eq!(b.stats().unread_bytes, 10);
    let totals = owner.stats();
    assert_eq!((totals.connections_opened, totals.messages_sent, totals.bytes_received), (2, 3, 15));
}
