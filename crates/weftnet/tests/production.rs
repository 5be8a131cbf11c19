//! Resuming, encryption and the counters, through the Rust API.
#![allow(clippy::unwrap_used)]

mod common;

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use common::{free_port, manager, pair_with, pattern, region_of};
use weftnet::{ConnectionOptions, ErrorKind, ListenOptions, TlsOptions, TransferOptions, WaitingFor};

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
