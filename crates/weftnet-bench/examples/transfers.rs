//! Times reads and writes of scattered blocks between two processes, through each way of calling them. `bench/transfers.mjs` does
//! the same work in Node. Usage: `transfers [tcp|shm]`.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use weftnet::{Access, Connection, Region, Token, TransferOptions, TransferRange};

const STORE_BYTES: usize = 256 << 20;
const BLOCKS: usize = 2000;
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(200);
const WAYS: [&str; 6] =
    ["read_many_zero_copy", "write_many_zero_copy", "read_many", "write_many", "read each", "write_zero_copy each"];

const IN_USE: &str = "the region is in use";

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn filled_region() -> Outcome<Region> {
    let mut region = Region::new(STORE_BYTES)?;
    region.get_mut().ok_or(IN_USE)?.fill(1);
    Ok(region)
}

async fn serve(scheme: &str) -> Outcome {
    let listener = weftnet::listen(format!("{scheme}://127.0.0.1:0")).await?;
    println!("{}", listener.address().port());
    let connection = listener.accept().await?;
    let exposure = connection.expose_region(filled_region()?, Access::ReadWrite)?;
    connection.send(exposure.token().to_bytes()).await?;
    connection.recv().await?;
    Ok(connection.close().await?)
}

struct Client {
    connection: Connection,
    token: Token,
    region: Region,
    plain: Vec<u8>,
}

impl Client {
    async fn call(&mut self, way: usize, ranges: &[TransferRange]) -> Outcome {
        let Self { connection, token, region, plain } = self;
        let (all, options) = (ranges.iter().copied(), TransferOptions::default);
        let at = |range: &TransferRange| options().remote_offset(range.remote_offset);
        match way {
            0 => connection.read_many_zero_copy(token, region, all, options()).await?,
            1 => connection.write_many_zero_copy(token, &region.slice(..).ok_or(IN_USE)?, all, options()).await?,
            2 => connection.read_many(token, plain, all, options()).await?,
            3 => connection.write_many(token, plain, all, options()).await?,
            4 => {
                let targets = plain.chunks_mut(ranges[0].len).zip(ranges);
                try_join_all(targets.map(|(target, range)| connection.read(token, target, at(range)))).await?;
            }
            _ => {
                let sources = all.map(|range| region.slice(range.local_offset..range.local_offset + range.len));
                let sources = sources.collect::<Option<Vec<_>>>().ok_or(IN_USE)?;
                let sources = sources.iter().zip(ranges);
                try_join_all(sources.map(|(source, range)| connection.write_zero_copy(token, source, at(range))))
                    .await?;
            }
        }
        Ok(())
    }

    /// The median blocks a second of each way. They take turns, so that drift hits them all.
    async fn time_all(&mut self, len: usize) -> Outcome<[f64; WAYS.len()]> {
        let place = |index: usize, step: usize| index * step % (STORE_BYTES / len) * len;
        let range =
            |index| TransferRange { remote_offset: place(index, 769) as u64, local_offset: place(index, 1543), len };
        let (ranges, mut rates) = (Vec::from_iter((0..BLOCKS).map(range)), WAYS.map(|_| Vec::new()));
        for _ in 0..ROUNDS {
            for (way, rates) in rates.iter_mut().enumerate() {
                let (start, mut blocks) = (Instant::now(), 0);
                while start.elapsed() < ROUND_TIME {
                    self.call(way, &ranges).await?;
                    blocks += BLOCKS;
                }
                rates.push(blocks as f64 / start.elapsed().as_secs_f64());
            }
        }
        Ok(rates.map(|mut rates| *rates.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
    }
}

async fn measure(scheme: &str) -> Outcome {
    let mut owner = Command::new(std::env::current_exe()?).args(["serve", scheme]).stdout(Stdio::piped()).spawn()?;
    let port = BufReader::new(owner.stdout.take().ok_or("no pipe")?).lines().next().ok_or("the owner has failed")??;
    let connection = weftnet::connect(format!("{scheme}://127.0.0.1:{port}")).await?;
    let token = Token::from_bytes(&connection.recv().await?.ok_or("the owner has left")?.data)?;
    let mut client = Client { connection, token, region: filled_region()?, plain: vec![1; STORE_BYTES] };
    println!("\n{scheme}: thousands of blocks a second, {BLOCKS} at a time");
    for len in [256, 4096, 32768] {
        let rates = client.time_all(len).await?;
        let cells = Vec::from_iter(WAYS.iter().zip(rates).map(|(way, rate)| format!("{way} {:.0}", rate / 1e3)));
        println!("{len} B: {}", cells.join(", "));
    }
    assert!(client.region[..] == client.plain, "a read gave wrong bytes");
    client.connection.close().await?;
    owner.wait()?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [role, scheme] if role == "serve" => serve(scheme).await,
        [] => measure("tcp").await.and(measure("shm").await),
        [scheme] => measure(scheme).await,
        _ => Err("usage: transfers [tcp|shm]".into()),
    }
}
