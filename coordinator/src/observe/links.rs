//! Detects slow and lossy links from their send counters over the rate window.

use ringleader_shared::ids::Rank;
use ringleader_shared::rank_metrics::LinkMetrics;
use ringleader_shared::report::{LinkHealth, LinkReport};

use super::{MemberSamples, Snapshot};

/// The minimum loss rate of a lossy link. Congestion alone causes less loss than this.
const LOSS_RATE_THRESHOLD: f64 = 0.03;
const MIN_SAMPLE_PACKETS: u64 = 300;

/// A link is slow if it is busy for at least this fraction of the time, and its capacity is less than the
/// job's median capacity divided by `SLOW_LINK_FACTOR`.
const SLOW_LINK_MIN_UTILIZATION: f64 = 0.4;
const SLOW_LINK_FACTOR: f64 = 5.0;
const MIN_SAMPLE_BYTES: u64 = 512 << 10;

/// The metrics of one link over the rate window.
pub struct LinkMeasurement {
    pub sender: Rank,
    pub report: LinkReport,
    /// Bytes per second of busy time, or `None` if the link sent less than `MIN_SAMPLE_BYTES`.
    pub capacity: Option<f64>,
    utilization: f64,
}

fn measure_link(sender: Rank, samples: &MemberSamples, current: &LinkMetrics) -> LinkMeasurement {
    let is_same_link = |link: &&LinkMetrics| {
        (link.peer, link.kind) == (current.peer, current.kind) && link.sent_bytes <= current.sent_bytes
    };
    let previous = samples.older.metrics.links.iter().find(is_same_link);
    let get_delta = |get_counter: fn(&LinkMetrics) -> u64| {
        get_counter(current).saturating_sub(previous.map_or(0, get_counter))
    };
    let (packets, bytes, busy_seconds) = (
        get_delta(|link| link.sent_packets),
        get_delta(|link| link.sent_bytes),
        get_delta(|link| link.busy_time.as_micros() as u64) as f64 / 1e6,
    );
    let (window, loss) = (
        samples.get_window_seconds().unwrap_or(f64::INFINITY),
        get_delta(|link| link.lost_packets) as f64 / packets.max(1) as f64,
    );
    let health = if packets >= MIN_SAMPLE_PACKETS && loss >= LOSS_RATE_THRESHOLD && window.is_finite() {
        LinkHealth::Lossy
    } else {
        LinkHealth::Healthy
    };
    let (peer, kind, round_trip_seconds) =
        (current.peer, current.kind, current.round_trip_time.as_secs_f64());
    LinkMeasurement {
        sender,
        report: LinkReport {
            peer,
            kind,
            health,
            round_trip: round_trip_seconds,
            loss,
            bytes_per_second: bytes as f64 / window,
        },
        capacity: (bytes >= MIN_SAMPLE_BYTES).then(|| bytes as f64 / busy_seconds.max(1e-3)),
        utilization: busy_seconds / window,
    }
}

impl Snapshot {
    /// Returns all links in order of sending rank, and their median capacity in bytes per second.
    pub(super) fn measure_links(&self) -> (Vec<LinkMeasurement>, f64) {
        let measure_rank_links = |(rank, samples): (Rank, &MemberSamples)| {
            samples
                .get_metrics()
                .links
                .iter()
                .map(|link| measure_link(rank, samples, link))
                .collect::<Vec<_>>()
        };
        let mut links: Vec<_> = self
            .iter_ranks()
            .map(|(rank, samples)| (rank.identity.rank, samples))
            .flat_map(measure_rank_links)
            .collect();
        links.retain(|link| link.report.peer.index() < self.view.ranks.len());
        let mut capacities: Vec<_> = links.iter().filter_map(|link| link.capacity).collect();
        capacities.sort_by(f64::total_cmp);
        let median_capacity = capacities.get(capacities.len() / 2).copied().unwrap_or(0.0);
        // `Slow` overrides `Lossy`, because a throttled link also drops packets, and heavy loss also reduces
        // throughput.
        for link in links.iter_mut().filter(|link| {
            link.utilization >= SLOW_LINK_MIN_UTILIZATION
                && link.capacity.is_some_and(|capacity| capacity * SLOW_LINK_FACTOR < median_capacity)
        }) {
            link.report.health = LinkHealth::Slow;
        }
        (links, median_capacity)
    }
}
