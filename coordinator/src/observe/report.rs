//! Builds the report for `ringleader status` and the status page.

use std::collections::BTreeSet;

use ringleader_shared::frame::encode_message;
use ringleader_shared::ids::Text;
use ringleader_shared::limits::MAX_FRAME_BYTES;
use ringleader_shared::rank_metrics::RankMetrics;
use ringleader_shared::report::{CallReport, EventReport, JobReport, RankReport, Report};

use super::{MemberSamples, Snapshot, StatusStore};
use crate::state::RankView;

/// The encoded size that the jobs of one report share. The rest of a frame is for the names and diagnoses.
const MAX_REPORT_BYTES: usize = MAX_FRAME_BYTES / 2;

/// The ways to shorten a job's report, from the least loss of information to the most.
const REPORT_REDUCTIONS: [fn(&mut JobReport); 4] = [
    |job| job.ranks.iter_mut().for_each(|rank| rank.recent.clear()),
    |job| {
        job.ranks.iter_mut().for_each(|rank| (rank.links, rank.fallbacks, rank.waiting) = Default::default())
    },
    |job| (job.events, job.casualties) = Default::default(),
    |job| {
        (job.ranks, job.ring, job.diagnosis.culprits) = Default::default();
        job.diagnosis.sentence = Text::from_description(&job.diagnosis.sentence).0;
    },
];

/// Shortens the largest reports until all fit. A job that needs at most an equal share stays complete.
fn fit_job_reports(jobs: &mut [JobReport]) {
    let mut sized_jobs: Vec<_> = jobs.iter_mut().map(|job| (encode_message(job).len(), job)).collect();
    sized_jobs.sort_by_key(|&(size, _)| size);
    let mut free_bytes = MAX_REPORT_BYTES;
    for (remaining_count, (mut size, job)) in (1..=sized_jobs.len()).rev().zip(sized_jobs) {
        for reduce_report in REPORT_REDUCTIONS {
            if size > free_bytes / remaining_count {
                reduce_report(job);
                size = encode_message(job).len();
            }
        }
        free_bytes = free_bytes.saturating_sub(size);
    }
}

impl StatusStore {
    pub fn make_report(&self) -> Report {
        let mut jobs: Vec<_> = self.get_snapshots().iter().map(|job| self.make_job_report(job)).collect();
        jobs.sort_by_key(|job| job.ended);
        fit_job_reports(&mut jobs);
        Report { jobs }
    }

    fn make_job_report(&self, job: &Snapshot) -> JobReport {
        let view = &job.view;
        let mut ranks: Vec<_> = view
            .ranks
            .iter()
            .zip(&job.samples)
            .map(|(rank, samples)| make_rank_report(rank, samples.as_ref()))
            .collect();
        job.measure_links().0.into_iter().for_each(|link| ranks[link.sender.index()].links.push(link.report));
        let events = self.events.get(&job.key).map(|events| events.clone()).unwrap_or_default();
        JobReport {
            name: view.name.to_string(),
            world_size: view.world_size.to_string(),
            epoch: view.epoch.map_or(0, |epoch| epoch.0),
            ended: view.has_ended,
            joiners: view.joiner_count,
            diagnosis: job.diagnose_job(),
            ring: view.ring.clone(),
            ranks,
            casualties: view
                .history
                .dead_ranks
                .iter()
                .map(|rank| make_rank_report(rank, self.get_samples(rank).as_ref()))
                .collect(),
            events: events
                .into_iter()
                .map(|(time, text)| EventReport { age: time.elapsed().as_secs_f64(), text })
                .collect(),
        }
    }
}

fn make_rank_report(rank: &RankView, samples: Option<&MemberSamples>) -> RankReport {
    let (empty_metrics, age) =
        (RankMetrics::default(), samples.map(|samples| samples.latest.time.elapsed().as_secs_f64()));
    let metrics = samples.map_or(&empty_metrics, MemberSamples::get_metrics);
    let backends = BTreeSet::from_iter(metrics.counters.iter().map(|counters| counters.backend));
    let blocked_call = metrics.waits.iter().max_by_key(|wait| wait.duration).map(|wait| CallReport {
        group: wait.group_name.to_string(),
        call: wait.call.to_string(),
        duration: Some(wait.duration.as_secs_f64()),
        age: 0.0,
    });
    let recent_calls = metrics.recent_calls.iter().map(|record| CallReport {
        group: record.group_name.to_string(),
        call: record.call.to_string(),
        duration: record.duration.map(|duration| duration.as_secs_f64()),
        age: record.age.as_secs_f64() + age.unwrap_or(0.0),
    });
    RankReport {
        rank: rank.identity.rank,
        host: rank.identity.hostname.to_string(),
        island: rank.island,
        pid: rank.identity.pid,
        health: rank.health,
        heartbeat_age: age,
        backends: backends.into_iter().map(|backend| <&str>::from(backend).into()).collect(),
        fallbacks: metrics.fallback_reasons.iter().map(ToString::to_string).collect(),
        link_kinds: metrics.link_kinds.clone(),
        calls: samples.map_or(0, |samples| samples.latest.get_call_count()),
        bytes: metrics.counters.iter().map(|counters| counters.bytes).fold(0, u64::saturating_add),
        time_in_calls: samples.and_then(MemberSamples::get_call_time_fraction),
        waiting: blocked_call,
        recent: recent_calls.collect(),
        links: Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use ringleader_shared::limits::{MAX_JOBS, MAX_NAME_BYTES};
    use ringleader_shared::report::{Diagnosis, Finding};

    use super::*;

    fn make_job(text_bytes: usize) -> JobReport {
        JobReport {
            name: "\\u{1b}".repeat(MAX_NAME_BYTES.min(text_bytes)),
            world_size: "1".into(),
            epoch: 1,
            ended: false,
            joiners: 0,
            diagnosis: Diagnosis {
                finding: Finding::Failed,
                culprits: Vec::new(),
                sentence: "x".repeat(text_bytes),
            },
            ring: Vec::new(),
            ranks: Vec::new(),
            casualties: Vec::new(),
            events: vec![EventReport { age: 0.0, text: "x".repeat(text_bytes) }],
        }
    }

    #[test]
    fn report_of_many_jobs_fits_in_frame_and_keeps_small_job_complete() {
        let mut jobs = vec![make_job(5000); MAX_JOBS];
        jobs.push(make_job(10));
        fit_job_reports(&mut jobs);
        assert!(encode_message(&jobs).len() < MAX_FRAME_BYTES);
        assert_eq!(jobs[MAX_JOBS], make_job(10));
    }
}
