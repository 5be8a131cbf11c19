use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, mpsc};
use tokio::time::{Instant, timeout};

use super::{ConnectOptions, Connection, ListenOptions, Listener, Manager, dialling};
use crate::error::closed;
use crate::protocol::MemberId;
use crate::{Address, ConnectionOptions, Error, Result, ToAddresses};

/// Connections that [`Mesh::accept`] has yet to give out. Past this, it misses the newest; `peer` and `peers` have all.
const UNACCEPTED: usize = 4096;

/// Who was found at an address. Its lock makes concurrent calls share one attempt.
type Found = Arc<Turn<Option<MemberId>>>;

struct Members {
    listener: Listener,
    options: ConnectionOptions,
    peers: Mutex<HashMap<MemberId, Connection>>,
    /// By the addresses, and whether the call retries: one that does not must not wait behind one that does.
    found: Mutex<HashMap<(Vec<Address>, bool), Found>>,
    joined: tokio::sync::Notify,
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
    unaccepted: Turn<mpsc::Receiver<(u128, Connection)>>,
    admitting: tokio::task::AbortHandle,
}

impl Members {
    async fn peer(self: Arc<Self>, addresses: Vec<Address>, options: ConnectOptions) -> Result<Connection> {
        let (schedule, began) = (options.schedule(), Instant::now());
        let late = || addresses.first().into_iter().fold(schedule.deadline_error(None), Error::at);
        let left = || schedule.timeout.saturating_sub(began.elapsed());
        let found = self.found_at(&addresses, schedule.retries);
        let mut found = timeout(left(), found.lock()).await.map_err(|_| late())?;
        let (driver, mesh) = (self.listener.waiting.driver(), self.listener.opened.id);
        loop {
            let has_joined = self.joined.notified();
            let kept = driver.lock()?.mesh(mesh).map(|mesh| found.and_then(|member| mesh.roster.get(&member)))?;
            let known = found.and_then(|member| self.peers.lock().get(&member).cloned());
            match (kept, known) {
                (Some(kept), Some(known)) if kept == known.0.id => return Ok(known),
                (Some(_), _) => timeout(left(), has_joined).await.map_err(|_| late())?,
                (None, _) => {
                    let options = options.clone().timeout(left());
                    *found = Some(dialling::reach_member(driver, addresses.clone(), options, mesh).await?);
                }
            }
        }
    }

    fn found_at(&self, addresses: &[Address], retries: bool) -> Found {
        let (mut all, key) = (self.found.lock(), (addresses.to_vec(), retries));
        if let Some(found) = all.get(&key) {
            return found.clone();
        }
        let peers = self.peers.lock();
        let is_connected =
            |found: &Found| found.try_lock().is_ok_and(|id| id.is_some_and(|id| peers.contains_key(&id)));
        all.retain(|_, found| Arc::strong_count(found) > 1 || is_connected(found));
        // A call of the other kind may have found the member already.
        let known = all.get(&(addresses.to_vec(), !retries)).and_then(|other| *other.try_lock().ok()?);
        all.entry(key).or_insert_with(|| Arc::new(Turn::new(known))).clone()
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
        let members = Arc::new(Members {
            listener,
            options: connection,
            peers: Default::default(),
            found: Default::default(),
            joined: Default::default(),
        });
        let (announce, unaccepted) = mpsc::channel(UNACCEPTED);
        let admitting = manager.0.runtime.tasks.spawn(take_connections(members.clone(), announce)).abort_handle();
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
        self.members.listener.waiting.in_background(members.peer(addresses, options)).await
    }

    /// Stops listening, and closes every connection gracefully.
    pub async fn close(&self) -> Result<()> {
        let Members { listener, peers, .. } = &*self.members;
        listener.close().await;
        let peers: Vec<_> = peers.lock().drain().map(|(_, peer)| peer).filter(is_open).collect();
        let closing: Vec<_> = peers
            .into_iter()
            .map(|peer| listener.waiting.runtime.tasks.spawn(async move { peer.close().await }))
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
    peer.0.waiting.driver().lock().is_ok_and(|engine| !engine.status(peer.0.id).closed)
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
