//! NCCL as a group's backend, and the threads that verify and complete its calls.

use std::sync::Arc;
use std::time::Duration;

use ringleader_core::buffer::ElementType;
use ringleader_core::call::{Call, ENVELOPE_TAG};
use ringleader_core::error::{Error, Result};
use ringleader_core::handle::{Handle, create_handle, make_failed_handle};
use ringleader_shared::call::Operation;
use ringleader_shared::call::Signature;
use ringleader_shared::failure::Failure;
use ringleader_shared::ids::Text;
use ringleader_shared::rank_metrics::BackendKind;
use smallvec::SmallVec;

use super::host::HostBackends;
use super::{CallDefaults, Group, block_lists};
use crate::gpu::{Device, MAX_BACKLOG, Nccl, NegotiatedBackend, Verification};
use crate::point_to_point::{BorrowedBuffer, Request};
use crate::wait::{Progress, Waiter};

/// The threads' polling intervals with and without incomplete calls. They are never woken, because that would
/// cost the caller more than the call.
const BUSY_POLL_INTERVAL: Duration = Duration::from_micros(500);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How long an error of NCCL, which reports a dead peer as a broken connection, waits for the membership event
/// that names the rank.
const MEMBERSHIP_EVENT_TIMEOUT: Duration = Duration::from_millis(200);

/// The delay between a failure and the abort of running kernels. An aborted kernel can pass unreduced data to a
/// peer and so let the peer's kernel end, and the peer should know of the failure by then.
const ABORT_DELAY: Duration = Duration::from_millis(50);

impl Group {
    /// Returns the backend for device buffers. The first use waits until all members have agreed on it.
    pub fn negotiate_gpu_backend(self: &Arc<Self>, timeout: Duration) -> Result<&NegotiatedBackend> {
        self.context.check_process()?;
        self.get_or_negotiate_backend(None, timeout).map_err(|error| self.report_error(error))
    }

    /// `address` is that of a device buffer, which selects the rank's GPU unless the user has named one.
    pub(super) fn get_or_negotiate_backend(
        self: &Arc<Self>,
        address: Option<u64>,
        timeout: Duration,
    ) -> Result<&NegotiatedBackend> {
        if let Some(backend) = self.gpu_backend.get() {
            return Ok(backend);
        }
        let negotiate = || {
            let _guard = self.sequencer.lock_order(&self.context.state)?;
            if let Some(backend) = self.gpu_backend.get() {
                return Ok(backend);
            }
            let backend = NegotiatedBackend::negotiate_backend(&self.context, address, timeout)?;
            let backend = self.gpu_backend.get_or_init(|| backend);
            if backend.nccl.is_some() {
                // A verification waits for the peers, and must not delay the completion of earlier calls.
                self.spawn_polling_thread("rl-verifier", Self::try_verify_nccl_calls)?;
                self.spawn_polling_thread("rl-watchdog", Self::poll_nccl_calls)?;
            }
            Ok(backend)
        };
        negotiate().map_err(|error| self.fail_unnumbered_call(Operation::NewGroup, error))
    }

    /// Starts a thread that calls `poll` until the group terminates or is dropped, and aborts NCCL if it fails.
    fn spawn_polling_thread(self: &Arc<Self>, name: &str, poll: fn(&Self) -> Result<()>) -> Result<()> {
        let group = Arc::downgrade(self);
        let run_thread = move || {
            while let Some(group) = group.upgrade() {
                let check_group = || group.context.state.get_termination_error().cloned().map_or(Ok(()), Err);
                if let Err(error) = poll(&group).and_then(|()| check_group()) {
                    group.abort_nccl(error);
                    return;
                }
                let is_busy = group.get_gpu_backlog() > 0;
                drop(group);
                std::thread::sleep(if is_busy { BUSY_POLL_INTERVAL } else { IDLE_POLL_INTERVAL });
            }
        };
        let thread = std::thread::Builder::new().name(name.into());
        thread.spawn(run_thread).map(drop).map_err(Error::wrap_system_error("start a thread"))
    }

    #[inline]
    pub fn get_nccl(&self) -> Option<&Nccl> {
        self.gpu_backend.get()?.nccl.as_ref()
    }

    /// Returns a handle that completes with the NCCL calls made so far.
    pub fn create_gpu_completion_handle(&self) -> Handle<()> {
        if let Err(error) = self.context.check_process() {
            return make_failed_handle(error);
        }
        let (handle, promise) = create_handle(&self.context.state, None, None);
        match self.gpu_backend.get().filter(|backend| backend.nccl.is_some()) {
            Some(backend) => backend.tracker.register_promise(promise, &self.context.state),
            None => promise.set_result(self.context.state.check_no_call_failed()),
        }
        handle
    }

    /// Enqueues validated calls as one NCCL group, and hands them to the tracker, which completes them.
    #[inline]
    pub(super) fn run_on_nccl(
        &self,
        backend: &NegotiatedBackend,
        nccl: &Nccl,
        calls: &[Call<'_>],
        defaults: &CallDefaults,
    ) -> Result<()> {
        let state = &self.context.state;
        let start_call = |call: &Call<'_>| {
            let mut active_call = self.start_call(state.clone(), call, call.is_collective(), defaults);
            active_call.backend = BackendKind::Nccl;
            active_call
        };
        let mut active_calls: SmallVec<_, 1> = calls.iter().map(start_call).collect();
        let (first_signature, timeout) = (active_calls[0].signature, defaults.get_timeout(&calls[0]));
        let mut waiter = Waiter::new(&self.context, first_signature, timeout);
        let result = (|| {
            self.sequencer.wait_for_queue(state)?;
            self.wait_for_nccl_calls(MAX_BACKLOG)?;
            nccl.with_comm(|comm| {
                waiter.check_group()?;
                // Verification starts first, because enqueuing may block on ranks that made other calls.
                backend.tracker.register_verifications(calls.iter().zip(&active_calls).map(
                    |(call, active_call)| {
                        Verification::new(call, active_call.signature, defaults.get_timeout(call))
                    },
                ));
                block_lists::enqueue_packed_on_device(calls, |calls| {
                    nccl.enqueue_calls(comm, calls, &mut waiter)
                })?;
                self.sequencer.check_no_overlap(state)?;
                let streams = calls.iter().filter_map(Call::get_stream);
                backend.tracker.track_calls(&nccl.device, &mut active_calls, streams, timeout, state)
            })
        })();
        result.map_err(|error| {
            let error = self.abort_nccl(error);
            let errors: Vec<_> = active_calls.into_iter().map(|call| call.fail_call(error.clone())).collect();
            // If an earlier call has failed, it is the one to name.
            state.outcomes.get_fatal_error().or(errors.into_iter().next()).unwrap_or(error)
        })
    }

    /// Does what a collective on a host backend needs from the GPU backend first. Returns the rank's GPU.
    #[inline]
    pub(super) fn prepare_host_collective(
        &self,
        call: &Call<'_>,
        defaults: &CallDefaults,
    ) -> Result<Option<&Device>> {
        let Some(backend) = self.gpu_backend.get() else { return Ok(None) };
        // NCCL skips a collective of no elements, so a barrier waits for the NCCL calls and runs on the host.
        if call.operation == Operation::Barrier {
            self.wait_for_nccl_calls(1)?;
        }
        if let Some(nccl) = backend.nccl.as_ref().filter(|_| call.get_stream().is_some())
            && let Some(reason) = nccl.get_unsupported_reason(call, defaults.reproducible)
        {
            reason.record_fallback(&self.context)?;
        }
        Ok(backend.device.as_deref())
    }

    /// Compares the NCCL calls made so far with those of the other ranks, over the native backend.
    #[inline]
    pub(super) fn verify_nccl_calls(&self, backends: &mut HostBackends) -> Result<()> {
        let Some(backend) = self.gpu_backend.get() else { return Ok(()) };
        let result = backend.tracker.verify_calls(|verification| {
            let Verification { signature, timeout, pair_counts, .. } = verification;
            let mut waiter = Waiter::new(&self.context, *signature, *timeout);
            match signature.number {
                0 => self.verify_envelope(verification),
                _ => backends.native.verify_agreement(pair_counts.as_ref(), &mut waiter),
            }
            .map_err(|error| error.with_call(signature))
        });
        result.map_err(|error| self.abort_nccl(error))
    }

    /// Verifies the NCCL calls, unless another thread holds the host backends.
    fn try_verify_nccl_calls(&self) -> Result<()> {
        self.host_backends.try_lock().map_or(Ok(()), |mut backends| self.verify_nccl_calls(&mut backends))
    }

    /// NCCL matches sends and receives in order, and has no tags. So the sender's tag, count and element type
    /// follow in a message on the host.
    fn verify_envelope(&self, verification: &Verification) -> Result<()> {
        let &Verification { signature, tag, element_type, timeout, .. } = verification;
        let (context, peer) = (&self.context, signature.root.unwrap_or(0) as usize);
        let expected = [tag, signature.count, element_type.to_bits().into()];
        let mut actual = expected;
        let call = match signature.operation {
            Operation::Send => Call::send(&expected, peer, ENVELOPE_TAG),
            _ => Call::receive(&mut actual, peer, ENVELOPE_TAG),
        };
        let request = Request::from_call(&call, timeout);
        // SAFETY: `wait_all` returns only when the transfer has completed, and `call` outlives it.
        let transfer = std::iter::once((request, unsafe { BorrowedBuffer::from_call(&call) }));
        self.point_to_point.start_blocking_transfers(context, transfer).wait_all(&[request])?;
        if actual == expected {
            return Ok(());
        }
        let format_envelope = |[tag, count, type_bits]: [u64; 3]| {
            let element_type = ElementType::from_bits(type_bits as u8)?;
            Some(Text(format!("{} with tag {tag}", element_type.format_count(count))))
        };
        let (from, to) = (context.global_ranks[peer], context.global_ranks[context.rank]);
        Err(match format_envelope(actual).zip(format_envelope(expected)) {
            Some((sent, expected)) => Failure::Miscounted { from, to, sent, expected },
            None => context.make_protocol_error(peer),
        }
        .into())
    }

    /// Waits until fewer than `max_backlog` NCCL calls are incomplete.
    #[inline]
    pub(super) fn wait_for_nccl_calls(&self, max_backlog: usize) -> Result<()> {
        if self.get_gpu_backlog() < max_backlog {
            return Ok(());
        }
        let state = &self.context.state;
        // Each call has a timeout of its own.
        let mut waiter = Waiter::new(&self.context, Signature::bare(0, Operation::Barrier), Duration::MAX);
        let result = (|| {
            self.verify_nccl_calls(&mut *state.interrupt_hook.lock_interruptibly(&self.host_backends)?)?;
            waiter.poll_until(|| {
                self.poll_nccl_calls().map(|()| Progress::from_done(self.get_gpu_backlog() < max_backlog))
            })
        })();
        // The backlog also empties when the watchdog fails its calls.
        result.map_err(|error| self.abort_nccl(error)).and_then(|()| state.check_no_call_failed())
    }

    /// Fails the incomplete NCCL calls now if they cannot succeed. A stream may already have passed such a call
    /// before the watchdog notices.
    pub(super) fn detect_nccl_failure(&self) {
        if self.get_gpu_backlog() > 0
            && let Err(error) = self.poll_nccl_calls()
        {
            self.abort_nccl(error);
        }
    }

    /// Flushes the sends that NCCL still buffers. A failure fails the group, and stays unreported.
    pub(super) fn finalize_nccl(&self) {
        let state = &self.context.state;
        let Some(nccl) = self.get_nccl().filter(|_| !state.is_terminated()) else { return };
        let (signature, generation) = (Signature::bare(0, Operation::Send), state.get_report_generation());
        let mut waiter = Waiter::new(&self.context, signature, self.context.rank_context.options.timeout);
        if let Err(error) = nccl.finalize_communicator(&mut waiter) {
            state.defer_detached_error(generation, &self.abort_nccl(error));
        }
    }

    /// Completes the NCCL calls that have succeeded. Fails if the others cannot succeed.
    fn poll_nccl_calls(&self) -> Result<()> {
        let Some((backend, nccl)) = self.gpu_backend.get().zip(self.get_nccl()) else { return Ok(()) };
        nccl.device.run_in_context(|| backend.tracker.poll_calls(nccl, &self.context.state))
    }

    #[inline]
    pub(super) fn get_gpu_backlog(&self) -> usize {
        self.gpu_backend.get().map_or(0, |backend| backend.tracker.get_backlog())
    }

    /// Fails the group, aborts NCCL and fails its incomplete calls. On return no stream waits for a peer.
    ///
    /// The abort releases the kernels with undefined output. So the group terminates before it, and no call can
    /// succeed from then on; the calls fail after it, when their buffers are no longer in use.
    #[cold]
    pub(super) fn abort_nccl(&self, error: Error) -> Error {
        let state = &self.context.state;
        let Some((backend, nccl)) = self.gpu_backend.get().zip(self.get_nccl()) else { return error };
        let has_running_kernels = backend.tracker.stop_completions();
        let start_time = std::time::Instant::now();
        while matches!(error, Error::Gpu(_))
            && !state.is_terminated()
            && start_time.elapsed() < MEMBERSHIP_EVENT_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        let is_secondary_error = matches!(error, Error::Gpu(_) | Error::Closed(_));
        let error = state.get_termination_error().filter(|_| is_secondary_error).cloned().unwrap_or(error);
        state.propagate_failure(&error);
        if has_running_kernels {
            std::thread::sleep(ABORT_DELAY);
        }
        let abort_result = nccl.abort_communicator();
        backend.tracker.fail_calls(&error, state);
        if let Err(abort_error) = abort_result {
            state.defer_detached_error(state.get_report_generation(), &abort_error);
        }
        state.outcomes.get_fatal_error().unwrap_or(error)
    }
}
