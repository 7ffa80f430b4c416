//! Infers who received a signal from the processes that observed it. It does no I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// An observation that is older than this belongs to another signal.
const OBSERVATION_LIFETIME: Duration = Duration::from_secs(5);

/// Where a signal was observed. One request to a job can be observed by several processes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Observer {
    Launcher,
    /// The launcher, as a member of the terminal's foreground process group.
    Terminal,
    Supervisor,
    Sentinel,
    /// The sentinel whose command line contains that of the ranks, so that `pkill -f` matches it.
    CommandSentinel,
}

/// The processes of the ranks that received a signal directly from its sender.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Recipients {
    NoRanks,
    /// The processes that have the command line with which the ranks were started.
    MatchingCommand,
    ProcessGroup,
    AllProcesses,
}

/// The latest observation of each signal by each observer.
#[derive(Default)]
pub struct SignalHistory(HashMap<(i32, Observer), Instant>);

impl SignalHistory {
    pub fn record_signal(&mut self, signal: i32, observer: Observer, now: Instant) {
        self.0.insert((signal, observer), now);
    }

    /// Returns the recipients of the latest `signal`, and forgets its observations.
    pub fn take_recipients(&mut self, signal: i32, now: Instant) -> Recipients {
        let [is_from_terminal, reached_sentinel, reached_command_sentinel, reached_supervisor] =
            [Observer::Terminal, Observer::Sentinel, Observer::CommandSentinel, Observer::Supervisor].map(
                |observer| {
                    self.0.remove(&(signal, observer)).is_some_and(|time| now - time < OBSERVATION_LIFETIME)
                },
            );
        // The supervisor is outside the ranks' process group.
        match (is_from_terminal || reached_sentinel, reached_supervisor) {
            (false, _) if reached_command_sentinel => Recipients::MatchingCommand,
            (false, _) => Recipients::NoRanks,
            (true, false) => Recipients::ProcessGroup,
            (true, true) => Recipients::AllProcesses,
        }
    }
}
