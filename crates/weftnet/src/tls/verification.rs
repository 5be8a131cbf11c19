//! Verifies certificates as webpki does, but limits their chains, and lets a peer use one that is itself in `ca`.
//!
//! `openssl req -x509` marks what it makes as an authority's, and webpki takes no such certificate as a peer's. It finds that
//! out after it has checked the dates. rustls still checks that the peer has the key.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::failure::webpki_error;

/// webpki may try every order of a chain before it checks a signature, so a long one could hold the engine for seconds.
const MOST_INTERMEDIATES: usize = 5;

fn check_length(chain: &[CertificateDer<'_>]) -> Result<(), Error> {
    if chain.len() <= MOST_INTERMEDIATES {
        Ok(())
    } else {
        Err(CertificateError::ApplicationVerificationFailure.into())
    }
}

#[derive(Debug)]
pub struct Verification<Verifier: ?Sized> {
    pub verifier: Arc<Verifier>,
    pub trusted: Vec<CertificateDer<'static>>,
}

impl<Verifier: ?Sized> Verification<Verifier> {
    fn excuses(&self, error: &Error, certificate: &CertificateDer<'_>) -> bool {
        let Error::InvalidCertificate(error) = error else { return false };
        webpki_error(error) == Some(&webpki::Error::CaUsedAsEndEntity) && self.trusted.contains(certificate)
    }
}

/// The methods that both kinds of verifier have, and that are left to the inner one.
macro_rules! verify_signatures_as_usual {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.verifier.verify_tls12_signature(message, certificate, signature)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.verifier.verify_tls13_signature(message, certificate, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.verifier.supported_verify_schemes()
        }
    };
}

impl<Verifier: ServerCertVerifier + ?Sized> ServerCertVerifier for Verification<Verifier> {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        check_length(chain)?;
        match self.verifier.verify_server_cert(certificate, chain, name, ocsp, now) {
            Err(error) if self.excuses(&error, certificate) => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    verify_signatures_as_usual!();
}

impl<Verifier: ClientCertVerifier + ?Sized> ClientCertVerifier for Verification<Verifier> {
    /// A caller has one certificate at most, so it needs no help to choose.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        check_length(chain)?;
        match self.verifier.verify_client_cert(certificate, chain, now) {
            Err(error) if self.excuses(&error, certificate) => Ok(ClientCertVerified::assertion()),
            verdict => verdict,
        }
    }

    verify_signatures_as_usual!();
}
