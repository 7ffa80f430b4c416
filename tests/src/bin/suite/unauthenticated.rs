//! Unauthenticated connections to every port of a job that the test starts on loopback.

use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringleader_tests::{Cluster, Process, assert_all_succeed};

use crate::TestRegistry;
use crate::failures::{run_all_reduce_loop, wait_for_progress};

/// Idle connections per port. Exceeds `DESCRIPTOR_LIMIT`.
const IDLE_CONNECTION_COUNT: usize = 200;
const DESCRIPTOR_LIMIT: usize = 128;

pub fn register_tests(tests: &mut TestRegistry) {
    for link in ["quic", "tcp"] {
        tests.add_serial_test(&format!("invalid_traffic_does_not_affect_jobs::{link}"), move || {
            invalid_traffic_does_not_affect_jobs(link)
        });
    }
}

/// Returns the listening ports of the test's child process `pid`. `protocol_flag` is `--tcp` or `--udp`.
fn get_listening_ports(pid: u32, protocol_flag: &str) -> Result<Vec<u16>> {
    let output = std::process::Command::new("ss")
        .args(["--listening", "--numeric", "--processes", protocol_flag])
        .output()?;
    let table = String::from_utf8(output.stdout)?;
    let rows = table.lines().filter(|row| row.contains(&format!("pid={pid},")));
    Ok(rows.filter_map(|row| row.split_whitespace().nth(3)?.rsplit(':').next()?.parse().ok()).collect())
}

/// Sends invalid data to every listening port of `pid`, and returns the connections that are left open.
fn send_invalid_traffic(pid: u32) -> Result<Vec<TcpStream>> {
    let (mut rng, mut connections) = (fastrand::Rng::with_seed(7), Vec::new());
    let mut make_random_payload =
        |prefix: &[u8]| [prefix, &(0..1300).map(|_| rng.u8(..)).collect::<Vec<_>>()].concat();
    for port in get_listening_ports(pid, "--tcp")? {
        let open_connection = || TcpStream::connect(("127.0.0.1", port));
        // Payloads: empty, random bytes, a truncated TLS record, and a malformed HTTP request.
        for bytes in [
            vec![],
            make_random_payload(&[]),
            make_random_payload(&[22, 3, 1, 0x3f, 0]),
            b"GET /\xff HTTP/1.1\r\n".into(),
        ] {
            _ = open_connection()?.write_all(&bytes);
            connections.push(open_connection().inspect(|mut socket| _ = socket.write_all(&bytes))?);
        }
        for _ in 0..IDLE_CONNECTION_COUNT {
            connections.push(open_connection()?);
        }
    }
    for port in get_listening_ports(pid, "--udp")? {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        // The second and third prefixes imitate QUIC long and short packet headers.
        for prefix in [&[][..], &[0xc0, 0, 0, 0, 1, 8], &[0x40]].repeat(100) {
            socket.send_to(&make_random_payload(prefix), ("127.0.0.1", port))?;
        }
    }
    ensure!(!connections.is_empty(), "process {pid} has no listening TCP port");
    Ok(connections)
}

fn invalid_traffic_does_not_affect_jobs(link: &str) -> Result<()> {
    let mut cluster = Cluster::new(1)?.with_env("RINGLEADER_LINK", link);
    let mut limited_command = std::process::Command::new("prlimit");
    limited_command
        .arg(format!("--nofile={DESCRIPTOR_LIMIT}"))
        .arg(ringleader_tests::get_binary_path("ringleader"));
    limited_command.args(["coordinator", "--listen", &cluster.address, "--http", &cluster.http_address]);
    cluster.kill_coordinator();
    let coordinator = cluster.spawn_command(0, limited_command)?;
    let mut ranks = cluster.spawn_job(&[2], (), run_all_reduce_loop)?;
    wait_for_progress(&mut ranks)?;

    let _connections = ranks
        .iter()
        .chain([&coordinator])
        .map(Process::get_pid)
        .map(send_invalid_traffic)
        .collect::<Result<Vec<_>>>()?;
    let started = Instant::now();
    assert_all_succeed(
        cluster
            .with_env("RINGLEADER_JOB", "second")
            .spawn_job(&[2], (), || Ok(ringleader::join()?.barrier()?))?,
    )?;
    ensure!(
        started.elapsed() < Duration::from_secs(4),
        "expected the join within 4 s, despite unauthenticated connections"
    );
    wait_for_progress(&mut ranks)
}
