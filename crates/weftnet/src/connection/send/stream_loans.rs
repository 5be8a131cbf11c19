//! Holds back the news that a stream's message has left until its lent memory has been let go.

use rustc_hash::FxHashMap;

use crate::memory::{Span, WeakSpan};
use crate::protocol::{Session, Ticket};

#[derive(Default)]
pub struct StreamLoans {
    waiting: FxHashMap<Ticket, Vec<WeakSpan>>,
    /// The messages that are over in the session, and whose pages a link or a rail may still hold.
    leaving: Vec<(Ticket, Vec<WeakSpan>)>,
    done: Vec<Ticket>,
}

impl StreamLoans {
    /// Unless the span is staged, its message is not done while any piece of the result is in use.
    pub fn borrow_for(&mut self, ticket: Ticket, span: Span) -> Span {
        if span.is_library_owned() {
            return span;
        }
        let lent = span.lend();
        self.waiting.entry(ticket).or_default().push(lent.downgrade());
        lent
    }

    /// Returns whether there is more news than at the last call.
    #[inline]
    pub fn gather_news(&mut self, session: &mut Session<Span>) -> bool {
        let has_done = session.has_finished_tickets() || !self.leaving.is_empty();
        session.take_starvation() | (has_done && self.gather_done(session))
    }

    /// Returns whether more messages are done than before.
    #[inline(never)]
    fn gather_done(&mut self, session: &mut Session<Span>) -> bool {
        let StreamLoans { waiting, leaving, done } = self;
        let before = done.len();
        for ticket in session.take_finished_tickets() {
            match waiting.remove(&ticket) {
                Some(loans) => leaving.push((ticket, loans)),
                None => done.push(ticket),
            }
        }
        let released = leaving.extract_if(.., |(_, loans)| loans.iter().all(WeakSpan::is_released));
        done.extend(released.map(|(ticket, _)| ticket));
        done.len() > before
    }

    /// With `is_closed`, every message that has left is reported as done.
    pub fn take_done(&mut self, is_closed: bool) -> Vec<Ticket> {
        self.done.extend(self.leaving.extract_if(.., |_| is_closed).map(|(ticket, _)| ticket));
        std::mem::take(&mut self.done)
    }
}
