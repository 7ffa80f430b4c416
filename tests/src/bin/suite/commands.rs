//! Tests of the commands' output and exit status, `ringleader bench` and the example programs.

use std::io::Read;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use ringleader_tests::{Cluster, Process, TOKEN, assert_all_succeed, get_binary_path, is_alive, wait_until};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::joining::make_cli_command;
use crate::launcher::make_shell_launch_command;
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: bench_measures_and_verifies_every_operation, bench_runs_as_rank_of_existing_job,
        example_averages_small_checkpoint, full_disk_fails_every_command, lost_log_records_fail_command,
        job_continues_on_full_disk_and_ends_on_closed_pipe, full_non_blocking_pipe_loses_no_output,
        killed_launcher_with_unread_output_leaves_no_process, status_fails_if_discovered_coordinator_is_unusable,
        doctor_fails_if_no_protocol_works);
    tests.add_slow_test("example_averages_distilgpt2", example_averages_distilgpt2);
}

fn parse_json_rows(output: &str) -> Vec<serde_json::Value> {
    output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn bench_measures_and_verifies_every_operation() -> Result<()> {
    let arguments = "bench -n 3 --op all --dtype f32,bf16,f8e4m3,i8,bool --sizes 8,70k --time 1ms --json";
    let rows = parse_json_rows(&Process::spawn_command(make_cli_command(arguments))?.assert_success()?);
    ensure!(rows.len() == 11 * 5 * 2 + 1, "expected 111 rows, got {}", rows.len());
    for row in &rows {
        ensure!(
            row["wrong"] == 0
                && row["world"] == 3
                && row["time_us"].as_f64() > Some(0.0)
                && row["busbw_gbps"].is_f64(),
            "{row}"
        );
    }
    ensure!(rows[1]["op"] == "all_reduce" && rows[1]["dtype"] == "f32" && rows[1]["bytes"] == 70 * 1024);

    let table = Process::spawn_command(make_cli_command(
        "bench -n 2 --algorithm ring --link quic --sizes 1M --time 1ms",
    ))?
    .assert_success()?;
    ensure!(
        table.contains("busbw (GB/s)")
            && table.lines().last().unwrap().split_whitespace().nth(2) == Some("1048576")
    );
    Process::spawn_command(make_cli_command("bench -n 2 --dtype f33"))?
        .assert_failure_contains(&["f33", "bf16"])
        .map(drop)
}

fn bench_runs_as_rank_of_existing_job() -> Result<()> {
    let cluster = Cluster::new(2)?;
    let ranks = [0, 1]
        .map(|host| cluster.spawn_cli(host, "bench --world-size 2 --sizes 8K --time 1ms --json").unwrap());
    let rows = parse_json_rows(&assert_all_succeed(ranks)?.concat());
    ensure!(rows.len() == 1 && rows[0]["links"] == serde_json::json!(["quic"]) && rows[0]["wrong"] == 0);
    Ok(())
}

/// Returns a command that runs `script` in a shell, in which `$0` is the `ringleader` binary.
fn make_script_command(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(get_binary_path("ringleader")).env("RINGLEADER_TOKEN", TOKEN);
    command
}

fn full_disk_fails_every_command() -> Result<()> {
    let cluster = Cluster::new(1)?;
    for arguments in [
        "run -n 2 -- echo text",
        "bench -n 2 --sizes 8 --time 1ms",
        "worker --world-size 1 --duration 1ms",
        "coordinator --listen 127.0.0.1:0 --http 0",
        "status",
        "doctor",
        "token",
        "completions bash",
        "--help",
        "--version",
    ] {
        let mut command = make_script_command(&format!("exec \"$0\" {arguments} >/dev/full"));
        if !arguments.contains("-n 2") {
            command.env("RINGLEADER_COORDINATOR", &cluster.address);
        }
        Process::spawn_command(command)?.assert_failure_contains(&["standard output", "No space left"])?;
    }
    Ok(())
}

fn lost_log_records_fail_command() -> Result<()> {
    for script in [
        "RINGLEADER_LOG=debug \"$0\" run -n 1 -- \"$0\" bench --sizes 8 --time 1ms",
        "RINGLEADER_MISSPELLED=1 \"$0\" doctor",
        "\"$0\" run -n 1 -- sh -c 'echo text >&2'",
    ] {
        let command = make_script_command(&format!(
            "{script} 2>/dev/null || exit; {script} 2>/dev/full; echo status=$?"
        ));
        let output = Process::spawn_command(command)?.assert_success()?;
        ensure!(output.ends_with("status=1\n"), "{script}: {output}");
    }
    Ok(())
}

fn job_continues_on_full_disk_and_ends_on_closed_pipe() -> Result<()> {
    let script = "\"$0\" run -n 1 -- sh -c 'seq 100000 && echo finished >&2' >/dev/full";
    Process::spawn_command(make_script_command(script))?
        .assert_failure_contains(&["[0] finished", "No space left"])?;
    let script = "{ \"$0\" run -n 1 -- yes; echo status=$? >&2; } | head -1";
    let output = Process::spawn_command(make_script_command(script))?.assert_success()?;
    ensure!(output.contains("Broken pipe") && output.contains("status=141"), "{output}");
    Ok(())
}

fn full_non_blocking_pipe_loses_no_output() -> Result<()> {
    for arguments in ["run -n 1 -- seq 30000", "completions bash"] {
        let expected = make_cli_command(arguments).output()?.stdout;
        let (mut reader, writer) = std::io::pipe()?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        let padding_bytes: usize = std::iter::from_fn(|| rustix::io::write(&writer, &[0; 4096]).ok()).sum();
        let mut child = make_cli_command(arguments).stdout(writer).spawn()?;
        // Each read frees one page, so the pipe is full for almost every write.
        let mut output = Vec::new();
        while reader.by_ref().take(4096).read_to_end(&mut output)? > 0 {
            std::thread::sleep(std::time::Duration::from_millis(if output.len() == 4096 { 300 } else { 2 }));
        }
        ensure!(child.wait()?.success() && output[padding_bytes..] == expected, "{arguments}");
    }
    Ok(())
}

fn killed_launcher_with_unread_output_leaves_no_process() -> Result<()> {
    let mut command = make_shell_launch_command("-n 1", "echo $PPID $$ >&2; seq 15000");
    let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut line = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(launcher.stderr.as_mut().unwrap()), &mut line)?;
    let pids: Vec<u32> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    ensure!(pids.len() == 2, "{line}");
    wait_until("the rank to exit", || (!is_alive(pids[1])).then_some(()))?;
    launcher.kill()?;
    launcher.wait()?;
    wait_until("the supervisor to exit", || (!is_alive(pids[0])).then_some(()))
}

/// Uses a separate network namespace, so that the coordinators of other tests are not discovered.
fn status_fails_if_discovered_coordinator_is_unusable() -> Result<()> {
    let network = ringleader_tests::Network::new(1)?;
    let start_command = |arguments, token: &str| {
        let mut command = make_cli_command(arguments);
        network.hosts[0].set_command_namespace(command.env("RINGLEADER_TOKEN", token));
        Process::spawn_command(command)
    };
    let mut coordinator = start_command("coordinator", &"x".repeat(40))?;
    coordinator.wait_for_line("Listening")?;
    for arguments in ["status", "status --json"] {
        let output = start_command(arguments, TOKEN)?.assert_failure_contains(&["token"])?;
        ensure!(!output.contains("jobs"), "{output}");
    }
    Ok(())
}

fn doctor_fails_if_no_protocol_works() -> Result<()> {
    let cluster = Cluster::new(2)?;
    cluster.get_host(0).drop_incoming_packets("ip saddr 10.77.0.2")?;
    for rank in cluster.spawn_job_with(&[1, 1], |_| make_cli_command("doctor --timeout 2"))? {
        rank.assert_failure_contains(&["FAULT  the ring has no working protocol"])?;
    }
    Ok(())
}

fn run_average_checkpoint_example(checkpoint: &std::path::Path) -> Result<String> {
    let mut command = make_cli_command("run -n 3 --");
    command.arg(get_binary_path("examples/average_checkpoint")).arg(checkpoint);
    let output = Process::spawn_command(command)?.assert_success()?;
    ensure!(output.matches("match the local computation").count() == 3, "{output}");
    Ok(output)
}

fn example_averages_small_checkpoint() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let weights: Vec<u8> = (0..6000).flat_map(|index| (index as f32).sin().to_le_bytes()).collect();
    let tensors = [
        ("weight", TensorView::new(Dtype::F32, vec![60, 100], &weights)?),
        ("bias", TensorView::new(Dtype::BF16, vec![2], &[0x80, 0x3f, 0x00, 0xc0])?),
        ("positions", TensorView::new(Dtype::I64, vec![1], &[7; 8])?),
    ];
    std::fs::write(&file, safetensors::serialize(tensors, None)?)?;
    ensure!(run_average_checkpoint_example(file.path())?.contains("2 tensors, 6002 weights"));
    Ok(())
}

fn example_averages_distilgpt2() -> Result<()> {
    let file = get_binary_path("distilgpt2.safetensors");
    if !file.exists() {
        let mut download = Command::new("curl");
        download
            .args([
                "-fsSL",
                "--remove-on-error",
                "https://huggingface.co/distilbert/distilgpt2/resolve/main/model.safetensors",
                "-o",
            ])
            .arg(&file);
        Process::spawn_command(download)?.assert_success()?;
    }
    run_average_checkpoint_example(&file).map(|output| print!("{output}"))
}
