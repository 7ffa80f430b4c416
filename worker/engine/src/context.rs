//! A group's immutable context: its members, their topology, and the rank's resources that it uses.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringleader_core::buffer::ElementType;
use ringleader_core::control_plane::ControlPlane;
use ringleader_core::error::{Error, Result};
use ringleader_core::group_state::GroupState;
use ringleader_core::interrupt::InterruptHook;
use ringleader_core::unreported::UnreportedErrors;
use ringleader_shared::failure::{Failure, Identity};
use ringleader_shared::fork::ForkGeneration;
use ringleader_shared::gpu::BackendChoice;
use ringleader_shared::ids::{GroupId, MemberId, Rank, Text};
use ringleader_shared::message::EpochMessage;
use ringleader_shared::plan::{Member, Plan};
use ringleader_shared::token::Token;
use ringleader_transport::link::{Link, TrafficClass};
use ringleader_transport::network::{Channel, Network, RemoteLink};
use ringleader_transport::shm::segment_server::SegmentServer;
use ringleader_transport::shm::{Doorbell, Pipe, Segment};

use crate::peer_link::{LinkContext, PeerLink};
use crate::topology::Topology;

/// The settings that the engine reads.
pub struct EngineOptions {
    /// Bounds the waits that belong to no call.
    pub timeout: Duration,
    pub interrupt_hook: InterruptHook,
    /// The name of the plug-in backend, or empty.
    pub backend_name: String,
    pub gpu_backend: BackendChoice,
    pub gpu_ordinal: Option<usize>,
    pub nccl_path: Option<PathBuf>,
}

/// What all groups of one rank share, across epochs.
pub struct RankContext {
    pub options: EngineOptions,
    pub member_id: MemberId,
    pub fork_generation: ForkGeneration,
    pub control_plane: Arc<dyn ControlPlane>,
    /// `None`, like `token`, in a world of one that has no coordinator.
    pub network: Option<Arc<Network>>,
    pub token: Option<Token>,
    pub segment_server: Arc<SegmentServer>,
    pub unreported_errors: Arc<UnreportedErrors>,
    /// The fallback reasons that have been logged, so that each is logged once for all groups.
    pub logged_warnings: Mutex<HashSet<String>>,
}

impl RankContext {
    /// Waits until the peers on other hosts have acknowledged the data of `group`, or of all groups, unless
    /// `has_failed` returns true first. An error means that messages may have been lost.
    pub fn deliver_sent_data(&self, group: Option<GroupId>, has_failed: impl Fn() -> bool) -> Result<()> {
        let (timeout, error) = (self.options.timeout, OnceCell::new());
        let check_wait = |elapsed| {
            self.options.interrupt_hook.check_interrupt()?;
            (elapsed <= timeout).ok_or_else(|| {
                Error::System(format!("timeout after {timeout:.1?} (RINGLEADER_TIMEOUT): a peer has not acknowledged the last messages, which may be lost"))
            })
        };
        if let Some(network) = &self.network {
            network.drain_streams(group, |elapsed| {
                has_failed() || check_wait(elapsed).map_err(|cause| error.set(cause)).is_err()
            });
        }
        error.into_inner().map_or(Ok(()), Err)
    }

    /// Fails in a forked child, which has none of the rank's threads and sockets.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.fork_generation.is_current() { Ok(()) } else { Err(Error::FORKED) }
    }
}

pub struct GroupContext {
    pub rank_context: Arc<RankContext>,
    pub plan: Arc<Plan>,

    /// The global rank of each member, in group order. `rank` is this worker's index in it.
    pub global_ranks: Vec<Rank>,
    pub rank: usize,
    pub topology: Topology,
    /// `Some` if any member is on another host.
    pub network: Option<Arc<Network>>,
    /// Whether the job has more ranks on this kernel instance than cores available to them. Spinning would
    /// then only delay the awaited rank.
    pub is_oversubscribed: bool,
    pub state: Arc<GroupState>,
    /// Set once the group has its shared memory.
    doorbell: OnceLock<Doorbell>,
}

impl GroupContext {
    pub fn new(
        rank_context: &Arc<RankContext>,
        plan: &Arc<Plan>,
        id: GroupId,
        name: &str,
        ranks: Vec<Rank>,
    ) -> Result<Self> {
        let global_rank = plan.find_rank(rank_context.member_id);
        let rank = ranks
            .iter()
            .position(|&member_rank| Some(member_rank) == global_rank)
            .expect("the worker is a member");
        ringleader_sys::clock::calibrate_clock();
        let topology = Topology::new(plan, &ranks, rank);
        let network = rank_context.network.clone().filter(|_| topology.host_indices.len() > 1);
        if let Some(network) = &network {
            network.start_progress_thread().map_err(Error::wrap_system_error("start a thread"))?;
        }
        let is_oversubscribed =
            plan.get_member(ranks[rank]).is_some_and(|member| has_more_ranks_than_cores(plan, member));
        // The reference is weak, so that a handle that outlives the rank keeps none of its sockets open.
        let (epoch, control_plane) = (plan.id, Arc::downgrade(&rank_context.control_plane));
        let event_sink = Box::new(move |event| {
            if let Some(control_plane) = control_plane.upgrade() {
                control_plane.broadcast_message(EpochMessage { epoch, event });
            }
        });
        let state = Arc::new(GroupState::new(
            id,
            name,
            &ranks,
            plan.get_identity(ranks[rank]),
            event_sink,
            rank_context.options.interrupt_hook.clone(),
            rank_context.unreported_errors.clone(),
        ));
        rank_context.control_plane.register_group(plan.id, &state);
        Ok(Self {
            rank_context: rank_context.clone(),
            plan: plan.clone(),
            global_ranks: ranks,
            rank,
            topology,
            network,
            is_oversubscribed,
            state,
            doorbell: OnceLock::new(),
        })
    }

    #[inline]
    pub fn get_size(&self) -> usize {
        self.global_ranks.len()
    }

    /// Returns this rank's index among the job's ranks on its host.
    pub fn get_local_rank(&self) -> usize {
        let lower_ranks =
            self.plan.iter_members().take_while(|&(rank, _)| rank < self.global_ranks[self.rank]);
        lower_ranks.filter(|(_, member)| member.host == self.get_member(self.rank).host).count()
    }

    pub fn is_world(&self) -> bool {
        self.state.id.0 == self.plan.id.0
    }

    /// Returns the member at group rank `rank`, which must be on this host: a large job's plan omits others.
    pub fn get_member(&self, rank: usize) -> &Member {
        self.plan.get_member(self.global_ranks[rank]).expect("the plan must list every member on this host")
    }

    pub fn get_identity(&self, rank: usize) -> Identity {
        self.plan.get_identity(self.global_ranks[rank])
    }

    /// Transmits the data that is buffered in the network links.
    #[inline]
    pub fn flush_network(&self) {
        if let Some(network) = &self.network {
            network.flush_packets();
        }
    }

    /// Returns the failure for a message from `source` whose length in bytes or element type differs from `expected`.
    pub fn make_count_mismatch(
        &self,
        source: usize,
        sent: (u64, ElementType),
        expected: (u64, ElementType),
    ) -> Failure {
        let format_size = |(bytes, element_type): (u64, ElementType)| {
            Text(element_type.format_count(bytes / element_type.dtype.size() as u64))
        };
        Failure::Miscounted {
            from: self.global_ranks[source],
            to: self.global_ranks[self.rank],
            sent: format_size(sent),
            expected: format_size(expected),
        }
    }

    /// Returns the failure for a malformed message from rank `source`.
    pub fn make_protocol_error(&self, source: usize) -> Failure {
        Failure::Aborted(self.get_identity(source), Text("it sent a malformed message".into()))
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.rank_context.check_process()
    }

    pub fn set_doorbell(&self, doorbell: Doorbell) {
        let doorbell = self.doorbell.get_or_init(|| doorbell).clone();
        self.state.set_waker(move || doorbell.wake_waiters());
    }

    pub fn get_doorbell(&self) -> &Doorbell {
        self.doorbell.get().expect("the doorbell must be set before the first call")
    }

    /// Opens the link to the group rank `peer`. The link connects on first use.
    pub fn open_link(&self, segment: &Arc<Segment>, traffic_class: TrafficClass, peer: usize) -> PeerLink {
        let link: Box<dyn Link> = match self.topology.host_ranks.binary_search(&peer) {
            Ok(peer_local_rank) => Box::new(Pipe::new(segment.clone(), traffic_class, peer_local_rank)),
            Err(_) => Box::new(RemoteLink::new(
                self.network.clone().expect("a group with remote members has a network"),
                self.plan.clone(),
                self.state.clone(),
                self.global_ranks[peer],
                Channel::new(self.plan.id, self.state.id, traffic_class),
            )),
        };
        self.wrap_link(link, traffic_class, peer)
    }

    /// Returns `link`, which leads to the group rank `peer`, with its errors reported to this group.
    pub fn wrap_link(&self, link: Box<dyn Link>, traffic_class: TrafficClass, peer: usize) -> PeerLink {
        let context = LinkContext {
            plan: self.plan.clone(),
            group_state: self.state.clone(),
            control_plane: self.rank_context.control_plane.clone(),
            traffic_class,
            local_rank: self.global_ranks[self.rank],
            peer_rank: self.global_ranks[peer],
            peer_group_rank: peer,
        };
        PeerLink::new(link, context)
    }
}

impl Drop for GroupContext {
    fn drop(&mut self) {
        self.rank_context.control_plane.unregister_group(&self.state);
        // In a forked child, a thread of the parent may have held the locks of these tables.
        if self.check_process().is_ok() {
            self.rank_context.segment_server.release_group(self.state.id);
            self.network.iter().for_each(|network| network.release_group(self.state.id));
        }
    }
}

fn has_more_ranks_than_cores(plan: &Plan, local_member: &Member) -> bool {
    let get_colocated_members = || {
        plan.iter_members()
            .map(|(_, member)| member)
            .filter(|member| member.kernel_id == local_member.kernel_id)
    };
    let word_count = get_colocated_members().map(|member| member.cores.len()).max().unwrap_or(0);
    let get_core_mask = |index| {
        get_colocated_members()
            .filter_map(|member| member.cores.get(index))
            .fold(0u64, |mask, cores| mask | cores)
    };
    get_colocated_members().count()
        > (0..word_count).map(|index| get_core_mask(index).count_ones() as usize).sum::<usize>()
}
