//! A group: some ranks of one epoch, and the backends that run their calls.
//!
//! This file opens and closes it. `dispatch` is the path of every call.

mod asynchronous;
mod block_lists;
mod dispatch;
mod host;
mod nccl;
mod sequencer;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringleader_core::call::{Call, DigestDomain, compute_digest};
use ringleader_core::error::{Error, Result};
use ringleader_core::lifecycle::ActiveCall;
use ringleader_core::queue::Queue;
use ringleader_shared::call::{Algorithm, Operation};
use ringleader_shared::ids::{GroupId, Rank};
use ringleader_shared::message::MembershipEvent;
use ringleader_shared::plan::{LinkKind, Plan};
use ringleader_transport::shm::Doorbell;

pub use dispatch::CallDefaults;
use host::HostBackends;
pub use sequencer::SequenceGuard;
use sequencer::Sequencer;

use crate::backend::Backend;
use crate::context::{GroupContext, RankContext};
use crate::gpu::NegotiatedBackend;
use crate::native::NativeBackend;
use crate::point_to_point::PointToPointEngine;
use crate::segment::map_shared_memory;
use crate::wait::Waiter;

pub struct Group {
    pub context: GroupContext,
    sequencer: Sequencer,
    /// Locked by the thread that runs a collective on them, or that verifies NCCL calls.
    host_backends: Mutex<HostBackends>,
    /// Set at the first use of device buffers.
    gpu_backend: OnceLock<NegotiatedBackend>,
    point_to_point: PointToPointEngine,
    /// Runs the one job that drives asynchronous sends and receives.
    progress_queue: Arc<Queue>,
    /// Kept between fused calls, which would otherwise fault its pages in each time.
    pub fusion_buffer: Mutex<Vec<u8>>,
}

impl Group {
    /// Waits for the other members. `ranks` are in the group's order, and include this rank.
    pub fn open_group(
        rank_context: &Arc<RankContext>,
        plan: &Arc<Plan>,
        id: GroupId,
        name: &str,
        ranks: Vec<Rank>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let backend_name = rank_context.options.backend_name.bytes().map(usize::from);
        let agreed_values: Vec<_> = ranks.iter().map(|rank| rank.index()).chain(backend_name).collect();
        let rendezvous = Call::from_operation(Operation::NewGroup)
            .with_layout(compute_digest(DigestDomain::Layout, &agreed_values));

        let context = GroupContext::new(rank_context, plan, id, name, ranks)?;
        let signature = rendezvous.make_signature(1, context.get_size(), Algorithm::Auto);
        let segment = map_shared_memory(&context, &mut Waiter::new(&context, signature, timeout))
            .map_err(|error| ActiveCall::new(&*context.state, signature, 0).fail_call(error))?;
        let doorbell = Doorbell::new(&segment);
        context.set_doorbell(doorbell);
        if context.topology.host_ranks.len() > 1 {
            context.state.record_link(LinkKind::SharedMemory);
        }
        let group = Arc::new(Self {
            sequencer: Sequencer::new(),
            host_backends: Mutex::new(HostBackends::new(NativeBackend::new(
                segment.clone(),
                &context.topology,
            ))),
            gpu_backend: OnceLock::new(),
            point_to_point: PointToPointEngine::new(segment, &context),
            progress_queue: Queue::new("rl-messages"),
            fusion_buffer: Mutex::default(),
            context,
        });
        group.run_calls(&mut [rendezvous], &CallDefaults::from_timeout(timeout))?;
        Ok(group)
    }

    pub fn set_custom_backend(&self, backend: Box<dyn Backend>) {
        self.host_backends.lock().custom_backend = Some(backend);
    }

    /// Returns the number of calls that have started and not completed.
    pub fn get_active_count(&self) -> usize {
        let collective_count =
            self.sequencer.queue.get_outstanding_count().max(self.sequencer.is_in_call().into());
        collective_count + self.get_gpu_backlog() + self.point_to_point.get_active_count()
    }

    /// Whether a collective or a send that no thread is blocked in has not completed.
    pub fn has_background_calls(&self) -> bool {
        self.sequencer.queue.get_outstanding_count() + self.get_gpu_backlog() > 0
            || self.point_to_point.has_background_sends()
    }

    /// Waits for every asynchronous call, and then does [`check_calls`](Self::check_calls).
    pub fn wait_all(&self) -> Result<()> {
        self.context.check_process()?;
        self.wait_for_calls().map_err(|error| self.report_error(error))?;
        self.check_calls()
    }

    /// Returns the error with which a call has failed the group, or else the first unreported one. It does not
    /// wait for any peer.
    pub fn check_calls(&self) -> Result<()> {
        self.context.check_process()?;
        self.detect_nccl_failure();
        self.context.state.take_error_to_report().map_or(Ok(()), Err)
    }

    /// Waits for the calls that are in flight, and cancels the receives that have no message. The calls' errors
    /// stay unreported; the result is an error only if the wait itself failed.
    pub fn finalize_calls(&self) -> Result<()> {
        self.context.check_process()?;
        self.wait_for_collectives()?;
        self.point_to_point.cancel_receives(&self.context);
        self.finalize_nccl();
        self.wait_for_transfers()
    }

    /// Waits for the asynchronous collectives and the NCCL calls, and leaves their errors unreported.
    pub fn wait_for_collectives(&self) -> Result<()> {
        self.sequencer.wait_for_queue(&self.context.state)?;
        self.wait_for_nccl_calls(1).or_else(|error| self.context.state.is_terminated().ok_or(error))
    }

    fn wait_for_calls(&self) -> Result<()> {
        self.sequencer.wait_for_queue(&self.context.state)?;
        self.wait_for_transfers()?;
        self.wait_for_nccl_calls(1)
    }

    /// Makes the group unusable for `reason`, and lets its threads exit.
    pub fn terminate_group(&self, reason: &'static str) {
        self.context.state.terminate_group(Error::Closed(reason));
        self.abort_nccl(Error::Closed(reason));
        self.sequencer.queue.stop_thread();
        self.progress_queue.stop_thread();
    }

    /// Leaves one group of a rank that stays in its job, and notifies the members that might wait for it.
    pub fn leave_group(&self) -> Result<()> {
        let GroupContext { rank_context, state, network, global_ranks, rank, .. } = &self.context;
        let result = match network {
            Some(_) => rank_context.deliver_sent_data(Some(state.id), || state.is_terminated()),
            None => Ok(()),
        };
        self.terminate_group("it was closed");
        rank_context.control_plane.unregister_group(state);
        state.broadcast_event(MembershipEvent::GroupClosed(global_ranks[*rank], state.make_group_leave()));
        result
    }
}
