//! Sends signals to the ranks' processes, skipping those that have already received them.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::time::{Duration, Instant};

use super::process_table::{self, ProcessInfo};
use super::process_tree::ProcessTree;
use super::sentinel::{Sentinel, list_pending_signals};
use super::signal_history::{Observer, Recipients};
use super::signal_targets::{self, TerminationTargets};
use crate::signals;

/// Time for the remaining processes to exit unprompted, as `tee` does, after the signalled ones have exited.
const REMAINING_PROCESS_EXIT_TIMEOUT: Duration = Duration::from_millis(500);

/// A replacement that is younger than this may replace a rank that the signal killed, and so have missed it.
const MIN_RECIPIENT_AGE: Duration = Duration::from_secs(1);

/// Time for a background command to stop after SIGSTOP, and then for its shell's trap to forward a signal.
const FORWARDING_TIMEOUT: Duration = Duration::from_millis(400);

pub struct SignalRelay {
    process_tree: ProcessTree,
    rank_command: Vec<OsString>,
    sentinels: [(Observer, Sentinel); 2],
    rank_pids: HashSet<u32>,
    replacement_start_times: HashMap<u32, Instant>,
    termination: Option<Termination>,
}

struct Termination {
    signal: i32,
    /// The live processes that have received `signal`.
    signalled_pids: HashSet<u32>,
    /// The last time at which `signalled_pids` was not empty.
    last_active_time: Instant,
}

impl SignalRelay {
    pub fn new(process_tree: ProcessTree, rank_command: &[OsString]) -> Self {
        Self {
            process_tree,
            rank_command: rank_command.to_vec(),
            sentinels: [(Observer::CommandSentinel, rank_command), (Observer::Sentinel, &[])]
                .map(|(observer, arguments)| (observer, Sentinel::new(process_tree, arguments.to_vec()))),
            rank_pids: HashSet::new(),
            replacement_start_times: HashMap::new(),
            termination: None,
        }
    }

    /// Returns the signals that the sentinels have received since the last call.
    pub fn poll_sentinels(&mut self) -> Vec<(i32, Observer)> {
        self.sentinels
            .iter_mut()
            .flat_map(|(observer, sentinel)| {
                sentinel.poll_signals().into_iter().map(|signal| (signal, *observer))
            })
            .collect()
    }

    pub fn add_rank(&mut self, pid: u32, is_replacement: bool) {
        self.replacement_start_times.extend(is_replacement.then(|| (pid, Instant::now())));
        self.rank_pids.insert(pid);
    }

    /// Must be called for every reaped child.
    pub fn handle_child_exit(&mut self, pid: u32, was_killed: bool) {
        self.rank_pids.remove(&pid);
        self.replacement_start_times.remove(&pid);
        self.sentinels.iter_mut().for_each(|(_, sentinel)| sentinel.handle_child_exit(pid, was_killed));
    }

    /// Returns the process trees of the ranks, and of the orphans that they have left.
    pub fn read_rank_trees(&self) -> Vec<ProcessInfo> {
        if !process_table::is_available() {
            let process_group = self.process_tree.get_rank_process_group();
            return self
                .rank_pids
                .iter()
                .map(|&pid| ProcessInfo { pid, process_group, ..ProcessInfo::default() })
                .collect();
        }
        let mut trees = process_table::read_child_trees();
        trees.retain(|root| self.sentinels.iter().all(|(_, sentinel)| sentinel.get_pid() != Some(root.pid)));
        trees
    }

    fn is_recipient(&self, process: &ProcessInfo, recipients: Recipients) -> bool {
        match recipients {
            Recipients::NoRanks => false,
            Recipients::MatchingCommand => process_table::has_arguments(process.pid, &self.rank_command),
            Recipients::ProcessGroup => process.process_group == self.process_tree.get_rank_process_group(),
            Recipients::AllProcesses => true,
        }
    }

    /// Sends `signal`, which does not request termination, to the ranks, except `recipients`.
    pub fn notify_ranks(&self, signal: i32, recipients: Recipients) {
        for root in self.read_rank_trees().iter().filter(|root| self.rank_pids.contains(&root.pid)) {
            let targets = signal_targets::select_notification_targets(root, signal);
            root.list_tree()
                .iter()
                .filter(|process| targets.contains(&process.pid) && !self.is_recipient(process, recipients))
                .for_each(|process| signals::send_signal(process.pid, signal));
        }
    }

    /// Sends the termination signal `signal` to the ranks, except `recipients`. Every suspended process also
    /// receives `signal_if_suspended`.
    pub fn terminate_ranks(&mut self, signal: i32, recipients: Recipients, signal_if_suspended: i32) {
        let trees = self.read_rank_trees();
        let is_new_replacement = |root: &ProcessInfo| {
            self.replacement_start_times.get(&root.pid).is_some_and(|time| time.elapsed() < MIN_RECIPIENT_AGE)
        };
        let signalled_pids = trees
            .iter()
            .filter(|root| !is_new_replacement(root))
            .flat_map(ProcessInfo::list_tree)
            .filter(|process| self.is_recipient(process, recipients))
            .map(|process| process.pid)
            .collect();
        self.termination
            .insert(Termination { signal, signalled_pids, last_active_time: Instant::now() })
            .signal_trees(&trees);
        for process in trees.iter().flat_map(ProcessInfo::list_tree).filter(|process| process.is_suspended) {
            signals::send_signal(process.pid, signal_if_suspended);
        }
    }

    /// Kills the ranks, but not their descendants.
    pub fn kill_ranks(&self) {
        self.rank_pids.iter().for_each(|&pid| signals::send_signal(pid, libc::SIGKILL));
    }

    /// Once all signalled processes have exited, signals those that they have left.
    pub fn continue_termination(&mut self) {
        let Some(mut termination) = self.termination.take() else { return };
        let trees = self.read_rank_trees();
        let live_pids: HashSet<_> =
            trees.iter().flat_map(ProcessInfo::list_tree).map(|process| process.pid).collect();
        termination.signalled_pids.retain(|pid| live_pids.contains(pid));
        if !termination.signalled_pids.is_empty() {
            termination.last_active_time = Instant::now();
        } else if termination.last_active_time.elapsed() >= REMAINING_PROCESS_EXIT_TIMEOUT {
            termination.signal_trees(&trees);
        }
        self.termination = Some(termination);
    }
}

impl Termination {
    /// Signals the targets in `trees`, with one iteration for each level of nested background commands.
    ///
    /// It is unknown whether a shell's trap forwards the signal to a background command. So the command is
    /// suspended while the trap starts: a forwarded signal then stays pending, where it can be observed.
    fn signal_trees(&mut self, trees: &[ProcessInfo]) {
        let (mut roots, mut suspended_pids) = (Vec::from_iter(trees), Vec::new());
        while !roots.is_empty() {
            let mut targets = TerminationTargets::default();
            roots.iter().for_each(|root| targets.add_tree(root, self.signal));
            roots = targets.background_commands;
            let background_pids: Vec<_> =
                roots.iter().map(|root| root.pid).filter(|pid| !self.signalled_pids.contains(pid)).collect();
            background_pids.iter().for_each(|&pid| signals::send_signal(pid, libc::SIGSTOP));
            wait_for_processes(&background_pids, |process| process.is_suspended);
            for pid in targets.pids {
                let was_forwarded = suspended_pids.contains(&pid) && !list_pending_signals(pid).is_empty();
                if self.signalled_pids.insert(pid) && !was_forwarded {
                    signals::send_signal(pid, self.signal);
                }
            }
            suspended_pids.iter().for_each(|&pid| signals::send_signal(pid, libc::SIGCONT));
            suspended_pids = background_pids;
            wait_for_processes(&suspended_pids, |process| !list_pending_signals(process.pid).is_empty());
        }
    }
}

/// Blocks until each of `pids` has exited or satisfies `condition`, for at most [`FORWARDING_TIMEOUT`].
fn wait_for_processes(pids: &[u32], condition: impl Fn(&ProcessInfo) -> bool) {
    let deadline = Instant::now() + FORWARDING_TIMEOUT;
    for &pid in pids {
        while Instant::now() < deadline
            && process_table::read_process(pid).is_some_and(|(_, process)| !condition(&process))
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
