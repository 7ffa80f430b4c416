//! The supervisor's decisions for one attempt at a job, as a pure state machine: when to replace, signal
//! and kill ranks, whether to restart, and with which status to exit.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use ringleader::WorldSize;

use super::root_cause::{self, FailedRank, JobSummary};
use super::signal_history::{Observer, Recipients, SignalHistory};
use crate::signals::{self, TERMINATION_SIGNALS};

/// Time between a rank's failure and SIGTERM, in which the other ranks can report their own errors.
const ERROR_REPORT_DELAY: Duration = Duration::from_millis(700);

/// Time that a sender has to signal all of the job's processes, one by one, before the signal is relayed.
const RELAY_DELAY: Duration = Duration::from_millis(200);

/// A SIGTERM within this time of the first signal is the same request, arriving by another path.
const DUPLICATE_SIGTERM_WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct PolicyOptions {
    pub grace_period: Duration,
    pub max_restarts: u32,
    pub world_size: WorldSize,
    /// The rank of local rank 0, or `None` in a multi-node elastic job, where the coordinator assigns ranks.
    pub first_rank: Option<usize>,
    pub is_multi_node: bool,
}

/// `job` is `None` if the coordinator is in another process, or does not know the job.
pub enum Event {
    RankStarted {
        local_rank: usize,
        pid: u32,
        is_replacement: bool,
    },
    RankSuspended {
        pid: u32,
        is_suspended: bool,
    },
    RankExited {
        pid: u32,
        status: ExitStatus,
        job: Option<JobSummary>,
    },
    Signal {
        signal: i32,
        observer: Observer,
    },
    /// Another node's launcher has aborted or disconnected, for this reason.
    RemoteFailure(String),
    /// Time has passed. `job` is only needed if [`Policy::has_only_suspended_ranks`].
    Tick {
        job: Option<JobSummary>,
    },
}

/// `recipients` already have `signal`, and must not receive it again.
#[derive(Debug, PartialEq)]
pub enum Effect {
    ReplaceRank { local_rank: usize },
    NotifyRanks { signal: i32, recipients: Recipients },
    TerminateRanks { signal: i32, recipients: Recipients, signal_if_suspended: i32 },
    KillRanks,
    PrintMessage(String),
}

struct RankProcess {
    local_rank: usize,
    is_replacement: bool,
    is_suspended: bool,
    /// Whether the supervisor ended it of its own accord, in which case its exit is not a failure.
    was_terminated: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The ranks receive a termination signal at the deadline.
    Stopping(Instant),
    /// The grace period, which ends at the deadline.
    Terminating(Instant),
    Killed,
}

pub struct Policy {
    options: PolicyOptions,
    restart_count: u32,
    phase: Phase,
    running_ranks: BTreeMap<u32, RankProcess>,
    failed_ranks: Vec<FailedRank>,
    remote_failure: Option<String>,
    has_successful_exit: bool,
    last_exit_time: Option<Instant>,
    /// The first termination signal that the user or a scheduler sent.
    stop_signal: Option<i32>,
    /// Where and when the launcher process observed its first termination signal.
    first_stop_request: Option<(Observer, Instant)>,
    /// For each received signal that does not request termination, the time at which to relay it.
    pending_notifications: BTreeMap<i32, Instant>,
    signal_history: SignalHistory,
}

impl Policy {
    pub fn new(options: PolicyOptions, restart_count: u32) -> Self {
        Self {
            options,
            restart_count,
            phase: Phase::Running,
            running_ranks: BTreeMap::new(),
            failed_ranks: Vec::new(),
            remote_failure: None,
            has_successful_exit: false,
            last_exit_time: None,
            stop_signal: None,
            first_stop_request: None,
            pending_notifications: BTreeMap::new(),
            signal_history: SignalHistory::default(),
        }
    }

    pub fn handle_event(&mut self, event: Event, now: Instant) -> Vec<Effect> {
        match event {
            Event::RankStarted { local_rank, pid, is_replacement } => {
                let process =
                    RankProcess { local_rank, is_replacement, is_suspended: false, was_terminated: false };
                self.running_ranks.insert(pid, process);
            }
            Event::RankSuspended { pid, is_suspended } => {
                self.running_ranks.entry(pid).and_modify(|process| process.is_suspended = is_suspended);
            }
            Event::RankExited { pid, status, job } => return self.handle_rank_exit(pid, status, job, now),
            Event::Signal { signal, observer } => return self.handle_signal(signal, observer, now),
            Event::RemoteFailure(reason) => {
                self.remote_failure.get_or_insert(reason);
                self.schedule_termination(now + ERROR_REPORT_DELAY);
            }
            Event::Tick { job } => return self.handle_tick(job, now),
        }
        Vec::new()
    }

    pub fn get_restart_count(&self) -> u32 {
        self.restart_count
    }

    /// Returns whether the attempt has neither failed nor been asked to stop.
    pub fn is_healthy(&self) -> bool {
        self.phase == Phase::Running
    }

    /// Returns whether `status` is a failure of the rank with `pid` that the supervisor did not cause.
    pub fn is_rank_failure(&self, pid: u32, status: ExitStatus) -> bool {
        !status.success() && self.running_ranks.get(&pid).is_some_and(|process| !process.was_terminated)
    }

    pub fn has_only_suspended_ranks(&self) -> bool {
        !self.running_ranks.is_empty() && self.running_ranks.values().all(|process| process.is_suspended)
    }

    /// Returns whether the attempt is over. A rank's descendants get the grace period too, because the rank
    /// may be a wrapper that exits at the signal, even before the launcher has received it.
    pub fn is_finished(&self, now: Instant, has_descendants: impl FnOnce() -> bool) -> bool {
        let is_wait_over = match self.phase {
            Phase::Running => self.last_exit_time.is_none_or(|time| now >= time + RELAY_DELAY),
            Phase::Stopping(_) | Phase::Terminating(_) => false,
            Phase::Killed => true,
        };
        self.running_ranks.is_empty() && (is_wait_over || !has_descendants())
    }

    /// Returns the root cause, if the finished attempt has failed, and the launcher's exit code.
    pub fn get_outcome(&self, job: Option<&JobSummary>) -> (Option<String>, u8) {
        match (self.stop_signal, self.failed_ranks.first()) {
            (None, _) if self.is_healthy() => (None, 0),
            (None, _) => {
                let (root_cause, exit_code) =
                    root_cause::find_root_cause(&self.failed_ranks, job, self.remote_failure.as_deref());
                (Some(root_cause), exit_code)
            }
            (Some(_), Some(failed_rank)) => (None, signals::get_exit_code(failed_rank.status)),
            (Some(_), None) if self.has_successful_exit && self.phase != Phase::Killed => (None, 0),
            (Some(signal), None) => (None, 128 + signal as u8),
        }
    }

    /// Uses up one restart for `action` and returns the message to print, or `None` if none is left.
    pub fn try_consume_restart(&mut self, action: &str) -> Option<String> {
        (self.restart_count < self.options.max_restarts).then(|| {
            self.restart_count += 1;
            format!("{action} (restart {} of {})", self.restart_count, self.options.max_restarts)
        })
    }

    fn schedule_termination(&mut self, deadline: Instant) {
        if self.is_healthy() {
            self.phase = Phase::Stopping(deadline);
        }
    }

    fn handle_signal(&mut self, signal: i32, observer: Observer, now: Instant) -> Vec<Effect> {
        self.signal_history.record_signal(signal, observer, now);
        if matches!(observer, Observer::Sentinel | Observer::CommandSentinel) {
            return Vec::new();
        }
        if !TERMINATION_SIGNALS.contains(&signal) {
            self.pending_notifications.entry(signal).or_insert(now + RELAY_DELAY);
            return Vec::new();
        }
        if self.stop_signal.is_none() && matches!(self.phase, Phase::Running | Phase::Stopping(_)) {
            self.phase = Phase::Stopping(now + RELAY_DELAY);
        }
        self.stop_signal.get_or_insert(signal);
        // Requests are counted at the launcher process only: the supervisor's signal is a copy of one.
        if observer == Observer::Supervisor {
            return Vec::new();
        }
        let Some((first_observer, first_time)) = self.first_stop_request else {
            self.first_stop_request = Some((observer, now));
            return Vec::new();
        };
        let is_deliberate = match signal {
            // A closed terminal causes several, and is no request to hurry.
            libc::SIGHUP => false,
            libc::SIGTERM => now >= first_time + DUPLICATE_SIGTERM_WINDOW,
            _ => [first_observer, observer] == [Observer::Terminal; 2] || now >= first_time + RELAY_DELAY,
        };
        if !is_deliberate {
            return Vec::new();
        }
        self.kill_ranks(&format!("received {} during the grace period", signals::get_signal_name(signal)))
    }

    fn handle_rank_exit(
        &mut self,
        pid: u32,
        status: ExitStatus,
        job: Option<JobSummary>,
        now: Instant,
    ) -> Vec<Effect> {
        let is_failure = self.is_rank_failure(pid, status);
        let Some(RankProcess { local_rank, is_replacement, .. }) = self.running_ranks.remove(&pid) else {
            return Vec::new();
        };
        self.has_successful_exit |= status.success();
        self.last_exit_time = Some(now);
        if !is_failure {
            return Vec::new();
        }
        let rank = self.options.first_rank.map(|first_rank| first_rank + local_rank);
        let description = format!(
            "{} (pid {pid}) {}",
            rank.map_or(format!("local rank {local_rank}"), |rank| format!("rank {rank}")),
            root_cause::describe_exit_status(status)
        );
        // With a remote coordinator, the job's state and rank count are unknown, so infer them locally.
        let (world_size, has_other_nodes) =
            (job.as_ref().map_or(self.options.world_size, |job| job.world_size), rank.is_none());
        let is_running =
            job.as_ref().map_or(has_other_nodes && !self.has_successful_exit, |job| !job.has_ended);
        if self.is_healthy() && world_size.is_elastic() {
            // Not a failure: the replacement started after the job had already completed successfully.
            if is_replacement && self.has_successful_exit && !is_running {
                return Vec::new();
            }
            if is_running
                && let Some(message) = self.try_consume_restart(&format!("{description}; replacing it"))
            {
                return vec![Effect::PrintMessage(message), Effect::ReplaceRank { local_rank }];
            }
            if is_running && self.running_ranks.len() >= if has_other_nodes { 1 } else { world_size.min() } {
                return vec![Effect::PrintMessage(format!("{description}; the job continues without it"))];
            }
        }
        self.failed_ranks.push(FailedRank { rank, status, description });
        let can_ranks_report = job.is_some() || self.options.is_multi_node;
        self.schedule_termination(now + if can_ranks_report { ERROR_REPORT_DELAY } else { RELAY_DELAY });
        Vec::new()
    }

    fn handle_tick(&mut self, job: Option<JobSummary>, now: Instant) -> Vec<Effect> {
        let mut effects = Vec::new();
        for (signal, _) in self.pending_notifications.extract_if(.., |_, deadline| now >= *deadline) {
            let recipients = self.signal_history.take_recipients(signal, now);
            effects.push(Effect::NotifyRanks { signal, recipients });
        }
        match self.phase {
            Phase::Stopping(deadline) if now >= deadline => effects.push(self.start_grace_period(now)),
            Phase::Terminating(deadline) if now >= deadline => {
                let reason = format!("--grace-period of {:?} has expired", self.options.grace_period);
                effects.extend(self.kill_ranks(&reason));
            }
            Phase::Running if job.is_some_and(|job| self.has_only_evicted_ranks(&job)) => {
                self.mark_ranks_terminated();
                effects.push(Effect::KillRanks);
            }
            _ => {}
        }
        effects
    }

    /// Returns whether all remaining ranks are suspended, and an elastic job has completed without them.
    fn has_only_evicted_ranks(&self, job: &JobSummary) -> bool {
        self.has_successful_exit
            && self.has_only_suspended_ranks()
            && job.has_ended
            && job.world_size.is_elastic()
            && !job.member_pids.iter().any(|pid| self.running_ranks.contains_key(pid))
    }

    fn start_grace_period(&mut self, now: Instant) -> Effect {
        self.phase = Phase::Terminating(now + self.options.grace_period);
        let (signal, signal_if_suspended) = match self.stop_signal {
            Some(signal) => (signal, libc::SIGCONT),
            None => {
                self.mark_ranks_terminated();
                (libc::SIGTERM, libc::SIGKILL)
            }
        };
        let recipients = self.signal_history.take_recipients(signal, now);
        Effect::TerminateRanks { signal, recipients, signal_if_suspended }
    }

    fn kill_ranks(&mut self, reason: &str) -> Vec<Effect> {
        if std::mem::replace(&mut self.phase, Phase::Killed) == Phase::Killed {
            return Vec::new();
        }
        self.mark_ranks_terminated();
        vec![Effect::KillRanks, Effect::PrintMessage(format!("{reason}; killing the remaining processes"))]
    }

    fn mark_ranks_terminated(&mut self) {
        self.running_ranks.values_mut().for_each(|process| process.was_terminated = true);
    }
}
