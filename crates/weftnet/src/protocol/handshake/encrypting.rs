//! The TLS handshake, which comes before anything else, and the sealing of the pages after it.
//!
//! The acceptor answers each of the dialler's TLS pages with one of its own. Its answer to the last one says that it has
//! accepted the dialler, and is the last page in clear.

use super::{Handshake, Secret, Side, Step};
use crate::protocol::Refusal;
use crate::protocol::wire::kind;
use crate::tls::{Cipher, Secured, TAG, TlsFailure};

impl Handshake {
    pub(super) fn start_tls(&mut self) -> Step {
        self.next_tls_page().map_or_else(|failure| self.refuse_for(failure), Step::SendTls)
    }

    pub(super) fn handle_tls(&mut self, body: &[u8]) -> Step {
        self.try_handle_tls(body).unwrap_or_else(|failure| self.refuse_for(failure))
    }

    fn try_handle_tls(&mut self, body: &[u8]) -> Result<Step, TlsFailure> {
        let exchange = self.exchange.as_mut().ok_or(TlsFailure::Handshake)?;
        let is_last_answer = self.side == Side::Dialler && exchange.is_finished();
        exchange.handle_body(body)?;
        if is_last_answer {
            self.finish_tls()?;
            return Ok(self.start());
        }
        let page = self.next_tls_page()?;
        if self.side == Side::Acceptor && self.exchange.as_ref().is_some_and(|exchange| exchange.is_finished()) {
            self.finish_tls()?;
        }
        Ok(Step::SendTls(page))
    }

    fn next_tls_page(&mut self) -> Result<Vec<u8>, TlsFailure> {
        let body = self.exchange.as_mut().ok_or(TlsFailure::Handshake)?.next_body()?;
        Ok(self.page(kind::TLS, &body))
    }

    fn finish_tls(&mut self) -> Result<(), TlsFailure> {
        let Secured { cipher, exporter, peer_certificate } =
            self.exchange.take().ok_or(TlsFailure::Handshake)?.finish()?;
        self.cipher = Some(cipher.into());
        self.exporter = Some(Secret(exporter.into()));
        self.peer_certificate = peer_certificate;
        Ok(())
    }

    fn refuse_for(&self, failure: TlsFailure) -> Step {
        Step::Refuse(match failure {
            TlsFailure::PeerCertificate(fault) => Refusal::Certificate(self.side.other(), fault),
            TlsFailure::Handshake => Refusal::TlsFailed,
        })
    }

    /// A page that cannot be sealed comes out empty, which fails the handshake.
    pub(super) fn seal(&mut self, mut page: Vec<u8>) -> Vec<u8> {
        let Some(cipher) = &mut self.cipher else { return page };
        page.extend([0; TAG]);
        cipher.seal(&mut page).map(|()| page).unwrap_or_default()
    }

    pub(super) fn open(&mut self, page: &[u8]) -> Option<Vec<u8>> {
        let mut page = page.to_vec();
        if let Some(cipher) = &mut self.cipher {
            let len = cipher.open(&mut page)?;
            page.truncate(len);
        }
        Some(page)
    }

    /// For the rail, once both hellos have passed.
    pub fn take_cipher(&mut self) -> Option<Cipher> {
        self.cipher.take().map(|cipher| *cipher)
    }
}
