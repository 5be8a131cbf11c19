//! How two ends that have met elsewhere find each other on one host, and come to share memory.
//!
//! The dialler listens at an abstract Unix socket, and the acceptor calls there with a memfd. Such a socket leaves no file,
//! and is open to every process of the network namespace, so the call carries a proof.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::buffer::Ring;
use super::doorbell::{receive_with_file, send_with_files as send};
use crate::memory::SharedMemory;
use crate::{Error, ErrorKind, Result};

/// The bytes in each ring that this end makes, which hold a default window, and those that it accepts.
const CAPACITY: usize = 4 << 20;
const CAPACITIES: RangeInclusive<usize> = 64 << 10..=64 << 20;
/// How many strangers may call before the acceptor does.
const BACKLOG: i32 = 64;
const RECEIVING: &str = "receive the peer's shared memory";
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub type SocketName = [u8; 16];
pub type Proof = [u8; 32];

/// What a link is made of.
pub struct Channel {
    pub(super) socket: OwnedFd,
    pub(super) outgoing: Ring,
    pub(super) incoming: Ring,
}

/// Whether a peer at this address could be on this host. Only a local address can be bound, but a bind that fails for
/// another reason, as in a sandbox, shows nothing.
pub fn may_be_local(peer: SocketAddr) -> bool {
    let mut any_port = peer;
    any_port.set_port(0);
    peer.ip().is_loopback()
        || !UdpSocket::bind(any_port).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

fn open_socket(name: &SocketName) -> rustix::io::Result<(OwnedFd, SocketAddrUnix)> {
    let name = format!("weftnet-{:032x}", u128::from_be_bytes(*name));
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

/// The acceptor's part. [`ErrorKind::Refused`] means that nothing on this host listens under that name.
pub fn call(name: &SocketName, proof: &Proof) -> Result<Channel> {
    let socket = connect(name)?;
    let (memory, file) = SharedMemory::create(2 * CAPACITY)?;
    send(&socket, proof, &[file.as_fd()]).map_err(|error| Error::system("pass shared memory to the peer", error))?;
    let [incoming, outgoing] = Ring::both(memory);
    Ok(Channel { socket, outgoing, incoming })
}

/// Takes both parts in this process, to learn whether the system allows them.
pub fn check() -> Result<()> {
    let mut name = SocketName::default();
    getrandom::fill(&mut name).map_err(|error| Error::new(ErrorKind::Fabric, format!("no random numbers: {error}")))?;
    let rendezvous = Rendezvous::listen(&name)?;
    let _acceptor = call(&name, &Proof::default())?;
    rendezvous.accept(|_| true).map(drop)
}

fn connect(name: &SocketName) -> Result<OwnedFd> {
    let connected = open_socket(name).and_then(|(socket, address)| net::connect(&socket, &address).map(|()| socket));
    connected.map_err(|error| Error::system("reach the peer's Unix socket", error))
}

/// The dialler's part: a socket that takes one call.
pub struct Rendezvous(OwnedFd);

impl Rendezvous {
    pub fn listen(name: &SocketName) -> Result<Self> {
        let listen = || {
            let (socket, address) = open_socket(name)?;
            net::bind(&socket, &address)?;
            net::listen(&socket, BACKLOG)?;
            rustix::io::Result::Ok(Self(socket))
        };
        listen().map_err(|error| Error::system("listen on a Unix socket", error))
    }

    /// Call this once the acceptor has said that it has called. Callers without its proof are dropped.
    pub fn accept(self, is_proof: impl Fn(&Proof) -> bool) -> Result<Channel> {
        // Linux queues one more than the backlog.
        for _ in 0..=BACKLOG {
            let socket = match net::accept_with(&self.0, FLAGS) {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(Error::system("accept on a Unix socket", error)),
            };
            let Some(call) = receive(&socket)?.filter(|call| is_proof(&call.proof)) else { continue };
            let [outgoing, incoming] = Ring::both(call.into_memory(&socket)?);
            return Ok(Channel { socket, outgoing, incoming });
        }
        Err(violation("it did not call as it said"))
    }
}

struct Call {
    proof: Proof,
    file: Option<OwnedFd>,
    /// A descriptor was passed that this process had no room for, or that its sandbox kept out.
    is_truncated: bool,
}

/// `None` if the caller has sent no proof.
fn receive(socket: &OwnedFd) -> Result<Option<Call>> {
    let mut proof = Proof::default();
    let (received, file) = match receive_with_file(socket, &mut proof) {
        Ok(received) => received,
        Err(Errno::AGAIN | Errno::CONNRESET) => return Ok(None),
        Err(error) => return Err(Error::system(RECEIVING, error)),
    };
    let is_truncated = received.flags.contains(net::ReturnFlags::CTRUNC);
    Ok((received.bytes == proof.len()).then_some(Call { proof, file, is_truncated }))
}

impl Call {
    fn into_memory(self, socket: &OwnedFd) -> Result<SharedMemory> {
        let holds_two_rings = |len: usize| len.is_power_of_two() && CAPACITIES.contains(&(len / 2));
        match self.file {
            Some(file) => SharedMemory::adopt(file.as_fd(), holds_two_rings),
            // Linux does not say why it has dropped a descriptor. If there is room for one, it was not let in.
            None if self.is_truncated => {
                Err(Error::system(RECEIVING, socket.try_clone().err().unwrap_or_else(|| Errno::ACCESS.into())))
            }
            None => Err(violation("it passed no shared memory")),
        }
    }
}

fn violation(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: {what}"))
}

#[cfg(test)]
pub(super) mod tests {
    use std::os::fd::BorrowedFd;

    use super::*;
    use crate::platform::is_readable;

    const PROOF: Proof = [7; 32];

    fn listening() -> (SocketName, Rendezvous) {
        let mut name = SocketName::default();
        getrandom::fill(&mut name).unwrap();
        (name, Rendezvous::listen(&name).unwrap())
    }

    pub fn channels() -> [Channel; 2] {
        let (name, rendezvous) = listening();
        [call(&name, &PROOF).unwrap(), rendezvous.accept(|proof| *proof == PROOF).unwrap()]
    }

    #[test]
    fn strangers_who_call_first_are_dropped_and_the_socket_is_gone_afterwards() {
        let (name, rendezvous) = listening();
        let silent = connect(&name).unwrap();
        let guessing = call(&name, &[8; 32]).unwrap();
        let acceptor = call(&name, &PROOF).unwrap();
        let dialler = rendezvous.accept(|proof| *proof == PROOF).unwrap();

        _ = dialler.outgoing.written().publish(64);
        assert_eq!((acceptor.incoming.written().load(), guessing.incoming.written().load()), (64, 0));
        let has_ended = |socket: &OwnedFd| is_readable([socket.as_fd()], Some(std::time::Duration::from_secs(5)));
        assert!(has_ended(&silent) && has_ended(&guessing.socket));
        assert_eq!(call(&name, &PROOF).err().unwrap().kind(), ErrorKind::Refused);
    }

    #[test]
    fn no_call_no_memory_and_memory_of_the_wrong_size_are_violations() {
        let outcome = |files: Option<&[BorrowedFd<'_>]>| {
            let (name, rendezvous) = listening();
            let socket = connect(&name).unwrap();
            files.map(|files| send(&socket, &PROOF, files).unwrap());
            let error = rendezvous.accept(|proof| *proof == PROOF).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Protocol);
            error.to_string()
        };
        assert!(outcome(None).contains("did not call"));
        assert!(outcome(Some(&[])).contains("passed no shared memory"));
        for len in [4096, 3 << 20, 1 << 30] {
            assert!(outcome(Some(&[SharedMemory::create(len).unwrap().1.as_fd()])).contains("wrong size"));
        }
    }
}
