//! The wait strategy of a call: spin, then yield, then sleep in the kernel. Every wait checks for group
//! failure, for its timeout and for a user interrupt.

mod migration;
mod yielding;

use std::time::{Duration, Instant};

use ringleader_shared::call::{PackedSignature, Signature};
use ringleader_shared::failure::{Failure, Side};
use ringleader_shared::message::{TimeoutReport, ToCoordinator};

use crate::context::GroupContext;
use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_shared::timer::ActiveTimer;
use ringleader_sys::clock::Ticks;
use ringleader_transport::network::SleepGuard;
use ringleader_transport::shm::RoundWaiter;

/// The number of polls before the first yield: a few microseconds on shared memory, tens with a network.
const MAX_SPIN_COUNT: u32 = 100;

/// How long to yield before sleeping. After this, a wakeup latency of tens of microseconds is negligible.
const YIELD_DURATION: Duration = Duration::from_millis(1);

/// Bounds each sleep, so that user interrupts are detected.
const MAX_SLEEP_DURATION: Duration = Duration::from_millis(100);

/// The sleep duration when polling a condition that does not ring the doorbell, such as a custom backend.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// The additional wait after a timeout, in which the coordinator identifies the missing ranks.
const TIMEOUT_REPORT_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The result of one poll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Done,
    Advanced,
    Stalled,
}

impl Progress {
    #[inline]
    pub fn new(is_done: bool, has_progressed: bool) -> Self {
        match (is_done, has_progressed) {
            (true, _) => Self::Done,
            (false, true) => Self::Advanced,
            (false, false) => Self::Stalled,
        }
    }

    #[inline]
    pub fn from_done(is_done: bool) -> Self {
        Self::new(is_done, false)
    }
}

/// The state of an interval without progress during a wait.
#[derive(Default)]
struct Stall<'a> {
    start_time: Option<Instant>,
    /// Held across consecutive sleeps, because each acquisition wakes the network thread.
    sleep_guard: Option<SleepGuard<'a>>,
}

/// The wait state of one call. It does not read the clock until the spin phase has ended.
pub struct Waiter<'a> {
    context: &'a GroupContext,
    signature: Signature,
    /// The enclosing call of a nested collective. It is reported instead, as ranks may be in different ones.
    parent_signature: Option<Box<Signature>>,
    timeout: Duration,
    timer: ActiveTimer,
    max_sleep: Duration,
    /// The time of the first sleep.
    blocked_since: Option<Ticks>,
    has_reported_timeout: bool,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(context: &'a GroupContext, signature: Signature, timeout: Duration) -> Self {
        Self {
            context,
            signature,
            parent_signature: None,
            timeout,
            timer: ActiveTimer::default(),
            max_sleep: MAX_SLEEP_DURATION,
            blocked_since: None,
            has_reported_timeout: false,
        }
    }

    /// Returns a waiter for a later stage of the same call, with the remaining timeout.
    pub fn create_stage_waiter(&self) -> Self {
        let mut stage =
            Self::new(self.context, self.signature, self.timeout.saturating_sub(self.timer.get_elapsed()));
        stage.parent_signature = self.parent_signature.clone();
        stage
    }

    /// Validates `call`, a nested collective of a custom backend, and returns a waiter for it.
    pub fn create_nested_waiter(&self, call: &Call<'_>) -> Result<Self> {
        call.check_arguments(self.context.rank, self.context.get_size())?;
        let algorithm = call.algorithm.unwrap_or(self.signature.algorithm);
        let signature = call.make_signature(self.signature.number, self.context.get_size(), algorithm);
        let mut nested = Self::new(self.context, signature, self.timeout);
        nested.parent_signature = Some(Box::new(self.get_outer_signature()));
        Ok(nested)
    }

    fn get_outer_signature(&self) -> Signature {
        *self.parent_signature.as_deref().unwrap_or(&self.signature)
    }

    #[inline]
    pub fn get_context(&self) -> &'a GroupContext {
        self.context
    }

    #[inline]
    pub fn get_signature(&self) -> &Signature {
        &self.signature
    }

    /// Calls `poll` until it returns `Done`. `peer` is the awaited rank, if there is exactly one.
    #[inline]
    pub fn wait_until(
        &mut self,
        peer: Option<usize>,
        mut poll: impl FnMut() -> Result<Progress>,
    ) -> Result<()> {
        let (mut spin_count, mut stall) = (0, Stall::default());
        loop {
            match poll()? {
                Progress::Done => return Ok(()),
                Progress::Advanced => (spin_count, stall) = (0, Stall::default()),
                Progress::Stalled if spin_count < MAX_SPIN_COUNT && !self.context.is_oversubscribed => {
                    spin_count += 1;
                    std::hint::spin_loop();
                }
                Progress::Stalled => match self.yield_or_sleep(peer, &mut stall, &mut poll)? {
                    Progress::Done => return Ok(()),
                    Progress::Advanced => (spin_count, stall) = (0, Stall::default()),
                    Progress::Stalled => {}
                },
            }
            if let Some(network) = &self.context.network {
                network.make_progress();
            }
        }
    }

    /// Calls `poll` at least every `POLL_INTERVAL`, for conditions that do not ring the doorbell.
    pub fn poll_until(&mut self, poll: impl FnMut() -> Result<Progress>) -> Result<()> {
        self.max_sleep = POLL_INTERVAL;
        let result = self.wait_until(None, poll);
        self.max_sleep = MAX_SLEEP_DURATION;
        result
    }

    #[inline(never)]
    fn yield_or_sleep(
        &mut self,
        peer: Option<usize>,
        stall: &mut Stall<'a>,
        poll: &mut dyn FnMut() -> Result<Progress>,
    ) -> Result<Progress> {
        if let Err(error) = self.check_group() {
            // Data that a peer sent before the group failed is still valid, so poll once more.
            return poll()
                .and_then(|progress| if progress == Progress::Stalled { Err(error) } else { Ok(progress) });
        }
        let (now, is_first) = (Instant::now(), stall.start_time.is_none());
        if now - *stall.start_time.get_or_insert(now) < YIELD_DURATION && yielding::should_yield() {
            std::thread::yield_now();
            let yield_duration = now.elapsed();
            self.context.state.outcomes.recorder.record_wait(yield_duration);
            yielding::record_yield(is_first, yield_duration > YIELD_DURATION);
            if is_first && !self.context.is_oversubscribed {
                migration::record_wait();
            }
            return Ok(Progress::Stalled);
        }

        let start_time = Instant::now();
        if let Some(network) = &self.context.network {
            stall
                .sleep_guard
                .get_or_insert_with(|| network.register_sleeping_thread(self.context.get_doorbell()));
        }
        let mut progress = Ok(Progress::Stalled);
        let is_ready = || {
            progress = poll();
            self.context.flush_network();
            !matches!(progress, Ok(Progress::Stalled)) || self.check_group().is_err()
        };
        let remaining_time = self.timeout.checked_sub(self.timer.get_elapsed()).unwrap_or(self.max_sleep);
        self.context.get_doorbell().sleep_unless_ready(is_ready, self.max_sleep.min(remaining_time));
        if matches!(progress, Ok(Progress::Stalled)) {
            self.record_sleep(peer, start_time.elapsed())?;
        }
        progress
    }

    /// Fails if the group has terminated, or if a member left without completing this call.
    #[inline(always)]
    pub fn check_group(&self) -> Result<()> {
        let state = &self.context.state;
        // Read the departed ranks first, because a leave message may also set the termination error.
        match (state.find_departed_rank(self.signature.number), state.get_termination_error()) {
            (None, None) => Ok(()),
            (_, Some(reason)) => Err(reason.clone()),
            (Some(rank), None) => Err(Failure::Left(self.context.plan.get_identity(rank)).into()),
        }
    }

    /// Adds `sleep_duration` to the wait time. Fails on a user interrupt or when the timeout has expired.
    pub fn record_sleep(&mut self, peer: Option<usize>, sleep_duration: Duration) -> Result<()> {
        let GroupContext { rank_context, state, plan, global_ranks: ranks, .. } = self.context;
        let number = self.signature.number;
        state.outcomes.recorder.record_wait(sleep_duration);
        if self.blocked_since.is_none() {
            let peer = peer.filter(|_| number == 0).map(|peer| ranks[peer]);
            state.add_blocked_call(
                self.get_outer_signature(),
                peer,
                *self.blocked_since.insert(Ticks::read_clock()),
            );
        }
        state.interrupt_hook.check_interrupt()?;
        let wait_time = self.timer.advance_by(sleep_duration);
        if wait_time < self.timeout {
            return Ok(());
        }
        if number != 0 && !self.has_reported_timeout && rank_context.control_plane.has_coordinator() {
            self.has_reported_timeout = true;
            let report = TimeoutReport {
                group: state.id,
                members: ranks.clone(),
                call_number: number,
                timeout: self.timeout,
            };
            rank_context.control_plane.send_to_coordinator(ToCoordinator::TimedOut(plan.id, report));
        }
        if self.has_reported_timeout && wait_time - self.timeout < TIMEOUT_REPORT_GRACE_PERIOD {
            return Ok(());
        }
        let missing = peer.map(|peer| self.context.get_identity(peer)).into_iter().collect();
        Err(Failure::TimedOut { after: self.timeout, missing }.into())
    }
}

impl RoundWaiter for Waiter<'_> {
    #[inline]
    fn pack_signature(&self) -> PackedSignature {
        self.signature.pack()
    }

    #[inline]
    fn wait_for_peer(&mut self, peer: usize, is_ready: impl Fn() -> bool) -> Result<()> {
        self.wait_until(Some(peer), || Ok(Progress::from_done(is_ready())))
    }

    /// Returns the error for a `peer_signature` from rank `peer` that differs from this call's signature.
    #[cold]
    fn make_mismatch_error(&self, peer: usize, peer_signature: PackedSignature) -> Error {
        let make_side =
            |rank: usize, call| Side { rank: self.context.global_ranks[rank], call, refused: false };
        match Signature::unpack(peer_signature) {
            Some(call) => {
                Failure::Mismatch(vec![make_side(self.context.rank, self.signature), make_side(peer, call)])
                    .into()
            }
            None => self.context.make_protocol_error(peer).into(),
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(start_time) = self.blocked_since {
            self.context.state.remove_blocked_call(start_time);
        }
    }
}
