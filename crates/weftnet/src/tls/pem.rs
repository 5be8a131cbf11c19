//! Reads certificates and keys, and says which one is wrong. No error shows any of a file, which may hold a key.

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::CertificateFault;
use crate::{Error, ErrorKind, Result};

const CERT: &str = "the `cert` of `TlsOptions::identity`";
const KEY: &str = "the `key` of `TlsOptions::identity`";
const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
/// Sections that hold certificates in a form that is not read.
const OTHER_FORMS: [&str; 3] = ["TRUSTED CERTIFICATE", "X509 CERTIFICATE", "PKCS7"];

pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

fn damaged(option: &str) -> Error {
    invalid(format!("{option} is damaged: a PEM section is cut short, has lost a line break, or is not base64"))
}

fn unreadable(option: &str, wanted: &str, error: &pem::Error) -> Error {
    match error {
        pem::Error::NoItemsFound => {
            invalid(format!("{option} holds no {wanted}: it must be PEM text in ASCII or UTF-8, not DER or a path"))
        }
        _ => damaged(option),
    }
}

fn lines_starting(text: &str, marker: &str) -> usize {
    text.lines().filter(|line| line.starts_with(marker)).count()
}

/// Puts each BEGIN and END at the start of a line, since the parser skips any other section in silence.
///
/// Files that are joined with `cat` have byte order marks in the middle, or no line break between them. YAML indents them.
fn tidied(option: &str, file: &[u8]) -> Result<String> {
    if file.is_empty() {
        return Err(invalid(format!("{option} is empty: check the variable or the file that it comes from")));
    }
    let text = String::from_utf8_lossy(file).replace('\u{feff}', "\n");
    let text = text.replace(&format!("-----{BEGIN}"), &format!("-----\n{BEGIN}"));
    let text = text.split(['\r', '\n']).map(str::trim).collect::<Vec<_>>().join("\n");
    let sections = lines_starting(&text, BEGIN);
    if lines_starting(&text, END) != sections {
        return Err(damaged(option));
    }
    if sections > 0 && text.trim_end_matches(['\0', '\n']).contains('\0') {
        return Err(invalid(format!(
            "a part of {option} is DER or UTF-16: all of it must be PEM text in ASCII or UTF-8"
        )));
    }
    Ok(text)
}

pub fn certificates(option: &str, file: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let text = tidied(option, file)?;
    if let Some(form) = OTHER_FORMS.iter().find(|form| lines_starting(&text, &format!("{BEGIN}{form}-")) > 0) {
        let cure = "`openssl x509` or `openssl pkcs7 -print_certs` makes a CERTIFICATE of it";
        return Err(invalid(format!("{option} has a {form} section, which is not read: {cure}")));
    }
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let some = all.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) });
    some.map_err(|error| unreadable(option, "certificate", &error))
}

fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let text = tidied(KEY, file)?;
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| {
        if text.contains("ENCRYPTED") {
            invalid(format!("{KEY} is encrypted with a passphrase: `openssl pkey` removes that"))
        } else {
            unreadable(KEY, "private key", &error)
        }
    })
}

pub fn identity(cert: &[u8], key: &[u8], provider: &CryptoProvider) -> Result<CertifiedKey> {
    CertifiedKey::from_der(certificates(CERT, cert)?, private_key(key)?, provider).map_err(|error| {
        invalid(match error {
            rustls::Error::InconsistentKeys(_) => format!("{KEY} is not the key of the first certificate in {CERT}"),
            rustls::Error::InvalidCertificate(error) => format!("{CERT} {}", CertificateFault::of(&error)),
            _ => format!(
                "{KEY} cannot be used: it must be plain RSA of 2,048 to 8,192 bits, P-256, P-384, P-521 or Ed25519"
            ),
        })
    })
}
