//! Pages that no honest peer sends.

use std::time::Instant;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::ErrorKind;
use crate::memory::Source;
use crate::protocol::fuzzing::{self, hello};
use crate::protocol::wire::END_SEEN;
use crate::protocol::{Ending, Frame, Greeting, Header, Session};

fn mostly_small_bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![8 => Just(0), 2 => 0..4u8, 1 => any::<u8>()], 0..most)
}

fn with_lengths(pieces: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    pieces.into_iter().flat_map(|piece| [vec![piece.len() as u8], piece].concat()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_page_breaks_a_session(setup: u8, pages in vec((any::<u8>(), 0x10..0x56u8, mostly_small_bytes(40)), 0..8)) {
        let page = |(sequence, (choice, kind, body)): (usize, (u8, u8, Vec<u8>))| {
            [&[choice], &Header { kind, sequence: sequence as u32, ..Header::default() }.encode()[..], &body].concat()
        };
        fuzzing::session(&[vec![setup], with_lengths(pages.into_iter().enumerate().map(page))].concat());
    }

    #[test]
    fn no_page_breaks_a_handshake(has_secret: bool, version in 1..=2u8, pages in vec((1..4u8, mostly_small_bytes(90)), 0..3)) {
        let pages = pages.into_iter().map(|(kind, body)| [&Header { kind, ..Header::default() }.encode()[..], &body].concat());
        let mut request = Greeting::new([1; 24], has_secret, 0, None).encode();
        request[5] = version;
        fuzzing::handshake(&with_lengths([request].into_iter().chain(pages)));
    }
}

/// Sends frames in sequence to a new session, and returns why it failed.
fn violation(header: Header, frames: &[(Frame, &[u8])]) -> String {
    let (mut session, now) = (Session::<Bytes>::new(&hello(1), &hello(1), usize::MAX, usize::MAX), Instant::now());
    session.rails.add(0, fuzzing::terms(4, 4), now);
    for (sequence, (frame, payload)) in frames.iter().enumerate() {
        let page =
            [&frame.encode(Header { sequence: header.sequence + sequence as u32, ..header })[..], payload].concat();
        let (header, body) = Header::decode(&page).unwrap();
        session.handle_page(0, &header, Source::Borrowed(body.into()), now, &mut fuzzing::Ignore);
    }
    let Some(Ending::Failed(error)) = session.ending() else { panic!("{frames:?} was accepted") };
    assert_eq!(error.kind(), ErrorKind::Protocol);
    error.to_string()
}

#[test]
fn every_counter_in_a_header_is_checked() {
    let plain = Header::default();
    for (header, words) in [
        (Header { messages_received: 1, ..plain }, "never sent"),
        (Header { consumed: 1, ..plain }, "more of the window"),
        (Header { pages_received: 1, ..plain }, "credits"),
        (Header { sequence: 1, ..plain }, "out of sequence"),
        (Header { flags: END_SEEN, ..plain }, "an end"),
    ] {
        assert!(violation(header, &[(Frame::Stop, b"")]).contains(words), "{words}");
    }
}

#[test]
fn every_length_and_number_in_a_frame_is_checked() {
    let first = |len| Frame::First { len, stream: 0, tag: 0 };
    let many_offers = vec![(Frame::Offer { len: 1, stream: 0, tag: 0 }, &b""[..]); 17];
    type Frames<'a> = &'a [(Frame, &'a [u8])];
    let cases: [(Frames, &str); 15] = [
        (&[(Frame::Records, &[9, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1])], "malformed"),
        (&[(Frame::Records, &[0, 0, 0, 0x80, 0, 0, 0, 0, 0, 0, 0x20, 0, 0, 0, 0, 0])], "malformed"),
        (&[(first(8193), b"")], "too large"),
        (&[(first(1), b"ab")], "longer than it said"),
        (&[(first(4000), b""), (first(200), b"")], "overran the window"),
        (&many_offers, "overran the window"),
        (&[(Frame::More { number: 3 }, b"a")], "not open"),
        (&[(first(9), b""), (Frame::Placed { number: 0, len: 9 }, b"")], "not granted"),
        (&[(Frame::Grant { number: 0, keys: None }, b"")], "not made"),
        (&[(Frame::End, b""), (first(0), b"")], "after its end"),
        (&[(Frame::Lost { rail: 1, generation: 0, pages_received: 0 }, b"")], "does not exist"),
        (&[(Frame::Stop, b"x")], "left over"),
        (&[(Frame::First { len: 1, stream: 1, tag: 0 }, b"")], "overran the credit of its streams"),
        (&[(first(9), b""), (Frame::Abandon { number: 0 }, b"")], "abandoned a message of stream 0"),
        (&[(Frame::Credit([(1, 1)].into()), b"")], "more credit than was taken"),
    ];
    for (frames, words) in cases {
        assert!(violation(Header::default(), frames).contains(words), "{words}");
    }
}
