//! Tests of how `ringleader run` delivers signals to its ranks, and of the grace period.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use ringleader_tests::{Process, get_binary_path, is_alive, make_rank_command, wait_until};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::joining::make_cli_command;
use crate::launcher::{make_shell_launch_command, start_terminal};
use crate::{TestRegistry, add_tests};

/// Longer than the launcher's delays, so that a duplicate signal arrives while the rank is saving.
const SAVE_DURATION: Duration = Duration::from_millis(1200);

/// Each script runs the rank's program as `"$@"`.
const WRAPPER_SCRIPTS: [(&str, &str); 10] = [
    ("no_wrapper", r#"exec "$@""#),
    ("plain_wrapper", r#""$@"; echo unreachable"#),
    ("pipeline", r#""$@" | tee /dev/null"#),
    ("foreground_trap", r#"trap : TERM; "$@"; exit"#),
    ("exiting_trap", r#"trap 'exit 0' TERM; "$@" & wait"#),
    ("forwarding_trap", r#"trap 'kill $!; wait' TERM; "$@" & wait"#),
    ("bash_exit_trap", r#"exec bash -c 'trap : EXIT; "$@"; echo unreachable' bash "$@""#),
    ("new_session", r#"setsid "$@"; echo unreachable"#),
    ("forwarding_trap_without_wait", r#"trap 'kill $!' TERM; "$@" & wait"#),
    (
        "nested_forwarding_traps",
        r#"trap 'kill $!; wait' TERM; (trap 'kill $!; wait' TERM; "$@" & wait) & wait"#,
    ),
];

pub fn register_tests(tests: &mut TestRegistry) {
    for (name, script) in WRAPPER_SCRIPTS {
        tests.add_test(&format!("rank_saves_after_one_signal::{name}"), move || {
            assert_ranks_save(script, |launcher_pid| send_sigterm(&[launcher_pid])).map(drop)
        });
    }
    add_tests!(tests: signal_to_every_process_is_not_repeated, signal_to_process_group_is_not_repeated,
        signal_to_launcher_and_supervisor_is_relayed, wrapped_rank_saves_after_failure_of_another,
        sigusr1_reaches_wrapped_rank_once, grace_period_ends_in_sigkill, second_ctrl_c_kills_ranks,
        launcher_killed_in_grace_period_leaves_no_process, wrapper_trap_runs_and_rank_saves,
        signal_by_command_line_is_not_repeated, signals_are_detected_without_cat);
}

/// Waits for a signal, simulates saving a checkpoint, and prints the number of signals received.
fn run_saving_rank() -> Result<()> {
    static SIGNAL_COUNT: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count_signal(_: i32) {
        SIGNAL_COUNT.fetch_add(1, Ordering::Relaxed);
    }
    for signal in [libc::SIGTERM, libc::SIGUSR1] {
        // SAFETY: the handler only updates an atomic, which is async-signal-safe.
        unsafe { libc::signal(signal, count_signal as *const () as libc::sighandler_t) };
    }
    let mut data_loader = std::process::Command::new("sleep").arg("600").spawn()?;
    println!("ready {}", data_loader.id());
    wait_until("a signal", || (SIGNAL_COUNT.load(Ordering::Relaxed) > 0).then_some(()))?;
    std::thread::sleep(SAVE_DURATION);
    println!("saved signal_count={SIGNAL_COUNT:?} has_subprocess={}", data_loader.try_wait()?.is_none());
    Ok(data_loader.kill()?)
}

fn start_saving_ranks(script: &str, ready_count: usize) -> Result<Process> {
    let (mut command, rank_command) =
        (make_shell_launch_command("-n 2", script), make_rank_command(run_saving_rank, ()));
    command.arg("sh").arg(rank_command.get_program()).args(rank_command.get_args());
    let mut launcher = Process::spawn_command(command)?;
    (0..ready_count).try_for_each(|_| launcher.wait_for_line("ready").map(drop))?;
    Ok(launcher)
}

fn assert_ranks_save(script: &str, send_signals: impl FnOnce(u32) -> Result<()>) -> Result<String> {
    let launcher = start_saving_ranks(script, 2)?;
    send_signals(launcher.get_pid())?;
    let (status, output) = launcher.wait_for_exit()?;
    ensure!(output.matches("saved signal_count=1 ").count() == 2, "{status}: {output}");
    ensure!(!output.contains("unreachable") && !output.contains("killing"), "{output}");
    ensure!(status.success() || script != WRAPPER_SCRIPTS[0].1, "{status}: {output}");
    Ok(output)
}

fn make_pid(pid: u32) -> Pid {
    Pid::from_raw(pid as i32).unwrap()
}

fn send_sigterm(pids: &[u32]) -> Result<()> {
    // A process may have exited in response to an earlier one's signal.
    pids.iter().try_for_each(|&pid| match kill_process(make_pid(pid), Signal::TERM) {
        Err(rustix::io::Errno::SRCH) => Ok(()),
        result => Ok(result?),
    })
}

/// Returns `pid` and its descendants, each before its children.
fn list_process_tree(pid: u32) -> Vec<u32> {
    let is_child = |child_pid: &u32| {
        std::fs::read_to_string(format!("/proc/{child_pid}/status"))
            .is_ok_and(|status| status.contains(&format!("\nPPid:\t{pid}\n")))
    };
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    std::iter::once(pid).chain(pids.filter(is_child).flat_map(list_process_tree)).collect()
}

fn wrapper_trap_runs_and_rank_saves() -> Result<()> {
    for forward_command in ["kill $pid", "kill -USR1 $pid", ":"] {
        let script =
            format!(r#"set -e; trap '{forward_command}; wait; echo copied' TERM; "$@" & pid=$!; wait"#);
        let output = assert_ranks_save(&script, |pid| send_sigterm(&[pid]))?;
        ensure!(output.matches("copied").count() == 2, "{output}");
    }
    Ok(())
}

/// Returns the processes in the tree of `pid` that `pkill -f` would select for `pattern`.
fn list_matching_processes(pid: u32, pattern: &str) -> Vec<u32> {
    let is_match = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(pattern))
    };
    list_process_tree(pid).into_iter().filter(is_match).collect()
}

/// Starts two ranks without a wrapper, and sends SIGTERM to the processes that match their executable's path.
fn assert_ranks_save_after_match(search_path: &str) -> Result<()> {
    let (mut command, rank_command) =
        (make_cli_command("run -n 2 --"), make_rank_command(run_saving_rank, ()));
    command.env("PATH", search_path).arg(rank_command.get_program()).args(rank_command.get_args());
    let mut launcher = Process::spawn_command(command)?;
    (0..2).try_for_each(|_| launcher.wait_for_line("ready").map(drop))?;
    send_sigterm(&list_matching_processes(
        launcher.get_pid(),
        &rank_command.get_program().to_string_lossy(),
    ))?;
    let output = launcher.assert_success()?;
    ensure!(output.matches("saved signal_count=1 has_subprocess=true").count() == 2, "{output}");
    Ok(())
}

fn signal_by_command_line_is_not_repeated() -> Result<()> {
    assert_ranks_save_after_match(&std::env::var("PATH")?)?;
    // The pattern matches the wrappers but not their programs, which need the relayed signal.
    assert_ranks_save(WRAPPER_SCRIPTS[1].1, |pid| send_sigterm(&list_matching_processes(pid, "unreachable")))
        .map(drop)
}

fn signals_are_detected_without_cat() -> Result<()> {
    let directory = tempfile::tempdir()?;
    std::os::unix::fs::symlink("/bin/sleep", directory.path().join("sleep"))?;
    assert_ranks_save_after_match(&directory.path().to_string_lossy())
}

fn signal_to_every_process_is_not_repeated() -> Result<()> {
    assert_ranks_save(WRAPPER_SCRIPTS[0].1, |pid| send_sigterm(&list_process_tree(pid)))?;
    // Here the wrappers exit before the launcher receives its signal.
    for (_, script) in [WRAPPER_SCRIPTS[1], WRAPPER_SCRIPTS[4]] {
        assert_ranks_save(script, |pid| {
            send_sigterm(&Vec::from_iter(list_process_tree(pid).into_iter().rev()))
        })?;
    }
    Ok(())
}

fn signal_to_process_group_is_not_repeated() -> Result<()> {
    for (_, script) in [WRAPPER_SCRIPTS[0], WRAPPER_SCRIPTS[7]] {
        assert_ranks_save(script, |pid| {
            // As `timeout` does.
            send_sigterm(&[pid])?;
            Ok(kill_process_group(make_pid(pid), Signal::TERM)?)
        })?;
    }
    Ok(())
}

/// SIGTERM sent by process name goes to the launcher and the supervisor, but not to the ranks.
fn signal_to_launcher_and_supervisor_is_relayed() -> Result<()> {
    let output = assert_ranks_save(WRAPPER_SCRIPTS[0].1, |pid| send_sigterm(&list_process_tree(pid)[..2]))?;
    ensure!(output.matches("has_subprocess=true").count() == 2, "{output}");
    Ok(())
}

fn wrapped_rank_saves_after_failure_of_another() -> Result<()> {
    let mut launcher = start_saving_ranks(r#"[ $RANK = 0 ] && read line && exit 7; "$@"; exit"#, 1)?;
    launcher.write_line("fail")?;
    launcher.assert_failure_contains(&["[1] saved signal_count=1 ", "exited with status 7"]).map(drop)
}

fn sigusr1_reaches_wrapped_rank_once() -> Result<()> {
    for (script, is_group_signal) in [
        (r#""$@"; exit"#, false),
        (r#"exec "$@""#, true),
        (r#"exec bash -c 'trap : EXIT; "$@"; exit' bash "$@""#, false),
        (r#"exec bash -c 'trap : EXIT; "$@" & wait' bash "$@""#, false),
    ] {
        let launcher = start_saving_ranks(script, 2)?;
        let send_signal = if is_group_signal { kill_process_group } else { kill_process };
        send_signal(make_pid(launcher.get_pid()), Signal::USR1)?;
        let output = launcher.assert_success()?;
        ensure!(output.matches("saved signal_count=1 ").count() == 2, "{output}");
    }
    Ok(())
}

fn grace_period_ends_in_sigkill() -> Result<()> {
    // Rank 0 exits with 0 at the signal, and rank 1 ignores it.
    let script = "[ $RANK = 0 ] && trap 'exit 0' TERM || trap '' TERM; echo ready; read line && exit 7; \
                  while :; do sleep 0.05; done";
    for (is_failure, exit_code) in [(false, 143), (true, 7)] {
        let mut launcher =
            Process::spawn_command(make_shell_launch_command("-n 2 --grace-period 0.3s", script))?;
        (0..2).try_for_each(|_| launcher.wait_for_line("ready").map(drop))?;
        if is_failure {
            launcher.write_line("fail")?
        } else {
            launcher.send_signal(Signal::TERM)
        }
        let (status, output) = launcher.wait_for_exit()?;
        ensure!(
            status.code() == Some(exit_code) && output.contains("--grace-period of 300ms has expired"),
            "{status}: {output}"
        );
    }
    Process::spawn_command(make_shell_launch_command("-n 1 --grace-period soon", "true"))?
        .assert_failure_contains(&["--grace-period", "soon", "expected a positive duration"])
        .map(drop)
}

fn second_ctrl_c_kills_ranks() -> Result<()> {
    let mut terminal = start_terminal()?;
    let script = r#"trap "echo saving\$RANK" INT; echo ready$RANK; while :; do sleep 0.05; done"#;
    let executable = get_binary_path("ringleader").display().to_string();
    terminal.write_line(&format!(
        "'{executable}' run -n 1 --grace-period 10min -- sh -c '{script}'; echo status=$?"
    ))?;
    for fragment in ["ready0", "saving0"] {
        terminal.wait_for_line(fragment)?;
        terminal.write_line("\x03")?;
    }
    terminal.wait_for_line("status=130")?;
    terminal.write_line("exit")?;
    terminal.assert_success().map(drop)
}

fn launcher_killed_in_grace_period_leaves_no_process() -> Result<()> {
    let script = r#"sh -c 'trap "echo saving" TERM; echo ready; while :; do sleep 0.05; done'; exit"#;
    let mut launcher =
        Process::spawn_command(make_shell_launch_command("-n 1 --grace-period 10min", script))?;
    launcher.wait_for_line("ready")?;
    let pids = list_process_tree(launcher.get_pid());
    launcher.send_signal(Signal::TERM);
    launcher.wait_for_line("saving")?;
    launcher.send_signal(Signal::KILL);
    wait_until("the descendants to exit", || (!pids.iter().copied().any(is_alive)).then_some(()))
}
