use std::sync::Arc;
use std::time::Instant;

use super::wakeups::Wakeups;
use crate::memory::Staging;
use crate::platform::Platform;
use crate::transport::Transport;

/// Everything outside itself that a connection may use.
pub struct Io {
    pub transport: Box<dyn Transport>,
    pub platform: Arc<dyn Platform>,
    pub staging: Arc<Staging>,
    pub wakeups: Wakeups,
    /// When the clock was last read.
    pub now: Instant,
}

impl Io {
    pub fn new(transport: Box<dyn Transport>, platform: Arc<dyn Platform>) -> Self {
        Self {
            transport,
            staging: Arc::default(),
            wakeups: Wakeups::new(platform.clone()),
            now: platform.now(),
            platform,
        }
    }

    #[inline]
    pub fn read_clock(&mut self) {
        self.now = self.platform.now();
    }
}
