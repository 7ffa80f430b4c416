//! QUIC transport. A rank has one UDP socket, one connection per peer, and one stream per group, traffic
//! class and direction.

mod connection;
mod endpoint;
mod peers;
mod polling;
mod send_chunk;
mod settings;
mod socket;
mod stream;

pub use endpoint::Endpoint;
pub use socket::Socket;
pub use stream::Stream;
