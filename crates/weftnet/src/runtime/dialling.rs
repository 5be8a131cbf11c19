//! Opening listeners and connections: names, providers, rails, retries and deadlines. These futures must run on the
//! runtime's own thread, and dropping one undoes what it has begun.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::Instrument;

use super::Driver;
use super::blocking::{LOOKUPS, ROUTING};
use super::retry::{AttemptLimits, Schedule};
use crate::ConnectionOptions;
use crate::Protocol;
use crate::engine::Admission;
use crate::engine::Dial;
use crate::engine::Engine;
use crate::error::closed;
use crate::protocol::{Member, MemberId};
use crate::table::Id;
use crate::transport::{Candidate, Fallback, ListenPlan, UNANSWERED_TIME, candidates};
use crate::{Address, Error, ErrorKind, Result};

/// How long further rails have to join, once the first is open.
const JOIN_TIME: Duration = Duration::from_secs(3);
/// After its own connection has lost, how long a member waits for the winner before it dials again.
const WINNER_TIME: Duration = Duration::from_millis(250);

/// Settings for dialling.
#[derive(Clone, Debug)]
pub struct ConnectOptions {
    connection: ConnectionOptions,
    timeout: Duration,
    retry: bool,
    local_host: Option<String>,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        ConnectionOptions::default().into()
    }
}

impl From<ConnectionOptions> for ConnectOptions {
    fn from(connection: ConnectionOptions) -> Self {
        Self { connection, timeout: Duration::from_secs(10), retry: false, local_host: None }
    }
}

impl ConnectOptions {
    /// How long it may take in all. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether to keep trying until the timeout, with backoff, while the name is unknown or the address is refused,
    /// unreachable or silent. A listener's own refusal is final.
    pub fn retry(self, retry: bool) -> Self {
        Self { retry, ..self }
    }

    /// The address of the local interface to leave by.
    pub fn local_host(self, host: &str) -> Self {
        Self { local_host: Some(host.into()), ..self }
    }

    pub(super) fn with_connection(self, connection: ConnectionOptions) -> Self {
        Self { connection, ..self }
    }

    pub(super) fn schedule(&self) -> Schedule {
        Schedule { timeout: self.timeout, retries: self.retry, peer_timeout: self.connection.effective_peer_timeout() }
    }
}

/// Undoes a step, unless it is kept.
struct Undo<'a>(&'a Driver, Option<Id>, fn(&mut Engine, Id));

impl Undo<'_> {
    fn keep(mut self) {
        self.1 = None;
    }
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        self.1.map(|id| {
            self.0.change(|engine| {
                (self.2)(engine, id);
                Ok(())
            })
        });
    }
}

fn with_provider(driver: &Driver, addresses: Vec<Address>) -> Vec<Address> {
    addresses.into_iter().map(|address| address.or_provider(&driver.options.provider)).collect()
}

/// A listener that is open, and its id if it is a mesh member.
pub struct Listening {
    pub id: Id,
    pub addresses: Vec<Address>,
    pub member: Option<MemberId>,
}

pub async fn listen(
    driver: &Driver,
    addresses: Vec<Address>,
    options: ConnectionOptions,
    admission: Admission,
    is_mesh: bool,
) -> Result<Listening> {
    options.check(&driver.options, addresses.len())?;
    if options.protocol == Protocol::Raw && (is_mesh || admission.asks_host) {
        return Err(Error::new(ErrorKind::Capability, "a raw listener has no handshake, so no `admit` and no mesh"));
    }
    let addresses = with_provider(driver, addresses);
    let threads = if addresses.iter().all(Address::is_ip) { &ROUTING } else { &LOOKUPS };
    let plans: Vec<_> = threads.run(move || addresses.iter().map(ListenPlan::resolve).collect()).await?;
    driver.change(|engine| {
        let (id, addresses) = engine.listen(plans, options.into(), admission)?;
        let member = addresses.first().filter(|_| is_mesh).map(|address| engine.join_mesh(id, address)).transpose();
        let member = member.inspect_err(|_| engine.release_listener(id))?;
        tracing::debug!(?addresses, "listening");
        Ok(Listening { id, addresses, member })
    })
}

/// One dial, with all that it needs.
#[derive(Clone)]
struct Dialler {
    driver: Arc<Driver>,
    addresses: Vec<Address>,
    options: Arc<ConnectionOptions>,
    local_host: Option<String>,
    mesh: Option<Id>,
    /// For each rail, the lookups that earlier attempts gave up waiting for.
    lookups: Arc<[Mutex<Lookups>]>,
}

type Lookups = JoinSet<Result<Vec<Candidate>>>;

fn too_late(what: &str) -> Error {
    Error::new(ErrorKind::TimedOut, what)
}

impl Dialler {
    fn new(driver: &Arc<Driver>, addresses: Vec<Address>, options: &ConnectOptions, mesh: Option<Id>) -> Result<Self> {
        options.connection.check(&driver.options, addresses.len())?;
        options
            .local_host
            .as_deref()
            .map(|host| Address::new(host, 0, None))
            .transpose()
            .map_err(|error| Error::new(error.kind(), format!("localHost: {error}")))?;
        if let Some(address) = addresses.iter().find(|address| address.port() == 0) {
            return Err(Error::new(ErrorKind::OutOfRange, "port 0 cannot be dialled; use the listener's own address")
                .at(address));
        }
        let (addresses, local_host) = (with_provider(driver, addresses), options.local_host.clone());
        let lookups = addresses.iter().map(|_| Mutex::default()).collect();
        let options = options.connection.clone().into();
        Ok(Self { driver: driver.clone(), addresses, options, local_host, mesh, lookups })
    }

    /// Each attempt asks afresh, and takes the first answer to come. So a slow name server still gets one in.
    async fn look_up(&self, rail: usize, limit: Duration) -> Result<Vec<Candidate>> {
        let (address, local_host) = (self.addresses[rail].clone(), self.local_host.clone());
        if address.is_ip() && local_host.as_deref().is_none_or(|host| host.parse::<IpAddr>().is_ok()) {
            return candidates(&address, local_host.as_deref());
        }
        let mut lookups = self.lookups[rail].lock().await;
        lookups.spawn(LOOKUPS.run(move || candidates(&address, local_host.as_deref())));
        let Ok(Some(Ok(found))) = timeout(limit, lookups.join_next()).await else {
            return Err(too_late("the name server did not answer"));
        };
        if found.is_ok() {
            *lookups = Lookups::new();
        }
        found
    }

    async fn dial(&self, candidate: Candidate, dial: &Dial, limits: AttemptLimits) -> Result<Id> {
        let route = if candidate.may_block() {
            ROUTING.run(move || candidate.find_route()).await
        } else {
            candidate.find_route()
        }?;
        let (link, mut outcome) = self.driver.change(|engine| engine.dial(route, dial))?;
        let undo = Undo(
            &self.driver,
            Some(link),
            if dial.joins.is_some() { Engine::abandon_handshake } else { Engine::abandon_dial },
        );
        let outcome = match timeout(limits.answer, &mut outcome).await {
            Ok(outcome) => outcome,
            Err(_) if self.driver.lock()?.is_unanswered(link) => return Err(too_late("the peer did not answer")),
            Err(_) => timeout(limits.handshake, outcome)
                .await
                .map_err(|_| too_late("the peer did not finish its handshake"))?,
        };
        undo.keep();
        outcome.map_err(|_| closed("the manager is closed"))?
    }

    /// Tries each IP address and provider of one rail. `has_another` says that a later rail could take its place.
    async fn open_rail(&self, rail: usize, joins: Option<Id>, has_another: bool, limits: AttemptLimits) -> Result<Id> {
        let dial = Dial { options: self.options.clone(), rail, rails: self.addresses.len(), joins, mesh: self.mesh };
        let hurried = AttemptLimits { answer: UNANSWERED_TIME, ..limits };
        let limits = if has_another { hurried } else { limits };
        let all = self.look_up(rail, limits.answer).await.map_err(|error| error.at(&self.addresses[rail]))?;
        let mut ways = Fallback::new(all);
        loop {
            let candidate = ways.next_way().map_err(|error| error.instead_at(&self.addresses[rail]))?;
            match self.dial(candidate.clone(), &dial, if ways.has_another() { hurried } else { limits }).await {
                Ok(id) => return Ok(id),
                Err(error) => {
                    tracing::debug!(%error, ?candidate, "no way through");
                    ways.handle_failure(error);
                }
            }
        }
    }

    /// The first rail that opens makes the connection, and the others join it.
    async fn open(&self, limits: AttemptLimits) -> Result<(Id, Option<Member>)> {
        let mut rails = Fallback::new(0..self.addresses.len());
        let (first, id) = loop {
            let rail = rails.next_way()?;
            match self.open_rail(rail, None, rails.has_another(), limits).await {
                Ok(id) => break (rail, id),
                Err(error) => rails.handle_failure(error),
            }
        };
        let undo = Undo(&self.driver, Some(id), Engine::release);
        let mut missing: Vec<_> =
            self.addresses.iter().cloned().enumerate().filter(|(rail, _)| *rail != first).collect();
        let mut joins = JoinSet::new();
        for &(rail, _) in &missing {
            let dialler = self.clone();
            joins.spawn(async move {
                (rail, timeout(JOIN_TIME, dialler.open_rail(rail, Some(id), false, AttemptLimits::NONE)).await)
            });
        }
        while let Some(Ok((rail, outcome))) = joins.join_next().await {
            match outcome {
                Ok(Ok(_)) => missing.retain(|(other, _)| *other != rail),
                failure => tracing::warn!(address = %self.addresses[rail], ?failure, "a rail did not join"),
            }
        }
        let member = self.driver.change(|engine| {
            let member = engine.connection(id)?.description().member;
            engine.finish_dialling(id, missing);
            Ok(member)
        })?;
        undo.keep();
        Ok((id, member))
    }

    /// Repeats `attempt` if asked to, all within the deadline.
    async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        options: &ConnectOptions,
        attempt: impl Fn(AttemptLimits) -> F,
    ) -> Result<T> {
        let span = tracing::debug_span!("connect", address = %self.addresses[0]);
        options.schedule().run(attempt).instrument(span).await.map_err(|error| error.at(&self.addresses[0]))
    }

    /// Dials until the pair has a connection, whichever of them opened it.
    async fn reach(&self, mesh: Id, me: MemberId, limits: AttemptLimits) -> Result<MemberId> {
        loop {
            let (id, member) = self.open(limits).await?;
            let peer = member.map_or(me, |member| member.id);
            if peer == me {
                return Err(
                    Error::new(ErrorKind::OutOfRange, "this is the mesh member's own address").at(&self.addresses[0])
                );
            }
            let changed = self.driver.lock()?.mesh(mesh)?.changed.clone();
            loop {
                let next_change = changed.notified();
                let (is_kept, has_lost) = self.driver.lock().and_then(|engine| {
                    Ok((engine.mesh(mesh)?.roster.get(&peer).is_some(), engine.status(id).closed))
                })?;
                if is_kept {
                    return Ok(peer);
                }
                if timeout(WINNER_TIME, next_change).await.is_err() && has_lost {
                    break;
                }
            }
        }
    }
}

/// Whoever gets the connection must release it.
pub async fn connect(driver: &Arc<Driver>, addresses: Vec<Address>, options: ConnectOptions) -> Result<Id> {
    let dialler = Dialler::new(driver, addresses, &options, None)?;
    Ok(dialler.persist(&options, |limits| dialler.open(limits)).await?.0)
}

/// Returns the id of the member there. Its connection has been reported as the mesh's news by then.
pub async fn reach_member(
    driver: &Arc<Driver>,
    addresses: Vec<Address>,
    options: ConnectOptions,
    mesh: Id,
) -> Result<MemberId> {
    let me = driver.lock()?.mesh(mesh)?.roster.me.id;
    let dialler = Dialler::new(driver, addresses, &options, Some(mesh))?;
    dialler.persist(&options, |limits| dialler.reach(mesh, me, limits)).await
}
