//! Carries rustls's handshake in the bodies of pages. The two ends take turns, so each needs one receive at a time.

use std::fmt;

use rustls::quic::{Connection, KeyChange, Keys, Space};

use super::{Cipher, TlsFailure, TlsMode};

/// The most bytes of the handshake in one page, and the most pages from one end. That is room for any chain that rustls takes.
const BODY_BYTES: usize = 4096;
const MOST_PAGES: usize = 40;
const EXPORTER_LABEL: &[u8] = b"EXPORTER-weftnet";

/// What a finished handshake has given.
pub struct Secured {
    pub cipher: Cipher,
    /// Only the two ends of this handshake know it, so a MAC that covers it cannot be passed on by someone between two.
    pub exporter: [u8; 32],
    /// As DER.
    pub peer_certificate: Option<Vec<u8>>,
}

pub struct Exchange {
    connection: Connection,
    mode: TlsMode,
    /// What waits to be sent: ClientHello or ServerHello, and all that follows those.
    unsent_clear: Vec<u8>,
    unsent_secret: Vec<u8>,
    handshake_keys: Option<Keys>,
    cipher: Option<Cipher>,
    /// The sealed parts in each direction, whose numbers are their nonces.
    parts_sealed: u64,
    parts_opened: u64,
    pages_received: usize,
}

impl Exchange {
    pub(super) fn new(connection: Connection, mode: TlsMode) -> Self {
        let mut exchange = Self {
            connection,
            mode,
            unsent_clear: Vec::new(),
            unsent_secret: Vec::new(),
            handshake_keys: None,
            cipher: None,
            parts_sealed: 0,
            parts_opened: 0,
            pages_received: 0,
        };
        exchange.take_output();
        exchange
    }

    fn take_output(&mut self) {
        loop {
            let unsent = if self.handshake_keys.is_some() { &mut self.unsent_secret } else { &mut self.unsent_clear };
            match self.connection.write_hs(unsent) {
                Some(KeyChange::Handshake { keys }) => self.handshake_keys = Some(keys),
                Some(KeyChange::OneRtt { keys, next }) => self.cipher = Some(Cipher::new(keys, next)),
                None => return,
            }
        }
    }

    /// Whether it has had all that it needs, and has sent all that it has.
    pub fn is_finished(&self) -> bool {
        !self.connection.is_handshaking() && self.unsent_secret.is_empty()
    }

    /// A u16 length and so many clear bytes, and then any sealed ones. Both may be empty.
    pub fn next_body(&mut self) -> Result<Vec<u8>, TlsFailure> {
        let clear = std::mem::take(&mut self.unsent_clear);
        let mut body = [&(clear.len() as u16).to_le_bytes(), &clear[..]].concat();
        let len = self.unsent_secret.len().min(BODY_BYTES.saturating_sub(clear.len()));
        if let Some(keys) = self.handshake_keys.as_ref().filter(|_| len > 0) {
            let mut part: Vec<_> = self.unsent_secret.drain(..len).collect();
            let tag = keys.local.packet.encrypt_in_place(self.parts_sealed, &[], &mut part)?;
            self.parts_sealed += 1;
            body.extend(part.iter().chain(tag.as_ref()));
        }
        Ok(body)
    }

    pub fn handle_body(&mut self, body: &[u8]) -> Result<(), TlsFailure> {
        self.pages_received += 1;
        let parts =
            body.split_first_chunk().and_then(|(len, rest)| rest.split_at_checked(u16::from_le_bytes(*len).into()));
        let (clear, sealed) = parts.filter(|_| self.pages_received <= MOST_PAGES).ok_or(TlsFailure::Handshake)?;
        if !clear.is_empty() {
            if self.handshake_keys.is_some() {
                return Err(TlsFailure::Handshake);
            }
            self.connection.read_hs_in_space(clear, Space::Initial)?;
            self.take_output();
        }
        if !sealed.is_empty() {
            let (keys, mut part) = (self.handshake_keys.as_ref().ok_or(TlsFailure::Handshake)?, sealed.to_vec());
            let opened = keys.remote.packet.decrypt_in_place(self.parts_opened, &[], &mut part)?;
            self.parts_opened += 1;
            self.connection.read_hs_in_space(opened, Space::Handshake)?;
            self.take_output();
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Secured, TlsFailure> {
        let exporter = self.connection.export_keying_material([0; 32], EXPORTER_LABEL, None)?;
        let chain = self.connection.peer_certificates().filter(|_| self.mode == TlsMode::Certificates);
        let peer_certificate = chain.and_then(<[_]>::first).map(|certificate| certificate.to_vec());
        Ok(Secured { cipher: self.cipher.ok_or(TlsFailure::Handshake)?, exporter, peer_certificate })
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Exchange({:?})", self.mode)
    }
}
