//! Opens a connection for the rules, and then carries what happens on it to them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use scopeguard::ScopeGuard;

use super::link::ConnectionLink;
use crate::channels::{Frame, FrameLimit, Head, Open, check_frame};
use crate::connection::Streams;
use crate::error::{check_range, closed};
use crate::protocol::{MAX_MESSAGE, Pattern, Ticket};
use crate::{Batch, Buffers, Connection, ConnectionOptions, Error, ErrorKind, Protocol, Result};

/// A batch, and when it reached this host if its connection carries calls.
type DatedBatch = (Batch, Option<Instant>);

/// One connection's part of the rules.
pub trait Session: Send + Sync + 'static {
    /// Whether most frames that arrive lead to a frame in return.
    const ANSWERS_FRAMES: bool = false;

    /// `arrived_at` is when the frames reached this host, if the connection carries calls.
    fn handle_frames(&self, frames: impl Iterator<Item = Frame>, arrived_at: Option<Instant>) -> Result<()>;
    /// As [`Outbox::handle_sent`](crate::channels::Outbox::handle_sent).
    fn handle_sent(&self, tickets: &[Ticket]);
    /// Called once, and last. The error is `None` if either end had sent all that it meant to.
    fn handle_close(&self, error: Option<&Error>);
}

/// How an end opens its connections.
#[derive(Clone)]
pub struct Opening {
    limit: FrameLimit,
    pub open: Open,
}

impl Opening {
    /// Changes the user's options into those of the pattern's connections.
    pub fn new(options: &mut ConnectionOptions, pattern: Pattern, limit: FrameLimit) -> Result<Self> {
        if options.protocol == Protocol::Raw || options.send == Buffers::None || options.receive == Buffers::None {
            return Err(Error::new(ErrorKind::InvalidInput, "calls and topics speak the weftnet protocol, both ways"));
        }
        options.pattern = pattern;
        check_range("`max_message_size`", options.max_message, 0, MAX_MESSAGE)?;
        Ok(Self { limit, open: Open { max_bytes: options.max_message, additions: Bytes::new() } })
    }

    pub fn with_additions(&self, additions: Vec<u8>) -> Self {
        Self { limit: self.limit, open: Open { max_bytes: self.open.max_bytes, additions: additions.into() } }
    }

    /// Exchanges the first frames. If that fails or the future is dropped, the connection is destroyed.
    pub async fn open(&self, connection: Connection) -> Result<(Carrier, Open)> {
        let guarded = scopeguard::guard(connection, |connection| connection.destroy());
        guarded.send(self.open.encode()).await?;
        let first = guarded.recv().await?.ok_or_else(|| closed("the peer is closing").at(guarded.remote_address()))?;
        let (open, link) = (Open::decode(first.tag, first.data)?, ConnectionLink::new(guarded.clone()).into());
        ScopeGuard::into_inner(guarded);
        Ok((Carrier { link, limit: self.limit, max_bytes: self.open.max_bytes }, open))
    }
}

pub struct Carrier {
    pub link: Arc<ConnectionLink>,
    limit: FrameLimit,
    max_bytes: usize,
}

impl Carrier {
    /// Runs until the connection has closed. Dropping the future destroys it, even before the first poll.
    pub fn run<S: Session>(self, session: S) -> impl Future<Output = ()> + Send + use<S> {
        let outcome = Err(closed("the connection was destroyed"));
        let mut state = scopeguard::guard((self, session, outcome), |(carrier, session, outcome)| {
            carrier.link.connection.destroy();
            session.handle_close(outcome.as_ref().err());
        });
        async move {
            let (carrier, session, outcome) = &mut *state;
            let connection = &carrier.link.connection;
            *outcome = carrier.carry(session).await.map_err(|error| error.at(connection.remote_address()));
            if outcome.is_ok() {
                // It waits for as long as the peer lives. It fails if the peer has closed before a last frame of this
                // end's, which it then has no use for.
                connection.close_within(Duration::MAX).await.ok();
            }
        }
    }

    /// Returns when the peer has ended, or the session has finished.
    async fn carry<S: Session>(&self, session: &S) -> Result<()> {
        let shared = self.link.connection.shared();
        while let Some((batch, arrived_at)) = shared.until(&shared.signal, || self.look(session).transpose()).await? {
            let frames = self.hand_over(&batch, arrived_at, session)?;
            if frames > 1 && S::ANSWERS_FRAMES {
                self.link.expect_answers(frames);
            }
            // The tasks that those frames have woken run before this one polls the network again.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Passes the connection's news on. Returns `None` to wait, and otherwise the next batch if there is to be one.
    fn look(&self, session: &impl Session) -> Result<Option<Option<DatedBatch>>> {
        let link = &*self.link;
        let (news, is_closed, arrived_at) = {
            let connection = &mut *link.connection.shared().lock();
            link.is_in_outage.store(connection.is_in_outage(), SeqCst);
            (Streams(connection).take_news(), connection.is_closed(), connection.next_arrival())
        };
        if !news.done.is_empty() {
            session.handle_sent(&news.done);
        }
        match (link.is_closing.load(SeqCst), link.is_paused.load(SeqCst) && !is_closed) {
            (true, _) => Ok(Some(None)),
            (false, true) => Ok(None),
            (false, false) => Ok(link.connection.try_recv_many()?.map(|found| found.map(|batch| (batch, arrived_at)))),
        }
    }

    /// A frame may wait for its reader, and must not keep alive much more than itself. So frames share their batch's memory only
    /// if all of them go to one queue. Returns how many frames there were.
    fn hand_over(&self, batch: &Batch, arrived_at: Option<Instant>, session: &impl Session) -> Result<usize> {
        let (mut first, mut is_uniform, mut frames) = (None, true, 0);
        for (data, tag) in batch.iter() {
            let head = Head::of_tag(tag).with(0);
            check_frame(head.kind, data.len(), self.limit, self.max_bytes)?;
            is_uniform &= *first.get_or_insert(head) == head;
            frames += 1;
        }
        let body_of = |data| if is_uniform { batch.share(data) } else { Bytes::copy_from_slice(data) };
        session.handle_frames(
            batch.iter().map(|(data, tag)| Frame { head: Head::of_tag(tag), body: body_of(data) }),
            arrived_at,
        )?;
        Ok(frames)
    }
}
