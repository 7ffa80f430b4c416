//! `ringleader doctor`: checks this host and, run as a job, measures each link of the ring.

use std::time::{Duration, Instant};

use anyhow::Result;
use ringleader::{Communicator, Config, LinkChoice, Op, Token, cuda};

use crate::flags::SettingFlags;
use crate::output::print_line;

/// The socket buffer size that QUIC requests. The usual limit of 208 KiB works, but drops packets in bursts.
const RECOMMENDED_SOCKET_BUFFER_BYTES: u64 = 4 << 20;
const RECOMMENDED_DESCRIPTOR_LIMIT: u64 = 1024;

/// The approximate duration of each link measurement.
const MEASUREMENT_DURATION: Duration = Duration::from_millis(150);
const THROUGHPUT_MESSAGE_BYTES: usize = 1 << 20;

/// A link is reported as slow if the ring's fastest link has more than this multiple of its throughput.
const SLOW_LINK_FACTOR: f64 = 4.0;

const FIREWALL_REMEDIATION: &str =
    "allow UDP and TCP in the firewall between the hosts; RINGLEADER_PORT restricts the port range";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: SettingFlags,
}

enum CheckResult {
    Passed(String),
    /// A description and a remediation. Unlike `Failed`, it does not prevent jobs from running.
    Warning(String, String),
    Failed(String, String),
}

/// Returns exit code 1 if any check failed, otherwise 0.
pub fn main(args: &Args) -> Result<u8> {
    let config = args.flags.build_config()?;
    let mut check_results = vec![check_token(), check_descriptor_limit()];
    check_results.extend(["rmem_max", "wmem_max"].map(check_socket_buffer_limit));
    check_results.extend(check_gpus(&config));
    check_results.extend(args.flags.get_value("coordinator").map(|_| check_coordinator(&config)));
    let mut has_failure = print_check_results(&check_results)?;
    if !has_failure && config.is_in_job() {
        let configured_link =
            args.flags.get_value("link").map_or(Ok(LinkChoice::Auto), |link| link.parse())?;
        let mut has_usable_link = false;
        for link in [LinkChoice::Quic, LinkChoice::Tcp] {
            let link_results = check_ring_links(&config, link);
            let is_allowed = configured_link == LinkChoice::Auto
                || (configured_link == LinkChoice::Quic) == (link == LinkChoice::Quic);
            has_usable_link |= is_allowed && link_results.is_ok();
            // Only a warning: jobs fall back from QUIC to TCP, and do not need TCP where QUIC works.
            has_failure |= print_check_results(&link_results.unwrap_or_else(|error| {
                vec![CheckResult::Warning(format!("{link}: {error}"), FIREWALL_REMEDIATION.into())]
            }))?;
        }
        if !has_usable_link {
            let description = format!("the ring has no working protocol for --link {configured_link}");
            has_failure |=
                print_check_results(&[CheckResult::Failed(description, FIREWALL_REMEDIATION.into())])?;
        }
    }
    Ok(has_failure.into())
}

/// Returns whether any check failed.
fn print_check_results(check_results: &[CheckResult]) -> Result<bool> {
    for check_result in check_results {
        match check_result {
            CheckResult::Passed(description) => print_line(format_args!("ok     {description}"))?,
            CheckResult::Warning(description, remediation) => {
                print_line(format_args!("note   {description}\n       remediation: {remediation}"))?
            }
            CheckResult::Failed(description, remediation) => {
                print_line(format_args!("FAULT  {description}\n       remediation: {remediation}"))?
            }
        }
    }
    Ok(check_results.iter().any(|check_result| matches!(check_result, CheckResult::Failed(..))))
}

fn check_token() -> CheckResult {
    match Token::from_env() {
        // Two MAC bytes suffice to compare tokens across hosts, and reveal no more than a handshake does.
        Ok(token) => CheckResult::Passed(format!(
            "the token's fingerprint is {:02x}{:02x}; it must be the same on every host",
            token.prove(b"doctor")[0],
            token.prove(b"doctor")[1]
        )),
        Err(error) => CheckResult::Failed(
            error.to_string(),
            "set RINGLEADER_TOKEN to the output of `ringleader token` on the coordinator's host".into(),
        ),
    }
}

fn check_descriptor_limit() -> CheckResult {
    match rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        Some(limit) if limit < RECOMMENDED_DESCRIPTOR_LIMIT => CheckResult::Warning(
            format!(
                "RLIMIT_NOFILE is {limit} descriptors, expected at least {RECOMMENDED_DESCRIPTOR_LIMIT}; each TCP link needs one"
            ),
            "ulimit -n 65536".into(),
        ),
        limit => CheckResult::Passed(format!(
            "a process may open {} descriptors",
            limit.map_or("any number of".into(), |limit| limit.to_string())
        )),
    }
}

fn check_socket_buffer_limit(sysctl_name: &str) -> CheckResult {
    let limit_bytes = std::fs::read_to_string(format!("/proc/sys/net/core/{sysctl_name}"))
        .ok()
        .and_then(|text| text.trim().parse::<u64>().ok());
    let remediation = format!(
        "sysctl -w net.core.{sysctl_name}={RECOMMENDED_SOCKET_BUFFER_BYTES}, on the host if this is a container"
    );
    match limit_bytes {
        Some(limit_bytes) if limit_bytes >= RECOMMENDED_SOCKET_BUFFER_BYTES => {
            CheckResult::Passed(format!("net.core.{sysctl_name} is {} KiB", limit_bytes >> 10))
        }
        Some(limit_bytes) => CheckResult::Warning(
            format!(
                "net.core.{sysctl_name} caps socket buffers at {} KiB, which slows large messages between hosts",
                limit_bytes >> 10
            ),
            remediation,
        ),
        None => {
            CheckResult::Warning(format!("net.core.{sysctl_name} is not readable in /proc/sys"), remediation)
        }
    }
}

fn check_gpus(config: &Config) -> Vec<CheckResult> {
    let device_count = match cuda::devices() {
        Ok(device_count) => device_count,
        Err(error) => {
            return vec![CheckResult::Warning(
                format!("no GPU: {error}"),
                "install NVIDIA's driver to use GPU buffers; host buffers do not need a GPU".into(),
            )];
        }
    };
    let nccl_result = match cuda::nccl_version(config) {
        Ok(version) => {
            CheckResult::Passed(format!("the NCCL version is {version}; it must be the same on every host"))
        }
        Err(error) => CheckResult::Warning(
            format!("{error}, so GPU buffers are staged through host memory"),
            "pip install nvidia-nccl-cu12, or -cu13".into(),
        ),
    };
    vec![CheckResult::Passed(format!("the CUDA driver reports {device_count} GPU(s)")), nccl_result]
}

fn check_coordinator(config: &Config) -> CheckResult {
    let start_time = Instant::now();
    match config.inspect() {
        Ok(report) => CheckResult::Passed(format!(
            "the coordinator responded in {:.1?}, and has {} job(s)",
            start_time.elapsed(),
            report.jobs.len()
        )),
        Err(error) => CheckResult::Failed(
            error.to_string(),
            "start `ringleader coordinator` at that address with the same token, and allow its TCP port in the firewall".into(),
        ),
    }
}

/// Measures the ring's links one at a time. Returns the results on rank 0, and none on the other ranks.
fn check_ring_links(config: &Config, link: LinkChoice) -> Result<Vec<CheckResult>> {
    let comm = config.clone().link(link).join()?;
    let ring = comm.ring();
    let pairs: Vec<_> = ring
        .iter()
        .zip(ring.iter().cycle().skip(1))
        .map(|(&sender, &receiver)| (sender, receiver))
        .filter(|(sender, receiver)| sender != receiver)
        .collect();
    let mut results = vec![[0.0f64; 2]; pairs.len()];
    for (&(sender, receiver), result) in pairs.iter().zip(&mut results) {
        comm.barrier()?;
        if comm.rank() == sender {
            *result = [
                measure_round_trip(&comm, receiver, 1)?,
                THROUGHPUT_MESSAGE_BYTES as f64
                    / measure_round_trip(&comm, receiver, THROUGHPUT_MESSAGE_BYTES)?,
            ];
        } else if comm.rank() == receiver {
            (0..2).try_for_each(|_| acknowledge_messages(&comm, sender))?;
        }
    }
    comm.all_reduce(results.as_flattened_mut(), Op::Sum)?;
    let max_throughput = results.iter().map(|result| result[1]).fold(0.0, f64::max);
    let evaluate_link = |(&(sender, receiver), &[seconds, throughput]): (&(usize, usize), &[f64; 2])| {
        let (sender, receiver) = (comm.identity(sender), comm.identity(receiver));
        let description = format!(
            "{link} from {sender} to {receiver}: round trip {:.0} us, {:.0} MB/s",
            seconds * 1e6,
            throughput / 1e6
        );
        let remediation = "compare the speed, MTU and load of these two hosts with those of the other hosts; on a link between sites, set RINGLEADER_ZONE";
        if throughput * SLOW_LINK_FACTOR < max_throughput {
            CheckResult::Warning(
                format!("{description}, much slower than the fastest link"),
                remediation.into(),
            )
        } else {
            CheckResult::Passed(description)
        }
    };
    Ok(pairs.iter().zip(&results).map(evaluate_link).filter(|_| comm.rank() == 0).collect())
}

/// Returns the median time in seconds to send `byte_count` bytes to `peer_rank` and receive its reply.
fn measure_round_trip(comm: &Communicator, peer_rank: usize, byte_count: usize) -> Result<f64> {
    let (message, start_time, mut durations) = (vec![1u8; byte_count], Instant::now(), Vec::new());
    while durations.len() < 3 || start_time.elapsed() < MEASUREMENT_DURATION {
        let send_time = Instant::now();
        comm.send(&message, peer_rank, 0)?;
        comm.receive(&mut [0u8], peer_rank, 0)?;
        durations.push(send_time.elapsed());
    }
    comm.send(&[0u8; 0], peer_rank, 0)?;
    durations.sort();
    Ok(durations[durations.len() / 2].as_secs_f64())
}

/// Replies with one byte to each message from `peer_rank`, until it receives an empty message.
fn acknowledge_messages(comm: &Communicator, peer_rank: usize) -> ringleader::Result<()> {
    let mut buffer = vec![0u8; THROUGHPUT_MESSAGE_BYTES];
    while comm.receive(&mut buffer, peer_rank, 0)?.count > 0 {
        comm.send(&[0u8], peer_rank, 0)?;
    }
    Ok(())
}
