//! The links of a connection's rails, and what it must remember of the rails that it has had.

use std::collections::BTreeMap;

use super::rail_link::RailLink;
use crate::error::{closed, incapable};
use crate::link::{Capabilities, LinkInfo};
use crate::memory::Span;
use crate::protocol::{RailId, Session};
use crate::rma::DeviceId;
use crate::{Error, Result};

/// From this size on, registering a block for one message costs less than copying the message out of pages.
const PLACED_MESSAGE: usize = 1 << 20;

pub struct RailSet {
    /// The open ones. A rail has at most one.
    pub links: Vec<RailLink>,
    /// A rail stays on its device, so the keys that the peer holds for it also work on a later link.
    devices: BTreeMap<RailId, DeviceId>,
    /// What every rail so far could do. Queued pages and chunks have been cut to that.
    limits: Limits,
    is_resumable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_message: usize,
    pub max_transfer: usize,
    pub max_gather: usize,
    pub has_remote_memory: bool,
    /// Whether any rail does.
    pub pins_memory: bool,
    has_device_writes: bool,
    pub confirms_writes: bool,
}

impl Limits {
    const NONE: Self = Self {
        max_message: usize::MAX,
        max_transfer: usize::MAX,
        max_gather: usize::MAX,
        has_remote_memory: true,
        pins_memory: false,
        has_device_writes: true,
        confirms_writes: true,
    };

    /// Whether a stream's message is written into a block of the library's own, which the peer is given a key to.
    pub fn places_in_block(self, len: usize) -> bool {
        len >= PLACED_MESSAGE && self.has_remote_memory && self.has_device_writes
    }

    fn with(self, rail: &Capabilities) -> Self {
        Self {
            max_message: self.max_message.min(rail.max_message),
            max_transfer: self.max_transfer.min(rail.max_transfer),
            max_gather: self.max_gather.min(rail.max_gather),
            has_remote_memory: self.has_remote_memory && rail.has_remote_memory,
            pins_memory: self.pins_memory || rail.pins_memory,
            has_device_writes: self.has_device_writes && rail.has_device_writes,
            confirms_writes: self.confirms_writes && rail.confirms_writes,
        }
    }
}

impl RailSet {
    pub fn new(session: &Session<Span>) -> Self {
        Self { links: Vec::new(), devices: BTreeMap::new(), limits: Limits::NONE, is_resumable: session.is_resumable() }
    }

    /// The rails that new keys are made for. A lost rail's device may have failed, so that is left out, unless the
    /// connection may have to resume on it.
    pub fn devices_for_keys(&self) -> Vec<(RailId, DeviceId)> {
        let devices = self.devices.iter().map(|(rail, device)| (*rail, *device));
        devices.filter(|(rail, _)| self.is_resumable || self.has_link(*rail)).collect()
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Cuts a span so that each piece needs one registration.
    pub fn cut_for_devices(&self, mut span: Span) -> impl Iterator<Item = Span> + use<> {
        let is_pinned = self.limits.pins_memory;
        std::iter::from_fn(move || {
            let len = if is_pinned { span.len_in_one_granule() } else { span.len() };
            (len > 0).then(|| span.split_to(len))
        })
    }

    /// Whether every rail that it has had has a link now.
    pub fn is_whole(&self) -> bool {
        self.links.len() == self.devices.len()
    }

    pub fn has_link(&self, rail: RailId) -> bool {
        self.links.iter().any(|link| link.rail == rail)
    }

    /// Says why a link cannot become this rail. `is_late` says that the connection is in use already.
    pub fn check(&self, rail: RailId, link: &LinkInfo, is_late: bool) -> Result<()> {
        if self.has_link(rail) {
            return Err(cannot_take());
        }
        let has_keys = self.limits.has_remote_memory && link.capabilities.keeps_keys;
        if has_keys && self.devices.get(&rail).is_some_and(|device| *device != link.device) {
            return Err(incapable("a rail cannot come back on another device"));
        }
        if is_late && self.limits.with(&link.capabilities) != self.limits {
            return Err(incapable("a rail that joins late must be able to do what the others can"));
        }
        Ok(())
    }

    pub fn add(&mut self, link: RailLink, has_stale_keys: bool) {
        // A message that was granted a place must not depend on keys that a later link could not use.
        let may_outlive_keys = has_stale_keys || (self.is_resumable && !link.link.info.capabilities.keeps_keys);
        self.limits.has_remote_memory &= !may_outlive_keys;
        self.devices.insert(link.rail, link.link.info.device);
        self.limits = self.limits.with(&link.link.info.capabilities);
        self.links.push(link);
    }
}

pub fn cannot_take() -> Error {
    closed("the connection cannot take the rail")
}
