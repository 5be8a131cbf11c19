//! Runs the hosts of one scenario until nothing more happens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::host::Host;
use super::ledger::Ledger;
use super::scenario::Scenario;
use crate::link::simulated::{Network, SharedNetwork};
use crate::platform::simulated::Clock;
use crate::seeded::{Random, cover};

/// Heartbeats go on for ever, so a run that takes this long has hung.
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// A run that takes this many steps is going round at one instant.
const STEP_LIMIT: usize = 3_000_000;
/// A mesh's connections stay open for this long. A dial that was still under way would otherwise make a second one.
const MESH_TIME: Duration = Duration::from_secs(15);

pub struct World {
    scenario: Scenario,
    clock: Clock,
    start: Instant,
    network: SharedNetwork,
    hosts: Vec<Host>,
    ledger: Ledger,
    steps: usize,
}

impl World {
    pub fn new(mut random: Random) -> Self {
        Self::with(Scenario::pick(&mut random), random)
    }

    pub fn with(scenario: Scenario, mut random: Random) -> Self {
        let clock = Clock::new();
        let network = Network::new(scenario.profile.clone(), scenario.hosts(), clock.clone(), random.fork());
        let network = Arc::new(network.into());
        let hosts = (0..scenario.hosts()).map(|index| Host::new(index, &scenario, &network, random.fork())).collect();
        Self { scenario, start: clock.now(), clock, network, hosts, ledger: Ledger::default(), steps: 0 }
    }

    /// Returns how long it took on the virtual clock.
    pub fn run(mut self) -> Duration {
        let _explain = scopeguard::guard_on_unwind(format!("{:?}", self.scenario), |scenario| println!("{scenario}"));
        while !self.is_finished() {
            let has_stepped = self.step();
            assert!(has_stepped, "users wait, and nothing will wake them");
        }
        if self.scenario.is_mesh() {
            cover("a mesh is complete");
            let has_one_for_each_peer = |host: &Host| host.connections_handed_out() == self.hosts.len() - 1;
            assert!(self.hosts.iter().all(has_one_for_each_peer), "a pair had more connections than one, or none");
        }
        self.hosts.iter_mut().for_each(Host::stop_listening);
        while self.step() {}

        assert!(self.hosts.iter().all(Host::is_finished));
        self.ledger.check(self.scenario.is_fatal);
        self.hosts.iter_mut().for_each(Host::check_for_leaks);
        assert!(self.network.lock().keys.is_empty(), "memory was left open to a peer");
        if self.scenario.has_streams && self.scenario.exposures == 0 && self.network.lock().key_requests > 0 {
            cover("a stream's message is placed");
            assert!(self.scenario.profile.capabilities.has_device_writes, "a peer that writes in software got a key");
        }
        self.clock.now() - self.start
    }

    fn is_finished(&self) -> bool {
        self.hosts.iter().all(Host::is_finished) && !self.network.lock().has_links()
    }

    fn ends_allowed_from(&self) -> Instant {
        if self.scenario.is_mesh() { self.start + MESH_TIME } else { self.start }
    }

    /// Moves the clock to the next thing that happens, and runs that. Returns false if there is none.
    fn step(&mut self) -> bool {
        let may_end = self.clock.now() >= self.ends_allowed_from();
        let of_hosts = self.hosts.iter_mut().filter_map(|host| host.schedule(&self.scenario, may_end)).min();
        let fault = self.scenario.faults.last().map(|fault| self.start + fault.after);
        let others = [fault, self.network.lock().next_registration(), (!may_end).then(|| self.ends_allowed_from())];
        let Some(next) = others.into_iter().flatten().chain(of_hosts).min() else { return false };
        self.steps += 1;
        assert!(
            next - self.start < TIME_LIMIT && self.steps < STEP_LIMIT,
            "the run does not end: {} steps in {:?}",
            self.steps,
            next - self.start
        );
        self.clock.advance_to(next);

        if let Some(fault) = self.scenario.faults.pop_if(|fault| self.start + fault.after <= next) {
            self.network.lock().break_rail(fault.rail, fault.is_silent);
        }
        self.network.lock().finish_registrations();
        for host in &mut self.hosts {
            host.run(&self.scenario, &mut self.ledger, may_end);
        }
        true
    }
}
