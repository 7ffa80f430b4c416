//! A group's status and capabilities.

use std::time::{Duration, Instant};

use ringleader_shared::call::{Algorithm, DType, Op};
use strum::VariantArray;

use super::Communicator;
use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_shared::plan::LinkKind;

/// A snapshot of a group's state on one rank.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    /// Whether the group is open, has not failed, and no member has left.
    pub healthy: bool,
    /// The number of calls in progress.
    pub active_calls: usize,
    /// The number of completed calls, including failed ones. Group creation counts as the first call.
    pub total_calls: u64,
    /// The number of calls that failed or were rejected.
    pub failed_calls: u64,
    /// The error of the last failed call or, if no call has failed, the group's termination error.
    pub last_error: Option<Error>,
    /// The kinds of link that this rank has used in the group.
    pub links: Vec<LinkKind>,
    /// Whether the group has negotiated NCCL as its backend for GPU buffers.
    pub uses_nccl: bool,
    /// The distinct reasons for which GPU buffers were staged through host memory instead of using NCCL.
    pub fallbacks: Vec<String>,
    /// Whether the coordinator is reachable. Calls do not depend on it.
    pub has_coordinator: bool,
}

/// The features that a group supports.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Capabilities {
    /// `native`, or the name of the custom backend.
    pub backend: String,
    /// The supported element types. [`DType::supports`] reports the reductions that each type supports.
    pub dtypes: &'static [DType],
    /// The supported reduction operators.
    pub ops: &'static [Op],
    /// The algorithms that a call can request.
    pub algorithms: &'static [Algorithm],
    /// The number of hosts in the group. A rank that does not use shared memory counts as a separate host.
    pub hosts: usize,
    /// Whether the job continues after losing a rank.
    pub elastic: bool,
    /// Whether results are bit-identical regardless of buffer size, offset, link kind and rank placement.
    pub reproducible: bool,
}

impl Communicator {
    /// Returns the group's status from local state, without communication.
    pub fn status(&self) -> Status {
        let (group, state) = (&self.group, &self.get_context().state);
        let totals = state.outcomes.recorder.get_totals();
        // A forked child may have inherited any lock in the locked state.
        let is_forked = self.worker.check_process().is_err();
        Status {
            healthy: !is_forked && !state.is_terminated() && !state.has_departed_ranks(),
            active_calls: if is_forked { 0 } else { group.get_active_count() },
            total_calls: totals.iter().map(|total| total.get_call_count()).sum(),
            failed_calls: totals.iter().map(|total| total.error_count).sum(),
            last_error: match is_forked {
                true => Some(Error::FORKED),
                false => state.outcomes.get_last_error().or_else(|| state.get_termination_error().cloned()),
            },
            links: state.get_link_kinds(),
            uses_nccl: group.get_nccl().is_some(),
            fallbacks: if is_forked { Vec::new() } else { state.get_fallback_reasons() },
            has_coordinator: self.get_worker().control.state.has_coordinator(),
        }
    }

    /// Returns the number of collectives that this rank has started in the group. It is equal on all ranks
    /// after the same calls.
    pub fn count_collectives(&self) -> u64 {
        self.get_context().state.get_next_call_number() - 1
    }

    /// Returns the features that the group supports.
    pub fn capabilities(&self) -> Capabilities {
        let plug_in = self.plug_in.as_ref();
        Capabilities {
            backend: plug_in.map_or("native", |plug_in| &plug_in.name).into(),
            dtypes: DType::VARIANTS,
            ops: Op::VARIANTS,
            algorithms: Algorithm::VARIANTS,
            hosts: self.get_context().topology.host_indices.len(),
            elastic: self.get_worker().options.world_size.is_elastic(),
            reproducible: self.defaults.reproducible && plug_in.is_none(),
        }
    }

    /// Tests every link with a one-byte all-to-all collective, and returns its duration. If a rank does not
    /// participate within `timeout`, the group fails with an error that identifies that rank.
    pub fn check_health(&self, timeout: Duration) -> Result<Duration> {
        let (start_time, mut output) = (Instant::now(), vec![0u8; self.size()]);
        self.run(Call::all_to_all(&vec![1u8; self.size()], &mut output).timeout(timeout))?;
        Ok(start_time.elapsed())
    }
}
