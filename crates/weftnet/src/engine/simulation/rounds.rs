//! A writer that serves many connections in turn, as a publisher does. Each message that leaves alone costs it time.

use std::sync::Arc;
use std::time::Duration;

use crate::connection::{ConnectionId, Outgoing, Overflow, Packed, PagePolicy};
use crate::engine::polling::TICK;
use crate::engine::{Admission, Dial, Engine, ListenerEvent};
use crate::platform::Platform;
use crate::platform::simulated::{Clock, SimulatedPlatform};
use crate::seeded::Random;
use crate::transport::PollScope;
use crate::transport::simulated::{Network, Profile, Simulated, plan_listening, route_to};
use crate::{Buffers, ConnectionOptions, ManagerOptions, PoolSize};

/// What a message that leaves alone costs on tcp. With this many connections, a round of such messages outlasts the watchdog.
const LONE_SEND: Duration = Duration::from_micros(15);
const CONNECTIONS: usize = 200;
const PACKING: Duration = Duration::from_nanos(50);
const MESSAGE: &[u8] = &[7; 8];

struct Rounds {
    clock: Clock,
    platform: Arc<SimulatedPlatform>,
    background_policy: PagePolicy,
    writer: Engine,
    reader: Engine,
    outbound: Vec<ConnectionId>,
    inbound: Vec<ConnectionId>,
    rounds: u64,
    is_reader_frozen: bool,
}

impl Rounds {
    fn new(background_policy: PagePolicy, send_buffers: Buffers) -> Self {
        let (clock, mut random) = (Clock::new(), Random(1));
        let network = Network::new(Profile::quick(), 2, clock.clone(), random.fork());
        let network = Arc::new(network.into());
        let [(platform, mut writer), (_, mut reader)] = [0, 1].map(|host| {
            let platform = Arc::new(SimulatedPlatform::new(clock.clone(), random.fork()));
            let transport = Box::new(Simulated::new(Arc::clone(&network), host));
            let options = ManagerOptions::default().shared_send_buffers(PoolSize { count: 1024, size: 16_384 });
            (platform.clone(), Engine::new(options, transport, platform).unwrap())
        });
        let options = Arc::new(ConnectionOptions::default().send_buffers(send_buffers));
        let admission = Admission { max_connections: usize::MAX, asks_host: false };
        let (listener, _) = reader.listen(vec![plan_listening(0)], options.clone(), admission).unwrap();
        let dial = Dial { options, host: String::new(), rail: 0, rails: 1, joins: None, mesh: None };
        let (mut outbound, mut inbound) = (Vec::new(), Vec::new());
        for _ in 0..CONNECTIONS {
            let (_, mut outcome) = writer.dial(route_to(&network, 1, 0), &dial).unwrap();
            for _ in 0..20 {
                clock.advance_to(clock.now() + LONE_SEND);
                writer.poll(PagePolicy::Release, PollScope::All);
                reader.poll(PagePolicy::Release, PollScope::All);
                if let Ok(id) = outcome.try_recv().map(Result::unwrap) {
                    writer.finish_dialling(id, Vec::new());
                    outbound.push(id);
                }
            }
            let Some(ListenerEvent::Connection(id)) = reader.next_listener_event(listener) else { panic!("no caller") };
            inbound.push(id);
        }
        platform.wake();
        Self {
            clock,
            platform,
            background_policy,
            writer,
            reader,
            outbound,
            inbound,
            rounds: 0,
            is_reader_frozen: false,
        }
    }

    /// The writer's engine is polled only when its timer fires, as the writer's thread is busy.
    fn pass(&mut self, time: Duration) {
        self.clock.advance_to(self.clock.now() + time);
        if self.platform.take_wakeup() {
            self.writer.end_lease();
            self.writer.poll(self.background_policy, PollScope::All);
            if !self.writer.prepare_to_sleep() {
                self.platform.wake();
            }
            self.poll_reader();
        }
    }

    fn poll_reader(&mut self) {
        if !self.is_reader_frozen {
            self.reader.poll(PagePolicy::Release, PollScope::All);
        }
    }

    /// Sends one message on each connection, and returns how many left alone.
    fn go_round(&mut self) -> usize {
        self.rounds += 1;
        (0..self.outbound.len()).filter(|index| self.send(self.outbound[*index])).count()
    }

    fn send(&mut self, id: ConnectionId) -> bool {
        let page = self.writer.page_writer(id).unwrap().unwrap();
        let packed = page.pack(MESSAGE, 0, || true, || self.clock.now());
        let is_alone = !self.writer.connection(id).unwrap().is_corked();
        if packed != Packed::Corked {
            self.writer.take_lease();
        }
        match packed {
            Packed::No => {
                let parts = [MESSAGE.into()];
                let taken = self.writer.send(id, Outgoing::new(&parts, 0, Overflow::StageAll, None));
                assert_eq!(taken.unwrap(), Some(MESSAGE.len()));
            }
            Packed::Uncorked => self.writer.send_packed(id),
            Packed::Corked => {}
        }
        self.pass(if is_alone { LONE_SEND } else { PACKING });
        is_alone
    }

    fn rest(&mut self, time: Duration) {
        for _ in 0..time.as_micros() / 100 {
            self.pass(Duration::from_micros(100));
            self.poll_reader();
        }
    }

    fn has_everything_arrived(&mut self) -> bool {
        let now = self.clock.now();
        self.inbound
            .iter()
            .all(|id| self.reader.connection_mut(*id).unwrap().stats(now).messages_received == self.rounds)
    }
}

#[test]
fn a_writer_that_goes_round_many_connections_fills_their_pages() {
    for background_policy in [PagePolicy::SendOnly, PagePolicy::Release] {
        let mut rounds = Rounds::new(background_policy, Buffers::Default);
        let alone: usize = (0..1000).map(|_| rounds.go_round()).sum();
        assert_eq!(alone, 2 * CONNECTIONS, "only the first two rounds leave alone");
        rounds.rest(Duration::from_millis(3));
        assert!(rounds.has_everything_arrived());
    }
}

#[test]
fn after_a_pause_a_message_leaves_at_once() {
    // A poll gives a page of the shared pool back, so the next message has to open another.
    for send_buffers in [Buffers::Default, Buffers::Shared] {
        let mut rounds = Rounds::new(PagePolicy::Release, send_buffers);
        let id = rounds.outbound[0];
        (0..2).for_each(|_| _ = rounds.go_round());
        assert!(!rounds.send(id), "in the burst, the page is corked");
        rounds.writer.poll(PagePolicy::Release, PollScope::Data);
        rounds.clock.advance_to(rounds.clock.now() + Duration::from_micros(100));
        assert!(rounds.writer.connection(id).unwrap().is_corked());
        assert!(rounds.send(id), "{send_buffers:?}");
    }
}

#[test]
fn a_writer_that_goes_to_sleep_leaves_no_cork() {
    let mut rounds = Rounds::new(PagePolicy::SendOnly, Buffers::Default);
    (0..4).for_each(|_| _ = rounds.go_round());
    rounds.writer.poll(PagePolicy::Release, PollScope::Data);
    let corks = |Rounds { writer, outbound, .. }: &Rounds| {
        outbound.iter().filter(|id| writer.connection(**id).unwrap().is_corked()).count()
    };
    assert_eq!(corks(&rounds), CONNECTIONS);
    rounds.writer.end_round();
    assert_eq!(corks(&rounds), 0);
}

#[test]
fn a_poll_removes_the_cork_of_a_writer_that_has_one_connection() {
    let mut rounds = Rounds::new(PagePolicy::Release, Buffers::Default);
    let id = rounds.outbound[0];
    (0..4).for_each(|_| _ = rounds.send(id));
    assert!(!rounds.send(id), "in the burst, the page is corked");
    rounds.writer.poll(PagePolicy::Release, PollScope::Data);
    assert!(rounds.send(id));
}

#[test]
fn a_cork_that_outlasts_its_page_still_gets_a_poll() {
    let mut rounds = Rounds::new(PagePolicy::Release, Buffers::Shared);
    rounds.outbound.truncate(2);
    (0..4).for_each(|_| _ = rounds.go_round());
    rounds.writer.poll(PagePolicy::Release, PollScope::Data);
    rounds.clock.advance_to(rounds.clock.now() + TICK);
    rounds.writer.poll(PagePolicy::KeepFilling, PollScope::Data);
    assert!(rounds.writer.connection(rounds.outbound[0]).unwrap().is_corked());
    assert_eq!(rounds.writer.sends.longest_sleep(), Some(TICK));
}

#[test]
fn records_that_a_stalled_link_cannot_take_keep_no_cork() {
    let mut rounds = Rounds::new(PagePolicy::Release, Buffers::Default);
    rounds.outbound.truncate(2);
    rounds.is_reader_frozen = true;
    for _ in 0..500 {
        (0..3).for_each(|_| _ = rounds.go_round());
        rounds.writer.poll(PagePolicy::Release, PollScope::Data);
    }
    rounds.rest(Duration::from_millis(5));
    assert!(!rounds.writer.connection(rounds.outbound[0]).unwrap().is_corked());
    assert_eq!(rounds.writer.sends.longest_sleep(), None);
}
