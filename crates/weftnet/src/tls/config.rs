//! From a user's options to rustls's configurations, for both sides.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, LazyLock};

use rustls::client::Resumption;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use rustls::pki_types::ServerName;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoClientAuth, ResolvesServerCert};
use rustls::sign::SingleCertAndKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig, quic};

use super::anonymous::{AnyRawKey, throwaway_identity};
use super::pem::{self, invalid};
use super::verification::Verification;
use super::{Exchange, TlsOptions};
use crate::{Error, Result};

/// So that a certificate's handshake with another protocol cannot be passed off as this one's.
const ALPN: &[u8] = b"weftnet";

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let fastest_first = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    // Both ends are weftnet, so no other exchange is needed, and a ClientHello is never sent twice.
    let kx_groups = vec![kx_group::X25519MLKEM768];
    CryptoProvider { cipher_suites: fastest_first, kx_groups, ..default_provider() }.into()
});

/// What a greeting says of encryption.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsMode {
    /// A secret vouches for the keys.
    Anonymous,
    Certificates,
}

/// Each side has its configuration, or the reason that these options cannot serve it.
#[derive(Clone)]
pub struct Tls {
    pub mode: TlsMode,
    client: Result<Arc<ClientConfig>>,
    server: Result<Arc<ServerConfig>>,
    /// What it was made from. A renewal keeps the parts that it does not name.
    options: Arc<TlsOptions>,
}

impl Tls {
    pub fn new(options: &TlsOptions) -> Self {
        if !options.uses_certificates {
            return Self::anonymous();
        }
        let (client, server) = with_certificates(options).unwrap_or_else(|error| (Err(error.clone()), Err(error)));
        Self { mode: TlsMode::Certificates, client, server, options: options.clone().into() }
    }

    /// `tls` with these parts in place of its own. Fails if a part cannot be used.
    pub fn renewed(tls: Option<&Self>, parts: TlsOptions) -> Result<Self> {
        let in_use = tls.filter(|tls| tls.mode == TlsMode::Certificates).map(|tls| TlsOptions::clone(&tls.options));
        let in_use = in_use.ok_or_else(|| invalid("certificates can be renewed only where `tls` was given some"))?;
        if parts.identity.is_none() && parts.ca.is_none() {
            return Err(invalid("a renewal needs `TlsOptions::identity`, or `TlsOptions::ca`"));
        }
        let options = TlsOptions {
            uses_certificates: true,
            identity: parts.identity.or(in_use.identity),
            ca: parts.ca.or(in_use.ca),
            server_name: parts.server_name.or(in_use.server_name),
        };
        let (client, server) = with_certificates(&options)?;
        Ok(Self { mode: TlsMode::Certificates, client, server, options: options.into() })
    }

    pub fn anonymous() -> Self {
        static SHARED: LazyLock<Tls> = LazyLock::new(|| {
            let identity = throwaway_identity(&PROVIDER).map_err(unusable);
            Tls {
                mode: TlsMode::Anonymous,
                client: client_config(Arc::new(AnyRawKey(PROVIDER.signature_verification_algorithms)), None),
                server: identity.and_then(|identity| server_config(Arc::new(NoClientAuth), Arc::new(identity))),
                options: Arc::default(),
            }
        });
        SHARED.clone()
    }

    /// `host` is the one that is dialled.
    pub fn dial(&self, host: &str) -> Result<Exchange> {
        let name = match &self.options.server_name {
            // rustls needs some name. Neither of these checks it, and an IP address is not sent.
            _ if self.mode == TlsMode::Anonymous || self.options.server_uri().is_some() => "0.0.0.0",
            Some(name) => name,
            // A zone is no part of an address that a certificate can have.
            None => host.split('%').next().unwrap_or(host),
        };
        let name = ServerName::try_from(name.to_owned()).map_err(|_| {
            invalid(format!("`TlsOptions::server_name` must be a host name, an IP address or a URI, not {name:?}"))
        })?;
        let connection = quic::ClientConnection::new(self.client.clone()?, quic::Version::V1, name, Vec::new());
        Ok(Exchange::new(connection.map_err(unusable)?.into(), self.mode))
    }

    pub fn accept(&self) -> Result<Exchange> {
        let connection = quic::ServerConnection::new(self.server.clone()?, quic::Version::V1, Vec::new());
        Ok(Exchange::new(connection.map_err(unusable)?.into(), self.mode))
    }

    pub fn check_dialling(&self) -> Result<()> {
        self.client.clone().map(drop)
    }

    pub fn check_listening(&self) -> Result<()> {
        self.server.clone().map(drop)
    }
}

// Nothing in it changes once it is made. rustls's trait objects would otherwise cost the public options these traits.
impl UnwindSafe for Tls {}
impl RefUnwindSafe for Tls {}

impl fmt::Debug for Tls {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Tls({:?})", self.mode)
    }
}

fn unusable(error: impl fmt::Display) -> Error {
    invalid(format!("tls cannot be set up: {error}"))
}

type Configs = (Result<Arc<ClientConfig>>, Result<Arc<ServerConfig>>);

fn with_certificates(options: &TlsOptions) -> Result<Configs> {
    let identity = options.identity.as_ref().map(|(cert, key)| pem::identity(cert, key, &PROVIDER)).transpose()?;
    let identity = identity.map(|identity| Arc::new(SingleCertAndKey::from(identity)));
    let (client, callers): (_, Arc<dyn ClientCertVerifier>) = match &options.ca {
        None => (Err(invalid("to dial with certificates, `TlsOptions::ca` is needed")), Arc::new(NoClientAuth)),
        Some(ca) => {
            let trusted = pem::certificates("`TlsOptions::ca`", ca)?;
            let verification =
                Verification::new(&trusted, options.server_uri(), PROVIDER.signature_verification_algorithms)?;
            (client_config(verification.clone(), identity.clone()), verification)
        }
    };
    let identity = identity.ok_or_else(|| invalid("to listen with certificates, it needs `TlsOptions::identity`"));
    Ok((client, identity.and_then(|identity| server_config(callers, identity))))
}

/// No session is resumed from a ticket, so each handshake has fresh keys and checks its certificates.
fn client_config(
    verifier: Arc<dyn ServerCertVerifier>,
    identity: Option<Arc<SingleCertAndKey>>,
) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone()).with_protocol_versions(&[&TLS13]);
    let builder = builder.map_err(unusable)?.dangerous().with_custom_certificate_verifier(verifier);
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(identity),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN.into()];
    config.resumption = Resumption::disabled();
    Ok(config.into())
}

fn server_config(
    verifier: Arc<dyn ClientCertVerifier>,
    identity: Arc<dyn ResolvesServerCert>,
) -> Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone()).with_protocol_versions(&[&TLS13]);
    let mut config = builder.map_err(unusable)?.with_client_cert_verifier(verifier).with_cert_resolver(identity);
    config.alpn_protocols = vec![ALPN.into()];
    config.send_tls13_tickets = 0;
    Ok(config.into())
}
