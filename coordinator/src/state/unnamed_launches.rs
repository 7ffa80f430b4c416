//! Detects that the joiners of one job come from more than one `ringleader run` without `--job`.
//!
//! Such launches all use the default job name. There are four signs of a second launch: another command,
//! another scheduler job, two launchers on one host, and more nodes than `--nodes`.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use ringleader_shared::ids::HostId;
use ringleader_shared::launch::LaunchConflict;
use ringleader_shared::limits::MAX_RECONNECT_DELAY;
use ringleader_shared::message::{JoinRequest, Refusal};

use super::context::SessionId;

/// A fixed number of nodes start only after this time without a further join, so that every node that was
/// already retrying its connection is counted.
const NODE_DEBOUNCE_INTERVAL: Duration = MAX_RECONNECT_DELAY.saturating_mul(2);

/// After a conflict, the joiners are refused once none has joined for this time. The coordinator may run in
/// one of them, and the launches' remaining nodes must reach it to be refused too.
const REFUSAL_DELAY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct UnnamedLaunches {
    command_hash: Option<u64>,
    scheduler_job_hash: Option<u64>,
    has_fixed_node_count: bool,
    /// The host and the launcher ID of each open session that belongs to an unnamed launch.
    hosts: HashMap<SessionId, HostId>,
    launcher_ids: BTreeMap<(HostId, SessionId), u64>,
    /// The number of open sessions of each launcher. In an elastic job, each rank has a session.
    session_counts: HashMap<u64, usize>,
    last_join_time: Duration,
    /// The first conflict before the job's start, which prevents the start.
    conflict: Option<Refusal>,
}

impl UnnamedLaunches {
    /// Returns the conflict between `join` and the launches that have joined.
    pub fn find_conflict(&self, join: &JoinRequest) -> Option<Refusal> {
        let (launch, host) = (join.unnamed_launch?, join.member.host);
        let mut launchers_on_host =
            self.launcher_ids.range((host, SessionId(0))..=(host, SessionId(u64::MAX)));
        let conflict = if self.command_hash.is_some_and(|hash| hash != launch.command_hash) {
            LaunchConflict::DifferentCommands
        } else if self
            .scheduler_job_hash
            .zip(launch.scheduler_job_hash)
            .is_some_and(|(job, node)| job != node)
        {
            LaunchConflict::DifferentSchedulerJobs
        } else if !launch.allows_shared_host && launchers_on_host.any(|(_, &id)| id != launch.launcher_id) {
            LaunchConflict::SharedHost(join.member.hostname.clone())
        } else if let Some(node_count) = launch.node_count
            && self.session_counts.len() >= node_count
            && !self.session_counts.contains_key(&launch.launcher_id)
        {
            LaunchConflict::TooManyNodes(node_count)
        } else {
            return None;
        };
        Some(Refusal::AmbiguousLaunch(conflict))
    }

    pub fn record_conflict(&mut self, conflict: Refusal) {
        self.conflict.get_or_insert(conflict);
    }

    pub fn has_conflict(&self) -> bool {
        self.conflict.is_some()
    }

    pub fn add_session(&mut self, session: SessionId, join: &JoinRequest, now: Duration) {
        if let Some(launch) = join.unnamed_launch {
            self.command_hash.get_or_insert(launch.command_hash);
            self.scheduler_job_hash = self.scheduler_job_hash.or(launch.scheduler_job_hash);
            self.has_fixed_node_count |= launch.node_count.is_some();
            self.remove_session(session);
            self.hosts.insert(session, join.member.host);
            self.launcher_ids.insert((join.member.host, session), launch.launcher_id);
            *self.session_counts.entry(launch.launcher_id).or_default() += 1;
            self.last_join_time = now;
        }
    }

    pub fn remove_session(&mut self, session: SessionId) {
        if let Some(host) = self.hosts.remove(&session)
            && let Some(launcher_id) = self.launcher_ids.remove(&(host, session))
            && let Entry::Occupied(mut session_count) = self.session_counts.entry(launcher_id)
        {
            *session_count.get_mut() -= 1;
            if *session_count.get() == 0 {
                session_count.remove();
            }
        }
    }

    /// Returns the refusal for all pending joiners, if it is due at `now`.
    pub fn get_due_refusal(&self, now: Duration) -> Option<Refusal> {
        self.conflict.clone().filter(|_| now >= self.last_join_time + REFUSAL_DELAY)
    }

    pub fn allows_start(&self, now: Duration) -> bool {
        !self.has_conflict()
            && (!self.has_fixed_node_count || now >= self.last_join_time + NODE_DEBOUNCE_INTERVAL)
    }
}
