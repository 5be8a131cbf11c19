//! How a task waits for the rules, which have no clock or executor of their own.

use std::task::Waker;
use std::time::Instant;

pub enum Wait<T> {
    Ready(T),
    /// Ask again when woken, or at this time.
    Until(Option<Instant>),
}

/// The task that waits for one thing, if any does.
#[derive(Default)]
pub struct Waiter(Option<Waker>);

impl Waiter {
    pub fn until<T>(&mut self, waker: &Waker, deadline: Option<Instant>) -> Wait<T> {
        self.0.get_or_insert_with(|| waker.clone()).clone_from(waker);
        Wait::Until(deadline)
    }

    pub fn wake(&mut self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}

/// The tasks that wait for the same thing.
#[derive(Default)]
pub struct Waiters(Vec<Waker>);

impl Waiters {
    pub fn wait<T>(&mut self, waker: &Waker) -> Wait<T> {
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
        Wait::Until(None)
    }

    pub fn wake(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}
