//! The worker actor. It runs on a dedicated thread, where it joins the job, sends heartbeats, reconnects,
//! and forwards membership events between the coordinator, local peers, remote peers and this rank's calls.

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use ringleader_shared::failure::{Death, Failure};
use ringleader_shared::frame;
use ringleader_shared::ids::{EpochId, GroupId, MemberId, Rank, Text};
use ringleader_shared::limits::{HEARTBEAT_INTERVAL, LARGE_JOB_HEARTBEAT_INTERVAL, MAX_SMALL_JOB_RANKS};
use ringleader_shared::message::{
    DialRequest, EpochMessage, MembershipEvent, ToCoordinator, ToWorker, WaitReason,
};
use ringleader_shared::plan::Plan;

use super::local_peers::LocalPeers;
use super::mailbox::{ActorMessage, MAILBOX_CAPACITY, Mailbox};
use super::membership::MembershipChange;
use super::state::ControlState;
use super::uplink::Uplink;
use ringleader_core::error::{Error, warn_user};
use ringleader_transport::network::{Channel, Network, NetworkEvent, tcp_handshake};
use ringleader_transport::shm::segment_server::{self, SegmentServer};

/// Maximum time that a leaving worker waits for its leave messages to be received.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);

pub const ACTOR_PANIC_REASON: &str = "the thread `rl-worker` panicked, so this rank has left its job";

/// Whether a membership event originated on this rank or was received from a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EventOrigin {
    Local,
    Peer,
}

pub struct WorkerActor {
    uplink: Uplink,
    local_peers: LocalPeers,
    control_state: Arc<ControlState>,
    segment_server: Arc<SegmentServer>,
    network: Arc<Network>,
    has_reported_tcp_fallback: bool,
    is_leaving: bool,
    /// Set once the actor has started.
    system: Option<System>,
}

impl Actor for WorkerActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.system = Some(System::current());
        context.set_mailbox_capacity(MAILBOX_CAPACITY);
        self.uplink.start_connect(&context.address().recipient());
        context.run_later(HEARTBEAT_INTERVAL, Self::handle_heartbeat_timer);
    }
}

/// The runtime catches a panic of the actor and drops it. Calls must then fail instead of waiting for events.
impl Drop for WorkerActor {
    fn drop(&mut self) {
        if !self.is_leaving {
            self.control_state.terminate_worker(Error::System(ACTOR_PANIC_REASON.into()));
            self.system.iter().for_each(System::stop);
        }
    }
}

impl Handler<ActorMessage> for WorkerActor {
    type Result = ();

    fn handle(&mut self, message: ActorMessage, context: &mut Context<Self>) {
        match message {
            ActorMessage::SendToCoordinator(message) => self.uplink.send_message(message),
            ActorMessage::Broadcast(epoch_message) => self.forward_event(epoch_message, EventOrigin::Local),
            ActorMessage::LocalPeerConnected(epoch, peer_id, socket) => {
                let events = self.control_state.lock_membership().iter_epoch_messages().collect();
                let mailbox = context.address().recipient();
                if let Err(error) = self.local_peers.add_connection(epoch, peer_id, socket, events, mailbox) {
                    self.abort_epoch(&format!("it cannot watch the socket of a rank on its host: {error}"));
                }
                let (current_epoch, is_leaving) = (self.get_plan().map(|plan| plan.id), self.is_leaving);
                self.local_peers.close_connections(|epoch| is_leaving || Some(epoch) < current_epoch);
            }
            ActorMessage::LocalPeerSetupFailed(reason) => self.abort_epoch(&reason),
            ActorMessage::Leave(leave_message) => self.start_leave(leave_message, context),
            ActorMessage::Network(event) => self.handle_network_event(event),
            ActorMessage::ConnectFinished(result) => {
                self.update_uplink(context, |uplink, mailbox| uplink.handle_connect_result(*result, mailbox))
            }
            ActorMessage::CoordinatorMessage(connection_id, message)
                if connection_id == self.uplink.connection_id =>
            {
                self.handle_coordinator_message(message)
            }
            ActorMessage::CoordinatorDisconnected(connection_id, result)
                if connection_id == self.uplink.connection_id =>
            {
                if let Some((plan, host_rank)) =
                    self.update_uplink(context, |uplink, mailbox| uplink.handle_disconnect(result, mailbox))
                {
                    self.handle_peer_exit(&plan, host_rank);
                }
            }
            ActorMessage::CoordinatorMessage(..) | ActorMessage::CoordinatorDisconnected(..) => {}
            ActorMessage::LocalPeerMessage(epoch_message) => {
                self.apply_event(epoch_message, EventOrigin::Peer)
            }
            ActorMessage::LocalPeerDisconnected(epoch, peer_id, is_graceful) => {
                self.local_peers.open_count -= 1;
                if let Some(plan) = self.get_plan().filter(|plan| plan.id == epoch && !is_graceful) {
                    plan.find_rank(peer_id).into_iter().for_each(|rank| self.handle_peer_exit(&plan, rank));
                }
            }
        }
        if self.is_leaving && self.uplink.current_sender.is_none() && self.local_peers.open_count == 0 {
            System::current().stop();
        }
    }
}

impl WorkerActor {
    pub fn new(
        uplink: Uplink,
        control_state: Arc<ControlState>,
        segment_server: Arc<SegmentServer>,
        network: Arc<Network>,
    ) -> Self {
        Self {
            uplink,
            local_peers: LocalPeers::default(),
            control_state,
            segment_server,
            network,
            has_reported_tcp_fallback: false,
            is_leaving: false,
            system: None,
        }
    }

    fn get_plan(&self) -> Option<Arc<Plan>> {
        self.control_state.lock_membership().get_plan().cloned()
    }

    fn handle_heartbeat_timer(&mut self, context: &mut Context<Self>) {
        let is_small_job =
            self.control_state.lock_membership().join_request.world_size.max() <= MAX_SMALL_JOB_RANKS;
        let interval = if is_small_job { HEARTBEAT_INTERVAL } else { LARGE_JOB_HEARTBEAT_INTERVAL };
        context.run_later(interval, Self::handle_heartbeat_timer);
        self.send_heartbeat();
        self.update_uplink(context, |uplink, mailbox| uplink.advance_idle_time(interval, mailbox));
        self.handle_network_event(NetworkEvent::UnresponsivePeers(
            self.network.tcp.find_unresponsive_peers(),
        ));
        if self.control_state.lock_membership().wait_reason == Some(WaitReason::Majority) {
            self.detect_local_exits();
        }
    }

    fn send_heartbeat(&self) {
        ringleader_sys::clock::calibrate_clock();
        let mut heartbeat = self.control_state.make_heartbeat();
        if let Some((plan, rank)) =
            self.get_plan().and_then(|plan| plan.find_rank(self.network.member_id).map(|rank| (plan, rank)))
        {
            heartbeat.metrics.links = self.network.get_link_metrics(&plan);
            let job = self.control_state.lock_membership().join_request.job.clone();
            super::rank_metrics::publish_metrics(&job, rank, &heartbeat.metrics);
        }
        self.uplink.send_message(ToCoordinator::Heartbeat(Box::new(heartbeat)));
    }

    fn handle_coordinator_message(&mut self, message: ToWorker) {
        self.uplink.record_activity(message == ToWorker::Shutdown);
        match message {
            ToWorker::RequestHeartbeat => self.send_heartbeat(),
            ToWorker::Diagnosis(diagnosis) => warn_user(format_args!("{diagnosis}")),
            ToWorker::LinkBroken(epoch, rank, group, cause) => {
                self.handle_broken_link(epoch, rank, group, cause)
            }
            ToWorker::Dial(epoch, rank, dial_request) => self.handle_dial_request(epoch, rank, dial_request),
            message => {
                let is_lookup_response = matches!(message, ToWorker::Member(..));
                match self.control_state.handle_message(message, |plan| self.network.enter_epoch(plan)) {
                    Some(MembershipChange::NewEpoch(plan)) => {
                        self.segment_server.drop_stale_segments(plan.id);
                        self.local_peers.close_connections(|epoch| epoch < plan.id);
                    }
                    Some(MembershipChange::NewEvent(epoch_message)) => self.release_resources(&epoch_message),
                    None if is_lookup_response => self.network.wake_sleeping_threads(),
                    Some(MembershipChange::Refused) | None => {}
                }
            }
        }
    }

    /// Fails the epoch, unless the link broke because this rank or `peer_rank` has ended `group`.
    fn handle_broken_link(&mut self, epoch: EpochId, peer_rank: Rank, group: GroupId, cause: Text) {
        if let Some(plan) = self.get_plan().filter(|plan| plan.id == epoch)
            && let Some(rank) = plan.find_rank(self.network.member_id)
            && let Some(group) = self.control_state.find_open_group(group)
            && !group.is_terminated()
            && !group.has_left(peer_rank)
        {
            let (from, to) = (plan.get_identity(peer_rank), plan.get_identity(rank));
            self.fail_epoch(&plan, Failure::LinkBroken { from, to, cause });
        }
    }

    fn handle_dial_request(&mut self, epoch: EpochId, peer_rank: Rank, dial_request: DialRequest) {
        let Some(peer_id) = self
            .get_plan()
            .filter(|plan| plan.id == epoch)
            .and_then(|plan| Some(plan.get_member(peer_rank)?.id))
        else {
            return;
        };
        match dial_request {
            DialRequest::Quic => self.network.connect_to_peer(peer_id),
            DialRequest::Tcp(channel)
                if self.network.tcp.request_connection(peer_id, bytemuck::cast(channel)) =>
            {
                self.connect_tcp(peer_id, bytemuck::cast(channel))
            }
            DialRequest::Tcp(_) => {}
        }
    }

    fn connect_tcp(&self, peer_id: MemberId, channel: Channel) {
        let Some(plan) = self.get_plan() else { return };
        let find_member = |id| plan.get_member(plan.find_rank(id)?);
        if let Some((local_member, peer_member)) =
            find_member(self.network.member_id).zip(find_member(peer_id))
        {
            let is_tcp_required = local_member.link.is_tcp() || peer_member.link.is_tcp();
            actix::spawn(tcp_handshake::connect_to_peer(
                self.network.clone(),
                peer_id,
                channel,
                local_member.get_peer_addresses(peer_member),
                is_tcp_required,
            ));
        }
    }

    fn handle_network_event(&mut self, event: NetworkEvent) {
        let Some((plan, rank)) =
            self.get_plan().and_then(|plan| plan.find_rank(self.network.member_id).map(|rank| (plan, rank)))
        else {
            return;
        };
        match event {
            NetworkEvent::EpochMessage(epoch_message) => self.apply_event(epoch_message, EventOrigin::Peer),
            NetworkEvent::MalformedMessage(peer, cause) => {
                if let Some(peer_rank) = plan.find_rank(peer) {
                    let reason =
                        Text::from_description(&format!("it sent a malformed membership event: {cause}"));
                    self.fail_epoch(&plan, Failure::Aborted(plan.get_identity(peer_rank), reason));
                }
            }
            NetworkEvent::LookupRequired(epoch, peer_rank) => {
                self.uplink.send_message(ToCoordinator::LookupMember(epoch, peer_rank))
            }
            NetworkEvent::TcpConnectionRequired(peer, channel) => self.connect_tcp(peer, channel),
            NetworkEvent::ConnectStalled(peer, channel) => {
                let dial_request =
                    channel.map_or(DialRequest::Quic, |channel| DialRequest::Tcp(bytemuck::cast(channel)));
                plan.find_rank(peer).into_iter().for_each(|peer_rank| {
                    self.uplink.send_message(ToCoordinator::RequestDial(plan.id, peer_rank, dial_request))
                });
            }
            NetworkEvent::TcpFallback(peer) => {
                if let Some(peer_rank) = plan
                    .find_rank(peer)
                    .filter(|_| !std::mem::replace(&mut self.has_reported_tcp_fallback, true))
                {
                    warn_user(format_args!(
                        "UDP is blocked from rank {rank} to {}; falling back to TLS on TCP",
                        plan.get_identity(peer_rank)
                    ));
                }
            }
            NetworkEvent::OutOfDescriptors => {
                let reason =
                    "it reached the file descriptor limit while opening a link to a peer; raise `ulimit -n`";
                self.abort_epoch(reason);
            }
            NetworkEvent::UnresponsivePeers(peers) => {
                let get_cause = |peer| {
                    self.network.describe_peer_errors(peer).map(|errors| Text::from_description(&errors))
                };
                let peer_ranks: Vec<_> = peers
                    .into_iter()
                    .filter_map(|peer| Some((plan.find_rank(peer)?, get_cause(peer))))
                    .collect();
                match peer_ranks.first() {
                    Some(_) if self.control_state.has_coordinator() => {
                        self.uplink.send_message(ToCoordinator::PeersUnreachable(plan.id, peer_ranks))
                    }
                    Some((peer, cause)) => {
                        self.fail_epoch(&plan, plan.make_unreachable_failure(rank, *peer, cause.clone()))
                    }
                    None => {}
                }
            }
        }
    }

    /// Runs `update`. If that loses the coordinator, it rebroadcasts the recorded events, which the coordinator
    /// may not have relayed.
    fn update_uplink<T>(
        &mut self,
        context: &Context<Self>,
        update: impl FnOnce(&mut Uplink, &Mailbox) -> T,
    ) -> T {
        let had_coordinator = self.control_state.has_coordinator();
        let result = update(&mut self.uplink, &context.address().recipient());
        if had_coordinator && !self.control_state.has_coordinator() && !self.control_state.is_terminated() {
            let epoch_messages: Vec<_> = self.control_state.lock_membership().iter_epoch_messages().collect();
            epoch_messages.iter().for_each(|epoch_message| self.broadcast_to_peers(epoch_message));
        }
        result
    }

    /// Reports local ranks that have exited, so that a restarted coordinator does not wait for them.
    fn detect_local_exits(&mut self) {
        let Some(plan) = self.get_plan() else { return };
        let host = self.control_state.lock_membership().join_request.member.host;
        for (rank, member) in plan.iter_members() {
            if member.host == host
                && !self.control_state.lock_membership().is_rank_lost(rank)
                && segment_server::has_exited(member.id)
            {
                self.handle_peer_exit(&plan, rank);
            }
        }
    }

    fn abort_epoch(&mut self, reason: &str) {
        let Some(plan) = self.get_plan() else { return };
        let identity = self.control_state.lock_membership().get_identity(&plan);
        self.fail_epoch(&plan, Failure::Aborted(identity, Text::from_description(reason)));
    }

    fn handle_peer_exit(&mut self, plan: &Plan, rank: Rank) {
        if !self.is_leaving && !self.control_state.lock_membership().is_rank_lost(rank) {
            self.fail_epoch(plan, Failure::Died(plan.get_identity(rank), Death::ConnectionClosed));
        }
    }

    fn fail_epoch(&mut self, plan: &Plan, failure: Failure) {
        self.apply_event(
            EpochMessage { epoch: plan.id, event: MembershipEvent::EpochFailed(failure) },
            EventOrigin::Local,
        );
    }

    fn apply_event(&mut self, epoch_message: EpochMessage, origin: EventOrigin) {
        if self.control_state.apply_event(&epoch_message)
            && !matches!(epoch_message.event, MembershipEvent::GroupClosed(..))
        {
            self.release_resources(&epoch_message);
            self.forward_event(epoch_message, origin);
        }
    }

    /// Frees what this rank holds for a peer that has left, or for a failed group that it has not created.
    fn release_resources(&self, epoch_message: &EpochMessage) {
        match (&epoch_message.event, self.get_plan()) {
            (MembershipEvent::Left(leave_message), Some(plan)) => plan
                .get_member(leave_message.rank)
                .into_iter()
                .for_each(|member| self.network.disconnect_peer(member.id)),
            (&MembershipEvent::GroupFailed(group, _), _)
                if self.control_state.find_open_group(group).is_none() =>
            {
                self.segment_server.release_group(group);
                self.network.release_group(group);
            }
            _ => {}
        }
    }

    /// Forwards an event. While the coordinator is connected, it relays the events received from peers, so
    /// only local events are broadcast directly.
    fn forward_event(&mut self, epoch_message: EpochMessage, origin: EventOrigin) {
        if origin == EventOrigin::Local || !self.control_state.has_coordinator() {
            self.broadcast_to_peers(&epoch_message);
        }
        self.uplink.send_message(ToCoordinator::EpochMessage(epoch_message));
    }

    /// Sends `epoch_message` to every connected peer. Without a coordinator, a failure is also sent to the
    /// next host in the ring, because the failed rank may have been this host's only link to other hosts.
    fn broadcast_to_peers(&self, epoch_message: &EpochMessage) {
        self.local_peers.broadcast_message(epoch_message);
        let needs_next_host = !self.control_state.has_coordinator()
            && matches!(epoch_message.event, MembershipEvent::EpochFailed(_));
        self.network.broadcast_epoch_message(
            &frame::encode_message(epoch_message),
            needs_next_host.then(|| self.find_next_host_member()).flatten(),
        );
    }

    fn find_next_host_member(&self) -> Option<MemberId> {
        let membership = self.control_state.lock_membership();
        let (plan, rank) = (membership.get_plan()?, membership.get_rank()?);
        let successors =
            plan.ring.iter().cycle().skip_while(|&&ring_rank| ring_rank != rank).take(plan.ring.len());
        let mut live_members = successors
            .filter(|&&ring_rank| !membership.is_rank_lost(ring_rank))
            .filter_map(|&ring_rank| plan.get_member(ring_rank));
        live_members
            .find(|member| !member.shares_memory_with(&membership.join_request.member))
            .map(|member| member.id)
    }

    fn start_leave(&mut self, leave_message: Option<EpochMessage>, context: &mut Context<Self>) {
        self.is_leaving = true;
        // Send a final heartbeat, so that the coordinator records this rank's last calls.
        self.send_heartbeat();
        match leave_message {
            Some(epoch_message) => self.forward_event(epoch_message, EventOrigin::Local),
            None => self.uplink.current_sender = None,
        }
        self.local_peers.close_connections(|_| true);
        context.run_later(LEAVE_TIMEOUT, |_, _| System::current().stop());
    }
}
