//! A link's Unix socket. A byte on it wakes the other end, and its end says that the other has closed or died.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

pub struct Doorbell(pub OwnedFd);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heard {
    Nothing,
    Ring,
    HangUp,
}

impl Doorbell {
    /// If the socket is full, the peer has been woken already. If the peer is gone, [`Self::drain`] will say so.
    pub fn ring(&self) {
        send(&self.0, &[0], SendFlags::NOSIGNAL).ok();
    }

    /// Takes the rings so far.
    pub fn drain(&self) -> Heard {
        match recv(&self.0, &mut [0; 256], RecvFlags::empty()) {
            Err(Errno::AGAIN | Errno::INTR) => Heard::Nothing,
            Ok((1.., _)) => Heard::Ring,
            Ok(_) | Err(_) => Heard::HangUp,
        }
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Doorbell {
    /// A child that is between fork and exec has the socket too.
    fn drop(&mut self) {
        shutdown(&self.0, Shutdown::Both).ok();
    }
}
