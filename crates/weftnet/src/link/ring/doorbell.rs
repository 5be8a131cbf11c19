//! A link's Unix socket. A byte on it wakes the other end, and its end says that the other has closed or died. A byte that is
//! not 0 also names a seat, and brings that seat's file or says that the seat is empty.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, Shutdown,
};

pub fn send_with_files(socket: &OwnedFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> rustix::io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
}

/// Linux ends a read with the bytes that a file was sent with.
pub fn receive_with_file(socket: &OwnedFd, bytes: &mut [u8]) -> rustix::io::Result<(RecvMsg, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((received, file))
}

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
        net::send(&self.0, &[0], SendFlags::NOSIGNAL).ok();
    }

    /// Returns whether it was sent.
    pub fn pass(&self, seat: usize, file: Option<BorrowedFd<'_>>) -> bool {
        send_with_files(&self.0, &[seat as u8 + 1], file.as_slice()).is_ok()
    }

    /// Takes the rings so far, and shows `handle_seat` what has been passed.
    pub fn drain(&self, mut handle_seat: impl FnMut(usize, Option<OwnedFd>)) -> Heard {
        let mut bytes = [0; 256];
        let (len, mut file) = match receive_with_file(&self.0, &mut bytes) {
            Err(Errno::AGAIN | Errno::INTR) => return Heard::Nothing,
            Ok((RecvMsg { bytes: len @ 1.., .. }, file)) => (len, file),
            Ok(_) | Err(_) => return Heard::HangUp,
        };
        for (index, byte) in bytes.into_iter().take(len).enumerate().filter(|(_, byte)| *byte != 0) {
            handle_seat(usize::from(byte) - 1, file.take_if(|_| index + 1 == len));
        }
        Heard::Ring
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
        net::shutdown(&self.0, Shutdown::Both).ok();
    }
}
