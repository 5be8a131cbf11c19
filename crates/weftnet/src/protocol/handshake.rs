//! From a connection request to two hellos: versions and the secret.

use std::fmt;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::wire::{Header, kind, take};
use super::{Hello, MAGIC, Refusal, VERSION, require, violation};
use crate::{Error, Result};

const HAS_SECRET: u8 = 1;
const JOINS: u8 = 2;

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

/// The private data of a connection request, or of its acceptance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    versions: (u8, u8),
    pub has_secret: bool,
    /// Which rail this is.
    pub rail: u8,
    /// What the other end must put in each page. On a shared receive context it is all that names the rail.
    pub cookie: u64,
    /// For a further rail, the acceptor's cookie of the first.
    pub joins: Option<u64>,
    nonce: [u8; 24],
}

impl Greeting {
    pub const SIZE: usize = 48;

    /// `random` must be fresh and unpredictable.
    pub fn new(random: [u8; 32], has_secret: bool, rail: u8, joins: Option<u64>) -> Self {
        let (mut cookie, mut nonce) = ([0; 8], [0; 24]);
        cookie.copy_from_slice(&random[..8]);
        nonce.copy_from_slice(&random[8..]);
        Self { versions: (VERSION, VERSION), has_secret, rail, cookie: u64::from_le_bytes(cookie), joins, nonce }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(Self::SIZE);
        let flags = if self.has_secret { HAS_SECRET } else { 0 } | if self.joins.is_some() { JOINS } else { 0 };
        out.put_slice(&MAGIC);
        out.put_slice(&[self.versions.0, self.versions.1, flags, self.rail]);
        out.put_u64_le(self.cookie);
        out.put_u64_le(self.joins.unwrap_or(0));
        out.put_slice(&self.nonce);
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let mut body = bytes.strip_prefix(&MAGIC).ok_or(Refusal::Malformed)?;
        let [oldest, newest] = take(&mut body).map_err(|_| Refusal::Malformed)?;
        if !(oldest..=newest).contains(&VERSION) {
            return Err(Refusal::Version(oldest, newest));
        }
        let mut rest = || {
            let [flags, rail] = take(&mut body)?;
            let (cookie, joins, nonce) = (body.try_get_u64_le()?, body.try_get_u64_le()?, take(&mut body)?);
            require(usize::from(rail) < super::MAX_RAILS, "")?;
            let joins = (flags & JOINS != 0).then_some(joins);
            Result::Ok(Self {
                versions: (oldest, newest),
                has_secret: flags & HAS_SECRET != 0,
                rail,
                cookie,
                joins,
                nonce,
            })
        };
        rest().map_err(|_: Error| Refusal::Malformed)
    }
}

/// What the caller of [`Handshake::handle_page`] must do next.
#[derive(Debug)]
pub enum Step {
    /// The peer is proved. Send the page if there is one; then the dialler sends its hello.
    Proved(Option<Vec<u8>>),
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
    transcript: Vec<u8>,
    pub ours: Greeting,
    pub theirs: Greeting,
    proved: bool,
}

impl Handshake {
    pub fn new(side: Side, secret: Option<Secret>, ours: Greeting, theirs: Greeting) -> Result<Self, Refusal> {
        if ours.has_secret != theirs.has_secret {
            return Err(Refusal::SecretOnOneEnd);
        }
        let (dialler, acceptor) = if side == Side::Dialler { (&ours, &theirs) } else { (&theirs, &ours) };
        let transcript = [dialler.encode(), acceptor.encode()].concat();
        Ok(Self { side, proved: secret.is_none(), secret, transcript, ours, theirs })
    }

    /// How many pages each end receives before the session begins.
    pub fn pages(has_secret: bool) -> usize {
        1 + usize::from(has_secret)
    }

    /// The dialler's first step. It proves itself first, so that a stranger gets nothing to guess the secret from.
    pub fn start(&self) -> Option<Vec<u8>> {
        self.proof_page()
    }

    pub fn handle_page(&mut self, page: &[u8]) -> Result<Step> {
        let (header, body) = Header::decode(page)?;
        require(header.cookie == self.ours.cookie, "a page has the wrong cookie")?;
        match header.kind {
            kind::REFUSE => {
                Err(Refusal::decode(body).map_or_else(|| violation("a refusal is malformed"), Refusal::error))
            }
            kind::PROOF if !self.proved => {
                let peer = if self.side == Side::Dialler { b"acceptor" } else { b"dialler\0" };
                // This comparison takes constant time.
                if self.mac(peer).is_none_or(|mac| mac.verify_slice(body).is_err()) {
                    return Ok(Step::Refuse(Refusal::WrongSecret));
                }
                self.proved = true;
                Ok(Step::Proved(self.proof_page().filter(|_| self.side == Side::Acceptor)))
            }
            kind::HELLO if self.proved => Hello::decode(body).map(Step::Hello),
            _ => Err(violation("a page is out of place in the handshake")),
        }
    }

    fn mac(&self, label: &[u8; 8]) -> Option<Hmac<Sha256>> {
        let key = self.secret.as_ref().map_or(&[][..], |secret| &secret.0);
        Some(
            Hmac::<Sha256>::new_from_slice(key)
                .ok()?
                .chain_update(b"weftnet\0")
                .chain_update(label)
                .chain_update(&self.transcript),
        )
    }

    fn proof_page(&self) -> Option<Vec<u8>> {
        self.secret.as_ref()?;
        let proof =
            self.mac(if self.side == Side::Dialler { b"dialler\0" } else { b"acceptor" })?.finalize().into_bytes();
        Some(self.page(kind::PROOF, |out| out.put_slice(&proof)))
    }

    /// The secret of this connection's further rails. Only its two ends know it.
    pub fn rail_secret(&self) -> Option<Secret> {
        Some(Secret(self.mac(b"rails\0\0\0")?.finalize().into_bytes()[..].into()))
    }

    pub fn hello_page(&self, hello: &Hello) -> Vec<u8> {
        self.page(kind::HELLO, |out| hello.encode(out))
    }

    pub fn refusal_page(&self, refusal: Refusal) -> Vec<u8> {
        self.page(kind::REFUSE, |out| out.put_slice(&refusal.encode()))
    }

    fn page(&self, kind: u8, body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut page = Header { cookie: self.theirs.cookie, kind, ..Header::default() }.encode().to_vec();
        body(&mut page);
        page
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(secrets: [&str; 2], seeds: [u8; 2]) -> [Handshake; 2] {
        let [dialler, acceptor] = seeds.map(|seed| Greeting::new([seed; 32], true, 0, None));
        let secret = |index: usize| Some(Secret(secrets[index].as_bytes().into()));
        [
            Handshake::new(Side::Dialler, secret(0), dialler.clone(), acceptor.clone()).unwrap(),
            Handshake::new(Side::Acceptor, secret(1), acceptor, dialler).unwrap(),
        ]
    }

    fn readdressed(mut page: Vec<u8>, to: &Handshake) -> Vec<u8> {
        page[..8].copy_from_slice(&to.ours.cookie.to_le_bytes());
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
        let page = dialler.page(kind::HELLO, |out| out.put_bytes(1, 48));
        assert!(acceptor.handle_page(&page).unwrap_err().to_string().contains("out of place"));
    }

    #[test]
    fn a_version_mismatch_names_both_versions() {
        let mut request = Greeting::new([0; 32], false, 0, None).encode();
        assert_eq!(request.len(), Greeting::SIZE);
        request[4..6].copy_from_slice(&[3, 4]);
        let refusal = Greeting::decode(&request).unwrap_err();
        assert!(refusal.error().to_string().contains("versions 3 to 4, and this end version 1"));
        assert_eq!(Refusal::decode(&refusal.encode()), Some(Refusal::Version(1, 1)));
        request[4] = 1;
        assert_eq!(Greeting::decode(&request).unwrap().encode(), request);
    }
}
