//! The background thread's part: it runs a poller whenever no other thread does.

use std::convert::Infallible;

use super::policy::StandIn;
use super::{PagePolicy, Poller};
use crate::Result;
use crate::platform::{Reactor, Readiness, give_way};

/// `readiness` watches the reactor, which is the poller's platform. It returns only if that fails.
pub async fn stand_in(poller: &Poller, reactor: &Reactor, readiness: Readiness) -> Result<Infallible> {
    loop {
        readiness.wait().await?;
        let was_called = reactor.clear();
        // Traffic may have woken it just before another thread began to poll.
        if !was_called && poller.is_leased() {
            continue;
        }
        let mut step = poller.stand_in(StandIn::Poll, poller.background_page_policy());
        while step != StandIn::Sleep {
            give_way();
            tokio::task::yield_now().await;
            step = poller.stand_in(step, poller.background_page_policy());
        }
    }
}

impl Poller {
    /// A host writes open pages with no lock at all, so no other thread may replace one.
    pub fn background_page_policy(&self) -> PagePolicy {
        if self.host.is_some() { PagePolicy::SendOnly } else { PagePolicy::Release }
    }
}
