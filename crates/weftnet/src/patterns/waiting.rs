use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::task::coop;
use tokio::time::{Sleep, sleep_until};

use crate::Result;
use crate::channels::Wait;

/// Asks the rules until they are ready: again whenever they wake the task, and at the time that they name.
#[derive(Default)]
pub struct Asker {
    timer: Option<Pin<Box<Sleep>>>,
}

impl Asker {
    pub fn poll<T>(&mut self, context: &mut Context<'_>, mut ask: impl FnMut(&Waker) -> Wait<T>) -> Poll<T> {
        // A loop that never has to wait must let the connections' tasks run.
        let budget = ready!(coop::poll_proceed(context));
        loop {
            let deadline = match ask(context.waker()) {
                Wait::Ready(result) => {
                    budget.made_progress();
                    return Poll::Ready(result);
                }
                Wait::Until(None) => return Poll::Pending,
                Wait::Until(Some(deadline)) => deadline.into(),
            };
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
            timer.as_mut().reset(deadline);
            ready!(timer.as_mut().poll(context));
        }
    }
}

/// A question that fails has its answer.
pub fn answered<T>(outcome: Result<Wait<T>>) -> Wait<Result<T>> {
    match outcome {
        Ok(Wait::Ready(result)) => Wait::Ready(Ok(result)),
        Ok(Wait::Until(deadline)) => Wait::Until(deadline),
        Err(error) => Wait::Ready(Err(error)),
    }
}

pub async fn wait<T>(mut ask: impl FnMut(&Waker) -> Wait<T>) -> T {
    let mut asker = Asker::default();
    poll_fn(|context| asker.poll(context, &mut ask)).await
}

/// As [`wait`], for a question that can fail.
pub async fn try_wait<T>(mut ask: impl FnMut(&Waker) -> Result<Wait<T>>) -> Result<T> {
    wait(|waker| answered(ask(waker))).await
}
