//! Tests of joining a job in any start order, and of the error messages for invalid configuration.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Result, ensure};
use ringleader_shared::limits::PROTOCOL_VERSION;
use ringleader_shared::tls::{COORDINATOR_NAME, Credentials};
use ringleader_shared::token::Token;
use ringleader_tests::{Cluster, Process, TOKEN, assert_all_succeed, get_binary_path, make_rank_command};
use rustix::process::Signal;

use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: invalid_input_is_rejected_without_affecting_running_job,
        worker_rejects_protocol_version_mismatch, worker_waits_for_coordinator_and_peers,
        incomplete_settings_do_not_default_to_single_rank, unresolvable_coordinator_hostname_fails,
        token_file_is_created_once_with_mode_0600, coordinator_serves_concurrent_jobs,
        auto_assigned_ranks_are_contiguous_per_host, printed_worker_command_joins_job);
}

pub fn make_cli_command(arguments: &str) -> Command {
    let mut command = Command::new(get_binary_path("ringleader"));
    command.args(arguments.split(' ')).env("RINGLEADER_TOKEN", TOKEN);
    command
}

pub fn make_credentials() -> Credentials {
    Credentials::new(&Token::new(TOKEN).unwrap(), COORDINATOR_NAME)
}

fn invalid_input_is_rejected_without_affecting_running_job() -> Result<()> {
    let mut cluster = Cluster::new(1)?;
    let mut workers = [0, 1].map(|rank| {
        cluster.spawn_cli(0, &format!("worker --world-size 2 --rank {rank} --pause 5ms")).unwrap()
    });
    workers.iter_mut().try_for_each(|worker| worker.wait_for_line("epoch=1").map(drop))?;

    let assert_command_fails = |arguments: &str, fragments: &[&str]| {
        cluster.spawn_cli(0, arguments)?.assert_failure_contains(fragments)
    };
    assert_command_fails(
        "worker --world-size 3",
        &["world size is 2", "asked for 3", "RINGLEADER_WORLD_SIZE"],
    )?;
    assert_command_fails(
        "worker --world-size 2 --rank 1",
        &["duplicate rank", &format!("pid {}", workers[1].get_pid()), "RINGLEADER_RANK"],
    )?;
    assert_command_fails("worker --world-size 2", &["already running", "RINGLEADER_JOB"])?;
    assert_command_fails("worker --world-size 2 --rank 2", &["less than the world size 2, got 2"])?;
    assert_command_fails("worker --world-size two", &["RINGLEADER_WORLD_SIZE", "\"two\"", "MIN:MAX"])?;
    assert_command_fails(
        &format!("coordinator --listen {}", cluster.address),
        &["already in use", "--listen"],
    )?;
    assert_command_fails(
        &format!("coordinator --listen 127.0.0.1:0 --http {}", cluster.http_address),
        &["already in use", "--http"],
    )?;
    assert_command_fails(
        &format!("worker --world-size 2 --coordinator {}", cluster.http_address),
        &["is not a Ringleader coordinator"],
    )?;
    for (token, fragments) in [
        ("x".repeat(40), ["different token", "ringleader token"]),
        ("short".into(), ["at least 32", "ringleader token"]),
    ] {
        let mut command = make_cli_command("worker --world-size 2");
        command.env("RINGLEADER_TOKEN", &token);
        ensure!(
            !cluster.spawn_command(0, command)?.assert_failure_contains(&fragments)?.contains(&token),
            "the token was printed"
        );
    }

    // Simulate a client with a newer protocol version.
    let connection = rustls::ClientConnection::new(make_credentials().client, COORDINATOR_NAME.try_into()?)?;
    let (mut stream, mut version) =
        (rustls::StreamOwned::new(connection, TcpStream::connect(&cluster.address)?), [0; 4]);
    stream.write_all(&(PROTOCOL_VERSION + 1).to_be_bytes())?;
    stream.read_exact(&mut version)?;
    ensure!(version == PROTOCOL_VERSION.to_be_bytes());
    let coordinator = cluster.coordinator.as_mut().unwrap();
    coordinator.wait_for_line("holds another token")?;
    coordinator.wait_for_line(&format!("protocol version {}", PROTOCOL_VERSION + 1))?;

    workers[0].send_signal(Signal::TERM);
    ensure!(
        assert_all_succeed(workers)?
            .iter()
            .all(|output| output.contains("wrong=0") && !output.contains("epoch=2"))
    );
    Ok(())
}

fn worker_rejects_protocol_version_mismatch() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let worker = Process::spawn_command(make_cli_command(&format!(
        "worker --world-size 2 --coordinator {}",
        listener.local_addr()?
    )))?;
    let mut stream = rustls::StreamOwned::new(
        rustls::ServerConnection::new(make_credentials().server)?,
        listener.accept()?.0,
    );
    stream.write_all(&77u32.to_be_bytes())?;
    worker.assert_failure_contains(&["protocol version 77", "same release"]).map(drop)
}

fn worker_waits_for_coordinator_and_peers() -> Result<()> {
    let mut cluster = Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", 3);
    cluster.kill_coordinator();
    // A user program that has not configured logging must still print the waiting message.
    let mut first_rank = cluster.spawn_job(&[1], (), || Ok(ringleader::join()?.barrier()?))?.remove(0);
    first_rank.wait_for_line(&format!("waiting: the coordinator at {} does not respond", cluster.address))?;
    cluster.start_coordinator()?;
    first_rank.wait_for_line("job default has 1 of 3 ranks, 2 missing (rank 1 and 2)")?;
    cluster
        .spawn_cli(0, "worker --timeout 1")?
        .assert_failure_contains(&["timeout after 1.0s", "has 2 of 3 ranks, 1 missing"])?;
    let other_ranks = [(); 2].map(|()| {
        cluster.spawn_command(0, make_rank_command(|| Ok(ringleader::join()?.barrier()?), ())).unwrap()
    });
    assert_all_succeed(other_ranks.into_iter().chain([first_rank])).map(drop)
}

fn incomplete_settings_do_not_default_to_single_rank() -> Result<()> {
    let start_rank = |variables: &[(&str, &str)]| {
        let run_print_world_size = || {
            println!("size {}", ringleader::join()?.size());
            Ok(())
        };
        let mut command = make_rank_command(run_print_world_size, ());
        command.envs(variables.iter().copied()).env("HOME", "/nonexistent");
        Process::spawn_command(command)
    };
    ensure!(
        start_rank(&[("RINGLEADER_COORDINATOR", ""), ("RINGLEADER_RANK", " ")])?.assert_success()?
            == "size 1\n"
    );
    ensure!(
        start_rank(&[("RINGLEADER_WORLDSIZE", "2")])?
            .assert_success()?
            .contains("RINGLEADER_WORLDSIZE is not a setting")
    );
    start_rank(&[("RINGLEADER_WORLD_SIZE", "2")])?.assert_failure_contains(&["RINGLEADER_COORDINATOR"])?;
    start_rank(&[("RINGLEADER_COORDINATOR", "127.0.0.1:1")])?
        .assert_failure_contains(&["RINGLEADER_WORLD_SIZE"])?;
    start_rank(&[("RINGLEADER_RANK", "1")])?.assert_failure_contains(&["RINGLEADER_WORLD_SIZE"])?;
    start_rank(&[("WORLD_SIZE", "2")])?.assert_failure_contains(&["WORLD_SIZE"]).map(drop)
}

/// Runs in a network namespace, where no DNS server is reachable.
fn unresolvable_coordinator_hostname_fails() -> Result<()> {
    let worker = Cluster::new(2)?.spawn_cli(0, "worker --world-size 2 --coordinator master.invalid")?;
    worker
        .assert_failure_contains(&["master.invalid:29700 does not resolve", "RINGLEADER_COORDINATOR"])
        .map(drop)
}

fn token_file_is_created_once_with_mode_0600() -> Result<()> {
    let home = tempfile::tempdir()?;
    let start_token_command = |variable: &str, path: &std::path::Path| {
        let mut command = make_cli_command("token");
        command.env_remove("RINGLEADER_TOKEN").env_remove("XDG_CONFIG_HOME").env(variable, path);
        Process::spawn_command(command).unwrap()
    };
    let tokens =
        assert_all_succeed((0..8).map(|_| start_token_command("HOME", home.path())).collect::<Vec<_>>())?;
    ensure!(tokens[0].trim().len() == 64 && tokens.iter().all(|token| *token == tokens[0]));
    let config_directory = home.path().join(".config/ringleader");
    ensure!(
        config_directory.read_dir()?.count() == 1
            && config_directory.join("token").metadata()?.permissions().mode() & 0o777 == 0o600
    );

    let token_path = home.path().join("saved on Windows");
    start_token_command("RINGLEADER_TOKEN_FILE", &token_path)
        .assert_failure_contains(&["cannot use the token file", "saved on Windows"])?;
    std::fs::write(&token_path, format!("\u{feff}{}\r\n", tokens[0].trim()))?;
    ensure!(start_token_command("RINGLEADER_TOKEN_FILE", &token_path).assert_success()? == tokens[0]);
    ensure!(Process::spawn_command(make_cli_command("token --new"))?.assert_success()? != tokens[0]);
    Ok(())
}

fn coordinator_serves_concurrent_jobs() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let world_sizes = [2, 3, 1, 3, 2, 3];
    let start_worker = |world_size| {
        cluster.spawn_cli(
            0,
            &format!("worker --job of-{world_size} --world-size {world_size} --duration 300ms --size 4K"),
        )
    };
    let outputs = assert_all_succeed(world_sizes.iter().map(start_worker).collect::<Result<Vec<_>>>()?)?;
    ensure!(
        outputs
            .iter()
            .zip(world_sizes)
            .all(|(output, world_size)| output.contains(&format!("world={world_size}")))
    );
    Ok(())
}

fn auto_assigned_ranks_are_contiguous_per_host() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_WORLD_SIZE", 5);
    let run_rank = || {
        let comm = ringleader::join()?;
        let mut local_ranks = [0u8; 5];
        comm.all_gather(&[comm.local_rank() as u8], &mut local_ranks)?;
        ensure!(matches!(local_ranks, [0, 1, 2, 0, 1] | [0, 1, 0, 1, 2]), "{local_ranks:?}");
        Ok(())
    };
    assert_all_succeed(
        [0, 1, 0, 1, 0].map(|host| cluster.spawn_command(host, make_rank_command(run_rank, ())).unwrap()),
    )
    .map(drop)
}

fn printed_worker_command_joins_job() -> Result<()> {
    let mut coordinator =
        Process::spawn_command(make_cli_command("coordinator --listen 127.0.0.1:0 --http 0"))?;
    let line = coordinator.wait_for_line("ringleader worker")?;
    let arguments = format!("{} --duration 100ms", line.trim().strip_prefix("ringleader ").unwrap());
    assert_all_succeed([(); 2].map(|()| Process::spawn_command(make_cli_command(&arguments)).unwrap()))?;
    coordinator.send_signal(Signal::TERM);
    coordinator.assert_success().map(drop)
}
