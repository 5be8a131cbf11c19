//! Dials a connection's missing rails again, for as long as it lives. Each rail has a task, which sleeps while it is up.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::ConnectOptions;
use super::dialling::{Dialler, look_up};
use super::retry::{AttemptLimits, Backoff};
use crate::connection::{ConnectionId, Joining};
use crate::control::Redial;
use crate::protocol::RailId;
use crate::{Address, Result};

/// The kernel repeats a lost request ever more slowly, so a new try finds a path that has come back sooner.
const LIMITS: AttemptLimits = AttemptLimits { answer: Duration::from_secs(2), handshake: Duration::from_secs(10) };
/// The longest wait between tries while the connection has no rail.
const URGENT_BACKOFF: Duration = Duration::from_millis(200);
/// A link that is lost sooner than this is flapping, so its rail's backoff goes on growing.
const STEADY_TIME: Duration = Duration::from_secs(1);

impl Dialler {
    pub(super) fn keep_rails_up(&self, id: ConnectionId) {
        for rail in 0..self.addresses.len() {
            if self.need_of(id, rail) != Redial::Never {
                let dialler = self.clone();
                tokio::spawn(async move {
                    tokio::select! {
                        _ = dialler.keep_rail_up(id, rail) => {}
                        () = dialler.until_ended(id) => {}
                    }
                });
            }
        }
    }

    fn need_of(&self, id: ConnectionId, rail: RailId) -> Redial {
        self.control.with(|control| control.directory.redial(id, rail)).unwrap_or(Redial::Never)
    }

    async fn until_ended(&self, id: ConnectionId) {
        let link_closed = || self.control.with(|control| control.directory.link_closed(id)).ok()?;
        while let Some(closed) = link_closed() {
            closed.await;
        }
    }

    async fn keep_rail_up(&self, id: ConnectionId, rail: RailId) -> Result<()> {
        let (mut backoff, mut up_since) = (Backoff::default(), None::<Instant>);
        loop {
            let Some(link_closed) = self.control.with(|control| control.directory.link_closed(id))? else {
                return Ok(());
            };
            let longest_wait = match self.need_of(id, rail) {
                Redial::Never => return Ok(()),
                Redial::NotNow => {
                    up_since.get_or_insert_with(Instant::now);
                    link_closed.await;
                    continue;
                }
                Redial::Due => Duration::MAX,
                Redial::Urgent => URGENT_BACKOFF,
            };
            if up_since.is_some_and(|since| since.elapsed() >= STEADY_TIME) {
                backoff = Backoff::default();
            }
            up_since = None;
            // The loss of another rail may have made this one urgent.
            tokio::select! {
                () = sleep(backoff.next_wait().min(longest_wait)) => {}
                () = link_closed => {}
            }
            let is_worth_another_try = self.redial(id, rail).await?;
            if !is_worth_another_try {
                return Ok(());
            }
        }
    }

    /// A name may lead to several hosts, so a rail that has had a link goes back to where that led. If the name no longer has
    /// that address, the peer has moved or been replaced, and whoever answers to the name now says which.
    async fn redial(&self, id: ConnectionId, rail: RailId) -> Result<bool> {
        let last_address = Joining(&mut self.control.connection(id)?.lock()).last_address_of(rail);
        let join = async |pin| self.with_pin(rail, pin).open_rail(rail, Some(id), false, LIMITS).await;
        let mut outcome = join(last_address.clone()).await;
        if let (Err(error), Some(address)) = (&outcome, &last_address)
            && !error.is_refusal()
            && self.has_left_name(rail, address).await
        {
            outcome = join(None).await;
        }
        let Err(error) = outcome else { return Ok(true) };
        self.control.update_and_wake(|control| control.directory.handle_failed_join(id, rail, &error))
    }

    async fn has_left_name(&self, rail: RailId, address: &Address) -> bool {
        let (name, options) = (self.addresses[rail].clone(), ConnectOptions::default().timeout(LIMITS.answer));
        !name.is_ip() && look_up(name, options).await.is_ok_and(|all| all.iter().all(|it| it != address.host()))
    }
}
