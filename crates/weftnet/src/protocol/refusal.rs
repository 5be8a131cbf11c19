use super::{PREAMBLE, Pattern, Side, VERSION, split_preamble};
use crate::tls::CertificateFault;
use crate::{Error, ErrorKind};

/// The first of 16 reasons, one for each pair of patterns.
const PATTERNS: u8 = 0x80;
/// The first of 16 reasons for the dialler's certificate, and of 16 for the acceptor's.
const DIALLER_CERTIFICATE: u8 = 0x90;
const ACCEPTOR_CERTIFICATE: u8 = 0xa0;

/// Why one end turns the other down. It is a number, so that no peer's text reaches a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The peer speaks this version, which is not this end's.
    Version(u8),
    SecretOnOneEnd,
    WrongSecret,
    NotAdmitted,
    Full,
    Capability,
    NoResources,
    NoSuchConnection,
    Mesh,
    Malformed,
    /// A hello does not match its MAC.
    Altered,
    /// A further rail is on another device than before, or can do less than the others.
    UnfitRail,
    /// The listener's address names a transport to move onto, and the link has not moved there.
    MustMove,
    /// The acceptor has yet to close the rail's last link.
    RailBusy,
    TlsOnOneEnd,
    CertificatesOnOneEnd,
    TlsFailed,
    /// A further rail has reached another listener than the first rail did.
    OtherListener,
    /// That of this side does not verify.
    Certificate(Side, CertificateFault),
    Pattern {
        dialler: Pattern,
        acceptor: Pattern,
    },
}

impl Refusal {
    const PLAIN: [Self; 17] = [
        Self::SecretOnOneEnd,
        Self::WrongSecret,
        Self::NotAdmitted,
        Self::Full,
        Self::Capability,
        Self::NoResources,
        Self::NoSuchConnection,
        Self::Mesh,
        Self::Malformed,
        Self::Altered,
        Self::UnfitRail,
        Self::MustMove,
        Self::RailBusy,
        Self::TlsOnOneEnd,
        Self::CertificatesOnOneEnd,
        Self::TlsFailed,
        Self::OtherListener,
    ];

    pub fn encode(self) -> [u8; 7] {
        let reason = match self {
            Self::Pattern { dialler, acceptor } => PATTERNS + 4 * dialler as u8 + acceptor as u8,
            Self::Certificate(Side::Dialler, fault) => DIALLER_CERTIFICATE + fault as u8,
            Self::Certificate(Side::Acceptor, fault) => ACCEPTOR_CERTIFICATE + fault as u8,
            _ => Self::PLAIN.iter().position(|plain| *plain == self).map_or(1, |index| index as u8 + 2),
        };
        std::array::from_fn(|index| PREAMBLE.get(index).copied().unwrap_or(reason))
    }

    /// `None` if the bytes are not weftnet's.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (version, &[reason, ..]) = split_preamble(bytes)? else { return None };
        let fault =
            CertificateFault::ALL.get(usize::from(reason & 0x0f)).copied().unwrap_or(CertificateFault::Unusable);
        Some(match reason {
            1 => Self::Version(version),
            _ if reason & 0xf0 == PATTERNS => {
                Self::Pattern { dialler: Pattern::from_code(reason >> 2 & 3), acceptor: Pattern::from_code(reason & 3) }
            }
            _ if reason & 0xf0 == DIALLER_CERTIFICATE => Self::Certificate(Side::Dialler, fault),
            _ if reason & 0xf0 == ACCEPTOR_CERTIFICATE => Self::Certificate(Side::Acceptor, fault),
            _ => *Self::PLAIN.get(usize::from(reason).wrapping_sub(2))?,
        })
    }

    /// The error of the end that is refused.
    pub fn error_when_received(self) -> Error {
        if self != Self::NoSuchConnection {
            return self.error();
        }
        Error::refusal(ErrorKind::Reset, "connection reset: the peer was restarted, or has dropped the connection")
    }

    pub fn error(self) -> Error {
        let (kind, cause) = match self {
            Self::Version(theirs) => return Error::refusal(ErrorKind::Protocol, version_mismatch(theirs)),
            Self::Pattern { dialler, acceptor } => {
                return Error::refusal(ErrorKind::Protocol, Pattern::mismatch(dialler, acceptor));
            }
            Self::Certificate(side, fault) => {
                let owner = if side == Side::Dialler { "caller" } else { "listener" };
                return Error::refusal(ErrorKind::Auth, format!("the {owner}'s certificate {fault}"));
            }
            Self::TlsOnOneEnd => (ErrorKind::Auth, "only one end has tls; both must set it"),
            Self::CertificatesOnOneEnd => (ErrorKind::Auth, "one end's tls has certificates, and the other's has none"),
            Self::TlsFailed => (ErrorKind::Auth, "the TLS handshake failed: it was malformed, or altered on its way"),
            Self::SecretOnOneEnd => (ErrorKind::Auth, "only one end has a secret; give both the same"),
            Self::WrongSecret => (ErrorKind::Auth, "the two ends' secrets differ"),
            Self::Altered => (ErrorKind::Auth, "the handshake was altered on its way between the two ends"),
            Self::NotAdmitted => (ErrorKind::Rejected, "the listener did not admit the caller"),
            Self::Full => (ErrorKind::Rejected, "the listener has as many connections as it allows"),
            Self::Capability => {
                (ErrorKind::Capability, "neither end can send to the other: both only send, or both only receive")
            }
            Self::NoResources => {
                (ErrorKind::Rejected, "the listener has no memory or descriptors for another connection")
            }
            Self::NoSuchConnection => (ErrorKind::Rejected, "the rail belongs to no connection of this listener"),
            Self::OtherListener => (
                ErrorKind::InvalidInput,
                "the dialled addresses lead to different listeners, but an array of addresses is the rails of one peer; \
                 connect to each peer by itself, or give an RpcClient several `servers`",
            ),
            Self::UnfitRail => {
                (ErrorKind::Capability, "the rail's device at the listener cannot serve this connection")
            }
            Self::MustMove => (
                ErrorKind::NoProvider,
                "the listener takes only shared memory or the fabric that its address names, so dial it with no provider",
            ),
            Self::RailBusy => (ErrorKind::Rejected, "the listener is still closing the rail's last link"),
            Self::Mesh => (ErrorKind::Rejected, "only one end is a mesh member"),
            Self::Malformed => {
                (ErrorKind::Protocol, "the other end does not speak the weftnet protocol; is it `Protocol::Raw`?")
            }
        };
        Error::refusal(kind, cause)
    }
}

fn version_mismatch(theirs: u8) -> String {
    if theirs == VERSION {
        return format!(
            "the peer speaks weftnet protocol version {VERSION}, yet refused it: the greeting was altered on its way"
        );
    }
    format!(
        "the peer speaks weftnet protocol version {theirs}, and this end version {VERSION}; upgrade both ends to the same release of weftnet"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refusal_survives_encoding() {
        let all = [Pattern::Plain, Pattern::Calls, Pattern::Topics];
        let patterns = all.map(|dialler| all.map(|acceptor| Refusal::Pattern { dialler, acceptor })).concat();
        let certificates = [Side::Dialler, Side::Acceptor]
            .map(|side| CertificateFault::ALL.map(|fault| Refusal::Certificate(side, fault)));
        for refusal in Refusal::PLAIN.into_iter().chain(patterns).chain(certificates.concat()) {
            assert_eq!(Refusal::decode(&refusal.encode()), Some(refusal));
        }
    }
}
