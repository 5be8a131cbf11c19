//! An engine on the simulated network, with one poller and a notice board.

use std::sync::Arc;

use crate::ManagerOptions;
use crate::connection::NoticeBoard;
use crate::engine::Engine;
use crate::link::Network;
use crate::link::simulated::{SharedNetwork, SimulatedHost};
use crate::platform::Platform;
use crate::platform::simulated::SimulatedPlatform;
use crate::progress::{Host, PagePolicy, Poller, PollerSetup, Pollers, StandIn};
use crate::seeded::Random;

pub struct Machine {
    pub engine: Engine,
    pub platform: Arc<SimulatedPlatform>,
    pub board: Arc<NoticeBoard>,
}

impl Machine {
    pub fn new(network: &SharedNetwork, host: usize, options: ManagerOptions, random: Random) -> Self {
        let platform = Arc::new(SimulatedPlatform::new(network.lock().clock.clone(), random));
        let (network, board) = (Arc::new(SimulatedHost::new(network.clone(), host)), Arc::new(NoticeBoard::new(|| ())));
        let host = Some(board.clone() as Arc<dyn Host>);
        let setup = PollerSetup { platform: platform.clone(), host_descriptor: None, queues: network.queues(), host };
        let pollers = Pollers::new(Poller::new(setup, &options), None);
        Self { engine: Engine::new(options, network, pollers, Some(board.clone())).unwrap(), platform, board }
    }

    pub fn poller(&self) -> &Poller {
        self.engine.poller()
    }

    /// One step of the background thread, which wakes itself if it has another to take.
    pub fn stand_in(&self, page_policy: PagePolicy) {
        if self.poller().stand_in(StandIn::Poll, page_policy) != StandIn::Sleep {
            self.platform.wake();
        }
    }
}
