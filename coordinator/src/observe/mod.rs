//! Cluster observability: rank metrics, job diagnoses, the status report and the Prometheus output.
//!
//! The actors write to the [`StatusStore`], so readers never wait on an actor's mailbox.

mod diagnosis;
mod links;
pub mod metrics;
mod report;
mod waits;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use ringleader_shared::ids::{MemberId, Text};
use ringleader_shared::message::GroupProgress;
use ringleader_shared::rank_metrics::RankMetrics;

use crate::state::{JobKey, JobView, RankView, SessionId};

/// Rates are normally computed over one to two of these windows, and never over less than half of one.
const RATE_WINDOW: Duration = Duration::from_secs(4);

const MAX_EVENTS: usize = 20;
const MAX_FAILED_JOBS: usize = 8;

#[derive(Default)]
pub struct StatusStore {
    /// Written by the coordinator actor when a job changes.
    jobs: DashMap<JobKey, Arc<JobView>>,
    events: DashMap<JobKey, VecDeque<(Instant, String)>>,
    /// Written by each session at every heartbeat.
    members: DashMap<MemberId, MemberSamples>,
    failed_job_count: AtomicU64,
}

/// A member's latest heartbeat, and two earlier samples from which rates are computed.
#[derive(Clone)]
pub struct MemberSamples {
    pub session: SessionId,
    latest: Arc<Sample>,
    older: Arc<Sample>,
    newer: Arc<Sample>,
}

struct Sample {
    time: Instant,
    metrics: RankMetrics,
    groups: Vec<GroupProgress>,
}

impl Sample {
    fn get_call_count(&self) -> u64 {
        self.metrics.counters.iter().map(|counters| counters.get_call_count()).fold(0, u64::saturating_add)
    }

    fn get_call_seconds(&self) -> f64 {
        let times = self
            .metrics
            .counters
            .iter()
            .map(|counters| counters.total_time)
            .chain(self.metrics.waits.iter().map(|wait| wait.duration));
        times.map(|time| time.as_secs_f64()).sum()
    }
}

impl MemberSamples {
    fn get_metrics(&self) -> &RankMetrics {
        &self.latest.metrics
    }

    /// Returns the seconds from `older` to `latest`, or `None` if that is less than half of `RATE_WINDOW`.
    fn get_window_seconds(&self) -> Option<f64> {
        Some(self.latest.time - self.older.time)
            .filter(|&span| span >= RATE_WINDOW / 2)
            .map(|span| span.as_secs_f64())
    }

    fn get_call_time_fraction(&self) -> Option<f64> {
        Some(
            ((self.latest.get_call_seconds() - self.older.get_call_seconds()) / self.get_window_seconds()?)
                .clamp(0.0, 1.0),
        )
    }
}

/// A point-in-time copy of a job's view and its ranks' metrics.
pub struct Snapshot {
    pub key: JobKey,
    pub view: Arc<JobView>,
    /// Indexed by rank; `None` for a rank with no recorded heartbeat.
    pub samples: Vec<Option<MemberSamples>>,
}

impl Snapshot {
    fn iter_ranks(&self) -> impl Iterator<Item = (&RankView, &MemberSamples)> + Clone {
        self.view
            .ranks
            .iter()
            .zip(&self.samples)
            .filter_map(|(rank, samples)| Some((rank, samples.as_ref()?)))
    }
}

impl StatusStore {
    pub fn record_heartbeat(
        &self,
        member: MemberId,
        session: SessionId,
        metrics: RankMetrics,
        groups: Vec<GroupProgress>,
    ) {
        let latest = Arc::new(Sample { time: Instant::now(), metrics, groups });
        let make_initial_samples = || MemberSamples {
            session,
            latest: latest.clone(),
            older: latest.clone(),
            newer: latest.clone(),
        };
        let mut samples = self.members.entry(member).or_insert_with(make_initial_samples);
        if latest.time - samples.newer.time >= RATE_WINDOW {
            samples.older = std::mem::replace(&mut samples.newer, latest.clone());
        }
        (samples.session, samples.latest) = (session, latest);
    }

    /// Stores `view` for job `key`, or removes the job if `view` is `None`. An ended job is kept only if it
    /// failed, up to `MAX_FAILED_JOBS` jobs.
    pub fn update_view(&self, key: JobKey, view: Option<JobView>) {
        let has_failed = view.as_ref().is_some_and(|view| view.has_ended && view.failure.is_some());
        match view {
            Some(view) if has_failed || !view.has_ended => _ = self.jobs.insert(key, Arc::new(view)),
            _ => _ = self.jobs.remove(&key),
        }
        if has_failed {
            self.failed_job_count.fetch_add(1, Relaxed);
            let failed = self.get_views().into_iter().filter(|(_, view)| view.has_ended);
            failed.rev().skip(MAX_FAILED_JOBS).for_each(|(key, _)| _ = self.jobs.remove(&key));
        }
    }

    pub fn record_event(&self, key: JobKey, event: String) {
        let mut events = self.events.entry(key).or_default();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back((Instant::now(), Text::from_description(&event).0));
    }

    /// Removes the samples and events that belong to no stored job view.
    pub fn remove_stale_entries(&self) {
        let views = self.get_views();
        let ranks = views.iter().flat_map(|(_, view)| view.ranks.iter().chain(&view.history.dead_ranks));
        let member_ids: HashSet<_> = ranks.filter_map(|rank| rank.member).collect();
        // Keep recent entries, because a job's view can lag its sessions by one tick.
        self.members
            .retain(|id, samples| member_ids.contains(id) || samples.latest.time.elapsed() < RATE_WINDOW);
        self.events.retain(|key, events| {
            views.binary_search_by_key(key, |entry| entry.0).is_ok()
                || events.back().is_some_and(|event| event.0.elapsed() < RATE_WINDOW)
        });
    }

    fn get_views(&self) -> Vec<(JobKey, Arc<JobView>)> {
        let mut views: Vec<_> = self.jobs.iter().map(|entry| (*entry.key(), entry.value().clone())).collect();
        views.sort_by_key(|&(key, _)| key);
        views
    }

    fn get_samples(&self, rank: &RankView) -> Option<MemberSamples> {
        Some(self.members.get(&rank.member?)?.clone())
    }

    /// Returns a snapshot of each job, oldest job first.
    pub fn get_snapshots(&self) -> Vec<Snapshot> {
        let make_snapshot = |(key, view): (_, Arc<JobView>)| Snapshot {
            key,
            samples: view.ranks.iter().map(|rank| self.get_samples(rank)).collect(),
            view,
        };
        self.get_views().into_iter().map(make_snapshot).collect()
    }
}
