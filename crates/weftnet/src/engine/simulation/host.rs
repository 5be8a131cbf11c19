//! One engine with its two threads: the users', which polls while it is busy, and the background thread. They take turns, one
//! step at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dialler::Dialler;
use super::ledger::Ledger;
use super::machine::Machine;
use super::scenario::{Scenario, Shape};
use super::user::{Handle, User};
use crate::connection::{ConnectionId, SharedConnection};
use crate::control::{CallerLimits, Control, Dial, ListenerEvent, ListenerId};
use crate::link::simulated::{SharedNetwork, plan_listening};
use crate::platform::simulated::SimulatedPlatform;
use crate::platform::{Platform, Sleeper};
use crate::progress::{Host as _, PagePolicy};
use crate::seeded::{Random, cover};

pub struct Host {
    index: usize,
    machine: Machine,
    platform: Arc<SimulatedPlatform>,
    network: SharedNetwork,
    random: Random,
    listener: ListenerId,
    diallers: Vec<Dialler>,
    users: BTreeMap<ConnectionId, (Arc<SharedConnection>, User)>,
    /// As in Node, where only the users' thread may change an open page, or as in Rust.
    background_policy: PagePolicy,
    /// The users' event loop sleeps on the network, and whether that has woken it.
    users_watch: bool,
    are_users_woken: bool,
    /// When each thread next runs, if it has been woken.
    background_due: Option<Instant>,
    users_due: Option<Instant>,
}

impl Host {
    pub fn new(index: usize, scenario: &Scenario, network: &SharedNetwork, mut random: Random) -> Self {
        let (manager, options) = scenario.options[index].clone();
        let machine = Machine::new(network, index, manager, random.fork());
        let (platform, control) = (machine.platform.clone(), &machine.engine.control);
        // The metadata says who an end is.
        let options_for = |number: usize| Arc::new(options.clone().metadata([index as u8, number as u8]));
        let limits =
            CallerLimits { max_connections: usize::MAX, asks_host: scenario.shape != Shape::Raw && random.one_in(4) };
        let plans = (0..scenario.rails).map(plan_listening).collect();
        let (listener, addresses) =
            control.with(|control| control.listen(plans, options_for(0), limits)).flatten().unwrap();
        let mesh = scenario.is_mesh().then_some(listener);
        if scenario.is_mesh() {
            control.with(|control| control.join_mesh(listener, &addresses[0])).flatten().unwrap();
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
        let users_watch = !random.one_in(3);
        machine.poller().watcher.set_watching(users_watch);
        platform.wake();
        Self {
            index,
            machine,
            platform,
            network: network.clone(),
            listener,
            diallers,
            users: BTreeMap::new(),
            background_policy,
            users_watch,
            are_users_woken: false,
            background_due: None,
            users_due: None,
            random,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.diallers.iter().all(|dialler| dialler.is_open() && dialler.is_finished())
            && self.users.values().all(|(_, user)| user.is_finished())
    }

    pub fn connections_handed_out(&self) -> usize {
        self.users.len()
    }

    /// Wakes the threads that have something to do. Returns when anything next happens here.
    pub fn schedule(&mut self, scenario: &Scenario, may_end: bool) -> Option<Instant> {
        let now = self.platform.now();
        let watch = |control: &mut Control| self.diallers.iter_mut().for_each(|dialler| dialler.watch(control));
        self.machine.engine.control.with(watch).unwrap();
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
        if self.users_due.is_none() && self.users.values().any(|(_, user)| user.can_act(scenario, may_end)) {
            self.wake_users();
        }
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
                let opened = self
                    .machine
                    .engine
                    .control
                    .update_and_wake(|control| dialler.advance(control, scenario, &mut self.random))
                    .unwrap();
                let (peer, number) = (dialler.peer, dialler.number);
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
        if self.machine.poller().is_leased() {
            if !was_woken {
                return;
            }
            cover("the watchdog takes over");
        }
        if self.random.one_in(40) {
            self.machine.engine.trim();
            for connection in self.machine.engine.control.connections() {
                if connection.trim_if_idle(self.background_policy) {
                    cover("a connection is trimmed");
                }
            }
        }
        self.machine.stand_in(self.background_policy);
        self.wake_users_for_notices();
    }

    fn wake_users_for_notices(&mut self) {
        if self.machine.board.has_notices() {
            self.wake_users();
        }
    }

    fn run_users(&mut self, scenario: &Scenario, ledger: &mut Ledger, may_end: bool) {
        if self.are_users_woken {
            cover("traffic wakes the users");
            self.are_users_woken = false;
            self.machine.poller().poll_when_woken();
        } else {
            self.machine.poller().busy_poll(Duration::ZERO, true);
        }
        self.act(scenario, ledger, may_end);
        match self.random.below(8) {
            0..4 => self.users_due = Some(self.platform.now() + Duration::from_micros(5)),
            4..7 => self.pause(),
            // The thread blocks, and leaves its poller to the watchdog.
            _ => {}
        }
    }

    fn act(&mut self, scenario: &Scenario, ledger: &mut Ledger, may_end: bool) {
        self.take_listener_events(scenario, ledger);
        let mut posted = Vec::new();
        self.machine.board.take(usize::MAX, |id, notices| posted.push((id, notices)));
        for (id, notices) in posted {
            let (shared, user) = self.users.get_mut(&id).unwrap();
            user.handle_notices(shared, notices);
        }
        for (shared, user) in self.users.values_mut() {
            let (engine, is_raw) = (&self.machine.engine, scenario.shape == Shape::Raw);
            let mut handle = Handle { engine, shared, random: &mut self.random, scenario, is_raw };
            for _ in 0..handle.random.pick(&[1, 5, 30]) {
                if !user.is_finished() {
                    user.act(&mut handle, may_end);
                }
            }
        }
    }

    fn pause(&mut self) {
        self.machine.poller().poll_and_pause();
        self.wake_users_for_notices();
    }

    fn take_listener_events(&mut self, scenario: &Scenario, ledger: &mut Ledger) {
        let control = self.machine.engine.control.clone();
        while let Some(listener) = control.with(|control| control.listeners.with_events.pop()).unwrap() {
            while let Some(event) = control.with(|control| control.listeners.next_event(listener)).unwrap() {
                match event {
                    ListenerEvent::Caller { handshake, .. } => {
                        cover("a caller is admitted by its host");
                        control.update(|control| control.decide(handshake, true)).unwrap();
                    }
                    ListenerEvent::Connection(id) => {
                        let (peer, number) = match control.connection(id).unwrap().description.peer_metadata[..] {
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
                    ListenerEvent::Closed => control.update(|control| control.release_listener(listener)).unwrap(),
                }
            }
        }
    }

    fn add_user(&mut self, id: ConnectionId, peer: usize, number: usize, scenario: &Scenario, ledger: &mut Ledger) {
        let (outbound, inbound) =
            (ledger.direction(self.index, peer, number), ledger.direction(peer, self.index, number));
        let shared = self.machine.engine.control.connection(id).unwrap();
        // Only Rust has sole writers, and only plain connections.
        let wants_sole =
            self.background_policy == PagePolicy::Release && !scenario.has_streams && self.random.one_in(2);
        let is_sole_writer = wants_sole && shared.update(|connection| connection.set_sole_writer(true));
        self.users.insert(id, (shared, User::new(outbound, inbound, is_sole_writer, scenario, &mut self.random)));
    }

    pub fn stop_listening(&mut self) {
        self.machine.engine.control.update_and_wake(|control| control.stop_listening(self.listener)).unwrap();
    }

    /// Call this when nothing more happens.
    pub fn check_for_leaks(&mut self) {
        let engine = &self.machine.engine;
        self.users.clear();
        assert!(
            engine.control.with(|control| control.listeners.get(self.listener).is_none()).unwrap(),
            "the listener never closed"
        );
        assert_eq!(engine.control.connections().len(), 0, "a connection was left");
        let pool = &engine.around.shared_pool.as_ref().unwrap().pool;
        assert_eq!(pool.available(), pool.size().count, "a shared send buffer was left");
    }
}
