//! Tests of `ringleader run`.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use ringleader::Op;
use ringleader_tests::{
    Process, RankProgram, assert_all_succeed, get_binary_path, get_rank_arguments, is_alive,
    make_rank_command, wait_until,
};
use rustix::process::{Pid, Signal};

use crate::joining::make_cli_command;
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: launcher_sets_torchrun_env_variables, concurrent_launches_are_isolated,
        launcher_reports_root_cause_of_failure, stopped_rank_is_reported_as_root_cause,
        signals_are_forwarded_to_ranks, descendants_terminate_with_launcher, fixed_size_job_is_restarted,
        failed_elastic_rank_is_replaced, elastic_job_fails_only_below_min_world_size,
        missing_program_is_reported, launcher_works_with_proc_of_another_pid_namespace, ctrl_z_suspends_and_ctrl_c_terminates_job);
}

fn start_launcher(
    options: &str,
    program_arguments: impl serde::Serialize,
    program: RankProgram,
) -> Result<Process> {
    let (mut command, rank_program) =
        (make_cli_command(&format!("run {options} --")), make_rank_command(program, program_arguments));
    command.arg(rank_program.get_program()).args(rank_program.get_args());
    Process::spawn_command(command)
}

pub fn make_shell_launch_command(options: &str, script: &str) -> Command {
    let mut command = make_cli_command(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

fn parse_env_variable(name: &str) -> usize {
    std::env::var(name).unwrap().parse().unwrap()
}

fn launcher_sets_torchrun_env_variables() -> Result<()> {
    let mut command = make_shell_launch_command(
        "-n 2 --timeout 5",
        "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $OMP_NUM_THREADS $RINGLEADER_TIMEOUT ${MASTER_PORT:+port}",
    );
    command.env_remove("OMP_NUM_THREADS");
    let output = Process::spawn_command(command)?.assert_success()?;
    ensure!((0..2).all(|rank| output.contains(&format!("{rank} {rank} 2 127.0.0.1 1 5 port\n"))), "{output}");
    Ok(())
}

fn concurrent_launches_are_isolated() -> Result<()> {
    let run_rank = || {
        let (comm, mut sum) = (ringleader::join()?, [get_rank_arguments::<u32>()]);
        comm.all_reduce(&mut sum, Op::Sum)?;
        ensure!(comm.rank() == parse_env_variable("RANK") && sum == [3 * get_rank_arguments::<u32>()]);
        Ok(())
    };
    assert_all_succeed(
        (0..8).map(|job_index| start_launcher("-n 3", job_index, run_rank)).collect::<Result<Vec<_>>>()?,
    )
    .map(drop)
}

fn launcher_reports_root_cause_of_failure() -> Result<()> {
    let launcher = start_launcher("-n 4", (), || {
        let comm = ringleader::join()?;
        match comm.rank() {
            // Rank 2 exits after the ranks that observe its failure, as a Python program does.
            2 => {
                drop(comm);
                std::thread::sleep(Duration::from_millis(200));
                std::process::exit(7)
            }
            3 => loop {
                std::thread::park();
            },
            _ => Ok(comm.barrier()?),
        }
    })?;
    let (status, output) = launcher.wait_for_exit()?;
    let summary_line = output.lines().last().unwrap();
    ensure!(
        status.code() == Some(7)
            && summary_line.contains("rank 2 (pid")
            && summary_line.ends_with("exited with status 7"),
        "{output}"
    );

    let (status, output) = Process::spawn_command(make_shell_launch_command(
        "-n 2",
        "[ $RANK = 0 ] && exec sleep 600; kill -SEGV $$",
    ))?
    .wait_for_exit()?;
    ensure!(
        status.code() == Some(139) && output.contains("rank 1") && output.contains("SIGSEGV"),
        "{output}"
    );
    Ok(())
}

fn stopped_rank_is_reported_as_root_cause() -> Result<()> {
    let launcher = start_launcher("-n 3 --dead-after 1.5", (), || {
        let comm = ringleader::join()?;
        if comm.rank() == 1 {
            rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
        }
        Ok(comm.barrier()?)
    })?;
    let output = launcher.assert_failure_contains(&[])?;
    ensure!(
        output
            .lines()
            .last()
            .is_some_and(|line| line.starts_with("ringleader: rank 1 ") && line.contains("silent")),
        "{output}"
    );
    Ok(())
}

fn signals_are_forwarded_to_ranks() -> Result<()> {
    let script =
        "trap 'echo usr1' USR1; trap 'echo term; exit 5' TERM; echo ready; while :; do sleep 0.05; done";
    let mut launcher = Process::spawn_command(make_shell_launch_command("-n 2", script))?;
    for (fragment, signal) in [("ready", Signal::USR1), ("usr1", Signal::TERM)] {
        launcher.wait_for_line(fragment)?;
        launcher.wait_for_line(fragment)?;
        launcher.send_signal(signal);
    }
    let (status, output) = launcher.wait_for_exit()?;
    ensure!(status.code() == Some(5) && output.matches("term").count() == 2, "{status}: {output}");
    Ok(())
}

fn descendants_terminate_with_launcher() -> Result<()> {
    let count_shm_files = || {
        std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().contains("ringleader"))
            .count()
    };
    // Each rank spawns an orphaned grandchild that runs in a new session and ignores SIGTERM.
    let orphan_script = "(setsid sh -c 'trap \"\" TERM; echo pid $$; exec sleep 600' &); echo pid $$";
    for exit_mode in ["normal exit", "killed", "process group killed"] {
        let extra_options = if exit_mode == "normal exit" { "--duration 1" } else { "" };
        let command = make_shell_launch_command(
            "-n 2",
            &format!(
                "{orphan_script}; exec '{}' worker --pause 5ms {extra_options}",
                get_binary_path("ringleader").display()
            ),
        );
        let mut launcher = Process::spawn_command(command)?;
        let pids: Vec<u32> = (0..4)
            .map(|_| Ok(launcher.wait_for_line("pid ")?.rsplit(' ').next().unwrap().parse()?))
            .collect::<Result<_>>()?;
        wait_until("the job to start", || launcher.get_output().contains("epoch=1").then_some(()))?;
        match exit_mode {
            "killed" => launcher.send_signal(Signal::KILL),
            "process group killed" => rustix::process::kill_process_group(
                Pid::from_raw(launcher.get_pid() as i32).unwrap(),
                Signal::KILL,
            )?,
            _ => {}
        }
        launcher.wait_for_exit()?;
        wait_until("the descendants to end", || (!pids.iter().copied().any(is_alive)).then_some(()))?;
    }
    ensure!(count_shm_files() == 0);
    Ok(())
}

fn fixed_size_job_is_restarted() -> Result<()> {
    let run_rank = || {
        let comm = ringleader::join()?;
        ensure!(
            comm.rank() != 1 || parse_env_variable("TORCHELASTIC_RESTART_COUNT") == 2,
            "injected failure before restart 2"
        );
        comm.barrier()?;
        println!("finished");
        Ok(())
    };
    start_launcher("-n 3 --max-restarts 1", (), run_rank)?
        .assert_failure_contains(&["restart 1 of 1", "rank 1 (pid"])?;
    let output = start_launcher("-n 3 --max-restarts 2", (), run_rank)?.assert_success()?;
    ensure!(output.matches("finished").count() == 3, "{output}");
    Ok(())
}

/// Runs ten steps. The ranks listed in the program argument abort in the fifth step, unless restarted.
fn run_ten_steps() -> Result<()> {
    let mut comm = ringleader::join()?;
    let should_abort = get_rank_arguments::<Vec<usize>>().contains(&parse_env_variable("RANK"))
        && parse_env_variable("TORCHELASTIC_RESTART_COUNT") == 0;
    let mut step = 0u32;
    while step < 10 {
        comm.step(
            &mut step,
            |comm, &step| if step == 4 && should_abort { std::process::abort() } else { comm.barrier() },
        )?;
        step += 1;
    }
    println!("finished with {} in epoch {}", comm.size(), comm.epoch());
    Ok(())
}

fn failed_elastic_rank_is_replaced() -> Result<()> {
    let output = start_launcher("-n 3:3 --max-restarts 1", [1], run_ten_steps)?.assert_success()?;
    ensure!(
        output.contains("SIGABRT; replacing it") && output.matches("finished with 3 in epoch 2").count() == 3,
        "{output}"
    );
    Ok(())
}

fn elastic_job_fails_only_below_min_world_size() -> Result<()> {
    let output = start_launcher("-n 2:3", [0], run_ten_steps)?.assert_success()?;
    ensure!(output.matches("finished with 2").count() == 2, "{output}");
    start_launcher("-n 2:3", [0, 2], run_ten_steps)?.assert_failure_contains(&["SIGABRT"]).map(drop)
}

fn missing_program_is_reported() -> Result<()> {
    Process::spawn_command(make_cli_command("run -n 2 -- no-such-program"))?
        .assert_failure_contains(&["cannot start \"no-such-program\"", "No such file"])
        .map(drop)
}

fn launcher_works_with_proc_of_another_pid_namespace() -> Result<()> {
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--pid", "--kill-child"]).arg(get_binary_path("ringleader"));
    command.args(["run", "-n", "2", "--grace-period", "10min", "--", "sh", "-c"]);
    command.arg("[ $RANK = 0 ] && exec sleep 600; exit 7").env("RINGLEADER_TOKEN", ringleader_tests::TOKEN);
    Process::spawn_command(command)?.assert_failure_contains(&["exited with status 7"]).map(drop)
}

/// Uses `script` to run an interactive shell on a pseudoterminal.
pub fn start_terminal() -> Result<Process> {
    let mut command = Command::new("script");
    // A suite that runs as a background command inherits an ignored SIGINT, which no shell can trap.
    let shell = "exec env --default-signal bash --norc -i";
    command.args(["-qfec", shell, "/dev/null"]).env("RINGLEADER_TOKEN", ringleader_tests::TOKEN);
    Ok(Process::spawn_command(command)
        .map_err(|_| ringleader_tests::Skip("needs `script`, from util-linux"))?)
}

fn ctrl_z_suspends_and_ctrl_c_terminates_job() -> Result<()> {
    let mut terminal = start_terminal()?;
    let executable = get_binary_path("ringleader").display().to_string();
    terminal.write_line(&format!("'{executable}' run -n 1:3 -- '{executable}' worker --pause 5ms"))?;
    (0..3).try_for_each(|_| terminal.wait_for_line("epoch=1").map(drop))?;
    terminal.write_line("\x1a")?;
    terminal.wait_for_line("Stopped")?;
    std::thread::sleep(Duration::from_secs(4));
    terminal.write_line("fg; echo status=$?")?;
    std::thread::sleep(Duration::from_secs(3));
    ensure!(!terminal.get_output().contains("epoch=2"), "{}", terminal.get_output());
    terminal.write_line("\x03")?;
    (0..3).try_for_each(|_| terminal.wait_for_line("wrong=0").map(drop))?;
    terminal.wait_for_line("status=0")?;
    terminal.write_line("exit")?;
    terminal.assert_success().map(drop)
}
