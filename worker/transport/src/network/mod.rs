//! The links to ranks on other hosts, over QUIC or TCP.

mod channel;
mod event;
mod names;
mod ports;
mod progress;
mod quic;
mod remote;
mod tcp;
pub mod tcp_handshake;

pub use channel::Channel;
pub use event::NetworkEvent;
pub use names::format_certificate_name;
pub use ports::bind_sockets;
pub use progress::{Network, SleepGuard};
pub use remote::RemoteLink;
