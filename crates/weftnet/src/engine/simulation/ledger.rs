//! What every user has done, for its peer to be checked against.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::LazyLock;

use super::remote::{Exposure, Transfer};
use crate::memory::{JsMemory, Target};
use crate::protocol::{StreamId, Ticket};
use crate::seeded::Random;

/// Random bytes that are unlikely to be any others of the run.
pub fn pick_bytes(random: &mut Random, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = Random(0);
        (0..4 << 20).map(|_| random.below(256) as u8).collect()
    });
    &NOISE[random.below(NOISE.len() - len)..][..len]
}

/// A user's own memory, which it can look at or overwrite whatever the engine is doing with it.
pub struct UserMemory {
    memory: JsMemory,
    len: usize,
}

impl UserMemory {
    pub fn zeroed(len: usize) -> Self {
        Self { memory: JsMemory::zeroed(len.max(1)).unwrap(), len }
    }

    pub fn holding(bytes: &[u8]) -> Self {
        let memory = Self::zeroed(bytes.len());
        memory.target().write_at(0, bytes.into());
        memory
    }

    pub fn target(&self) -> Target {
        self.memory.target(0, self.len, None).unwrap()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.target().as_volatile().to_vec()
    }

    /// Its owner has it back, and uses it for something else.
    pub fn reuse(&self) {
        self.target().write_at(0, vec![0xee; self.len][..].into());
    }
}

#[derive(Clone, Copy)]
pub struct Message {
    pub bytes: &'static [u8],
    pub tag: u64,
}

/// One direction of one connection.
#[derive(Default)]
pub struct Direction {
    /// Every message that the engine has begun to take.
    pub sent: Vec<Message>,
    pub is_all_sent: bool,
    pub read: usize,
    /// The messages on streams that have neither arrived nor been cancelled. A message's tag is its ticket.
    pub on_streams: BTreeMap<Ticket, (StreamId, &'static [u8])>,
    pub read_on_streams: usize,
    /// What the sender's engine has said that the peer has.
    pub acknowledged: u64,
    /// Whether the sender's end closed gracefully, once it has closed.
    pub is_graceful: Option<bool>,
    /// The reader has said that it reads no more.
    pub is_unwanted: bool,
    /// What the sender has exposed and the reader has yet to use. `None` stands for an attempt that failed.
    pub exposures: VecDeque<Option<Rc<Exposure>>>,
    /// The sender's transfers whose notices it has yet to send, and those whose notices are on their way, by their messages' index.
    pub due_notices: VecDeque<Transfer>,
    pub notices: BTreeMap<usize, Transfer>,
}

pub type SharedDirection = Rc<RefCell<Direction>>;

/// By the sending host, the reading host, and the connection's number.
#[derive(Default)]
pub struct Ledger(BTreeMap<(usize, usize, usize), SharedDirection>);

impl Ledger {
    pub fn direction(&mut self, from: usize, to: usize, number: usize) -> SharedDirection {
        self.0.entry((from, to, number)).or_default().clone()
    }

    /// Call this when every user has finished.
    pub fn check(&self, is_fatal: bool) {
        for (name, direction) in &self.0 {
            let Direction { sent, read, on_streams, read_on_streams, acknowledged, is_graceful, .. } =
                &*direction.borrow();
            assert!(is_fatal || *is_graceful == Some(true), "{name:?} did not close gracefully");
            if *is_graceful == Some(true) {
                assert_eq!((*read, on_streams.len()), (sent.len(), 0), "{name:?} closed gracefully, and lost messages");
            }
            // A connection that fails before it is handed out has no reader.
            let has_reader = self.0[&(name.1, name.0, name.2)].borrow().is_graceful.is_some();
            assert!(
                !has_reader || *acknowledged <= (read + read_on_streams) as u64,
                "{name:?} lost messages that were acknowledged"
            );
        }
    }
}
