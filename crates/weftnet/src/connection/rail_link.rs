//! Puts one rail's pages on its link.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::Io;
use super::sealing::Sealing;
use crate::Result;
use crate::error::incapable;
use crate::memory::{BlockPool, Pool, PoolSize, Span, SpanMut, VolatileSliceMut};
use crate::protocol::{CONTROL_PAGE, LARGE_MESSAGE, Payload, RailId, Transmit};
use crate::transport::{Capabilities, Link, MAX_GATHER, PostError, environment_hint, join};

/// The context of a page, and of a write that nothing waits for. Every context but these three is a transfer's chunk.
pub const PAGE_CONTEXT: u64 = 0;
/// The context of a write whose page waits for it.
pub const WRITE_CONTEXT: u64 = u64::MAX;
/// The context of a large page, of a message or of served memory, that waits in the provider for room in a socket.
pub const FRAGMENT_CONTEXT: u64 = u64::MAX - 1;

/// Where injects have no completion, one page in this many is posted instead. That bounds the provider's queue even if
/// the peer returns credits without reading.
const INJECTED_IN_A_ROW: u32 = 64;
/// The heads of the pages that have been posted and have not completed.
const HEADS: PoolSize = PoolSize { count: 64, size: CONTROL_PAGE };
/// A page is a head and a payload.
const LEAST_GATHER: usize = 2;
/// The two pages of a handshake, and the two that may follow them at once.
const LEAST_DEPTH: usize = 4;

impl Payload for Span {
    fn of(bytes: Vec<u8>) -> Self {
        Self::of_bytes(&Bytes::from(bytes))
    }

    fn size(&self) -> usize {
        self.len()
    }

    fn take_front(&mut self, len: usize) -> Self {
        self.split_to(len)
    }
}

enum ReceivePool {
    /// Registering is slow, so pages are copied out and the buffers stay.
    Pinned(Arc<Pool>),
    Blocks(Arc<BlockPool>),
}

impl ReceivePool {
    fn new(size: PoolSize, capabilities: &Capabilities) -> Result<Self> {
        if capabilities.pins_memory {
            Pool::new(size).map(Self::Pinned)
        } else {
            BlockPool::new(size).map(Self::Blocks)
        }
    }

    fn take(&self) -> Option<SpanMut> {
        match self {
            Self::Pinned(pool) => pool.take(),
            Self::Blocks(pool) => pool.take(),
        }
    }
}

pub struct RailLink {
    pub rail: RailId,
    pub link: Link,
    /// What each page from the peer must begin with.
    pub cookie: u64,
    /// The most bytes in one. A link that receives in place has no buffer to hold the peer to that.
    pub max_page: usize,
    pub sealing: Option<Box<Sealing>>,
    /// `None` on shared receives.
    receives: Option<ReceivePool>,
    has_unposted_receives: bool,
    heads: Arc<Pool>,
    /// A page that the link could not take yet. That is rare, and a page is large.
    held: Option<Box<Transmit<Span>>>,
    /// The held page tells of a write, which it could overtake.
    awaits_write: bool,
    /// The pages with [`FRAGMENT_CONTEXT`] that have not completed.
    queued_fragments: usize,
    injected_in_a_row: u32,
    is_in_burst: bool,
}

impl RailLink {
    /// Refuses a device on which the protocol would stall.
    pub fn check_device(capabilities: &Capabilities) -> Result<()> {
        let Capabilities { max_gather, send_depth, receive_depth, .. } = *capabilities;
        if max_gather >= LEAST_GATHER && send_depth.min(receive_depth) >= LEAST_DEPTH {
            return Ok(());
        }
        Err(incapable(&format!(
            "the device gathers {max_gather} buffers and queues {send_depth} sends and {receive_depth} receives, where \
             weftnet needs {LEAST_GATHER}, {LEAST_DEPTH} and {LEAST_DEPTH}{}",
            environment_hint()
        )))
    }

    /// Makes its pools, and posts its receives if it has its own.
    pub fn open(
        io: &mut Io,
        rail: RailId,
        link: Link,
        cookie: u64,
        max_page: usize,
        receives: Option<PoolSize>,
    ) -> Result<Self> {
        let heads = Pool::new(HEADS)?;
        io.transport.register_pool(link.id, &heads)?;
        let receives = receives.map(|size| ReceivePool::new(size, &link.capabilities)).transpose()?;
        if let Some(pool) = &receives {
            io.transport.post_receives(link.id, &|| pool.take())?;
        }
        Ok(Self {
            rail,
            link,
            cookie,
            max_page,
            sealing: None,
            receives,
            has_unposted_receives: false,
            heads,
            held: None,
            awaits_write: false,
            queued_fragments: 0,
            injected_in_a_row: 0,
            is_in_burst: false,
        })
    }

    pub fn note_unposted_receives(&mut self) {
        self.has_unposted_receives = true;
    }

    pub fn post_receives(&mut self, io: &mut Io) {
        let Some(pool) = self.receives.as_ref().filter(|_| self.has_unposted_receives) else { return };
        self.has_unposted_receives = false;
        let posted = io.transport.post_receives(self.link.id, &|| pool.take());
        if posted.is_err() {
            io.transport.close(self.link.id);
        }
    }

    pub fn handle_completion(&mut self, context: u64) {
        self.awaits_write &= context != WRITE_CONTEXT;
        self.queued_fragments = self.queued_fragments.saturating_sub((context == FRAGMENT_CONTEXT).into());
    }

    /// The socket's own buffer keeps the path full. A second large fragment in the provider would only stand in front of small pages.
    pub fn has_queued_fragment(&self) -> bool {
        self.queued_fragments > 0
    }

    /// Whether it can take another page.
    pub fn is_ready(&self) -> bool {
        self.held.is_none()
    }

    /// Tries the held page again.
    pub fn resume(&mut self, io: &mut Io) -> Result<()> {
        self.held.take().map_or(Ok(()), |page| self.post_or_hold(io, *page))
    }

    /// Posts a page, or holds it until the link can take it.
    #[inline]
    pub fn send(&mut self, io: &mut Io, mut page: Transmit<Span>) -> Result<()> {
        if page.write.is_some() && !self.link.capabilities.has_remote_memory {
            return Err(incapable("the peer has asked for a remote write, which this link does not make"));
        }
        if let Some(sealing) = &mut self.sealing {
            sealing.seal(io, &mut page)?;
        } else if page.is_served && !self.link.capabilities.receives_in_place {
            self.fit_to_device(io, &mut page)?;
        }
        self.post_or_hold(io, page)
    }

    /// A served page can have more parts than a device gathers, and its list of ranges lies in memory that is not registered.
    fn fit_to_device(&self, io: &Io, page: &mut Transmit<Span>) -> Result<()> {
        let has_long_list = page.has_list && page.parts[0].len() > page.head.remaining_capacity();
        if page.has_list && !has_long_list {
            page.head.extend(page.parts.remove(0).as_volatile().to_vec());
        }
        if has_long_list || page.parts.len() >= self.link.capabilities.max_gather {
            page.parts = [join(page.parts.iter(), &io.staging)?].into_iter().collect();
        }
        Ok(())
    }

    /// The most reads and writes that may be posted on it. The rest of its queue is for pages, so that no message waits for a batch.
    pub fn most_chunks(&self) -> usize {
        let depth = self.link.capabilities.send_depth;
        depth - depth.div_ceil(8)
    }

    #[inline]
    fn post_or_hold(&mut self, io: &mut Io, mut page: Transmit<Span>) -> Result<()> {
        match self.post(io, &mut page) {
            Ok(()) => {}
            Err(PostError::Busy) => self.held = Some(page.into()),
            Err(PostError::Failed(error)) => return Err(error),
        }
        Ok(())
    }

    fn post(&mut self, io: &mut Io, page: &mut Transmit<Span>) -> Result<(), PostError> {
        if let Some((to, data)) = &page.write {
            let must_wait = !self.link.capabilities.orders_sends_after_writes;
            io.transport.write(
                self.link.id,
                data,
                *to,
                must_wait,
                if must_wait { WRITE_CONTEXT } else { PAGE_CONTEXT },
            )?;
            page.write = None;
            self.awaits_write = must_wait;
        }
        if self.awaits_write {
            return Err(PostError::Busy);
        }
        let len = page.head.len() + page.parts.iter().map(Span::len).sum::<usize>();
        if len <= self.link.capabilities.max_inject.min(CONTROL_PAGE) && self.injected_in_a_row < INJECTED_IN_A_ROW {
            return self.inject(io, page);
        }
        let head = self.heads.take().ok_or(PostError::Busy)?.into_copy_of(page.head[..].into());
        let parts: SmallVec<[_; MAX_GATHER]> =
            [&head].into_iter().filter(|head| !head.is_empty()).chain(&page.parts).collect();
        let Capabilities { buffers_messages, receives_in_place, .. } = self.link.capabilities;
        let is_socket = buffers_messages && !receives_in_place;
        // Pages of records do not count, or a flood of small messages would hold the streams back for ever.
        let is_queued = is_socket && (page.is_fragment || page.is_served) && len >= LARGE_MESSAGE;
        io.transport.send(self.link.id, &parts, None, if is_queued { FRAGMENT_CONTEXT } else { PAGE_CONTEXT })?;
        self.queued_fragments += usize::from(is_queued);
        (self.injected_in_a_row, self.is_in_burst) = (0, receives_in_place);
        Ok(())
    }

    /// Call this when there is nothing more to send for now.
    #[inline]
    pub fn end_burst(&mut self, io: &mut Io) {
        if std::mem::take(&mut self.is_in_burst) {
            io.transport.end_burst(self.link.id);
        }
    }

    fn inject(&mut self, io: &mut Io, page: &Transmit<Span>) -> Result<(), PostError> {
        let mut whole = [0; CONTROL_PAGE];
        let (head, rest) = whole.split_at_mut(page.head.len());
        head.copy_from_slice(&page.head);
        let len = head.len() + VolatileSliceMut::from(rest).fill_from_all(page.parts.iter().map(Span::as_volatile));
        io.transport.inject(self.link.id, &whole[..len], None, PAGE_CONTEXT)?;
        self.injected_in_a_row += 1;
        Ok(())
    }
}
