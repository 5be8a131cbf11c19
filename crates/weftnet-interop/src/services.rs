//! Services and feeds, for Node to be the other end of. A role that dials prints what it finds.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tower::layer::layer_fn;
use tower::{BoxError, ServiceExt, service_fn};
use weftnet::{
    Answer, CallContext, ConnectOptions, Delivery, IncomingCall, Manager, Method, Next, PublishOptions, Publisher,
    RemoteError, RpcClient, RpcServer, ServeOptions, Service, SubscribeOptions, Subscriber, TopicFilter,
};

use crate::{Outcome, announce};

const FREE_PORT: &str = "127.0.0.1:0";
const WHO: Method<(), String> = Method::new("who");
const SET_READY: Method<bool, ()> = Method::new("set ready");

pub async fn run(manager: &Manager, words: &[String]) -> Outcome {
    match words.split_first().map(|(role, addresses)| (role.as_str(), addresses)) {
        Some(("serve", [])) => serve(manager).await,
        Some(("publish", [])) => publish(manager).await,
        Some(("call", servers)) => call(manager, servers).await,
        Some(("subscribe", publishers)) => subscribe(manager, publishers).await,
        Some(("follow", names)) => follow(manager, names).await,
        _ => Err("the roles are serve, publish, call, subscribe and follow".into()),
    }
}

struct User(String);

async fn authenticate(mut call: IncomingCall, next: Next) -> Result<Answer, BoxError> {
    let user = call.context().headers().get("user").cloned();
    call.insert_extension(User(user.ok_or_else(|| RemoteError::new("name a user").with_code("E_USER"))?));
    next.oneshot(call).await
}

/// The server is not ready until a caller tells it to be.
async fn serve(manager: &Manager) -> Outcome {
    let (ask, mut asked) = mpsc::unbounded_channel();
    let service = Service::with_state(ask)
        .layer(layer_fn(|next: Next| service_fn(move |call| authenticate(call, next.clone()))))
        .handle(WHO, async |(), context| Ok(format!("rust for {}", context.extension::<User>().ok_or("no user")?.0)))
        .handle(SET_READY, async |is_ready, context: CallContext<mpsc::UnboundedSender<bool>>| {
            Ok(context.state().send(is_ready)?)
        });
    let server = RpcServer::listen(manager, FREE_PORT, service, ServeOptions::default().ready(false)).await?;
    announce(server.addresses());
    while let Some(is_ready) = asked.recv().await {
        server.set_ready(is_ready);
    }
    Ok(())
}

/// Two publishers, which each end after one live message once both have a subscription.
async fn publish(manager: &Manager) -> Outcome {
    let listen = async || Publisher::listen(manager, FREE_PORT, PublishOptions::default()).await;
    let publishers = [listen().await?, listen().await?];
    for publisher in &publishers {
        for topic in ["state.a", "state.forgotten", "state.b"] {
            publisher.publish_retained(topic, format!("{topic:2000}")).await?;
        }
        publisher.forget("state.forgotten");
        publisher.publish_retained(7u64, "seven").await?;
    }
    announce(&publishers.each_ref().map(|publisher| publisher.address().clone()));
    until(|| publishers.iter().all(|publisher| publisher.subscriber_count("state.a") > 0)).await;
    for publisher in publishers {
        publisher.publish("state.a", "live").await?;
        publisher.end().await?;
    }
    Ok(())
}

async fn until(is_reached: impl Fn() -> bool) {
    while !is_reached() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

#[derive(Deserialize)]
struct Issue {
    message: String,
    path: Vec<String>,
}

/// Of two servers, the first must be ready and the second not. `set ready` on the first must swap that.
async fn call(manager: &Manager, servers: &[String]) -> Outcome {
    let anonymous = RpcClient::connect_to_all(manager, servers, ConnectOptions::default()).await?;
    let client = anonymous.clone().with_headers(|| [("user", "ada")]);
    for readiness in [[true, false], [false, true]] {
        let is_as_expected = || client.stats().servers.iter().map(|server| server.is_ready).eq(readiness);
        until(|| client.servers().len() == 2 && is_as_expected()).await;
        let mut answers = BTreeSet::new();
        for _ in 0..10 {
            answers.insert(client.method(WHO).call(&()).await?);
        }
        println!("{answers:?}");
        client.method(SET_READY).call(&false).await?;
    }
    let thrown = |outcome: weftnet::Result<()>| outcome.err().and_then(|it| it.remote().cloned()).ok_or("no refusal");
    let refusal = thrown(anonymous.call(WHO.name(), &()).await)?;
    println!("{:?} {}", refusal.code, refusal.message);
    let invalid = thrown(client.call("checked", &std::collections::BTreeMap::from([("age", -1)])).await)?;
    for Issue { message, path } in invalid.details::<Vec<Issue>>()?.ok_or("no details")? {
        println!("{:?} {path:?} {message}", invalid.code);
    }
    client.close().await;
    Ok(())
}

async fn subscribe(manager: &Manager, publishers: &[String]) -> Outcome {
    let subscriber = Subscriber::connect_to_all(manager, publishers, ConnectOptions::default()).await?;
    let (topics, options) = ([TopicFilter::Prefix("state.".into())], SubscribeOptions::default().queue_bytes(1000));
    let mut subscription = subscriber.subscribe(topics, options).await?;
    while let Some(delivery) = subscription.recv().await {
        let Delivery::Message(message) = delivery else { return Err(format!("{delivery:?}").into()) };
        println!("{} {}", message.publisher.port(), std::str::from_utf8(&message.data)?.trim_end());
    }
    subscriber.close().await;
    Ok(())
}

/// Keeps eight calls under way, and prints each answer when it first comes. It ends at the answer `stop`, or at a failure.
async fn follow(manager: &Manager, names: &[String]) -> Outcome {
    let client = RpcClient::connect_to_all(manager, names, ConnectOptions::default()).await?;
    let (mut calls, mut answers) = (JoinSet::new(), BTreeSet::new());
    while !answers.contains("stop") {
        while calls.len() < 8 {
            let client = client.clone();
            calls.spawn(async move { client.method(WHO).call(&()).await });
        }
        let answer = calls.join_next().await.ok_or("no call is under way")???;
        if answers.insert(answer.clone()) {
            println!("{answer}");
        }
    }
    client.close().await;
    Ok(())
}
