use std::fmt;

/// How a connection is encrypted. Both ends must use the same of the two kinds.
///
/// ```
/// use weftnet::{ConnectionOptions, TlsOptions};
///
/// let by_secret = ConnectionOptions::default().secret("32 random bytes").tls(TlsOptions::from_secret());
/// # let (cert, key, ca) = ("", "", "");
/// let listening = ConnectionOptions::default().tls(TlsOptions::certificates().identity(cert, key));
/// let dialling = ConnectionOptions::default().tls(TlsOptions::certificates().ca(ca));
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct TlsOptions {
    pub(super) uses_certificates: bool,
    pub(super) identity: Option<(Vec<u8>, Vec<u8>)>,
    pub(super) ca: Option<Vec<u8>>,
    pub(super) server_name: Option<String>,
}

impl TlsOptions {
    /// With no certificates. The connection's [`secret`](crate::ConnectionOptions::secret) vouches for the keys.
    pub fn from_secret() -> Self {
        Self::default()
    }

    /// With certificates. A listener needs an [`identity`](Self::identity), and a dialler a [`ca`](Self::ca).
    pub fn certificates() -> Self {
        Self { uses_certificates: true, ..Self::default() }
    }

    /// This end's certificate, followed by any that it is signed through, and its private key. Both are PEM.
    pub fn identity(self, cert: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        Self { uses_certificates: true, identity: Some((cert.into(), key.into())), ..self }
    }

    /// The certificates that vouch for peers, as PEM. A listener that has them demands a certificate of each caller.
    /// An authority's certificate vouches for those that it has signed, and any other certificate only for itself.
    pub fn ca(self, ca: impl Into<Vec<u8>>) -> Self {
        Self { uses_certificates: true, ca: Some(ca.into()), ..self }
    }

    /// The name that the listener's certificate must have. By default it is the host that was dialled.
    /// A URI, such as a SPIFFE id, must be exactly one of the certificate's URI names.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { uses_certificates: true, server_name: Some(name.into()), ..self }
    }

    pub(super) fn server_uri(&self) -> Option<&str> {
        self.server_name.as_deref().filter(|name| name.contains("://") || name.starts_with("urn:"))
    }
}

impl fmt::Debug for TlsOptions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("TlsOptions").field("uses_certificates", &self.uses_certificates).finish_non_exhaustive()
    }
}
