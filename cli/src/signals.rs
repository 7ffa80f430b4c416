//! Synchronous signal handling: signals are blocked, and one thread dequeues them with `sigtimedwait`.

use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

/// The signals that request process termination.
pub const TERMINATION_SIGNALS: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

pub struct ReceivedSignal {
    pub signal: i32,
    /// Whether the terminal sent the signal, in which case the whole foreground process group received it.
    pub is_from_terminal: bool,
}

/// A set of signals as `/proc` shows it: bit `n - 1` stands for signal `n`.
#[derive(Clone, Copy, Default)]
pub struct SignalMask(pub u64);

impl SignalMask {
    pub fn contains_signal(self, signal: i32) -> bool {
        self.0 & (1 << (signal - 1)) != 0
    }
}

/// A set of signals blocked in the current thread, and in all threads that it spawns afterwards.
#[derive(Clone, Copy)]
pub struct SignalSet(libc::sigset_t);

impl SignalSet {
    /// Blocks `signals`. If SIGHUP is ignored, as under `nohup`, it is excluded and stays ignored.
    pub fn block_signals(signals: &[i32]) -> Self {
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set, and the other calls get valid pointers.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for &signal in signals {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                if signal != libc::SIGHUP || action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(set.as_mut_ptr(), signal);
                }
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
            Self(set.assume_init())
        }
    }

    /// Unblocks the signals. Async-signal-safe, so a child may call it between `fork` and `exec`.
    pub fn unblock_signals(&self) {
        // SAFETY: `block_signals` initialised `self.0`, and the old-mask pointer may be null.
        unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &self.0, std::ptr::null_mut()) };
    }

    /// Waits up to `timeout` for a signal in the set. Returns `None` if none is received.
    pub fn wait_with_timeout(&self, timeout: Duration) -> Option<ReceivedSignal> {
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos() as _ };
        // SAFETY: an all-zero `siginfo_t` is valid, and all three pointers come from live references.
        let (signal, info) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (libc::sigtimedwait(&self.0, &mut info, &timeout), info)
        };
        (signal > 0).then_some(ReceivedSignal { signal, is_from_terminal: info.si_code == libc::SI_KERNEL })
    }

    /// Blocks without a timeout until a signal in the set is received.
    pub fn wait_for_signal(&self) -> ReceivedSignal {
        std::iter::repeat_with(|| self.wait_with_timeout(Duration::from_secs(3600)))
            .flatten()
            .next()
            .expect("`repeat_with` is an infinite iterator")
    }
}

/// Sends `signal` to `pid`, unless it has exited. `pid` must be an unreaped child, or have just been read
/// from `/proc`, because PIDs are reused.
pub fn send_signal(pid: u32, signal: i32) {
    // SAFETY: `kill` takes no pointers and has no memory-safety preconditions.
    unsafe { libc::kill(pid as libc::pid_t, signal) };
}

/// Converts `status` to a shell-style exit code: 128 plus the signal number for a killed process.
pub fn get_exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8
}

/// Returns the symbolic name of `signal`, such as `SIGKILL`, or `signal N` for an unlisted number.
pub fn get_signal_name(signal: i32) -> String {
    const SIGNAL_NAMES: [(i32, &str); 11] = [
        (libc::SIGHUP, "HUP"),
        (libc::SIGINT, "INT"),
        (libc::SIGQUIT, "QUIT"),
        (libc::SIGILL, "ILL"),
        (libc::SIGABRT, "ABRT"),
        (libc::SIGBUS, "BUS"),
        (libc::SIGFPE, "FPE"),
        (libc::SIGKILL, "KILL"),
        (libc::SIGSEGV, "SEGV"),
        (libc::SIGPIPE, "PIPE"),
        (libc::SIGTERM, "TERM"),
    ];
    SIGNAL_NAMES
        .iter()
        .find(|(number, _)| *number == signal)
        .map_or(format!("signal {signal}"), |(_, name)| format!("SIG{name}"))
}
