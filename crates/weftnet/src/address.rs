use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

/// The longest host name that DNS allows.
const MAX_HOST: usize = 253;

/// A host and port, and optionally the provider to reach them by: `tcp`, `verbs`, `shm` for shared memory, or a
/// connectionless one such as `efa`.
///
/// ```
/// let address: weftnet::Address = " VERBS://[::1]:9000 ".parse()?;
/// assert_eq!((address.host(), address.port(), address.provider()), ("::1", 9000, Some("verbs")));
/// # Ok::<(), weftnet::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    host: String,
    port: u16,
    provider: Option<String>,
}

impl Address {
    /// An address from its parts. The host is a name or an IP address.
    pub fn new(host: &str, port: u16, provider: Option<&str>) -> Result<Self> {
        Ok(Self { host: parse_host(host)?, port, provider: provider.map(parse_provider).transpose()? })
    }

    pub(crate) fn of_socket(socket: SocketAddr, provider: &str) -> Self {
        Self { host: host_of(socket), port: socket.port(), provider: Some(provider.into()) }
    }

    /// The host name or IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The provider, if the address names one.
    pub fn provider(&self) -> Option<&str> {
        self.provider.as_deref()
    }

    pub(crate) fn with_host(&self, host: &str) -> Self {
        Self { host: host.into(), ..self.clone() }
    }

    pub(crate) fn with_provider(self, provider: &str) -> Self {
        Self { provider: Some(provider.into()), ..self }
    }

    pub(crate) fn or_provider(mut self, provider: &str) -> Self {
        self.provider.get_or_insert_with(|| provider.into());
        self
    }

    pub(crate) fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// Whether [`Self::resolve`] needs no lookup.
    pub(crate) fn is_ip(&self) -> bool {
        self.host.contains(':') || self.host.parse::<Ipv4Addr>().is_ok()
    }

    /// For an address whose host is an IP address, as a link's are.
    pub(crate) fn socket(&self) -> Result<SocketAddr> {
        self.resolve()?.pop().ok_or_else(|| Error::new(ErrorKind::NotFound, "the host has no address"))
    }

    /// Every IP address of the host. This blocks while a name is looked up.
    pub(crate) fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        found
            .map(Vec::from_iter)
            .map_err(|error| Error::new(ErrorKind::NotFound, error.to_string()).with_source(error).at(self))
    }
}

pub(crate) fn host_of(socket: SocketAddr) -> String {
    match socket {
        SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
        _ => socket.ip().to_canonical().to_string(),
    }
}

/// Quotes what the caller typed, escaped and cut short, so that it is safe to print.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(80).collect::<String>())
}

fn invalid(what: &str, text: &str, why: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("invalid {what} {}: {why}", quoted(text)))
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn parse_host(text: &str) -> Result<String> {
    let host = text.trim();
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let is_ipv6 = match host.split_once('%') {
        Some((ip, zone)) => ip.parse::<Ipv6Addr>().is_ok() && is_name(zone),
        None => host.parse::<Ipv6Addr>().is_ok(),
    };
    if host.len() <= MAX_HOST && (is_ipv6 || is_name(host)) {
        return Ok(host.into());
    }
    Err(invalid("host", text, "expected a host name or an IP address; 0.0.0.0 or :: listens on every interface"))
}

pub(crate) fn parse_provider(text: &str) -> Result<String> {
    let name = text.trim();
    if name.len() <= 64 && name.split(';').all(is_name) {
        return Ok(name.to_ascii_lowercase());
    }
    Err(invalid("provider", text, "expected a name such as auto, tcp, verbs, shm or efa"))
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains(',') {
            return Err(invalid("address", text, "give each address of a list separately, with no comma"));
        }
        let (provider, rest) = text.trim().split_once("://").map_or((None, text.trim()), |(a, b)| (Some(a), b));
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let split = rest.rsplit_once(':').filter(|(_, port)| !port.is_empty() && !port.ends_with(']'));
        let is_shm = provider.is_some_and(|provider| provider.eq_ignore_ascii_case("shm"));
        let expected =
            if is_shm { "expected shm://host:port, where the ends meet over tcp" } else { "expected host:port" };
        let (host, port) = split.ok_or_else(|| invalid("address", text, expected))?;
        if host.contains('/') {
            return Err(invalid("address", text, "a provider is followed by ://, as in tcp://host:9000"));
        }
        if host.contains(':') && !host.starts_with('[') {
            return Err(invalid("address", text, "an IPv6 host needs brackets, as in [::1]:9000"));
        }
        let port = port.trim();
        if !port.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(invalid("address", text, "the port is not a number"));
        }
        let too_large = |_| Error::new(ErrorKind::OutOfRange, format!("the port of {} is over 65535", quoted(text)));
        Self::new(host, port.parse().map_err(too_large)?, provider)
            .map_err(|error| invalid("address", text, error.cause()))
    }
}

/// Text, an [`Address`], a [`SocketAddr`] or `(host, port)`, or an array, slice or `Vec` of them. Several are the rails of
/// one connection.
pub trait ToAddresses {
    /// The addresses, in order.
    fn to_addresses(&self) -> Result<Vec<Address>>;
}

impl ToAddresses for Address {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        Ok(vec![self.clone()])
    }
}

impl ToAddresses for str {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        Ok(vec![self.parse()?])
    }
}

impl ToAddresses for String {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        self.as_str().to_addresses()
    }
}

impl ToAddresses for SocketAddr {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        self.to_string().to_addresses()
    }
}

/// The host is a name or an IP address, as text or not.
impl<Host: fmt::Display> ToAddresses for (Host, u16) {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        Ok(vec![Address::new(&self.0.to_string(), self.1, None)?])
    }
}

impl<T: ToAddresses> ToAddresses for Vec<T> {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        self[..].to_addresses()
    }
}

impl<T: ToAddresses> ToAddresses for [T] {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        Ok(self.iter().map(T::to_addresses).collect::<Result<Vec<_>>>()?.concat())
    }
}

impl<T: ToAddresses, const N: usize> ToAddresses for [T; N] {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        self[..].to_addresses()
    }
}

impl<T: ToAddresses + ?Sized> ToAddresses for &T {
    fn to_addresses(&self) -> Result<Vec<Address>> {
        T::to_addresses(self)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(provider) = &self.provider {
            write!(out, "{provider}://")?;
        }
        out.write_str(&self.authority())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_as_people_type_them() {
        for (text, expected) in [
            ("127.0.0.1:9000", "127.0.0.1:9000"),
            ("  TCP://Node-7.example:80/\n", "tcp://Node-7.example:80"),
            ("[::1]:0", "[::1]:0"),
            ("verbs://[fe80::1%ib0]:65535", "verbs://[fe80::1%ib0]:65535"),
            ("UDP;ofi_rxd://host:1", "udp;ofi_rxd://host:1"),
            ("localhost : 9000", "localhost:9000"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn takes_pairs_and_vectors() {
        let text = |addresses: &dyn ToAddresses| {
            addresses.to_addresses().unwrap().iter().map(Address::to_string).collect::<Vec<_>>()
        };
        assert_eq!(text(&("::1", 80)), ["[::1]:80"]);
        assert_eq!(text(&vec![(Ipv4Addr::LOCALHOST, 1), (Ipv4Addr::UNSPECIFIED, 2)]), ["127.0.0.1:1", "0.0.0.0:2"]);
        assert_eq!(text(&vec![String::from("tcp://a:1")]), ["tcp://a:1"]);
        assert_eq!(("a:1", 2).to_addresses().unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, kind, words) in [
            ("localhost", ErrorKind::InvalidInput, "expected host:port"),
            ("[::1]", ErrorKind::InvalidInput, "expected host:port"),
            ("::1:9000", ErrorKind::InvalidInput, "needs brackets"),
            ("a:1,b:2", ErrorKind::InvalidInput, "each address of a list separately"),
            ("tcp://a:1, tcp://b:2", ErrorKind::InvalidInput, "each address of a list separately"),
            ("tcp:/host:1", ErrorKind::InvalidInput, "followed by ://"),
            (":9000", ErrorKind::InvalidInput, "0.0.0.0"),
            ("host:http", ErrorKind::InvalidInput, "not a number"),
            ("host:65536", ErrorKind::OutOfRange, "over 65535"),
            ("shm:///tmp/name", ErrorKind::InvalidInput, "shm://host:port"),
            ("://host:1", ErrorKind::InvalidInput, "provider"),
            ("a\u{1b}[2J\0:1", ErrorKind::InvalidInput, "a\\u{1b}[2J\\0"),
        ] {
            let error = text.parse::<Address>().unwrap_err();
            assert_eq!(error.kind(), kind, "{text}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
