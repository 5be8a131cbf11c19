//! Gives rustls the verdicts of [`Trust`], for both ends. rustls then checks that the peer has the certificate's key.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, SignatureScheme};

use super::CertificateFault;
use super::certificate::{Certificate, Role};
use super::trust::Trust;

#[derive(Debug)]
pub struct Verification {
    trust: Trust,
    /// The URI that a listener's certificate must have, in place of a host name.
    listener_uri: Option<String>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verification {
    pub fn new(
        ca: &[CertificateDer<'static>],
        listener_uri: Option<&str>,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> crate::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            trust: Trust::new(ca, algorithms.all)?,
            listener_uri: listener_uri.map(String::from),
            algorithms,
        }))
    }
}

/// The methods that both kinds of verifier have.
macro_rules! verify_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verification {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.trust.verify(certificate, chain, Role::Listener, now)?;
        match &self.listener_uri {
            Some(uri) if Certificate::parse(certificate)?.has_uri(uri) => {}
            Some(_) => return Err(CertificateFault::WrongName.into()),
            None => verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?,
        }
        Ok(ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

impl ClientCertVerifier for Verification {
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
        self.trust.verify(certificate, chain, Role::Caller, now)?;
        Ok(ClientCertVerified::assertion())
    }

    verify_handshake_signatures!();
}
