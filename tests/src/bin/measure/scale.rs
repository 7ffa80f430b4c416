//! Load-tests the coordinator with thousands of lightweight clients that implement the worker protocol.
//! The clients run on the coordinator's machine, so the times include the client side of each handshake.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use ringleader_shared::call::{Operation, Signature};
use ringleader_shared::frame::Codec;
use ringleader_shared::ids::{GroupId, Rank, Text, WorldSize};
use ringleader_shared::limits::{LARGE_JOB_HEARTBEAT_INTERVAL, MAX_RECONNECT_DELAY};
use ringleader_shared::message::{
    CommitState, EpochMessage, GroupProgress, Heartbeat, MembershipEvent, ToCoordinator, ToWorker,
};
use ringleader_shared::plan::LinkKind;
use ringleader_shared::rank_metrics::{BackendKind, CallRecord, LinkMetrics, OperationCounters, RankMetrics};
use ringleader_shared::tls::{COORDINATOR_NAME, Credentials};
use ringleader_shared::token::Token;
use ringleader_tests::{Cluster, TOKEN, make_join_request};
use tokio::sync::Semaphore;
use tokio_util::codec::Framed;

const CPU_SAMPLE_DURATION: Duration = Duration::from_secs(4);

/// The number of clients that are disconnected, one at a time.
const FAILURE_COUNT: u32 = 9;

pub fn measure_scale(rank_count: u32) -> Result<()> {
    let file_limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: file_limit.maximum, ..file_limit },
    )?;
    let cluster = Cluster::new(1)?;
    let pid = cluster.coordinator.as_ref().unwrap().get_pid();
    let tls =
        tokio_rustls::TlsConnector::from(Credentials::new(&Token::new(TOKEN)?, "client.ringleader").client);
    let epoch_permits = Arc::new(Semaphore::new(0));
    // A newly started coordinator delays elastic jobs, so that workers of a running job can reconnect first.
    std::thread::sleep(2 * MAX_RECONNECT_DELAY);

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let start_time = Instant::now();
        let clients: Vec<_> = (0..rank_count).map(|rank| tokio::spawn(run_client(cluster.address.clone(), tls.clone(), rank, rank_count, epoch_permits.clone()))).collect();
        let wait_for_epochs = async |count| { tokio::time::timeout(Duration::from_secs(60), epoch_permits.acquire_many(count)).await??.forget(); anyhow::Ok(()) };
        wait_for_epochs(rank_count).await.context("waiting for the first epoch")?;
        let assignment_time = start_time.elapsed();

        tokio::time::sleep(Duration::from_secs(1)).await;
        let initial_cpu_time = read_cpu_time(pid)?;
        tokio::time::sleep(CPU_SAMPLE_DURATION).await;
        let cores = (read_cpu_time(pid)? - initial_cpu_time).as_secs_f64() / CPU_SAMPLE_DURATION.as_secs_f64();
        let resident_mib = std::fs::read_to_string(format!("/proc/{pid}/statm"))?.split(' ').nth(1).unwrap().parse::<usize>()? / 256;

        let (start_time, url) = (Instant::now(), format!("http://{}/metrics", cluster.http_address));
        let metrics_text = tokio::process::Command::new("curl").args(["-sf", "--noproxy", "*", &url]).output().await?.stdout;
        let (scrape_time, up_count) = (start_time.elapsed(), String::from_utf8(metrics_text)?.matches("ringleader_rank_up{").count());
        anyhow::ensure!(up_count == rank_count as usize, "/metrics lists {up_count} ranks, expected {rank_count}");

        let mut reconfiguration_times = Vec::new();
        for failed_count in 1..=FAILURE_COUNT {
            let start_time = Instant::now();
            clients[17 * failed_count as usize].abort();
            wait_for_epochs(rank_count - failed_count).await.context("waiting for the epoch after a failure")?;
            reconfiguration_times.push(start_time.elapsed());
            tokio::time::sleep(Duration::from_millis(330)).await;
        }
        reconfiguration_times.sort();
        let (median, maximum) = (reconfiguration_times[reconfiguration_times.len() / 2], reconfiguration_times[reconfiguration_times.len() - 1]);
        println!("{rank_count} ranks: assigned in {assignment_time:.2?}, new epoch in {median:.0?} (worst {maximum:.0?}), held with {cores:.2} cores and {resident_mib} MiB, /metrics in {scrape_time:.0?}");
        Ok(())
    })
}

fn read_cpu_time(pid: u32) -> Result<Duration> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let ticks: Result<Vec<u64>, _> = stat.split(' ').skip(13).take(2).map(str::parse).collect();
    Ok(Duration::from_millis(10 * ticks?.iter().sum::<u64>()))
}

/// Joins, sends heartbeats, sends `Ready` after an epoch fails, and adds one permit per epoch received.
async fn run_client(
    address: String,
    tls: tokio_rustls::TlsConnector,
    rank: u32,
    rank_count: u32,
    epoch_permits: Arc<Semaphore>,
) -> Result<()> {
    let socket = tokio::net::TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let mut stream =
        Framed::new(tls.connect(COORDINATOR_NAME.try_into()?, socket).await?, Codec::<ToWorker>::default());
    let join_request =
        make_join_request(rank, WorldSize::Elastic { min: rank_count - FAILURE_COUNT, max: rank_count });
    stream.send(ToCoordinator::Join(Box::new(join_request))).await?;

    let mut heartbeat_interval = tokio::time::interval_at(
        tokio::time::Instant::now() + LARGE_JOB_HEARTBEAT_INTERVAL,
        LARGE_JOB_HEARTBEAT_INTERVAL,
    );
    heartbeat_interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = heartbeat_interval.tick() => stream.send(ToCoordinator::Heartbeat(Box::new(make_heartbeat()))).await?,
            message = stream.next() => match message.context("the coordinator closed the connection")?? {
                ToWorker::Epoch(_) => epoch_permits.add_permits(1),
                ToWorker::EpochMessage(EpochMessage { epoch, event: MembershipEvent::EpochFailed(_) }) => {
                    stream.send(ToCoordinator::Ready(epoch, CommitState { holds_state: true, ..CommitState::default() })).await?;
                }
                _ => {}
            },
        }
    }
}

/// Returns a heartbeat of the size that a training rank sends.
fn make_heartbeat() -> Heartbeat {
    let (duration, large_count) = (Duration::from_micros(1234), 1_000_000);
    let make_total = |operation| OperationCounters {
        operation,
        backend: BackendKind::Native,
        buckets: [large_count; _],
        total_time: duration,
        bytes: large_count << 20,
        error_count: 0,
    };
    let record = CallRecord {
        group_name: Text("world".into()),
        call: Signature::bare(large_count, Operation::AllReduce),
        age: duration,
        duration: Some(duration),
    };
    let make_link_metrics = |peer_rank| LinkMetrics {
        peer: Rank(peer_rank),
        kind: LinkKind::Quic,
        round_trip_time: duration,
        sent_packets: large_count,
        lost_packets: 1,
        sent_bytes: large_count << 10,
        busy_time: duration,
    };
    let totals = [Operation::AllReduce, Operation::Broadcast, Operation::Commit].map(make_total).into();
    let metrics = RankMetrics {
        counters: totals,
        recent_calls: vec![record; 8],
        links: vec![make_link_metrics(0), make_link_metrics(1)],
        ..RankMetrics::default()
    };
    let progress = GroupProgress {
        group: GroupId(u128::MAX),
        entered: large_count,
        completed: large_count,
        blocked: None,
        refused: None,
        has_gpu_decision: false,
    };
    Heartbeat { groups: vec![progress], is_waiting: false, metrics }
}
