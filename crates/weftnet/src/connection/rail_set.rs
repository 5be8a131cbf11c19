//! The links of a connection's rails, and what it must remember of the rails that it has had.

use std::collections::BTreeMap;

use super::rail_link::RailLink;
use crate::Result;
use crate::error::{closed, incapable};
use crate::protocol::RailId;
use crate::rma::DeviceId;
use crate::transport::{Capabilities, Link, LinkId};

pub struct RailSet {
    /// The open ones. A rail has at most one.
    pub links: Vec<RailLink>,
    /// A rail stays on its device, so the keys that the peer holds for it also work on a later link.
    devices: BTreeMap<RailId, DeviceId>,
    /// What every rail so far could do. Queued pages and chunks have been cut to that.
    limits: Limits,
    /// Rails may join after the connection has been handed out.
    pub takes_late_rails: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_message: usize,
    pub max_transfer: usize,
    pub max_gather: usize,
    pub has_remote_memory: bool,
    /// Whether any rail does.
    pub pins_memory: bool,
}

impl Limits {
    const NONE: Self = Self {
        max_message: usize::MAX,
        max_transfer: usize::MAX,
        max_gather: usize::MAX,
        has_remote_memory: true,
        pins_memory: false,
    };

    fn with(self, rail: &Capabilities) -> Self {
        Self {
            max_message: self.max_message.min(rail.max_message),
            max_transfer: self.max_transfer.min(rail.max_transfer),
            max_gather: self.max_gather.min(rail.max_gather),
            has_remote_memory: self.has_remote_memory && rail.has_remote_memory,
            pins_memory: self.pins_memory || rail.pins_memory,
        }
    }
}

impl RailSet {
    pub fn new(takes_late_rails: bool) -> Self {
        Self { links: Vec::new(), devices: BTreeMap::new(), limits: Limits::NONE, takes_late_rails }
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn has_link(&self, rail: RailId) -> bool {
        self.links.iter().any(|link| link.rail == rail)
    }

    pub fn find_mut(&mut self, link: LinkId) -> Option<&mut RailLink> {
        self.links.iter_mut().find(|rail| rail.link.id == link)
    }

    /// Says why a link cannot become this rail. `is_late` says that the connection is in use already.
    pub fn check(&self, rail: RailId, link: &Link, is_late: bool) -> Result<()> {
        if self.has_link(rail) || (is_late && !self.takes_late_rails) {
            return Err(closed("the connection cannot take the rail"));
        }
        if self.devices.get(&rail).is_some_and(|device| *device != link.device) {
            return Err(incapable("a rail cannot come back on another device"));
        }
        if is_late && self.limits.with(&link.capabilities) != self.limits {
            return Err(incapable("a rail that joins late must be able to do what the others can"));
        }
        Ok(())
    }

    pub fn add(&mut self, link: RailLink) {
        self.devices.insert(link.rail, link.link.device);
        self.limits = self.limits.with(&link.link.capabilities);
        self.links.push(link);
    }

    pub fn remove(&mut self, link: LinkId) -> Option<RailLink> {
        let index = self.links.iter().position(|rail| rail.link.id == link)?;
        Some(self.links.remove(index))
    }
}
