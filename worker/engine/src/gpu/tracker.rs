//! NCCL calls between their return to the caller and their completion.
//!
//! NCCL compares no arguments and reports no dead peer. So a call succeeds only when its signature has been
//! compared with the other ranks', its CUDA event has completed, and after that neither NCCL nor the group has
//! failed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringleader_core::buffer::ElementType;
use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_core::group_state::{GroupState, ReportGeneration};
use ringleader_core::handle::Promise;
use ringleader_core::lifecycle::ActiveCall;
use ringleader_core::stream::Stream;
use ringleader_shared::call::{Operation, Signature};
use ringleader_shared::failure::Failure;
use ringleader_shared::timer::ActiveTimer;
use smallvec::SmallVec;

use super::device::{Device, Event};
use super::nccl::Nccl;
use crate::native::PairCounts;

/// A call waits while this many launches are incomplete. CUDA's own launch queue is longer, so NCCL never blocks
/// a thread where it could not be woken.
pub const MAX_BACKLOG: usize = 512;

/// The number of live completion handles that can wait for one launch.
const MAX_PROMISES: usize = 4096;

/// The arguments of a call that the other ranks must agree with.
#[derive(Clone)]
pub struct Verification {
    pub signature: Signature,
    pub tag: u64,
    pub element_type: ElementType,
    pub pair_counts: Option<PairCounts>,
    pub timeout: Duration,
}

impl Verification {
    #[inline]
    pub fn new(call: &Call<'_>, signature: Signature, timeout: Duration) -> Self {
        let (element_type, pair_counts) = (call.input.get_element_type(), PairCounts::from_call(call));
        Self { signature, tag: call.tag, element_type, pair_counts, timeout }
    }
}

type ActiveCalls = SmallVec<ActiveCall<Arc<GroupState>>, 1>;

/// The calls of one NCCL group.
struct Launch {
    calls: ActiveCalls,
    /// One for each stream, recorded after the calls.
    events: SmallVec<Event, 1>,
    /// The value of `State::verified_count` from which the calls are verified.
    required_verified_count: u64,
    timeout: Duration,
    generation: ReportGeneration,
    /// Resolved when this launch completes. At most `MAX_PROMISES`.
    promises: Vec<Promise<()>>,
}

#[derive(Default)]
pub struct GpuCallTracker(Mutex<State>);

#[derive(Default)]
struct State {
    /// One for each call of `launches`, and of the launch that is being enqueued, that is not verified yet.
    unverified_calls: VecDeque<Verification>,
    verified_count: u64,
    /// Oldest first. `MAX_BACKLOG` bounds the length.
    launches: VecDeque<Launch>,
    /// At most `MAX_BACKLOG` unused events.
    event_pool: Vec<Event>,
    /// Whether NCCL may have kernels of calls that are not in `launches` yet.
    is_enqueuing: bool,
    /// The time for which the oldest launch has been polled.
    timer: ActiveTimer,
    /// Set before NCCL is aborted, after which a completed event does not mean success.
    is_aborting: bool,
}

impl GpuCallTracker {
    /// Queues the verifications of one batch: sends first and receives last, so that its order cannot deadlock.
    #[inline]
    pub fn register_verifications(&self, verifications: impl Iterator<Item = Verification>) {
        let mut verifications: SmallVec<_, 2> = verifications.collect();
        verifications.sort_by_key(|Verification { signature, .. }| {
            (signature.operation != Operation::Send, signature.operation == Operation::Receive)
        });
        let mut state = self.0.lock();
        state.unverified_calls.extend(verifications);
        state.is_enqueuing = true;
    }

    /// Takes `calls`, which have just been enqueued on `streams`, unless it fails. The GPU must be current.
    #[inline]
    pub fn track_calls(
        &self,
        device: &Device,
        calls: &mut ActiveCalls,
        streams: impl Iterator<Item = Stream>,
        timeout: Duration,
        group: &GroupState,
    ) -> Result<()> {
        let mut state = self.0.lock();
        let (mut recorded_streams, mut events) = (SmallVec::<_, 2>::new(), SmallVec::new());
        for stream in streams {
            if !recorded_streams.contains(&stream) {
                let event = state.event_pool.pop().map_or_else(|| device.create_event(), Ok)?;
                event.record_on_stream(stream)?;
                recorded_streams.push(stream);
                events.push(event);
            }
        }
        let required_verified_count = state.verified_count + state.unverified_calls.len() as u64;
        let (calls, generation) = (std::mem::take(calls), group.get_report_generation());
        let promises = Vec::new();
        state.is_enqueuing = false;
        state.launches.push_back(Launch {
            calls,
            events,
            required_verified_count,
            timeout,
            generation,
            promises,
        });
        Ok(())
    }

    /// Resolves `promise` when the calls made so far have completed.
    pub fn register_promise(&self, promise: Promise<()>, group: &GroupState) {
        let mut state = self.0.lock();
        let Some(Launch { promises, .. }) = state.launches.back_mut() else {
            return promise.set_result(group.check_no_call_failed());
        };
        if promises.len() == MAX_PROMISES {
            // No one reads these results, and `fail_calls` reports an error without them.
            promises
                .extract_if(.., |promise| promise.is_abandoned())
                .for_each(|promise| promise.set_result(Ok(())));
        }
        match promises.len() < MAX_PROMISES {
            true => promises.push(promise),
            false => promise.set_result(Err(Error::Argument(format!(
                "{MAX_PROMISES} completion handles already wait for the last GPU call, which is the limit"
            )))),
        }
    }

    /// Returns the number of launches that have not completed.
    #[inline]
    pub fn get_backlog(&self) -> usize {
        self.0.lock().launches.len()
    }

    /// Passes the verifications registered so far to `verify`, in order. Only one thread at a time may call this.
    pub fn verify_calls(&self, mut verify: impl FnMut(&Verification) -> Result<()>) -> Result<()> {
        let count = self.0.lock().unverified_calls.len();
        for _ in 0..count {
            let Some(verification) = self.0.lock().unverified_calls.front().cloned() else { break };
            verify(&verification)?;
            let mut state = self.0.lock();
            state.unverified_calls.pop_front();
            state.verified_count += 1;
        }
        Ok(())
    }

    /// Completes the calls that have succeeded. Fails if NCCL or the group has failed, or if the oldest call has
    /// timed out. The GPU must be current.
    pub fn poll_calls(&self, nccl: &Nccl, group: &GroupState) -> Result<()> {
        loop {
            let mut state = self.0.lock();
            let has_finished = match state.launches.front() {
                Some(launch) if launch.required_verified_count <= state.verified_count => launch
                    .events
                    .iter()
                    .try_fold(true, |all, event| Ok::<_, Error>(all && event.is_complete()?))?,
                _ => false,
            };
            // These checks follow the query of the events, because a failure also completes them.
            if let Some(error) = group.get_termination_error() {
                return Err(error.clone());
            }
            if !nccl.try_check_health()? || state.is_aborting {
                return Ok(());
            }
            let Some(launch) = state.launches.pop_front_if(|_| has_finished) else {
                return state.check_timeout();
            };
            state.timer = ActiveTimer::default();
            state.event_pool.extend(launch.events);
            state.event_pool.truncate(MAX_BACKLOG);
            launch.calls.into_iter().try_for_each(|mut call| call.complete_call(Ok(())))?;
            // A promise runs its waker, which may call into the group.
            drop(state);
            launch.promises.into_iter().for_each(|promise| promise.set_result(Ok(())));
        }
    }

    /// Prevents any call from succeeding from now on. Returns whether a kernel may still be running.
    pub fn stop_completions(&self) -> bool {
        let mut state = self.0.lock();
        state.is_aborting = true;
        state.is_enqueuing || !state.launches.is_empty()
    }

    /// Fails all calls. No thread sees the empty backlog before it can see their error.
    pub fn fail_calls(&self, error: &Error, group: &GroupState) {
        let mut state = self.0.lock();
        state.unverified_calls.clear();
        state.is_enqueuing = false;
        let mut failed_promises = Vec::new();
        for launch in state.launches.drain(..) {
            let errors: Vec<_> = launch.calls.into_iter().map(|call| call.fail_call(error.clone())).collect();
            group.defer_detached_error(launch.generation, &errors[0]);
            failed_promises.extend(launch.promises.into_iter().map(|promise| (promise, errors[0].clone())));
        }
        drop(state);
        failed_promises.into_iter().for_each(|(promise, error)| promise.set_result(Err(error)));
    }
}

impl State {
    fn check_timeout(&mut self) -> Result<()> {
        let Some(launch) = self.launches.front() else { return Ok(()) };
        // The verification has a timeout too, and its error names the missing ranks.
        if self.timer.advance_to(Instant::now()) > launch.timeout
            && launch.required_verified_count <= self.verified_count
        {
            let failure = Failure::TimedOut { after: launch.timeout, missing: Vec::new() };
            return Err(Error::from(failure).with_call(&launch.calls[0].signature));
        }
        Ok(())
    }
}
