//! One end of the conversation in `__test__/host/conversation.test.mjs`. Node's is `helpers/conversation.mjs`.
//!
//! Usage: `weftnet-interop connection|mesh [ADDRESS...]`. With no address it listens, and prints where.
//!
//! `weftnet-interop values [ADDRESS]` is the server of `__test__/host/values.test.mjs`. It passes some calls on to the address.
//!
//! `weftnet-interop services ROLE [ADDRESS...]` has the roles of `__test__/host/interop-services.test.mjs`.

mod services;
mod trees;
mod values;

use std::error::Error;
use std::pin::pin;
use std::time::Duration;

use weftnet::{Access, Address, ConnectOptions, Connection, ConnectionOptions, Manager, Mesh, Region, Token};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const RAILS: [&str; 2] = ["tcp://127.0.0.1:0", "tcp://127.0.0.2:0"];
const SIZES: [usize; 5] = [0, 1, 1000, 70_000, 3 << 20];
const LARGE: usize = 3 << 20;

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed) % 251) as u8).collect()
}

fn region_of(bytes: &[u8]) -> Outcome<Region> {
    let mut region = Region::new(bytes.len())?;
    region.get_mut().ok_or("a new region is in use")?.copy_from_slice(bytes);
    Ok(region)
}

fn check(holds: bool, what: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("wrong: {what}").into()) }
}

async fn next(connection: &Connection) -> Outcome<weftnet::Message> {
    Ok(connection.recv().await?.ok_or("the peer ended early")?)
}

async fn exchange_messages(connection: &Connection) -> Outcome {
    for size in SIZES {
        connection.send_tagged(pattern(size, 1), (size as u64) << 20).await?;
    }
    for size in SIZES {
        let message = next(connection).await?;
        check(message.data == pattern(size, 1) && message.tag == (size as u64) << 20, "a message")?;
    }
    Ok(())
}

async fn send_placed(connection: &Connection) -> Outcome {
    check(next(connection).await?.data == "ready", "the call for a large message")?;
    let source = region_of(&pattern(LARGE, 2))?;
    Ok(connection.send_zero_copy(&[], &[source.slice(..).ok_or("no slice")?], 7).await?)
}

async fn receive_placed(connection: &Connection) -> Outcome {
    let mut target = Region::new(LARGE)?;
    let received = {
        let mut receiving = pin!(connection.recv_into(&mut target));
        check(tokio::time::timeout(Duration::ZERO, &mut receiving).await.is_err(), "a message that nobody called for")?;
        connection.send("ready").await?;
        receiving.await?
    };
    check(received == Some((LARGE, 7)) && target[..] == pattern(LARGE, 2), "the placed message")
}

async fn exchange_remote_memory(connection: &Connection) -> Outcome {
    let exposure = connection.expose_region(region_of(&pattern(LARGE, 3))?, Access::ReadWrite)?;
    connection.send(exposure.token().to_bytes()).await?;
    let token = Token::from_bytes(&next(connection).await?.data)?;
    let mut copy = vec![0; token.size() as usize];
    connection.read(&token, &mut copy, Default::default()).await?;
    check(copy == pattern(LARGE, 3), "what was read")?;
    connection.write(&token, &pattern(LARGE, 4), Default::default()).await?;
    connection.send("written").await?;
    check(next(connection).await?.data == "written", "the end of the write")?;
    check(exposure.revoke().await[..] == pattern(LARGE, 4), "what was written")
}

async fn converse(connection: &Connection, is_dialler: bool) -> Outcome {
    check(connection.peer_metadata() == b"interop", "the metadata")?;
    exchange_messages(connection).await?;
    if is_dialler {
        send_placed(connection).await?;
        receive_placed(connection).await?;
    } else {
        receive_placed(connection).await?;
        send_placed(connection).await?;
    }
    exchange_remote_memory(connection).await?;
    let rails = connection.stats().rails.iter().filter(|rail| rail.bytes_sent > 100_000).count();
    connection.close().await?;
    println!("closed; rails used: {rails}");
    Ok(())
}

fn announce(addresses: &[Address]) {
    println!("{}", addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(" "));
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let (kind, to) =
        words.split_first().ok_or("usage: weftnet-interop connection|mesh|values|services [ADDRESS...]")?;
    let manager = Manager::new(Default::default())?;
    let options = ConnectionOptions::default().secret("the same in both languages").metadata("interop");
    match (kind.as_str(), to) {
        ("services", _) => services::run(&manager, to).await,
        ("values", _) => values::serve(&manager, to).await,
        ("mesh", []) => {
            let mesh = Mesh::listen(&manager, RAILS[0], options).await?;
            announce(std::slice::from_ref(mesh.address()));
            converse(&mesh.accept().await?.1, false).await
        }
        ("mesh", _) => {
            let mesh = Mesh::listen(&manager, RAILS[0], options).await?;
            converse(&mesh.peer(to, ConnectOptions::default()).await?, true).await
        }
        (_, []) => {
            let listener = manager.listen(RAILS, options).await?;
            announce(listener.addresses());
            converse(&listener.accept().await?, false).await
        }
        _ => converse(&manager.connect(to, options).await?, true).await,
    }
}
