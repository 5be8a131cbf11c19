//! One engine with its two threads: the users', which polls while it is busy, and the background thread. They follow the
//! rules of `driver/`, one step at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dialler::Dialler;
use super::ledger::Ledger;
use super::scenario::{Scenario, Shape};
use super::user::{Handle, User};
use crate::connection::{ConnectionId, PagePolicy};
use crate::engine::{Admission, Dial, Engine, ListenerEvent, ListenerId};
use crate::platform::simulated::SimulatedPlatform;
use crate::platform::{Platform, Sleeper};
use crate::seeded::{Random, cover};
use crate::transport::PollScope;
use crate::transport::simulated::{SharedNetwork, Simulated, plan_listening};

pub struct Host {
    index: usize,
    engine: Engine,
    platform: Arc<SimulatedPlatform>,
    network: SharedNetwork,
    random: Random,
    listener: ListenerId,
    diallers: Vec<Dialler>,
    users: BTreeMap<ConnectionId, User>,
    /// As in Node, where only the users' thread may change an open page, or as in Rust.
    background_policy: PagePolicy,
    /// The users' event loop sleeps on the transport, and whether that has woken it.
    users_watch: bool,
    are_users_woken: bool,
    /// When each thread next runs, if it has been woken.
    background_due: Option<Instant>,
    users_due: Option<Instant>,
}

impl Host {
    pub fn new(index: usize, scenario: &Scenario, network: &SharedNetwork, mut random: Random) -> Self {
        let platform = Arc::new(SimulatedPlatform::new(network.lock().clock.clone(), random.fork()));
        let (manager, options) = scenario.options[index].clone();
        let mut engine =
            Engine::new(manager, Box::new(Simulated::new(network.clone(), index)), platform.clone()).unwrap();
        // The metadata says who an end is.
        let options_for = |number: usize| Arc::new(options.clone().metadata([index as u8, number as u8]));
        let admission =
            Admission { max_connections: usize::MAX, asks_host: scenario.shape != Shape::Raw && random.one_in(4) };
        let plans = (0..scenario.rails).map(plan_listening).collect();
        let (listener, addresses) = engine.listen(plans, options_for(0), admission).unwrap();
        let mesh = scenario.is_mesh().then_some(listener);
        if scenario.is_mesh() {
            engine.join_mesh(listener, &addresses[0]).unwrap();
        }
        let diallers = scenario.dials_of(index).into_iter().map(|(peer, number)| {
            let dial = Dial {
                options: options_for(number),
                host: String::new(),
                rail: 0,
                rails: scenario.rails,
                joins: None,
                mesh,
            };
            let latest = random.pick(&[10, 5000]);
            Dialler::new(network.clone(), (peer, number), dial, platform.now() + random.micros(latest))
        });
        let diallers = diallers.collect();
        let background_policy = random.pick(&[PagePolicy::SendOnly, PagePolicy::Release]);
        platform.wake();
        Self {
            index,
            engine,
            platform,
            network: network.clone(),
            listener,
            diallers,
            users: BTreeMap::new(),
            background_policy,
            users_watch: !random.one_in(3),
            are_users_woken: false,
            background_due: None,
            users_due: None,
            random,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.diallers.iter().all(|dialler| dialler.is_open() && dialler.is_finished())
            && self.users.values().all(User::is_finished)
    }

    pub fn connections_handed_out(&self) -> usize {
        self.users.len()
    }

    /// Wakes the threads that have something to do. Returns when anything next happens here.
    pub fn schedule(&mut self, scenario: &Scenario, may_end: bool) -> Option<Instant> {
        let now = self.platform.now();
        let traffic = |sleeper| self.network.lock().next_wakeup(self.index, sleeper);
        let wakeup = self.platform.next_wakeup().into_iter().chain(traffic(Sleeper::Background)).min();
        let users_wakeup = traffic(Sleeper::Host).filter(|_| self.users_watch);
        if self.users_due.is_none() && users_wakeup.is_some_and(|due| due <= now) {
            self.are_users_woken = true;
            self.wake_users();
        }
        if self.background_due.is_none() && wakeup.is_some_and(|due| due <= now) {
            self.background_due = Some(now + self.random.micros(30));
        }
        if self.users_due.is_none() && self.users.values().any(|user| user.can_act(scenario, may_end)) {
            self.wake_users();
        }
        self.diallers.iter_mut().for_each(|dialler| dialler.watch(&self.engine));
        let dials = self.diallers.iter().filter_map(|dialler| dialler.next_due(now));
        dials.chain(self.background_due.or(wakeup)).chain(self.users_due.or(users_wakeup)).min()
    }

    /// Now and then their thread is busy with something else.
    fn wake_users(&mut self) {
        let longest = if self.random.one_in(12) { 20_000 } else { 40 };
        self.users_due.get_or_insert(self.platform.now() + self.random.micros(longest));
    }

    /// Runs what is due.
    pub fn run(&mut self, scenario: &Scenario, ledger: &mut Ledger, may_end: bool) {
        let now = self.platform.now();
        for index in 0..self.diallers.len() {
            let dialler = &mut self.diallers[index];
            if dialler.next_due(now).is_some_and(|due| due <= now) {
                let opened = dialler.advance(&mut self.engine, scenario, &mut self.random);
                let (peer, number) = (dialler.peer, dialler.number);
                self.platform.wake();
                // A mesh's connections come as its listener's events.
                if let Some(id) = opened.filter(|_| !scenario.is_mesh()) {
                    self.add_user(id, peer, number, scenario, ledger);
                }
            }
        }
        if self.background_due.is_some_and(|due| due <= now) {
            self.background_due = None;
            self.run_background_thread();
        }
        if self.users_due.is_some_and(|due| due <= now) {
            self.users_due = None;
            self.run_users(scenario, ledger, may_end);
        }
    }

    fn run_background_thread(&mut self) {
        let was_woken = self.platform.take_wakeup();
        if self.engine.is_leased() {
            if !was_woken {
                return;
            }
            cover("the watchdog takes over");
        }
        self.engine.end_lease();
        if self.random.one_in(40) {
            for id in self.engine.survey_idle() {
                cover("a connection is trimmed");
                self.engine.trim(id, self.background_policy);
            }
        }
        self.engine.poll(self.background_policy, PollScope::All);
        if self.engine.has_notices() {
            self.wake_users();
        }
        let may_sleep = self.engine.prepare_to_sleep();
        if !may_sleep {
            self.platform.wake();
        }
    }

    fn run_users(&mut self, scenario: &Scenario, ledger: &mut Ledger, may_end: bool) {
        self.engine.take_lease();
        if self.are_users_woken {
            cover("traffic wakes the users");
            self.are_users_woken = false;
            self.engine.poll_when_woken();
        } else {
            self.engine.start_spinning();
            self.engine.poll(PagePolicy::Release, PollScope::Data);
        }
        self.act(scenario, ledger, may_end);
        match self.random.below(8) {
            0..4 => self.users_due = Some(self.platform.now() + Duration::from_micros(5)),
            4..7 => self.pause(),
            // The thread blocks, and leaves the engine to the watchdog.
            _ => {}
        }
    }

    fn act(&mut self, scenario: &Scenario, ledger: &mut Ledger, may_end: bool) {
        self.take_listener_events(scenario, ledger);
        while let Some((id, notices)) = self.engine.take_notices() {
            self.users.get_mut(&id).unwrap().handle_notices(&self.engine, id, notices);
        }
        for (&id, user) in &mut self.users {
            let is_raw = scenario.shape == Shape::Raw;
            let mut handle = Handle { engine: &mut self.engine, id, random: &mut self.random, scenario, is_raw };
            for _ in 0..handle.random.pick(&[1, 5, 30]) {
                if !user.is_finished() {
                    user.act(&mut handle, may_end);
                }
            }
        }
    }

    fn pause(&mut self) {
        self.engine.poll(PagePolicy::Release, PollScope::Data);
        self.engine.end_round();
        self.engine.pause(self.users_watch);
        let may_sleep = self.engine.prepare_to_sleep();
        if !may_sleep {
            self.platform.wake();
        }
        if self.engine.has_notices() {
            self.wake_users();
        }
    }

    fn take_listener_events(&mut self, scenario: &Scenario, ledger: &mut Ledger) {
        while let Some(listener) = self.engine.take_listener_with_events() {
            while let Some(event) = self.engine.next_listener_event(listener) {
                match event {
                    ListenerEvent::Caller { link, .. } => {
                        cover("a caller is admitted by its host");
                        self.engine.decide(link, true);
                    }
                    ListenerEvent::Connection(id) => {
                        let (peer, number) = match self.engine.connection(id).unwrap().description().peer_metadata[..] {
                            [peer, number] => (peer.into(), number.into()),
                            _ => (1, 0),
                        };
                        self.add_user(id, peer, number, scenario, ledger);
                    }
                    ListenerEvent::Rejected(error) => {
                        assert!(
                            scenario.is_fatal || scenario.resumes || scenario.rails > 1,
                            "a caller was rejected: {error}"
                        )
                    }
                    ListenerEvent::Closed => self.engine.release_listener(listener),
                }
            }
        }
    }

    fn add_user(&mut self, id: ConnectionId, peer: usize, number: usize, scenario: &Scenario, ledger: &mut Ledger) {
        let (outbound, inbound) =
            (ledger.direction(self.index, peer, number), ledger.direction(peer, self.index, number));
        self.users.insert(id, User::new(outbound, inbound, scenario, &mut self.random));
    }

    pub fn stop_listening(&mut self) {
        self.engine.stop_listening(self.listener);
        self.platform.wake();
    }

    /// Call this when nothing more happens.
    pub fn check_for_leaks(&mut self) {
        assert!(self.engine.listeners.get(self.listener).is_none(), "the listener never closed");
        assert_eq!(self.engine.connections.iter_mut().count(), 0, "a connection was left");
        let pool = self.engine.sends.shared_pool.as_ref().unwrap();
        assert_eq!(pool.available(), pool.size().count, "a shared send buffer was left");
    }
}
