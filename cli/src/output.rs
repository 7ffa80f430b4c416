//! All writes to stdout and stderr. A write waits for a slow reader even if the descriptor is non-blocking,
//! and a failed write makes the command's exit status non-zero.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

/// The first loss of output that no caller could return as an error.
static FIRST_OUTPUT_ERROR: OnceLock<String> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Stream {
    #[strum(to_string = "standard output")]
    Stdout,
    #[strum(to_string = "standard error")]
    Stderr,
}

impl Stream {
    fn get_descriptor(self) -> BorrowedFd<'static> {
        match self {
            Self::Stdout => rustix::stdio::stdout(),
            Self::Stderr => rustix::stdio::stderr(),
        }
    }

    /// Returns the lock of this stream's file. The streams share one if they refer to the same file.
    fn get_lock(self) -> &'static Mutex<()> {
        static LOCKS: [Mutex<()>; 2] = [const { Mutex::new(()) }; 2];
        static IS_SAME_FILE: LazyLock<bool> = LazyLock::new(|| {
            let [stdout_id, stderr_id] = [Stream::Stdout, Stream::Stderr].map(|stream| {
                rustix::fs::fstat(stream.get_descriptor()).map(|stat| (stat.st_dev, stat.st_ino))
            });
            stdout_id == stderr_id
        });
        &LOCKS[usize::from(self == Self::Stderr && !*IS_SAME_FILE)]
    }

    /// Writes all of `bytes`, without interleaving with other threads.
    pub fn write_bytes(self, mut bytes: &[u8]) -> io::Result<()> {
        let _guard = self.get_lock().lock().unwrap_or_else(PoisonError::into_inner);
        let descriptor = self.get_descriptor();
        while !bytes.is_empty() {
            match rustix::io::retry_on_intr(|| rustix::io::write(descriptor, bytes)) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(byte_count) => bytes = &bytes[byte_count..],
                // `O_NONBLOCK` is shared with other processes, so it must not be cleared.
                Err(Errno::AGAIN) => {
                    let mut descriptors = [PollFd::new(&descriptor, PollFlags::OUT)];
                    rustix::io::retry_on_intr(|| rustix::event::poll(&mut descriptors, None))?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Like [`write_bytes`](Self::write_bytes), but also passes an error to [`record_output_error`].
    pub fn write_or_record_error(self, bytes: &[u8]) -> io::Result<()> {
        self.write_bytes(bytes)
            .inspect_err(|error| record_output_error(format!("cannot write to {self}: {error}")))
    }
}

/// The destination of log records.
pub struct LogWriter;

impl io::Write for LogWriter {
    /// Never fails, because `tracing` would discard the error. [`report_result`] reports it.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        _ = Stream::Stderr.write_or_record_error(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Records that output was lost, for [`report_result`]. The first such error is also printed immediately.
pub fn record_output_error(description: String) {
    if FIRST_OUTPUT_ERROR.set(description.clone()).is_ok() {
        print_message(description);
    }
}

/// Writes `line` to stdout in a single write, so that lines from different ranks do not interleave.
pub fn print_line(line: impl std::fmt::Display) -> Result<()> {
    Stream::Stdout.write_bytes(format!("{line}\n").as_bytes()).context("cannot write to standard output")
}

/// Writes `message` to stderr with a `ringleader:` prefix. [`report_result`] reports a failure to do so.
pub fn print_message(message: impl std::fmt::Display) {
    _ = Stream::Stderr.write_or_record_error(format!("ringleader: {message}\n").as_bytes());
}

/// Prints the error of a command, if any, and returns its exit code, which is not 0 if output was lost.
pub fn report_result(result: Result<u8>) -> u8 {
    match (result, FIRST_OUTPUT_ERROR.get()) {
        (Ok(0), Some(error)) => print_message(format_args!("the output is incomplete: {error}")),
        (Ok(exit_code), _) => return exit_code,
        (Err(error), _) => print_message(format_args!("{error:#}")),
    }
    1
}
