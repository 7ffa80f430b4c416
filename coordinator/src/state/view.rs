//! The read-only views of a job that are published for status reports.

use std::collections::VecDeque;
use std::time::Duration;

use ringleader_shared::failure::{Failure, Identity};
use ringleader_shared::ids::{Epoch, JobName, MemberId, Rank, WorldSize};
use ringleader_shared::message::WaitReason;
use ringleader_shared::report::Health;

const MAX_DEAD_RANKS: usize = 4;

/// The values of the `cause` metric label: the reason why the previous epoch ended.
const EPOCH_CAUSES: [&str; 6] = ["start", "join", "death", "departure", "unreachable", "error"];

/// A point-in-time view of a job.
#[derive(Debug, Clone, PartialEq)]
pub struct JobView {
    pub name: JobName,
    pub world_size: WorldSize,
    /// The current epoch, or `None` if the job has not started.
    pub epoch: Option<Epoch>,
    /// The current epoch's members, indexed by rank.
    pub ranks: Vec<RankView>,
    /// The ranks in ring order.
    pub ring: Vec<Rank>,
    /// The number of workers that are waiting to be admitted.
    pub joiner_count: usize,
    /// The reason why the next epoch cannot start yet.
    pub wait_reason: Option<WaitReason>,
    /// The first epoch failure or group failure in the current epoch.
    pub failure: Option<Failure>,
    pub history: History,
    /// Whether this is the job's final view.
    pub has_ended: bool,
}

/// A point-in-time view of a rank.
#[derive(Debug, Clone, PartialEq)]
pub struct RankView {
    pub identity: Identity,
    /// `None` if the rank has not reconnected after a restart and no other member reported its record.
    pub member: Option<MemberId>,
    /// Equal for ranks that share memory.
    pub island: u32,
    pub health: Health,
    /// The time at which the rank died or left, on the coordinator's clock.
    pub loss_time: Option<Duration>,
}

/// Statistics of a job's epochs since this coordinator started.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct History {
    epoch_counts: [u64; EPOCH_CAUSES.len()],
    /// The time from the first rank's join to the first epoch.
    pub rendezvous_time: Option<Duration>,
    /// The time from the last failure to the following epoch.
    pub recovery_time: Option<Duration>,
    /// The ranks that died most recently, at most `MAX_DEAD_RANKS`.
    pub dead_ranks: VecDeque<RankView>,
}

impl History {
    /// Iterates over `(cause, epoch count)` pairs.
    pub fn iter_epoch_counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        EPOCH_CAUSES.into_iter().zip(self.epoch_counts)
    }

    pub(super) fn record_first_epoch(&mut self, rendezvous_time: Duration) {
        self.count_epoch("start");
        self.rendezvous_time = Some(rendezvous_time);
    }

    /// Records an epoch whose predecessor had `previous_ranks` and ended with `failure`.
    pub(super) fn record_next_epoch(
        &mut self,
        failure: Option<&Failure>,
        recovery_time: Option<Duration>,
        previous_ranks: impl Iterator<Item = RankView>,
    ) {
        self.count_epoch(match failure {
            None => "join",
            Some(Failure::Died(..)) => "death",
            Some(Failure::Left(_)) => "departure",
            Some(Failure::Unreachable { .. } | Failure::LinkBroken { .. }) => "unreachable",
            Some(_) => "error",
        });
        self.recovery_time = recovery_time.or(self.recovery_time);
        self.dead_ranks.extend(previous_ranks.filter(|rank| rank.health == Health::Dead));
        self.dead_ranks.drain(..self.dead_ranks.len().saturating_sub(MAX_DEAD_RANKS));
    }

    fn count_epoch(&mut self, cause: &str) {
        for (label, count) in EPOCH_CAUSES.iter().zip(&mut self.epoch_counts) {
            *count += u64::from(*label == cause);
        }
    }
}
