//! Encryption, on rustls: its TLS 1.3 handshake, and the packet keys that it makes for QUIC. No I/O.
#![forbid(unsafe_code)]

mod anonymous;
mod certificate;
mod cipher;
mod config;
mod exchange;
mod failure;
mod masking;
mod options;
mod pem;
mod trust;
mod verification;

pub use certificate::Holder;
pub use cipher::{Cipher, TAG};
pub use config::{Tls, TlsMode};
pub use exchange::{Exchange, Secured};
pub use failure::{CertificateFault, TlsFailure};
pub use options::TlsOptions;
