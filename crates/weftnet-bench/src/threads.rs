//! `weftnet-threads PROVIDER SIZE SECONDS`: the messages a second of one thread, and then of two threads, on one manager.
//!
//! Each thread has both ends of its own connection, so two threads need only two cores. On tcp the connections are encrypted.

use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::Builder;
use weftnet::{Address, Connection, ConnectionOptions, Manager, ManagerOptions, TlsOptions};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const WARM_UP: Duration = Duration::from_millis(200);
/// A thread sends so much, and then reads it.
const BURST_BYTES: usize = 256 << 10;

async fn open_pair(manager: &Manager, provider: &str) -> Result<(Connection, Connection)> {
    let plain = ConnectionOptions::default();
    let options = if provider == "shm" { plain } else { plain.secret("bench").tls(TlsOptions::from_secret()) };
    let listener = manager.listen(Address::new("127.0.0.1", 0, Some(provider))?, options.clone()).await?;
    Ok((manager.connect(listener.address(), options).await?, listener.accept().await?))
}

/// Returns the messages a second.
async fn stream((sender, receiver): &(Connection, Connection), message: &[u8], time: Duration) -> Result<f64> {
    let (burst, mut count, start) = (BURST_BYTES.div_ceil(message.len()), 0, Instant::now());
    while start.elapsed() < time {
        for _ in 0..burst {
            sender.send(message).await?;
        }
        for _ in 0..burst {
            receiver
                .recv()
                .await?
                .filter(|received| received.data.len() == message.len())
                .ok_or("a message is wrong")?;
        }
        count += burst;
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

fn measure(threads: usize, provider: &str, message: &[u8], time: Duration) -> Result<f64> {
    let manager = Manager::new(ManagerOptions::default())?;
    let work = || {
        Builder::new_current_thread().enable_all().build()?.block_on(async {
            let pair = open_pair(&manager, provider).await?;
            stream(&pair, message, WARM_UP).await?;
            stream(&pair, message, time).await
        })
    };
    thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        running.into_iter().map(|thread| thread.join().map_err(|_| "a thread has panicked")?).sum()
    })
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [provider, size, seconds] = &arguments[..] else { return Err("wrong arguments".into()) };
    let (message, time) = (vec![0; size.parse()?], Duration::try_from_secs_f64(seconds.parse()?)?);
    let (one, two) = (measure(1, provider, &message, time)?, measure(2, provider, &message, time)?);
    println!(r#"{{"oneThread":{one},"twoThreads":{two},"gain":{}}}"#, two / one);
    Ok(())
}
