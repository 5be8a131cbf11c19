//! Finds the mesh member at an address, or dials it. Calls that want the same member share one dial.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::ConnectOptions;
use super::dialling::Dialler;
use super::retry::AttemptLimits;
use crate::connection::Description;
use crate::control::handing_out::has_other_certificate;
use crate::control::{Control, ListenerId, SharedControl};
use crate::error::closed;
use crate::protocol::MemberId;
use crate::{Address, Error, ErrorKind, Result};

/// After its own connection has lost, how long a member waits for the winner before it dials again.
const WINNER_TIME: Duration = Duration::from_millis(250);

/// Calls share a dial if they agree in all of these.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    mesh: ListenerId,
    addresses: Vec<Address>,
    retries: bool,
    local_host: Option<String>,
}

#[derive(Default)]
struct DialState {
    /// For the error of a call whose deadline comes first.
    last_failure: Option<Error>,
    outcome: Option<Result<MemberId>>,
}

/// It has no deadline of its own, and lasts while any call holds it.
struct SharedDial {
    state: watch::Receiver<DialState>,
    task: AbortHandle,
}

impl Drop for SharedDial {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
pub struct SharedDials(Mutex<HashMap<Key, Weak<SharedDial>>>);

impl SharedDials {
    fn join_or_start(&self, key: Key, dialler: Dialler, options: ConnectOptions) -> Arc<SharedDial> {
        let mut dials = self.0.lock();
        let running = dials.get(&key).and_then(Weak::upgrade);
        if let Some(dial) = running.filter(|dial| dial.state.borrow().outcome.is_none()) {
            return dial;
        }
        let (report, state) = watch::channel(DialState::default());
        let (mesh, addresses) = (key.mesh, key.addresses.clone());
        let task = tokio::spawn(async move {
            let outcome = dial_member(&dialler, options.timeout(Duration::MAX), mesh, addresses, &report).await;
            report.send_modify(|state| state.outcome = Some(outcome));
        });
        let dial = Arc::new(SharedDial { state, task: task.abort_handle() });
        dials.retain(|_, other| other.strong_count() > 0);
        dials.insert(key, Arc::downgrade(&dial));
        dial
    }
}

/// Returns the id of the member there. The mesh's listener has reported its connection by then. Run this on the
/// background thread.
pub async fn reach_member(
    control: &Arc<SharedControl>,
    mesh: ListenerId,
    addresses: Vec<Address>,
    options: ConnectOptions,
) -> Result<MemberId> {
    let known = control.with(|control| control.listeners.mesh(mesh).map(|mesh| mesh.member_at(&addresses)))??;
    if let Some(member) = known {
        return Ok(member);
    }
    let dialler = Dialler::new(control, addresses.clone(), &options, Some(mesh))?;
    let (schedule, address) = (options.schedule(), dialler.addresses[0].clone());
    if schedule.timeout.is_zero() {
        return Err(schedule.deadline_error(None).at(&address));
    }
    let key = Key { mesh, addresses, retries: schedule.retries, local_host: options.local_host.clone() };
    let dial = control.mesh_dials.join_or_start(key, dialler, options);
    let mut state = dial.state.clone();
    timeout(schedule.timeout, state.wait_for(|state| state.outcome.is_some())).await.ok();
    let DialState { last_failure, outcome } = &*state.borrow();
    outcome.clone().unwrap_or_else(|| Err(schedule.deadline_error(last_failure.clone()).at(&address)))
}

async fn dial_member(
    dialler: &Dialler,
    options: ConnectOptions,
    mesh: ListenerId,
    addresses: Vec<Address>,
    report: &watch::Sender<DialState>,
) -> Result<MemberId> {
    let note_failure = |error: &Error| report.send_modify(|state| state.last_failure = Some(error.clone()));
    let attempt = |limits| async move { dial_until_paired(dialler, mesh, limits).await.inspect_err(note_failure) };
    let member = tokio::select! {
        member = dialler.retry(&options, attempt) => member?,
        () = until_closed(&dialler.control, mesh) => return Err(closed("the mesh is closed").at(&dialler.addresses[0])),
    };
    dialler.control.with(|control| control.listeners.mesh_mut(mesh).map(|mesh| mesh.remember(addresses, member)))?;
    Ok(member)
}

async fn until_closed(control: &SharedControl, mesh: ListenerId) {
    let changed =
        || control.with(|control| Ok(control.listeners.mesh(mesh)?.changed.clone().notified_owned())).flatten();
    while let Ok(next_change) = changed() {
        next_change.await;
    }
}

fn check_paired(control: &Control, mesh: ListenerId, peer: MemberId, found: &Description) -> Result<bool> {
    if has_other_certificate(&control.listeners, &control.directory, mesh, found) {
        return Err(Error::refusal(ErrorKind::Auth, "a member with another certificate has claimed this one's id"));
    }
    Ok(control.listeners.mesh(mesh)?.roster.get(&peer).is_some())
}

/// Dials until the pair has a connection, whichever of them opened it.
async fn dial_until_paired(dialler: &Dialler, mesh: ListenerId, limits: AttemptLimits) -> Result<MemberId> {
    let control = &dialler.control;
    let (me, changed) = control
        .with(|control| control.listeners.mesh(mesh).map(|mesh| (mesh.roster.me.id, mesh.changed.clone())))??;
    loop {
        let (id, found) = dialler.open(limits).await?;
        let Some(peer) = found.member.map(|member| member.id).filter(|peer| *peer != me) else {
            return Err(Error::new(ErrorKind::OutOfRange, "this is the mesh member's own address"));
        };
        loop {
            let next_change = changed.notified();
            let has_lost = control.connection(id).map_or(true, |connection| connection.lock().is_closed());
            let is_paired = control.with(|control| check_paired(control, mesh, peer, &found))??;
            if is_paired {
                return Ok(peer);
            }
            let has_changed = timeout(WINNER_TIME, next_change).await.is_ok();
            if has_lost && !has_changed {
                break;
            }
        }
    }
}
