//! Measures the round trip of a small message.
//!
//! `ping_pong` plays both ends. `ping_pong listen ADDRESS` echoes one caller, and `ping_pong connect ADDRESS` calls.

use std::time::Instant;

const ROUND_TRIPS: u32 = 2000;

async fn echo(listener: weftnet::Listener) -> weftnet::Result<()> {
    let peer = listener.accept().await?;
    while let Some(message) = peer.recv().await? {
        peer.send_tagged(&message.data, message.tag).await?;
    }
    peer.close().await
}

async fn call(address: &str) -> Result<(), Box<dyn std::error::Error>> {
    let connection = weftnet::connect(address).await?;
    let start = Instant::now();
    for round in 0..ROUND_TRIPS {
        connection.send_tagged("ping", round.into()).await?;
        let reply = connection.recv().await?.ok_or("the peer ended early")?;
        if reply.data != "ping" || reply.tag != u64::from(round) {
            return Err(format!("round {round} got {reply:?}").into());
        }
    }
    println!(
        "{ROUND_TRIPS} round trips with {}: {:?} each",
        connection.remote_address(),
        start.elapsed() / ROUND_TRIPS
    );
    Ok(connection.close().await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["connect", address] => call(address).await,
        ["listen", address] => {
            let listener = weftnet::listen(address).await?;
            println!("{}", listener.address());
            Ok(echo(listener).await?)
        }
        [] => {
            let listener = weftnet::listen("127.0.0.1:0").await?;
            let address = listener.address().to_string();
            let echoing = tokio::spawn(echo(listener));
            call(&address).await?;
            Ok(echoing.await??)
        }
        _ => Err("usage: ping_pong [listen ADDRESS | connect ADDRESS]".into()),
    }
}
