//! The servers of a client, or the publishers of a subscriber, in three levels:
//!
//! ```text
//! entry         what the user has listed:   "workers:7000"        "10.0.0.3:7000"
//!                                            |          |           |
//! destination   what is dialled:          10.0.0.2   10.0.0.3    10.0.0.3
//!                                            |            \       /
//! peer          the listener that answers:   A                B
//! ```
//!
//! A peer has one connection at most. Its other destinations wait until that connection is lost.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tokio::sync::{Notify, SetOnce};
use tokio::task::AbortHandle;

use super::background::Signal;
use crate::error::closed;
use crate::topics::LeavingCause;
use crate::{Address, Error};

/// So many peers that have been left out are remembered. Those that were listed longest ago are forgotten first.
const MOST_LEFT_OUT: usize = 1000;

/// Never used twice, and in the order in which the peers were listed.
pub type PeerId = u64;

/// What keeps something for each peer, across the peer's connections.
pub trait PeerOwner {
    type State: Clone + Send;

    fn add_peer(&self) -> Self::State;
    /// The peer's connection is to take nothing new, and then to close.
    fn leave_peer(&self, peer: &Self::State, cause: LeavingCause);
    /// The peer will have no further connection.
    fn forget_peer(&self, _peer: &Self::State) {}
}

/// Why a connection takes nothing new.
pub struct Retirement {
    pub error: Error,
    /// The peer has ended its feed, and is dialled no more.
    pub has_ended: bool,
}

impl From<Error> for Retirement {
    fn from(error: Error) -> Self {
        Self { error, has_ended: false }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct EntryKey {
    pub rails: Arc<[Address]>,
    /// It is one host name, which stands for all of its addresses.
    pub is_name: bool,
}

impl EntryKey {
    /// There must be at least one rail.
    pub fn new(rails: Vec<Address>, expands_names: bool) -> Self {
        Self { is_name: expands_names && rails.len() == 1 && !rails[0].is_ip(), rails: rails.into() }
    }
}

pub struct Destination {
    pub entry: EntryKey,
    pub host: String,
}

/// Dropping it ends the task.
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[derive(Default)]
struct Entry {
    /// By host: each destination's peer, and the task that dials it.
    destinations: HashMap<String, (PeerId, Task)>,
    lookup: Option<Task>,
    lookup_error: Option<Error>,
    /// Has the name looked up again.
    failed: Arc<Notify>,
}

pub struct PeerConnection {
    retired: Arc<SetOnce<Retirement>>,
    /// Raised when the table has let go of it.
    pub released: Signal,
}

pub struct Peer<State> {
    pub state: State,
    pub connection: Option<PeerConnection>,
    address: Address,
    last_error: Option<Error>,
    has_ended: bool,
    /// The random name of its listener, once that has answered.
    listener: Option<u64>,
    /// For each of its destinations, the `failed` of that destination's entry.
    destinations: Vec<Arc<Notify>>,
}

impl<State> Peer<State> {
    /// Returns the connection's `released`.
    pub fn handle_connection(&mut self, address: &Address, retired: Arc<SetOnce<Retirement>>) -> Signal {
        (self.address, self.last_error) = (address.clone(), None);
        self.connection.insert(PeerConnection { retired, released: Signal::default() }).released.clone()
    }
}

pub struct PeerStatus<State> {
    /// `None` for a name that has yet to be found.
    pub state: Option<State>,
    pub address: Address,
    pub last_error: Option<Error>,
}

pub struct PeerTable<Owner: PeerOwner> {
    owner: Arc<Owner>,
    entries: HashMap<EntryKey, Entry>,
    /// Peers that have been left out stay here, so that each is known again when it returns, under any address.
    peers: BTreeMap<PeerId, Peer<Owner::State>>,
    by_listener: HashMap<u64, PeerId>,
    next_id: PeerId,
    has_any_ended: bool,
    is_stopped: bool,
}

impl<Owner: PeerOwner> PeerTable<Owner> {
    pub fn new(owner: Arc<Owner>) -> Self {
        let (entries, peers, by_listener) = Default::default();
        Self { owner, entries, peers, by_listener, next_id: 0, has_any_ended: false, is_stopped: false }
    }

    /// Returns the entries that are new, each with what tells that one of its peers has failed.
    pub fn set_entries(&mut self, keys: Vec<EntryKey>) -> Vec<(EntryKey, Arc<Notify>)> {
        if self.is_stopped {
            return Vec::new();
        }
        self.forget_left_out();
        let wanted: HashSet<_> = keys.iter().collect();
        for (_, entry) in self.entries.extract_if(|key, _| !wanted.contains(key)).collect::<Vec<_>>() {
            entry.destinations.values().for_each(|(id, _)| self.detach(*id, &entry.failed, LeavingCause::User));
        }
        let add = |key: &EntryKey| {
            let is_new = !self.entries.contains_key(key);
            is_new.then(|| (key.clone(), self.entries.entry(key.clone()).or_default().failed.clone()))
        };
        keys.iter().filter_map(add).collect()
    }

    pub fn set_lookup_task(&mut self, key: &EntryKey, task: AbortHandle) {
        self.entries.entry(key.clone()).and_modify(|entry| entry.lookup = Some(Task(task)));
    }

    /// `start` starts the task that dials a new destination.
    pub fn set_hosts(&mut self, key: &EntryKey, hosts: Vec<String>, start: impl Fn(Destination) -> AbortHandle) {
        let Some(mut entry) = self.entries.remove(key) else { return };
        let wanted: HashSet<_> = hosts.iter().collect();
        let gone: Vec<_> = entry.destinations.extract_if(|host, _| !wanted.contains(host)).collect();
        if !gone.is_empty() {
            self.forget_left_out();
        }
        gone.iter().for_each(|(_, (id, _))| self.detach(*id, &entry.failed, LeavingCause::Lookup));
        for host in hosts {
            entry.destinations.entry(host).or_insert_with_key(|host| {
                let id = self.add_peer(key.rails[0].with_host(host), vec![entry.failed.clone()]);
                (id, Task(start(Destination { entry: key.clone(), host: host.clone() })))
            });
        }
        self.entries.insert(key.clone(), Entry { lookup_error: None, ..entry });
    }

    fn add_peer(&mut self, address: Address, destinations: Vec<Arc<Notify>>) -> PeerId {
        let (state, (connection, last_error, listener)) = (self.owner.add_peer(), Default::default());
        self.next_id += 1;
        let peer = Peer { state, connection, address, last_error, has_ended: false, listener, destinations };
        self.peers.insert(self.next_id, peer);
        self.next_id
    }

    /// Takes one destination of an entry from a peer.
    fn detach(&mut self, id: PeerId, entry: &Arc<Notify>, cause: LeavingCause) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        if let Some(index) = peer.destinations.iter().position(|other| Arc::ptr_eq(other, entry)) {
            peer.destinations.swap_remove(index);
        }
        if let Some(connection) = peer.connection.as_ref().filter(|_| peer.destinations.is_empty()) {
            self.owner.leave_peer(&peer.state, cause);
            connection.retired.set(closed("it was left out").at(&peer.address).into()).ok();
        }
    }

    fn forget_left_out(&mut self) {
        let can_return = |peer: &Peer<_>| peer.destinations.is_empty() && peer.listener.is_some();
        let mut excess = self.peers.values().filter(|peer| can_return(peer)).count().saturating_sub(MOST_LEFT_OUT);
        self.peers.retain(|_, peer| {
            let is_kept = if can_return(peer) { excess == 0 } else { !peer.destinations.is_empty() };
            if !is_kept {
                excess -= usize::from(can_return(peer));
                peer.listener.and_then(|listener| self.by_listener.remove(&listener));
                self.owner.forget_peer(&peer.state);
            }
            is_kept
        });
    }

    fn find(&self, Destination { entry, host }: &Destination) -> Option<(PeerId, Arc<Notify>)> {
        let entry = self.entries.get(entry)?;
        Some((entry.destinations.get(host)?.0, entry.failed.clone()))
    }

    /// Whether the destination is still to be dialled.
    pub fn is_wanted(&self, destination: &Destination) -> bool {
        self.find(destination).and_then(|(id, _)| self.peers.get(&id)).is_some_and(|peer| !peer.has_ended)
    }

    /// The peer that has answered at a destination, unless it is not wanted. A listener that is new takes over the destination's
    /// peer, as that peer has restarted, unless the peer is still there.
    pub fn identify(&mut self, destination: &Destination, listener: u64) -> Option<(PeerId, &mut Peer<Owner::State>)> {
        let (earlier_id, entry) = self.find(destination)?;
        let earlier = self.peers.get(&earlier_id)?;
        let id = match self.by_listener.get(&listener) {
            Some(id) => *id,
            None if earlier.connection.is_none() && !earlier.has_ended => earlier_id,
            None => self.add_peer(earlier.address.clone(), Vec::new()),
        };
        self.peers.get_mut(&id)?.destinations.push(entry.clone());
        self.detach(earlier_id, &entry, LeavingCause::Lookup);
        self.entries.get_mut(&destination.entry)?.destinations.get_mut(&destination.host)?.0 = id;
        let peer = self.peers.get_mut(&id)?;
        peer.listener.replace(listener).and_then(|earlier| self.by_listener.remove(&earlier));
        self.by_listener.insert(listener, id);
        (!peer.has_ended).then_some((id, peer))
    }

    pub fn handle_lookup_error(&mut self, key: &EntryKey, error: &Error) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.lookup_error = Some(error.clone());
        entry.failed.notify_one();
    }

    pub fn handle_dial_error(&mut self, destination: &Destination, error: &Error) {
        let Some((id, failed)) = self.find(destination) else { return };
        failed.notify_one();
        if let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.connection.is_none()) {
            peer.last_error = Some(error.clone());
        }
    }

    pub fn handle_retired(&mut self, id: PeerId, Retirement { error, has_ended }: &Retirement) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        (peer.last_error, peer.has_ended) = (Some(error.clone()), *has_ended);
        self.has_any_ended |= has_ended;
        peer.connection.take().inspect(|connection| connection.released.raise());
        peer.destinations.iter().for_each(|failed| failed.notify_one());
    }

    /// Each peer once. A name that has yet to be found stands as one peer.
    pub fn statuses(&self) -> Vec<PeerStatus<Owner::State>> {
        let listed = self.peers.values().filter(|peer| !peer.destinations.is_empty()).map(|peer| PeerStatus {
            state: Some(peer.state.clone()),
            address: peer.address.clone(),
            last_error: peer.last_error.clone(),
        });
        let unfound = self.entries.iter().filter(|(_, entry)| entry.destinations.is_empty()).map(|(key, entry)| {
            PeerStatus { state: None, address: key.rails[0].clone(), last_error: entry.lookup_error.clone() }
        });
        listed.chain(unfound).collect()
    }

    /// A name such as localhost has addresses of both IP versions, where its peers may listen on only one. The other is not waited for.
    pub fn have_all_ended(&self) -> bool {
        let has_ended = |entry: &Entry| {
            let peers = || {
                entry.destinations.iter().filter_map(|(host, (id, _))| Some((host.contains(':'), self.peers.get(id)?)))
            };
            let answered: HashSet<_> =
                peers().filter(|(_, peer)| peer.listener.is_some()).map(|(is_v6, _)| is_v6).collect();
            !answered.is_empty() && peers().all(|(is_v6, peer)| peer.has_ended || !answered.contains(&is_v6))
        };
        self.has_any_ended && !self.entries.is_empty() && self.entries.values().all(has_ended)
    }

    /// Ends every task that dials or looks up. The connections stay.
    pub fn stop(&mut self) {
        self.is_stopped = true;
        self.entries.clear();
    }
}
