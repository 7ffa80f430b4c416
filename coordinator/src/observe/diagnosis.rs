//! Produces a one-sentence diagnosis of why a job is blocked or slow.

use ringleader_shared::failure::{Failure, Side};
use ringleader_shared::ids::Rank;
use ringleader_shared::report::{Diagnosis, Finding, Health, LinkHealth};

use super::Snapshot;
use super::links::LinkMeasurement;

/// A straggler spends a smaller fraction of its time in calls than the ranks that wait for it. Its fraction
/// must be at least `STRAGGLER_MIN_DIFFERENCE` below their median and at most `STRAGGLER_MAX_RATIO` times it.
/// Only ranks with at least `STRAGGLER_MIN_CALLS` calls in the rate window are compared.
const STRAGGLER_MIN_DIFFERENCE: f64 = 0.2;
const STRAGGLER_MAX_RATIO: f64 = 0.6;
const STRAGGLER_MIN_CALLS: u64 = 4;

impl Snapshot {
    pub fn diagnose_job(&self) -> Diagnosis {
        let make_healthy_diagnosis = || Diagnosis {
            finding: Finding::Healthy,
            culprits: Vec::new(),
            sentence: self.describe_healthy_job(),
        };
        let diagnosis = self
            .diagnose_failure()
            .or_else(|| self.diagnose_rendezvous())
            .or_else(|| self.diagnose_missed_heartbeats())
            .or_else(|| self.diagnose_stall());
        diagnosis
            .or_else(|| self.diagnose_links())
            .or_else(|| self.diagnose_straggler())
            .unwrap_or_else(make_healthy_diagnosis)
    }

    fn describe_healthy_job(&self) -> String {
        match self.find_longest_wait().filter(|(_, wait_duration)| wait_duration.as_secs() >= 10) {
            Some((rank, wait_duration)) => {
                format!(
                    "rank {rank} has waited {} s, but no rank is missing from its call",
                    wait_duration.as_secs()
                )
            }
            None => "nothing is wrong".into(),
        }
    }

    fn diagnose_failure(&self) -> Option<Diagnosis> {
        let (finding, culprits, failure) = match self.view.failure.clone()? {
            Failure::Mismatch(sides) => {
                let sides = self.add_recorded_calls(sides);
                (Finding::Mismatch, find_minority_ranks(&sides), Failure::Mismatch(sides))
            }
            failure @ Failure::Miscounted { from, to, .. } => (Finding::Mismatch, vec![from, to], failure),
            failure => (
                Finding::Failed,
                failure.culprit().map(|identity| identity.rank).into_iter().collect(),
                failure,
            ),
        };
        let wait_reason = self
            .view
            .wait_reason
            .as_ref()
            .map(|wait_reason| format!("; the job {wait_reason}"))
            .unwrap_or_default();
        Some(Diagnosis { finding, culprits, sentence: format!("{failure}{wait_reason}") })
    }

    /// Extends `sides` with the other ranks' failed calls from their flight recorders. The two ranks that
    /// detected the mismatch are not enough to determine which of them differs from the majority.
    fn add_recorded_calls(&self, mut sides: Vec<Side>) -> Vec<Side> {
        let number = sides.iter().map(|side| side.call.number).min();
        for (rank, samples) in self.iter_ranks() {
            let rank = rank.identity.rank;
            let record = samples
                .get_metrics()
                .recent_calls
                .iter()
                .rfind(|record| record.duration.is_none() && Some(record.call.number) == number);
            let is_known = sides.iter().any(|side| side.rank == rank);
            sides.extend(record.filter(|_| !is_known).map(|record| Side {
                rank,
                call: record.call,
                refused: false,
            }));
        }
        sides.sort_by_key(|side| side.rank);
        sides
    }

    fn diagnose_rendezvous(&self) -> Option<Diagnosis> {
        let wait_reason = self.view.wait_reason.as_ref().map(ToString::to_string);
        let wait_reason = wait_reason.or(self.view.epoch.is_none().then(|| "is about to start".into()))?;
        Some(Diagnosis {
            finding: Finding::Gathering,
            culprits: Vec::new(),
            sentence: format!("the job {wait_reason}"),
        })
    }

    fn diagnose_missed_heartbeats(&self) -> Option<Diagnosis> {
        let suspect_ranks: Vec<_> = self
            .view
            .ranks
            .iter()
            .filter(|rank| rank.health == Health::Suspect)
            .map(|rank| &rank.identity)
            .collect();
        let age = self.samples[suspect_ranks.first()?.rank.index()]
            .as_ref()
            .map(|samples| samples.latest.time.elapsed().as_secs())
            // A rank with no connection is suspect immediately, so omit an age of 0 s.
            .filter(|&seconds| seconds > 0)
            .map(|seconds| format!(" for {seconds} s"));
        let sentence = format!(
            "no heartbeat has come from {}{}",
            ringleader_shared::failure::format_list(&suspect_ranks),
            age.unwrap_or_default()
        );
        Some(Diagnosis {
            finding: Finding::Silent,
            culprits: suspect_ranks.iter().map(|identity| identity.rank).collect(),
            sentence,
        })
    }

    fn diagnose_links(&self) -> Option<Diagnosis> {
        let (links, median_capacity) = self.measure_links();
        let filter_by_health =
            |health| links.iter().filter(move |link: &&LinkMeasurement| link.report.health == health);
        let get_capacity = |link: &LinkMeasurement| link.capacity.unwrap_or(0.0);
        let slowest =
            filter_by_health(LinkHealth::Slow).min_by(|a, b| get_capacity(a).total_cmp(&get_capacity(b)));
        let link = slowest
            .or(filter_by_health(LinkHealth::Lossy).max_by(|a, b| a.report.loss.total_cmp(&b.report.loss)))?;
        let loss = format!("loses {:.1}% of its packets", 100.0 * link.report.loss);
        let (finding, description) = match slowest {
            Some(_) => (
                Finding::SlowLink,
                format!(
                    "carries {:.1} MB/s where others carry {:.0}, and {loss}",
                    get_capacity(link) / 1e6,
                    median_capacity / 1e6
                ),
            ),
            None => (Finding::LossyLink, loss),
        };
        let [from, to] = [link.sender, link.report.peer].map(|rank| &self.view.ranks[rank.index()].identity);
        Some(Diagnosis {
            finding,
            culprits: vec![from.rank, to.rank],
            sentence: format!("the link from {from} to {to} {description}"),
        })
    }

    fn diagnose_straggler(&self) -> Option<Diagnosis> {
        let active_ranks = self.iter_ranks().filter(|(rank, samples)| {
            rank.health == Health::Healthy
                && samples.latest.get_call_count()
                    >= samples.older.get_call_count().saturating_add(STRAGGLER_MIN_CALLS)
        });
        let mut call_time_fractions: Vec<_> = active_ranks
            .filter_map(|(rank, samples)| Some((samples.get_call_time_fraction()?, &rank.identity)))
            .collect();
        call_time_fractions.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (&(min_fraction, identity), others) = call_time_fractions.split_first()?;
        let median_fraction = others.get(others.len() / 2)?.0;
        (median_fraction - min_fraction >= STRAGGLER_MIN_DIFFERENCE && min_fraction <= STRAGGLER_MAX_RATIO * median_fraction).then(|| Diagnosis {
            finding: Finding::Straggler,
            culprits: vec![identity.rank],
            sentence: format!(
                "{identity} is habitually late: the others spend {:.0}% of their time in calls, and it {:.0}%",
                100.0 * median_fraction,
                100.0 * min_fraction
            ),
        })
    }
}

/// Returns the ranks whose call differs from the most common call, or all ranks if there is a tie.
fn find_minority_ranks(sides: &[Side]) -> Vec<Rank> {
    let mut rank_counts = std::collections::HashMap::<_, usize>::new();
    sides.iter().for_each(|side| *rank_counts.entry((side.call.pack(), side.refused)).or_default() += 1);
    let max_count = rank_counts.values().copied().max().unwrap_or(0);
    let is_tie = rank_counts.values().filter(|&&size| size == max_count).count() > 1;
    sides
        .iter()
        .filter(|side| is_tie || rank_counts[&(side.call.pack(), side.refused)] < max_count)
        .map(|side| side.rank)
        .collect()
}
