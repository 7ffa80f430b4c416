//! Detects stalls and deadlocks from the wait-for graph. Each rank measures its own wait duration, so clocks
//! need not be synchronized.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringleader_shared::failure::format_list;
use ringleader_shared::ids::Rank;
use ringleader_shared::rank_metrics::CallWait;
use ringleader_shared::report::{Diagnosis, Finding, Health};

use super::Snapshot;

/// The minimum wait that counts as a stall. Shorter waits are normal, and are comparable to the age
/// difference between heartbeats.
const STALL_THRESHOLD: Duration = Duration::from_secs(2);

/// A call and the ranks that are blocked in it.
struct BlockedCall<'a> {
    wait: &'a CallWait,
    waiters: Vec<Rank>,
    max_duration: Duration,
    /// The ranks that have not entered the call.
    missing: Vec<Rank>,
}

impl BlockedCall<'_> {
    fn describe_wait(&self) -> String {
        let (plural, verb) = if self.waiters.len() == 1 { ("", "has") } else { ("s", "have") };
        let group = if self.wait.group_name.0 == "world" {
            String::new()
        } else {
            format!(" of group {}", self.wait.group_name)
        };
        format!(
            "rank{plural} {} {verb} waited {} s in {}{group}",
            format_list(&self.waiters),
            self.max_duration.as_secs(),
            self.wait.call.name()
        )
    }
}

impl Snapshot {
    fn iter_waits(&self) -> impl Iterator<Item = (Rank, &CallWait)> {
        let live_ranks =
            self.iter_ranks().filter(|(rank, _)| matches!(rank.health, Health::Healthy | Health::Suspect));
        live_ranks.flat_map(|(rank, samples)| {
            samples.get_metrics().waits.iter().map(|wait| (rank.identity.rank, wait))
        })
    }

    /// Returns the rank with the longest current wait, and the wait's duration.
    pub fn find_longest_wait(&self) -> Option<(Rank, Duration)> {
        self.iter_waits().map(|(rank, wait)| (rank, wait.duration)).max_by_key(|&(_, duration)| duration)
    }

    /// Returns the sequence numbers of the last calls that `rank` entered and completed in `wait.group`.
    fn get_progress(&self, rank: Rank, wait: &CallWait) -> (u64, u64) {
        let groups =
            self.samples.get(rank.index()).into_iter().flatten().flat_map(|samples| &samples.latest.groups);
        groups
            .filter(|group_progress| group_progress.group == wait.group)
            .map(|group_progress| (group_progress.entered, group_progress.completed))
            .next()
            .unwrap_or_default()
    }

    /// Returns the calls that have been blocked for at least `STALL_THRESHOLD`, longest first.
    fn find_blocked_calls(&self) -> Vec<BlockedCall<'_>> {
        let mut blocked_calls = BTreeMap::new();
        for (rank, wait) in self.iter_waits().filter(|(_, wait)| wait.duration >= STALL_THRESHOLD) {
            let is_point_to_point = wait.call.number == 0;
            let blocked_call = blocked_calls
                .entry((wait.group, wait.call.number, is_point_to_point.then_some(rank)))
                .or_insert_with(|| {
                    let candidates = wait
                        .ranks
                        .iter_values()
                        .map(Rank)
                        .filter(|&peer_rank| peer_rank != rank && peer_rank.index() < self.samples.len());
                    let missing = candidates
                        .filter(|&peer_rank| {
                            is_point_to_point || self.get_progress(peer_rank, wait).0 < wait.call.number
                        })
                        .collect();
                    BlockedCall { wait, waiters: Vec::new(), max_duration: Duration::ZERO, missing }
                });
            blocked_call.waiters.push(rank);
            blocked_call.max_duration = blocked_call.max_duration.max(wait.duration);
        }
        let mut blocked_calls: Vec<_> = blocked_calls.into_values().collect();
        blocked_calls.sort_by_key(|blocked_call| std::cmp::Reverse(blocked_call.max_duration));
        blocked_calls
    }

    /// Diagnoses a stall caused by the unblocked ranks at the end of a wait chain, or else a wait cycle.
    pub(super) fn diagnose_stall(&self) -> Option<Diagnosis> {
        let blocked_calls = self.find_blocked_calls();
        let call_by_rank: BTreeMap<Rank, &BlockedCall> = blocked_calls
            .iter()
            .flat_map(|call| call.waiters.iter().map(move |&rank| (rank, call)))
            .collect();
        let find_unblocked_ranks = |blocked_call: &BlockedCall| {
            blocked_call
                .missing
                .iter()
                .copied()
                .filter(|rank| !call_by_rank.contains_key(rank))
                .collect::<Vec<_>>()
        };
        if let Some((blocked_call, culprits)) = blocked_calls
            .iter()
            .map(|call| (call, find_unblocked_ranks(call)))
            .find(|(_, ranks)| !ranks.is_empty())
        {
            let identities: Vec<_> =
                culprits.iter().map(|rank| &self.view.ranks[rank.index()].identity).collect();
            let state = match (&culprits[..], self.get_progress(culprits[0], blocked_call.wait).1) {
                ([_], completed @ 1..) if blocked_call.wait.call.number != 0 => {
                    format!("which is alive and last finished #{completed}")
                }
                ([_], _) => "which is alive".into(),
                _ => "which are alive".into(),
            };
            return Some(Diagnosis {
                finding: Finding::Stalled,
                sentence: format!(
                    "{} for {}, {state}",
                    blocked_call.describe_wait(),
                    format_list(&identities)
                ),
                culprits,
            });
        }

        // Every missing rank is itself blocked, so following the wait-for edges can lead to a cycle.
        let (mut path, mut visited) = (Vec::<(&BlockedCall, Rank)>::new(), BTreeSet::new());
        let mut blocked_call = blocked_calls
            .iter()
            .find(|blocked_call| !blocked_call.missing.is_empty())
            .or(blocked_calls.first())?;
        while let Some(&next_rank) = blocked_call.missing.first() {
            path.push((blocked_call, next_rank));
            if !visited.insert(next_rank) {
                let cycle = &path[path.iter().position(|&(_, rank)| rank == next_rank)? + 1..];
                let steps: Vec<_> = cycle
                    .iter()
                    .map(|(blocked_call, rank)| format!("{} for rank {rank}", blocked_call.describe_wait()))
                    .collect();
                let culprits = BTreeSet::from_iter(cycle.iter().map(|&(_, rank)| rank)).into_iter().collect();
                return Some(Diagnosis {
                    finding: Finding::Deadlock,
                    culprits,
                    sentence: format!("deadlock: {}", format_list(&steps)),
                });
            }
            blocked_call = call_by_rank.get(&next_rank)?;
        }
        // All ranks have entered the call, so it is only slow. The link diagnosis covers that case.
        None
    }
}
