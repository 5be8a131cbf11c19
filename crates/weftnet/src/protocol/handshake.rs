//! From two greetings to two hellos: proves the secret, and that nobody has changed what the ends have said.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::hello::put_socket;
use super::wire::{Header, kind};
use super::{Greeting, Hello, MoveAnswer, MoveKeys, MoveRequest, Refusal, require, violation};
use crate::Result;

const MAC_SIZE: usize = 32;
const RAILS_LABEL: Label = b"rails\0\0\0";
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
    /// The peer is proved. Send the page if there is one; then the dialler asks to move, or sends its hello.
    Proved(Option<Vec<u8>>),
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
    is_proved: bool,
    /// Its MOVE and MOVED pages so far. It is odd while an answer is due.
    move_pages: u8,
    /// The bodies of the pages that have passed since the proofs, each after its length.
    transcript: Vec<u8>,
}

impl Handshake {
    pub fn new(side: Side, secret: Option<Secret>, ours: Greeting, theirs: Greeting) -> Result<Self, Refusal> {
        if ours.has_secret() != theirs.has_secret() {
            return Err(Refusal::SecretOnOneEnd);
        }
        Ok(Self { side, is_proved: secret.is_none(), secret, ours, theirs, move_pages: 0, transcript: Vec::new() })
    }

    /// How many pages each end receives before the session begins, unless the dialler asks to move.
    pub fn pages(has_secret: bool) -> usize {
        1 + usize::from(has_secret)
    }

    pub fn greeting_of(&self, side: Side) -> &Greeting {
        if side == self.side { &self.ours } else { &self.theirs }
    }

    pub fn is_of_further_rail(&self) -> bool {
        self.greeting_of(Side::Dialler).joins().is_some()
    }

    fn version(&self) -> u8 {
        self.ours.version().min(self.theirs.version())
    }

    /// The dialler's first step. It proves itself first, so that a stranger gets nothing to guess the secret from.
    pub fn start(&self) -> Option<Vec<u8>> {
        self.proof_page()
    }

    pub fn handle_page(&mut self, page: &[u8]) -> Result<Step> {
        let (header, body) = Header::decode(page)?;
        require(header.cookie == self.ours.cookie(), "a page has the wrong cookie")?;
        match header.kind {
            kind::REFUSE => {
                Err(Refusal::decode(body)
                    .map_or_else(|| violation("a refusal is malformed"), Refusal::error_when_received))
            }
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
        Step::Proved(self.proof_page().filter(|_| self.side == Side::Acceptor))
    }

    fn handle_hello(&mut self, body: &[u8]) -> Result<Step> {
        if self.version() == 1 {
            return Hello::decode(body, 1).map(Step::Hello);
        }
        let (hello, mac) = body.split_last_chunk::<MAC_SIZE>().ok_or_else(|| violation("a page is cut short"))?;
        self.record(hello);
        if !self.is_valid(mac, self.side.other().hello_label(), &self.transcript) {
            return Ok(Step::Refuse(Refusal::Altered));
        }
        Hello::decode(hello, self.version()).map(Step::Hello)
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

    /// Whether the dialler may ask to move now. Version 1 cannot.
    pub fn can_move(&self) -> bool {
        self.version() > 1 && self.is_proved && !self.is_answer_due() && self.move_pages < 2 * MOST_MOVES
    }

    pub fn move_page(&mut self, request: &MoveRequest) -> Vec<u8> {
        self.record_move(&request.encode());
        self.page(kind::MOVE, &request.encode())
    }

    pub fn move_answer_page(&mut self, answer: &MoveAnswer) -> Vec<u8> {
        self.record_move(&answer.encode());
        self.page(kind::MOVED, &answer.encode())
    }

    /// The first page on a fabric, each way.
    pub fn probe_page(&self) -> Vec<u8> {
        self.page(kind::PROBE, &[])
    }

    pub fn is_probe(&self, page: &[u8]) -> bool {
        Header::decode(page).is_ok_and(|(header, _)| (header.kind, header.cookie) == (kind::PROBE, self.ours.cookie()))
    }

    pub fn move_keys(&self, dialler: SocketAddr, acceptor: SocketAddr) -> Option<MoveKeys> {
        let mut sockets = Vec::new();
        put_socket(&mut sockets, dialler);
        put_socket(&mut sockets, acceptor);
        let name = *self.mac(SOCKET_LABEL, &sockets)?.first_chunk()?;
        let path = *self.mac(PATH_LABEL, &sockets)?.first_chunk()?;
        Some(MoveKeys { name, path, proof: self.hmac(CALL_LABEL, &sockets)? })
    }

    /// Every MAC covers both greetings, so neither the nonces nor the versions can be changed.
    fn hmac(&self, label: Label, more: &[u8]) -> Option<Hmac<Sha256>> {
        let key = self.secret.as_ref().map_or(&[][..], |secret| &secret.0);
        let greetings = [Side::Dialler, Side::Acceptor].map(|side| self.greeting_of(side).encode()).concat();
        let hmac = Hmac::<Sha256>::new_from_slice(key).ok()?;
        Some(hmac.chain_update(b"weftnet\0").chain_update(label).chain_update(greetings).chain_update(more))
    }

    fn mac(&self, label: Label, more: &[u8]) -> Option<[u8; MAC_SIZE]> {
        Some(self.hmac(label, more)?.finalize().into_bytes().into())
    }

    /// The comparison takes constant time.
    fn is_valid(&self, mac: &[u8], label: Label, more: &[u8]) -> bool {
        self.hmac(label, more).is_some_and(|hmac| hmac.verify_slice(mac).is_ok())
    }

    fn proof_page(&self) -> Option<Vec<u8>> {
        self.secret.as_ref()?;
        Some(self.page(kind::PROOF, &self.mac(self.side.proof_label(), &[])?))
    }

    /// The secret of this connection's further rails.
    pub fn rail_secret(&self) -> Option<Secret> {
        Some(Secret(self.mac(RAILS_LABEL, &[])?.into()))
    }

    /// From version 2 on it ends with a MAC, which for the acceptor covers the dialler's hello too.
    pub fn hello_page(&mut self, hello: &Hello) -> Vec<u8> {
        let mut body = hello.encode(self.version());
        if self.version() > 1 {
            self.record(&body);
            body.extend(self.mac(self.side.hello_label(), &self.transcript).into_iter().flatten());
        }
        self.page(kind::HELLO, &body)
    }

    pub fn refusal_page(&self, refusal: Refusal) -> Vec<u8> {
        self.page(kind::REFUSE, &refusal.encode())
    }

    fn page(&self, kind: u8, body: &[u8]) -> Vec<u8> {
        [&Header { cookie: self.theirs.cookie(), kind, ..Header::default() }.encode(), body].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::fuzzing::hello;
    use crate::protocol::wire::HEADER;
    use crate::protocol::{Declined, Features};

    const NOT_OFFERED: MoveAnswer = MoveAnswer::Declined(Declined::NotOffered);

    fn pair(secrets: [&str; 2], seeds: [u8; 2]) -> [Handshake; 2] {
        let [dialler, acceptor] = seeds.map(|seed| Greeting::new([seed; 32], true, 0, None));
        let secret = |index: usize| Some(Secret(secrets[index].as_bytes().into()));
        [
            Handshake::new(Side::Dialler, secret(0), dialler.clone(), acceptor.clone()).unwrap(),
            Handshake::new(Side::Acceptor, secret(1), acceptor, dialler).unwrap(),
        ]
    }

    fn readdressed(mut page: Vec<u8>, to: &Handshake) -> Vec<u8> {
        page[..8].copy_from_slice(&to.ours.cookie().to_le_bytes());
        page
    }

    #[test]
    fn each_end_proves_the_secret() {
        let [mut dialler, mut acceptor] = pair(["key", "key"], [1, 2]);
        let Ok(Step::Proved(Some(answer))) = acceptor.handle_page(&dialler.start().unwrap()) else { panic!() };
        assert!(matches!(dialler.handle_page(&answer), Ok(Step::Proved(None))));
        assert_eq!(dialler.rail_secret().unwrap().0, acceptor.rail_secret().unwrap().0);
    }

    #[test]
    fn wrong_replayed_and_reflected_proofs_are_refused() {
        let is_refused = |end: &mut Handshake, page| {
            matches!(end.handle_page(&readdressed(page, end)), Ok(Step::Refuse(Refusal::WrongSecret)))
        };
        let [wrong, mut acceptor] = pair(["guess", "key"], [1, 2]);
        assert!(is_refused(&mut acceptor, wrong.start().unwrap()));
        let [mut recorded, _] = pair(["key", "key"], [1, 3]);
        let proof = recorded.start().unwrap();
        assert!(is_refused(&mut acceptor, proof.clone()));
        assert!(is_refused(&mut recorded, proof));
    }

    #[test]
    fn a_hello_before_the_proof_is_a_violation() {
        let [dialler, mut acceptor] = pair(["key", "key"], [1, 2]);
        let page = dialler.page(kind::HELLO, &[1; 48]);
        assert!(acceptor.handle_page(&page).unwrap_err().to_string().contains("out of place"));
    }

    fn proved_pair() -> [Handshake; 2] {
        let [mut dialler, mut acceptor] = pair(["key", "key"], [1, 2]);
        let Ok(Step::Proved(Some(proof))) = acceptor.handle_page(&dialler.start().unwrap()) else { panic!() };
        dialler.handle_page(&proof).unwrap();
        [dialler, acceptor]
    }

    #[test]
    fn nobody_on_the_path_can_answer_a_move_for_the_acceptor() {
        for is_forged in [false, true] {
            let [mut dialler, mut acceptor] = proved_pair();
            let request = dialler.move_page(&MoveRequest::SharedMemory);
            let answer = if is_forged {
                acceptor.page(kind::MOVED, &NOT_OFFERED.encode())
            } else {
                assert!(matches!(acceptor.handle_page(&request), Ok(Step::Move(MoveRequest::SharedMemory))));
                acceptor.move_answer_page(&NOT_OFFERED)
            };
            assert!(matches!(dialler.handle_page(&answer), Ok(Step::MoveAnswered(NOT_OFFERED))));
            let step = acceptor.handle_page(&dialler.hello_page(&hello(1)));
            assert_eq!(matches!(step, Ok(Step::Refuse(Refusal::Altered))), is_forged);
        }
    }

    #[test]
    fn a_move_is_asked_for_once_after_the_proofs_and_its_keys_follow_the_addresses() {
        let [mut stranger, mut unproved] = pair(["guess", "key"], [1, 2]);
        assert!(unproved.handle_page(&stranger.move_page(&MoveRequest::SharedMemory)).is_err());
        let [mut dialler, mut acceptor] = proved_pair();
        let request = dialler.move_page(&MoveRequest::SharedMemory);
        assert!(acceptor.handle_page(&request).is_ok() && acceptor.handle_page(&request).is_err());

        let [from, proxy, to] = ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"].map(|text| text.parse().unwrap());
        let ours = dialler.move_keys(from, to).unwrap();
        let is_match = |theirs: MoveKeys| (theirs.name == ours.name, ours.is_proof(&theirs.proof()));
        assert_eq!(is_match(acceptor.move_keys(from, to).unwrap()), (true, true));
        assert_eq!(is_match(acceptor.move_keys(proxy, to).unwrap()), (false, false));
        assert_eq!(is_match(stranger.move_keys(from, to).unwrap()), (false, false));
    }

    #[test]
    fn a_dialler_may_ask_for_four_transports_in_turn() {
        let [mut dialler, mut acceptor] = proved_pair();
        let request = MoveRequest::Fabric { provider: "udp;ofi_rxd".into(), path: [7; 16], endpoint: vec![1, 2, 3] };
        for _ in 0..MOST_MOVES {
            let answer = MoveAnswer::Offered { device_count: 2, endpoint: vec![4, 5] };
            assert!(
                matches!(acceptor.handle_page(&dialler.move_page(&request)), Ok(Step::Move(got)) if got == request)
            );
            let answered = dialler.handle_page(&acceptor.move_answer_page(&answer));
            assert!(matches!(answered, Ok(Step::MoveAnswered(got)) if got == answer));
        }
        assert!(acceptor.handle_page(&dialler.move_page(&request)).is_err());
    }

    /// Runs a handshake whose six messages pass through `relay`. Returns each end's view of the other's hello, or the
    /// refusal that ended it.
    fn relayed(offer: Greeting, mut relay: impl FnMut(usize, &mut Vec<u8>)) -> Result<[Hello; 2], Refusal> {
        let mut pass = |index, mut bytes| {
            relay(index, &mut bytes);
            bytes
        };
        let receive = |end: &mut Handshake, page: Vec<u8>| match end.handle_page(&page) {
            Ok(Step::Refuse(refusal)) => Err(refusal),
            other => other.map_err(|_| Refusal::Malformed),
        };
        let secret = Some(Secret(b"key"[..].into()));
        let request = Greeting::decode(&pass(0, offer.encode()))?;
        let answer = request.answer([2; 32], true);
        let mut dialler =
            Handshake::new(Side::Dialler, secret.clone(), offer, Greeting::decode(&pass(1, answer.encode()))?)?;
        let mut acceptor = Handshake::new(Side::Acceptor, secret, answer, request)?;
        let Step::Proved(Some(proof)) = receive(&mut acceptor, pass(2, dialler.start().unwrap()))? else { panic!() };
        receive(&mut dialler, pass(3, proof))?;
        let Step::Hello(of_dialler) = receive(&mut acceptor, pass(4, dialler.hello_page(&hello(2))))? else { panic!() };
        let Step::Hello(of_acceptor) = receive(&mut dialler, pass(5, acceptor.hello_page(&hello(1))))? else {
            panic!()
        };
        Ok([of_dialler, of_acceptor])
    }

    fn offer() -> Greeting {
        Greeting::new([1; 32], true, 0, None)
    }

    #[test]
    fn version_2_carries_features_and_version_1_has_none() {
        assert_eq!(relayed(offer(), |_, _| ()), Ok([hello(2), hello(1)]));
        assert_eq!(hello(1).features, Features::ALL);

        let mut old_offer = offer().encode();
        old_offer[5] = 1;
        let set_every_feature = |index, bytes: &mut Vec<u8>| {
            if index >= 4 {
                assert_eq!((bytes.len(), &bytes[HEADER..][..8]), (HEADER + 66, &[0; 8][..]));
                bytes[HEADER..][..8].fill(0xff);
            }
        };
        let hellos = relayed(Greeting::decode(&old_offer).unwrap(), set_every_feature).unwrap();
        assert_eq!(hellos.map(|hello| hello.features), [Features::NONE; 2]);
    }

    #[test]
    fn nobody_on_the_path_can_strip_a_feature_or_lower_the_version() {
        for hello in [4, 5] {
            let strip = |index, bytes: &mut Vec<u8>| bytes[HEADER] &= !u8::from(index == hello);
            assert_eq!(relayed(offer(), strip), Err(Refusal::Altered));
        }
        for greeting in [0, 1] {
            let lower = |index, bytes: &mut Vec<u8>| {
                if index == greeting {
                    bytes[4..6].fill(1);
                }
            };
            assert_eq!(relayed(offer(), lower), Err(Refusal::WrongSecret));
        }
    }

    #[test]
    fn no_bit_of_a_greeting_a_proof_or_a_hello_can_change_unnoticed() {
        let mut lengths = Vec::new();
        relayed(offer(), |_, bytes| lengths.push(bytes.len())).unwrap();
        for (message, len) in lengths.into_iter().enumerate() {
            for bit in 8 * if message < 2 { 0 } else { HEADER }..8 * len {
                let flip = |index, bytes: &mut Vec<u8>| {
                    if index == message {
                        bytes[bit / 8] ^= 1 << (bit % 8);
                    }
                };
                assert!(relayed(offer(), flip).is_err(), "bit {bit} of message {message}");
            }
        }
    }
}
