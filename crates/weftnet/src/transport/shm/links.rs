//! All of a manager's links in shared memory, and which of them a poll looks at.
//!
//! A look at a ring costs a few nanoseconds and no system call. With many links, those that have been idle are *dormant*:
//! they are armed, and looked at again only when their doorbells ring. So idle links cost a busy one little.

use std::sync::Arc;

use super::link::{Readiness, RingLink};
use super::rendezvous::Channel;
use crate::Result;
use crate::memory::Span;
use crate::platform::{Reactor, ReadySet, Sleeper, Watchers};
use crate::rma::DeviceId;
use crate::table::{Id, Table};
use crate::transport::{InPlaceHandler, Link, LinkId, PollScope, PostError, TransportEvent};

/// It keeps these links' ids apart from those of other transports.
const ID_TAG: u64 = Id::FIRST_TAG;
const DEVICE: DeviceId = DeviceId(u64::MAX);
/// Up to this many links, none is ever dormant.
const ALWAYS_POLLED: usize = 16;
/// While any is, one poll in this many asks the kernel which doorbells have rung.
const POLLS_BETWEEN_CHECKS: u32 = 32;

pub struct RingLinks {
    all: Table<RingLink>,
    polled: Vec<LinkId>,
    /// It is opened with the first link.
    doorbells: Option<ReadySet>,
    polls_until_check: u32,
    /// The polled links have been armed for a sleep.
    are_armed: bool,
    watchers: Watchers,
    reactor: Arc<Reactor>,
}

impl RingLinks {
    pub fn new(reactor: Arc<Reactor>) -> Self {
        Self {
            all: Table::with_tag(ID_TAG),
            polled: Vec::new(),
            doorbells: None,
            polls_until_check: 0,
            are_armed: false,
            watchers: Watchers::default(),
            reactor,
        }
    }

    #[inline]
    pub fn owns(link: LinkId) -> bool {
        link.0 & ID_TAG != 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.len() == 0
    }

    /// The link keeps the addresses of the one that its ends met on.
    pub fn open(&mut self, channel: Channel, met_on: &Link) -> Result<Link> {
        let link = RingLink::new(channel);
        let capabilities = link.capabilities();
        let doorbells = match &mut self.doorbells {
            Some(doorbells) => doorbells,
            unopened => {
                let doorbells = ReadySet::new()?;
                self.reactor.add(&doorbells)?;
                unopened.insert(doorbells)
            }
        };
        let id = self.all.insert_with(|id| doorbells.add(&link.doorbell, id.0 as usize).map(|()| link))?;
        self.activate(id);
        Ok(Link { id, transport: super::NAME.into(), device: DEVICE, capabilities, ..met_on.clone() })
    }

    /// Has the next polls look at a link.
    #[inline]
    fn activate(&mut self, id: LinkId) -> Option<&mut RingLink> {
        let link = self.all.get_mut(id)?;
        link.is_used = true;
        if !link.is_polled {
            link.is_polled = true;
            self.polled.push(id);
            // It was armed when it went dormant.
            self.are_armed = true;
        }
        Some(link)
    }

    pub fn close(&mut self, id: LinkId) {
        if let Some(link) = self.activate(id) {
            link.close();
        }
    }

    #[inline]
    pub fn send(&mut self, id: LinkId, parts: &[&Span]) -> Result<(), PostError> {
        self.activate(id).ok_or(PostError::Busy)?.send(parts)
    }

    #[inline]
    pub fn inject(&mut self, id: LinkId, bytes: &[u8]) -> Result<(), PostError> {
        self.activate(id).ok_or(PostError::Busy)?.write([bytes.into()].into_iter(), false)
    }

    #[inline]
    pub fn receive(&mut self, id: LinkId, handle: &mut InPlaceHandler<'_>) {
        if let Some(link) = self.activate(id) {
            link.receive(handle);
        }
    }

    pub fn end_burst(&mut self, id: LinkId) {
        self.activate(id).into_iter().for_each(RingLink::end_burst);
    }

    pub fn free_seats(&mut self) {
        self.all.iter_mut().for_each(|(_, link)| link.free_seats());
    }

    pub fn trim(&mut self, id: LinkId) {
        if let Some(link) = self.activate(id) {
            link.trim();
        }
    }

    #[inline]
    pub fn poll(&mut self, scope: PollScope, events: &mut Vec<TransportEvent>) {
        if scope == PollScope::All {
            self.let_idle_links_go_dormant();
            self.answer_doorbells();
        } else if self.polled.len() < self.all.len() {
            self.answer_doorbells_now_and_then();
        }
        if self.are_armed && !self.watchers.is_any() {
            self.disarm();
        }
        self.polled.retain(|&id| {
            let Some(link) = self.all.get_mut(id) else { return false };
            let Readiness { is_readable, is_writable, has_ended } = link.readiness();
            if is_readable {
                events.push(TransportEvent::Readable(id));
            }
            if is_writable {
                link.forget_blocked_send();
                events.push(TransportEvent::Writable(id));
            }
            if has_ended {
                self.doorbells.iter().for_each(|doorbells| doorbells.remove(&link.doorbell));
                let cause = self.all.remove(id).map(RingLink::into_close_cause);
                events.extend(cause.map(|cause| TransportEvent::Closed { link: id, cause }));
            }
            !has_ended
        });
    }

    fn answer_doorbells_now_and_then(&mut self) {
        match self.polls_until_check.checked_sub(1) {
            Some(left) => self.polls_until_check = left,
            None => self.answer_doorbells(),
        }
    }

    fn answer_doorbells(&mut self) {
        let rung = self.doorbells.as_ref().map(ReadySet::readable).unwrap_or_default();
        // More may be waiting behind these.
        self.polls_until_check = if rung.is_empty() { POLLS_BETWEEN_CHECKS } else { 0 };
        for number in rung {
            if let Some(link) = self.activate(Id(number as u64)) {
                link.answer_doorbell();
            }
        }
    }

    fn let_idle_links_go_dormant(&mut self) {
        if self.all.len() <= ALWAYS_POLLED {
            return;
        }
        self.polled.retain(|&id| {
            let Some(link) = self.all.get_mut(id) else { return false };
            let was_used = std::mem::take(&mut link.is_used);
            let is_dormant = if was_used { false } else { link.arm() };
            link.is_polled = !is_dormant;
            link.is_polled
        });
    }

    fn disarm(&mut self) {
        self.are_armed = false;
        for id in &self.polled {
            if let Some(link) = self.all.get_mut(*id) {
                link.disarm();
            }
        }
    }

    /// Returns whether it is safe to sleep on the doorbells.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.let_idle_links_go_dormant();
        (self.are_armed, self.polls_until_check) = (true, 0);
        let mut may_sleep = true;
        for id in &self.polled {
            if let Some(link) = self.all.get_mut(*id) {
                may_sleep &= link.arm();
            }
        }
        may_sleep
    }

    #[inline]
    pub fn watch(&mut self, sleeper: Sleeper, is_watched: bool) {
        let must_tell_reactor = self.watchers.set(sleeper, is_watched);
        if must_tell_reactor {
            self.doorbells.iter().for_each(|doorbells| self.reactor.watch(sleeper, doorbells, is_watched));
        }
    }
}
