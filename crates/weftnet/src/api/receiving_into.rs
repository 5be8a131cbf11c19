//! Receiving into the caller's memory.
//!
//! A pending call guesses which message will be its own from the number of calls ahead, and names its region as that one's
//! target. A wrong guess costs a copy: the message is moved out of the region before anything else goes in.

use super::handle::Handle;
use super::handle_receiving::{Reader, Received};
use super::unread::Unread;
use crate::protocol::LARGE_MESSAGE;
use crate::{Error, ErrorKind, Region, Result};

pub async fn receive_into(handle: &Handle, region: &mut Region) -> Result<Option<(usize, u64)>> {
    region.check_unlent()?;
    let mut call = PendingCall { handle, region, named_index: None, has_named: false };
    let calls_ahead = handle.receive_order.len();
    if calls_ahead > 0 {
        call.name_target(calls_ahead);
    }
    let _order = handle.receive_order.enter().await;
    loop {
        call.name_target(0);
        match handle
            .receive_as(call.named_index.map_or(Reader::AnyHandle, Reader::NamingTarget), |unread| unread.next_len())
            .await?
        {
            Received::Ended => return Ok(None),
            Received::Placed(len, tag) => {
                call.named_index = None;
                return Ok(Some((len, tag)));
            }
            Received::Found(_) => call.abandon_target(),
        }
        call.region.wait_for_writers().await;
        let copied = call.copy_next()?;
        if copied.is_some() {
            return Ok(copied);
        }
    }
}

struct PendingCall<'a> {
    handle: &'a Handle,
    region: &'a mut Region,
    /// The index of the message that the region is the target of.
    named_index: Option<u64>,
    has_named: bool,
}

impl PendingCall<'_> {
    fn name_target(&mut self, calls_ahead: usize) {
        let (index, is_at_hand) = {
            let unread = self.handle.unread.lock();
            (unread.messages_read + calls_ahead as u64, calls_ahead == 0 && unread.next_len().is_some())
        };
        if is_at_hand || self.named_index == Some(index) || self.region.size() < LARGE_MESSAGE {
            return;
        }
        self.abandon_target();
        let Ok(target) = self.region.target() else { return };
        let is_named = self.handle.shared.update(|connection| {
            let targets = &mut self.handle.unread.lock().targets;
            if targets.contains_key(&index) || connection.is_placed_or_here(index) {
                return false;
            }
            let is_named = connection.name_target(index, target.clone());
            targets.extend(is_named.then_some((index, target)));
            is_named
        });
        self.named_index = is_named.then_some(index);
        self.has_named |= self.named_index.is_some();
    }

    fn abandon_target(&mut self) {
        let Some(index) = self.named_index.take() else { return };
        self.handle.shared.update(|connection| {
            let target = self.handle.unread.lock().targets.remove(&index);
            if let Some(target) = target {
                connection.abandon_target(index, target);
            }
        });
    }

    /// `None` if another reader has taken the message meanwhile.
    fn copy_next(&mut self) -> Result<Option<(usize, u64)>> {
        let size = self.region.size();
        let take_if_it_fits = |unread: &mut Unread| match unread.next_len() {
            Some(len) if len > size => Err(len),
            _ => Ok(unread.next()),
        };
        let Some(room) = self.region.get_mut() else { return Ok(None) };
        let message = self.handle.read_unread(take_if_it_fits).map_err(|len| {
            let cause = format!("the next message has {len} bytes, and the region {size}");
            self.handle.at_peer(Error::new(ErrorKind::MessageSize, cause))
        })?;
        let Some(message) = message else { return Ok(None) };
        room[..message.data.len()].copy_from_slice(&message.data);
        Ok(Some((message.data.len(), message.tag)))
    }
}

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        self.abandon_target();
        // A caller that gives up at a deadline wants to use its region at once, and the peer may still be writing this one.
        let is_to_be_replaced = self.has_named && self.region.is_being_written() && self.region.is_whole_allocation();
        if is_to_be_replaced && let Ok(zeroed) = Region::new(self.region.size()) {
            *self.region = zeroed;
        }
    }
}
