//! The job's entry points: each passes one kind of event to the part of the job that handles it.

use ringleader_shared::failure::Death;
use ringleader_shared::ids::Text;
use ringleader_shared::message::{JoinHistory, JoinRequest, Refusal, ToCoordinator, ToWorker, WaitReason};

use super::{Job, SentUpdates};
use crate::state::calls::{self, TimeoutProbe};
use crate::state::context::{Context, SessionId};

impl Job {
    pub fn handle_join(&mut self, session: SessionId, join: JoinRequest, cx: &mut Context) {
        self.last_sent = SentUpdates { wait_reason: None, has_pending_joins: None, ..self.last_sent };
        if let Some(old_session) = self.pending_joins.find_session(join.member.id) {
            self.pending_joins.remove_joiner(old_session);
            self.unnamed_launches.remove_session(old_session);
            cx.close_session(old_session);
        }
        if let JoinHistory::Member(rank_plan) = &join.history {
            self.restore_epoch_if_newest(rank_plan, cx);
        }
        let existing_member = self
            .membership
            .as_mut()
            .and_then(|membership| Some((membership.plan.find_rank(join.member.id)?, membership)));
        match (existing_member, &join.history) {
            (Some((rank, membership)), _) => {
                self.unnamed_launches.add_session(session, &join, cx.now);
                membership.connect_member(rank, session, join.rank, cx);
            }
            (None, JoinHistory::Member(_)) => cx.refuse_session(session, Refusal::Evicted),
            (None, _) => self.admit_or_refuse(session, join, cx),
        }
        self.advance_state(cx);
    }

    pub fn handle_message(&mut self, session: SessionId, message: ToCoordinator, cx: &mut Context) {
        if self.pending_joins.record_heartbeat(session, cx.now) {
            return;
        }
        let Some(membership) = &mut self.membership else { return };
        let Some(rank) = membership.find_rank(session) else { return };
        membership.record_heartbeat(rank, cx.now);
        let epoch = membership.plan.id;
        match message {
            ToCoordinator::Heartbeat(heartbeat) => return membership.handle_heartbeat(rank, *heartbeat, cx),
            ToCoordinator::EpochMessage(epoch_message) if epoch_message.epoch == epoch => {
                membership.apply_event(epoch_message.event, cx)
            }
            ToCoordinator::Ready(id, commit_state) if id == epoch => {
                membership.handle_ready(rank, commit_state, cx)
            }
            ToCoordinator::GpuProposal(id, proposal) if id == epoch => {
                self.backend_negotiations.add_proposal(rank, proposal, membership, cx)
            }
            ToCoordinator::LookupMember(id, peer) if id == epoch => {
                membership.send_member_info(peer, rank, cx)
            }
            ToCoordinator::RequestDial(id, peer, dial_request) if id == epoch => {
                membership.send_member_info(rank, peer, cx);
                membership.send_message(peer, ToWorker::Dial(id, rank, dial_request), cx);
            }
            ToCoordinator::LinkBroken(id, peer, group, cause) if id == epoch => {
                membership.send_member_info(rank, peer, cx);
                membership.send_message(peer, ToWorker::LinkBroken(id, rank, group, cause), cx);
            }
            ToCoordinator::PeersUnreachable(id, peers) if id == epoch => {
                membership.handle_unreachable_peers(rank, peers, cx)
            }
            ToCoordinator::TimedOut(id, report)
                if id == epoch
                    && self.timeout_probes.iter().all(|probe| probe.get_group() != report.group) =>
            {
                self.timeout_probes.push(TimeoutProbe::start_probe(report, membership, cx));
            }
            _ => return,
        }
        self.advance_state(cx);
    }

    pub fn handle_session_close(&mut self, session: SessionId, cx: &mut Context) {
        self.pending_joins.remove_joiner(session);
        self.unnamed_launches.remove_session(session);
        if let Some(membership) = &mut self.membership
            && let Some(rank) = membership.find_rank(session)
        {
            membership.handle_death(rank, Death::ConnectionClosed, cx);
        }
        self.advance_state(cx);
    }

    pub fn handle_process_exit(&mut self, hostname: &Text, pid: u32, reason: &Text, cx: &mut Context) {
        if let Some(membership) = &mut self.membership {
            let plan = membership.plan.clone();
            for (rank, _) in
                plan.iter_members().filter(|(_, member)| member.pid == pid && member.hostname == *hostname)
            {
                membership.handle_death(rank, Death::Exited(reason.clone()), cx);
            }
        }
        self.advance_state(cx);
    }

    pub fn handle_tick(&mut self, cx: &mut Context) {
        if let Some(membership) = &mut self.membership {
            membership.handle_tick(cx);
            calls::fail_mismatched_groups(membership, cx);
            self.backend_negotiations.poll_negotiations(membership, cx);
            self.timeout_probes.retain(|probe| !probe.poll_completion(membership, cx));
        }
        let wait_reason = self
            .advance_state(cx)
            .or_else(|| self.membership.as_ref()?.find_stragglers().map(WaitReason::Stragglers));
        self.send_updates(wait_reason, cx);
        self.refresh_view(cx.now);
    }
}
