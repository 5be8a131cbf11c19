//! Puts one rail's pages on its link.

use std::cell::Cell;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::io::{Io, SMALL_PAGE};
use super::sealing::Sealing;
use crate::Result;
use crate::error::incapable;
use crate::link::{Capabilities, LONGEST_HEAD, OpenLink, PostError, join};
use crate::memory::{BlockPool, Pool, PoolSize, Span, SpanMut, VolatileSlice, VolatileSliceMut};
use crate::protocol::{CONTROL_PAGE, HEADER, LARGE_MESSAGE, Payload, RailId, Transmit};

/// The context of a page, and of a write that nothing waits for. Every context but these three is a transfer's chunk.
pub const PAGE_CONTEXT: u64 = 0;
/// The context of a write whose page waits for it.
pub const WRITE_CONTEXT: u64 = u64::MAX;
/// The context of a large page, of a message or of served memory, that waits in the provider for room in a socket.
pub const FRAGMENT_CONTEXT: u64 = u64::MAX - 1;

const _: () = assert!(CONTROL_PAGE <= LONGEST_HEAD);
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

/// The buffers of a link that is to become a rail.
pub struct RailBuffers {
    /// `None` on shared receives, and in shared memory.
    receives: Option<ReceivePool>,
}

impl RailBuffers {
    /// Makes a link's pools, and posts its receives if it has its own.
    pub fn open(link: &mut OpenLink, receives: Option<PoolSize>) -> Result<Self> {
        let receives = receives.map(|size| ReceivePool::new(size, &link.info.capabilities)).transpose()?;
        if let Some(device) = link.device() {
            device.prepare_heads()?;
            receives.iter().try_for_each(|pool| device.post_receives(&|| pool.take()))?;
        }
        Ok(Self { receives })
    }
}

pub struct RailLink {
    pub rail: RailId,
    pub link: OpenLink,
    /// What each page from the peer must begin with.
    pub cookie: u64,
    /// The most bytes in one. A link that receives in place has no buffer to hold the peer to that.
    pub max_page: usize,
    pub sealing: Option<Box<Sealing>>,
    buffers: RailBuffers,
    has_unposted_receives: bool,
    /// A receive buffer whose page has been copied out. It is the next to be posted.
    emptied: Cell<Option<SpanMut>>,
    /// A page that the link could not take yet. That is rare, and a page is large.
    held: Option<Box<Transmit<Span>>>,
    /// The held page tells of a write, which it could overtake.
    awaits_write: bool,
    /// The pages with [`FRAGMENT_CONTEXT`] that have not completed.
    queued_fragments: usize,
    must_flush: bool,
}

impl RailLink {
    /// Refuses a device on which the protocol would stall.
    pub fn check_device(capabilities: &Capabilities) -> Result<()> {
        capabilities.require(LEAST_GATHER, LEAST_DEPTH)
    }

    pub fn new(rail: RailId, link: OpenLink, buffers: RailBuffers, cookie: u64, max_page: usize) -> Self {
        let (sealing, held, has_unposted_receives, awaits_write, queued_fragments, must_flush) = Default::default();
        Self {
            rail,
            link,
            cookie,
            max_page,
            sealing,
            buffers,
            has_unposted_receives,
            emptied: Cell::new(None),
            held,
            awaits_write,
            queued_fragments,
            must_flush,
        }
    }

    /// A receive has completed. `emptied` is its buffer, unless the reader has kept that.
    pub fn handle_received(&mut self, emptied: Option<SpanMut>) {
        self.has_unposted_receives = true;
        // A buffer of a shared pool goes back to the pool.
        self.emptied.set(emptied.filter(|_| self.buffers.receives.is_some()).and_then(SpanMut::into_whole_buffer));
    }

    #[inline]
    pub fn post_receives(&mut self) {
        let Some(pool) = self.buffers.receives.as_ref().filter(|_| self.has_unposted_receives) else { return };
        self.has_unposted_receives = false;
        let take = || self.emptied.take().or_else(|| pool.take());
        if self.link.device().is_some_and(|device| device.post_receives(&take).is_err()) {
            self.link.close();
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
    #[inline]
    pub fn resume(&mut self) -> Result<()> {
        self.held.take().map_or(Ok(()), |page| self.post_or_hold(*page))
    }

    /// Posts a page, or holds it until the link can take it.
    #[inline]
    pub fn send(&mut self, io: &Io, mut page: Transmit<Span>) -> Result<()> {
        if page.write.is_some() && !self.link.info.capabilities.has_remote_memory {
            return Err(incapable("the peer has asked for a remote write, which this link does not make"));
        }
        if let Some(sealing) = &mut self.sealing {
            sealing.seal(io, &mut page)?;
        } else if page.is_served && !self.link.info.capabilities.receives_in_place {
            self.fit_to_device(io, &mut page)?;
        }
        self.post_or_hold(page)
    }

    /// A served page can have more parts than a device gathers, and its list of ranges lies in memory that is not registered.
    fn fit_to_device(&self, io: &Io, page: &mut Transmit<Span>) -> Result<()> {
        let has_long_list = page.has_list && page.parts[0].len() > page.head.remaining_capacity();
        if page.has_list && !has_long_list {
            page.head.extend(page.parts.remove(0).as_volatile().to_vec());
        }
        if has_long_list || page.parts.len() >= self.link.info.capabilities.max_gather {
            page.parts = [join(page.parts.iter(), &io.poller.staging)?].into_iter().collect();
        }
        Ok(())
    }

    /// The most reads and writes that may be posted on it. The rest of its queue is for pages, so that no message waits for a batch.
    pub fn most_chunks(&self) -> usize {
        let depth = self.link.info.capabilities.send_depth;
        depth - depth.div_ceil(8)
    }

    #[inline]
    fn post_or_hold(&mut self, mut page: Transmit<Span>) -> Result<()> {
        match self.post(&mut page) {
            Ok(()) => {}
            Err(PostError::Busy) => self.held = Some(page.into()),
            Err(PostError::Failed(error)) => return Err(error),
        }
        Ok(())
    }

    fn post(&mut self, page: &mut Transmit<Span>) -> Result<(), PostError> {
        let Capabilities { buffers_messages, receives_in_place, orders_sends_after_writes, .. } =
            self.link.info.capabilities;
        if let (Some((to, data)), Some(device)) = (&page.write, self.link.device()) {
            let must_wait = !orders_sends_after_writes;
            device.write(data, *to, must_wait, if must_wait { WRITE_CONTEXT } else { PAGE_CONTEXT })?;
            page.write = None;
            self.awaits_write = must_wait;
        }
        if self.awaits_write {
            return Err(PostError::Busy);
        }
        let len = page.head.len() + page.parts.iter().map(Span::len).sum::<usize>();
        let is_socket = buffers_messages && !receives_in_place;
        // Pages of records do not count, or a flood of small messages would hold the streams back for ever.
        let is_queued = is_socket && (page.is_fragment || page.is_served) && len >= LARGE_MESSAGE;
        self.link.send(&page.head, &page.parts, if is_queued { FRAGMENT_CONTEXT } else { PAGE_CONTEXT })?;
        self.queued_fragments += usize::from(is_queued);
        self.must_flush = true;
        Ok(())
    }

    /// Call this when there is nothing more to send for now.
    #[inline]
    pub fn flush(&mut self) {
        if std::mem::take(&mut self.must_flush) {
            self.link.flush();
        }
    }

    /// The most bytes after its header in a page for [`Self::send_small_page`].
    #[inline]
    pub fn longest_small_page(&self) -> usize {
        let injected = if self.sealing.is_none() { self.link.info.capabilities.max_inject } else { 0 };
        injected.clamp(CONTROL_PAGE, SMALL_PAGE) - HEADER
    }

    /// Sends the parts as one page, straight from where they lie if the link has room. The first part is the page's header.
    #[inline]
    pub fn send_small_page(&mut self, io: &Io, parts: &[VolatileSlice<'_>]) -> Result<()> {
        if self.sealing.is_none() && self.link.inject(parts) { Ok(()) } else { self.send_by_head(io, parts) }
    }

    fn send_by_head(&mut self, io: &Io, parts: &[VolatileSlice<'_>]) -> Result<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        let (head, write, is_fragment, is_served, has_list) = Default::default();
        let mut page =
            Transmit { rail: self.rail, head, parts: SmallVec::new(), write, is_fragment, is_served, has_list };
        if len <= CONTROL_PAGE {
            page.head = [0; CONTROL_PAGE].into();
            page.head.truncate(len);
            VolatileSliceMut::from(&mut page.head[..]).fill_from_all(parts.iter().copied());
        } else {
            let mut copy = io.poller.staging.take(len)?;
            copy.as_volatile_mut().fill_from_all(parts.iter().copied());
            page.parts.push(copy.freeze());
        }
        self.send(io, page).inspect(|()| self.flush())
    }
}
