//! Two peers, each a session and the program that uses it, and the rails between them.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::memory::Source;
use crate::protocol::fuzzing::{Ignore, terms};
use crate::protocol::record::{Record, RecordTotals, fragmented_charge};
use crate::protocol::{Delivery, Ending, Header, Hello, MAX_RAILS, MAX_TAG, Payload, Place, Session, Transmit};
use crate::rma::RemoteAddress;
use crate::seeded::Random;
use crate::{Error, ErrorKind};

pub const TIMEOUT: Duration = Duration::from_millis(400);
const STEP: Duration = Duration::from_millis(1);

pub type Message = (u64, Bytes);

pub struct Peer {
    pub session: Session<Bytes>,
    pub hello: Hello,
    pub unsent: VecDeque<Message>,
    pub sent: Vec<Message>,
    pub read: Vec<Message>,
    pub is_reading: bool,
    /// What it does once everything is sent.
    pub ends: bool,
    pub places: HashMap<u64, Vec<u8>>,
    /// What the last message begun still lacks.
    unsupplied: Bytes,
    open: [bool; MAX_RAILS],
}

enum Packet {
    Page(Box<Transmit<Bytes>>),
    Closed,
}

#[derive(Default)]
struct Rail {
    is_silent: bool,
    /// Towards each peer.
    packets: [VecDeque<(Instant, Packet)>; 2],
}

pub struct Pair {
    pub peers: [Peer; 2],
    pub random: Random,
    pub now: Instant,
    rails: Vec<Rail>,
}

fn random_hello(random: &mut Random, rails: usize) -> Hello {
    let (credits, page, window) =
        (random.pick(&[1, 2, 8]), random.pick(&[256, 300, 2048]), random.pick(&[1, 700, 5000, 1 << 20]));
    Hello {
        credits,
        max_page: page,
        window,
        max_message: 1 << 20,
        timeout: Some(TIMEOUT),
        ..crate::protocol::fuzzing::hello(rails as u8)
    }
}

pub fn random_messages(random: &mut Random, count: usize) -> VecDeque<Message> {
    let message = |_| {
        let longest = random.pick(&[1, 40, 40, 300, 3000]);
        let (len, first) = (random.below(longest), random.below(256));
        (
            random.pick(&[0, 0, 7, u32::MAX.into(), 1 << 32, MAX_TAG]),
            (first..first + len).map(|at| (at + at / 256) as u8).collect(),
        )
    };
    (0..count).map(message).collect()
}

impl Peer {
    fn send(&mut self, random: &mut Random) {
        let outbound = &mut self.session.outbound;
        if !self.unsupplied.is_empty() {
            return outbound.supply(self.unsupplied.take_front(1 + random.below(1500)));
        }
        let Some((tag, data)) = self.unsent.front().cloned() else { return };
        let record = Record { len: data.len(), tag };
        let is_record = record.size() <= outbound.max_payload() && !random.one_in(8);
        let charge = if is_record { record.size() as u64 } else { fragmented_charge(data.len()) };
        if !outbound.admits(charge) {
            if self.session.is_peer_stopped() {
                self.unsent.clear();
            }
            return self.session.set_blocked(charge);
        }
        self.sent.extend(self.unsent.pop_front());
        if is_record {
            let mut bytes = [&record.header()[..record.header_size()], &data].concat();
            bytes.resize(record.size(), 0);
            outbound.push_records(
                bytes.into(),
                RecordTotals { messages: 1, bytes: data.len() as u64, shortest: data.len(), longest: data.len() },
            );
        } else {
            outbound.begin(data.len(), tag, random.one_in(2));
            self.unsupplied = data;
        }
    }

    pub fn read_next(&mut self, now: Instant) -> bool {
        let Some(delivery) = self.session.inbox_mut().pop() else { return false };
        self.session.consume(delivery.charge(), now);
        match delivery {
            Delivery::Message { tag, data, .. } => self.read.push((tag, Bytes::copy_from_slice(&data))),
            Delivery::Placed { index, tag, .. } => self.read.push((tag, self.places.remove(&index).unwrap().into())),
            Delivery::Records(block) => {
                let mut offset = 0;
                while let Some(record) = Record::at(&block, offset) {
                    self.read.push((
                        record.tag,
                        Bytes::copy_from_slice(&block[offset + record.header_size()..][..record.len]),
                    ));
                    offset += record.size();
                }
            }
        }
        true
    }

    fn act(&mut self, random: &mut Random, now: Instant) {
        if self.is_reading && !random.one_in(3) {
            self.read_next(now);
        }
        if self.session.ending().is_some() {
            return;
        }
        if let Some(offer) = self.session.offer() {
            let is_placed = random.one_in(2);
            self.places.extend(is_placed.then(|| (offer.index, vec![0; offer.len])));
            let keys = [Some(RemoteAddress { address: 0, key: offer.index }); MAX_RAILS];
            self.session.answer_offer(if is_placed { Place::Written(keys.into()) } else { Place::Library });
        }
        if self.session.owes_end() {
            self.unsent.clear();
        }
        (0..random.below(4)).for_each(|_| self.send(random));
        if self.session.owes_end() || (self.ends && self.unsent.is_empty()) {
            self.session.outbound.end();
        }
    }

    fn take(&mut self, page: Transmit<Bytes>, now: Instant) {
        if let Some((to, data)) = &page.write {
            let place = self.places.get_mut(&to.key).expect("a write came for a place that was given back");
            place[to.address as usize..][..data.len()].copy_from_slice(data);
        }
        let bytes = [&page.head[..], &page.parts.concat()].concat();
        assert!(bytes.len() <= self.hello.max_page, "a page is larger than its buffer");
        let (header, body) = Header::decode(&bytes).unwrap();
        self.session.handle_page(page.rail, &header, Source::Borrowed(body.into()), now, &mut Ignore);
    }
}

impl Pair {
    pub fn new(mut random: Random, rails: usize) -> Self {
        let now = Instant::now();
        let hellos = [random_hello(&mut random, rails), random_hello(&mut random, 1)];
        let largest_operation = random.pick(&[1024, usize::MAX]);
        let peers = [0, 1].map(|side| {
            let (ours, theirs) = (&hellos[side], &hellos[1 - side]);
            let mut session = Session::new(ours, theirs, largest_operation, largest_operation);
            (0..rails).for_each(|rail| session.rails.add(rail, terms(theirs.credits, ours.credits), now));
            Peer {
                session,
                hello: ours.clone(),
                unsent: Default::default(),
                sent: Default::default(),
                read: Default::default(),
                is_reading: true,
                ends: false,
                places: Default::default(),
                unsupplied: Default::default(),
                open: [true; MAX_RAILS],
            }
        });
        Self { peers, random, now, rails: (0..rails).map(|_| Rail::default()).collect() }
    }

    /// From now on the rail drops everything, and tells nobody.
    pub fn silence(&mut self, rail: usize) {
        self.rails[rail] = Rail { is_silent: true, ..Rail::default() };
    }

    /// The rail breaks: some of what is in flight is lost, and each end hears of it in its own time.
    pub fn reset(&mut self, rail: usize) {
        for packets in &mut self.rails[rail].packets {
            packets.truncate(self.random.below(packets.len() + 1));
            packets.push_back((self.now + STEP * self.random.below(30) as u32, Packet::Closed));
        }
    }

    pub fn step(&mut self) {
        let is_quiet = self.rails.iter().all(|rail| rail.packets.iter().all(VecDeque::is_empty));
        self.now += STEP * if is_quiet { 5 } else { 1 };
        for (side, peer) in self.peers.iter_mut().enumerate() {
            for (id, rail) in self.rails.iter_mut().enumerate() {
                while rail.packets[side].front().is_some_and(|(due, _)| *due <= self.now) {
                    match rail.packets[side].pop_front() {
                        Some((_, Packet::Page(page))) if peer.open[id] && peer.session.rails.is_up(id) => {
                            peer.take(*page, self.now)
                        }
                        Some((_, Packet::Closed)) => {
                            peer.session.lose_rail(id, Error::new(ErrorKind::Reset, "reset"), self.now)
                        }
                        _ => {}
                    }
                }
            }
            if peer.session.next_timeout().is_some_and(|due| due <= self.now) {
                peer.session.handle_timeout(self.now);
            }
            peer.act(&mut self.random, self.now);
            let usable = !(1 << self.random.below(16)) as u8;
            while let Some(page) = peer.session.poll_transmit(usable, self.now) {
                let (rail, delay) = (&mut self.rails[page.rail], self.random.below(2 + 6 * page.rail));
                rail.packets[1 - side]
                    .extend((!rail.is_silent).then(|| (self.now + STEP * delay as u32, Packet::Page(Box::new(page)))));
            }
            for (id, rail) in self.rails.iter_mut().enumerate() {
                if (peer.session.ending().is_some() || !peer.session.rails.is_up(id))
                    && std::mem::take(&mut peer.open[id])
                    && !rail.is_silent
                {
                    // Closing with traffic unread can lose what was sent last.
                    let packets = &mut rail.packets[1 - side];
                    packets.truncate(self.random.below(packets.len() + 1));
                    packets.push_back((self.now, Packet::Closed));
                }
            }
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
        }
    }

    pub fn run_until(&mut self, is_reached: impl Fn(&Self) -> bool) {
        let limit = self.now + Duration::from_secs(120);
        while !is_reached(self) {
            assert!(self.now < limit, "it hangs");
            self.step();
        }
    }

    /// Runs to the end, reads what is left, and checks what must hold however it ended. Returns each peer's failure.
    pub fn finish(&mut self) -> [Option<ErrorKind>; 2] {
        self.run_until(|pair| pair.peers.iter().all(|peer| peer.session.ending().is_some()));
        self.peers.iter_mut().for_each(|peer| while peer.read_next(self.now) {});
        [0, 1].map(|side| {
            let (sender, receiver) = (&self.peers[side], &self.peers[1 - side]);
            assert!(sender.sent.starts_with(&receiver.read), "what arrived is not a prefix of what was sent");
            assert!(receiver.read.len() as u64 >= sender.session.outbound.acknowledged);
            let Some(Ending::Failed(error)) = sender.session.ending() else {
                assert_eq!((receiver.read.len(), sender.read.len()), (sender.sent.len(), receiver.sent.len()));
                return None;
            };
            assert_ne!(error.kind(), ErrorKind::Protocol, "{error}");
            Some(error.kind())
        })
    }
}
