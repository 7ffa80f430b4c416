//! The coordinator's `/metrics`.
//!
//! This module renders the text format itself instead of using an exporter, because the counts arrive
//! already bucketed, and because a job's series must be removed when the job ends.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

use ringleader_shared::rank_metrics::{
    BUCKET_COUNT, Labels, MetricFamily, emit_rank_metrics, get_bucket_upper_bound,
};
use ringleader_shared::report::{Finding, Health};

use super::{Snapshot, StatusStore};

const CALL_DURATION_FAMILY: MetricFamily =
    ("call_duration_seconds", "Duration of successful calls, aggregated over all ranks of an epoch.");

/// The rendered sample lines of each metric family.
#[derive(Default)]
struct MetricsText(BTreeMap<MetricFamily, String>);

impl MetricsText {
    fn add_sample(&mut self, family: MetricFamily, suffix: &str, labels: &[Labels<'_>], value: f64) {
        let lines = self.0.entry(family).or_default();
        lines.extend(["ringleader_", family.0, suffix, "{"]);
        for (index, (name, text)) in labels.iter().copied().flatten().enumerate() {
            // Control characters in label values were already escaped by `Text`.
            lines.extend([
                if index == 0 { "" } else { "," },
                name,
                "=\"",
                &text.replace('\\', "\\\\").replace('"', "\\\""),
                "\"",
            ]);
        }
        _ = writeln!(lines, "}} {value}");
    }

    fn add_job(&mut self, job: &Snapshot) {
        let (view, history, diagnosis) = (&job.view, &job.view.history, job.diagnose_job());
        let (name, epoch) = (view.name.to_string(), view.epoch.map_or(0, |epoch| epoch.0));
        let job_labels: Labels = &[("job_name", &name)];
        let mut add_job_sample =
            |family, labels: Labels, value| self.add_sample(family, "", &[job_labels, labels], value);
        add_job_sample(("job_epoch", "The job's current epoch; 0 before its first."), &[], epoch as f64);
        add_job_sample(("job_ranks", "Members of the current epoch."), &[], view.ranks.len() as f64);
        add_job_sample(
            ("job_joiners", "Workers that are waiting to be admitted."),
            &[],
            view.joiner_count as f64,
        );
        add_job_sample(
            ("job_diagnosis", "1 for the finding of the job's current diagnosis."),
            &[("finding", &diagnosis.finding.to_string())],
            1.0,
        );
        for (cause, count) in history.iter_epoch_counts() {
            add_job_sample(
                ("job_epochs_total", "Epochs, by the cause that ended the previous epoch."),
                &[("cause", cause)],
                count as f64,
            );
        }
        let times = [
            (
                ("job_rendezvous_seconds", "The time from the first rank's joining to the first epoch."),
                history.rendezvous_time,
            ),
            (
                ("job_recovery_seconds", "The time from the last failure to the epoch after it."),
                history.recovery_time,
            ),
        ];
        times.into_iter().for_each(|(family, time)| {
            time.into_iter().for_each(|time| add_job_sample(family, &[], time.as_secs_f64()))
        });

        let culprits: std::collections::HashSet<_> =
            diagnosis.culprits.iter().filter(|_| diagnosis.finding != Finding::Healthy).collect();
        for (rank, samples) in
            view.ranks.iter().zip(&job.samples).filter(|(rank, _)| rank.health != Health::Left)
        {
            let identity = &rank.identity;
            // The `pid` label keeps a series from moving to another process when ranks are reassigned.
            let labels: Labels = &[
                ("rank", &identity.rank.to_string()),
                ("host", &identity.hostname.to_string()),
                ("pid", &identity.pid.to_string()),
            ];
            let mut add_rank_sample = |family, extra_labels: Labels, value| {
                self.add_sample(family, "", &[job_labels, labels, extra_labels], value)
            };
            add_rank_sample(
                ("rank_up", "1 if the rank's heartbeats arrive; 0 if it is suspect or dead."),
                &[],
                u8::from(rank.health == Health::Healthy).into(),
            );
            if culprits.contains(&identity.rank) {
                add_rank_sample(
                    ("rank_culprit", "1 for a rank that the job's diagnosis identifies as a culprit."),
                    &[("finding", &diagnosis.finding.to_string())],
                    1.0,
                );
            }
            if let Some(samples) = samples {
                add_rank_sample(
                    ("rank_heartbeat_age_seconds", "Time since the rank's last heartbeat."),
                    &[],
                    samples.latest.time.elapsed().as_secs_f64(),
                );
                emit_rank_metrics(samples.get_metrics(), add_rank_sample);
            }
        }
        self.add_durations(job, &[job_labels[0], ("epoch", &epoch.to_string())]);
    }

    /// Adds the call duration histogram, summed over the ranks to bound the number of series. The sum can
    /// decrease when the membership changes, so `epoch_labels` must include the epoch.
    fn add_durations(&mut self, job: &Snapshot, epoch_labels: Labels<'_>) {
        let mut sums = BTreeMap::<(&str, &str), ([f64; BUCKET_COUNT], f64)>::new();
        for counters in job.iter_ranks().flat_map(|(_, samples)| &samples.get_metrics().counters) {
            let (buckets, seconds) =
                sums.entry((counters.operation.into(), counters.backend.into())).or_default();
            buckets.iter_mut().zip(counters.buckets).for_each(|(sum, count)| *sum += count as f64);
            *seconds += counters.total_time.as_secs_f64();
        }
        for ((operation, backend), (buckets, seconds)) in sums {
            let (labels, mut count): (Labels, _) = (&[("operation", operation), ("backend", backend)], 0.0);
            for (bucket, call_count) in buckets.into_iter().enumerate() {
                count += call_count;
                self.add_sample(
                    CALL_DURATION_FAMILY,
                    "_bucket",
                    &[
                        epoch_labels,
                        labels,
                        &[("le", &get_bucket_upper_bound(bucket).to_string().replace("inf", "+Inf"))],
                    ],
                    count,
                );
            }
            self.add_sample(CALL_DURATION_FAMILY, "_sum", &[epoch_labels, labels], seconds);
            self.add_sample(CALL_DURATION_FAMILY, "_count", &[epoch_labels, labels], count);
        }
    }
}

impl StatusStore {
    /// Renders all metrics in the Prometheus text format.
    #[cfg_attr(
        not(any(feature = "fuzz", feature = "http")),
        expect(dead_code, reason = "only the HTTP endpoint and the fuzzer call it")
    )]
    pub(crate) fn render_metrics(&self) -> String {
        // If an ending job and its successor have the same name, only the successor's series are reported.
        let running = self.get_snapshots().into_iter().filter(|job| !job.view.has_ended);
        let jobs: BTreeMap<_, _> = running.map(|job| (job.view.name.to_string(), job)).collect();
        let mut metrics_text = MetricsText::default();
        metrics_text.add_sample(("jobs", "Jobs that run or wait for ranks."), "", &[], jobs.len() as f64);
        metrics_text.add_sample(
            ("jobs_failed_total", "Jobs that have ended in a failure."),
            "",
            &[],
            self.failed_job_count.load(Relaxed) as f64,
        );
        jobs.values().for_each(|job| metrics_text.add_job(job));

        let mut text = String::new();
        for (family @ (name, help), lines) in metrics_text.0 {
            let kind = if family == CALL_DURATION_FAMILY {
                "histogram"
            } else if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            _ = write!(text, "# HELP ringleader_{name} {help}\n# TYPE ringleader_{name} {kind}\n{lines}");
        }
        text
    }
}
