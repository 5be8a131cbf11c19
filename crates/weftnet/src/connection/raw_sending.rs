//! Gathers a message for a connection with no protocol.

use super::Engine;
use super::channel::{Channel, Kind, Need};
use super::{Part, Spill};
use crate::Result;
use crate::memory::SpanMut;
use crate::table::Id;

impl Engine {
    /// Copied parts share one buffer. If a message has more parts than the provider gathers, all are copied.
    pub(super) fn send_raw(&mut self, id: Id, parts: Vec<Part<'_>>, spill: Spill) -> Result<bool> {
        let most_parts = match &self.channel(id)?.kind {
            Kind::Raw(raw) => raw.open.as_ref().map_or(1, |open| open.link.capabilities.max_gather),
            Kind::Messages(_) => 1,
        };
        let is_gathered =
            parts.len() <= most_parts && parts.iter().any(|part| matches!(part, Part::Lent(span) if !span.is_empty()));
        let copied: usize =
            parts.iter().filter(|part| !is_gathered || matches!(part, Part::Copied(_))).map(Part::len).sum();
        let needs_room = copied > 0 || !is_gathered;
        let mut room = if needs_room { self.take_any_buffer(id)? } else { None };
        if needs_room && room.is_none() {
            room = (spill == Spill::Always).then(|| SpanMut::zeroed(copied)).transpose()?;
            if room.is_none() {
                self.stall(id, Need { charge: 0, buffer: true });
                return Ok(false);
            }
        }
        let mut spans = Vec::new();
        if is_gathered {
            for part in parts.into_iter().filter(|part| part.len() > 0) {
                match part {
                    Part::Lent(span) => spans.push(span),
                    Part::Copied(bytes) => {
                        spans.extend(room.as_mut().map(|room| room.split_to(bytes.len()).into_copy_of(bytes)))
                    }
                }
            }
        } else if let Some(mut room) = room.take() {
            room.truncate(copied);
            let mut at = 0;
            for part in &parts {
                let bytes = match part {
                    Part::Copied(bytes) => *bytes,
                    Part::Lent(span) => span.as_volatile(),
                };
                at += room.as_volatile_mut().skip(at).fill(bytes);
            }
            spans.push(room.freeze());
        }
        let Some(Channel { kind: Kind::Raw(raw), .. }) = self.channels.get_mut(id) else { return Ok(false) };
        let is_sent = raw.send(&mut *self.io.transport, &spans)?;
        if !is_sent {
            self.stall(id, Need { charge: 0, buffer: false });
        }
        Ok(is_sent)
    }
}
