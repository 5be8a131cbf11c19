//! Calls and topics, with either end in Rust or in Node.js.
//!
//! `tensors serve` prints the addresses of its server and its publisher, and runs until `stop` is called.
//! `tensors use SERVER PUBLISHER` makes one call of each kind, and prints what comes back.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use weftnet::value::{Array, Timestamp};
use weftnet::{
    CallContext, ConnectOptions, Delivery, ItemSender, Items, Manager, PublishOptions, Publisher, RemoteError,
    RpcClient, RpcServer, ServeOptions, Service, SubscribeOptions, Subscriber, TopicFilter,
};

#[derive(Serialize, Deserialize)]
struct Tensor {
    name: String,
    step: u64,
    saved: Option<Timestamp>,
    data: Array<f32>,
}

async fn scale(tensor: Tensor, context: CallContext) -> Result<Tensor, RemoteError> {
    let factor = context.headers().get("factor").ok_or(RemoteError::new("name a factor").with_code("E_FACTOR"))?;
    let factor: f32 = factor.parse()?;
    Ok(Tensor { data: tensor.data.iter().map(|x| x * factor).collect::<Vec<_>>().into(), ..tensor })
}

async fn sums(mut rows: Items<Array<f32>>, mut sums: ItemSender<f32>, _: CallContext) -> Result<(), RemoteError> {
    while let Some(row) = rows.next().await? {
        sums.send(&row.iter().sum()).await?;
    }
    Ok(())
}

async fn serve(manager: &Manager) -> Result<(), Box<dyn Error>> {
    let stopped = Arc::new(Notify::new());
    let stop = stopped.clone();
    let service = Service::new().method("scale", scale).stream("sums", sums).method("stop", move |(): (), _| {
        stop.notify_one();
        async { Ok(()) }
    });
    let server = RpcServer::listen(manager, "127.0.0.1:0", service, ServeOptions::default()).await?;
    let publisher = Publisher::listen(manager, "127.0.0.1:0", PublishOptions::default()).await?;
    println!("{} {}", server.address(), publisher.address());

    stopped.notified().await;
    for step in 0..100 {
        publisher.publish("log.step", format!("{step}")).await?;
    }
    publisher.publish(u64::MAX, vec![7; 1 << 20]).await?;
    let (_, delivered) = tokio::join!(server.close(), publisher.end());
    delivered?;
    Ok(())
}

async fn use_both(manager: &Manager, server: &str, publisher: &str) -> Result<(), Box<dyn Error>> {
    let client = RpcClient::connect(manager, server, ConnectOptions::default()).await?;
    let saved = Some(Timestamp(UNIX_EPOCH + Duration::from_millis(1500)));
    let tensor = Tensor { name: "w".into(), step: 1 << 40, saved, data: vec![1.0; 200_000].into() };
    let scaled: Tensor = client.method("scale").header("factor", "2").call(&tensor).await?;
    println!("{} {} {} {}", scaled.name, scaled.step, scaled.saved == saved, scaled.data.iter().sum::<f32>());
    let refusal = client.call::<Tensor>("scale", &tensor).await.err();
    println!("{:?}", refusal.as_ref().and_then(|error| error.remote()?.code.as_deref()));

    let (mut rows, mut sums) = client.method("sums").stream_with_items::<Array<f32>, f32>()?;
    let mut total = 0.0;
    for row in 0..100 {
        rows.send(&vec![row as f32; 1000].into()).await?;
        total += sums.next().await?.unwrap_or_default();
    }
    rows.finish();
    println!("{total} {:?}", sums.next().await?);

    let subscriber = Subscriber::connect(manager, publisher, ConnectOptions::default()).await?;
    let filters = [TopicFilter::prefix("log."), u64::MAX.into()];
    let mut feed = subscriber.subscribe(filters, SubscribeOptions::default().queue_bytes(1000)).await?;
    client.call::<()>("stop", &()).await?;
    while let Some(delivery) = feed.recv().await {
        match delivery {
            Delivery::Message(message) => println!("{} {}", message.topic, message.data.len()),
            Delivery::Gap(gap) => println!("{gap:?}"),
        }
    }
    client.close().await;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let manager = Manager::new(Default::default())?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [mode] if mode == "serve" => serve(&manager).await,
        [mode, server, publisher] if mode == "use" => use_both(&manager, server, publisher).await,
        _ => Err("usage: tensors serve | tensors use SERVER PUBLISHER".into()),
    }
}
