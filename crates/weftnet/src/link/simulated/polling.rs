//! Turns what has arrived at a link's end into events, and serves the peer's reads and writes.

use std::time::Instant;

use super::end::{Completion, End, Packet};
use super::{Network, READABLE, address_of};
use crate::link::{CloseCause, LinkId, QueueEvent};
use crate::rma::DeviceId;
use crate::seeded::cover;

impl Network {
    pub(super) fn poll_link(&mut self, link: LinkId, events: &mut Vec<QueueEvent>) {
        self.take_completions(link, self.clock.now(), events);
        let mut cause = self.ends[&link].is_closing.then_some(CloseCause::Local);
        while let Some(packet) = self.take_packet(link) {
            if let Err(own_cause) = self.handle_packet(link, packet, events) {
                cause.get_or_insert(own_cause);
                break;
            }
        }
        if let Some(cause) = cause {
            if let (CloseCause::Peer, Some((last, _))) = (&cause, self.ends[&link].completions.0.back()) {
                // The peer confirmed these before it closed.
                self.take_completions(link, *last, events);
            }
            self.place_writes(link);
            self.close(link);
            self.ends.remove(&link);
            events.push(QueueEvent::Closed { link, cause });
        }
    }

    fn take_completions(&mut self, link: LinkId, until: Instant, events: &mut Vec<QueueEvent>) {
        let end = self.ends.get_mut(&link).unwrap();
        while let Some(Completion { number, bytes }) = end.completions.pop_due(until) {
            let operation = end.operations.remove(&number).unwrap();
            if let Some(target) = operation.target {
                assert!(target.write_at(0, bytes[..].into()));
            }
            events.push(QueueEvent::Completed { link, context: operation.context });
        }
    }

    fn take_packet(&mut self, link: LinkId) -> Option<Packet> {
        self.next_packet_due(self.ends.get(&link)?)?;
        self.ends.get_mut(&link)?.packets.pop_due(self.clock.now())
    }

    /// When an end's next packet can be handled. A message waits for a receive, and holds up all that is behind it.
    pub(super) fn next_packet_due(&self, end: &End) -> Option<Instant> {
        let (due, packet) = end.packets.0.front()?;
        let receives = end.receives.as_ref().unwrap_or(&self.adapters[end.host].shared_receives);
        let needs_receive = matches!(packet, Packet::Message { .. }) && !self.profile.capabilities.receives_in_place;
        (!needs_receive || !receives.is_empty()).then_some(*due)
    }

    /// An error closes the link.
    fn handle_packet(&mut self, link: LinkId, packet: Packet, events: &mut Vec<QueueEvent>) -> Result<(), CloseCause> {
        if !matches!(packet, Packet::Write { .. }) {
            self.place_writes(link);
        }
        let end = self.ends.get_mut(&link).unwrap();
        let (peer, device) = (end.peer, DeviceId(end.rail as u64));
        let (confirmed, bytes) = match packet {
            Packet::Close(cause) => return Err(cause),
            Packet::Accept(data) => {
                events.push(QueueEvent::Connected { link, local: address_of(end.host, end.rail), data });
                return Ok(());
            }
            Packet::Message { bytes, confirm, .. } if self.profile.capabilities.receives_in_place => {
                cover("a page is read in place");
                self.adapters[end.host].unread.push((link, bytes));
                events.push(QueueEvent::Completed { link, context: READABLE });
                (confirm, Vec::new())
            }
            Packet::Message { bytes, remote_data, confirm } => {
                let own_link = end.receives.is_some().then_some(link);
                let receives = end.receives.as_mut().unwrap_or(&mut self.adapters[end.host].shared_receives);
                let mut buffer = receives.pop_front().unwrap();
                buffer.get_mut(..bytes.len()).ok_or(CloseCause::MessageTooLarge)?.copy_from_slice(&bytes);
                buffer.truncate(bytes.len());
                events.push(QueueEvent::Received { link: own_link, buffer, remote_data });
                (confirm, Vec::new())
            }
            Packet::Write { to, bytes, confirm } => {
                end.unplaced_writes.push((to, bytes));
                if self.profile.capabilities.confirms_writes {
                    self.place_writes(link);
                } else {
                    cover("a write completes before it is in memory");
                }
                (confirm, Vec::new())
            }
            Packet::Read { from, len, number } => (Some(number), self.keys.read(device, from, len)),
        };
        if let Some(number) = confirmed {
            self.complete(peer, Completion { number, bytes });
        }
        Ok(())
    }

    fn place_writes(&mut self, link: LinkId) {
        let end = self.ends.get_mut(&link).unwrap();
        for (to, bytes) in end.unplaced_writes.drain(..) {
            self.keys.write(DeviceId(end.rail as u64), to, &bytes);
        }
    }
}
