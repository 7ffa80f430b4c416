//! The workers that are waiting to be admitted to a job.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::failure::{Identity, MAX_LISTED_ITEMS};
use ringleader_shared::ids::{MemberId, Rank};
use ringleader_shared::limits::SUSPECT_TIMEOUT;
use ringleader_shared::plan::Member;

use super::context::SessionId;

/// A worker that has not been assigned a rank yet.
pub struct Joiner {
    pub member: Arc<Member>,
    pub requested_rank: Option<Rank>,
    /// Whether the worker has seen the job running, under this coordinator or an earlier one.
    pub has_observed_running_job: bool,
    pub join_time: Duration,
    pub last_message_time: Duration,
}

/// The joiners in connection order, indexed by member id and requested rank so that a join does not scan
/// all other joiners.
#[derive(Default)]
pub struct PendingJoins {
    joiners: BTreeMap<SessionId, Joiner>,
    by_id: HashMap<MemberId, SessionId>,
    by_rank: HashMap<Rank, SessionId>,
    /// The number of joiners with `has_observed_running_job` set.
    observed_running_job_count: usize,
}

impl PendingJoins {
    pub fn len(&self) -> usize {
        self.joiners.len()
    }

    pub fn has_joiner_from_running_job(&self) -> bool {
        self.observed_running_job_count > 0
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (SessionId, &Joiner)> {
        self.joiners.iter().map(|(&session, joiner)| (session, joiner))
    }

    pub fn insert_joiner(&mut self, session: SessionId, joiner: Joiner) {
        self.by_id.insert(joiner.member.id, session);
        self.by_rank.extend(joiner.requested_rank.map(|rank| (rank, session)));
        self.observed_running_job_count += usize::from(joiner.has_observed_running_job);
        self.joiners.insert(session, joiner);
    }

    pub fn remove_joiner(&mut self, session: SessionId) -> Option<Joiner> {
        let joiner = self.joiners.remove(&session)?;
        self.by_id.remove(&joiner.member.id);
        joiner.requested_rank.and_then(|rank| self.by_rank.remove(&rank));
        self.observed_running_job_count -= usize::from(joiner.has_observed_running_job);
        Some(joiner)
    }

    /// Removes and returns the joiners that satisfy `predicate`.
    pub fn take_matching(&mut self, predicate: impl Fn(&Joiner) -> bool) -> Vec<(SessionId, Joiner)> {
        let sessions: Vec<_> =
            self.iter().filter(|(_, joiner)| predicate(joiner)).map(|(session, _)| session).collect();
        sessions.into_iter().filter_map(|session| Some((session, self.remove_joiner(session)?))).collect()
    }

    pub fn find_session(&self, id: MemberId) -> Option<SessionId> {
        self.by_id.get(&id).copied()
    }

    /// Sets the last message time of `session` to `now`. Returns whether `session` belongs to a joiner.
    pub fn record_heartbeat(&mut self, session: SessionId, now: Duration) -> bool {
        self.joiners.get_mut(&session).map(|joiner| joiner.last_message_time = now).is_some()
    }

    /// Iterates over the joiners that sent a message within `SUSPECT_TIMEOUT`. Only they justify a new epoch.
    pub fn iter_responsive(&self, now: Duration) -> impl Iterator<Item = SessionId> {
        self.iter()
            .filter(move |(_, joiner)| now - joiner.last_message_time < SUSPECT_TIMEOUT)
            .map(|(session, _)| session)
    }

    /// Returns the joiner that requested `rank`.
    pub fn find_requester(&self, rank: Rank) -> Option<Identity> {
        let member = &self.joiners[self.by_rank.get(&rank)?].member;
        Some(Identity { rank, hostname: member.hostname.clone(), pid: member.pid })
    }

    /// Returns up to `MAX_LISTED_ITEMS` ranks below `world_size` that no joiner requested. It is empty
    /// unless every joiner requested a rank.
    pub fn find_unrequested_ranks(&self, world_size: usize) -> Vec<Rank> {
        let ranks = (0..world_size as u32).map(Rank).filter(|_| self.by_rank.len() == self.len());
        ranks.filter(|rank| !self.by_rank.contains_key(rank)).take(MAX_LISTED_ITEMS).collect()
    }
}
