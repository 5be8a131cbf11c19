//! What one run is made of.

use std::time::Duration;

use crate::link::simulated::Profile;
use crate::protocol::Pattern;
use crate::seeded::Random;
use crate::{Buffers, ConnectionOptions, ManagerOptions, PoolSize, Protocol, TlsOptions};

/// Between two hosts.
pub const MOST_CONNECTIONS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Host 1 opens this many connections to host 0.
    Client(usize),
    /// The same, with one raw connection.
    Raw,
    /// This many hosts, each of which dials every other.
    Mesh(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub after: Duration,
    pub rail: usize,
    pub is_silent: bool,
}

#[derive(Debug)]
pub struct Scenario {
    pub shape: Shape,
    pub profile: Profile,
    pub rails: usize,
    /// Every connection has this rail from its start, and only a run that is fatal or resumes breaks it.
    pub sound_rail: usize,
    /// Connections outlive their last rail, so any rail may break.
    pub resumes: bool,
    /// The latest comes first.
    pub faults: Vec<Fault>,
    /// Every rail may break, and users may destroy their connections.
    pub is_fatal: bool,
    pub options: Vec<(ManagerOptions, ConnectionOptions)>,
    pub largest_message: usize,
    /// Users send on streams, as calls and topics do.
    pub has_streams: bool,
    /// How much memory each user exposes to its peer, in pieces.
    pub exposures: usize,
}

impl Scenario {
    pub fn pick(random: &mut Random) -> Self {
        let shapes =
            [Shape::Client(1), Shape::Client(1), Shape::Client(1), Shape::Client(MOST_CONNECTIONS), Shape::Raw];
        let shape = if random.one_in(6) { Shape::Mesh(2 + random.below(2)) } else { random.pick(&shapes) };
        let profile = Profile::pick(random, shape == Shape::Raw);
        let rails = if shape == Shape::Raw { 1 } else { 1 + random.below(3) };
        let (sound_rail, is_fatal) = (random.below(rails), matches!(shape, Shape::Client(_)) && random.one_in(5));

        let resumes = shape != Shape::Raw && random.one_in(3);

        let mut faults = Vec::new();
        for _ in 0..random.below(6) {
            let longest = random.pick(&[300, 20_000, 100_000, 2_000_000]);
            faults.push(Fault {
                after: random.micros(longest),
                rail: random.below(rails),
                is_silent: random.one_in(3),
            });
        }
        faults.retain(|fault| is_fatal || resumes || fault.rail != sound_rail);
        if let Some(&first) = faults.first().filter(|_| resumes) {
            // An outage, and more of them while the connection is coming back.
            for delay in [Duration::ZERO, random.micros(3000), random.micros(30_000)] {
                faults.extend((0..rails).map(|rail| Fault { rail, after: first.after + delay, ..first }));
            }
        }
        faults.sort_by_key(|fault| std::cmp::Reverse(fault.after));

        // Heartbeats would make up for a missed wake-up, so most runs that can do without them do.
        let has_heartbeats = faults.iter().any(|fault| fault.is_silent) || (shape != Shape::Raw && random.one_in(5));
        let mut common = ConnectionOptions::default().peer_timeout(Duration::from_secs(has_heartbeats.into()));
        if shape != Shape::Raw && random.one_in(3) {
            common = common.secret("shared");
            if random.one_in(2) {
                common = common.tls(TlsOptions::from_secret());
            }
        }
        if resumes {
            common = common.resume_timeout(Duration::from_secs(20));
        }
        let largest_message = random.pick(&[3000, 300_000, 300_000]);
        let has_streams = matches!(shape, Shape::Client(_)) && random.one_in(3);
        if has_streams {
            common = common.pattern(Pattern::Calls);
        }
        let exposures = if shape == Shape::Raw { 0 } else { random.below(4) };
        let mut scenario = Self {
            shape,
            profile,
            rails,
            sound_rail,
            resumes,
            faults,
            is_fatal,
            options: Vec::new(),
            largest_message,
            has_streams,
            exposures,
        };
        scenario.options = (0..scenario.hosts()).map(|_| scenario.pick_options(random, common.clone())).collect();
        scenario
    }

    pub fn hosts(&self) -> usize {
        if let Shape::Mesh(hosts) = self.shape { hosts } else { 2 }
    }

    pub fn is_mesh(&self) -> bool {
        matches!(self.shape, Shape::Mesh(_))
    }

    /// For each connection that a host dials, the peer and the connection's number between the two.
    pub fn dials_of(&self, host: usize) -> Vec<(usize, usize)> {
        match self.shape {
            Shape::Client(connections) if host == 1 => (0..connections).map(|number| (0, number)).collect(),
            Shape::Raw if host == 1 => vec![(0, 0)],
            Shape::Mesh(hosts) => (0..hosts).filter(|peer| *peer != host).map(|peer| (peer, 0)).collect(),
            Shape::Client(_) | Shape::Raw => Vec::new(),
        }
    }

    fn pick_options(&self, random: &mut Random, common: ConnectionOptions) -> (ManagerOptions, ConnectionOptions) {
        let sizes = if self.largest_message > 3000 { [3001, 16_384, 70_000] } else { [64, 333, 4096] };
        let mut pool = || PoolSize { count: random.pick(&[1, 2, 5, 16]), size: random.pick(&sizes) };
        let manager = ManagerOptions::default().shared_send_buffers(pool()).shared_receive_buffers(pool());
        let (own_send, own_receive) = (Buffers::Own(pool()), Buffers::Own(pool()));
        let send = random.pick(&[Buffers::Default, own_send, own_send, Buffers::Shared]);
        let receive = random.pick(&[Buffers::Default, own_receive, own_receive, Buffers::Shared]);
        let connection = common.send_buffers(send).receive_window_bytes(random.pick(&[1, 5000, 200_000, 4 << 20]));
        if self.shape == Shape::Raw {
            let for_any_message = PoolSize { count: random.pick(&[1, 8]), size: self.largest_message };
            return (manager, connection.protocol(Protocol::Raw).receive_buffers(Buffers::Own(for_any_message)));
        }
        (manager, connection.receive_buffers(receive))
    }
}
