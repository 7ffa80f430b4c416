//! The membership of one epoch: connection states, failures and readiness for the next epoch.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::failure::{Death, Failure, MAX_LISTED_ITEMS};
use ringleader_shared::ids::{GroupId, Rank, Text};
use ringleader_shared::limits::{LARGE_JOB_HEARTBEAT_INTERVAL, RECONNECT_GRACE_PERIOD, SUSPECT_TIMEOUT};
use ringleader_shared::message::{
    CommitState, EpochMessage, GroupProgress, Heartbeat, LeaveMessage, MembershipEvent, Refusal, ToWorker,
};
use ringleader_shared::plan::Plan;

use ringleader_shared::report::Health;

use super::context::{Context, SessionId};
use super::group_events::GroupEvents;
use super::view::RankView;

/// Further broken links are ignored in this epoch, and are reported again in the next one.
const MAX_BROKEN_LINKS: usize = 4096;

/// The time that a rank has to re-establish its links after it resumes sending heartbeats, before those
/// links are considered broken.
const LINK_RECOVERY_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The coordinator's state for one rank in the epoch.
pub struct MemberState {
    pub connection_state: ConnectionState,
    /// The time at which the rank died or left.
    pub loss_time: Option<Duration>,
    /// The rank specified in the member's join request.
    pub requested_rank: Option<Rank>,
    /// The number of broken links that had this member as an endpoint.
    pub broken_link_count: u32,
    /// Set once the rank is ready for the next epoch.
    pub commit_state: Option<CommitState>,
    /// The per-group progress from the latest heartbeat.
    pub progress: Vec<GroupProgress>,
    /// The sequence number of the first deferred event that has not been sent to this rank.
    deferred_event_cursor: u64,
}

pub enum ConnectionState {
    /// The member has not connected to this coordinator since the restart.
    AwaitingReconnect,
    Connected(Connection),
    Dead,
    Left(LeaveMessage),
}

pub struct Connection {
    pub session: SessionId,
    pub last_message_time: Duration,
    /// The time since the last message, accumulated only while another member is responsive. Suspending the
    /// whole job, for example with Ctrl-Z, therefore evicts no rank.
    unresponsive_time: Duration,
    responsive_since: Duration,
}

impl MemberState {
    pub fn get_connection(&self) -> Option<&Connection> {
        if let ConnectionState::Connected(connection) = &self.connection_state {
            Some(connection)
        } else {
            None
        }
    }

    pub fn get_health(&self, now: Duration) -> Health {
        match &self.connection_state {
            ConnectionState::Connected(connection)
                if now - connection.last_message_time < SUSPECT_TIMEOUT =>
            {
                Health::Healthy
            }
            ConnectionState::Connected(_) | ConnectionState::AwaitingReconnect => Health::Suspect,
            ConnectionState::Dead => Health::Dead,
            ConnectionState::Left(_) => Health::Left,
        }
    }
}

/// Returns the groups that the latest heartbeat of some connected member lists.
pub fn collect_open_groups(members: &[MemberState]) -> HashSet<GroupId> {
    let connected_members = members.iter().filter(|member| member.get_connection().is_some());
    connected_members.flat_map(|member| &member.progress).map(|progress| progress.group).collect()
}

pub struct EpochMembership {
    pub plan: Arc<Plan>,
    pub members: Vec<MemberState>,
    rank_by_session: HashMap<SessionId, Rank>,
    awaiting_reconnect_count: usize,
    /// The number of connected members that are ready for the next epoch.
    ready_count: usize,
    pub group_events: GroupEvents,
    /// The deadline for members to reconnect, if the epoch was started by an earlier coordinator.
    pub reconnect_deadline: Option<Duration>,
    /// The first cause of the epoch's failure.
    pub failure: Option<Failure>,
    /// The time and cause of the first epoch failure or group failure.
    pub first_failure: Option<(Duration, Failure)>,
    /// The pairs of ranks that cannot reach each other.
    pub broken_links: Vec<(Rank, Rank, Failure)>,
    /// The time at which the first member died or left.
    pub first_loss_time: Option<Duration>,
    /// The number of the last commit that some member is known to have completed.
    pub committed: u64,
    last_tick_time: Duration,
}

impl EpochMembership {
    /// Creates a membership in which every member is `AwaitingReconnect` until `connect_member` is called.
    pub fn new(plan: Arc<Plan>, now: Duration) -> Self {
        let make_member_state = |_| MemberState {
            connection_state: ConnectionState::AwaitingReconnect,
            loss_time: None,
            requested_rank: None,
            broken_link_count: 0,
            commit_state: None,
            progress: Vec::new(),
            deferred_event_cursor: 0,
        };
        Self {
            first_failure: None,
            members: plan.iter_ranks().map(make_member_state).collect(),
            rank_by_session: HashMap::new(),
            awaiting_reconnect_count: plan.get_world_size(),
            ready_count: 0,
            group_events: GroupEvents::default(),
            reconnect_deadline: None,
            failure: None,
            broken_links: Vec::new(),
            first_loss_time: None,
            committed: 0,
            last_tick_time: now,
            plan,
        }
    }

    /// Creates the membership of an epoch whose `plan` was reported by a reconnecting member.
    pub fn from_restored_plan(plan: Arc<Plan>, now: Duration) -> Self {
        Self {
            reconnect_deadline: Some(now.saturating_add(plan.dead_after.max(RECONNECT_GRACE_PERIOD))),
            ..Self::new(plan, now)
        }
    }

    pub fn iter_connected(&self) -> impl Iterator<Item = (Rank, &MemberState, &Connection)> {
        self.plan
            .iter_ranks()
            .zip(&self.members)
            .filter_map(|(rank, member)| Some((rank, member, member.get_connection()?)))
    }

    pub fn iter_rank_views(&self, now: Duration) -> impl Iterator<Item = RankView> {
        self.plan.iter_ranks().zip(&self.members).map(move |(rank, member_state)| RankView {
            identity: self.plan.get_identity(rank),
            member: self.plan.get_member(rank).map(|member| member.id),
            island: self.plan.get_shared_memory_domain(rank),
            health: member_state.get_health(now),
            loss_time: member_state.loss_time,
        })
    }

    pub fn get_connected_count(&self) -> usize {
        self.rank_by_session.len()
    }

    pub fn get_awaiting_reconnect_count(&self) -> usize {
        self.awaiting_reconnect_count
    }

    pub fn get_ready_count(&self) -> usize {
        self.ready_count
    }

    pub fn are_all_ready(&self) -> bool {
        self.ready_count == self.get_connected_count()
    }

    /// Returns up to `MAX_LISTED_ITEMS` members that are not ready, or `None` if none or all are ready.
    pub fn find_stragglers(&self) -> Option<Vec<Rank>> {
        let stragglers = self
            .iter_connected()
            .filter(|(_, member, _)| member.commit_state.is_none())
            .map(|(rank, ..)| rank);
        (self.ready_count > 0 && !self.are_all_ready()).then(|| stragglers.take(MAX_LISTED_ITEMS).collect())
    }

    /// Whether some member has not reconnected and the reconnect deadline is later than `now`.
    pub fn is_awaiting_reconnects(&self, now: Duration) -> bool {
        self.awaiting_reconnect_count > 0 && self.reconnect_deadline.is_some_and(|deadline| now < deadline)
    }

    pub fn find_rank(&self, session: SessionId) -> Option<Rank> {
        self.rank_by_session.get(&session).copied()
    }

    /// Sends `message` to `rank`. It does nothing if `rank` is not connected.
    pub fn send_message(&self, rank: Rank, message: ToWorker, cx: &mut Context) {
        if let Some(connection) = self.members.get(rank.index()).and_then(MemberState::get_connection) {
            cx.send_message(connection.session, message);
        }
    }

    pub fn broadcast_message(&self, message: &ToWorker, cx: &mut Context) {
        self.iter_connected()
            .for_each(|(_, _, connection)| cx.send_message(connection.session, message.clone()));
    }

    /// Associates `session` with `rank`, and sends it the epoch's plan and the events that it missed.
    pub fn connect_member(
        &mut self,
        rank: Rank,
        session: SessionId,
        requested_rank: Option<Rank>,
        cx: &mut Context,
    ) {
        if !self.is_member(rank) {
            return cx.refuse_session(session, Refusal::Evicted);
        }
        let connection = Connection {
            session,
            last_message_time: cx.now,
            unresponsive_time: Duration::ZERO,
            responsive_since: cx.now,
        };
        if let Some(old_session) = self.set_connection_state(rank, ConnectionState::Connected(connection)) {
            cx.close_session(old_session);
        }
        self.rank_by_session.insert(session, rank);
        self.members[rank.index()].requested_rank = requested_rank;
        cx.send_message(session, ToWorker::Epoch(self.plan.make_rank_plan(rank)));
        let mut missed_events: Vec<_> =
            self.failure.iter().cloned().map(MembershipEvent::EpochFailed).collect();
        missed_events.extend(self.group_events.iter_failures());
        self.members[rank.index()].deferred_event_cursor = 0;
        if self.first_loss_time.is_some() && self.plan.is_small() {
            missed_events.extend(self.members.iter().filter_map(|member| match &member.connection_state {
                ConnectionState::Left(leave_message) => Some(MembershipEvent::Left(leave_message.clone())),
                _ => None,
            }));
        }
        missed_events.into_iter().for_each(|event| cx.send_message(session, self.make_epoch_message(event)));
    }

    /// Records that a message from `rank` arrived at `now`.
    pub fn record_heartbeat(&mut self, rank: Rank, now: Duration) {
        if let ConnectionState::Connected(connection) = &mut self.members[rank.index()].connection_state {
            if now - connection.last_message_time >= SUSPECT_TIMEOUT {
                connection.responsive_since = now;
            }
            (connection.last_message_time, connection.unresponsive_time) = (now, Duration::ZERO);
        }
    }

    pub fn handle_heartbeat(&mut self, rank: Rank, heartbeat: Heartbeat, cx: &mut Context) {
        let member = &mut self.members[rank.index()];
        member.progress = heartbeat.groups;
        if heartbeat.is_waiting {
            for event in self.group_events.read_deferred(&mut member.deferred_event_cursor) {
                self.send_message(rank, self.make_epoch_message(event.clone()), cx);
            }
        }
    }

    /// Sends the member record of `rank` to `recipient`.
    pub fn send_member_info(&self, rank: Rank, recipient: Rank, cx: &mut Context) {
        if let Some(member) = self.plan.get_member(rank) {
            self.send_message(recipient, ToWorker::Member(self.plan.id, rank, member.clone()), cx);
        }
    }

    /// Broadcasts `event` in a small job. A large job defers it and sends it only to blocked ranks, because
    /// broadcasting every rank's leave at the end of the job would take O(ranks²) messages.
    fn broadcast_or_defer_event(&mut self, event: MembershipEvent, cx: &mut Context) {
        if self.plan.is_small() {
            self.broadcast_message(&self.make_epoch_message(event), cx)
        } else {
            self.group_events.defer_event(event, cx.now)
        }
    }

    /// Evicts the members that exceeded the heartbeat timeout, and fails the epoch if a member missed the
    /// reconnect deadline.
    pub fn handle_tick(&mut self, cx: &mut Context) {
        let elapsed = cx.now - std::mem::replace(&mut self.last_tick_time, cx.now);
        if !self.is_awaiting_reconnects(cx.now) {
            self.group_events.remove_expired(cx.now, || collect_open_groups(&self.members));
        }
        let is_any_member_responsive = self
            .iter_connected()
            .any(|(_, _, connection)| cx.now - connection.last_message_time < LARGE_JOB_HEARTBEAT_INTERVAL);
        let is_reconnect_timed_out = self.failure.is_none() && !self.is_awaiting_reconnects(cx.now);
        for rank in self.plan.iter_ranks() {
            match &mut self.members[rank.index()].connection_state {
                ConnectionState::Connected(connection) if is_any_member_responsive => {
                    connection.unresponsive_time += elapsed;
                    if connection.unresponsive_time >= self.plan.dead_after {
                        self.handle_death(rank, Death::Silent(self.plan.dead_after), cx);
                    }
                }
                // The rank remains a member until the next epoch, which may need it for a majority.
                ConnectionState::AwaitingReconnect if is_reconnect_timed_out => {
                    self.fail_epoch(Failure::Died(self.plan.get_identity(rank), Death::Absent), cx);
                }
                _ => {}
            }
        }
    }

    /// Applies `event` from a member, and propagates it unless it is already known.
    pub fn apply_event(&mut self, event: MembershipEvent, cx: &mut Context) {
        match event {
            // A heartbeat timeout reported by an earlier coordinator does not evict a connected member.
            MembershipEvent::EpochFailed(Failure::Died(identity, death))
                if death.is_certain()
                    || (death != Death::Absent && self.is_awaiting_reconnect(identity.rank)) =>
            {
                self.handle_death(identity.rank, death.clone(), cx);
                // Fail the epoch even if that rank has since left, because the sender has aborted the epoch.
                self.fail_epoch(Failure::Died(identity, death), cx);
            }
            MembershipEvent::EpochFailed(failure) => self.fail_epoch(failure, cx),
            MembershipEvent::GroupFailed(group, failure) => self.fail_group(group, failure, cx),
            MembershipEvent::GroupClosed(..) => self.broadcast_or_defer_event(event, cx),
            MembershipEvent::Left(leave_message) if self.is_member(leave_message.rank) => {
                self.record_commit(leave_message.committed, cx);
                if let Some(session) = self.remove_member(
                    leave_message.rank,
                    ConnectionState::Left(leave_message.clone()),
                    cx.now,
                ) {
                    cx.close_session(session);
                }
                self.broadcast_or_defer_event(MembershipEvent::Left(leave_message), cx);
            }
            MembershipEvent::Left(_) => {}
        }
    }

    pub fn handle_death(&mut self, rank: Rank, death: Death, cx: &mut Context) {
        if !self.is_member(rank) {
            return;
        }
        // Every death is propagated, even in a failed epoch, because a restarted coordinator needs to know
        // which ranks have exited. The message also goes to `rank`, which may only be suspended.
        self.broadcast_failure(Failure::Died(self.plan.get_identity(rank), death), cx);
        self.evict_rank(rank, Refusal::Evicted, cx);
    }

    pub fn evict_rank(&mut self, rank: Rank, refusal: Refusal, cx: &mut Context) {
        if let Some(session) = self.remove_member(rank, ConnectionState::Dead, cx.now) {
            cx.refuse_session(session, refusal);
        }
    }

    /// Fails all groups of the epoch with `failure`, unless the epoch has already failed.
    pub fn fail_epoch(&mut self, failure: Failure, cx: &mut Context) {
        if let Failure::Unreachable { from, to, .. } = &failure {
            self.record_broken_link(from.rank, to.rank, &failure);
        }
        if self.failure.is_none() {
            self.broadcast_failure(failure, cx);
        }
    }

    pub fn fail_group(&mut self, group: GroupId, failure: Failure, cx: &mut Context) {
        if self.failure.is_none() && !self.group_events.has_failed(group) {
            cx.log_event(&failure);
            self.first_failure.get_or_insert_with(|| (cx.now, failure.clone()));
            self.group_events.record_failure(group, failure.clone(), cx.now);
            self.broadcast_message(
                &self.make_epoch_message(MembershipEvent::GroupFailed(group, failure)),
                cx,
            );
        }
    }

    /// Handles a report that `peers` do not respond to rank `from`. A peer counts as unreachable only if it
    /// still sends heartbeats. Otherwise it is suspended or dead, which the heartbeat timeout detects.
    pub fn handle_unreachable_peers(
        &mut self,
        from: Rank,
        peers: Vec<(Rank, Option<Text>)>,
        cx: &mut Context,
    ) {
        for (to, cause) in peers.into_iter().collect::<HashMap<_, _>>() {
            let Some(connection) = self.members.get(to.index()).and_then(MemberState::get_connection) else {
                continue;
            };
            if cx.now - connection.last_message_time < SUSPECT_TIMEOUT
                && cx.now - connection.responsive_since >= LINK_RECOVERY_GRACE_PERIOD
            {
                self.fail_epoch(self.plan.make_unreachable_failure(from, to, cause), cx);
            }
        }
    }

    pub fn handle_ready(&mut self, rank: Rank, commit_state: CommitState, cx: &mut Context) {
        if commit_state.holds_state {
            self.record_commit(commit_state.committed, cx);
            if commit_state.committed < self.committed {
                self.send_message(rank, ToWorker::Committed(self.committed), cx);
            }
        }
        self.ready_count +=
            usize::from(self.members[rank.index()].commit_state.replace(commit_state).is_none());
    }

    /// Records that some rank completed `commit`, and notifies the ready ranks. Ranks whose commit was
    /// interrupted must not depend on the next epoch for the result, because an ending job has none.
    fn record_commit(&mut self, commit: u64, cx: &mut Context) {
        if commit > self.committed {
            self.committed = commit;
            for (_, _, connection) in
                self.iter_connected().filter(|(_, member, _)| member.commit_state.is_some())
            {
                cx.send_message(connection.session, ToWorker::Committed(commit));
            }
        }
    }

    fn record_broken_link(&mut self, from: Rank, to: Rank, failure: &Failure) {
        let endpoints = (from.min(to), from.max(to));
        if self.broken_links.len() < MAX_BROKEN_LINKS
            && self.is_member(from)
            && self.is_member(to)
            && !self.broken_links.iter().any(|&(a, b, _)| (a, b) == endpoints)
        {
            self.broken_links.push((endpoints.0, endpoints.1, failure.clone()));
            self.members[from.index()].broken_link_count += 1;
            self.members[to.index()].broken_link_count += 1;
        }
    }

    fn broadcast_failure(&mut self, failure: Failure, cx: &mut Context) {
        if self.failure.is_some() && !self.plan.is_small() {
            return self.group_events.defer_event(MembershipEvent::EpochFailed(failure), cx.now);
        }
        cx.log_event(&failure);
        self.first_failure.get_or_insert_with(|| (cx.now, failure.clone()));
        self.failure.get_or_insert_with(|| failure.clone());
        self.broadcast_message(&self.make_epoch_message(MembershipEvent::EpochFailed(failure)), cx);
    }

    fn make_epoch_message(&self, event: MembershipEvent) -> ToWorker {
        ToWorker::EpochMessage(EpochMessage { epoch: self.plan.id, event })
    }

    fn is_awaiting_reconnect(&self, rank: Rank) -> bool {
        self.members
            .get(rank.index())
            .is_some_and(|member| matches!(member.connection_state, ConnectionState::AwaitingReconnect))
    }

    fn is_member(&self, rank: Rank) -> bool {
        self.is_awaiting_reconnect(rank)
            || self.members.get(rank.index()).and_then(MemberState::get_connection).is_some()
    }

    fn remove_member(
        &mut self,
        rank: Rank,
        connection_state: ConnectionState,
        now: Duration,
    ) -> Option<SessionId> {
        self.first_loss_time.get_or_insert(now);
        self.members[rank.index()].loss_time = Some(now);
        self.ready_count -= usize::from(self.members[rank.index()].commit_state.take().is_some());
        self.set_connection_state(rank, connection_state)
    }

    /// Sets the connection state of `rank`, and returns its previous session if it was connected.
    fn set_connection_state(&mut self, rank: Rank, connection_state: ConnectionState) -> Option<SessionId> {
        match std::mem::replace(&mut self.members[rank.index()].connection_state, connection_state) {
            ConnectionState::Connected(old_connection) => {
                self.rank_by_session.remove(&old_connection.session).map(|_| old_connection.session)
            }
            ConnectionState::AwaitingReconnect => {
                self.awaiting_reconnect_count -= 1;
                None
            }
            ConnectionState::Dead | ConnectionState::Left(_) => None,
        }
    }
}
