//! Gathers a raw message. Its copied parts share one buffer, and if the link cannot gather so many parts, all are copied.

use super::{Raw, RawCarrier};
use crate::connection::send::{Awaited, Interrupted, Outgoing, Overflow, Polled, Room, SendBuffers, SendOutcome};
use crate::error::closed;
use crate::link::{PostError, SendKey};
use crate::memory::{Part, Span, SpanMut};

impl Raw {
    pub fn send_copy(
        &mut self,
        buffers: &mut SendBuffers,
        message: &mut Outgoing<'_>,
        polled: Polled,
    ) -> Result<SendOutcome, Interrupted> {
        if let Some(Room::Bytes(copy)) = message.filled.take() {
            return self.post(&[copy.freeze()]);
        }
        let buffer = take_buffer(buffers, message.len(), message.overflow, polled)?;
        Ok(buffer.map_or(SendOutcome::Blocked(Awaited::Buffer), |buffer| {
            SendOutcome::NeedsCopy(Room::Bytes(buffer.into_target()))
        }))
    }

    pub fn send(
        &mut self,
        buffers: &mut SendBuffers,
        parts: &[Part<'_>],
        polled: Polled,
    ) -> Result<SendOutcome, Interrupted> {
        let carrier = self.carrier.as_ref().ok_or_else(|| closed("the connection is closed"))?;
        let has_uncopied = parts.iter().any(|part| matches!(part, Part::Uncopied(span) if !span.is_empty()));
        let is_gathered = has_uncopied && parts.len() <= carrier.link.info.capabilities.max_gather;
        let is_copied = |part: &&Part<'_>| !is_gathered || matches!(part, Part::Copied(_));
        let copied_len: usize = parts.iter().filter(is_copied).map(|part| part.bytes().len()).sum();

        let spans = if is_gathered && copied_len == 0 {
            gather(parts, None)
        } else {
            let buffer = take_buffer(buffers, copied_len, Overflow::StageWithoutBuffer, polled)?;
            let Some(buffer) = buffer else { return Ok(SendOutcome::Blocked(Awaited::Buffer)) };
            if is_gathered { gather(parts, Some(buffer)) } else { vec![concatenate(parts, buffer)] }
        };
        self.post(&spans)
    }

    pub fn block_if_link_is_full(&mut self) -> Option<Awaited> {
        self.is_busy |= self
            .carrier
            .as_ref()
            .is_some_and(|RawCarrier { raw, .. }| raw.unfinished() >= raw.link.capabilities.send_depth);
        self.is_busy.then_some(Awaited::Link)
    }

    fn post(&mut self, spans: &[Span]) -> Result<SendOutcome, Interrupted> {
        let open = self.carrier.as_mut().and_then(|RawCarrier { link, raw }| Some((link.device()?, raw)));
        let (device, raw) = open.ok_or_else(|| closed("the connection is closed"))?;
        match device.with_queue(|queue, _| raw.send(queue, spans, None, SendKey::None)) {
            Ok(()) => {
                self.sent += 1;
                self.bytes_sent += spans.iter().map(Span::len).sum::<usize>() as u64;
                Ok(SendOutcome::Queued)
            }
            Err(PostError::Busy) => {
                self.is_busy = true;
                Ok(SendOutcome::Blocked(Awaited::Link))
            }
            Err(PostError::Failed(error)) => Err(error.into()),
        }
    }
}

fn take_buffer(
    buffers: &mut SendBuffers,
    len: usize,
    overflow: Overflow,
    polled: Polled,
) -> Result<Option<SpanMut>, Interrupted> {
    match buffers.take_any(polled)? {
        None if overflow == Overflow::StageWithoutBuffer => Ok(Some(SpanMut::zeroed(len)?)),
        buffer => Ok(buffer),
    }
}

/// A span for each part, with the copied ones in `buffer`.
fn gather(parts: &[Part<'_>], mut buffer: Option<SpanMut>) -> Vec<Span> {
    let mut spans = Vec::new();
    for part in parts.iter().filter(|part| !part.bytes().is_empty()) {
        match (part, &mut buffer) {
            (Part::Uncopied(span), _) => spans.push(span.clone()),
            (Part::Copied(bytes), Some(buffer)) => spans.push(buffer.split_to(bytes.len()).into_copy_of(*bytes)),
            (Part::Copied(_), None) => {}
        }
    }
    spans
}

fn concatenate(parts: &[Part<'_>], mut buffer: SpanMut) -> Span {
    let len = buffer.as_volatile_mut().fill_from_all(parts.iter().map(Part::bytes));
    buffer.truncate(len);
    buffer.freeze()
}
