//! Decides whether the certificates in `ca` vouch for a peer's.
//!
//! webpki finds a chain, and checks its signatures and name constraints. It takes only a name, a key and name constraints
//! from a certificate in `ca`, and ignores key usage everywhere, so each chain that it finds is checked again here.

use std::cell::Cell;

use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::CertificateFault;
use super::certificate::{Certificate, Role};
use super::masking::Masked;
use super::pem::invalid;

/// webpki may try every order of a chain before it checks a signature, so a long one could hold the control plane for seconds.
const MOST_INTERMEDIATES: usize = 5;

#[derive(Debug)]
pub struct Trust {
    /// Everything in `ca`.
    trusted: Vec<Certificate>,
    /// Where a chain may end, and for each such anchor its index in `trusted`.
    anchors: Vec<TrustAnchor<'static>>,
    anchor_indexes: Vec<usize>,
    /// The certificates whose issuer is in `ca` too. A chain goes on through them, so that the issuer's dates and limits hold.
    intermediates: Vec<CertificateDer<'static>>,
    algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
}

impl Trust {
    pub fn new(
        ca: &[CertificateDer<'static>],
        algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
    ) -> crate::Result<Self> {
        let malformed = |index: usize| invalid(format!("certificate {} in `TlsOptions::ca` is malformed", index + 1));
        let parsed = ca.iter().enumerate().map(|(index, der)| Certificate::parse(der).map_err(|_| malformed(index)));
        let trusted = parsed.collect::<crate::Result<Vec<_>>>()?;
        let (mut anchors, mut anchor_indexes, mut intermediates) = (Vec::new(), Vec::new(), Vec::new());
        for (index, certificate) in trusted.iter().enumerate() {
            if !certificate.is_self_issued() && trusted.iter().any(|issuer| certificate.is_issued_by(issuer)) {
                intermediates.push(certificate.der.clone());
            } else {
                anchors
                    .push(webpki::anchor_from_trusted_cert(&certificate.der).map_err(|_| malformed(index))?.to_owned());
                anchor_indexes.push(index);
            }
        }
        Ok(Self { trusted, anchors, anchor_indexes, intermediates, algorithms })
    }

    /// `chain` is what the peer has sent after its own certificate. Names are not checked here.
    pub fn verify(
        &self,
        peer: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<(), CertificateFault> {
        if chain.len() > MOST_INTERMEDIATES {
            return Err(CertificateFault::Unusable);
        }
        EndEntityCert::try_from(peer)?;
        let peer = Certificate::parse(peer)?;
        peer.check_as_peer(role, now)?;
        let is_pinned = self.trusted.iter().any(|trusted| trusted.der == peer.der);
        if is_pinned {
            return Ok(());
        }
        self.find_chain(&peer, chain, role, now).map_err(|fault| match fault {
            // webpki reports a signature by a key that is too short as a wrong signature.
            CertificateFault::Untrusted if self.has_weak_issuer(&peer, chain) => CertificateFault::Algorithm,
            fault => fault,
        })
    }

    fn find_chain(
        &self,
        peer: &Certificate,
        chain: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<(), CertificateFault> {
        let masked = Masked::new(peer);
        let unmasking: Vec<_> = self.algorithms.iter().map(|&algorithm| masked.unmasking(algorithm)).collect();
        let algorithms: Vec<_> = unmasking.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
        let intermediates: Vec<_> = self.intermediates.iter().chain(chain).map(|der| der[..].into()).collect();
        let usage = if role == Role::Caller { KeyUsage::client_auth() } else { KeyUsage::server_auth() };
        // The fault of a chain whose signatures are all right says more than any error of webpki's.
        let closest_fault = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            self.check_authorities(path, role, now).map_err(|fault| {
                closest_fault.set(Some(fault));
                webpki::Error::UnknownIssuer
            })
        };
        EndEntityCert::try_from(&masked.copy)?
            .verify_for_usage(&algorithms, &self.anchors, &intermediates, now, usage, None, Some(&check))
            .map(drop)
            .map_err(|error| closest_fault.get().unwrap_or_else(|| error.into()))
    }

    fn check_authorities(&self, path: &VerifiedPath<'_>, role: Role, now: UnixTime) -> Result<(), CertificateFault> {
        let mut authorities_below = 0;
        for intermediate in path.intermediate_certificates() {
            let intermediate = Certificate::parse(&intermediate.der())?;
            intermediate.check_as_authority(role, now, authorities_below)?;
            authorities_below += usize::from(!intermediate.is_self_issued());
        }
        // By address, since an authority and its renewal make equal anchors.
        let position = self.anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
        let root = &self.trusted[self.anchor_indexes[position.ok_or(CertificateFault::Untrusted)?]];
        root.check_as_authority(role, now, authorities_below)
    }

    fn has_weak_issuer(&self, peer: &Certificate, chain: &[CertificateDer<'_>]) -> bool {
        let sent: Vec<_> = chain.iter().flat_map(Certificate::parse).collect();
        let mut weak = sent.iter().chain(&self.trusted).filter(|issuer| issuer.has_weak_rsa_key());
        weak.any(|issuer| sent.iter().chain([peer]).any(|signed| signed.is_issued_by(issuer)))
    }
}
