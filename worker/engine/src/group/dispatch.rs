//! The path that every call takes: it is ordered, validated, numbered, run on its backend and completed.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_core::group_state::GroupState;
use ringleader_core::lifecycle::ActiveCall;
use ringleader_shared::call::{Algorithm, Operation, Signature};
use ringleader_shared::ids::Text;
use smallvec::SmallVec;

use super::host::make_missing_gpu_error;
use super::{Group, SequenceGuard};
use crate::gpu::{self, NegotiatedBackend};
use crate::point_to_point::{BorrowedBuffer, Receipt, Request};
use crate::wait::Waiter;

/// A communicator's values for the arguments that a call leaves unset.
#[derive(Clone, Copy)]
pub struct CallDefaults {
    pub timeout: Duration,
    pub algorithm: Algorithm,
    pub reproducible: bool,
    /// The digest of the communicator's label, or 0.
    pub label_digest: u64,
    /// Whether a message must fill the buffer of its receive.
    pub exact_receives: bool,
}

impl CallDefaults {
    pub fn from_timeout(timeout: Duration) -> Self {
        Self {
            timeout,
            algorithm: Algorithm::Auto,
            reproducible: false,
            label_digest: 0,
            exact_receives: false,
        }
    }

    #[inline]
    pub(super) fn get_timeout(&self, call: &Call<'_>) -> Duration {
        call.timeout.unwrap_or(self.timeout)
    }

    #[inline]
    fn make_request(&self, call: &Call<'_>) -> Request {
        Request { is_exact: self.exact_receives, ..Request::from_call(call, self.timeout) }
    }
}

impl Group {
    /// Makes `calls` as one batch, and returns the receipt of its last receive. Calls on NCCL complete after
    /// this returns, and all others before.
    pub fn run_calls(
        self: &Arc<Self>,
        calls: &mut [Call<'_>],
        defaults: &CallDefaults,
    ) -> Result<Option<Receipt>> {
        self.context.check_process()?;
        self.dispatch_calls(calls, defaults).map_err(|error| self.report_error(error))
    }

    /// As [`run_calls`](Self::run_calls), for one call.
    pub fn run_call(
        self: &Arc<Self>,
        call: &mut Call<'_>,
        defaults: &CallDefaults,
    ) -> Result<Option<Receipt>> {
        self.context.check_process()?;
        self.dispatch_calls(std::slice::from_mut(call), defaults).map_err(|error| self.report_error(error))
    }

    /// Excludes other threads' collectives until the guard is dropped. Used by methods that issue several
    /// collectives; `operation` is the first of them.
    pub fn enter_composite_call(&self, operation: Operation) -> Result<SequenceGuard<'_>> {
        self.context.check_process()?;
        self.enter_collective(operation).map_err(|error| self.report_error(error))
    }

    /// Rejects a call whose arguments never became a [`Call`]. A collective still takes its number, so that it
    /// cannot pair with a later call of another rank.
    pub fn reject_call(&self, operation: Operation, reason: String) -> Error {
        let error = Error::Argument(format!("{operation}: {}", Text::from_description(&reason).0));
        let call = Call::from_operation(operation);
        match call.is_collective().then(|| self.enter_composite_call(operation)).transpose() {
            Ok(_guard) => self.reject_batch(
                &call,
                call.is_collective(),
                &CallDefaults::from_timeout(Duration::MAX),
                error,
            ),
            Err(error) => error,
        }
    }

    /// Fails the group with `error`, which a call for `operation` met before it was numbered or between its
    /// collectives. The other ranks may already be waiting in the next collective.
    pub fn fail_call(&self, operation: Operation, error: Error) -> Error {
        self.report_error(self.fail_unnumbered_call(operation, error))
    }

    /// Validates a send or a receive on host buffers that is not part of a batch.
    pub(super) fn validate_request(&self, call: &Call<'_>, defaults: &CallDefaults) -> Result<Request> {
        let result = call.check_arguments(self.context.rank, self.context.get_size()).and_then(|()| {
            let reason = "device buffers need `send` or `receive`, which are asynchronous on their stream";
            call.get_stream().is_none().ok_or_else(|| Error::Argument(reason.into()))
        });
        result.map_err(|error| self.reject_batch(call, false, defaults, error))?;
        Ok(defaults.make_request(call))
    }

    /// Always inlined, so that [`run_call`](Self::run_call) gets a copy without the loops.
    #[inline(always)]
    fn dispatch_calls(
        self: &Arc<Self>,
        calls: &mut [Call<'_>],
        defaults: &CallDefaults,
    ) -> Result<Option<Receipt>> {
        let first_collective = calls.iter().find(|call| call.is_collective());
        let guard = match first_collective {
            Some(call) => Some(self.enter_collective(call.operation)?),
            None => None,
        };
        for call in calls.iter() {
            call.check_arguments(self.context.rank, self.context.get_size())
                .map_err(|error| self.reject_batch(call, guard.is_some(), defaults, error))?;
        }
        if calls.iter().all(|call| call.get_stream().is_none()) {
            self.run_on_host(calls, defaults)
        } else {
            self.run_on_device(calls, guard.is_some(), defaults)
        }
    }

    /// Runs calls that have passed the checks of every backend, and of which some have device buffers.
    #[inline(never)]
    fn run_on_device(
        self: &Arc<Self>,
        calls: &mut [Call<'_>],
        has_collectives: bool,
        defaults: &CallDefaults,
    ) -> Result<Option<Receipt>> {
        let address = calls.iter().find_map(Call::get_device_address);
        let backend = self.get_or_negotiate_backend(address, defaults.get_timeout(&calls[0]))?;
        let Some(nccl) = &backend.nccl else { return self.run_staged(backend, calls, defaults) };
        for call in calls.iter() {
            nccl.check_call(call)
                .map_err(|error| self.reject_batch(call, has_collectives, defaults, error))?;
        }
        let receipt = calls
            .iter()
            .rfind(|call| call.operation == Operation::Receive)
            .map(|call| Receipt { from: call.peer.unwrap_or(0), count: call.output.count() });
        // Each call's backend depends on that call alone, because a peer may batch its calls differently.
        let is_supported =
            |call: &Call<'_>| nccl.get_unsupported_reason(call, defaults.reproducible).is_none();
        if !calls.iter().all(is_supported) {
            calls.sort_by_key(Call::is_collective);
        }
        for run in calls.chunk_by_mut(|first, second| is_supported(first) && is_supported(second)) {
            match is_supported(&run[0]) {
                true => self.run_on_nccl(backend, nccl, run, defaults)?,
                false => self.run_collective(&mut run[0], defaults)?,
            }
        }
        Ok(receipt)
    }

    /// Runs validated calls without NCCL. Sends and receives must have host buffers, and all start first.
    #[inline(always)]
    pub(super) fn run_on_host(
        self: &Arc<Self>,
        calls: &mut [Call<'_>],
        defaults: &CallDefaults,
    ) -> Result<Option<Receipt>> {
        if calls.iter().all(Call::is_collective) {
            for call in calls {
                self.run_collective(call, defaults)?;
            }
            return Ok(None);
        }
        self.run_with_messages(calls, defaults)
    }

    fn run_with_messages(
        self: &Arc<Self>,
        calls: &mut [Call<'_>],
        defaults: &CallDefaults,
    ) -> Result<Option<Receipt>> {
        let (messages, mut requests) =
            (calls.iter().filter(|call| !call.is_collective()), SmallVec::<_, 2>::new());
        // Collecting a filtered iterator into a `SmallVec` is measurably slower.
        for call in messages.clone() {
            requests.push(defaults.make_request(call));
        }
        // SAFETY: `transfers` completes every transfer before this function returns or unwinds.
        let buffers = messages.map(|call| unsafe { BorrowedBuffer::from_call(call) });
        let transfers = self
            .point_to_point
            .start_blocking_transfers(&self.context, requests.iter().copied().zip(buffers));
        if requests.len() < calls.len() {
            transfers.add_to_background(&requests);
            self.start_progress_thread();
            let mut collectives = calls.iter_mut().filter(|call| call.is_collective());
            collectives.try_for_each(|call| self.run_collective(call, defaults))?;
        }
        transfers.wait_all(&requests)
    }

    /// Runs validated calls, of which some have device buffers, in a group that has no NCCL communicator.
    fn run_staged(
        self: &Arc<Self>,
        backend: &NegotiatedBackend,
        calls: &mut [Call<'_>],
        defaults: &CallDefaults,
    ) -> Result<Option<Receipt>> {
        if calls.iter().all(|call| call.is_collective() || call.get_stream().is_none()) {
            return self.run_on_host(calls, defaults);
        }
        let mut copies = ActiveCall::new(&*self.context.state, Signature::bare(0, calls[0].operation), 0);
        let mut waiter = Waiter::new(&self.context, copies.signature, defaults.timeout);
        let result = backend.device.as_deref().ok_or_else(make_missing_gpu_error).and_then(|device| {
            let run = |host_calls: &mut [Call<'_>]| self.run_on_host(host_calls, defaults);
            device.run_in_context(|| gpu::stage_messages(device, calls, &mut waiter, run))
        });
        // The calls on the host copies have recorded their own outcomes.
        match result {
            Err(error) if self.context.state.outcomes.get_fatal_error().is_none() => {
                Err(copies.fail_call(error))
            }
            result => {
                copies.cancel_call();
                result
            }
        }
    }

    /// Runs one validated collective on a host backend. The caller holds the sequence guard.
    #[inline(always)]
    fn run_collective(&self, call: &mut Call<'_>, defaults: &CallDefaults) -> Result<()> {
        let state = &*self.context.state;
        let mut active_call = self.start_call(state, call, call.is_collective(), defaults);
        let mut waiter = Waiter::new(&self.context, active_call.signature, defaults.get_timeout(call));
        let result = (|| {
            let device = self.prepare_host_collective(call, defaults)?;
            let mut backends = state.interrupt_hook.lock_interruptibly(&self.host_backends)?;
            self.verify_nccl_calls(&mut backends)?;
            waiter.check_group()?;
            active_call.backend = backends.run_collective(call, device, &mut waiter)?;
            self.sequencer.check_no_overlap(state)
        })();
        drop(waiter);
        active_call.complete_call(result)
    }

    /// Starts the lifecycle of `call`. If `is_numbered`, the caller holds the sequence guard.
    #[inline(always)]
    pub(super) fn start_call<G: Deref<Target = GroupState>>(
        &self,
        state: G,
        call: &Call<'_>,
        is_numbered: bool,
        defaults: &CallDefaults,
    ) -> ActiveCall<G> {
        let number = if is_numbered { state.allocate_call_number() } else { 0 };
        let algorithm = if defaults.reproducible {
            Algorithm::Direct
        } else {
            call.algorithm.unwrap_or(defaults.algorithm)
        };
        let mut signature = call.make_signature(number, self.context.get_size(), algorithm);
        signature.on_gpu = call.get_stream().is_some() && self.get_nccl().is_some();
        if call.label_digest == 0 {
            signature.layout ^= defaults.label_digest;
        }
        ActiveCall::new(state, signature, call.get_byte_count())
    }

    /// Rejects the batch that contains `call`. A batch with collectives takes one number.
    #[cold]
    fn reject_batch(
        &self,
        call: &Call<'_>,
        has_collectives: bool,
        defaults: &CallDefaults,
        error: Error,
    ) -> Error {
        self.start_call(&*self.context.state, call, has_collectives, defaults).reject_call(error)
    }

    /// A collective that cannot enter has no number, so its rank is out of step and the group fails.
    #[inline(always)]
    fn enter_collective(&self, operation: Operation) -> Result<SequenceGuard<'_>> {
        self.sequencer
            .enter_collective(&self.context.state)
            .map_err(|error| self.fail_unnumbered_call(operation, error))
    }

    #[cold]
    pub(super) fn fail_unnumbered_call(&self, operation: Operation, error: Error) -> Error {
        ActiveCall::new(&*self.context.state, Signature::bare(0, operation), 0).fail_call(error)
    }

    /// Records that `error` is being returned to the caller.
    #[cold]
    pub(super) fn report_error(&self, error: Error) -> Error {
        self.context.state.mark_reported(&error);
        error
    }
}
