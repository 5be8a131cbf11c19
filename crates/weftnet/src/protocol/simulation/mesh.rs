use crate::protocol::{Member, Roster, Verdict};
use crate::seeded::{Random, for_each_seed};

/// What reaches one end of a connection, in this order.
#[derive(Clone, Copy, PartialEq)]
enum Event {
    HandshakeOver,
    Keep,
    Closed,
}

fn member(random: &mut Random, port: u16) -> Member {
    Member { id: std::array::from_fn(|_| random.below(256) as u8), address: ([127, 0, 0, 1], port).into() }
}

/// Lets two members open `dials` connections at once, numbered from `first`. Returns the ones that each handed out, and
/// those that it destroyed.
fn race(
    random: &mut Random,
    rosters: [&mut Roster<usize>; 2],
    first: usize,
    dials: usize,
) -> [(Vec<usize>, Vec<usize>); 2] {
    let members = [rosters[0].me, rosters[1].me];
    let mut pending: Vec<_> =
        (first..first + dials).flat_map(|id| [0, 1].map(|side| (id, side, vec![Event::HandshakeOver]))).collect();
    let mut outcome: [(Vec<usize>, Vec<usize>); 2] = Default::default();
    while pending.iter().any(|(_, _, events)| !events.is_empty()) {
        let index = random.below(pending.len());
        let (id, side, events) = &mut pending[index];
        let (id, side, Some(events)) = (*id, *side, (!events.is_empty()).then(|| events.remove(0))) else { continue };
        if events == Event::Closed {
            assert!(
                !outcome[side].0.contains(&id),
                "a connection that was handed out has been closed, with its messages"
            );
            continue;
        }
        match rosters[side].judge(members[1 - side], id, events == Event::Keep) {
            Verdict::Wait => {}
            Verdict::Duplicate => pending[index ^ 1].2.push(Event::Closed),
            Verdict::Keep { replaces, picked } => {
                pending[index ^ 1].2.extend(picked.then_some(Event::Keep));
                outcome[side].0.push(id);
                outcome[side].1.extend(replaces);
            }
        }
    }
    outcome
}

#[test]
fn members_that_dial_at_once_keep_the_same_one_connection_and_a_restart_replaces_it() {
    for_each_seed(0..10_000, |mut random| {
        let [mut a, mut b, mut restarted] = [1, 2, 2].map(|port| Roster::new(member(&mut random, port)));
        let dials = 1 + random.below(4);
        let [at_a, at_b] = race(&mut random, [&mut a, &mut b], 0, dials);
        assert_eq!((at_a.0.len(), at_a.1.len()), (1, 0));
        assert_eq!(at_a, at_b);

        let [again_at_a, at_restarted] = race(&mut random, [&mut a, &mut restarted], 10, dials);
        assert_eq!((again_at_a.0.len(), &again_at_a.0, &again_at_a.1), (1, &at_restarted.0, &at_a.0));
        assert_eq!((a.get(&b.me.id), a.get(&restarted.me.id)), (None, Some(again_at_a.0[0])));
    });
}
