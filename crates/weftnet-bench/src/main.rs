//! `weftnet-bench each|many|endpoint serve|call rtt|paced|stream SIZE SECONDS PROVIDER HOST PORT`. `many` streams with
//! `send_many` and `recv_many`. `bench/run.mjs` says what each end prints.

mod endpoint;

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use weftnet::{Address, ConnectOptions, Connection, ListenOptions, Manager, ManagerOptions};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const LAST: u8 = 1;

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn usage_since(start: f64) -> Result<String> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()).ok_or("no VmHWM")?;
    Ok(format!(r#""cpuSeconds":{},"residentKiB":{peak}"#, cpu_seconds() - start))
}

async fn count_each(connection: &Connection, echoes: bool) -> Result<u64> {
    let mut count = 0;
    while let Some(message) = connection.recv().await?.filter(|message| message.data.first() != Some(&LAST)) {
        count += 1;
        if echoes {
            connection.send(&message.data).await?;
        }
    }
    Ok(count)
}

async fn count_many(connection: &Connection) -> Result<u64> {
    let mut count = 0;
    while let Some(batch) = connection.recv_many().await? {
        for (data, _) in batch.iter() {
            if data.first() == Some(&LAST) {
                return Ok(count);
            }
            count += 1;
        }
    }
    Err("the caller ended early".into())
}

fn manager() -> weftnet::Result<Manager> {
    Manager::new(ManagerOptions::default().runtime_has_io(true))
}

async fn serve(address: Address, echoes: bool, in_batches: bool) -> Result<()> {
    let listener = manager()?.listen(address, ListenOptions::default()).await?;
    println!("{}", listener.address().port());
    let connection = listener.accept().await?;
    let start = cpu_seconds();
    let count = if in_batches { count_many(&connection).await? } else { count_each(&connection, echoes).await? };
    println!("{{{}}}", usage_since(start)?);
    connection.send(count.to_le_bytes()).await?;
    Ok(connection.close().await?)
}

async fn finish(connection: &Connection, sent: usize) -> Result<()> {
    connection.send([LAST]).await?;
    let arrived = connection.recv().await?.ok_or("the server ended early")?.data;
    if arrived[..] == (sent as u64).to_le_bytes() { Ok(()) } else { Err("messages were lost".into()) }
}

/// Paced round trips are 1 to 3 ms apart: tokio rounds a sleep up to its next millisecond.
async fn measure_rtt(connection: &Connection, message: &[u8], time: Duration, is_paced: bool) -> Result<String> {
    let (mut samples, begun) = (Vec::new(), Instant::now());
    while begun.elapsed() < time {
        let start = Instant::now();
        connection.send(message).await?;
        connection.recv().await?;
        samples.push(start.elapsed());
        if is_paced {
            tokio::time::sleep(Duration::from_micros(500 + 1000 * (samples.len() as u64 % 2))).await;
        }
    }
    finish(connection, samples.len()).await?;
    Ok(rtt_figures(samples))
}

fn rtt_figures(mut samples: Vec<Duration>) -> String {
    samples.sort();
    let [p50, p99, p999] = [500, 990, 999].map(|share| samples[samples.len() * share / 1000].as_secs_f64() * 1e6);
    format!(r#""messages":{},"p50Us":{p50},"p99Us":{p99},"p999Us":{p999}"#, samples.len())
}

fn stream_figures(count: usize, start: Instant) -> String {
    format!(r#""messages":{count},"messagesPerSecond":{}"#, count as f64 / start.elapsed().as_secs_f64())
}

async fn measure_stream(connection: &Connection, message: &[u8], time: Duration, in_batches: bool) -> Result<String> {
    let (burst, mut count, start) = (vec![message; 65536usize.div_ceil(message.len())], 0, Instant::now());
    while start.elapsed() < time {
        if in_batches {
            connection.send_many(&burst, 0).await?;
        } else {
            for message in &burst {
                connection.send(message).await?;
            }
        }
        count += burst.len();
    }
    finish(connection, count).await?;
    Ok(stream_figures(count, start))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [style, role, test, size, seconds, provider, host, port] = &arguments[..] else {
        return Err("wrong arguments".into());
    };
    let address = Address::new(host, port.parse()?, Some(provider))?;
    let (message, time) = (vec![0; size.parse()?], Duration::try_from_secs_f64(seconds.parse()?)?);
    if style == "endpoint" {
        let (size, is_rtt) = (message.len(), test == "rtt");
        return if role == "serve" {
            endpoint::serve(&address, size, is_rtt)
        } else {
            endpoint::call(&address, size, is_rtt, time)
        };
    }
    let in_batches = style == "many" && test == "stream";
    if role == "serve" {
        return serve(address, test != "stream", in_batches).await;
    }
    let (connection, start) = (manager()?.connect(address, ConnectOptions::default()).await?, cpu_seconds());
    let result = match test.as_str() {
        "stream" => measure_stream(&connection, &message, time, in_batches).await?,
        _ => measure_rtt(&connection, &message, time, test == "paced").await?,
    };
    println!("{{{result},{}}}", usage_since(start)?);
    Ok(connection.close().await?)
}
