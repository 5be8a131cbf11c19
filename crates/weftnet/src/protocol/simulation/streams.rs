//! Which stream gets the next page, under traffic that never stops.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::protocol::fuzzing::hello;
use crate::protocol::outbound::Outbound;
use crate::protocol::stream_credit::StreamLimits;
use crate::protocol::streams::Streams;
use crate::protocol::{Content, Frame, OutgoingMessage, StreamId};
use crate::seeded::for_each_seed;

const PAGE: usize = 500;

/// Each stream sends messages of one length, one after another. The reader is slow, so credit is always short.
#[test]
fn no_size_of_message_starves_another_or_overruns_the_credit() {
    for_each_seed(0..200, |mut random| {
        let limits = StreamLimits::of(&hello(1));
        let (mut streams, mut outbound) = (Streams::new(limits), Outbound::new(limits.window, PAGE, PAGE));
        let usual = random.pick(&[300, 2 * PAGE, 3 * PAGE, 4096, 8192]);
        let lens = [vec![300, 4000, 5000, 8192], vec![usual; 60]].concat();
        let push = |streams: &mut Streams<Bytes>, outbound: &Outbound<Bytes>, index: usize| {
            let mut message = Box::new(OutgoingMessage::new(lens[index], 0, false));
            message.supply(vec![0; lens[index]].into());
            streams.push(index as StreamId + 1, index as u64, Content::Fragments(message), outbound);
        };
        (0..lens.len()).for_each(|index| push(&mut streams, &outbound, index));
        let (mut unread, mut sent, pages_for_a_read) = (VecDeque::new(), vec![0; lens.len()], random.pick(&[1, 30]));
        for _ in 0..200_000 {
            if sent.iter().all(|count| *count > 1) {
                return;
            }
            if let Some(Frame::First { len, stream, .. }) = streams.next_frame(&mut outbound).map(|page| page.frame) {
                unread.push_back((stream, u64::from(len)));
                assert!(unread.iter().map(|(_, len)| len).sum::<u64>() <= limits.total());
            }
            for ticket in std::mem::take(&mut streams.finished) {
                sent[ticket as usize] += 1;
                push(&mut streams, &outbound, ticket as usize);
            }
            if let Some((stream, len)) = random.one_in(pages_for_a_read).then(|| unread.pop_front()).flatten() {
                streams.handle_credit(stream, len).unwrap();
            }
        }
        panic!("a stream starves beside messages of {usual} bytes: {sent:?}");
    });
}
