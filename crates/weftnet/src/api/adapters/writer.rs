//! Sending for callers that poll.

use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::pending::Pending;
use crate::connection::Overflow;
use crate::{Connection, Result};

pub struct Writer {
    room: Pending<Result<()>>,
    ending: Pending<Result<()>>,
    pub connection: Connection,
}

impl Writer {
    pub fn new(connection: &Connection) -> Self {
        Self { room: Pending::none(), ending: Pending::none(), connection: connection.clone() }
    }

    /// Sends all of the message or, while it is pending, none.
    pub fn poll_send(&mut self, context: &mut Context<'_>, data: &[u8]) -> Poll<Result<()>> {
        loop {
            let budget = ready!(coop::poll_proceed(context));
            let is_sent = self.connection.0.try_send(data, 0, Overflow::StageWithoutBuffer)?;
            if is_sent {
                budget.made_progress();
                self.room = Pending::none();
                return Poll::Ready(Ok(()));
            }
            drop(budget);
            ready!(self.room.poll_or_start(context, || wait_for_room(self.connection.clone(), data.len())))?;
        }
    }

    pub fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.room = Pending::none();
        self.ending.poll_or_start(context, || {
            let handle = self.connection.0.clone();
            async move { handle.end(|| handle.send_order.enter_when_free()).await }
        })
    }
}

/// Returns when a send is worth another try. Unlike a permit, it leaves the way free for other sends meanwhile.
async fn wait_for_room(connection: Connection, len: usize) -> Result<()> {
    let handle = &connection.0;
    drop(handle.send_order.enter_when_free().await);
    let attempt = || {
        let Some(_order) = handle.send_order.try_enter() else { return Ok(Some(())) };
        handle.find_room(len)
    };
    handle.until_room(attempt).await
}
