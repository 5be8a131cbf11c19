//! Two processes send to each other in every way, read in every way, and drop calls at random. Each checks what it got
//! against the other's account of what it sent.
#![allow(clippy::unwrap_used)]

mod common;

use std::process::Command;
use std::time::Duration;

use common::{free_port, pattern, region_of};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use weftnet::{Address, Buffers, Connection, ConnectionOptions, ErrorKind, Manager, ManagerOptions, PoolSize, Region};

const CALLS: u64 = 300;
/// The tag of the last message, which says for each call the fewest and the most messages that it may have sent.
const ACCOUNT: u64 = 1 << 50;
const LARGEST: usize = 400_000;
/// In the second process: the seed, and the addresses to dial.
const PEER: &str = "WEFTNET_MODEL_PEER";

struct Random(TestRng);

impl Random {
    fn new(seed: [u64; 4]) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, seed.map(u64::to_le_bytes).as_flattened()))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0.next_u64() as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn pool(&mut self) -> PoolSize {
        PoolSize { count: self.pick(&[1, 2, 3, 7, 33]), size: self.pick(&[1021, 4097, 30_011, 150_001]) }
    }

    fn buffers(&mut self) -> Buffers {
        let own = Buffers::Own(self.pool());
        self.pick(&[Buffers::Default, Buffers::Shared, own, own])
    }

    /// Runs a call to its end, or drops it after some turns of the executor or at a deadline.
    async fn run_or_drop<T>(&mut self, call: impl Future<Output = T>) -> Option<T> {
        let (choice, turns) = (self.below(4), self.below(4));
        let give_up = async {
            match choice {
                0 => {
                    for _ in 0..turns {
                        tokio::task::yield_now().await;
                    }
                }
                1 => tokio::time::sleep(Duration::from_millis(1)).await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            outcome = call => Some(outcome),
            () = give_up => None,
        }
    }
}

/// Both ends can work out what a message must hold.
fn message(seed: u64, call: u64, place: u8) -> Vec<u8> {
    let mut random = Random::new([seed, call, place.into(), 0]);
    let (least, spread) =
        random.pick(&[(0, 9), (0, 300), (0, 300), (0, 5000), (0, 70_000), (131_000, 200), (200_000, 200_000)]);
    pattern(least + random.below(spread), random.below(1 << 20))
}

async fn send_all(connection: &Connection, seed: u64, mut random: Random) {
    let mut account = Vec::new();
    for call in 0..CALLS {
        let data = message(seed, call, 0);
        let (count, outcome) = match random.below(5) {
            0 => match connection.try_send(&data, call).unwrap() {
                true => (1, Some(Ok(()))),
                false => (0, Some(Ok(()))),
            },
            1 => {
                let messages = [0, 1, 2].map(|place| message(seed, call, place));
                (3, random.run_or_drop(connection.send_many(&messages.each_ref().map(Vec::as_slice), call)).await)
            }
            2 => {
                let (region, header) = (region_of(&data), random.below(data.len().min(40) + 1));
                let cut = header + random.below(data.len() - header + 1);
                let parts = [region.slice(header..cut).unwrap(), region.slice(cut..).unwrap()];
                (1, random.run_or_drop(connection.send_zero_copy(&data[..header], &parts, call)).await)
            }
            _ => (1, random.run_or_drop(connection.send_tagged(&data, call)).await),
        };
        let is_sure = outcome.transpose().unwrap().is_some();
        account.extend([if is_sure { count } else { 0 }, count]);
        if random.below(20) == 0 {
            random.run_or_drop(connection.flush()).await.transpose().unwrap();
        }
    }
    connection.send_tagged(account, ACCOUNT).await.unwrap();
    connection.end().await.unwrap();
}

/// Everything up to the peer's end, with its tags.
async fn receive_all(connection: &Connection, mut random: Random) -> Vec<(Vec<u8>, u64)> {
    let (mut all, mut regions) = (Vec::new(), [500, LARGEST, LARGEST].map(|size| Region::new(size).unwrap()));
    // SAFETY: the peer is this same program.
    regions.iter().for_each(|region| unsafe { region.trust_peers() });
    loop {
        let outcome = match random.below(4) {
            0 => {
                let receive = async { connection.recv().await.unwrap().map(|got| vec![(got.data.to_vec(), got.tag)]) };
                random.run_or_drop(receive).await
            }
            1 => {
                let copy = |batch: weftnet::Batch| batch.iter().map(|(data, tag)| (data.to_vec(), tag)).collect();
                random.run_or_drop(async { connection.recv_many().await.unwrap().map(copy) }).await
            }
            _ => {
                let region = &mut regions[random.below(3)];
                let size = region.len();
                let outcome = random.run_or_drop(connection.recv_into(region)).await;
                assert_eq!(region.len(), size);
                match outcome.transpose() {
                    Err(error) if error.kind() == ErrorKind::MessageSize && size < LARGEST => None,
                    other => other.unwrap().map(|got| got.map(|(len, tag)| vec![(region[..len].to_vec(), tag)])),
                }
            }
        };
        match outcome {
            Some(Some(messages)) => all.extend(messages),
            Some(None) => return all,
            None => {}
        }
    }
}

fn check(seed: u64, mut received: Vec<(Vec<u8>, u64)>) {
    let (account, tag) = received.pop().unwrap();
    assert_eq!((tag, account.len() as u64), (ACCOUNT, 2 * CALLS), "seed {seed}");
    let mut received = received.into_iter().peekable();
    for (call, bounds) in (0..).zip(account.chunks(2)) {
        let mut count = 0;
        while let Some((data, _)) = received.next_if(|(_, tag)| *tag == call) {
            assert!(data == message(seed, call, count), "seed {seed}: message {count} of call {call} differs");
            count += 1;
        }
        assert!((bounds[0]..=bounds[1]).contains(&count), "seed {seed}: call {call} sent {bounds:?}, and {count} came");
    }
    assert_eq!(received.next().map(|(_, tag)| tag), None, "seed {seed}: a message is out of order");
}

fn settings(seed: u64, side: u64) -> (Manager, ConnectionOptions) {
    let mut random = Random::new([seed, side, 0, 1]);
    let manager = ManagerOptions::default()
        .shared_send_buffers(random.pool())
        .shared_receive_buffers(PoolSize { count: random.pick(&[9, 31]), ..random.pool() })
        .spin(Duration::from_micros(random.pick(&[0, 200])));
    let connection = ConnectionOptions::default()
        .send_buffers(random.buffers())
        .receive_buffers(random.buffers())
        .receive_window_bytes(random.pick(&[1001, 70_001, 4 << 20]))
        .keep_regions_open(random.pick(&[false, true]))
        .peer_timeout(Duration::from_secs(60));
    (Manager::new(manager).unwrap(), connection)
}

async fn exchange(connection: Connection, seed: u64, side: u64) {
    let send = send_all(&connection, seed, Random::new([seed, side, 0, 2]));
    let receive = receive_all(&connection, Random::new([seed, side, 0, 3]));
    let both = tokio::time::timeout(Duration::from_secs(300), async { tokio::join!(send, receive).1 });
    check(seed, both.await.map_err(|_| format!("seed {seed} hangs")).unwrap());
    connection.closed().await.unwrap();
}

#[tokio::test]
async fn every_message_arrives_once_and_in_order() {
    if let Ok(orders) = std::env::var(PEER) {
        let (seed, addresses) = orders.split_once(' ').unwrap();
        let (seed, addresses): (_, Vec<Address>) =
            (seed.parse().unwrap(), addresses.split(' ').map(|address| address.parse().unwrap()).collect());
        let (manager, options) = settings(seed, 1);
        return exchange(manager.connect(&addresses[..], options).await.unwrap(), seed, 1).await;
    }
    for seed in common::seeds() {
        let (manager, options) = settings(seed, 0);
        let rails: Vec<_> = (0..=seed as usize % 2).map(free_port).collect();
        let listener = manager.listen(&rails[..], options).await.unwrap();
        let addresses = listener.addresses().iter().map(|at| format!(" {at}"));
        let mut peer = Command::new(std::env::current_exe().unwrap());
        peer.env(PEER, format!("{seed}{}", addresses.collect::<String>()));
        let peer = tokio::task::spawn_blocking(move || {
            let output = peer.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        });
        let serve = async {
            exchange(listener.accept().await.unwrap(), seed, 0).await;
            Ok(())
        };
        tokio::try_join!(serve, peer).unwrap();
    }
}
