//! Exceeds each documented limit in memory-limited processes. Each rejection must be prompt and descriptive.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ringleader::{Call, Config, Failure, Identity, Op};
use ringleader_shared::frame::{decode_message, encode_message};
use ringleader_shared::ids::{EpochId, Rank, Text, WorldSize};
use ringleader_shared::limits::{
    MAX_FRAME_BYTES, MAX_GROUPS, MAX_JOBS, MAX_NAME_BYTES, MAX_RANKS, PROTOCOL_VERSION,
};
use ringleader_shared::message::{EpochMessage, JoinRequest, MembershipEvent, ToCoordinator, ToWorker};
use ringleader_shared::tls::COORDINATOR_NAME;
use ringleader_tests::{Cluster, RankProgram, assert_all_succeed, make_join_request};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::failures::{run_all_reduce_loop, wait_for_progress};
use crate::{TestRegistry, add_tests};

const MEMORY_LIMIT_BYTES: u64 = 512 << 20;
const REJECTION_TIMEOUT: Duration = Duration::from_secs(5);

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: world_size_and_name_length_are_limited, oversized_frame_is_rejected,
        group_count_is_limited, unmatched_message_bytes_are_limited, allocation_failure_returns_error,
        stalled_client_does_not_block_coordinator, long_abort_reason_breaks_neither_peers_nor_status,
        coordinator_limits_texts_of_any_client, setting_lengths_are_limited);
    tests.add_serial_test("job_count_is_limited", job_count_is_limited);
}

/// Sets the soft limit of `resource` for process `pid`, or for the current process if `pid` is `None`.
fn set_resource_limit(pid: Option<u32>, resource: Resource, soft_limit: u64) -> Result<()> {
    let pid = pid.and_then(|pid| Pid::from_raw(pid as i32));
    Ok(prlimit(pid, resource, Rlimit { current: Some(soft_limit), ..getrlimit(resource) }).map(drop)?)
}

fn start_memory_limited_cluster() -> Result<Cluster> {
    let cluster = Cluster::new(1)?;
    set_resource_limit(
        cluster.coordinator.as_ref().map(|process| process.get_pid()),
        Resource::Data,
        MEMORY_LIMIT_BYTES,
    )?;
    Ok(cluster)
}

fn run_two_rank_job(program: RankProgram) -> Result<()> {
    assert_all_succeed(start_memory_limited_cluster()?.spawn_job(&[2], (), program)?).map(drop)
}

fn join_with_memory_limit() -> Result<ringleader::Communicator> {
    set_resource_limit(None, Resource::Data, MEMORY_LIMIT_BYTES)?;
    Ok(ringleader::join()?)
}

fn assert_call_rejected<T>(fragment: &str, call: impl FnOnce() -> ringleader::Result<T>) -> Result<()> {
    let (started, error) =
        (Instant::now(), call().err().context("expected an error, but the call succeeded")?);
    ensure!(
        error.to_string().contains(fragment) && started.elapsed() < REJECTION_TIMEOUT,
        "{error}, after {:?}",
        started.elapsed()
    );
    Ok(())
}

/// An authenticated coordinator client that does no client-side validation of limits.
struct RawClient(rustls::StreamOwned<rustls::ClientConnection, TcpStream>);

impl RawClient {
    fn connect_to_coordinator(cluster: &Cluster) -> Result<Self> {
        let tls = rustls::ClientConnection::new(
            crate::joining::make_credentials().client,
            COORDINATOR_NAME.try_into()?,
        )?;
        let socket = TcpStream::connect(&cluster.address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(REJECTION_TIMEOUT))?;
        let mut stream = rustls::StreamOwned::new(tls, socket);
        stream.write_all(&PROTOCOL_VERSION.to_be_bytes())?;
        stream.read_exact(&mut [0; 4])?;
        Ok(Self(stream))
    }

    fn send_message(&mut self, message: &ToCoordinator) -> Result<()> {
        let frame = encode_message(message);
        Ok(self.0.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat())?)
    }

    /// Returns the ID of the joined epoch, or the coordinator's rejection as an error.
    fn join_job(&mut self, job: &str, world_size: u32) -> Result<EpochId> {
        let request = JoinRequest {
            job: decode_message(&encode_message(&job))?,
            ..make_join_request(0, WorldSize::Fixed(world_size))
        };
        self.send_message(&ToCoordinator::Join(Box::new(request)))?;
        loop {
            let mut length_bytes = [0; 4];
            self.0.read_exact(&mut length_bytes)?;
            let mut frame = vec![0; u32::from_be_bytes(length_bytes) as usize];
            self.0.read_exact(&mut frame)?;
            match decode_message(&frame)? {
                ToWorker::Epoch(plan) => return Ok(plan.layout.id),
                ToWorker::Refused(refusal) => return Err(refusal.into()),
                _ => {}
            }
        }
    }
}

fn assert_join_rejected(result: Result<EpochId>, fragment: &str) -> Result<()> {
    ensure!(result.as_ref().is_err_and(|error| error.to_string().contains(fragment)), "{result:?}");
    Ok(())
}

fn world_size_and_name_length_are_limited() -> Result<()> {
    let (cluster, long_name) = (start_memory_limited_cluster()?, "x".repeat(MAX_NAME_BYTES + 1));
    cluster
        .spawn_cli(0, &format!("worker --world-size {}", MAX_RANKS + 1))?
        .assert_failure_contains(&["65536"])?;
    cluster
        .spawn_cli(0, &format!("worker --world-size 1 --job {long_name}"))?
        .assert_failure_contains(&["1 to 256 bytes"])?;
    assert_join_rejected(
        RawClient::connect_to_coordinator(&cluster)?.join_job("job", MAX_RANKS + 1),
        "malformed",
    )?;
    assert_join_rejected(RawClient::connect_to_coordinator(&cluster)?.join_job(&long_name, 1), "malformed")?;
    RawClient::connect_to_coordinator(&cluster)?.join_job(&long_name[1..], 1).map(drop)
}

fn oversized_frame_is_rejected() -> Result<()> {
    let mut cluster = start_memory_limited_cluster()?;
    let mut client = RawClient::connect_to_coordinator(&cluster)?;
    client.0.write_all(&(MAX_FRAME_BYTES as u32 + 1).to_be_bytes())?;
    let result = client.0.read_to_end(&mut Vec::new());
    ensure!(
        !result.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
        "the coordinator waited for the oversized frame instead of closing the connection"
    );
    cluster.coordinator.as_mut().unwrap().wait_for_line("frame size too big")?;
    RawClient::connect_to_coordinator(&cluster)?.join_job("job", 1).map(drop)
}

fn job_count_is_limited() -> Result<()> {
    set_resource_limit(None, Resource::Nofile, getrlimit(Resource::Nofile).maximum.unwrap_or(1 << 20))?;
    let cluster = start_memory_limited_cluster()?;
    let start_job = |job: usize| {
        RawClient::connect_to_coordinator(&cluster)
            .and_then(|mut client| client.join_job(&job.to_string(), 1).map(|_| client))
    };
    let mut clients = (0..MAX_JOBS).map(start_job).collect::<Result<Vec<_>>>()?;
    cluster.spawn_cli(0, "worker --world-size 1")?.assert_failure_contains(&["already serves 4096 jobs"])?;
    clients.pop();
    ringleader_tests::wait_until("the coordinator to accept another job", || start_job(MAX_JOBS).ok())
        .map(drop)
}

fn group_count_is_limited() -> Result<()> {
    run_two_rank_job(|| {
        let comm = join_with_memory_limit()?;
        for index in 1..MAX_GROUPS {
            comm.group(&index.to_string(), 0..2)?;
        }
        assert_call_rejected("already in 4096 groups", || comm.group("more", 0..2))?;
        assert_call_rejected("1 to 256 bytes", || comm.group(&"x".repeat(MAX_NAME_BYTES + 1), 0..2))?;
        comm.find_group("7").unwrap().close()?;
        Ok(comm.group("more", 0..2)?.unwrap().barrier()?)
    })
}

/// The receiver buffers every incoming message, because its posted receive has a different tag.
fn unmatched_message_bytes_are_limited() -> Result<()> {
    run_two_rank_job(|| {
        let (comm, mut sent_bytes) = (join_with_memory_limit()?, 0);
        let result = match comm.rank() {
            0 => (0..1 << 20).try_for_each(|_| {
                comm.run(Call::send(&[0u8; 1024], 1, 1).timeout(REJECTION_TIMEOUT / 5))
                    .map(|()| sent_bytes += 1024)
            }),
            _ => comm.receive(&mut [0u8], 0, 2).map(drop),
        };
        ensure!(
            comm.rank() == 1 || (180 << 10..=192 << 10).contains(&sent_bytes),
            "sent {sent_bytes} bytes, expected 180 to 192 KiB"
        );
        assert_call_rejected("timeout", || result)
    })
}

fn allocation_failure_returns_error() -> Result<()> {
    run_two_rank_job(|| {
        let comm = ringleader::join()?;
        let [ring, fused, gathered] =
            ["ring", "fused", "gathered"].map(|name| comm.group(name, 0..2).unwrap().unwrap());
        let (mut tensors, large_buffer) =
            (vec![vec![0u8; 100 << 10]; 8], vec![0u8; if comm.rank() == 0 { 64 << 20 } else { 0 }]);
        if comm.rank() == 1 {
            let status = std::fs::read_to_string("/proc/self/status")?;
            let used_kib = status
                .split("VmData:")
                .nth(1)
                .and_then(|suffix| suffix.split_whitespace().next())
                .context("VmData")?;
            set_resource_limit(None, Resource::Data, (used_kib.parse::<u64>()? + 512) << 10)?;
        }
        assert_call_rejected("memory", || {
            ring.run(Call::all_reduce(&mut [0u8], Op::Sum).algorithm(ringleader::Algorithm::Ring))
        })?;
        assert_call_rejected("memory", || fused.all_reduce_many(&mut tensors, Op::Sum))?;
        assert_call_rejected("memory", || gathered.all_gather_uneven(&large_buffer))?;
        Ok(comm.barrier()?)
    })
}

/// The client requests far more responses than its socket buffer holds, and reads none of them.
fn stalled_client_does_not_block_coordinator() -> Result<()> {
    let cluster = start_memory_limited_cluster()?;
    let mut ranks = cluster.spawn_job(&[2], (), run_all_reduce_loop)?;
    let mut stalled_client = RawClient::connect_to_coordinator(&cluster)?;
    let request = ToCoordinator::LookupMember(stalled_client.join_job("stalled", 1)?, Rank(0));
    (0..200_000).try_for_each(|_| stalled_client.send_message(&request))?;
    RawClient::connect_to_coordinator(&cluster)?.join_job("third", 1)?;
    wait_for_progress(&mut ranks)
}

const LONG_TEXT_BYTES: usize = 5_000_000;

/// Waits until the status report has an abort, and checks that the report is short.
fn assert_status_reports_abort(cluster: &Cluster) -> Result<()> {
    let config = Config::default()
        .coordinator(cluster.address.parse()?)
        .token(ringleader::Token::new(ringleader_tests::TOKEN)?);
    let report = ringleader_tests::wait_until("the report of the abort", || {
        Some(format!("{:?}", config.inspect())).filter(|report| report.contains("aborted"))
    })?;
    ensure!(report.len() < 50_000, "the report has {} bytes", report.len());
    cluster.spawn_cli(0, "status")?.wait_for_line("aborted").map(drop)
}

fn long_abort_reason_breaks_neither_peers_nor_status() -> Result<()> {
    let cluster = start_memory_limited_cluster()?;
    let mut ranks = cluster.spawn_job(&[2], (), || {
        let comm = ringleader::join()?;
        comm.barrier().or_else(|error| if comm.rank() == 0 { Err(error) } else { Ok(()) })?;
        if comm.rank() == 0 {
            comm.abort(&"x".repeat(LONG_TEXT_BYTES));
        }
        let message = comm.barrier().err().context("the barrier succeeded")?.to_string();
        ensure!(message.contains("aborted") && message.len() < 2000, "{message:.2000}");
        println!("checked");
        Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
    })?;
    ranks.iter_mut().try_for_each(|rank| rank.wait_for_line("checked").map(drop))?;
    assert_status_reports_abort(&cluster)
}

fn coordinator_limits_texts_of_any_client() -> Result<()> {
    let (cluster, long_text) = (start_memory_limited_cluster()?, Text("x".repeat(LONG_TEXT_BYTES)));
    let mut client = RawClient::connect_to_coordinator(&cluster)?;
    let epoch = client.join_job("job", 1)?;
    let identity = Identity { rank: Rank(0), hostname: long_text.clone(), pid: 1 };
    let event = MembershipEvent::EpochFailed(Failure::Aborted(identity, long_text));
    client.send_message(&ToCoordinator::EpochMessage(EpochMessage { epoch, event }))?;
    assert_status_reports_abort(&cluster)
}

fn setting_lengths_are_limited() -> Result<()> {
    let long_text = "x".repeat(LONG_TEXT_BYTES);
    assert_call_rejected("`zone` must have at most 256 bytes", || {
        Config::default().zone(long_text.clone()).join()
    })?;
    assert_call_rejected("`timeout` must have at most 4096 bytes", || {
        Config::default().set("timeout", &long_text)
    })?;
    assert_call_rejected("`plug_in` must have at most 256 bytes", || {
        Config::default().plug_in(&long_text, |_| unreachable!()).join()
    })?;
    assert_call_rejected("more than 1048576 bytes", || Ok(ringleader::Token::new(&long_text)?))?;
    let cluster =
        Cluster::new(1)?.with_env("RINGLEADER_TOKEN", "").with_env("RINGLEADER_TOKEN_FILE", "/dev/zero");
    cluster
        .spawn_cli(0, "worker --world-size 1")?
        .assert_failure_contains(&["more than 1048576 bytes"])
        .map(drop)
}
