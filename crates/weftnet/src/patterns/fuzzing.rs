//! Feeds arbitrary bytes to the decoders of calls and topics, for the fuzz target and a property test. Nothing
//! here may panic.

use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use serde::de::IgnoredAny;

use crate::calls::{self, Client, Failure, NewCall, Server, ServerTerms};
use crate::channels::simulation::Wire;
use crate::channels::{Body, BodyRef, Frame, FrameLimit, Head, Open, Outbox, check_frame};
use crate::error::closed;
use crate::topics::{self, Feed, Inboxes, Terms};
use crate::value::decode;
use crate::{Address, Result, Topic, WhenSlow};

const MAX_BYTES: usize = 200;

/// Cuts the input into messages, each after three bytes: its kind and channel, its argument, and its length.
fn for_each_frame(mut input: &[u8], limit: FrameLimit, mut handle: impl FnMut(Frame) -> Result<()>) -> Result<()> {
    while let Some((&[first, argument, len], rest)) = input.split_first_chunk() {
        let (head, data);
        (data, input) = rest.split_at(rest.len().min(len.into()));
        head = Head::new(first & 15, u32::from(first >> 4 & 3)).with((argument % 4).into());
        check_frame(head.kind, data.len(), limit, MAX_BYTES)?;
        handle(Frame { head, body: Bytes::copy_from_slice(data) })?;
    }
    Ok(())
}

/// It takes two frames, and queues the rest.
fn outbox() -> Outbox {
    Outbox::new(Wire::new(2))
}

fn server(input: &[u8], now: Instant) -> Result<()> {
    let mut server = Server::new(ServerTerms::new([false, true], Some(2), MAX_BYTES), outbox(), MAX_BYTES);
    for_each_frame(input, calls::frame_limit, |frame| {
        let Some(call) = server.handle_frame(frame, now)? else { return Ok(()) };
        let decoded = call.head.decode_headers().and_then(|_| decode::<IgnoredAny>(call.request));
        server.poll_start(call.key, now, Waker::noop())?;
        server.poll_item(call.key, now, Waker::noop())?;
        if !call.head.streams_request {
            server.finish(call.key, decoded.map(|_| Some(Body::EMPTY)).map_err(Failure::BadRequest), now);
        }
        Ok(())
    })
}

fn client(input: &[u8], address: &Address, now: Instant) -> Result<()> {
    let mut client = Client::default();
    client
        .add_session(
            address,
            Default::default(),
            outbox(),
            Open { max_bytes: 0, additions: Bytes::copy_from_slice(input) },
            now,
        )
        .ok();
    let additions = calls::server_additions(Some(2), &["m"], true)?.into();
    let session =
        client.add_session(address, Default::default(), outbox(), Open { max_bytes: MAX_BYTES, additions }, now)?;
    for streams in [false, true, true] {
        let (method, frame, timeout) = ("m".into(), Body::EMPTY, None);
        let (expects_stream, streams_request) = (streams, streams);
        client.start(
            NewCall { method, frame, request_bytes: 0, expects_stream, streams_request, is_idempotent: true, timeout },
            now,
        )?;
    }
    let outcome = for_each_frame(input, calls::frame_limit, |frame| {
        client.poll_item(1, now, Waker::noop()).ok();
        client.poll_send(1, &Body::EMPTY, now, Waker::noop()).ok();
        client.handle_frame(session, frame, now)
    });
    client.handle_close(session, &closed("fuzzed"), now);
    outcome
}

fn publisher(input: &[u8], address: &Address, now: Instant) -> Result<()> {
    let mut feed = Feed::new(None);
    let id = feed.add_subscriber(address, outbox(), MAX_BYTES);
    let outcome = for_each_frame(input, topics::frame_limit, |frame| {
        feed.handle_frame(id, frame, now)?;
        feed.publish(Topic::from("é"), BodyRef::EMPTY, true, now).map(drop)
    });
    feed.stats();
    feed.handle_close(id, now);
    outcome
}

fn subscriber(input: &[u8], address: &Address, now: Instant) -> Result<()> {
    let mut inboxes = Inboxes::default();
    let terms = Terms { filters: ["a".into()].into(), when_slow: WhenSlow::Latest, window: 100 };
    let (kept, leaving) = (inboxes.subscribe(terms.clone())?, inboxes.subscribe(terms)?);
    let source = inboxes.add_source();
    let link = inboxes.handle_open(source, address, outbox(), &topics::publisher_additions(None))?;
    inboxes.unsubscribe(leaving);
    let outcome = for_each_frame(input, topics::frame_limit, |frame| inboxes.handle_frame(link, frame, now));
    inboxes.poll_delivery(kept, now, Waker::noop());
    inboxes.handle_close(link, false);
    outcome
}

/// The first byte chooses the decoder.
pub fn patterns(input: &[u8]) {
    let (Some((choice, input)), Ok(address)) = (input.split_first(), Address::new("127.0.0.1", 1, None)) else {
        return;
    };
    let now = Instant::now();
    let outcome = match choice % 4 {
        0 => server(input, now),
        1 => client(input, &address, now),
        2 => publisher(input, &address, now),
        _ => subscriber(input, &address, now),
    };
    drop(outcome);
}

#[cfg(test)]
mod tests {
    use crate::seeded::for_each_seed;

    #[test]
    fn no_input_makes_a_decoder_panic() {
        for_each_seed(0..20_000, |mut random| {
            let mut byte = |_| {
                let bound = random.pick(&[1, 4, 32, 256]);
                random.below(bound) as u8
            };
            super::patterns(&(0..80).map(&mut byte).collect::<Vec<_>>());
        });
    }
}
