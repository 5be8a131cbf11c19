use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::{Connection, ListenOptions, Listener, Manager};
use crate::error::closed;
use crate::protocol::MemberId;
use crate::{Address, ConnectOptions, ConnectionOptions, Result, ToAddresses};

/// Connections that [`Mesh::accept`] has yet to give out. Past this, it misses the newest; `peer` and `peers` have all.
const UNACCEPTED: usize = 4096;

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
    admitting: tokio::task::AbortHandle,
}

impl Members {
    async fn peer(self: Arc<Self>, addresses: Vec<Address>, options: ConnectOptions) -> Result<Connection> {
        let (driver, mesh) = (self.listener.runtime.driver(), self.listener.opened.id);
        let (timeout, began) = (options.schedule().timeout, Instant::now());
        let mut options = options;
        loop {
            let member = driver.reach_member(mesh, addresses.clone(), options.clone()).await?;
            if let Some(connection) = self.connection_to(member).await? {
                return Ok(connection);
            }
            options = options.timeout(timeout.saturating_sub(began.elapsed()));
        }
    }

    /// Waits until the connection that the engine has kept has been accepted here. `None` if it has closed already.
    async fn connection_to(&self, member: MemberId) -> Result<Option<Connection>> {
        loop {
            let has_joined = self.joined.notified();
            let kept = self.listener.runtime.driver().lock()?.mesh(self.listener.opened.id)?.roster.get(&member);
            let accepted = self.peers.lock().get(&member).filter(|peer| Some(peer.0.id) == kept).cloned();
            if accepted.is_some() || kept.is_none() {
                return Ok(accepted);
            }
            has_joined.await;
        }
    }
}

impl Mesh {
    /// Starts a member. Its [`admit`](ListenOptions::admit) runs on the manager's background thread, and must not block.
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
        let (announce, unaccepted) = mpsc::channel(UNACCEPTED);
        let admitting = manager.0.background.tasks.spawn(take_connections(members.clone(), announce)).abort_handle();
        Ok(Self { members, unaccepted: unaccepted.into(), admitting })
    }

    /// This member's id, which is new at each start.
    pub fn id(&self) -> u128 {
        u128::from_be_bytes(self.members.listener.opened.member.unwrap_or_default())
    }

    /// Where it listens.
    pub fn address(&self) -> &Address {
        self.members.listener.address()
    }

    /// The members that it is connected to, by id.
    pub fn peers(&self) -> HashMap<u128, Connection> {
        let peers = self.members.peers.lock().clone();
        peers.into_iter().filter(|(_, peer)| is_open(peer)).map(|(id, peer)| (u128::from_be_bytes(id), peer)).collect()
    }

    /// The next new connection, dialled or accepted, with its member's id.
    pub async fn accept(&self) -> Result<(u128, Connection)> {
        self.unaccepted.lock().await.recv().await.ok_or_else(|| closed("the mesh is closed"))
    }

    /// The open connection to the member there, the one being opened, or a new one. Of the options, only those about
    /// dialling count: a connection's own are the mesh's.
    pub async fn peer(&self, address: impl ToAddresses, options: ConnectOptions) -> Result<Connection> {
        let (members, addresses) = (self.members.clone(), address.to_addresses()?);
        let options = options.with_connection(members.options.clone());
        self.members.listener.runtime.in_background(members.peer(addresses, options)).await
    }

    /// Stops listening, and closes every connection gracefully.
    pub async fn close(&self) -> Result<()> {
        let listener = &self.members.listener;
        listener.drain();
        let outcome = self.close_peers().await;
        // Until this returns, connections that were waiting can still become peers.
        listener.close().await;
        outcome.and(self.close_peers().await)
    }

    async fn close_peers(&self) -> Result<()> {
        let Members { listener, peers, .. } = &*self.members;
        let peers: Vec<_> = peers.lock().drain().map(|(_, peer)| peer).filter(is_open).collect();
        let closing: Vec<_> = peers
            .into_iter()
            .map(|peer| listener.runtime.background.tasks.spawn(async move { peer.close().await }))
            .collect();
        let mut outcome = Ok(());
        for task in closing {
            outcome = outcome.and(task.await.unwrap_or(Ok(())));
        }
        outcome
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.admitting.abort();
    }
}

fn is_open(peer: &Connection) -> bool {
    peer.0.runtime.driver().lock().is_ok_and(|engine| !engine.status(peer.0.id).closed)
}

async fn take_connections(members: Arc<Members>, announce: mpsc::Sender<(u128, Connection)>) {
    while let Ok(connection) = members.listener.accept().await {
        let Some(member) = connection.0.description.member else { continue };
        let mut peers = members.peers.lock();
        peers.retain(|_, peer| is_open(peer));
        peers.insert(member.id, connection.clone());
        drop(peers);
        announce.try_send((u128::from_be_bytes(member.id), connection)).ok();
        members.joined.notify_waiters();
    }
    members.joined.notify_waiters();
}
