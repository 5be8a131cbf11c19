//! A writer that serves many connections in turn, as a publisher does. Each message that leaves alone costs it time.

use std::sync::Arc;
use std::time::Duration;

use super::machine::Machine;
use crate::connection::{Outgoing, Overflow, Quickly, SharedConnection};
use crate::control::{CallerLimits, Dial, ListenerEvent};
use crate::link::PollScope;
use crate::link::simulated::{Network, Profile, plan_listening, route_to};
use crate::platform::Platform;
use crate::platform::simulated::Clock;
use crate::progress::{PagePolicy, TICK};
use crate::seeded::Random;
use crate::{Buffers, ConnectionOptions, ManagerOptions, PoolSize};

/// What a message that leaves alone costs on tcp. With this many connections, a round of such messages outlasts the watchdog.
const LONE_SEND: Duration = Duration::from_micros(15);
const CONNECTIONS: usize = 200;
const PACKING: Duration = Duration::from_nanos(50);
const MESSAGE: &[u8] = &[7; 8];

struct Rounds {
    clock: Clock,
    background_policy: PagePolicy,
    writer: Machine,
    reader: Machine,
    outbound: Vec<Arc<SharedConnection>>,
    inbound: Vec<Arc<SharedConnection>>,
    rounds: u64,
    is_reader_frozen: bool,
}

impl Rounds {
    fn new(background_policy: PagePolicy, send_buffers: Buffers) -> Self {
        let (clock, mut random) = (Clock::new(), Random(1));
        let network = Network::new(Profile::quick(), 2, clock.clone(), random.fork());
        let network = Arc::new(network.into());
        let options = ManagerOptions::default().shared_send_buffers(PoolSize { count: 1024, size: 16_384 });
        let [writer, reader] = [0, 1].map(|host| Machine::new(&network, host, options.clone(), random.fork()));
        let [dialling, listening] = [&writer, &reader].map(|machine| &machine.engine.control);
        let options = Arc::new(ConnectionOptions::default().send_buffers(send_buffers));
        let limits = CallerLimits { max_connections: usize::MAX, asks_host: false };
        let (listener, _) = listening
            .with(|control| control.listen(vec![plan_listening(0)], options.clone(), limits))
            .flatten()
            .unwrap();
        let dial = Dial { options, host: String::new(), rail: 0, rails: 1, joins: None, mesh: None };
        let (mut outbound, mut inbound) = (Vec::new(), Vec::new());
        for _ in 0..CONNECTIONS {
            let (_, mut outcome) =
                dialling.with(|control| control.dial(route_to(&network, 1, 0), &dial)).flatten().unwrap();
            for _ in 0..20 {
                clock.advance_to(clock.now() + LONE_SEND);
                writer.poller().poll(PagePolicy::Release, PollScope::All);
                reader.poller().poll(PagePolicy::Release, PollScope::All);
                if let Ok(id) = outcome.try_recv().map(Result::unwrap) {
                    dialling.with(|control| control.finish_dialling(id, Vec::new())).unwrap();
                    outbound.push(dialling.connection(id).unwrap());
                }
            }
            let Some(ListenerEvent::Connection(id)) =
                listening.with(|control| control.listeners.next_event(listener)).unwrap()
            else {
                panic!("no caller")
            };
            inbound.push(listening.connection(id).unwrap());
        }
        writer.platform.wake();
        Self { clock, background_policy, writer, reader, outbound, inbound, rounds: 0, is_reader_frozen: false }
    }

    /// The writer's poller runs only when its timer fires, as the writer's thread is busy.
    fn pass(&mut self, time: Duration) {
        self.clock.advance_to(self.clock.now() + time);
        if self.writer.platform.take_wakeup() {
            self.writer.stand_in(self.background_policy);
            self.poll_reader();
        }
    }

    fn poll_reader(&mut self) {
        if !self.is_reader_frozen {
            self.reader.poller().poll(PagePolicy::Release, PollScope::All);
        }
    }

    /// Sends one message on each connection, and returns how many left alone.
    fn go_round(&mut self) -> usize {
        self.rounds += 1;
        self.outbound.clone().iter().filter(|connection| self.send(connection)).count()
    }

    fn send(&mut self, connection: &SharedConnection) -> bool {
        let outcome = connection.send_quickly(MESSAGE, 0, || true);
        let is_alone = outcome == Quickly::Sent || (outcome == Quickly::Refused && !connection.lock().is_corked());
        if outcome == Quickly::Refused {
            let taken = connection.send(Outgoing::new(&[MESSAGE.into()], 0, Overflow::StageAll, None));
            assert_eq!(taken.unwrap(), Some(MESSAGE.len()));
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

    fn has_everything_arrived(&self) -> bool {
        self.inbound.iter().all(|connection| connection.stats().messages_received == self.rounds)
    }

    /// When the writer's background thread would wake, if the writer went to sleep now in mid-burst.
    fn sleep_in_mid_burst(&self) -> Duration {
        self.writer.poller().pause(PagePolicy::KeepFilling);
        self.writer.platform.next_wakeup().map_or(Duration::MAX, |due| due - self.clock.now())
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
        let connection = rounds.outbound[0].clone();
        (0..2).for_each(|_| _ = rounds.go_round());
        assert!(!rounds.send(&connection), "in the burst, the page is corked");
        rounds.writer.poller().poll(PagePolicy::Release, PollScope::Data);
        rounds.clock.advance_to(rounds.clock.now() + Duration::from_micros(100));
        assert!(connection.lock().is_corked());
        assert!(rounds.send(&connection), "{send_buffers:?}");
    }
}

#[test]
fn a_writer_that_goes_to_sleep_leaves_no_cork() {
    let mut rounds = Rounds::new(PagePolicy::SendOnly, Buffers::Default);
    (0..4).for_each(|_| _ = rounds.go_round());
    rounds.writer.poller().poll(PagePolicy::Release, PollScope::Data);
    let corks =
        |Rounds { outbound, .. }: &Rounds| outbound.iter().filter(|connection| connection.lock().is_corked()).count();
    assert_eq!(corks(&rounds), CONNECTIONS);
    rounds.writer.poller().pause(PagePolicy::Release);
    assert_eq!(corks(&rounds), 0);
}

#[test]
fn a_poll_removes_the_cork_of_a_writer_that_has_one_connection() {
    let mut rounds = Rounds::new(PagePolicy::Release, Buffers::Default);
    let connection = rounds.outbound[0].clone();
    (0..4).for_each(|_| _ = rounds.send(&connection));
    assert!(!rounds.send(&connection), "in the burst, the page is corked");
    rounds.writer.poller().poll(PagePolicy::Release, PollScope::Data);
    assert!(rounds.send(&connection));
}

#[test]
fn a_cork_that_outlasts_its_page_still_gets_a_poll() {
    let mut rounds = Rounds::new(PagePolicy::Release, Buffers::Shared);
    rounds.outbound.truncate(2);
    (0..4).for_each(|_| _ = rounds.go_round());
    rounds.writer.poller().poll(PagePolicy::Release, PollScope::Data);
    rounds.clock.advance_to(rounds.clock.now() + TICK);
    rounds.writer.poller().poll(PagePolicy::KeepFilling, PollScope::Data);
    assert!(rounds.outbound[0].lock().is_corked());
    assert_eq!(rounds.sleep_in_mid_burst(), TICK);
}

#[test]
fn records_that_a_stalled_link_cannot_take_keep_no_cork() {
    let mut rounds = Rounds::new(PagePolicy::Release, Buffers::Default);
    rounds.outbound.truncate(2);
    rounds.is_reader_frozen = true;
    for _ in 0..500 {
        (0..3).for_each(|_| _ = rounds.go_round());
        rounds.writer.poller().poll(PagePolicy::Release, PollScope::Data);
    }
    rounds.rest(Duration::from_millis(5));
    assert!(!rounds.outbound[0].lock().is_corked());
    assert!(rounds.sleep_in_mid_burst() > 100 * TICK);
}
