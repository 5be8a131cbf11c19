//! What the manager keeps for one endpoint.

use std::convert::identity;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::linger::Linger;
use super::{Config, Parameters};
use crate::link::{
    ConnectedQueue, Fallback, LinkInfo, LinkRequest, Queue, RawLink, SocketId, UNANSWERED_TIME, choose_send_pool,
};
use crate::memory::{Pool, PoolSize, Quota};
use crate::{Address, Result};

pub struct SharedPools {
    send: Option<Arc<Pool>>,
    headers: Option<Arc<Pool>>,
    receive: Option<PoolSize>,
}

impl SharedPools {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            send: config.shared_send.map(Pool::new).transpose()?,
            headers: config.shared_headers.map(Pool::new).transpose()?,
            receive: config.shared_receive,
        })
    }
}

/// An endpoint's link and send pools.
pub struct Resources {
    pub raw: RawLink,
    pub send: Option<Arc<Pool>>,
    pub headers: Option<Arc<Pool>>,
}

impl Resources {
    pub fn open(
        queue: &mut ConnectedQueue,
        request: LinkRequest,
        parameters: &Parameters,
        shared: &SharedPools,
    ) -> Result<Self> {
        let (receives, pool) = RawLink::plan_receives(&request, parameters.receive, shared.receive)?;
        let raw = RawLink::new(queue.open(request, &receives, &[])?, pool);
        let mut choose = |buffers, shared: &Option<Arc<Pool>>| {
            let chosen =
                choose_send_pool(&raw.link.capabilities, buffers, shared.as_ref(), identity).and_then(|pool| {
                    pool.iter().try_for_each(|pool| queue.register_pool(raw.link.id, pool))?;
                    Ok(pool)
                });
            chosen.inspect_err(|_| queue.close(raw.link.id))
        };
        let send = choose(parameters.send, &shared.send)?;
        let headers = choose(parameters.headers(), &shared.headers)?;
        Ok(Self { raw, send, headers })
    }
}

/// A dial that has yet to connect.
pub struct Dialling {
    pub routes: Fallback<LinkRequest>,
    route_began: Instant,
    deadline: Option<Instant>,
}

impl Dialling {
    pub fn new(routes: Fallback<LinkRequest>, timeout: Duration) -> Self {
        let now = Instant::now();
        Self { routes, route_began: now, deadline: now.checked_add(timeout) }
    }

    /// Opens a link by the next route that gives one.
    pub fn dial_next(
        &mut self,
        queue: &mut ConnectedQueue,
        parameters: &Parameters,
        shared: &SharedPools,
    ) -> Result<Resources> {
        self.route_began = Instant::now();
        loop {
            match Resources::open(queue, self.routes.next_way()?, parameters, shared) {
                Ok(resources) => return Ok(resources),
                Err(error) => self.routes.handle_failure(error),
            }
        }
    }
}

pub struct Entry {
    pub parameters: Parameters,
    pub resources: Resources,
    pub listener: Option<SocketId>,
    pub dialling: Option<Dialling>,
    pub is_established: bool,
    pub is_closing: bool,
    pub linger: Option<Linger>,
    pub is_paused: bool,
    /// It has been told that there are no resources, and not yet that there are.
    pub is_starved: bool,
    /// The send buffers that it has lent or is sending.
    pub quota: Quota,
}

impl Entry {
    pub fn dialled(resources: Resources, parameters: Parameters, dialling: Dialling) -> Self {
        Self { dialling: Some(dialling), ..Self::new(resources, parameters) }
    }

    pub fn accepted(resources: Resources, parameters: Parameters, listener: SocketId) -> Self {
        Self { listener: Some(listener), ..Self::new(resources, parameters) }
    }

    fn new(resources: Resources, parameters: Parameters) -> Self {
        Self {
            parameters,
            resources,
            listener: None,
            dialling: None,
            is_established: false,
            is_closing: false,
            linger: None,
            is_paused: false,
            is_starved: false,
            quota: Quota::default(),
        }
    }

    pub fn link(&self) -> &LinkInfo {
        &self.resources.raw.link
    }

    pub fn handle_connected(&mut self, local: Address) {
        self.is_established = true;
        self.dialling = None;
        self.resources.raw.link.local = local;
    }

    /// When it gives up the route that it is dialling.
    pub fn dial_deadline(&self) -> Option<Instant> {
        let dialling = self.dialling.as_ref()?;
        let for_route = dialling.routes.has_another().then(|| dialling.route_began + UNANSWERED_TIME);
        for_route.into_iter().chain(dialling.deadline).min()
    }
}
