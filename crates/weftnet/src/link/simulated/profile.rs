//! The kinds of fabric that can be simulated.

use crate::link::{Capabilities, MAX_GATHER};
use crate::seeded::Random;

#[derive(Clone, Debug)]
pub struct Profile {
    pub capabilities: Capabilities,
    /// A send completes when it has left, as on a socket. Otherwise it completes when the peer has taken it.
    pub completes_early: bool,
    /// For each rail, the most microseconds that a packet takes.
    pub delays: [usize; 3],
    /// Some registrations for a peer find no memory to lock.
    pub fails_registrations: bool,
}

const LIKE_TCP: Capabilities = Capabilities {
    max_message: usize::MAX,
    max_transfer: usize::MAX,
    max_gather: MAX_GATHER,
    max_inject: 128,
    send_depth: 256,
    receive_depth: 256,
    remote_data_bytes: 8,
    completes_injects: false,
    buffers_messages: true,
    receives_in_place: false,
    pins_memory: false,
    has_device_writes: false,
    has_remote_memory: false,
    keeps_keys: true,
    exposes_sends: false,
    orders_sends_after_writes: true,
    confirms_writes: false,
};

const LIKE_VERBS: Capabilities = Capabilities {
    max_message: 1 << 30,
    max_transfer: 1 << 30,
    remote_data_bytes: 4,
    completes_injects: true,
    buffers_messages: false,
    pins_memory: true,
    has_device_writes: true,
    has_remote_memory: true,
    ..LIKE_TCP
};

/// As on a fabric that routes each packet by itself.
const UNORDERED_WRITES: Capabilities =
    Capabilities { orders_sends_after_writes: false, confirms_writes: true, ..LIKE_VERBS };

/// It makes some writes in software.
const LIKE_EFA: Capabilities = Capabilities { has_device_writes: false, ..UNORDERED_WRITES };

const NO_INJECTS: Capabilities = Capabilities { max_inject: 0, ..LIKE_TCP };

const LIKE_A_RING: Capabilities = Capabilities { receives_in_place: true, max_inject: 1024, ..LIKE_TCP };

impl Profile {
    /// A link like tcp's that never fails, and delays nothing by more than 2 µs.
    pub fn quick() -> Self {
        Self { capabilities: LIKE_TCP, completes_early: true, delays: [2; 3], fails_registrations: false }
    }

    pub fn pick(random: &mut Random, is_raw: bool) -> Self {
        let ring = if is_raw { NO_INJECTS } else { LIKE_A_RING };
        let usual = random.pick(&[LIKE_TCP, LIKE_EFA, LIKE_VERBS, LIKE_VERBS, UNORDERED_WRITES, NO_INJECTS, ring]);
        let is_connectionless = random.one_in(5);
        let largest = random.pick(&[usual.max_message, usual.max_message, 40_000]);
        let capabilities = Capabilities {
            max_message: largest,
            max_transfer: largest,
            keeps_keys: !is_connectionless,
            exposes_sends: is_connectionless,
            max_gather: random.pick(&[usual.max_gather, 2]),
            send_depth: random.pick(&[usual.send_depth, 4]),
            receive_depth: random.pick(&[usual.receive_depth, usual.receive_depth, 4]),
            ..usual
        };
        Self {
            completes_early: capabilities.buffers_messages,
            delays: [(); 3].map(|()| random.pick(&[2, 50, 3000])),
            fails_registrations: capabilities.pins_memory && random.one_in(4),
            capabilities,
        }
    }
}
