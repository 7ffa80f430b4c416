//! Uses heartbeats to detect mismatched calls and to identify the ranks missing from a timed-out call.
//!
//! Ranks compare signatures only with the peers from which they receive data. A mismatch between two ranks
//! that are blocked on different peers is detected only here.

use std::collections::BTreeMap;
use std::time::Duration;

use ringleader_shared::failure::{Failure, Side};
use ringleader_shared::ids::{GroupId, Rank};
use ringleader_shared::message::{GroupProgress, TimeoutReport, ToWorker};

use super::context::Context;
use super::membership::EpochMembership;

/// The maximum time that a [`TimeoutProbe`] waits for the requested heartbeats.
const PROBE_TIMEOUT: Duration = Duration::from_millis(300);

/// Fails every group in which a rank is blocked in a call that another rank made with another signature.
pub fn fail_mismatched_groups(membership: &mut EpochMembership, cx: &mut Context) {
    let mut groups: BTreeMap<GroupId, Vec<(Rank, &GroupProgress)>> = BTreeMap::new();
    for (rank, member, _) in membership.iter_connected() {
        for progress in
            member.progress.iter().filter(|progress| progress.blocked.is_some() || progress.refused.is_some())
        {
            groups.entry(progress.group).or_default().push((rank, progress));
        }
    }
    let mismatches: Vec<_> =
        groups.into_iter().filter_map(|(group, ranks)| Some((group, find_mismatch(&ranks)?))).collect();
    for (group, sides) in mismatches {
        membership.fail_group(group, Failure::Mismatch(sides), cx);
    }
}

/// Returns the ranks' calls if they mismatch. Heartbeats differ in age, so only the calls with the lowest
/// blocked sequence number are compared: that comparison remains valid for stale heartbeats.
fn find_mismatch(ranks: &[(Rank, &GroupProgress)]) -> Option<Vec<Side>> {
    let number = ranks.iter().filter_map(|(_, progress)| progress.blocked).map(|call| call.number).min()?;
    let sides: Vec<_> = ranks
        .iter()
        .filter_map(|&(rank, progress)| match (progress.blocked, progress.refused) {
            (Some(call), _) if call.number == number => Some(Side { rank, call, refused: false }),
            (_, Some(call)) if progress.completed < number && number <= call.number => {
                Some(Side { rank, call, refused: true })
            }
            _ => None,
        })
        .collect();
    sides.iter().any(|side| side.refused || side.call != sides[0].call).then_some(sides)
}

/// Identifies the ranks that never entered a timed-out call. It requests new heartbeats, because the call's
/// timeout may be shorter than the heartbeat interval.
pub struct TimeoutProbe {
    report: TimeoutReport,
    start_time: Duration,
}

impl TimeoutProbe {
    pub fn start_probe(mut report: TimeoutReport, membership: &EpochMembership, cx: &mut Context) -> Self {
        report.members.retain(|rank| rank.index() < membership.members.len());
        report.members.iter().for_each(|&rank| membership.send_message(rank, ToWorker::RequestHeartbeat, cx));
        Self { report, start_time: cx.now }
    }

    pub fn get_group(&self) -> GroupId {
        self.report.group
    }

    /// Fails the group once all members have responded or `PROBE_TIMEOUT` has elapsed. Returns whether the
    /// probe is complete.
    pub fn poll_completion(&self, membership: &mut EpochMembership, cx: &mut Context) -> bool {
        let TimeoutReport { group, ref members, call_number, timeout } = self.report;
        let get_member = |rank: Rank| &membership.members[rank.index()];
        let has_pending_response = members
            .iter()
            .filter_map(|&rank| get_member(rank).get_connection())
            .any(|connection| connection.last_message_time <= self.start_time);
        if has_pending_response && cx.now - self.start_time < PROBE_TIMEOUT {
            return false;
        }
        let has_entered = |rank| {
            get_member(rank)
                .progress
                .iter()
                .any(|progress| progress.group == group && progress.entered >= call_number)
        };
        let missing = members
            .iter()
            .filter(|&&rank| !has_entered(rank))
            .map(|&rank| membership.plan.get_identity(rank))
            .collect();
        membership.fail_group(group, Failure::TimedOut { after: timeout, missing }, cx);
        true
    }
}
