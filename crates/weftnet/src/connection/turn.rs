//! A connection's turn in a poll: flush the open page, take the links' events, advance, and say when the next turn is needed.

use std::time::Instant;

use super::io::{Arrivals, SMALL_PAGE};
use super::state::Connection;
use super::status::Notices;
use crate::link::{Rest, Sleep};
use crate::progress::{Causes, Findings, Report, TICK, Turn, Urgency, Wants};
use crate::protocol::LARGE_MESSAGE;

/// `deadline` is the connection's next timeout, which is worked out anew only when something has happened.
#[inline]
pub fn take_turn(
    connection: &mut Connection,
    deadline: &mut Option<Instant>,
    turn: &Turn<'_>,
    causes: Causes,
) -> (Report, Option<Notices>) {
    connection.io.now = connection.io.now.max(turn.now);
    // The second look that ends a round is the only flush before a sleep.
    let is_flush_due =
        if turn.before_sleep.is_some() { connection.needs_second_look() } else { connection.has_active_page() };
    let page_policy = turn.pages.filter(|_| is_flush_due);
    if let Some(page_policy) = page_policy {
        connection.flush_page(page_policy, turn.has_sent_at_once);
    }
    let has_advanced = connection.is_behind;
    if has_advanced {
        connection.advance();
    }

    let arrivals = if turn.before_sleep.is_none() { connection.poll_links(turn.look) } else { Arrivals::default() };
    let mut report = Report { findings: findings_of(arrivals), deadline: *deadline, ..Report::default() };
    if causes.has(Causes::TIMEOUT) {
        connection.handle_timeout();
    } else if let Some(notices) = notices_before_advancing(connection, arrivals, turn) {
        report.findings.urgency = report.findings.urgency.max(std::mem::take(&mut connection.urgency));
        return (Report { sleep: Sleep::NotYet, ..report }, Some(notices));
    }
    if connection.is_behind || causes.has(Causes::TIMEOUT) || (causes.has(Causes::WOKEN) && !has_advanced) {
        connection.advance();
    }

    let has_changed = has_advanced || arrivals.events > 0 || !causes.is_empty() || page_policy.is_some();
    if has_changed {
        *deadline = connection.next_timeout();
        report.findings.urgency = report.findings.urgency.max(std::mem::take(&mut connection.urgency));
    }
    (report.wants, report.sleep) = rest(connection, turn);
    if turn.before_sleep.is_some() && connection.needs_second_look() {
        report.sleep = report.sleep.and(Sleep::AtMost(TICK));
    }
    // As a timer, the limit also binds another thread that is about to put this poller to sleep.
    let wake_at = match report.sleep {
        Sleep::ByTheClock(limit) | Sleep::AtMost(limit) => Some(turn.now + limit),
        Sleep::NotYet | Sleep::UntilWoken => None,
    };
    report.deadline = wake_at.into_iter().chain(*deadline).min();
    (report, has_changed.then(|| connection.take_notices()))
}

#[inline]
fn findings_of(Arrivals { events, bytes, is_local, .. }: Arrivals) -> Findings {
    // So many bytes at once are part of a stream.
    let urgency = match bytes {
        LARGE_MESSAGE.. => Urgency::Transferring,
        ..=SMALL_PAGE => Urgency::Idle,
        _ => Urgency::AwaitsPoll,
    };
    Findings { has_traffic: events > 0, has_notices: false, urgency, is_peer_local: (bytes > 0).then_some(is_local) }
}

/// While the host has the lease, two things reach a user before the connection is advanced, which the next poll then does:
///
/// - A request or a reply. Posting its buffer again can wait for the answer.
/// - The end of a zero-copy send. On tcp the next transfer blocks this thread until it is through, and this way the
///   user's next offer goes first and is answered meanwhile.
#[inline]
fn notices_before_advancing(connection: &mut Connection, arrivals: Arrivals, turn: &Turn<'_>) -> Option<Notices> {
    if arrivals.events == 0 || !turn.is_leased || !connection.is_handed_out {
        return None;
    }
    let is_one_small_page = arrivals.events == 1 && (1..=SMALL_PAGE).contains(&arrivals.bytes);
    if is_one_small_page && connection.take_readable_notice() {
        return Some(Notices { readable: true, ..Notices::default() });
    }
    connection.count_zero_copy_completions().then(|| connection.take_notices())
}

/// Arms the links, unless they are to be polled and the thread goes on polling.
#[inline]
fn rest(connection: &mut Connection, turn: &Turn<'_>) -> (Wants, Sleep) {
    let wants_polling = connection.links().any(|link| link.wants_polling());
    let wants = Wants::POLL.only_if(wants_polling) | Wants::FLUSH.only_if(connection.has_active_page());
    let Some(rest) = (if wants_polling { turn.before_sleep.map(Rest::Sleep) } else { Some(Rest::Dormant) }) else {
        return (wants, Sleep::UntilWoken);
    };
    (wants, connection.links().map(|link| link.arm(rest)).reduce(Sleep::and).unwrap_or(Sleep::UntilWoken))
}
