//! Opens a connection, rail by rail. Dropping one of these futures undoes what it has begun.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use scopeguard::ScopeGuard;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::Instrument;

use super::ConnectOptions;
use super::retry::AttemptLimits;
use crate::address::host_of;
use crate::connection::{ConnectionId, Description};
use crate::control::blocking::{LOOKUPS, ROUTING};
use crate::control::healing::leads_elsewhere;
use crate::control::{Control, Dial, ListenerId, SharedControl};
use crate::error::closed;
use crate::link::{Candidate, Fallback, UNANSWERED_TIME, candidates};
use crate::tls::Tls;
use crate::{Address, ConnectionOptions, Error, ErrorKind, Result};

/// How long further rails have to join, once the first is open.
const JOIN_TIME: Duration = Duration::from_secs(3);

/// Whoever gets the connection must release it.
pub async fn connect(
    control: &Arc<SharedControl>,
    addresses: Vec<Address>,
    options: ConnectOptions,
) -> Result<ConnectionId> {
    let dialler = Dialler::new(control, addresses, &options, None)?;
    let (id, _) = dialler.retry(&options, |limits| dialler.open(limits)).await?;
    Ok(id)
}

/// Every IP address of a host name. The options say for how long to try.
pub async fn look_up(name: Address, options: ConnectOptions) -> Result<Vec<String>> {
    let attempt = |_| {
        let name = name.clone();
        LOOKUPS.run(move || Ok(name.resolve()?.into_iter().map(host_of).collect()))
    };
    options.schedule().run(attempt).await.map_err(|error| error.at(&name))
}

/// One dial, with all that it needs.
#[derive(Clone)]
pub struct Dialler {
    pub control: Arc<SharedControl>,
    pub addresses: Vec<Address>,
    /// A rail, and the one IP address of its name that is to be dialled.
    pinned: Option<(usize, Address)>,
    options: Arc<ConnectionOptions>,
    local_host: Option<String>,
    mesh: Option<ListenerId>,
    /// For each rail, the lookups that earlier attempts gave up waiting for.
    lookups: Arc<[Mutex<Lookups>]>,
}

type Lookups = JoinSet<Result<Vec<Candidate>>>;

fn timed_out(what: &str) -> Error {
    Error::new(ErrorKind::TimedOut, what)
}

impl Dialler {
    pub fn new(
        control: &Arc<SharedControl>,
        addresses: Vec<Address>,
        options: &ConnectOptions,
        mesh: Option<ListenerId>,
    ) -> Result<Self> {
        options.connection.check(&control.options, addresses.len())?;
        options.connection.tls.as_ref().map_or(Ok(()), Tls::check_dialling)?;
        if let Some(host) = &options.local_host {
            Address::new(host, 0, None).map_err(|error| Error::new(error.kind(), format!("`local_host`: {error}")))?;
        }
        if let Some(address) = addresses.iter().find(|address| address.port() == 0) {
            return Err(Error::new(ErrorKind::OutOfRange, "port 0 cannot be dialled; use the listener's own address")
                .at(address));
        }
        let (addresses, local_host) = (control.options.with_provider(addresses), options.local_host.clone());
        let lookups = addresses.iter().map(|_| Mutex::default()).collect();
        let pinned = options.pinned_host.as_deref().map(|host| (0, addresses[0].with_host(host)));
        let options = options.connection.clone().into();
        Ok(Self { control: control.clone(), addresses, pinned, options, local_host, mesh, lookups })
    }

    fn destination(&self, rail: usize) -> &Address {
        self.pinned.as_ref().filter(|(pinned, _)| *pinned == rail).map_or(&self.addresses[rail], |(_, address)| address)
    }

    /// A mesh dials with its listener's options, whose certificates may have been renewed.
    fn current_options(&self) -> Arc<ConnectionOptions> {
        let of_mesh = |mesh| self.control.with(|control| Some(control.listeners.get(mesh)?.options.clone())).ok()?;
        self.mesh.and_then(of_mesh).unwrap_or_else(|| self.options.clone())
    }

    /// Each attempt asks afresh, and takes the first answer to come. So a slow name server still gets one in.
    async fn look_up(&self, rail: usize, limit: Duration) -> Result<Vec<Candidate>> {
        let (address, local_host) = (self.destination(rail).clone(), self.local_host.clone());
        if address.is_ip() && local_host.as_deref().is_none_or(|host| host.parse::<IpAddr>().is_ok()) {
            return candidates(&address, local_host.as_deref());
        }
        let mut lookups = self.lookups[rail].lock().await;
        lookups.spawn(LOOKUPS.run(move || candidates(&address, local_host.as_deref())));
        let Ok(Some(Ok(found))) = timeout(limit, lookups.join_next()).await else {
            return Err(timed_out("the name server did not answer"));
        };
        if found.is_ok() {
            *lookups = Lookups::new();
        }
        found
    }

    async fn dial(&self, candidate: Candidate, dial: &Dial, limits: AttemptLimits) -> Result<ConnectionId> {
        let devices = self.control.options.devices.clone();
        let route = if candidate.may_block(&devices) {
            ROUTING.run(move || candidate.find_route(&devices)).await
        } else {
            candidate.find_route(&devices)
        }?;
        let (handshake, outcome) = self.control.update_and_wake(|control| control.dial(route, dial))??;
        let mut waiting = scopeguard::guard(outcome, |mut outcome| {
            let abandon = |control: &mut Control| {
                control.abandon_handshake(handshake);
                // A first rail may have become a connection meanwhile.
                if let (None, Ok(Ok(id))) = (dial.joins, outcome.try_recv()) {
                    control.release(id);
                }
            };
            self.control.update_and_wake(abandon).ok();
        });
        let outcome = match timeout(limits.answer, &mut *waiting).await {
            Ok(outcome) => outcome,
            Err(_) if self.control.with(|control| control.is_unanswered(handshake))? => {
                return Err(timed_out("the peer did not answer"));
            }
            Err(_) => timeout(limits.handshake, &mut *waiting)
                .await
                .map_err(|_| timed_out("the peer did not finish its handshake"))?,
        };
        ScopeGuard::into_inner(waiting);
        outcome.map_err(|_| closed("the manager is closed"))?
    }

    /// Tries each IP address and provider of one rail. `has_another` says that a later rail could take its place.
    pub async fn open_rail(
        &self,
        rail: usize,
        joins: Option<ConnectionId>,
        has_another: bool,
        limits: AttemptLimits,
    ) -> Result<ConnectionId> {
        let dial = Dial {
            options: self.current_options(),
            host: self.addresses[rail].host().into(),
            rail,
            rails: self.addresses.len(),
            joins,
            mesh: self.mesh,
        };
        let hurried = AttemptLimits { answer: UNANSWERED_TIME, ..limits };
        let limits = if has_another { hurried } else { limits };
        let all = self.look_up(rail, limits.answer).await.map_err(|error| error.at(self.destination(rail)))?;
        let mut ways = Fallback::new(all);
        loop {
            let candidate = ways.next_way().map_err(|error| error.instead_at(self.destination(rail)))?;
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
    pub async fn open(&self, limits: AttemptLimits) -> Result<(ConnectionId, Arc<Description>)> {
        let mut rails = Fallback::new(0..self.addresses.len());
        let (first, id) = loop {
            let rail = rails.next_way()?;
            match self.open_rail(rail, None, rails.has_another(), limits).await {
                Ok(id) => break (rail, id),
                Err(error) => rails.handle_failure(error),
            }
        };
        let undo = scopeguard::guard(id, |id| _ = self.control.update_and_wake(|control| control.release(id)));
        let dialler = self.for_each_device(id)?;
        let missing = dialler.join_rails(id, first).await?;
        let description = self.control.connection(id)?.description.clone();
        self.control.update_and_wake(|control| control.finish_dialling(id, missing))?;
        ScopeGuard::into_inner(undo);
        dialler.keep_rails_up(id);
        Ok((id, description))
    }

    /// Where one address has led to a fabric with several devices, each of them is a rail that meets at the same place.
    fn for_each_device(&self, id: ConnectionId) -> Result<Self> {
        let rails = self.control.with(|control| control.directory.join_terms(id).map_or(1, |terms| terms.rails))?;
        let description = self.control.connection(id)?.description.clone();
        if rails <= self.addresses.len() {
            return Ok(self.clone());
        }
        let addresses = vec![description.remote.clone().with_provider(&description.transport); rails];
        Ok(Self {
            lookups: addresses.iter().map(|_| Mutex::default()).collect(),
            addresses,
            pinned: None,
            ..self.clone()
        })
    }

    /// This dial with one rail pinned to an IP address, or with `None`, free to try every address of its name.
    pub fn with_pin(&self, rail: usize, address: Option<Address>) -> Self {
        Self { pinned: address.map(|address| (rail, address)), ..self.clone() }
    }

    /// Opens all rails but the first, side by side. Returns those that failed, or an error if one leads to another peer.
    async fn join_rails(&self, id: ConnectionId, first: usize) -> Result<Vec<(usize, Address)>> {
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
            match outcome.unwrap_or_else(|_| Err(timed_out("the peer did not answer"))) {
                Ok(_) => missing.retain(|(other, _)| *other != rail),
                Err(error) if leads_elsewhere(&error) => return Err(error),
                Err(error) => tracing::warn!(address = %self.addresses[rail], %error, "a rail did not join"),
            }
        }
        Ok(missing)
    }

    /// Repeats `attempt` if asked to, all within the deadline.
    pub async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        options: &ConnectOptions,
        attempt: impl Fn(AttemptLimits) -> F,
    ) -> Result<T> {
        let span = tracing::debug_span!("connect", address = %self.addresses[0]);
        options.schedule().run(attempt).instrument(span).await.map_err(|error| error.at(self.destination(0)))
    }
}
