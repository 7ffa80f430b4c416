//! Child processes with captured output, which are killed when their test ends.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal};

/// Returns the timeout after which a wait is reported as a hang. It is not a performance threshold.
fn get_hang_timeout() -> Duration {
    Duration::from_secs(if std::env::var_os("TESTS_UNDER_VALGRIND").is_some() { 900 } else { 120 })
}

/// Returns the path of the build artifact `name` in the directory of the current executable, which must be
/// a `[[bin]]` target: Cargo puts test executables in a different directory.
pub fn get_binary_path(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

/// Reads `CLOCK_MONOTONIC`, whose values are comparable between the processes of one machine.
pub fn get_monotonic_micros() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000
}

/// Returns whether process `pid` exists and is not a zombie.
pub fn is_alive(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Calls `poll` until it returns `Some`. On timeout, returns an error that contains `description`.
pub fn wait_until<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
    let start_time = Instant::now();
    while start_time.elapsed() < get_hang_timeout() {
        if let Some(value) = poll() {
            return Ok(value);
        }
        thread::sleep((start_time.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
    bail!("timed out after {:?} waiting for {description}", start_time.elapsed())
}

/// Waits for all `processes` and returns their outputs. Fails unless every exit status is 0.
pub fn assert_all_succeed(processes: impl IntoIterator<Item = Process>) -> Result<Vec<String>> {
    let results: Vec<_> = processes.into_iter().map(Process::assert_success).collect();
    let errors: Vec<_> =
        results.iter().filter_map(|result| Some(format!("{:#}", result.as_ref().err()?))).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    results.into_iter().collect()
}

/// A child process whose stdout and stderr are captured in one buffer.
pub struct Process {
    child: Child,
    output: Arc<Mutex<String>>,
    reader_thread: JoinHandle<()>,
    /// The byte offset in `output` at which [`wait_for_line`](Self::wait_for_line) resumes searching.
    scan_offset: usize,
}

impl Process {
    /// Spawns `command`. The child does not inherit this process's `RINGLEADER_` environment variables.
    pub fn spawn_command(mut command: Command) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("RINGLEADER_"))
        {
            if !command.get_envs().any(|(existing_name, _)| existing_name == name) {
                command.env_remove(name);
            }
        }
        // SAFETY: `prctl` is async-signal-safe.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?))
        };
        // A launcher's ranks join its process group. If that group is orphaned, as in CI, the kernel sends
        // SIGHUP to its stopped members when the last rank exits, killing other tests' stopped ranks.
        command.process_group(0);
        command.env("RUST_BACKTRACE", "0").stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let output = Arc::<Mutex<String>>::default();
        let shared_output = output.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                shared_output.lock().unwrap().extend([&*String::from_utf8_lossy(&line), "\n"]);
            }
        });
        Ok(Self { child, output, reader_thread: reader, scan_offset: 0 })
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the stdout and stderr captured so far.
    pub fn get_output(&self) -> String {
        self.output.lock().unwrap().clone()
    }

    /// Waits for the next line that contains `text`, and returns it.
    pub fn wait_for_line(&mut self, text: &str) -> Result<String> {
        let matching_line = wait_until(text, || {
            let is_eof = self.reader_thread.is_finished();
            let output = self.output.lock().unwrap();
            for line in output[self.scan_offset..].split_inclusive('\n') {
                self.scan_offset += line.len();
                if line.contains(text) {
                    return Some(Some(line.trim_end().to_owned()));
                }
            }
            is_eof.then_some(None)
        });
        matching_line.ok().flatten().with_context(|| {
            let process_state =
                self.child.try_wait().unwrap().map_or("still running".into(), |status| status.to_string());
            format!(
                "process {} ({process_state}) did not print the expected text {text:?}; output:\n{}",
                self.get_pid(),
                self.get_output_tail()
            )
        })
    }

    /// Makes [`wait_for_line`](Self::wait_for_line) ignore the output captured so far.
    pub fn skip_output(&mut self) {
        self.scan_offset = self.output.lock().unwrap().len();
    }

    /// Writes `line` and a newline to the child's stdin.
    pub fn write_line(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_mut().unwrap(), "{line}")?)
    }

    /// Sends `signal` to the child, unless it has exited.
    pub fn send_signal(&mut self, signal: Signal) {
        if self.is_running() {
            rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until the child has exited and its output pipe is closed, also by descendant processes.
    pub fn wait_for_exit(self) -> Result<(ExitStatus, String)> {
        self.wait_for_exit_within(get_hang_timeout())
    }

    /// Waits at least `timeout` for exit and end of output, for programs that exceed the hang timeout.
    pub fn wait_for_exit_within(mut self, timeout: Duration) -> Result<(ExitStatus, String)> {
        let start_time = Instant::now();
        loop {
            match wait_until("process exit", || {
                self.child.try_wait().unwrap().filter(|_| self.reader_thread.is_finished())
            }) {
                Ok(status) => return Ok((status, self.get_output())),
                Err(_) if start_time.elapsed() < timeout => {}
                Err(_) => bail!(
                    "process {} did not exit within {timeout:?}; output:\n{}",
                    self.get_pid(),
                    self.get_output_tail()
                ),
            }
        }
    }

    /// Waits for the child and returns its output. Fails unless the exit status is 0.
    pub fn assert_success(self) -> Result<String> {
        let (status, output) = self.wait_for_exit()?;
        ensure!(
            status.success(),
            "expected exit status 0, got {status}; output:\n{}",
            get_output_tail(&output)
        );
        Ok(output)
    }

    /// Waits for the child and returns its output. Fails unless the child failed and printed all `fragments`.
    pub fn assert_failure_contains(self, fragments: &[&str]) -> Result<String> {
        let (status, output) = self.wait_for_exit()?;
        let is_expected_failure =
            !status.success() && fragments.iter().all(|fragment| output.contains(fragment));
        ensure!(
            is_expected_failure,
            "expected a failure with {fragments:?}, got {status}; output:\n{}",
            get_output_tail(&output)
        );
        Ok(output)
    }

    fn get_output_tail(&self) -> String {
        get_output_tail(&self.get_output())
    }
}

fn get_output_tail(output: &str) -> String {
    let lines: Vec<_> = output.lines().collect();
    lines[lines.len().saturating_sub(30)..].join("\n")
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
