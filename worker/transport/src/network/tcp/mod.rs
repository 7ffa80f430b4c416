//! TCP transport, used if UDP is blocked or the user selects it. Each link has its own connection, so one
//! group cannot block another.

mod connections;
mod stream;

pub use connections::TcpConnections;
pub use stream::Stream;
