//! Every link from its opening to its close: turns libfabric's events and completions into a queue's events.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::device::Device;
use super::link::{LinkState, capabilities_of, post_receives};
use super::routes::Route;
use super::shared_receives::{SHARED_CONTEXT, SharedReceives};
use crate::fabric::{Bindings, Completion, ConnectionEvent, Endpoint, Errno, Limits, Operation, SocketActivity};
use crate::link::{CloseCause, LinkId, LinkInfo, PollScope, QueueEvent, Receives};
use crate::memory::{SharedCache, Span, Target};
use crate::table::Table;
use crate::{Address, ErrorKind, Result};

/// How often the sockets that wait for an answer are looked at.
pub const ANSWER_CHECK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Links {
    all: Table<LinkState>,
    connecting: FxHashSet<LinkId>,
    closing: Vec<LinkId>,
    /// Of the links that the last poll has closed.
    last_activity: FxHashMap<LinkId, SocketActivity>,
    next_answer_check: Option<Instant>,
    /// Kept between polls for its capacity.
    completions: Vec<Completion>,
}

impl Links {
    pub fn get(&self, link: LinkId) -> Option<&LinkState> {
        self.all.get(link)
    }

    pub fn get_mut(&mut self, link: LinkId) -> Option<&mut LinkState> {
        self.all.get_mut(link)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn activity(&self, link: LinkId) -> Option<SocketActivity> {
        self.all.get(link).map_or_else(|| self.last_activity.get(&link).copied(), |link| link.endpoint.activity())
    }

    pub fn is_any_connecting(&self) -> bool {
        !self.connecting.is_empty()
    }

    pub fn is_any_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    pub fn is_any_without_receives(&self) -> bool {
        self.all.iter().any(|(_, link)| !link.shares_receives() && link.receives == 0)
    }

    pub fn open(
        &mut self,
        device: &mut Device,
        cache: &SharedCache,
        (mut route, remote): (Route, Address),
        receives: &Receives,
        data: &[u8],
    ) -> Result<LinkInfo> {
        let domain = device.domain.clone();
        let capabilities = capabilities_of(&domain.limits);
        let (first, receive_depth, shared) = match receives {
            Receives::Own { first, depth } => (Some(first), (*depth).clamp(1, capabilities.receive_depth), None),
            Receives::Shared(size) => (None, 0, Some(device.shared_context(*size, cache)?)),
        };
        route.set_depths(capabilities.send_depth, first.map(|_| receive_depth));
        let info = route.info();
        let (provider, source) = (info.provider(), info.source().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()));
        let queue = device.queues.reserve(capabilities.send_depth + receive_depth)?;
        let bindings =
            Bindings { completions: device.queues.get(queue).clone(), events: device.events.clone(), shared };

        let mut local = Address::of_socket(source, &provider);
        let opened = self.all.insert_with(|id| {
            let mut receives = 0;
            let prepare = |endpoint: &mut Endpoint<Span, Target>| {
                if let Some(pool) = first {
                    receives = post_receives(endpoint, &|| pool.take(), receive_depth, &domain, cache)?;
                }
                Ok(())
            };
            let endpoint = match route {
                Route::Dial(info) => Endpoint::connect(&info, id, bindings, data, prepare)?,
                Route::Accept(request) => Endpoint::accept(request, id, bindings, data, prepare)?,
            };
            local = Address::of_socket(endpoint.local_address().unwrap_or(source), &provider);
            Ok(LinkState {
                endpoint,
                domain: domain.clone(),
                device: device.index,
                queue,
                local: local.clone(),
                is_connected: false,
                closing: None,
                send_depth: capabilities.send_depth,
                sends: 0,
                receive_depth,
                receives,
            })
        });
        let id = opened.inspect_err(|_| device.queues.release(queue, capabilities.send_depth + receive_depth))?;
        self.connecting.insert(id);
        Ok(LinkInfo { id, transport: provider, local, remote, device: domain.id, capabilities })
    }

    pub fn close(&mut self, link: LinkId) {
        self.begin_closing(link, CloseCause::Local);
    }

    fn begin_closing(&mut self, id: LinkId, cause: CloseCause) {
        let Some(link) = self.all.get_mut(id) else { return };
        match (&link.closing, &cause) {
            (None, _) => {
                link.endpoint.shut_down();
                link.closing = Some(cause);
                self.closing.push(id);
            }
            // Cancelled operations come before the event that says why.
            (Some(CloseCause::Peer), CloseCause::MessageTooLarge | CloseCause::Failed { .. }) => {
                link.closing = Some(cause)
            }
            (Some(_), _) => {}
        }
    }

    pub fn poll(&mut self, devices: &mut [Device], scope: PollScope, events: &mut Vec<QueueEvent>) {
        self.last_activity.clear();
        if self.is_any_connecting() {
            self.check_answers();
        }
        if scope == PollScope::All || self.is_any_connecting() {
            self.read_connection_events(devices, events);
        }
        self.read_completions(devices, false, events);
        if self.is_any_closing() {
            self.read_connection_events(devices, events);
            for link in self.closing.iter().filter_map(|id| self.all.get(*id)) {
                devices[link.device].queues.mark_due(link.queue);
            }
            self.read_completions(devices, true, events);
            self.finish_closing(devices, events);
        }
    }

    fn check_answers(&mut self) {
        let now = Instant::now();
        if self.next_answer_check.is_some_and(|due| now < due) {
            return;
        }
        self.next_answer_check = Some(now + ANSWER_CHECK);
        for link in self.connecting.iter().filter_map(|id| self.all.get(*id)) {
            link.endpoint.check_answer();
        }
    }

    fn read_connection_events(&mut self, devices: &[Device], events: &mut Vec<QueueEvent>) {
        for device in devices {
            while let Some(event) = device.events.read() {
                match event {
                    ConnectionEvent::Connected(id, data) => self.mark_connected(id, data, events),
                    ConnectionEvent::Shutdown(id) => self.begin_closing(id, CloseCause::Peer),
                    ConnectionEvent::Failed(id, errno, rejection) => self.begin_closing(id, failed(errno, rejection)),
                    ConnectionEvent::Request(..) => {}
                }
            }
        }
    }

    fn mark_connected(&mut self, id: LinkId, data: Vec<u8>, events: &mut Vec<QueueEvent>) {
        let Some(link) = self.all.get_mut(id).filter(|link| !link.is_connected) else { return };
        link.is_connected = true;
        link.endpoint.end_handshake();
        self.connecting.remove(&id);
        // Since libfabric 1.21, verbs resolves the address after `fi_connect` has returned.
        if let (Some(local), Some(provider)) = (link.endpoint.local_address(), link.local.provider()) {
            link.local = Address::of_socket(local, provider);
        }
        events.push(QueueEvent::Connected { link: id, local: link.local.clone(), data });
    }

    fn read_completions(&mut self, devices: &mut [Device], drain: bool, events: &mut Vec<QueueEvent>) {
        let mut completions = std::mem::take(&mut self.completions);
        for device in 0..devices.len() {
            devices[device].queues.read(drain, &mut completions);
            // A message can overtake the event that says its link is up.
            if self.is_any_connecting() && !completions.is_empty() {
                self.read_connection_events(devices, events);
            }
            for completion in completions.drain(..) {
                if completion.owner() == SHARED_CONTEXT {
                    self.handle_shared_completion(devices, device, completion, events);
                } else {
                    self.handle_completion(completion, events);
                }
            }
        }
        self.completions = completions;
    }

    fn handle_completion(&mut self, completion: Completion, events: &mut Vec<QueueEvent>) {
        let (id, outcome, remote_data) = (completion.owner(), completion.outcome, completion.remote_data);
        // Closing an endpoint leaves cancelled entries behind, and they name a link that is gone.
        let Some(link) = self.all.get_mut(id) else { return };
        let Some(posted) = link.endpoint.finish(completion) else { return };
        let is_receive = matches!(posted.operation, Operation::Receive(_));
        if is_receive {
            link.receives -= 1;
        } else {
            link.sends -= 1;
        }
        match (outcome, posted.operation) {
            (Err(errno), _) if errno.kind() == ErrorKind::Reset => self.begin_closing(id, CloseCause::Peer),
            (Err(errno), _) if is_receive && is_truncation(errno, &link.domain.limits) => {
                self.begin_closing(id, CloseCause::MessageTooLarge);
            }
            (Err(errno), _) => self.begin_closing(id, failed(errno, Vec::new())),
            // Nothing is delivered from beyond a message that was lost.
            (Ok(_), _) if matches!(link.closing, Some(CloseCause::MessageTooLarge)) => {}
            (Ok(len), Operation::Receive(into)) => {
                // On verbs an acceptor's first message can come before its event. It proves the link all the same.
                self.mark_connected(id, Vec::new(), events);
                events.extend(received(Some(id), into.buffer, len, remote_data));
            }
            (Ok(_), _) => events.push(QueueEvent::Completed { link: id, context: posted.context }),
        }
    }

    fn handle_shared_completion(
        &mut self,
        devices: &mut [Device],
        device: usize,
        completion: Completion,
        events: &mut Vec<QueueEvent>,
    ) {
        let (outcome, remote_data) = (completion.outcome, completion.remote_data);
        let Some(buffer) = devices[device].shared.as_mut().and_then(|shared| shared.finish(completion)) else { return };
        match outcome {
            Ok(len) => events.extend(received(None, buffer, len, remote_data)),
            Err(errno) if is_truncation(errno, &devices[device].domain.limits) => {
                self.handle_shared_truncation(devices, device, events);
            }
            Err(_) => {}
        }
    }

    /// The completion names no link. tcp on 1.17 and verbs end the one that it came by, and tcp on 2.x goes on.
    fn handle_shared_truncation(&mut self, devices: &[Device], device: usize, events: &mut Vec<QueueEvent>) {
        let buffer_size = devices[device].shared.as_ref().map_or(0, SharedReceives::buffer_size);
        events.push(QueueEvent::SharedOverflow { buffer_size });
        self.read_connection_events(devices, events);
        let sharers: Vec<_> =
            self.all.iter().filter(|(_, link)| link.device == device && link.shares_receives()).collect();
        let is_suspect = |link: &LinkState| sharers.len() == 1 || matches!(link.closing, Some(CloseCause::Peer));
        let suspects: Vec<_> = sharers.iter().filter(|(_, link)| is_suspect(link)).map(|(id, _)| *id).collect();
        for id in suspects {
            self.begin_closing(id, CloseCause::MessageTooLarge);
        }
    }

    fn finish_closing(&mut self, devices: &mut [Device], events: &mut Vec<QueueEvent>) {
        for id in self.closing.drain(..) {
            let Some(link) = self.all.remove(id) else { continue };
            self.last_activity.extend(link.endpoint.activity().map(|activity| (id, activity)));
            self.connecting.remove(&id);
            devices[link.device].queues.release(link.queue, link.send_depth + link.receive_depth);
            events.push(QueueEvent::Closed { link: id, cause: link.closing.unwrap_or(CloseCause::Local) });
        }
    }
}

fn received(link: Option<LinkId>, mut buffer: Target, len: usize, remote_data: Option<u64>) -> Option<QueueEvent> {
    buffer.truncate(len);
    Some(QueueEvent::Received { link, buffer: buffer.into_mut().ok()?, remote_data })
}

fn failed(errno: Errno, rejection: Vec<u8>) -> CloseCause {
    if errno == Errno::TRUNCATED {
        CloseCause::MessageTooLarge
    } else {
        CloseCause::Failed { error: errno.error(), rejection }
    }
}

/// verbs has no name of its own for a message that is larger than its buffer.
fn is_truncation(errno: Errno, limits: &Limits) -> bool {
    errno == Errno::TRUNCATED || (errno == Errno(libc::EIO) && !limits.is_tcp)
}
