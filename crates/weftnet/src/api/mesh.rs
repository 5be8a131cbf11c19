use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::deadline::Deadline;
use super::{Connection, ListenOptions, Listener, Manager};
use crate::control::reach_member;
use crate::error::closed;
use crate::protocol::MemberId;
use crate::{Address, ConnectOptions, ConnectionOptions, Result, TlsOptions, ToAddresses};

/// Connections, and disconnects, that nobody has asked for yet. Past this, the newest are missed; `peer` and `peers` have all.
const UNREPORTED: usize = 4096;

type Disconnect = (u128, Result<()>);

struct Members {
    listener: Listener,
    options: ConnectionOptions,
    peers: Mutex<HashMap<MemberId, Connection>>,
    joined: Notify,
}

/// Equal processes, each listening, with exactly one connection per pair whoever dials first.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> weftnet::Result<()> {
/// use weftnet::{ConnectOptions, ListenOptions, Manager, Mesh};
///
/// let manager = Manager::new(Default::default())?;
/// let a = Mesh::listen(&manager, "127.0.0.1:0", ListenOptions::default()).await?;
/// let b = Mesh::listen(&manager, "127.0.0.1:0", ListenOptions::default()).await?;
/// let (to_b, to_a) = tokio::join!(a.peer(b.address(), ConnectOptions::default()), b.peer(a.address(), ConnectOptions::default()));
/// to_b?.send("hello").await?;
/// assert_eq!(to_a?.recv().await?.unwrap().data, "hello");
/// # Ok(())
/// # }
/// ```
pub struct Mesh {
    members: Arc<Members>,
    unaccepted: tokio::sync::Mutex<mpsc::Receiver<(u128, Connection)>>,
    disconnects: tokio::sync::Mutex<mpsc::Receiver<Disconnect>>,
    /// Dropping this ends the task that takes connections.
    _alive: oneshot::Sender<()>,
}

impl Members {
    async fn peer(self: Arc<Self>, addresses: Vec<Address>, options: ConnectOptions) -> Result<Connection> {
        let (control, mesh) = (self.listener.0.runtime.control(), self.listener.0.opened.id);
        let (timeout, began) = (options.schedule().timeout, Instant::now());
        let mut options = options;
        loop {
            let member = reach_member(control, mesh, addresses.clone(), options.clone()).await?;
            if let Some(connection) = self.connection_to(member).await? {
                return Ok(connection);
            }
            options = options.timeout(timeout.saturating_sub(began.elapsed()));
        }
    }

    /// Waits until the connection that the control plane has kept has been accepted here. `None` if it has closed already.
    async fn connection_to(&self, member: MemberId) -> Result<Option<Connection>> {
        loop {
            let has_joined = self.joined.notified();
            let kept = self.listener.0.runtime.control().with(|control| {
                control.listeners.mesh(self.listener.0.opened.id).map(|mesh| mesh.roster.get(&member))
            })??;
            let accepted = self.peers.lock().get(&member).filter(|peer| Some(peer.0.shared.id) == kept).cloned();
            if accepted.is_some() || kept.is_none() {
                return Ok(accepted);
            }
            has_joined.await;
        }
    }
}

impl Mesh {
    /// Starts a member. Dropping the future leaves nothing open.
    ///
    /// Its [`admit`](ListenOptions::admit) and [`on_rejection`](ListenOptions::on_rejection) run on the manager's background
    /// thread, and must not block.
    pub async fn listen(
        manager: &Manager,
        address: impl ToAddresses,
        options: impl Into<ListenOptions>,
    ) -> Result<Self> {
        let options = options.into();
        let connection = options.connection.clone();
        let listener = Listener::open(&manager.0, address.to_addresses()?, options, true).await?;
        let members =
            Arc::new(Members { listener, options: connection, peers: Default::default(), joined: Default::default() });
        let (announce, unaccepted) = mpsc::channel(UNREPORTED);
        let (report, disconnects) = mpsc::channel(UNREPORTED);
        let ((_alive, dropped), taking) = (oneshot::channel(), take_connections(members.clone(), announce, report));
        manager.0.background.tasks.spawn(async move {
            tokio::select! {
                biased;
                _ = dropped => {}
                () = taking => {}
            }
        });
        Ok(Self { members, unaccepted: unaccepted.into(), disconnects: disconnects.into(), _alive })
    }

    /// This member's id, which is new at each start.
    pub fn id(&self) -> u128 {
        u128::from_be_bytes(self.members.listener.0.opened.member.unwrap_or_default())
    }

    /// Where it listens.
    pub fn address(&self) -> &Address {
        self.members.listener.address()
    }

    /// The members that it is connected to, by id.
    pub fn peers(&self) -> HashMap<u128, Connection> {
        let peers = self.members.peers.lock().clone();
        peers.into_iter().filter(|(_, peer)| peer.is_open()).map(|(id, peer)| (u128::from_be_bytes(id), peer)).collect()
    }

    /// The next new connection, dialled or accepted, with its member's id. Dropping the future loses none.
    pub async fn accept(&self) -> Result<(u128, Connection)> {
        self.unaccepted.lock().await.recv().await.ok_or_else(|| closed("the mesh is closed"))
    }

    /// The next member whose connection closes, with what [`Connection::closed`] gave. `None` once the mesh has closed and
    /// all have been reported. Dropping the future loses none.
    pub async fn next_disconnect(&self) -> Option<(u128, Result<()>)> {
        self.disconnects.lock().await.recv().await
    }

    /// The open connection to the member there, the one being opened, or a new one. Of the options, only those about
    /// dialling count: a connection's own are the mesh's. Dropping the future gives up a dial that no other call waits for.
    pub async fn peer(&self, address: impl ToAddresses, options: ConnectOptions) -> Result<Connection> {
        let (members, addresses) = (self.members.clone(), address.to_addresses()?);
        let options = options.with_connection(members.options.clone());
        self.members.listener.0.runtime.open_in_background(members.peer(addresses, options)).await
    }

    /// As [`Listener::set_secure_context`], for the connections that it dials too.
    pub fn set_secure_context(&self, tls: TlsOptions) -> Result<()> {
        self.members.listener.set_secure_context(tls)
    }

    /// Stops listening, and closes every connection gracefully. If the future is dropped, those closes go on.
    pub async fn close(&self) -> Result<()> {
        self.close_by(Deadline::UntilStalled).await
    }

    /// The same, but it destroys the connections that have not closed after this long. Dropping the future
    /// does not call that off for those that are members already.
    pub async fn close_within(&self, limit: Duration) -> Result<()> {
        self.close_by(Deadline::total(limit)).await
    }

    async fn close_by(&self, deadline: Deadline) -> Result<()> {
        let listener = &self.members.listener;
        listener.drain();
        let outcome = self.close_peers(Vec::new(), deadline).await;
        // Until this returns, connections that were waiting can still become peers.
        let late = listener.stop_and_accept_rest().await;
        outcome.and(self.close_peers(late, deadline).await)
    }

    async fn close_peers(&self, others: Vec<Connection>, deadline: Deadline) -> Result<()> {
        let closes = self.peers().into_values().chain(others).map(|peer| async move { peer.close_by(deadline).await });
        self.members.listener.0.runtime.close_all(closes).await
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Mesh({:032x} at {})", self.id(), self.address())
    }
}

async fn take_connections(
    members: Arc<Members>,
    announce: mpsc::Sender<(u128, Connection)>,
    report: mpsc::Sender<Disconnect>,
) {
    let mut watchers = JoinSet::new();
    while let Ok(connection) = members.listener.accept().await {
        let Some(member) = connection.0.shared.description.member else { continue };
        let mut peers = members.peers.lock();
        peers.retain(|_, peer| peer.is_open());
        peers.insert(member.id, connection.clone());
        drop(peers);
        let (id, report) = (u128::from_be_bytes(member.id), report.clone());
        announce.try_send((id, connection.clone())).ok();
        members.joined.notify_waiters();
        while watchers.try_join_next().is_some() {}
        watchers.spawn(async move { drop(report.try_send((id, connection.closed().await))) });
    }
    members.joined.notify_waiters();
    drop(announce);
    watchers.join_all().await;
}
