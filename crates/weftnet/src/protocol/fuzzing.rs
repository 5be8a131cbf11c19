//! Feeds arbitrary bytes to the decoders, for the fuzz targets and the property tests. Nothing here may panic, except
//! the checks of what must hold whatever the peer sends.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::record::{Record, RecordTotals, fragmented_charge};
use super::{
    Content, Declined, Delivery, Frame, Greeting, Handshake, Header, Hello, Keys, MoveAnswer, OutgoingMessage, Pattern,
    Payload, Place, RailTerms, Refusal, Secret, Session, Side, Step, UpperLayer,
};
use crate::Result;
use crate::memory::{Source, VolatileSlice};
use crate::rma::RemoteAddress;
use crate::tls::Tls;

const WINDOW: u64 = 4096;
const MAX_MESSAGE: usize = 8192;

impl Payload for Bytes {
    fn of(bytes: Vec<u8>) -> Self {
        bytes.into()
    }

    fn size(&self) -> usize {
        self.len()
    }

    fn take_front(&mut self, len: usize) -> Self {
        self.split_to(len.min(self.len()))
    }
}

/// An upper layer that has no use for its frames.
pub(super) struct Ignore;

impl UpperLayer<Bytes> for Ignore {
    fn handle_frame(&mut self, _: &mut Session<Bytes>, _: Frame, _: VolatileSlice<'_>) -> Result<()> {
        Ok(())
    }
}

pub(crate) fn hello(rails: u8) -> Hello {
    let (timeout, member, metadata) = (Some(Duration::from_secs(1)), None, Vec::new());
    Hello {
        sends: true,
        receives: true,
        rails,
        credits: 4,
        max_page: 512,
        window: WINDOW,
        max_message: MAX_MESSAGE,
        timeout,
        member,
        metadata,
        generation: 0,
        pattern: Pattern::Plain,
        resume_timeout: None,
        pages_received: 0,
    }
}

pub(super) fn terms(peer_credits: u16, own_credits: u16) -> RailTerms {
    RailTerms { peer_credits, own_credits, ..RailTerms::default() }
}

/// Cuts the input into pieces, each after a byte of its length.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = input.split_first()?;
        let piece;
        (piece, input) = rest.split_at(rest.len().min(len.into()));
        Some(piece)
    })
}

/// A connection request, then the pages of a handshake.
pub fn handshake(input: &[u8]) {
    let mut pieces = pieces(input);
    let request = pieces.next().unwrap_or_default();
    Refusal::decode(request).map(Refusal::error);
    let Ok(theirs) = Greeting::decode(request) else { return };
    let secret = theirs.has_secret().then(|| Secret(b"a secret that the fuzzer cannot guess"[..].into()));
    let ours = theirs.answer([0; 24], secret.is_some(), 0).with_tls(theirs.tls());
    let tls = theirs.tls().and_then(|_| Tls::anonymous().accept().ok());
    let Ok(mut handshake) = Handshake::new(Side::Acceptor, secret.clone(), tls, ours, theirs) else { return };
    for page in pieces {
        // A hello is decoded only behind a MAC, which the fuzzer would never hit.
        Hello::decode(page).ok();
        match handshake.handle_page(page) {
            Ok(Step::Hello(theirs)) => {
                assert!(secret.is_none(), "a stranger got past the secret");
                assert!(Session::<Bytes>::new(&hello(1), &theirs, usize::MAX, usize::MAX).outbound.max_payload() >= 64);
            }
            Ok(Step::SendTls(_)) => {}
            Ok(Step::SendProof(_) | Step::Proved) => assert!(secret.is_none(), "a stranger proved the secret"),
            Ok(Step::Move(_) | Step::MoveAnswered(_)) => {
                assert!(secret.is_none(), "a stranger could ask to move");
                handshake.move_answer_page(&MoveAnswer::Declined(Declined::NotOffered));
            }
            Ok(Step::Refuse(_)) | Err(_) => return,
        }
    }
}

/// The pages of an open session. The first byte of each picks the rail, and what this end does meanwhile.
pub fn session(input: &[u8]) {
    let Some((&setup, input)) = input.split_first() else { return };
    let (rails, mut now) = (setup % 3 + 1, Instant::now());
    let pattern = if setup & 64 == 0 { Pattern::Plain } else { Pattern::Calls };
    let hello = Hello { resume_timeout: (setup >= 128).then_some(Duration::from_secs(1)), pattern, ..hello(rails) };
    let mut session = Session::<Bytes>::new(&hello, &hello, usize::MAX, usize::MAX);
    for rail in 0..rails {
        session.rails.add(rail.into(), terms(4, 4), now);
    }
    let mut unread = 0;
    for (&choice, page) in pieces(input).filter_map(<[u8]>::split_first) {
        if let Ok((header, body)) = Header::decode(page) {
            session.handle_page((choice % rails).into(), &header, Source::Borrowed(body.into()), now, &mut Ignore);
        }
        while let Some(delivery) = session.inbox_mut().pop() {
            if let Delivery::Records(records) = &delivery {
                assert!(RecordTotals::of(records.len(), |offset| Record::at(records, offset)).is_some());
            }
            if let Delivery::Message { stream: stream @ 1.., data, .. } = &delivery {
                session.free_stream_credit(*stream, data.len());
            }
            unread += delivery.charge();
            assert!(unread <= WINDOW.max(fragmented_charge(MAX_MESSAGE)), "the window was overrun");
        }
        match choice >> 5 {
            1 => _ = session.consume(std::mem::take(&mut unread), now),
            2 => session.answer_offer(Place::Library),
            3 => session.answer_offer(Place::Written(Keys::default().map(|_| Some(RemoteAddress::default())).into())),
            4 if !session.outbound.ended && session.outbound.admits(fragmented_charge(1000)) => {
                session.outbound.begin(1000, 0, choice & 4 != 0);
                session.outbound.supply(Bytes::from_static(&[0; 1000]));
            }
            5 => {
                session.end();
            }
            6 => {
                now += Duration::from_millis(300);
                session.handle_timeout(now);
            }
            7 if choice & 16 != 0 => _ = session.cancel_stream(1 + u32::from(choice & 1)),
            7 => {
                let mut message = Box::new(OutgoingMessage::new(3000, 0, choice & 4 != 0));
                message.supply(Bytes::from_static(&[0; 3000]).slice(..if choice & 8 == 0 { 3000 } else { 600 }));
                session.streams.push(1 + u32::from(choice & 1), 0, Content::Fragments(message), &session.outbound);
            }
            _ => {}
        }
        assert!((0..1000).any(|_| session.poll_transmit(u8::MAX, now).is_none()), "it sends for ever");
    }
}
