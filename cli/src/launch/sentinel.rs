//! Detects the signals that a sender addresses to the ranks as well as to the launcher.
//!
//! A signal does not say who else received it. So the supervisor keeps *sentinels* beside the ranks: idle
//! processes in their process group with all relayed signals blocked. A signal that is pending there was sent to
//! the ranks too. A sentinel runs `cat`, because `pkill ringleader` and `pidof ringleader` must miss it just as
//! they miss the ranks. Where `cat` is not installed, it is a renamed fork of the supervisor.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use super::process_table;
use super::process_tree::{self, ProcessTree};

pub struct Sentinel {
    process_tree: ProcessTree,
    /// The end of the process's command line.
    arguments: Vec<OsString>,
    /// `None` if it cannot be started, in which case every signal is relayed.
    process: Option<Child>,
}

impl Sentinel {
    pub fn new(process_tree: ProcessTree, arguments: Vec<OsString>) -> Self {
        let mut sentinel = Self { process_tree, arguments, process: None };
        sentinel.process = sentinel.spawn_process();
        sentinel
    }

    pub fn get_pid(&self) -> Option<u32> {
        self.process.as_ref().map(Child::id)
    }

    /// Returns the signals that the sentinel has received since the last call.
    pub fn poll_signals(&mut self) -> Vec<i32> {
        // Only a new process has no pending signals. The two overlap, so that no signal is missed.
        let Some(mut process) =
            self.process.take_if(|process| !list_pending_signals(process.id()).is_empty())
        else {
            return Vec::new();
        };
        self.process = self.spawn_process();
        let received_signals = list_pending_signals(process.id());
        if let Err(error) = process.kill().and_then(|()| process.wait()) {
            tracing::debug!("cannot reap the signal sentinel: {error}");
        }
        received_signals
    }

    /// Must be called for every reaped child. Replaces the sentinel's process if it was killed.
    pub fn handle_child_exit(&mut self, pid: u32, was_killed: bool) {
        if self.process.take_if(|process| process.id() == pid).is_some() && was_killed {
            self.process = self.spawn_process();
        }
    }

    fn spawn_process(&self) -> Option<Child> {
        let mut command = Command::new("cat");
        // `cat` blocks on stdin until it is killed, so it never opens the other arguments.
        command.args(["--", "-"]).args(&self.arguments);
        command.env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // The launcher's PATH is searched, although the sentinel needs no environment.
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        self.process_tree
            .spawn_with_blocked_signals(&mut command)
            .or_else(|_| self.fork_process(&mut command))
            .inspect_err(|error| {
                tracing::info!("cannot start a signal sentinel, so every signal is relayed: {error}")
            })
            .ok()
    }

    /// Spawns a child that blocks on stdin instead of executing `command`.
    fn fork_process(&self, command: &mut Command) -> io::Result<Child> {
        let argument_range = process_table::read_argument_range().ok_or(io::ErrorKind::Unsupported)?;
        let mut command_line = process_table::encode_command_line(&self.arguments);
        command_line.resize(argument_range.len().saturating_sub(1), 0);
        // SAFETY: the closure makes only system calls. It overwrites the child's copy of the process's
        // arguments, which are writable, at least as long as `command_line`, and not read again.
        unsafe {
            command.pre_exec(move || {
                let destination = std::ptr::with_exposed_provenance_mut(argument_range.start);
                std::ptr::copy_nonoverlapping(command_line.as_ptr(), destination, command_line.len());
                libc::prctl(libc::PR_SET_NAME, c"sentinel".as_ptr());
                // This also closes the pipe on which `spawn` waits.
                if libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) != 0 {
                    return Err(io::Error::last_os_error());
                }
                libc::read(libc::STDIN_FILENO, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0)
            })
        };
        self.process_tree.spawn_with_blocked_signals(command)
    }
}

/// Returns the relayed signals that are pending in process `pid`.
pub fn list_pending_signals(pid: u32) -> Vec<i32> {
    let mask = process_table::read_pending_signals(pid).unwrap_or_default();
    process_tree::list_relayed_signals().filter(|&signal| mask.contains_signal(signal)).collect()
}
