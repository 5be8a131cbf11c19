//! From two greetings to two hellos: proves the secret, and that nobody has changed what the ends have said.

mod encrypting;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::hello::put_socket;
use super::wire::{Header, kind};
use super::{Greeting, Hello, MoveAnswer, MoveKeys, MoveRequest, Refusal, require, violation};
use crate::Result;
use crate::tls::{Cipher, Exchange};

const MAC_SIZE: usize = 32;
const RAILS_LABEL: Label = b"rails\0\0\0";
const ID_LABEL: Label = b"conn-id\0";
const SOCKET_LABEL: Label = b"shm-name";
const CALL_LABEL: Label = b"shm-call";
const PATH_LABEL: Label = b"fab-path";
/// How many transports a dialler may ask for, one after another.
const MOST_MOVES: u8 = 4;

/// Keeps the uses of one secret apart.
type Label = &'static [u8; 8];

/// A key that is never printed.
#[derive(Clone)]
pub struct Secret(pub Arc<[u8]>);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret(..)")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Dialler,
    Acceptor,
}

impl Side {
    fn other(self) -> Self {
        if self == Self::Dialler { Self::Acceptor } else { Self::Dialler }
    }

    fn proof_label(self) -> Label {
        if self == Self::Dialler { b"dialler\0" } else { b"acceptor" }
    }

    fn hello_label(self) -> Label {
        if self == Self::Dialler { b"hello-d\0" } else { b"hello-a\0" }
    }
}

/// What the caller of [`Handshake::handle_page`] must do next.
#[derive(Debug)]
pub enum Step {
    /// Send this page of the TLS handshake.
    SendTls(Vec<u8>),
    SendProof(Vec<u8>),
    /// The dialler trusts its peer as far as it ever will, and asks to move or sends its hello.
    Proved,
    /// The acceptor offers the transport, or declines.
    Move(MoveRequest),
    /// The dialler moves or stays and then sends its hello, or asks for another transport.
    MoveAnswered(MoveAnswer),
    /// The acceptor answers with its own hello, or refuses.
    Hello(Hello),
    /// Refuse the peer.
    Refuse(Refusal),
}

/// One rail's handshake, from when both greetings are known.
#[derive(Debug)]
pub struct Handshake {
    side: Side,
    secret: Option<Secret>,
    pub ours: Greeting,
    pub theirs: Greeting,
    /// While the TLS handshake lasts.
    exchange: Option<Box<Exchange>>,
    /// These three are what it has given.
    cipher: Option<Box<Cipher>>,
    exporter: Option<Secret>,
    pub peer_certificate: Option<Vec<u8>>,
    is_proved: bool,
    /// Its MOVE and MOVED pages so far. It is odd while an answer is due.
    move_pages: u8,
    /// The bodies of the pages that have passed since the proofs, each after its length.
    transcript: Vec<u8>,
}

impl Handshake {
    /// Its own greeting must say what `secret` and `tls` do.
    pub fn new(
        side: Side,
        secret: Option<Secret>,
        tls: Option<Exchange>,
        ours: Greeting,
        theirs: Greeting,
    ) -> Result<Self, Refusal> {
        if tls.is_some() != theirs.tls().is_some() {
            return Err(Refusal::TlsOnOneEnd);
        }
        if ours.tls() != theirs.tls() {
            return Err(Refusal::CertificatesOnOneEnd);
        }
        if ours.has_secret() != theirs.has_secret() {
            return Err(Refusal::SecretOnOneEnd);
        }
        Ok(Self {
            side,
            is_proved: secret.is_none(),
            secret,
            ours,
            theirs,
            exchange: tls.map(Box::new),
            cipher: None,
            exporter: None,
            peer_certificate: None,
            move_pages: 0,
            transcript: Vec::new(),
        })
    }

    /// How many pages each end receives before the session begins, apart from those of TLS and of moving.
    pub fn pages(has_secret: bool) -> usize {
        1 + usize::from(has_secret)
    }

    pub fn greeting_of(&self, side: Side) -> &Greeting {
        if side == self.side { &self.ours } else { &self.theirs }
    }

    pub fn is_of_further_rail(&self) -> bool {
        self.greeting_of(Side::Dialler).joins().is_some()
    }

    /// A name for the connection that is the same at both ends, and gives nothing of the cookies away.
    pub fn connection_id(&self) -> u64 {
        let digest =
            Sha256::new().chain_update(b"weftnet\0").chain_update(ID_LABEL).chain_update(self.greetings()).finalize();
        u64::from_be_bytes(std::array::from_fn(|index| digest[index]))
    }

    /// The dialler's first step. It proves itself first, so that a stranger gets nothing to guess the secret from.
    pub fn start(&mut self) -> Step {
        if self.exchange.is_some() { self.start_tls() } else { self.proof_page().map_or(Step::Proved, Step::SendProof) }
    }

    pub fn handle_page(&mut self, page: &[u8]) -> Result<Step> {
        let Some(page) = self.open(page) else { return Ok(Step::Refuse(Refusal::Altered)) };
        let (header, body) = Header::decode(&page)?;
        require(header.cookie == self.ours.cookie(), "a page has the wrong cookie")?;
        match header.kind {
            kind::REFUSE => {
                Err(Refusal::decode(body)
                    .map_or_else(|| violation("a refusal is malformed"), Refusal::error_when_received))
            }
            kind::TLS if self.exchange.is_some() => Ok(self.handle_tls(body)),
            // With tls, nothing else is ever taken in clear.
            _ if self.exchange.is_some() => Ok(Step::Refuse(Refusal::TlsFailed)),
            kind::PROOF if !self.is_proved => Ok(self.handle_proof(body)),
            kind::MOVE if self.side == Side::Acceptor && self.can_move() => {
                self.record_move(body);
                Ok(Step::Move(MoveRequest::decode(body)))
            }
            kind::MOVED if self.side == Side::Dialler && self.is_answer_due() => {
                self.record_move(body);
                Ok(Step::MoveAnswered(MoveAnswer::decode(body)))
            }
            kind::HELLO if self.is_proved && !self.is_answer_due() => self.handle_hello(body),
            _ => Err(violation("a page is out of place in the handshake")),
        }
    }

    fn handle_proof(&mut self, proof: &[u8]) -> Step {
        if !self.is_valid(proof, self.side.other().proof_label(), &[]) {
            return Step::Refuse(Refusal::WrongSecret);
        }
        self.is_proved = true;
        if self.side == Side::Dialler {
            return Step::Proved;
        }
        self.proof_page().map_or(Step::Refuse(Refusal::WrongSecret), Step::SendProof)
    }

    fn handle_hello(&mut self, body: &[u8]) -> Result<Step> {
        let (hello, mac) = body.split_last_chunk::<MAC_SIZE>().ok_or_else(|| violation("a page is cut short"))?;
        self.record(hello);
        if !self.is_valid(mac, self.side.other().hello_label(), &self.transcript) {
            return Ok(Step::Refuse(Refusal::Altered));
        }
        Hello::decode(hello).map(Step::Hello)
    }

    fn record(&mut self, body: &[u8]) {
        self.transcript.extend((body.len() as u32).to_le_bytes());
        self.transcript.extend(body);
    }

    /// The hellos' MACs cover it, so nobody on the path can keep a link on tcp.
    fn record_move(&mut self, body: &[u8]) {
        self.move_pages += 1;
        self.record(body);
    }

    fn is_answer_due(&self) -> bool {
        self.move_pages % 2 == 1
    }

    /// Whether the dialler may ask to move now.
    pub fn can_move(&self) -> bool {
        self.is_proved && !self.is_answer_due() && self.move_pages < 2 * MOST_MOVES
    }

    pub fn move_page(&mut self, request: &MoveRequest) -> Vec<u8> {
        self.record_move(&request.encode());
        self.page(kind::MOVE, &request.encode())
    }

    pub fn move_answer_page(&mut self, answer: &MoveAnswer) -> Vec<u8> {
        self.record_move(&answer.encode());
        self.page(kind::MOVED, &answer.encode())
    }

    /// The first page on a fabric, each way. It may be lost, so it is not sealed, which would take it a place in the order.
    pub fn probe_page(&self) -> Vec<u8> {
        clear_page(&self.theirs, kind::PROBE, &[])
    }

    pub fn is_probe(&self, page: &[u8]) -> bool {
        page == clear_page(&self.ours, kind::PROBE, &[])
    }

    pub fn move_keys(&self, dialler: SocketAddr, acceptor: SocketAddr) -> Option<MoveKeys> {
        let mut sockets = Vec::new();
        put_socket(&mut sockets, dialler);
        put_socket(&mut sockets, acceptor);
        let name = *self.mac(SOCKET_LABEL, &sockets)?.first_chunk()?;
        let path = *self.mac(PATH_LABEL, &sockets)?.first_chunk()?;
        Some(MoveKeys { name, path, proof: self.hmac(CALL_LABEL, &sockets)? })
    }

    fn greetings(&self) -> Vec<u8> {
        [Side::Dialler, Side::Acceptor].map(|side| self.greeting_of(side).encode()).concat()
    }

    /// Every MAC covers both greetings, so neither the nonces nor the flags can be changed. With tls it covers the
    /// exporter too, so it holds for this TLS session alone.
    fn hmac(&self, label: Label, more: &[u8]) -> Option<Hmac<Sha256>> {
        let key = self.secret.as_ref().map_or(&[][..], |secret| &secret.0);
        let exporter = self.exporter.as_ref().map_or(&[][..], |exporter| &exporter.0);
        let hmac = Hmac::<Sha256>::new_from_slice(key).ok()?;
        Some([b"weftnet\0", label, &self.greetings()[..], exporter, more].into_iter().fold(hmac, Mac::chain_update))
    }

    fn mac(&self, label: Label, more: &[u8]) -> Option<[u8; MAC_SIZE]> {
        Some(self.hmac(label, more)?.finalize().into_bytes().into())
    }

    /// The comparison takes constant time.
    fn is_valid(&self, mac: &[u8], label: Label, more: &[u8]) -> bool {
        self.hmac(label, more).is_some_and(|hmac| hmac.verify_slice(mac).is_ok())
    }

    fn proof_page(&mut self) -> Option<Vec<u8>> {
        self.secret.as_ref()?;
        Some(self.page(kind::PROOF, &self.mac(self.side.proof_label(), &[])?))
    }

    /// The secret of this connection's further rails.
    pub fn rail_secret(&self) -> Option<Secret> {
        Some(Secret(self.mac(RAILS_LABEL, &[])?.into()))
    }

    /// It ends with a MAC, which for the acceptor covers the dialler's hello too.
    pub fn hello_page(&mut self, hello: &Hello) -> Vec<u8> {
        let mut body = hello.encode();
        self.record(&body);
        body.extend(self.mac(self.side.hello_label(), &self.transcript).into_iter().flatten());
        self.page(kind::HELLO, &body)
    }

    pub fn refusal_page(&mut self, refusal: Refusal) -> Vec<u8> {
        self.page(kind::REFUSE, &refusal.encode())
    }

    fn page(&mut self, kind: u8, body: &[u8]) -> Vec<u8> {
        self.seal(clear_page(&self.theirs, kind, body))
    }
}

fn clear_page(to: &Greeting, kind: u8, body: &[u8]) -> Vec<u8> {
    [&Header { cookie: to.cookie(), kind, ..Header::default() }.encode(), body].concat()
}

#[cfg(test)]
mod tests;
