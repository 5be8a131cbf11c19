//! Puts one rail's pages on its link.

use std::sync::Arc;

use crate::Result;
use crate::memory::{Pool, PoolSize, Span, VolatileSliceMut};
use crate::protocol::{CONTROL_PAGE, Payload, RailId, Transmit};
use crate::table::Id;
use crate::transport::{Capabilities, Link, MAX_GATHER, PostError, Transport, environment_hint};

/// On tcp injected pages have no completion, so one in this many goes the long way. That bounds the provider's queue even
/// if the peer returns credits without reading.
const INJECTED_IN_A_ROW: u32 = 64;
/// A page is a head and a payload.
const LEAST_PARTS: usize = 2;
/// The two pages of a handshake, and the two that may follow them at once.
const LEAST_DEPTH: usize = 4;

impl Payload for Span {
    fn size(&self) -> usize {
        self.len()
    }

    fn take_front(&mut self, len: usize) -> Self {
        self.split_to(len)
    }
}

pub struct Port {
    pub rail: RailId,
    pub link: Id,
    pub route: Link,
    /// `None` on a shared receive context.
    receives: Option<Arc<Pool>>,
    /// A receive buffer has been emptied, and not yet posted again.
    pub is_short: bool,
    heads: Arc<Pool>,
    /// A page that the link could not take yet.
    held: Option<Transmit<Span>>,
    injected: u32,
}

impl Port {
    /// Refuses a device on which the protocol would stall.
    pub fn check_device(limits: &Capabilities) -> Result<()> {
        let Capabilities { max_gather: parts, send_depth, receive_depth, .. } = *limits;
        if parts >= LEAST_PARTS && send_depth.min(receive_depth) >= LEAST_DEPTH {
            return Ok(());
        }
        Err(super::incapable(&format!(
            "the device gathers {parts} buffers and queues {send_depth} sends and {receive_depth} receives, where \
             weftnet needs {LEAST_PARTS}, {LEAST_DEPTH} and {LEAST_DEPTH}{}",
            environment_hint()
        )))
    }

    pub fn open(transport: &mut dyn Transport, rail: RailId, route: Link, receives: Option<PoolSize>) -> Result<Self> {
        let link = route.id;
        let heads = Pool::new(PoolSize { count: 64, size: CONTROL_PAGE })?;
        transport.register_pool(link, &heads)?;
        let receives = receives.map(Pool::new).transpose()?;
        receives.as_ref().map_or(Ok(()), |pool| transport.post_receives(link, pool))?;
        Ok(Self { rail, link, route, receives, is_short: false, heads, held: None, injected: 0 })
    }

    pub fn repost(&mut self, transport: &mut dyn Transport) {
        let pool = self.receives.as_ref().filter(|_| std::mem::take(&mut self.is_short));
        if pool.is_some_and(|pool| transport.post_receives(self.link, pool).is_err()) {
            transport.close(self.link);
        }
    }

    /// Tries the held page again. Returns whether the port can take another.
    pub fn resume(&mut self, transport: &mut dyn Transport) -> Result<bool> {
        self.held.take().map_or(Ok(true), |page| self.send(transport, page))
    }

    /// Returns whether the port can take another.
    pub fn send(&mut self, transport: &mut dyn Transport, mut page: Transmit<Span>) -> Result<bool> {
        match self.post(transport, &mut page) {
            Ok(()) => Ok(true),
            Err(PostError::Busy) => {
                self.held = Some(page);
                Ok(false)
            }
            Err(PostError::Failed(error)) => Err(error),
        }
    }

    fn post(&mut self, transport: &mut dyn Transport, page: &mut Transmit<Span>) -> Result<(), PostError> {
        if let Some((to, data)) = &page.write {
            transport.write(self.link, data, *to, false, 0)?;
            page.write = None;
        }
        let len = page.head.len() + page.parts.iter().map(Span::len).sum::<usize>();
        if len <= self.route.capabilities.max_inject.min(CONTROL_PAGE) && self.injected < INJECTED_IN_A_ROW {
            let mut whole = [0; CONTROL_PAGE];
            whole[..page.head.len()].copy_from_slice(&page.head);
            page.parts.iter().fold(page.head.len(), |at, part| {
                at + VolatileSliceMut::from(&mut whole[at..]).fill(part.as_volatile())
            });
            transport.inject(self.link, &whole[..len], 0)?;
            self.injected += 1;
            return Ok(());
        }
        let head = self.heads.take().ok_or(PostError::Busy)?.into_copy_of(page.head[..].into());
        let parts: arrayvec::ArrayVec<_, MAX_GATHER> = [&head].into_iter().chain(&page.parts).collect();
        transport.send(self.link, &parts, None, 0)?;
        self.injected = 0;
        Ok(())
    }
}
