//! Tries the ways to reach a peer one after another, and decides which failure to report.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Error, ErrorKind, Result};

/// How long a dial may go unanswered while there is another way to try.
pub const UNANSWERED_TIME: Duration = Duration::from_secs(1);

/// Whether a dial's failure leaves another try worthwhile. A refusal is the peer's own answer.
pub fn may_try_another(error: &Error) -> bool {
    !error.is_refusal() && error.kind() != ErrorKind::Closed
}

/// The ways that have not been tried, best first.
pub struct Fallback<Way> {
    untried: VecDeque<Way>,
    failure: Option<Error>,
}

impl<Way> Fallback<Way> {
    pub fn new(ways: impl IntoIterator<Item = Way>) -> Self {
        Self { untried: ways.into_iter().collect(), failure: None }
    }

    /// The next way to try, or else the error of the whole dial.
    pub fn next_way(&mut self) -> Result<Way> {
        let no_way = || Error::new(ErrorKind::NotFound, "the host has no address");
        self.untried.pop_front().ok_or_else(|| self.failure.take().unwrap_or_else(no_way))
    }

    /// If so, the current way gets only [`UNANSWERED_TIME`] to answer.
    pub fn has_another(&self) -> bool {
        !self.untried.is_empty()
    }

    /// A later failure is reported in place of an earlier one, unless it says only that its provider is missing.
    pub fn handle_failure(&mut self, error: Error) {
        if !may_try_another(&error) {
            self.untried.clear();
        }
        if self.failure.is_none() || error.kind() != ErrorKind::NoProvider || error.is_refusal() {
            self.failure = Some(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the ways were tried, and the error that was reported.
    fn outcome(failures: Vec<Error>) -> (usize, ErrorKind) {
        let (mut ways, mut tried) = (Fallback::new(failures), 0);
        loop {
            match ways.next_way() {
                Ok(failure) => ways.handle_failure(failure),
                Err(error) => return (tried, error.kind()),
            }
            tried += 1;
        }
    }

    #[test]
    fn a_missing_provider_hides_no_other_failure_and_a_refusal_ends_the_dial() {
        let [missing, refused] = [ErrorKind::NoProvider, ErrorKind::Refused].map(|kind| Error::new(kind, ""));
        assert_eq!(outcome(vec![missing.clone(), refused.clone(), missing]), (3, ErrorKind::Refused));
        assert_eq!(
            outcome(vec![refused.clone(), Error::refusal(ErrorKind::NoProvider, "")]),
            (2, ErrorKind::NoProvider)
        );
        assert_eq!(outcome(vec![Error::refusal(ErrorKind::Auth, ""), refused]), (1, ErrorKind::Auth));
    }
}
