//! Guarantees that no descendant process outlives the launcher, even if the launcher is killed.
//!
//! The launcher process forks a *supervisor*, which spawns the ranks. Both are child subreapers, so
//! orphaned descendants are reparented to them, and when either exits the other kills all descendants.
//! The supervisor has its own process group, so it survives a signal sent to the launcher's group. The
//! ranks stay in the launcher's group, so they receive terminal signals. If that group has no parent
//! shell, as under `setsid`, and an unrelated process in it is stopped, the kernel treats the group as
//! newly orphaned when the last rank exits, and sends it SIGHUP.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::process_table;
use super::root_cause::describe_exit_status;
use super::signal_history::Observer;
use crate::output;
use crate::signals::{self, SignalSet};

/// The signal that the supervisor receives when the launcher process dies.
const PARENT_DEATH_SIGNAL: Signal = Signal::ALARM;

/// Forwarded to the ranks without terminating the job. Schedulers use them to request a checkpoint.
const FORWARDED_SIGNALS: [i32; 2] = [libc::SIGUSR1, libc::SIGUSR2];

/// Held while spawning, and forever once the launcher has died, so that no child is spawned after that.
static SPAWN_LOCK: Mutex<()> = Mutex::new(());

/// Returns the signals that the launcher passes on to the ranks.
pub fn list_relayed_signals() -> impl Iterator<Item = i32> {
    signals::TERMINATION_SIGNALS.into_iter().chain(FORWARDED_SIGNALS)
}

/// Returns the real-time signal with which the launcher reports each of its observations to the supervisor,
/// which can thus tell them from the signals that it receives directly.
fn list_signal_encodings() -> impl Iterator<Item = (i32, (i32, Observer))> {
    let terminal_signals = [libc::SIGINT, libc::SIGQUIT].map(|signal| (signal, Observer::Terminal));
    let other_signals = list_relayed_signals().map(|signal| (signal, Observer::Launcher));
    (libc::SIGRTMIN()..).zip(terminal_signals.into_iter().chain(other_signals))
}

/// A child's state change, as reported by `waitpid`. `Suspended(false)` means that it was continued.
pub enum ChildStateChange {
    Exited(ExitStatus),
    Suspended(bool),
}

/// The supervisor's handle for spawning ranks and receiving signals.
#[derive(Clone, Copy)]
pub struct ProcessTree {
    /// The signals that [`poll_signal`](Self::poll_signal) dequeues.
    signals: SignalSet,
    parent_death_signal: SignalSet,
    launcher_process_group: Pid,
}

/// Forks, runs `body` in the supervisor, and returns the supervisor's exit code in the launcher process.
pub fn fork_supervisor(body: impl FnOnce(ProcessTree) -> Result<u8>) -> Result<u8> {
    // With SIGTTOU and SIGXFSZ blocked, a write neither suspends nor kills the supervisor.
    let blocked_signals: Vec<_> = list_relayed_signals()
        .chain(list_signal_encodings().map(|(encoding, _)| encoding))
        .chain([libc::SIGCHLD, libc::SIGTTOU, libc::SIGXFSZ])
        .collect();
    let (signals, launcher_pid) = (SignalSet::block_signals(&blocked_signals), process::getpid());
    let launcher_process_group = process::getpgrp();
    process::set_child_subreaper(Some(launcher_pid))?;
    // SAFETY: the process is single-threaded, so `fork` is safe. SIGCHLD is reset to its default action,
    // because ignoring it would discard the children's exit statuses.
    let supervisor_pid = unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::fork()
    };
    match supervisor_pid {
        -1 => Err(io::Error::last_os_error()).context("cannot fork the supervisor process"),
        0 => {
            let parent_death_signal = SignalSet::block_signals(&[PARENT_DEATH_SIGNAL.as_raw()]);
            let result = init_supervisor(launcher_pid, parent_death_signal)
                .and_then(|()| body(ProcessTree { signals, parent_death_signal, launcher_process_group }));
            kill_descendants();
            exit_supervisor(output::report_result(result))
        }
        _ => relay_to_supervisor(&signals, supervisor_pid as u32),
    }
}

fn exit_supervisor(exit_code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions. It skips the exit handlers, which the launcher process runs.
    unsafe { libc::_exit(exit_code.into()) }
}

fn init_supervisor(launcher_pid: Pid, parent_death_signal: SignalSet) -> Result<()> {
    process::set_child_subreaper(Some(process::getpid()))?;
    process::set_parent_process_death_signal(Some(PARENT_DEATH_SIGNAL))?;
    anyhow::ensure!(process::getppid() == Some(launcher_pid), "the launcher was killed");
    // A dedicated thread, because the main thread may be blocked on output that nobody reads.
    std::thread::Builder::new().name("rl-parent-death".into()).spawn(move || {
        parent_death_signal.wait_for_signal();
        let _guard = SPAWN_LOCK.lock();
        kill_descendants();
        exit_supervisor(1)
    })?;
    Ok(process::setpgid(None, None)?)
}

/// Reports the launcher's signals to the supervisor until that exits, and returns its exit code.
fn relay_to_supervisor(signals: &SignalSet, supervisor_pid: u32) -> Result<u8> {
    loop {
        let received = signals.wait_for_signal();
        let encoding = list_signal_encodings().find(|&(_, (signal, observer))| {
            signal == received.signal && (observer == Observer::Launcher || received.is_from_terminal)
        });
        if let Some((encoding, _)) = encoding {
            signals::send_signal(supervisor_pid, encoding);
        }
        for (pid, change) in std::iter::from_fn(poll_child_state) {
            if let (true, ChildStateChange::Exited(status)) = (pid == supervisor_pid, change) {
                kill_descendants();
                if status.signal().is_some() {
                    output::print_message(format_args!("the supervisor {}", describe_exit_status(status)));
                }
                return Ok(signals::get_exit_code(status));
            }
        }
    }
}

impl ProcessTree {
    pub fn get_rank_process_group(&self) -> i32 {
        self.launcher_process_group.as_raw_pid()
    }

    /// Spawns `command` in the launcher's process group. Reap the child with [`poll_child_state`].
    pub fn spawn_child(&self, command: &mut Command) -> io::Result<Child> {
        let signal_sets = [self.signals, self.parent_death_signal];
        // SAFETY: the closure calls only `pthread_sigmask`, which is async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                signal_sets.iter().for_each(SignalSet::unblock_signals);
                Ok(())
            })
        };
        self.spawn_with_blocked_signals(command)
    }

    /// Like [`spawn_child`](Self::spawn_child), but the child inherits the supervisor's signal mask.
    pub fn spawn_with_blocked_signals(&self, command: &mut Command) -> io::Result<Child> {
        // SAFETY: the closure calls only `prctl`, which is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let _guard = SPAWN_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        command.process_group(self.get_rank_process_group()).spawn()
    }

    /// Waits up to `timeout` for a signal to relay. Returns `None` on timeout, or early on SIGCHLD.
    pub fn poll_signal(&self, mut timeout: Duration) -> Option<(i32, Observer)> {
        loop {
            let received_signal = self.signals.wait_with_timeout(std::mem::take(&mut timeout))?.signal;
            let observation = list_signal_encodings()
                .chain(list_relayed_signals().map(|signal| (signal, (signal, Observer::Supervisor))))
                .find(|&(encoding, _)| encoding == received_signal);
            if let Some((_, observation)) = observation {
                return Some(observation);
            }
        }
    }

    /// Like [`poll_signal`](Self::poll_signal), for use while no rank runs: discards other signals.
    pub fn poll_termination_signal(&self, timeout: Duration) -> bool {
        self.poll_signal(timeout).is_some_and(|(signal, _)| signals::TERMINATION_SIGNALS.contains(&signal))
    }
}

/// Returns the PID and state change of any one child, without blocking. Reaps the child if it has exited.
pub fn poll_child_state() -> Option<(u32, ChildStateChange)> {
    let (pid, status) =
        process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED).ok()??;
    let change = match (status.stopped(), status.continued()) {
        (false, false) => ChildStateChange::Exited(ExitStatus::from_raw(status.as_raw())),
        (is_suspended, _) => ChildStateChange::Suspended(is_suspended),
    };
    Some((pid.as_raw_pid() as u32, change))
}

/// Kills and reaps children until none remain: a killed child's children are reparented to this process.
pub fn kill_descendants() {
    while process::wait(WaitOptions::NOHANG).is_ok() && process_table::is_available() {
        for child in process_table::read_child_trees() {
            signals::send_signal(child.pid, libc::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
