//! Sends a handshake's pages, makes room for the peer's, and takes a link's events.

use crate::Address;
use crate::Result;
use crate::control::context::Context;
use crate::link::{CloseCause, LinkEvent, Look, OpenEndpoint, OpenLink, PollScope, PostError};
use crate::memory::{Pool, PoolSize};
use crate::protocol::HANDSHAKE_PAGE;

pub fn send_page(context: &Context, link: &mut OpenLink, page: &[u8]) -> Result<()> {
    let staged = context.poller().staging.take(page.len())?.into_copy_of(page.into());
    link.send(&[], &[staged], 0).map_err(|error| match error {
        // The queue is empty, so the link is closing.
        PostError::Busy => CloseCause::Peer.error_once_open(),
        PostError::Failed(error) => error,
    })
}

pub fn post_handshake_receives(link: &mut OpenLink, count: usize) -> Result<()> {
    let Some(device) = link.device() else { return Ok(()) };
    let pool = Pool::recycled(PoolSize { count, size: HANDSHAKE_PAGE })?;
    device.post_receives(&|| pool.take())
}

/// The events of a link that matter to its handshake.
pub enum Event {
    Connected { local: Address, data: Vec<u8> },
    EndpointOpened(Box<OpenEndpoint>),
    Page(Vec<u8>),
    Closed(CloseCause),
}

/// One at a time, as the next event may be for the connection that this event makes.
pub fn next_event(link: &mut OpenLink) -> Option<Event> {
    link.poll(Look { scope: PollScope::All, is_spinning: false });
    loop {
        return Some(match link.next_event()? {
            LinkEvent::Connected { local, data } => Event::Connected { local, data },
            LinkEvent::EndpointOpened(opened) => Event::EndpointOpened(opened),
            LinkEvent::Received(page) => Event::Page(page.to_vec()),
            LinkEvent::InPlace { page, .. } => Event::Page(page.to_vec()),
            LinkEvent::Closed(cause) => Event::Closed(cause),
            LinkEvent::Completed(_) | LinkEvent::Writable => continue,
        });
    }
}
