//! Why a TLS handshake has failed, in few enough kinds that the peer can be told by number.

use std::fmt;
use std::sync::Arc;

use rustls::{CertificateError, OtherError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsFailure {
    PeerCertificate(CertificateFault),
    /// Its messages are malformed, or have been altered.
    Handshake,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CertificateFault {
    Unusable,
    Missing,
    Untrusted,
    Expired,
    NotYetValid,
    WrongName,
    WrongPurpose,
    OldVersion,
    Algorithm,
    NoAuthority,
    Constrained,
}

impl From<rustls::Error> for TlsFailure {
    fn from(error: rustls::Error) -> Self {
        // It can quote the names in the peer's certificate.
        tracing::debug!(error = %error.to_string().escape_debug(), "a TLS handshake failed");
        match error {
            rustls::Error::InvalidCertificate(error) => Self::PeerCertificate(CertificateFault::of(&error)),
            rustls::Error::NoCertificatesPresented => Self::PeerCertificate(CertificateFault::Missing),
            _ => Self::Handshake,
        }
    }
}

impl CertificateFault {
    /// In the order of their numbers on the wire.
    pub const ALL: [Self; 11] = [
        Self::Unusable,
        Self::Missing,
        Self::Untrusted,
        Self::Expired,
        Self::NotYetValid,
        Self::WrongName,
        Self::WrongPurpose,
        Self::OldVersion,
        Self::Algorithm,
        Self::NoAuthority,
        Self::Constrained,
    ];

    pub(super) fn of(error: &CertificateError) -> Self {
        use CertificateError::*;
        match error {
            BadSignature => Self::Untrusted,
            NotValidForName | NotValidForNameContext { .. } => Self::WrongName,
            UnsupportedSignatureAlgorithmContext { .. } | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
                Self::Algorithm
            }
            Other(OtherError(other)) => {
                let from_webpki = || other.downcast_ref::<webpki::Error>().cloned().map(Self::from);
                other.downcast_ref().copied().or_else(from_webpki).unwrap_or(Self::Unusable)
            }
            _ => Self::Unusable,
        }
    }
}

impl From<webpki::Error> for CertificateFault {
    fn from(error: webpki::Error) -> Self {
        use webpki::Error::*;
        tracing::debug!(%error, "a certificate does not verify");
        match error {
            UnknownIssuer | InvalidSignatureForPublicKey | CertDistrusted => Self::Untrusted,
            CertExpired { .. } | InvalidCertValidity => Self::Expired,
            CertNotValidYet { .. } => Self::NotYetValid,
            RequiredEkuNotFoundContext(_) => Self::WrongPurpose,
            UnsupportedCertVersion => Self::OldVersion,
            UnsupportedSignatureAlgorithmContext(_) | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                Self::Algorithm
            }
            EndEntityUsedAsCa => Self::NoAuthority,
            PathLenConstraintViolated | NameConstraintViolation => Self::Constrained,
            _ => Self::Unusable,
        }
    }
}

/// rustls hands a verifier's error back unchanged, and [`CertificateFault::of`] takes the fault out again.
impl From<CertificateFault> for rustls::Error {
    fn from(fault: CertificateFault) -> Self {
        CertificateError::Other(OtherError(Arc::new(fault))).into()
    }
}

impl std::error::Error for CertificateFault {}

/// It follows the name of the certificate.
impl fmt::Display for CertificateFault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Unusable => {
                "is malformed, has a chain of more than 6, or has a critical extension in its chain that is not supported"
            }
            Self::Missing => "is missing: a listener with `TlsOptions::ca` demands `TlsOptions::identity` of each caller",
            Self::Untrusted => {
                "is not trusted: nothing in the other end's `TlsOptions::ca` has signed it, or its chain is incomplete"
            }
            Self::Expired => "has expired, or an authority has, in its chain or in the other end's `TlsOptions::ca`",
            Self::NotYetValid => "is not valid yet, or one of its authorities is not: check both hosts' clocks",
            Self::WrongName => {
                "does not match the name that was dialled, or `TlsOptions::server_name`: that must be in its subjectAltName, not just its CN"
            }
            Self::WrongPurpose => {
                "or one of its authorities has a keyUsage, extendedKeyUsage or nsCertType that does not allow this use"
            }
            Self::OldVersion => {
                "or one in its chain is of X.509 version 1: make it anew, with a subjectAltName or, to sign others, CA:TRUE"
            }
            Self::Algorithm => {
                "or one in its chain is signed in a way that is not supported: use Ed25519, or SHA-256, SHA-384 or SHA-512 with P-256, P-384, P-521 or plain RSA of 2,048 bits or more (for PSS, with a salt as long as the digest)"
            }
            Self::NoAuthority => {
                "is signed by a certificate that is no authority: a signer needs CA:TRUE, and keyCertSign if it has a keyUsage"
            }
            Self::Constrained => {
                "is outside an authority's pathlen or nameConstraints; constraints on names other than DNS names and IP addresses are never met"
            }
        })
    }
}
