//! Seals the pages that a rail sends, and opens those that it receives.

use super::Io;
use crate::Result;
use crate::error::incapable;
use crate::memory::{Span, VolatileSliceMut};
use crate::protocol::{CONTROL_PAGE, Transmit};
use crate::tls::{Cipher, TAG};
use crate::transport::Capabilities;

/// A page is copied, sealed and sent while it is in the processor's cache, and the peer opens it while the next is sealed.
const LARGEST_SEALED_PAGE: usize = 1 << 20;

/// What a link can do once its pages are sealed. `max_page` is the largest that the peer can receive.
pub fn sealed_capabilities(link: Capabilities, max_page: usize) -> Capabilities {
    let max_message = link.max_message.min(max_page).min(LARGEST_SEALED_PAGE).saturating_sub(TAG);
    // A read or a write would cross in clear.
    Capabilities { max_message, has_remote_memory: false, ..link }
}

/// Replaces a page by a sealed copy: in its head if it fits there, and otherwise as its only part. What it was made of stays
/// as it is, to be sealed anew if it has to be sent again.
pub fn seal(cipher: &mut Cipher, io: &Io, page: &mut Transmit<Span>) -> Result<()> {
    if page.write.is_some() {
        return Err(incapable("the peer has asked for a remote write, which cannot be encrypted"));
    }
    let head_len = page.head.len();
    let len = head_len + page.parts.iter().map(Span::len).sum::<usize>() + TAG;
    if len <= CONTROL_PAGE {
        page.head.extend(std::iter::repeat_n(0, len - head_len));
        concatenate(&page.parts.take(), &mut page.head[head_len..]);
        return cipher.seal(&mut page.head);
    }
    let mut sealed = io.staging.take(len)?;
    sealed[..head_len].copy_from_slice(&page.head.take());
    concatenate(&page.parts.take(), &mut sealed[head_len..]);
    cipher.seal(&mut sealed)?;
    page.parts.push(sealed.freeze());
    Ok(())
}

pub fn concatenate(parts: &[Span], into: &mut [u8]) -> usize {
    let mut len = 0;
    for part in parts {
        len += VolatileSliceMut::from(&mut into[len..]).fill(part.as_volatile());
    }
    len
}
