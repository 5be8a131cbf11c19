//! What one certificate allows: the checks that OpenSSL, and so node:tls, makes and that webpki leaves out.

use std::collections::BTreeSet;

use rustls::pki_types::{CertificateDer, UnixTime};
use x509_cert::der::asn1::{BitStringRef, ObjectIdentifier, UintRef};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::{rfc5280, rfc5912};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName};
use x509_cert::{TbsCertificate, Version};

use super::CertificateFault;

/// `nsCertType`, with which older authorities keep clients' and servers' certificates apart.
const NETSCAPE_TYPE: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.113730.1.1");
/// An authority may mark these extensions as critical. Policies restrict nothing, since no policy is asked for.
const UNDERSTOOD: [ObjectIdentifier; 11] = [
    rfc5280::ID_CE_BASIC_CONSTRAINTS,
    rfc5280::ID_CE_KEY_USAGE,
    rfc5280::ID_CE_EXT_KEY_USAGE,
    rfc5280::ID_CE_SUBJECT_ALT_NAME,
    rfc5280::ID_CE_NAME_CONSTRAINTS,
    rfc5280::ID_CE_CRL_DISTRIBUTION_POINTS,
    rfc5280::ID_CE_CERTIFICATE_POLICIES,
    rfc5280::ID_CE_POLICY_CONSTRAINTS,
    rfc5280::ID_CE_POLICY_MAPPINGS,
    rfc5280::ID_CE_INHIBIT_ANY_POLICY,
    NETSCAPE_TYPE,
];
const LEAST_RSA_BYTES: usize = 2048 / 8;

/// The end of a connection that a certificate is offered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Listener,
    Caller,
}

type Verdict = Result<(), CertificateFault>;

fn require(holds: bool, fault: CertificateFault) -> Verdict {
    holds.then_some(()).ok_or(fault)
}

/// Whom a certificate stands for, which its renewal does not change: its subject and its alternative names. If it has no names,
/// or no authority vouches for them, its key counts too.
#[derive(PartialEq, Eq, Hash)]
pub struct Holder(BTreeSet<Vec<u8>>);

impl Holder {
    /// A certificate that cannot be read stands only for itself.
    pub fn of(der: &[u8]) -> Self {
        let parts = Certificate::parse(&der.into()).ok().and_then(|certificate| {
            let (fields, names) = (&certificate.fields, certificate.alternative_names());
            let needs_key = certificate.is_self_issued() || (fields.subject().is_empty() && names.is_empty());
            let key = needs_key.then(|| fields.subject_public_key_info().to_der());
            let parts = names.iter().map(Encode::to_der).chain([fields.subject().to_der()]).chain(key);
            parts.collect::<Result<_, _>>().ok()
        });
        Self(parts.unwrap_or_else(|| [der.to_vec()].into()))
    }
}

#[derive(Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    fields: TbsCertificate,
}

impl Certificate {
    pub fn parse(der: &CertificateDer<'_>) -> Result<Self, CertificateFault> {
        let parsed = x509_cert::Certificate::from_der(der).map_err(|_| CertificateFault::Unusable)?;
        Ok(Self { der: der.clone().into_owned(), fields: parsed.tbs_certificate().clone() })
    }

    /// By their names alone.
    pub fn is_issued_by(&self, issuer: &Self) -> bool {
        self.fields.issuer() == issuer.fields.subject()
    }

    pub fn is_self_issued(&self) -> bool {
        self.is_issued_by(self)
    }

    pub fn has_uri(&self, uri: &str) -> bool {
        let is_it =
            |name: &GeneralName| matches!(name, GeneralName::UniformResourceIdentifier(it) if it.as_str() == uri);
        self.alternative_names().iter().any(is_it)
    }

    fn alternative_names(&self) -> Vec<GeneralName> {
        self.extension::<SubjectAltName>().ok().flatten().map_or(Vec::new(), |names| names.0)
    }

    pub fn has_weak_rsa_key(&self) -> bool {
        let key = self.fields.subject_public_key_info();
        // An RSA key is its modulus and its exponent.
        key.algorithm.oid == rfc5912::RSA_ENCRYPTION
            && Vec::<UintRef<'_>>::from_der(key.subject_public_key.raw_bytes())
                .is_ok_and(|parts| parts.first().is_some_and(|modulus| modulus.as_bytes().len() < LEAST_RSA_BYTES))
    }

    /// Where in `der` the byte is that says `CA:TRUE`, if the certificate says so.
    pub fn authority_flag_offset(&self) -> Option<usize> {
        self.extension::<BasicConstraints>().ok()?.filter(|constraints| constraints.ca)?;
        let extension = self.extensions().find(|extension| extension.extn_id == BasicConstraints::OID)?;
        let encoded = extension.to_der().ok()?;
        let end = self.der.windows(encoded.len()).position(|bytes| bytes == encoded)? + encoded.len();
        // The value ends the extension. The flag follows the tags and lengths of a SEQUENCE and of a BOOLEAN.
        Some(end - extension.extn_value.as_bytes().len() + 4)
    }

    /// Whether a peer may use the certificate as its own.
    pub fn check_as_peer(&self, role: Role, now: UnixTime) -> Verdict {
        self.check_dates_and_purpose(role, now)?;
        require(!self.has_weak_rsa_key(), CertificateFault::Algorithm)?;
        let key_fits = self.extension::<KeyUsage>()?.is_none_or(|usage| {
            usage.digital_signature() || usage.key_agreement() || (role == Role::Listener && usage.key_encipherment())
        });
        let type_fits = self.extensions().filter(|extension| extension.extn_id == NETSCAPE_TYPE).all(|extension| {
            let bit = if role == Role::Caller { 0 } else { 1 };
            BitStringRef::from_der(extension.extn_value.as_bytes()).is_ok_and(|it| it.bits().nth(bit) == Some(true))
        });
        require(key_fits && type_fits, CertificateFault::WrongPurpose)
    }

    /// Whether the certificate may vouch for a peer's, with `authorities_below` others between the two.
    pub fn check_as_authority(&self, role: Role, now: UnixTime, authorities_below: usize) -> Verdict {
        let may_sign = self.extension::<KeyUsage>()?.map(|usage| usage.key_cert_sign());
        let constraints = self.extension::<BasicConstraints>()?;
        let is_authority = match &constraints {
            Some(constraints) => constraints.ca,
            // Version 1 has no extensions in which a root could say what it is.
            None => may_sign.is_some() || (self.fields.version() == Version::V1 && self.is_self_issued()),
        };
        require(is_authority && may_sign != Some(false), CertificateFault::NoAuthority)?;
        self.check_dates_and_purpose(role, now)?;
        let most_below = constraints.and_then(|constraints| constraints.path_len_constraint);
        require(most_below.is_none_or(|most| authorities_below <= most.into()), CertificateFault::Constrained)?;
        let is_understood = |extension: &Extension| !extension.critical || UNDERSTOOD.contains(&extension.extn_id);
        require(self.extensions().all(is_understood), CertificateFault::Unusable)
    }

    fn check_dates_and_purpose(&self, role: Role, now: UnixTime) -> Verdict {
        let validity = self.fields.validity();
        require(now.as_secs() <= validity.not_after.to_unix_duration().as_secs(), CertificateFault::Expired)?;
        require(now.as_secs() >= validity.not_before.to_unix_duration().as_secs(), CertificateFault::NotYetValid)?;
        let purpose = if role == Role::Caller { rfc5280::ID_KP_CLIENT_AUTH } else { rfc5280::ID_KP_SERVER_AUTH };
        let purposes = self.extension::<ExtendedKeyUsage>()?;
        require(purposes.is_none_or(|purposes| purposes.0.contains(&purpose)), CertificateFault::WrongPurpose)
    }

    fn extensions(&self) -> impl Iterator<Item = &Extension> {
        self.fields.extensions().into_iter().flatten()
    }

    fn extension<'a, T: Decode<'a> + AssociatedOid>(&'a self) -> Result<Option<T>, CertificateFault> {
        let found = self.fields.get_extension().map_err(|_| CertificateFault::Unusable)?;
        Ok(found.map(|(_is_critical, extension)| extension))
    }
}
