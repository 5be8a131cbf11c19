//! What its servers cost a client, and what its publishers cost a subscriber: `peers COUNT`. The peers share a second process,
//! and each has the same work, whatever their number. `node bench/scenarios.mjs peers` measures that in Node.

use std::error::Error;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use weftnet::{
    ConnectOptions, Manager, ManagerOptions, PublishOptions, Publisher, RpcClient, RpcServer, ServeOptions, Service,
    SubscribeOptions, Subscriber, TopicFilter,
};

const ROUNDS: usize = 400;
const FREE_PORT: &str = "tcp://127.0.0.1:0";
const FAR_ENDS: &str = "far-ends";

async fn until(is_reached: impl Fn() -> bool) {
    while !is_reached() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Prints a line of servers and a line of publishers, and lives until its input ends.
async fn run_far_ends(manager: &Manager, count: usize) -> Result<(), Box<dyn Error>> {
    std::thread::spawn(|| std::process::exit(i32::from(std::io::stdin().read_to_end(&mut Vec::new()).is_err())));
    let (mut servers, mut publishers) = (Vec::new(), Vec::new());
    for index in 0..count {
        let service = Service::new().method("index", move |(): (), _| async move { Ok(index) });
        servers.push(RpcServer::listen(manager, FREE_PORT, service, ServeOptions::default()).await?);
        publishers.push(Publisher::listen(manager, FREE_PORT, PublishOptions::default()).await?);
    }
    println!("{}", servers.iter().map(|server| server.address().to_string()).collect::<Vec<_>>().join(" "));
    println!("{}", publishers.iter().map(|publisher| publisher.address().to_string()).collect::<Vec<_>>().join(" "));
    until(|| publishers.iter().all(|publisher| publisher.subscriber_count("news") > 0)).await;
    for _ in 0..ROUNDS {
        for publisher in &publishers {
            publisher.publish("news", &[0; 64][..]).await?;
        }
        tokio::task::yield_now().await;
    }
    std::future::pending().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let count: usize = std::env::args().nth(1).ok_or("give the number of peers")?.parse()?;
    let manager = Manager::new(ManagerOptions::default())?;
    if std::env::args().any(|word| word == FAR_ENDS) {
        return run_far_ends(&manager, count).await;
    }
    let mut command = Command::new(std::env::current_exe()?);
    let mut far = command.args([&count.to_string(), FAR_ENDS]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(far.stdout.take().ok_or("the peers have no output")?).lines();
    let mut next_line = || lines.next().ok_or("the peers have not started");
    let (servers, publishers) = (next_line()??, next_line()??);

    let client = RpcClient::connect_to_all(&manager, servers.split(' '), ConnectOptions::default()).await?;
    until(|| client.servers().len() == count).await;
    let start = Instant::now();
    for _ in 0..ROUNDS {
        try_join_all((0..count).map(|_| client.call::<usize>("index", &()))).await?;
    }
    println!("a client with {count} peers: {ROUNDS} calls for each in {} ms", start.elapsed().as_millis());

    let subscriber = Subscriber::connect_to_all(&manager, publishers.split(' '), ConnectOptions::default()).await?;
    let subscription = subscriber.subscribe([TopicFilter::Prefix("news".into())], SubscribeOptions::default()).await?;
    let start = Instant::now();
    let messages = subscription.take(ROUNDS * count).count().await;
    println!(
        "a subscriber with {count} peers: {} messages from each in {} ms",
        messages / count,
        start.elapsed().as_millis()
    );
    drop(far.stdin.take());
    far.wait()?;
    Ok(())
}
