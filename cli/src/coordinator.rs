//! `ringleader coordinator`: runs a standalone coordinator until it receives a termination signal.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use ringleader::{Address, Token};
use ringleader_coordinator::{Options, Server};

use crate::output::print_line;
use crate::signals::{self, SignalSet};

const DEFAULT_HTTP_PORT: u16 = 29701;

#[derive(clap::Args)]
pub struct Args {
    /// The address on which to accept worker connections. Without ADDR, binds all interfaces.
    #[arg(long, value_name = "ADDR:PORT", default_value = ":29700", value_parser = parse_listen_address)]
    listen: SocketAddr,
    /// The address on which to serve the status page, /metrics, /healthz and /api/status, unauthenticated.
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:29701", value_parser = parse_http_address)]
    http: SocketAddr,
    /// The heartbeat timeout after which a rank is declared dead, for jobs that do not set their own.
    #[arg(long, value_name = "TIME", env = "RINGLEADER_DEAD_AFTER", value_parser = parse_dead_after)]
    dead_after: Option<OptionalDuration>,
}

/// `None` represents an empty `RINGLEADER_DEAD_AFTER`, which counts as unset.
#[derive(Clone)]
struct OptionalDuration(Option<Duration>);

fn parse_dead_after(text: &str) -> Result<OptionalDuration> {
    let text = Some(text.trim()).filter(|text| !text.is_empty());
    Ok(OptionalDuration(text.map(ringleader::parse_dead_after).transpose()?))
}

fn parse_listen_address(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Ok((Ipv6Addr::UNSPECIFIED, port).into());
    }
    let Address { host, port } = text.parse()?;
    (host.as_str(), port)
        .to_socket_addrs()?
        .next()
        .with_context(|| format!("host {host:?} resolves to no IP address"))
}

/// A bare `PORT` binds loopback, because HTTP is unauthenticated. `:PORT` binds all interfaces.
pub fn parse_http_address(text: &str) -> Result<SocketAddr> {
    match text.parse::<u16>() {
        Ok(port) => Ok(([127, 0, 0, 1], port).into()),
        Err(_) if !text.contains(':') => parse_listen_address(&format!("{text}:{DEFAULT_HTTP_PORT}")),
        Err(_) => parse_listen_address(text),
    }
}

pub fn main(args: &Args) -> Result<u8> {
    let termination_signals = SignalSet::block_signals(&signals::TERMINATION_SIGNALS);
    // Raise the soft descriptor limit to the hard limit: each rank needs one connection.
    let descriptor_limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    if let Err(error) = rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: descriptor_limit.maximum, ..descriptor_limit },
    ) {
        // Not fatal: the limit may suffice, and a connection that exceeds it reports its own error.
        let limit = descriptor_limit.current.unwrap_or(u64::MAX);
        tracing::warn!(
            "cannot raise RLIMIT_NOFILE above {limit}, and each rank needs one descriptor: {error}"
        );
    }

    let dead_after = args.dead_after.as_ref().and_then(|duration| duration.0);
    let server = Server::start_thread(
        &Token::from_env()?,
        &Options {
            listen_address: args.listen,
            http_address: Some(args.http),
            dead_after,
            ..Options::default()
        },
    )?;
    let mut address = Address::from(server.get_address());
    if server.get_address().ip().is_unspecified() {
        // Print an IP address, because the hostname often does not resolve on other hosts.
        address.host = ringleader_shared::address::get_local_addresses()
            .first()
            .map_or("localhost".into(), ToString::to_string);
    }
    print_line(format_args!(
        "Listening on {}. Metrics are at http://{}/metrics.\n\
         Join with this command, or set RINGLEADER_COORDINATOR and RINGLEADER_WORLD_SIZE for a program of your own:\n\n    \
         ringleader worker --coordinator {address} --world-size 2\n\n\
         On a host that does not share this home directory, also set RINGLEADER_TOKEN to what `ringleader token` prints here.",
        server.get_address(),
        server.get_http_address().expect("`Options::http` is set"),
    ))?;
    termination_signals.wait_for_signal();
    Ok(0)
}
