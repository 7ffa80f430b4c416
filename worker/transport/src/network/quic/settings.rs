//! QUIC settings for cluster networks. quinn's defaults are tuned for 100 Mbit/s internet paths.

use std::sync::Arc;
use std::time::Duration;

use quinn_proto::congestion::CubicConfig;
use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn_proto::{
    AckFrequencyConfig, ClientConfig, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
    VarInt,
};

use ringleader_shared::tls::Credentials;

/// Maximum unacknowledged bytes per connection, and unread bytes per stream. It bounds memory use and,
/// at a high round-trip time, throughput.
const WINDOW_BYTES: u32 = 2 << 20;

/// The largest UDP payload in a 9000-byte jumbo frame.
const MAX_DATAGRAM_BYTES: u16 = 8972;

/// Initial limit on a peer's concurrent streams. The limit is raised as streams are opened.
const INITIAL_STREAM_LIMIT: u32 = 64;

pub struct Settings {
    pub endpoint: Arc<EndpointConfig>,
    pub server: Arc<ServerConfig>,
    pub client: ClientConfig,
}

impl Settings {
    pub fn new(tls: Credentials) -> Self {
        let transport = Arc::new(make_transport_config());
        let expect_message = "the cipher suite is the one that QUIC requires";
        let mut server = ServerConfig::with_crypto(Arc::new(
            QuicServerConfig::try_from(tls.server).expect(expect_message),
        ));
        server.transport_config(transport.clone());
        let mut client =
            ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls.client).expect(expect_message)));
        client.transport_config(transport);
        let mut endpoint = EndpointConfig::default();
        endpoint
            .max_udp_payload_size(MAX_DATAGRAM_BYTES)
            .expect("`MAX_DATAGRAM_BYTES` is a valid QUIC payload size");
        Self { endpoint: Arc::new(endpoint), server: Arc::new(server), client }
    }
}

fn make_transport_config() -> TransportConfig {
    let mut acknowledgements = AckFrequencyConfig::default();
    // Delayed acknowledgements piggyback on data, so small calls need no separate ACK packets.
    acknowledgements.ack_eliciting_threshold(8u32.into()).max_ack_delay(Some(Duration::from_millis(1)));
    let mut mtu = MtuDiscoveryConfig::default();
    mtu.upper_bound(MAX_DATAGRAM_BYTES).minimum_change(8);
    let mut congestion = CubicConfig::default();
    congestion.initial_window(192 << 10);

    let mut transport = TransportConfig::default();
    transport
        // The coordinator and `Endpoint::check_peers` detect unresponsive peers instead.
        .max_idle_timeout(None)
        .initial_rtt(Duration::from_millis(5))
        .max_concurrent_bidi_streams(0u32.into())
        .max_concurrent_uni_streams(INITIAL_STREAM_LIMIT.into())
        .stream_receive_window(WINDOW_BYTES.into())
        // No connection-level limit, so that a group that does not read never blocks another group.
        .receive_window(VarInt::MAX)
        .send_window(WINDOW_BYTES.into())
        .datagram_receive_buffer_size(None)
        .ack_frequency_config(Some(acknowledgements))
        .mtu_discovery_config(Some(mtu))
        .congestion_controller_factory(Arc::new(congestion));
    transport
}
