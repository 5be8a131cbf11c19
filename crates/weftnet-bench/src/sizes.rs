//! One end of `bench/sizes.mjs`, in Rust. That file describes the arguments and the output.

use std::cell::RefCell;
use std::error::Error;
use std::process::exit;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::task::{JoinSet, LocalSet};
use weftnet::value::Array;
use weftnet::{ConnectionOptions, Delivery, Manager, Publisher, RpcClient, RpcServer, Service, Subscriber};

/// The warm-up and the measurement each last for so long, and for so many messages, at least.
const PHASE: Duration = Duration::from_millis(600);
const PHASE_MESSAGES: u32 = 8;

struct Meter {
    size: usize,
    began: Option<Instant>,
    count: u32,
    is_warm: bool,
}

impl Meter {
    fn count(&mut self, message: &[u8]) {
        assert!(message.len() == self.size && message.last() == Some(&1), "a message is wrong");
        let Some(taken) = self.began.map(|began| began.elapsed()) else { return self.began = Some(Instant::now()) };
        self.count += 1;
        if taken < PHASE || self.count < PHASE_MESSAGES {
            return;
        }
        if self.is_warm {
            println!("{}", f64::from(self.count) * self.size as f64 / taken.as_secs_f64());
            exit(0);
        }
        (self.began, self.count, self.is_warm) = (Some(Instant::now()), 0, true);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [style, role, size, count, address] = &words[..] else { return Err("see bench/sizes.mjs".into()) };
    let (size, address, manager) = (size.parse()?, address.as_str(), &Manager::new(Default::default())?);
    let count: usize = count.parse()?;
    let options = ConnectionOptions::default().max_message_size(usize::max(size, 64 << 20));
    let (mut meter, message) = (Meter { size, began: None, count: 0, is_warm: false }, || vec![1u8; size]);
    match (style.as_str(), role.as_str()) {
        ("plain", "listen") => {
            let listener = manager.listen(address, options).await?;
            println!("{}", listener.address());
            let connection = listener.accept().await?;
            while let Some(message) = connection.recv().await? {
                meter.count(&message.data);
            }
        }
        ("plain", _) => {
            let (connection, message) = (manager.connect(address, options).await?, message());
            while connection.send(&message).await.is_ok() {}
        }
        ("calls", "listen") => {
            let meter = Arc::new(Mutex::new(meter));
            let take = move |array: Array<u8>, _| {
                meter.lock().unwrap_or_else(PoisonError::into_inner).count(&array);
                async { Ok(()) }
            };
            let server = RpcServer::listen(manager, address, Service::new().method("take", take), options).await?;
            println!("{}", server.address());
            std::future::pending().await
        }
        ("calls", _) => {
            let client = Arc::new(RpcClient::connect(manager, address, options).await?);
            let array = Array::from(message());
            let keep_calling = |_| {
                let (client, array) = (client.clone(), array.clone());
                async move { while let Ok(()) = client.call("take", &array).await {} }
            };
            (0..count).map(keep_calling).collect::<JoinSet<_>>().join_next().await;
        }
        (_, "listen") => {
            let (publisher, message) = (Publisher::listen(manager, address, options).await?, message());
            let mut events = publisher.subscription_events();
            println!("{}", publisher.address());
            while publisher.subscriber_count("sizes") < count {
                events.recv().await?;
            }
            while publisher.subscriber_count("sizes") > 0 {
                publisher.publish("sizes", &message).await?;
            }
        }
        _ => {
            let (meter, readers) = (Rc::new(RefCell::new(meter)), LocalSet::new());
            for _ in 0..count {
                let subscriber = Subscriber::connect(manager, address, options.clone()).await?;
                let mut subscription = subscriber.subscribe(["sizes"], Default::default()).await?;
                let meter = meter.clone();
                readers.spawn_local(async move {
                    let _connected = subscriber;
                    while let Some(Delivery::Message(message)) = subscription.recv().await {
                        meter.borrow_mut().count(&message.data);
                    }
                });
            }
            readers.await;
        }
    }
    Ok(())
}
