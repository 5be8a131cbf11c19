//! A manager's parts, on a real network or a simulated one.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::connection::{NoticeBoard, SharedSendPool, Surroundings};
use crate::control::{ManagerStats, SharedControl};
use crate::link::Network;
use crate::memory::Staging;
use crate::progress::{Poller, Pollers};
use crate::{ManagerOptions, Result};

pub struct Engine {
    pub control: Arc<SharedControl>,
    pub around: Arc<Surroundings>,
    /// The stagings that have been opened for calls and topics, so that they are trimmed too.
    file_stagings: Mutex<Vec<Weak<Staging>>>,
}

impl Engine {
    /// The first poller must have the network's queues, and the board as its host.
    pub fn new(
        options: ManagerOptions,
        network: Arc<dyn Network>,
        pollers: Arc<Pollers>,
        board: Option<Arc<NoticeBoard>>,
    ) -> Result<Self> {
        let shared_pool = options.shared_send.map(|size| SharedSendPool::new(size, &pollers.first)).transpose()?;
        let around = Arc::new(Surroundings { pollers, network, shared_pool, board });
        Ok(Self { control: SharedControl::new(options, around.clone()), around, file_stagings: Mutex::default() })
    }

    /// The poller of the control plane and the shared queues. A host with a notice board has no other.
    #[inline]
    pub fn poller(&self) -> &Arc<Poller> {
        &self.around.pollers.first
    }

    /// Where to stage large messages. With `in_files`, the staging is a new one, whose files are for one group of peers on this host.
    pub fn open_staging(&self, in_files: bool) -> Arc<Staging> {
        if !in_files {
            return self.poller().staging.clone();
        }
        let staging = Arc::new(Staging::in_files());
        self.file_stagings.lock().push(Arc::downgrade(&staging));
        staging
    }

    /// Call this every few seconds. Frees the spare memory that has not been needed since the last call, apart from the connections' own.
    pub fn trim(&self) {
        self.file_stagings.lock().retain(|staging| staging.upgrade().inspect(|staging| staging.trim()).is_some());
        self.around.pollers.iter().for_each(|poller| poller.trim());
    }

    /// For when nothing polls any more. Gives back every device and descriptor. The counters and unread messages stay.
    pub fn close_devices(&self) {
        // A dial that was given up at the last moment has left its connection open.
        self.control.connections().iter().for_each(|connection| connection.lock().abort());
        // A registration would keep its device open.
        if let Some(shared) = &self.around.shared_pool {
            shared.pool.unregister();
            shared.pool.trim();
        }
        self.around.network.close();
        self.around.pollers.close();
        // A buffer is freed once it has gone unused from one trim to the next.
        self.trim();
        self.trim();
    }

    pub fn stats(&self) -> ManagerStats {
        let (mut stats, network) =
            (self.control.with(|control| control.directory.stats()).unwrap_or_default(), &self.around.network);
        stats.registered_bytes = network.registered_bytes();
        stats.registration_cache = network.registration_cache().lock().stats();
        stats
    }
}
