//! The sockets that a tcp listener has accepted and whose requests have not come. libfabric never reports these, never
//! gives up on them, and leaks them when it closes.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

use super::sockets::{Socket, is_same_address};
use crate::Error;

/// Bounds the provider's blocking read of a request, should it be shown one that is not whole.
const PARTIAL_REQUEST_WAIT: Duration = Duration::from_millis(1);
/// A caller can be missed if another thread opens or closes something while the queue is read. So all descriptors are
/// searched this long after such a read.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

struct Caller {
    socket: Socket,
    inode: u64,
    peer: SocketAddr,
    since: Instant,
}

pub struct Callers {
    listening: Socket,
    address: SocketAddr,
    /// The private data that this listener's requests usually have.
    request_size: usize,
    oldest_first: VecDeque<Caller>,
    sweep_at: Option<Instant>,
    /// Why the last read could accept nobody, though somebody was calling.
    pub shortage: Option<Error>,
}

impl Callers {
    /// Call this as soon as the provider listens at the address.
    pub fn watch(address: SocketAddr, request_size: usize) -> Option<Self> {
        let listening = Socket::claim(None, |socket| {
            socket.local().is_some_and(|local| is_same_address(local, address))
                && sockopt::socket_acceptconn(socket) == Ok(true)
        })?;
        // Accepted sockets inherit these. A request may be read before its caller has been tended.
        listening.await_whole_handshake(request_size);
        sockopt::set_socket_timeout(listening, sockopt::Timeout::Recv, Some(PARTIAL_REQUEST_WAIT)).ok();
        Some(Self { listening, address, request_size, oldest_first: VecDeque::new(), sweep_at: None, shortage: None })
    }

    /// Each read of the listener's queue must go through this. One read accepts at most one caller, and closes any.
    pub fn around_read<T>(&mut self, read: impl FnOnce() -> T) -> T {
        let likely = Socket::next(self.listening);
        let was_called = self.is_called();
        let result = read();
        self.oldest_first.retain(|caller| caller.socket.inode() == Some(caller.inode));
        self.shortage = likely.err().filter(|_| was_called).map(|error| Error::system("accept a caller", error));
        // Searching is slow, so it needs a sign that there is something to find. A caller that was waiting is not
        // enough: on libfabric 2, `fi_trywait` leaves it waiting.
        let has_left_backlog = was_called && !self.is_called();
        if likely.is_ok_and(|likely| has_left_backlog || (likely.is_unclaimed() && self.is_accepted(likely))) {
            self.add(likely.ok());
        } else {
            self.sweep_at.get_or_insert_with(|| Instant::now() + SWEEP_DELAY);
        }
        result
    }

    fn is_called(&self) -> bool {
        poll(&mut [PollFd::new(&self.listening, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    fn is_accepted(&self, socket: Socket) -> bool {
        let is_here = |local: SocketAddr| {
            let is_covered = self.address.ip().is_unspecified() && local.is_ipv4() == self.address.is_ipv4();
            is_same_address(local, self.address) || (is_covered && local.port() == self.address.port())
        };
        socket.local().is_some_and(is_here) && socket.is_stream()
    }

    /// Returns whether there was one to add.
    fn add(&mut self, likely: Option<Socket>) -> bool {
        let Some(socket) = Socket::claim(likely, |socket| self.is_accepted(socket)) else { return false };
        // One that has been reset has no peer, and the provider is about to close it.
        if let (Some(inode), Some(peer)) = (socket.inode(), socket.peer()) {
            self.oldest_first.push_back(Caller { socket, inode, peer, since: Instant::now() });
        }
        true
    }

    /// A request has come from this address. Returns what is probably its socket: one port can call two of this host's
    /// addresses at once.
    pub fn hand_over(&mut self, peer: SocketAddr) -> Option<Socket> {
        let mut found = None;
        while let Some(index) = self.oldest_first.iter().position(|caller| is_same_address(caller.peer, peer)) {
            found =
                self.oldest_first.remove(index).map(|caller| caller.socket).inspect(|socket| socket.end_handshake());
        }
        // One that was missed must not be taken for a caller later.
        let is_from_peer = |socket: Socket| socket.peer().is_some_and(|other| is_same_address(other, peer));
        let claim = || Socket::claim(None, |socket| self.is_accepted(socket) && is_from_peer(socket));
        found.or_else(|| claim().inspect(|socket| socket.end_handshake()))
    }

    /// Hangs up on those that have waited this long, and on the oldest beyond `most`. Returns whether it is to be called
    /// again soon.
    pub fn tend(&mut self, timeout: Duration, most: usize) -> bool {
        if self.sweep_at.take_if(|due| most == 0 || *due <= Instant::now()).is_some() {
            while self.add(None) {}
        }
        let excess = self.oldest_first.len().saturating_sub(most);
        for (rank, caller) in self.oldest_first.iter().enumerate() {
            if rank < excess || caller.since.elapsed() >= timeout {
                caller.socket.hang_up();
            } else {
                caller.socket.await_whole_handshake(self.request_size);
            }
        }
        !self.oldest_first.is_empty() || self.sweep_at.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use rustix::io::{FdFlags, fcntl_setfd};

    use super::*;

    fn as_the_provider_leaves_it<T: AsFd>(socket: T) -> T {
        fcntl_setfd(&socket, FdFlags::empty()).unwrap();
        socket
    }

    #[test]
    fn a_read_that_leaves_its_caller_waiting_searches_no_descriptors() {
        let listener = as_the_provider_leaves_it(TcpListener::bind("127.0.0.1:0").unwrap());
        let address = listener.local_addr().unwrap();
        let mut callers = Callers::watch(address, 0).unwrap();
        // Only a search finds this one.
        let _first = TcpStream::connect(address).unwrap();
        let _missed = as_the_provider_leaves_it(listener.accept().unwrap().0);

        let _second = TcpStream::connect(address).unwrap();
        while !callers.is_called() {
            std::thread::yield_now();
        }
        callers.around_read(|| ());
        assert_eq!(callers.oldest_first.len(), 0);

        let _accepted = callers.around_read(|| as_the_provider_leaves_it(listener.accept().unwrap().0));
        assert_eq!(callers.oldest_first.len(), 1);
        callers.tend(Duration::MAX, 0);
        assert_eq!(callers.oldest_first.len(), 2);
    }
}
