//! The link to a rank on another host. It looks up the peer's addresses and selects a working transport.
//!
//! The writer of each direction selects QUIC or TCP permanently, and the reader polls both until the first
//! bytes arrive, so the two ends need no negotiation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shared::ids::{MemberId, Rank};
use ringleader_shared::plan::{LinkChoice, LinkKind, Plan};

use super::channel::Channel;
use super::event::NetworkEvent;
use super::progress::Network;
use super::{quic, tcp};
use crate::link::{Link, LinkResult};
use ringleader_core::group_state::GroupState;
use ringleader_core::memory::{Source, Target};

/// Delay before TCP is tried in addition to QUIC. QUIC gets the same time again after TCP has connected,
/// so that a busy host does not fall back to the slower transport.
const TCP_FALLBACK_DELAY: Duration = Duration::from_millis(500);

const LOOKUP_RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct RemoteLink {
    network: Arc<Network>,
    plan: Arc<Plan>,
    group_state: Arc<GroupState>,
    peer_rank: Rank,
    channel: Channel,
    /// Time of the last lookup request, while the peer's addresses are unknown.
    last_lookup_at: Option<Instant>,
    links: Option<PeerLinks>,
    /// Whether each direction uses TCP. `None` until its transport is selected.
    writes_tcp: Option<bool>,
    reads_tcp: Option<bool>,
}

struct PeerLinks {
    peer: MemberId,
    quic: Option<quic::Stream>,
    tcp: Option<tcp::Stream>,
    /// When to start the TCP connection. `None` if TCP is disabled or the connection has been requested.
    tcp_connect_at: Option<Instant>,
}

impl RemoteLink {
    pub fn new(
        network: Arc<Network>,
        plan: Arc<Plan>,
        group_state: Arc<GroupState>,
        peer_rank: Rank,
        channel: Channel,
    ) -> Self {
        Self {
            network,
            plan,
            group_state,
            peer_rank,
            channel,
            last_lookup_at: None,
            links: None,
            writes_tcp: None,
            reads_tcp: None,
        }
    }

    /// Advances connection setup. Returns whether to use TCP, or `None` if no transport is usable yet.
    #[cold]
    fn poll_connection(&mut self) -> Option<bool> {
        let (network, now) = (&self.network, Instant::now());
        let Some(member) = self.plan.get_member(self.peer_rank) else {
            if self.last_lookup_at.is_none_or(|last_lookup_at| now - last_lookup_at >= LOOKUP_RETRY_INTERVAL)
            {
                self.last_lookup_at = Some(now);
                network.report_event(NetworkEvent::LookupRequired(self.plan.id, self.peer_rank));
            }
            return None;
        };
        let links = self.links.get_or_insert_with(|| {
            let choices = [network.link_choice, member.link];
            let quic = (!choices.iter().any(|choice| choice.is_tcp()))
                .then(|| quic::Stream::new(network.endpoint.clone(), member.id, self.channel));
            let delay = if quic.is_none() || network.tcp.is_fallback_peer(member.id) {
                Duration::ZERO
            } else {
                TCP_FALLBACK_DELAY
            };
            let tcp_connect_at =
                (quic.is_none() || !choices.contains(&LinkChoice::Quic)).then_some(now + delay);
            PeerLinks { peer: member.id, quic, tcp: None, tcp_connect_at }
        });
        links.tcp = links.tcp.take().or_else(|| network.tcp.take_connection(links.peer, self.channel));
        if links.quic.as_mut().is_some_and(quic::Stream::is_connected) {
            return Some(false);
        }
        if links.tcp_connect_at.take_if(|time| now >= *time).is_some()
            && network.tcp.request_connection(links.peer, self.channel)
        {
            network.report_event(NetworkEvent::TcpConnectionRequired(links.peer, self.channel));
        }
        let has_quic_timed_out = now - links.tcp.as_ref()?.connected_at >= TCP_FALLBACK_DELAY;
        if links.quic.is_some() && has_quic_timed_out && network.tcp.mark_fallback_peer(links.peer) {
            network.fall_back_to_tcp(links.peer);
        }
        (links.quic.is_none() || network.tcp.is_fallback_peer(links.peer)).then_some(true)
    }

    #[inline]
    fn get_link(&mut self, is_tcp: bool) -> Option<&mut dyn Link> {
        let links = self.links.as_mut()?;
        if is_tcp {
            links.tcp.as_mut().map(|stream| stream as _)
        } else {
            links.quic.as_mut().map(|stream| stream as _)
        }
    }

    fn record_link_kind(&self, is_tcp: bool) -> Option<bool> {
        let tcp = self.links.as_ref().and_then(|links| links.tcp.as_ref()).filter(|_| is_tcp);
        self.group_state.record_link(tcp.map_or(LinkKind::Quic, tcp::Stream::get_link_kind));
        Some(is_tcp)
    }
}

impl Link for RemoteLink {
    fn write_bytes(&mut self, header: Source<'_>, body: Source<'_>) -> LinkResult<usize> {
        self.writes_tcp = self
            .writes_tcp
            .or_else(|| self.poll_connection().and_then(|is_tcp| self.record_link_kind(is_tcp)));
        self.writes_tcp
            .and_then(|is_tcp| self.get_link(is_tcp))
            .map_or(Ok(0), |link| link.write_bytes(header, body))
    }

    fn read_bytes(&mut self, target: Target<'_>) -> LinkResult<usize> {
        if let Some(is_tcp) = self.reads_tcp {
            return self.get_link(is_tcp).map_or(Ok(0), |link| link.read_bytes(target));
        }
        self.poll_connection();
        let mut result = Ok(0);
        for is_tcp in [false, true] {
            match self.get_link(is_tcp).map_or(Ok(0), |link| link.read_bytes(target)) {
                Ok(0) => {}
                Ok(read_bytes) => {
                    self.reads_tcp = self.record_link_kind(is_tcp);
                    return Ok(read_bytes);
                }
                Err(error) => result = Err(error),
            }
        }
        // A peer that leaves closes both transports, and the data may be on the one that has not failed.
        if result.is_err() && self.get_link(false).is_some() && self.group_state.has_left(self.peer_rank) {
            return Ok(0);
        }
        result
    }

    fn get_completed_bytes(&mut self) -> u64 {
        self.writes_tcp.and_then(|is_tcp| self.get_link(is_tcp)).map_or(0, |link| link.get_completed_bytes())
    }
}

impl Drop for RemoteLink {
    fn drop(&mut self) {
        self.links.iter().for_each(|links| self.network.tcp.remove_connection(links.peer, self.channel));
    }
}
