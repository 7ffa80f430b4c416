//! Parsing and formatting of coordinator addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use crate::ids::ParseError;
use crate::limits::DEFAULT_PORT;

/// `host`, `host:port` or `[v6]:port`, optionally prefixed with `tcp://`. The host is resolved at each use.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// A hostname or an IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl FromStr for Address {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text, DEFAULT_PORT)
    }
}

impl Address {
    /// Parses `text` like `from_str`, but uses `default_port` if `text` has no port.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, ParseError> {
        let make_error =
            || ParseError("expected host, host:port or [v6]:port, with a port up to 65535".into());
        let text = text.strip_prefix("tcp://").unwrap_or(text).trim_end_matches('/');
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') && text.parse::<Ipv6Addr>().is_err() => {
                (host, port.parse().map_err(|_| make_error())?)
            }
            _ => (text, default_port),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.is_empty() || host.contains(|c: char| c == '/' || c.is_whitespace() || c.is_control()) {
            return Err(make_error());
        }
        Ok(Self { host: host.into(), port })
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Returns the local IP addresses that may be reachable from other hosts. Addresses of container and VM
/// bridges, which are often identical on every host, are sorted last.
pub fn get_local_addresses() -> Vec<IpAddr> {
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces
        .retain(|interface| !interface.is_loopback() && !interface.is_link_local() && interface.is_oper_up());
    let is_bridge = |name: &str| {
        ["docker", "br-", "virbr", "cni", "podman"].iter().any(|prefix| name.starts_with(prefix))
    };
    interfaces.sort_by_key(|interface| (is_bridge(&interface.name), interface.ip().is_ipv6()));
    interfaces.iter().map(if_addrs::Interface::ip).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_parses_supported_formats_and_rejects_invalid_ones() {
        for (input, expected) in [
            ("master", "master:29700"),
            ("master:5", "master:5"),
            ("tcp://10.0.0.1:5/", "10.0.0.1:5"),
            ("::1", "[::1]:29700"),
            ("[::1]", "[::1]:29700"),
            ("[fd00::2]:5", "[fd00::2]:5"),
        ] {
            assert_eq!(input.parse::<Address>().unwrap().to_string(), expected);
        }
        for invalid_input in ["", ":5", "master:", "master:70000", "http://master:5", "a b"] {
            assert!(invalid_input.parse::<Address>().is_err(), "{invalid_input}");
        }
    }
}
