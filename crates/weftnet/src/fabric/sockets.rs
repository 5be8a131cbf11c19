//! Mends what the tcp provider leaves undone on its sockets. It has no call that returns them, so they are found by
//! their addresses, or through `/proc` in the epoll sets behind its wait descriptors. What is not found is left alone.

use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketAddrAny, sockopt};

/// A real caller sends its request in one segment, so nothing is gained by waiting for the rest of one.
const PARTIAL_REQUEST_WAIT: Duration = Duration::from_millis(1);
/// The kernel's own default limit.
const MOST_DESCRIPTORS: RawFd = 1 << 20;

fn borrow<'a>(descriptor: RawFd) -> BorrowedFd<'a> {
    // SAFETY: no number here is negative. Those from an epoll set stay open, as our callers keep its queue from being
    // read, and an endpoint's is open as long as it is. Any other is only asked for its address, which fails harmlessly.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

/// The descriptors in an epoll set, each with text that tells it from a later one of the same number.
fn members(set: RawFd) -> Vec<(RawFd, String)> {
    let member = |line: &str| {
        let mut words = line.strip_prefix("tfd:")?.split_whitespace();
        Some((words.next()?.parse().ok()?, words.skip_while(|word| *word != "data:").collect()))
    };
    fs::read_to_string(format!("/proc/self/fdinfo/{set}")).unwrap_or_default().lines().filter_map(member).collect()
}

fn family(descriptor: RawFd) -> Option<AddressFamily> {
    sockopt::socket_domain(borrow(descriptor)).ok()
}

/// tcp writes to a socket pair at every completion, to wake other threads, and 1.17 reads it back at the next poll. That
/// is a quarter of a round trip on loopback. Our queues are read and slept on under one lock, so no thread needs
/// waking: out of the set, the pair is written once and stays so until the next `fi_trywait`.
pub fn ignore_completion_signal(queue: BorrowedFd<'_>) {
    for (descriptor, _) in members(queue.as_raw_fd()) {
        if family(descriptor) == Some(AddressFamily::UNIX) {
            epoll::delete(queue, borrow(descriptor)).ok();
        }
    }
}

/// The socket between two addresses. This opens nothing, so it works when descriptors have run out.
pub fn between(local: SocketAddr, remote: SocketAddr) -> Option<RawFd> {
    let is_at = |name: Option<SocketAddrAny>, wanted: SocketAddr| {
        let name = name.and_then(|name| SocketAddr::try_from(name).ok());
        name.is_some_and(|name| name.port() == wanted.port() && name.ip().to_canonical() == wanted.ip().to_canonical())
    };
    (0..MOST_DESCRIPTORS).find(|descriptor| {
        is_at(net::getpeername(borrow(*descriptor)).ok().flatten(), remote)
            && is_at(net::getsockname(borrow(*descriptor)).ok(), local)
    })
}

/// Ends an open endpoint's socket, and throws away what it holds, so that the provider's next read of it fails.
pub fn cut_short(socket: RawFd) {
    // From here on the kernel answers new bytes with a reset, so none can follow the gap.
    net::shutdown(borrow(socket), Shutdown::Both).ok();
    let mut unread = vec![0u8; 64 << 10];
    while net::recv(borrow(socket), &mut unread[..], RecvFlags::DONTWAIT).is_ok_and(|(len, _)| len > 0) {}
}

/// The number that the next new descriptor will probably get.
pub fn next_descriptor(any: impl AsFd) -> Option<RawFd> {
    fcntl_dupfd_cloexec(any, 0).ok().map(|copy| copy.as_raw_fd())
}

/// A child that inherited a socket would keep its connection open after this process was killed.
pub fn close_on_exec_at(local: SocketAddr, likely: Option<RawFd>) {
    let is_ours = |descriptor: &RawFd| {
        net::getsockname(borrow(*descriptor))
            .is_ok_and(|name| SocketAddr::try_from(name).is_ok_and(|name| name == local))
    };
    let search = || {
        let all = fs::read_dir("/proc/self/fd").ok()?;
        all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).find(is_ours)
    };
    if let Some(descriptor) = likely.filter(is_ours).or_else(search) {
        fcntl_setfd(borrow(descriptor), FdFlags::CLOEXEC).ok();
    }
}

/// The sockets that a listener has accepted and whose requests have not come. libfabric never reports these, never
/// gives up on them, and leaks them when it closes.
pub struct Callers {
    /// The epoll set that holds them (the queue's own on 1.17, one inside it on 2.x), and the listening socket.
    set: Option<(RawFd, RawFd)>,
    since: HashMap<(RawFd, String), Instant>,
}

impl Callers {
    pub fn watch(queue: BorrowedFd<'_>) -> Self {
        let outer = queue.as_raw_fd();
        let sets = members(outer).into_iter().map(|(inner, _)| inner).chain([outer]);
        let mut all = sets.flat_map(|set| members(set).into_iter().map(move |(member, _)| (set, member)));
        let set = all.find(|(_, member)| sockopt::socket_acceptconn(borrow(*member)) == Ok(true));
        if let Some((_, listening)) = set {
            fcntl_setfd(borrow(listening), FdFlags::CLOEXEC).ok();
            // Accepted sockets inherit this, and requests are read from them with a blocking call.
            sockopt::set_socket_timeout(borrow(listening), sockopt::Timeout::Recv, Some(PARTIAL_REQUEST_WAIT)).ok();
        }
        Self { set, since: HashMap::new() }
    }

    /// Call this after each read of the queue.
    pub fn survey(&mut self) {
        let Some((set, listening)) = self.set else { return };
        let mut before = std::mem::take(&mut self.since);
        for caller in members(set) {
            let since = before.remove(&caller).or_else(|| {
                let is_new =
                    caller.0 != listening && matches!(family(caller.0)?, AddressFamily::INET | AddressFamily::INET6);
                is_new.then(|| fcntl_setfd(borrow(caller.0), FdFlags::CLOEXEC)).map(|_| Instant::now())
            });
            self.since.extend(since.map(|since| (caller, since)));
        }
    }

    pub fn hang_up(&mut self, patience: Duration, most: usize) -> usize {
        let mut newest_first: Vec<_> = self.since.iter().map(|(caller, since)| (since.elapsed(), caller.0)).collect();
        newest_first.sort_unstable();
        for (rank, (waited, descriptor)) in newest_first.iter().enumerate() {
            if rank >= most || *waited >= patience {
                net::shutdown(borrow(*descriptor), Shutdown::Both).ok();
            }
        }
        newest_first.len()
    }
}
