//! The tcp provider's sockets, on which it leaves things undone. It has no call that returns them, so they are found
//! among the process's descriptors by their addresses. What is not found is left alone.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::{self, FdFlags, fcntl_dupfd_cloexec, fcntl_getfd, fcntl_setfd};
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, sockopt};
use rustix::process::{Resource, getrlimit};

/// A new descriptor takes the lowest free number, so a search ends once it has passed this many free ones.
const FREE_NUMBERS_TO_PASS: usize = 4096;
const NUMBERS_PER_CALL: u64 = 256;
/// The provider's request, and its answer, is a header and then private data. The header begins with this version, a
/// type, and the big-endian length of the data.
const HANDSHAKE_VERSION: u8 = 3;
const HANDSHAKE_HEADER: usize = 32;
const MOST_PRIVATE_DATA: usize = 256;

/// What the kernel has seen on a socket.
#[derive(Clone, Copy, Debug)]
pub struct SocketActivity {
    /// Since the last byte arrived, whether or not it finished a message.
    pub silent_for: Duration,
    pub bytes_delivered: u64,
    /// The kernel holds bytes that the peer's kernel has not acknowledged.
    pub has_undelivered: bool,
    /// All that the socket has been given. Unlike `has_undelivered`, this still holds after a reset.
    pub bytes_written: u64,
    pub bytes_received: u64,
    pub round_trip: Duration,
}

/// A descriptor that the provider owns. It is good only while the provider keeps it open.
#[derive(Clone, Copy, Debug)]
pub struct Socket(RawFd);

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is not negative. One that may have been closed is only asked questions, which fail
        // harmlessly. An endpoint's socket is open as long as the endpoint, and a caller's until its queue is read.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

/// Compares an IPv4 address and its IPv6 form as equal.
pub fn is_same_address(one: SocketAddr, other: SocketAddr) -> bool {
    one.port() == other.port() && one.ip().to_canonical() == other.ip().to_canonical()
}

/// The open descriptors, lowest first. This opens nothing, so it works without `/proc` and with no descriptor free.
pub fn descriptors() -> impl Iterator<Item = Socket> {
    let (mut next, mut free): (RawFd, usize) = (0, 0);
    let next_open = move || {
        // `poll` marks each number that is not open. It refuses more numbers at once than the process may have descriptors.
        let step = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).clamp(1, NUMBERS_PER_CALL) as RawFd;
        let end = next.checked_add(step).filter(|_| free < FREE_NUMBERS_TO_PASS)?;
        let sockets: Vec<_> = (std::mem::replace(&mut next, end)..end).map(Socket).collect();
        let mut asked: Vec<_> = sockets.iter().map(|socket| PollFd::new(socket, PollFlags::empty())).collect();
        io::retry_on_intr(|| poll(&mut asked, Some(&Timespec::default()))).ok()?;
        let answers = sockets.iter().zip(&asked).filter(|(_, asked)| !asked.revents().contains(PollFlags::NVAL));
        let open: Vec<_> = answers.map(|(socket, _)| *socket).collect();
        free += sockets.len() - open.len();
        Some(open)
    };
    std::iter::from_fn(next_open).flatten()
}

/// tcp writes to a socket pair at every completion, to wake other threads, and 1.17 reads it back at the next poll. That
/// is a quarter of a round trip on loopback. Our queues are read and slept on under one lock, so no thread needs
/// waking: out of the set, the pair is written once and stays so until the next `fi_trywait`.
pub fn ignore_completion_signal(queue: BorrowedFd<'_>) {
    // The pair is opened just before the set.
    let likely = (0..queue.as_raw_fd()).rev().take(2).map(Socket);
    for socket in likely.chain(descriptors()).filter(|socket| sockopt::socket_domain(socket) == Ok(AddressFamily::UNIX))
    {
        // This fails for those that are not in the set.
        let removed = epoll::delete(queue, socket);
        if removed.is_ok() {
            return;
        }
    }
}

impl Socket {
    /// The descriptor that the provider will probably open next.
    pub fn next(any_open: impl AsFd) -> io::Result<Self> {
        fcntl_dupfd_cloexec(any_open, 0).map(|copy| Self(copy.as_raw_fd()))
    }

    /// Finds a socket that the provider has just opened, and makes it close on exec. A child that inherited it would
    /// keep its connection open after this process was killed. The flag also tells it from those found before.
    pub fn claim(likely: Option<Self>, is_wanted: impl Fn(Self) -> bool) -> Option<Self> {
        let socket =
            likely.into_iter().chain(descriptors()).find(|socket| socket.is_unclaimed() && is_wanted(*socket))?;
        fcntl_setfd(socket, FdFlags::CLOEXEC).ok();
        Some(socket)
    }

    pub fn is_unclaimed(self) -> bool {
        fcntl_getfd(self).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
    }

    /// The connected socket between two addresses, claimed or not.
    pub fn between(likely: Option<Self>, local: SocketAddr, remote: SocketAddr) -> Option<Self> {
        let is_wanted = |socket: &Self| {
            socket.peer().is_some_and(|peer| is_same_address(peer, remote))
                && socket.local().is_some_and(|name| is_same_address(name, local))
        };
        let socket = likely.into_iter().chain(descriptors()).find(is_wanted)?;
        fcntl_setfd(socket, FdFlags::CLOEXEC).ok();
        Some(socket)
    }

    pub fn is_stream(self) -> bool {
        sockopt::socket_type(self) == Ok(net::SocketType::STREAM)
    }

    pub fn local(self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok()
    }

    pub fn peer(self) -> Option<SocketAddr> {
        net::getpeername(self).ok()??.try_into().ok()
    }

    /// Tells it from a later descriptor of the same number.
    pub fn inode(self) -> Option<u64> {
        rustix::fs::fstat(self).ok().map(|status| status.st_ino)
    }

    /// The provider reads a request or an answer with one try, and fails or blocks if a proxy has split it. This keeps
    /// the socket from being readable until all of it is there. Until its header says how long it is, it is taken to
    /// have `data_size` bytes, so call this again now and then. [`Self::end_handshake`] must follow.
    pub fn await_whole_handshake(self, data_size: usize) {
        let mut start = [0; 4];
        // Reading an empty socket would take its pending error, which the provider has yet to see.
        let len = match io::ioctl_fionread(self) {
            Ok(1..) => net::recv(self, &mut start, RecvFlags::PEEK | RecvFlags::DONTWAIT).map_or(0, |(len, _)| len),
            _ => 0,
        };
        let data = if len == start.len() { u16::from_be_bytes([start[2], start[3]]).into() } else { data_size };
        let is_junk = (len > 0 && start[0] != HANDSHAKE_VERSION) || data > MOST_PRIVATE_DATA;
        self.set_readable_from(if is_junk { 1 } else { HANDSHAKE_HEADER + data });
    }

    pub fn end_handshake(self) {
        self.set_readable_from(1);
    }

    fn set_readable_from(self, bytes: usize) {
        let bytes = bytes as libc::c_int;
        let (value, size) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
        // SAFETY: the option takes one `int`.
        unsafe { libc::setsockopt(self.0, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) };
    }

    pub fn activity(self) -> Option<SocketActivity> {
        // SAFETY: it is plain numbers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut size = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes, and any are valid.
        let result =
            unsafe { libc::getsockopt(self.0, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut size) };
        // A kernel that only imitates Linux may fill in nothing, and its zero is not "a moment ago".
        (result == 0 && info.tcpi_bytes_received > 0).then(|| SocketActivity {
            silent_for: Duration::from_millis(info.tcpi_last_data_recv.into()),
            bytes_delivered: info.tcpi_bytes_acked,
            has_undelivered: info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0,
            bytes_written: info.tcpi_bytes_sent.saturating_sub(info.tcpi_bytes_retrans)
                + u64::from(info.tcpi_notsent_bytes),
            bytes_received: info.tcpi_bytes_received,
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        })
    }

    /// The provider's next read of it fails.
    pub fn hang_up(self) {
        net::shutdown(self, Shutdown::Both).ok();
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_socket_is_found_by_its_addresses_and_tells_what_has_passed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut far, _) = listener.accept().unwrap();
        far.write_all(&[0; 700]).unwrap();
        near.read_exact(&mut [0; 700]).unwrap();
        near.write_all(&[0; 300]).unwrap();
        far.read_exact(&mut [0; 300]).unwrap();
        std::thread::sleep(Duration::from_millis(60));
        let socket = Socket::between(None, far.local_addr().unwrap(), far.peer_addr().unwrap()).unwrap();
        let activity = socket.activity().unwrap();
        assert_eq!((socket.0, activity.bytes_delivered, activity.bytes_received), (far.as_raw_fd(), 700, 300));
        assert!(activity.silent_for >= Duration::from_millis(40) && activity.round_trip > Duration::ZERO);
    }
}
