//! A server that shows what becomes of values and errors in Rust.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weftnet::value::Array;
use weftnet::{ConnectOptions, ItemSender, Manager, RemoteError, RpcClient, RpcServer, ServeOptions, Service};

use crate::trees::{Number, Tree, tree_of};
use crate::{Outcome, announce};

#[derive(Serialize, Deserialize)]
struct Quota {
    used: u32,
    limits: Array<f32>,
}

fn tree(seed: u64) -> Result<Tree, RemoteError> {
    tree_of(seed, true).ok_or_else(|| RemoteError::new("the seed gives no tree"))
}

/// Adds a method for each type, which returns its request.
macro_rules! echoing {
    ($($name:literal: $type:ty),*) => {
        Service::new()$(.method($name, async |value: $type, _| Ok(value)))*
    };
}

fn passing_on(service: Service, next: RpcClient) -> Service {
    let reader = next.clone();
    service
        .method("relay", move |method: String, _| {
            let next = next.clone();
            async move { Ok(next.call::<()>(&method, &()).await?) }
        })
        .method("quota of", move |method: String, _| {
            let next = reader.clone();
            async move {
                let error = next.call::<()>(&method, &()).await.err();
                Ok(error
                    .as_ref()
                    .and_then(|error| error.remote())
                    .map(RemoteError::details::<Quota>)
                    .transpose()?
                    .flatten())
            }
        })
}

pub async fn serve(manager: &Manager, next: &[String]) -> Outcome {
    let mut service = echoing!("u8": u8, "i32": i32, "u64": u64, "u128": u128, "i128": i128, "f32": f32, "f64": f64,
        "number": Number, "string": String, "ids": BTreeMap<u64, u8>, "tree": Tree)
    .method("make", async |seed: u64, _| tree(seed))
    .method("matches", async |(seed, got): (u64, Tree), _| Ok(tree(seed)? == got))
    .stream("count", async |_held: Array<u8>, mut to: ItemSender<u32>, _| {
        for index in 0..100 {
            to.send(&index).await?;
        }
        Ok(())
    })
    .method("over quota", async |(): (), _| {
        let quota = Quota { used: 7, limits: vec![0.5].into() };
        Err::<(), _>(RemoteError::new("over quota").with_code("E_QUOTA").with_details(&quota))
    })
    .method("huge details", async |(): (), _| {
        Err::<(), _>(RemoteError::new("huge").with_details(&"x".repeat(1 << 20)))
    });
    if !next.is_empty() {
        service = passing_on(service, RpcClient::connect(manager, next, ConnectOptions::default()).await?);
    }
    let server = RpcServer::listen(manager, "127.0.0.1:0", service, ServeOptions::default()).await?;
    announce(server.addresses());
    std::future::pending().await
}
