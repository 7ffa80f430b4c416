//! Distinguishes the root cause of a failed job from the secondary failures that it triggers. It does no I/O.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use ringleader::{Failure, WorldSize};

use crate::signals;

/// What the supervisor's decisions need of the coordinator's view of the job.
#[derive(Debug, Clone)]
pub struct JobSummary {
    pub world_size: WorldSize,
    pub has_ended: bool,
    pub failure: Option<Failure>,
    pub member_pids: Vec<u32>,
    /// For each rank, the time at which it died or left, on the coordinator's clock.
    pub disconnect_times: Vec<Option<Duration>>,
}

/// A rank that exited unsuccessfully without being terminated by the supervisor.
pub struct FailedRank {
    pub rank: Option<usize>,
    pub status: ExitStatus,
    pub description: String,
}

/// Returns the root cause and the launcher's exit code. Failures are ordered by the coordinator's disconnect
/// times, because the first rank to exit is often not the first to fail.
pub fn find_root_cause(
    failed_ranks: &[FailedRank],
    job: Option<&JobSummary>,
    remote_failure: Option<&str>,
) -> (String, u8) {
    let job = job.filter(|job| !job.world_size.is_elastic());
    let get_disconnect_time =
        |rank: Option<usize>| job.and_then(|job| *job.disconnect_times.get(rank?)?).unwrap_or(Duration::MAX);
    let first_failed = failed_ranks.iter().min_by_key(|failed_rank| get_disconnect_time(failed_rank.rank));
    let first_disconnect_time = job.and_then(|job| job.disconnect_times.iter().flatten().min().copied());
    // The first failure may have no local exit status: the rank was on another node, or it hung.
    let earlier_failure = job.and_then(|job| job.failure.as_ref()).filter(|failure| {
        let Failure::Died(identity, _) = failure else { return false };
        let death_time = get_disconnect_time(Some(identity.rank.index()));
        // A rank that exits with an error still sends a leave message, and its launcher then terminates that
        // node's other ranks. Their deaths are secondary failures.
        let is_secondary = remote_failure.is_some() && Some(death_time) != first_disconnect_time;
        !is_secondary
            && death_time < get_disconnect_time(first_failed.and_then(|failed_rank| failed_rank.rank))
    });
    let root_cause = match (earlier_failure, first_failed, remote_failure) {
        (Some(failure), ..) => failure.to_string(),
        (None, Some(failed_rank), Some(remote_failure)) => {
            format!("{}; earlier failure: {remote_failure}", failed_rank.description)
        }
        (None, Some(failed_rank), None) => failed_rank.description.clone(),
        (None, None, remote_failure) => remote_failure.unwrap_or_default().into(),
    };
    (root_cause, first_failed.map_or(1, |failed_rank| signals::get_exit_code(failed_rank.status)))
}

pub fn describe_exit_status(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was killed by {}", signals::get_signal_name(signal)),
        None => format!("exited with status {}", signals::get_exit_code(status)),
    }
}

#[cfg(test)]
mod tests {
    use ringleader_shared::failure::{Death, Identity};
    use ringleader_shared::ids::{Rank, Text};

    use super::*;

    fn make_failed_rank(rank: usize, exit_code: i32) -> FailedRank {
        let status = ExitStatus::from_raw(exit_code << 8);
        FailedRank { rank: Some(rank), status, description: format!("exit of {rank}") }
    }

    /// Returns a job of three ranks that disconnected at `seconds`, in which rank 2 was declared dead.
    fn make_job(seconds: [u64; 3]) -> JobSummary {
        let identity = Identity { rank: Rank(2), hostname: Text("host".into()), pid: 9 };
        JobSummary {
            world_size: WorldSize::Fixed(3),
            has_ended: true,
            failure: Some(Failure::Died(identity, Death::ConnectionClosed)),
            member_pids: Vec::new(),
            disconnect_times: seconds.map(|seconds| Some(Duration::from_secs(seconds))).into(),
        }
    }

    #[test]
    fn disconnect_order_overrides_exit_order() {
        let failed_ranks = [make_failed_rank(0, 1), make_failed_rank(1, 7)];
        assert_eq!(find_root_cause(&failed_ranks, None, None), ("exit of 0".into(), 1));
        assert_eq!(find_root_cause(&failed_ranks, Some(&make_job([2, 1, 3])), None), ("exit of 1".into(), 7));
    }

    #[test]
    fn earlier_death_without_exit_status_is_root_cause() {
        let (root_cause, exit_code) =
            find_root_cause(&[make_failed_rank(0, 4)], Some(&make_job([2, 3, 1])), None);
        assert!(root_cause.starts_with("rank 2 (host, pid 9)") && exit_code == 4, "{root_cause}");
    }

    #[test]
    fn death_caused_by_remote_launcher_is_secondary() {
        let job = make_job([3, 1, 2]);
        assert_eq!(find_root_cause(&[], Some(&job), Some("remote")), ("remote".into(), 1));
        assert_eq!(
            find_root_cause(&[make_failed_rank(0, 4)], Some(&job), Some("remote")),
            ("exit of 0; earlier failure: remote".into(), 4)
        );
    }
}
