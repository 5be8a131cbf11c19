use std::pin::Pin;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;

/// A future that is started when it is first polled, and kept until it is ready.
/// The mutex is never locked: it only makes this `Sync`.
pub struct Pending<T>(Mutex<Option<Pin<Box<dyn Future<Output = T> + Send>>>>);

impl<T> Pending<T> {
    pub fn none() -> Self {
        Self(Mutex::new(None))
    }

    pub fn poll_or_start<F: Future<Output = T> + Send + 'static>(
        &mut self,
        context: &mut Context<'_>,
        start: impl FnOnce() -> F,
    ) -> Poll<T> {
        let future = self.0.get_mut();
        let output = ready!(future.get_or_insert_with(|| Box::pin(start())).as_mut().poll(context));
        *future = None;
        Poll::Ready(output)
    }
}
