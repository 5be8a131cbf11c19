//! A link with nothing of ours on the wire: one send is one of the provider's messages.

use std::collections::VecDeque;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::{LinkId, LinkInfo, LinkRequest, MAX_GATHER, PostError, Queue, Receives};
use crate::memory::{Buffers, Pool, PoolSize, Span};
use crate::{Error, ErrorKind, Result};

/// The context of a send that is only counted.
const UNTRACKED: u64 = 0;

/// What a send's completion is to give back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendKey {
    None,
    Buffered(u64),
    ZeroCopy(u64),
}

impl SendKey {
    fn value(self) -> Option<u64> {
        match self {
            Self::None => None,
            Self::Buffered(key) | Self::ZeroCopy(key) => Some(key),
        }
    }
}

pub struct RawLink {
    pub link: LinkInfo,
    /// `None` on shared receives.
    receives: Option<Arc<Pool>>,
    /// The unfinished injects and keyed sends, by context, with the latter's keys.
    tracked: VecDeque<(u64, SendKey)>,
    /// How many of those are buffered.
    tracked_buffered: usize,
    last_context: u64,
    unfinished: usize,
}

impl RawLink {
    /// What the link is to be opened with, and the pool of those receives if that is its own. `shared` is the size of the shared
    /// receive pool, if there is one.
    pub fn plan_receives(
        request: &LinkRequest,
        buffers: Buffers,
        shared: Option<PoolSize>,
    ) -> Result<(Receives, Option<Arc<Pool>>)> {
        request.move_policy.for_raw_link()?;
        Ok(match shared.filter(|_| buffers == Buffers::Shared) {
            Some(size) => (Receives::Shared(size), None),
            None => {
                // A send-only link posts one receive all the same. With none, a stray message would hide the peer's close.
                let for_strays = PoolSize { count: 1, ..request.capabilities.default_pool_size() };
                let size = request.capabilities.own_pool_size(buffers).unwrap_or(for_strays);
                let pool = Pool::new(size)?;
                (Receives::Own { first: pool.clone(), depth: size.count }, Some(pool))
            }
        })
    }

    pub fn new(link: LinkInfo, pool: Option<Arc<Pool>>) -> Self {
        Self {
            link,
            receives: pool,
            tracked: VecDeque::new(),
            tracked_buffered: 0,
            last_context: UNTRACKED,
            unfinished: 0,
        }
    }

    /// The bytes in each receive buffer, if it has its own.
    pub fn own_receive_size(&self) -> Option<usize> {
        self.receives.as_ref().map(|pool| pool.size().size)
    }

    /// Posts its free receive buffers. While none is posted, the provider holds the sender back.
    pub fn post_receives(&self, queue: &mut dyn Queue) -> Result<()> {
        self.receives.as_ref().map_or(Ok(()), |pool| queue.post_receives(self.link.id, &|| pool.take()))
    }

    /// Sends one message. A key comes back from [`Self::handle_completion`].
    pub fn send(
        &mut self,
        queue: &mut dyn Queue,
        parts: &[Span],
        remote_data: Option<u64>,
        key: SendKey,
    ) -> Result<(), PostError> {
        let len = parts.iter().map(Span::len).sum();
        let parts: ArrayVec<_, MAX_GATHER> = parts.iter().take(MAX_GATHER).collect();
        self.post(len, remote_data, key, |link, context| queue.send(link, &parts, remote_data, context))
    }

    /// The same for one buffer of a pool.
    #[inline]
    pub fn send_buffer(
        &mut self,
        queue: &mut dyn Queue,
        buffer: Span,
        remote_data: Option<u64>,
        key: SendKey,
    ) -> Result<(), PostError> {
        self.post(buffer.len(), remote_data, key, |link, context| queue.send_buffer(link, buffer, remote_data, context))
    }

    #[inline]
    fn post(
        &mut self,
        len: usize,
        remote_data: Option<u64>,
        key: SendKey,
        send: impl FnOnce(LinkId, u64) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        self.check_length(len).and(self.check_remote_data(remote_data)).map_err(PostError::Failed)?;
        let context = if key != SendKey::None { self.last_context + 1 } else { UNTRACKED };
        send(self.link.id, context)?;
        self.unfinished += 1;
        if key != SendKey::None {
            self.track(key);
        }
        Ok(())
    }

    fn check_length(&self, len: usize) -> Result<()> {
        let largest = self.link.capabilities.max_message;
        if len > largest {
            return Err(Error::new(
                ErrorKind::MessageSize,
                format!("this provider's largest message is {largest} bytes"),
            ));
        }
        Ok(())
    }

    fn check_remote_data(&self, remote_data: Option<u64>) -> Result<()> {
        let data_bytes = self.link.capabilities.remote_data_bytes;
        // verbs would cut wider data silently.
        if remote_data.is_some_and(|data| data_bytes < 8 && data >> (8 * data_bytes) != 0) {
            let cause = format!("this provider carries {data_bytes} bytes of remote data");
            return Err(Error::new(ErrorKind::OutOfRange, cause));
        }
        Ok(())
    }

    /// Sends a copy of a few bytes.
    pub fn inject(&mut self, queue: &mut dyn Queue, bytes: &[u8], remote_data: Option<u64>) -> Result<(), PostError> {
        self.check_remote_data(remote_data).map_err(PostError::Failed)?;
        queue.inject(self.link.id, bytes, remote_data, self.last_context + 1)?;
        if self.link.capabilities.completes_injects {
            self.unfinished += 1;
            self.track(SendKey::None);
        }
        Ok(())
    }

    fn track(&mut self, key: SendKey) {
        self.tracked_buffered += usize::from(matches!(key, SendKey::Buffered(_)));
        self.last_context += 1;
        self.tracked.push_back((self.last_context, key));
    }

    /// Returns the send's key, if it had one.
    pub fn handle_completion(&mut self, context: u64) -> Option<u64> {
        self.unfinished = self.unfinished.saturating_sub(1);
        let position = self.tracked.iter().position(|(tracked, _)| *tracked == context)?;
        let (_, key) = self.tracked.remove(position)?;
        self.tracked_buffered -= usize::from(matches!(key, SendKey::Buffered(_)));
        key.value()
    }

    /// How many sends of any kind have yet to complete.
    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// How many of those are injects or zero-copy.
    pub fn unfinished_unbuffered(&self) -> usize {
        self.tracked.len() - self.tracked_buffered
    }

    /// The keys of the sends that have not completed, in order.
    pub fn unfinished_keys(&self) -> Vec<u64> {
        self.tracked.iter().filter_map(|(_, key)| key.value()).collect()
    }
}
