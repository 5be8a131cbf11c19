//! Listens at one address, on tcp and on verbs where the host has both.

use std::net::SocketAddr;

use super::ConnectedQueue;
use super::routes::find;
use crate::fabric::{Info, Role, environment_hint};
use crate::link::resolve::{AUTO, may_have_verbs};
use crate::link::{Devices, SocketId};
use crate::{Address, Error, ErrorKind, Result};

/// How many ports that tcp picks may turn out to be taken on verbs.
const PORTS_TO_TRY: usize = 16;

/// This process is short of something, which says nothing about the provider or the address.
fn is_shortage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TooManyFiles | ErrorKind::OutOfMemory)
}

/// The ways to listen at one address: for each IP address of its host, a provider and perhaps verbs beside it.
pub struct Binding {
    address: Address,
    choices: Vec<Result<(Info, Option<Info>)>>,
}

impl Binding {
    pub fn plan(address: &Address, provider: &str, devices: &Devices) -> Result<Self> {
        let choose = |socket: SocketAddr| {
            let (first, verbs) = match provider {
                AUTO if may_have_verbs(socket) => find_both(Role::Listen(socket))?,
                AUTO => (find("tcp", Role::Listen(socket))?, None),
                named => (find(named, Role::Listen(socket))?, None),
            };
            // A wildcard has every device, so there it is each caller's that is looked at.
            let is_allowed = |info: &Info| socket.ip().is_unspecified() || devices.allow(info);
            if is_allowed(&first) { Ok((first, verbs.filter(is_allowed))) } else { Err(devices.refusal(&first)) }
        };
        Ok(Self { address: address.clone(), choices: address.resolve()?.into_iter().map(choose).collect() })
    }

    /// Listens at the first IP address that this host has.
    /// `request_size` is how much private data its callers usually send.
    pub fn open(self, transport: &mut ConnectedQueue, request_size: usize) -> Result<(Vec<SocketId>, Address)> {
        use ErrorKind::{AddressInUse, PermissionDenied};
        let mut outcome = Err(Error::new(ErrorKind::NotFound, "the host has no address"));
        for choice in self.choices {
            outcome = choice.and_then(|(first, verbs)| listen_on_both(transport, &first, verbs, request_size));
            match &outcome {
                Err(error) if !is_shortage(error) && !matches!(error.kind(), AddressInUse | PermissionDenied) => {}
                _ => break,
            }
        }
        outcome.map_err(|error| explain(error).at(&self.address))
    }
}

/// tcp and verbs, or whichever of them there is.
fn find_both(role: Role) -> Result<(Info, Option<Info>)> {
    match (find("tcp", role), Info::find("verbs", role)) {
        (_, Err(error)) if is_shortage(&error) => Err(error),
        (Err(error), Ok(verbs)) if error.kind() == ErrorKind::NoProvider => Ok((verbs, None)),
        (tcp, verbs) => Ok((tcp?, verbs.ok())),
    }
}

fn listen_on_both(
    transport: &mut ConnectedQueue,
    first: &Info,
    verbs: Option<Info>,
    request_size: usize,
) -> Result<(Vec<SocketId>, Address)> {
    let Some(mut verbs) = verbs else {
        return transport.open_socket(first, request_size).map(|(socket, address)| (vec![socket], address));
    };
    let mut tries_left = if first.source().is_some_and(|source| source.port() == 0) { PORTS_TO_TRY } else { 1 };
    loop {
        let (socket, address) = transport.open_socket(first, request_size)?;
        verbs.set_source_port(address.port());
        let error = match transport.open_socket(&verbs, request_size) {
            Ok((second, _)) => return Ok((vec![socket, second], address.with_provider(AUTO))),
            Err(error) => error,
        };
        // Callers try verbs first, and would reach whoever has the port there.
        let is_taken = error.kind() == ErrorKind::AddressInUse;
        if !is_taken && !is_shortage(&error) {
            tracing::warn!(%error, %address, "listening on tcp alone");
            return Ok((vec![socket], address));
        }
        transport.stop_listening(socket);
        tries_left -= 1;
        if !is_taken || tries_left == 0 {
            return Err(error);
        }
    }
}

fn explain(error: Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::AddressInUse => {
            "the address is in use: stop what listens there, or choose another port (0 picks a free one)"
        }
        ErrorKind::AddressNotAvailable => {
            let cause = "the address is not one of this host's: choose a local one, or 0.0.0.0 for all";
            return error.reworded(error.kind(), format!("{cause}{}", environment_hint()));
        }
        ErrorKind::PermissionDenied => "listening here is not permitted: ports below 1024 need privileges",
        _ => return error,
    };
    error.reworded(error.kind(), cause)
}
