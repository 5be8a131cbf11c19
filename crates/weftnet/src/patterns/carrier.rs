//! Carries frames between one connection and the rules.

use std::task::Waker;
use std::time::{Duration, Instant};

use scopeguard::ScopeGuard;

use super::background::current_runtime;
use super::waiting::wait;
use crate::error::{check_range, closed};
use crate::frames::{Frame, FrameLimit, FrameReader, FrameWriter, Loan, MAX_MESSAGE_BYTES, Open, Part, Transmit, Wait};
use crate::protocol::{MAX_MESSAGE, Pattern};
use crate::{Buffers, Connection, ConnectionOptions, Error, ErrorKind, Protocol, Result};

/// Asking the network costs several system calls, so a busy connection does it only this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// One connection's part of the rules.
pub trait Session: Send + Sync + 'static {
    /// Whether its frames should stay with it if the connection is already dead, so that they can go by another.
    const RESENDS: bool = false;

    fn handle_frames(&self, frames: Vec<Frame>) -> Result<()>;
    fn poll_transmits(&self, waker: &Waker) -> Wait<Option<Vec<Transmit>>>;
    /// Called once, and last. The error is `None` if either end had sent all that it meant to.
    fn handle_close(&self, error: Option<&Error>);
}

/// How an end opens its connections.
#[derive(Clone)]
pub struct Opening {
    limit: FrameLimit,
    /// The largest value or message that it accepts.
    pub max_bytes: usize,
    pub additions: Vec<u8>,
}

impl Opening {
    /// Changes the user's options into those of the pattern's connections.
    pub fn new(options: &mut ConnectionOptions, pattern: Pattern, limit: FrameLimit) -> Result<Self> {
        if options.protocol == Protocol::Raw || options.send == Buffers::None || options.receive == Buffers::None {
            return Err(Error::new(ErrorKind::InvalidInput, "calls and topics speak the weftnet protocol, both ways"));
        }
        let max_bytes = std::mem::replace(&mut options.max_message, MAX_MESSAGE_BYTES);
        options.pattern = pattern;
        check_range("`max_message_size`", max_bytes, 0, MAX_MESSAGE)?;
        Ok(Self { limit, max_bytes, additions: Vec::new() })
    }

    /// Exchanges the first frames. If that fails or the future is dropped, the connection is destroyed.
    pub async fn open(&self, connection: Connection) -> Result<(Carrier, Open)> {
        let guarded = scopeguard::guard(connection, |connection| connection.destroy());
        let mut reader = FrameReader::new(self.limit, self.max_bytes);
        for transmit in FrameWriter::opening(self.max_bytes, &self.additions) {
            send(&guarded, transmit).await?;
        }
        loop {
            let message =
                guarded.recv().await?.ok_or_else(|| closed("the peer is closing").at(guarded.remote_address()))?;
            let first = reader.handle_message(&message.data, message.tag)?;
            if let Some(frame) = first {
                let open = Open::of(frame)?;
                return Ok((Carrier { connection: ScopeGuard::into_inner(guarded), reader }, open));
            }
        }
    }
}

pub struct Carrier {
    pub connection: Connection,
    reader: FrameReader,
}

impl Carrier {
    /// Runs until the connection has closed. Dropping the future destroys it, even before the first poll.
    pub fn run<S: Session>(self, session: S) -> impl Future<Output = ()> + Send + use<S> {
        let Self { connection, mut reader } = self;
        let outcome = Err(closed("the connection was destroyed"));
        let mut state = scopeguard::guard((connection, session, outcome), |(connection, session, outcome)| {
            connection.destroy();
            session.handle_close(outcome.as_ref().err());
        });
        async move {
            let (connection, session, outcome) = &mut *state;
            let carried = tokio::select! {
                biased;
                () = send_all(connection, session) => Ok(()),
                received = receive_all(connection, &mut reader, session) => received,
            };
            *outcome = carried.map_err(|error| error.at(connection.remote_address()));
            if outcome.is_ok() {
                // It waits for as long as the peer lives. It fails if the peer has closed before a last frame of this
                // end's, which it then has no use for.
                connection.close_within(Duration::MAX).await.ok();
            }
        }
    }
}

async fn send(connection: &Connection, Transmit { tag, data }: Transmit) -> Result<()> {
    match data {
        Part::Bytes(bytes) => connection.send_tagged(bytes, tag).await,
        Part::Lent(loan) => send_lent(connection, loan, tag).await,
    }
}

/// A send is given up only as its connection closes, and the memory may be in use until then.
async fn send_lent(connection: &Connection, loan: Loan, tag: u64) -> Result<()> {
    let loan = scopeguard::guard(loan, |loan| {
        let connection = connection.clone();
        let hold_until_closed = async move {
            connection.closed().await.ok();
            drop(loan);
        };
        current_runtime().map(|runtime| runtime.spawn(hold_until_closed)).ok();
    });
    connection.send_spans(&[], std::slice::from_ref(&loan.span), tag).await?;
    ScopeGuard::into_inner(loan);
    Ok(())
}

/// Returns when the session has finished. If a send fails, what has arrived is still to be handled, so it leaves the
/// report to the receiving side.
async fn send_all<S: Session>(connection: &Connection, session: &S) {
    let (mut checked_at, mut is_live) = (Instant::now(), true);
    let mut poll_transmits = |waker: &Waker| {
        if S::RESENDS && checked_at.elapsed() > CHECK_INTERVAL {
            (checked_at, is_live) = (Instant::now(), connection.is_live_after_polling());
        }
        if is_live { session.poll_transmits(waker) } else { Wait::Until(None) }
    };
    while let Some(transmits) = wait(&mut poll_transmits).await {
        for transmit in transmits {
            let Err(error) = send(connection, transmit).await else { continue };
            // A failed send ends the connection, or a frame would be missing. If the peer has closed, it is ending already.
            if error.kind() != ErrorKind::Closed {
                connection.fail(error);
            }
            return std::future::pending().await;
        }
    }
}

/// Returns when the peer has ended.
async fn receive_all(connection: &Connection, reader: &mut FrameReader, session: &impl Session) -> Result<()> {
    while let Some(batch) = connection.recv_many().await? {
        let frames = batch.iter().filter_map(|(data, tag)| reader.handle_message(data, tag).transpose());
        session.handle_frames(frames.collect::<Result<_>>()?)?;
        // The tasks that those frames have woken run before this one polls the network again.
        tokio::task::yield_now().await;
    }
    Ok(())
}
