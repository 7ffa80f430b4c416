//! Epoch reconfiguration: decides when the next epoch starts, its members, and the last valid commit.

use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::ids::{Epoch, EpochId, JobId, Rank, WorldSize};
use ringleader_shared::message::{CommitState, Refusal, WaitReason};
use ringleader_shared::plan::{EpochLayout, Member, Plan, RankPlan};

use super::context::{Context, SessionId};
use super::membership::EpochMembership;
use super::pending_joins::PendingJoins;
use super::placement;

/// A member of the next epoch, before rank assignment.
pub struct Candidate {
    pub session: SessionId,
    pub member: Arc<Member>,
    pub requested_rank: Option<Rank>,
    pub holds_state: bool,
    pub broken_link_count: u32,
}

pub enum EpochDecision {
    /// The next epoch cannot start yet. The reason is set if a worker is blocked on it.
    Wait(Option<WaitReason>),
    Start {
        candidates: Vec<Candidate>,
        committed: u64,
    },
    End,
}

/// Decides whether an elastic job starts a new epoch, waits or ends.
pub fn decide_next_epoch(
    membership: &mut EpochMembership,
    pending_joins: &mut PendingJoins,
    world_size: WorldSize,
    cx: &mut Context,
) -> EpochDecision {
    if !membership.are_all_ready() {
        return EpochDecision::Wait(None);
    }
    // Members that have not reconnected may be in a newer epoch that is unknown to this coordinator.
    if membership.is_awaiting_reconnects(cx.now)
        || membership.get_connected_count() <= membership.get_awaiting_reconnect_count()
    {
        return EpochDecision::Wait(Some(WaitReason::Majority));
    }
    evict_broken_link_endpoints(membership, cx);

    let commit_states: Vec<_> =
        membership.iter_connected().filter_map(|(_, member_state, _)| member_state.commit_state).collect();
    let committed = find_last_commit(&commit_states, membership.committed)
        .unwrap_or(membership.committed.max(membership.plan.committed));
    let holds_state =
        |commit_state: &CommitState| commit_state.holds_state && commit_state.entered >= committed;
    // Before the first commit there is no state to lose.
    let state_is_lost = !commit_states.iter().any(holds_state);
    if state_is_lost && committed > 0 {
        return EpochDecision::End;
    }

    let joiners: Vec<_> =
        pending_joins.iter_responsive(cx.now).take(world_size.max() - commit_states.len()).collect();
    let present = commit_states.len() + joiners.len();
    if present < world_size.min() {
        return EpochDecision::Wait(Some(WaitReason::Ranks {
            present,
            needed: world_size.min(),
            missing: Vec::new(),
        }));
    }
    let survivors = membership.iter_connected().map(|(rank, member_state, connection)| Candidate {
        session: connection.session,
        member: membership
            .plan
            .get_member(rank)
            .expect("a connected member has sent its member record")
            .clone(),
        requested_rank: member_state.requested_rank,
        holds_state: member_state.commit_state.as_ref().is_some_and(holds_state),
        broken_link_count: member_state.broken_link_count,
    });
    let mut candidates: Vec<_> = survivors.chain(admit_joiners(pending_joins, joiners)).collect();
    candidates.iter_mut().for_each(|candidate| candidate.holds_state |= state_is_lost);
    EpochDecision::Start { candidates, committed }
}

/// Returns the last commit that every surviving state holder entered, or `None` if there is no state holder.
/// The result is at least `completed`, a commit that some rank completed and that cannot be rolled back.
fn find_last_commit(commit_states: &[CommitState], completed: u64) -> Option<u64> {
    commit_states
        .iter()
        .filter(|commit_state| commit_state.holds_state)
        .map(|commit_state| commit_state.entered.max(completed))
        .min()
}

/// Evicts one endpoint of each broken link. It prefers a rank that holds no state, then the rank with more
/// broken links, then the higher rank.
fn evict_broken_link_endpoints(membership: &mut EpochMembership, cx: &mut Context) {
    for (a, b, failure) in std::mem::take(&mut membership.broken_links) {
        let get_eviction_priority = |rank: Rank| {
            let member_state = &membership.members[rank.index()];
            member_state
                .get_connection()
                .and(member_state.commit_state)
                .map(|commit_state| (!commit_state.holds_state, member_state.broken_link_count, rank))
        };
        if let (Some(a), Some(b)) = (get_eviction_priority(a), get_eviction_priority(b)) {
            membership.evict_rank(a.max(b).2, Refusal::Dropped(Box::new(failure)), cx);
        }
    }
}

/// Removes the joiners with the given `sessions` from `pending_joins`, and returns them as candidates.
pub fn admit_joiners(
    pending_joins: &mut PendingJoins,
    sessions: Vec<SessionId>,
) -> impl Iterator<Item = Candidate> {
    sessions.into_iter().filter_map(|session| {
        let joiner = pending_joins.remove_joiner(session)?;
        Some(Candidate {
            session,
            member: joiner.member,
            requested_rank: joiner.requested_rank,
            holds_state: false,
            broken_link_count: 0,
        })
    })
}

/// Creates the epoch that follows `previous`, and sends its plan to the members.
pub fn create_next_epoch(
    previous: Option<&EpochMembership>,
    candidates: Vec<Candidate>,
    committed: u64,
    initial_dead_after: Duration,
    cx: &mut Context,
) -> EpochMembership {
    let rank_requests: Vec<_> =
        candidates.iter().map(|candidate| (&*candidate.member, candidate.requested_rank)).collect();
    let by_rank: Vec<_> =
        placement::assign_ranks(&rank_requests).into_iter().map(|index| &candidates[index]).collect();
    let (ring, islands) =
        placement::build_ring(&by_rank.iter().map(|candidate| &*candidate.member).collect::<Vec<_>>());
    let (previous, id) = (previous.map(|membership| &membership.plan), cx.allocate_id());
    let layout = Arc::new(EpochLayout {
        job: previous.map_or(JobId(id), |plan| plan.job),
        epoch: Epoch(previous.map_or(0, |plan| plan.epoch.0).saturating_add(1)),
        id: EpochId(id),
        committed,
        dead_after: previous.map_or(initial_dead_after, |plan| plan.dead_after),
        coordinator_host: by_rank
            .iter()
            .position(|candidate| candidate.member.hosts_coordinator)
            .map(|rank| Rank(rank as u32)),
        ring,
        islands,
        state_holders: by_rank.iter().map(|candidate| candidate.holds_state.into()).collect(),
    });
    let members = (0..).map(Rank).zip(by_rank.iter().map(|candidate| candidate.member.clone())).collect();
    let plan = Arc::new(
        Plan::new(&RankPlan { layout, members }).expect("the layout was built from one member list"),
    );
    let mut membership = EpochMembership::new(plan.clone(), cx.now);
    for (rank, candidate) in plan.iter_ranks().zip(by_rank) {
        membership.connect_member(rank, candidate.session, candidate.requested_rank, cx);
        membership.members[rank.index()].broken_link_count = candidate.broken_link_count;
    }
    membership
}
