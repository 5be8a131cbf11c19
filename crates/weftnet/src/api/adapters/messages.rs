use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};
use tokio::task::coop;

use super::pending::Pending;
use crate::api::unread::Unread;
use crate::{Connection, Message, Result};

/// A connection's messages as a [`Stream`], from [`Connection::messages`].
#[must_use = "streams do nothing unless they are polled"]
pub struct Messages {
    waiting: Pending<Result<Option<Message>>>,
    connection: Connection,
    is_over: bool,
}

impl Messages {
    pub(in crate::api) fn new(connection: &Connection) -> Self {
        Self { waiting: Pending::none(), connection: connection.clone(), is_over: false }
    }

    pub(super) fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        let budget = ready!(coop::poll_proceed(context));
        let at_hand = self.connection.0.read_unread(Unread::next_record);
        if at_hand.is_some() {
            budget.made_progress();
            self.waiting = Pending::none();
            return Poll::Ready(Ok(at_hand));
        }
        drop(budget);
        self.waiting.poll_or_start(context, || {
            let handle = self.connection.0.clone();
            async move { handle.receive(Unread::next).await }
        })
    }
}

impl Stream for Messages {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_over {
            return Poll::Ready(None);
        }
        let next = ready!(self.poll_recv(context)).transpose();
        self.is_over = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }
}

impl FusedStream for Messages {
    fn is_terminated(&self) -> bool {
        self.is_over
    }
}

impl fmt::Debug for Messages {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Messages").field(&self.connection).finish()
    }
}
