//! Seals the pages that a rail sends, and opens those that it receives.

use std::time::{Duration, Instant};

use super::io::Io;
use crate::Result;
use crate::link::Capabilities;
use crate::memory::{Span, Staging, VolatileSliceMut};
use crate::protocol::{CONTROL_PAGE, Transmit};
use crate::tls::{Cipher, TAG};

/// Anyone on the path can keep bytes coming. They count as life for this many timeouts after the last page that opened.
const TIMEOUTS_FOR_A_PAGE: u32 = 4;

/// What a link can do once its pages are sealed. `max_page` is the largest that the peer can receive.
pub fn sealed_capabilities(link: Capabilities, max_page: usize) -> Capabilities {
    let max_message = link.max_message.min(max_page).min(Staging::LARGEST).saturating_sub(TAG);
    // A read or a write would cross in clear.
    Capabilities { max_message, has_remote_memory: false, ..link }
}

pub struct Sealing {
    cipher: Cipher,
    last_opened: Instant,
    /// The peer can read the memory that is sent from, so no page may be in clear there even for a moment.
    exposes_sends: bool,
}

impl Sealing {
    pub fn new(cipher: Cipher, link: &Capabilities, now: Instant) -> Self {
        Self { cipher, last_opened: now, exposes_sends: link.exposes_sends }
    }

    /// Replaces a page by a sealed copy: in its head if it fits there, and otherwise as its only part. What it was made of
    /// stays as it is, to be sealed anew if it has to be sent again.
    pub fn seal(&mut self, io: &Io, page: &mut Transmit<Span>) -> Result<()> {
        let (head, parts) = (page.head.take(), std::mem::take(&mut page.parts));
        let len = head.len() + parts.iter().map(Span::len).sum::<usize>() + TAG;
        let mut seal_into = |copy: &mut [u8]| {
            copy[..head.len()].copy_from_slice(&head);
            VolatileSliceMut::from(&mut copy[head.len()..]).fill_from_all(parts.iter().map(Span::as_volatile));
            self.cipher.seal(copy)
        };
        if len <= CONTROL_PAGE {
            page.head.extend(std::iter::repeat_n(0, len));
            return seal_into(&mut page.head);
        }
        let mut sealed = io.poller.staging.take(len)?;
        seal_into(&mut sealed)?;
        page.parts.push(if self.exposes_sends {
            io.poller.sealed_staging.take(len)?.into_copy_of(sealed.as_volatile())
        } else {
            sealed.freeze()
        });
        Ok(())
    }

    /// Returns the page's length without its tag.
    pub fn open(&mut self, page: &mut [u8], now: Instant) -> Option<usize> {
        let len = self.cipher.open(page)?;
        self.last_opened = now;
        Some(len)
    }

    /// Whether bytes that have finished no page still show that the peer is there.
    pub fn believes_activity(&self, peer_timeout: Duration, now: Instant) -> bool {
        now < self.last_opened + TIMEOUTS_FOR_A_PAGE * peer_timeout
    }
}
