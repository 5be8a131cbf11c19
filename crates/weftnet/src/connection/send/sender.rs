use super::zero_copy::ZeroCopySends;
use super::{Awaited, SendBuffers};
use crate::Result;
use crate::link::{LinkInfo, OpenLink};
use crate::protocol::payload_in;

/// What sending needs, whichever protocol the connection speaks.
pub struct Sender {
    /// `None` if this end does not send.
    pub buffers: Option<SendBuffers>,
    pub zero_copy: ZeroCopySends,
    pub blocked_on: Option<Awaited>,
    /// A call waits to be lent a buffer.
    pub is_acquiring: bool,
    pub stalls: u64,
}

impl Sender {
    pub fn new(buffers: Option<SendBuffers>) -> Self {
        Self { buffers, zero_copy: ZeroCopySends::default(), blocked_on: None, is_acquiring: false, stalls: 0 }
    }

    pub fn awaits_peer(&self) -> bool {
        self.zero_copy.is_any_unfinished() || self.blocked_on.is_some()
    }

    pub fn register_pool(&self, link: &mut OpenLink) -> Result<()> {
        self.buffers
            .as_ref()
            .zip(link.device())
            .map_or(Ok(()), |(buffers, device)| device.register_pool(buffers.pool()))
    }

    pub fn limit_pages(&mut self, link: &LinkInfo) {
        if let Some(buffers) = &mut self.buffers {
            buffers.limit_pages(payload_in(link.capabilities.max_message));
        }
    }

    /// JavaScript may keep the pool mapped until its next garbage collection, but need not keep it locked.
    pub fn unregister_own_pool(&self) {
        if let Some(buffers) = self.buffers.as_ref().filter(|buffers| !buffers.is_shared()) {
            buffers.pool().unregister();
        }
    }

    pub fn trim(&mut self) {
        if let Some(buffers) = &mut self.buffers {
            buffers.trim();
        }
    }

    pub fn stall(&mut self, awaited: Awaited) {
        self.stalls += u64::from(self.blocked_on.is_none());
        self.blocked_on = Some(awaited);
    }

    pub fn has_buffer(&self) -> bool {
        self.buffers.as_ref().is_some_and(SendBuffers::has_buffer)
    }
}
