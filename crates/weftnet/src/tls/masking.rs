//! Lets webpki verify a peer's certificate that says `CA:TRUE`.
//!
//! `openssl req -x509` writes that flag by default, and node:tls does not mind it, but webpki refuses it in a peer's own
//! certificate. So webpki gets a copy that says `CA:FALSE`, and the issuer's signature is checked against the original.

use rustls::pki_types::{AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm};
use x509_cert::der::asn1::AnyRef;
use x509_cert::der::{Decode, Reader, SliceReader};

use super::certificate::Certificate;

/// A peer's certificate, and the copy of it that never says `CA:TRUE`.
#[derive(Debug)]
pub struct Masked<'a> {
    original: &'a [u8],
    pub copy: CertificateDer<'static>,
}

impl<'a> Masked<'a> {
    pub fn new(certificate: &'a Certificate) -> Self {
        let mut copy = certificate.der.to_vec();
        if let Some(flag) = certificate.authority_flag_offset().and_then(|offset| copy.get_mut(offset)) {
            *flag = 0;
        }
        Self { original: &certificate.der, copy: copy.into() }
    }

    /// Wraps `algorithm`, so that it checks the original wherever it is asked to check the copy.
    pub fn unmasking(&self, algorithm: &'static dyn SignatureVerificationAlgorithm) -> Unmasking<'_> {
        Unmasking { masked: self, algorithm }
    }
}

/// The part of a certificate that its issuer signs.
fn signed_part(certificate: &[u8]) -> Result<&[u8], InvalidSignature> {
    let first_field = AnyRef::from_der(certificate).and_then(|whole| SliceReader::new(whole.value())?.tlv_bytes());
    first_field.map_err(|_| InvalidSignature)
}

#[derive(Debug)]
pub struct Unmasking<'a> {
    masked: &'a Masked<'a>,
    algorithm: &'static dyn SignatureVerificationAlgorithm,
}

impl SignatureVerificationAlgorithm for Unmasking<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let is_copy = message == signed_part(&self.masked.copy)?;
        let message = if is_copy { signed_part(self.masked.original)? } else { message };
        self.algorithm.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
