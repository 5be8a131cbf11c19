use std::sync::{Arc, Weak};
use std::time::Instant;

use super::send::Bursts;
use super::wakeups::Wakeups;
use crate::memory::Staging;
use crate::platform::Platform;
use crate::transport::Transport;

/// Everything outside itself that a connection may use.
pub struct Io {
    pub transport: Box<dyn Transport>,
    pub platform: Arc<dyn Platform>,
    pub staging: Arc<Staging>,
    /// It never holds anything but sealed pages, for links whose peers can read what is sent from.
    pub sealed_staging: Arc<Staging>,
    /// Those that have been opened for calls and topics, so that they are trimmed too.
    pub file_stagings: Vec<Weak<Staging>>,
    pub wakeups: Wakeups,
    pub bursts: Arc<Bursts>,
    /// When the clock was last read.
    pub now: Instant,
}

impl Io {
    pub fn new(transport: Box<dyn Transport>, platform: Arc<dyn Platform>) -> Self {
        Self {
            transport,
            staging: Arc::default(),
            sealed_staging: Arc::default(),
            file_stagings: Vec::new(),
            wakeups: Wakeups::new(platform.clone()),
            bursts: Bursts::new(platform.now()).into(),
            now: platform.now(),
            platform,
        }
    }

    #[inline]
    pub fn read_clock(&mut self) {
        self.now = self.platform.now();
    }
}
