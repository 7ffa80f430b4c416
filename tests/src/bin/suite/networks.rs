//! Tests of restrictive and unusual networks. Each job needs only the coordinator's address to start.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringleader::{DType, Op};
use ringleader_tests::conformance::{self, CollectiveCase, UnalignedHostMemory};
use ringleader_tests::{
    Cluster, Network, Process, assert_all_succeed, get_rank_arguments, make_rank_command,
};
use rustix::process::Signal;

use crate::failures::{
    assert_survivors_report_death, make_signal_sender, run_all_reduce_loop, wait_for_progress,
};
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: job_runs_with_loopback_hostname_and_duplicate_bridge_address,
        job_runs_on_ipv4_only_network, job_runs_on_ipv6_only_network,
        job_runs_when_one_worker_connects_via_localhost, job_runs_behind_port_mapping,
        job_runs_within_firewall_port_range, job_continues_after_path_mtu_decrease,
        job_runs_with_208_kib_socket_buffers, job_runs_with_50_ms_round_trip_time,
        blocked_udp_falls_back_to_tcp, tcp_is_plaintext_only_if_both_peers_request_it,
        outbound_only_tcp_rank_receives_message, tcp_link_failure_is_reported,
        unreachable_peer_is_reported_within_15_seconds, job_runs_without_dev_shm, ring_enters_each_zone_once,
        descriptor_exhaustion_reports_limit);
    tests.add_serial_test(
        "job_of_64_ranks_runs_with_256_descriptors",
        job_of_64_ranks_runs_with_256_descriptors,
    );
    tests.add_serial_test("large_job_resolves_peers_on_demand", large_job_resolves_peers_on_demand);
    for mtu in [1280, 9000] {
        tests.add_test(&format!("job_runs_with_mtu_{mtu}"), move || job_runs_with_mtu(mtu));
    }
    for link in ["tcp", "tcp-plain"] {
        tests.add_test(&format!("conformance_passes_on_{link}"), move || conformance_passes_on_link(link));
    }
}

/// Runs small and large collectives and verifies every element. The program argument is the expected links.
fn run_checked_collectives() -> Result<()> {
    let comm = ringleader::join()?;
    for count in [3, 1_000_003] {
        let case =
            CollectiveCase { comm: &comm, memory: &UnalignedHostMemory, dtype: DType::I32, count, seed: 1 };
        case.check_all_reduce(Op::Sum)?;
        CollectiveCase { count: count / 8, ..case }.check_data_movement()?;
    }
    assert_expected_links(&comm)
}

fn assert_expected_links(comm: &ringleader::Communicator) -> Result<()> {
    let links: Vec<_> = comm.status().links.iter().map(ToString::to_string).collect();
    ensure!(links.join(",") == get_rank_arguments::<String>(), "unexpected links {links:?}");
    Ok(())
}

fn assert_job_succeeds(cluster: &Cluster, layout: &[usize], links: &str) -> Result<Vec<String>> {
    assert_all_succeed(cluster.spawn_job(layout, links, run_checked_collectives)?)
}

fn run_script_on_all_hosts(network: &Network, script: &str) -> Result<()> {
    network.hosts.iter().try_for_each(|host| host.run_script(script).map(drop))
}

/// Returns a command that runs `script` and then `command` in new mount and UTS namespaces.
pub fn wrap_in_namespaces(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("unshare");
    shell
        .args(["--mount", "--uts", "sh", "-ec", &format!("{script}; exec \"$@\""), "sh"])
        .arg(command.get_program())
        .args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

fn job_runs_with_loopback_hostname_and_duplicate_bridge_address() -> Result<()> {
    let (network, hosts_file) = (Network::new(3)?, tempfile::NamedTempFile::new()?);
    run_script_on_all_hosts(
        &network,
        "ip link add docker0 up type veth peer name inner; ip link set inner up; ip addr add 172.17.0.1/16 dev docker0",
    )?;
    std::fs::write(&hosts_file, "127.0.0.1 localhost\n127.0.1.1 node\n")?;
    let script = format!("hostname node; mount --bind '{}' /etc/hosts", hosts_file.path().display());
    let cluster = Cluster::from_network(Some(network))?;
    assert_all_succeed(cluster.spawn_job_with(&[1; 3], |_| {
        wrap_in_namespaces(&script, &make_rank_command(run_checked_collectives, "quic"))
    })?)
    .map(drop)
}

fn job_runs_on_ipv4_only_network() -> Result<()> {
    let network = Network::new(2)?;
    run_script_on_all_hosts(&network, "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")?;
    assert_job_succeeds(&Cluster::from_network(Some(network))?, &[2, 2], "shm,quic").map(drop)
}

fn job_runs_on_ipv6_only_network() -> Result<()> {
    let mut network = Network::new(2)?;
    network.switch.run_script("ip -4 addr flush dev br0; ip addr add fd77::fe/64 dev br0 nodad")?;
    network.switch.ip = "[fd77::fe]".into();
    for (number, host) in (1..).zip(&network.hosts) {
        host.run_script(&format!("ip -4 addr flush dev eth0; ip addr add fd77::{number}/64 dev eth0 nodad"))?;
    }
    let cluster = Cluster::from_network(Some(network))?;
    assert_job_succeeds(&cluster, &[2, 2], "shm,quic")?;
    assert_job_succeeds(&cluster.with_env("RINGLEADER_LINK", "tcp"), &[1, 1], "tcp").map(drop)
}

fn job_runs_when_one_worker_connects_via_localhost() -> Result<()> {
    let cluster = Cluster::new(3)?;
    // The first address that this host advertises is unreachable from the other hosts.
    cluster.get_host(0).run_script("ip link add aux up type veth peer name inner; ip link set inner up; ip addr add 10.76.0.1/24 dev aux")?;
    let _coordinator = cluster.spawn_cli(0, "coordinator --http 0")?;
    let make_rank_command = |rank| {
        let mut command = make_rank_command(run_checked_collectives, "quic");
        command.env("RINGLEADER_COORDINATOR", if rank == 0 { "localhost" } else { "10.77.0.1" });
        command
    };
    assert_all_succeed(cluster.spawn_job_with(&[1; 3], make_rank_command)?).map(drop)
}

/// Both ranks accept new connections only through a mapped port, so a reverse connection cannot help.
fn job_runs_behind_port_mapping() -> Result<()> {
    let cluster = Cluster::new(2)?;
    let chain = "add table ip nat; add chain ip nat pre { type nat hook prerouting priority -100; }";
    for host in 0..2 {
        cluster
            .get_host(host)
            .drop_incoming_packets("iifname eth0 meta l4proto { tcp, udp } ct state new ct status ! dnat")?;
        cluster.get_host(host).run_script(&format!(
            "nft '{chain}; add rule ip nat pre meta l4proto {{ tcp, udp }} th dport 5555 redirect to :4444'"
        ))?;
    }
    for link in ["quic", "tcp"] {
        let make_rank_command = |rank| {
            let mut command = make_rank_command(run_checked_collectives, link);
            command
                .env("RINGLEADER_LINK", link)
                .env("RINGLEADER_PORT", "4444")
                .env("RINGLEADER_ADVERTISE", format!("{}:5555", cluster.get_host(rank).ip));
            command
        };
        assert_all_succeed(cluster.spawn_job_with(&[1, 1], make_rank_command)?)?;
    }
    Ok(())
}

fn job_runs_within_firewall_port_range() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_PORT", "29800-29801");
    (0..2).try_for_each(|host| {
        cluster.get_host(host).drop_incoming_packets(
            "iifname eth0 meta l4proto { tcp, udp } ct state new th dport != 29800-29801",
        )
    })?;
    assert_job_succeeds(&cluster, &[2, 2], "shm,quic")?;
    let mut ranks = cluster.spawn_job(&[3, 1], (), run_all_reduce_loop)?;
    let failed_rank = ringleader_tests::wait_until("a rank to fail", || {
        ranks.iter_mut().position(|rank| !rank.is_running())
    })?;
    ranks
        .remove(failed_rank)
        .assert_failure_contains(&["every port from 29800 to 29801 is in use", "RINGLEADER_PORT"])
        .map(drop)
}

fn set_mtu(network: &Network, mtu: u32) -> Result<()> {
    run_script_on_all_hosts(network, &format!("ip link set eth0 mtu {mtu}"))?;
    (0..network.hosts.len())
        .try_for_each(|port| network.switch.run_script(&format!("ip link set p{port} mtu {mtu}")).map(drop))
}

fn job_runs_with_mtu(mtu: u32) -> Result<()> {
    let network = Network::new(3)?;
    set_mtu(&network, mtu)?;
    assert_job_succeeds(&Cluster::from_network(Some(network))?, &[1; 3], "quic").map(drop)
}

/// Lowers the MTU on the switch only, which sends no ICMP error. GSO is off, so packets have their wire size.
fn job_continues_after_path_mtu_decrease() -> Result<()> {
    let network = Network::new(2)?;
    set_mtu(&network, 9000)?;
    run_script_on_all_hosts(&network, "ip link set eth0 gso_max_segs 1")?;
    let cluster = Cluster::from_network(Some(network))?;
    let mut ranks = cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?;
    wait_for_progress(&mut ranks)?;
    let switch = &cluster.network.as_ref().unwrap().switch;
    // A packet that exceeds the MTU of the switch port is counted in the sender's TX drop counter.
    let count_dropped_packets = || {
        let read_drop_counter = |host| {
            cluster
                .get_host(host)
                .run_script("ip -s link show eth0 | grep -A1 TX: | awk 'NR == 2 { print $4 }'")
        };
        anyhow::Ok(
            read_drop_counter(0)?.trim().parse::<u64>()? + read_drop_counter(1)?.trim().parse::<u64>()?,
        )
    };
    let initial_drop_count = count_dropped_packets()?;
    switch.run_script("ip link set p0 mtu 1300; ip link set p1 mtu 1300")?;
    (0..3).try_for_each(|_| wait_for_progress(&mut ranks))?;
    ensure!(count_dropped_packets()? > initial_drop_count, "expected packets above the MTU to be dropped");
    Ok(())
}

/// `net.core.rmem_max` and `wmem_max` are machine-wide, so this test instead installs a seccomp filter that
/// makes setting `SO_RCVBUF` and `SO_SNDBUF` a no-op. The buffers keep the default size of 208 KiB.
fn job_runs_with_208_kib_socket_buffers() -> Result<()> {
    const fn make_bpf_instruction(code: u32, k: u32, jt: u8, jf: u8) -> libc::sock_filter {
        libc::sock_filter { code: code as u16, jt, jf, k }
    }
    const LOAD_WORD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    const JUMP_IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    static FILTER: [libc::sock_filter; 9] = [
        make_bpf_instruction(LOAD_WORD, 0, 0, 0),
        make_bpf_instruction(JUMP_IF_EQUAL, libc::SYS_setsockopt as u32, 0, 6),
        make_bpf_instruction(LOAD_WORD, 24, 0, 0),
        make_bpf_instruction(JUMP_IF_EQUAL, libc::SOL_SOCKET as u32, 0, 4),
        make_bpf_instruction(LOAD_WORD, 32, 0, 0),
        make_bpf_instruction(JUMP_IF_EQUAL, libc::SO_RCVBUF as u32, 1, 0),
        make_bpf_instruction(JUMP_IF_EQUAL, libc::SO_SNDBUF as u32, 0, 1),
        make_bpf_instruction(libc::BPF_RET, libc::SECCOMP_RET_ERRNO, 0, 0),
        make_bpf_instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let cluster = Cluster::new(4)?;
    let make_filtered_command = |program| {
        let mut command = make_rank_command(program, "quic");
        let install_filter = || {
            let filter = libc::sock_fprog { len: FILTER.len() as u16, filter: FILTER.as_ptr().cast_mut() };
            // SAFETY: `filter` points to the static `FILTER` array and holds its length.
            let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) };
            if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        };
        // SAFETY: `install_filter` only calls `prctl`, which is async-signal-safe.
        unsafe { command.pre_exec(install_filter) };
        command
    };
    assert_all_succeed(cluster.spawn_job_with(&[1; 4], |_| make_filtered_command(run_checked_collectives))?)?;
    let mut ranks = cluster.spawn_job_with(&[1, 1], |_| make_filtered_command(run_all_reduce_loop))?;
    wait_for_progress(&mut ranks)?;
    ensure!(
        cluster.get_host(0).run_script("ss -uam")?.contains("rb212992"),
        "expected a receive buffer of 212992 bytes"
    );
    Ok(())
}

fn job_runs_with_50_ms_round_trip_time() -> Result<()> {
    let network = Network::new(3)?;
    let _relay = network.add_link_delay(1, Duration::from_millis(25))?;
    let cluster = Cluster::from_network(Some(network))?;
    assert_all_succeed(cluster.spawn_job(&[1; 3], "quic", || {
        run_checked_collectives()?;
        let (comm, started) = (ringleader::join()?, Instant::now());
        (0..4).try_for_each(|_| comm.barrier())?;
        ensure!(started.elapsed() >= Duration::from_millis(75), "expected 4 barriers to take at least 75 ms");
        Ok(())
    })?)
    .map(drop)
}

fn blocked_udp_falls_back_to_tcp() -> Result<()> {
    let cluster = Cluster::new(3)?;
    cluster.get_host(1).drop_incoming_packets("meta l4proto udp")?;
    let make_rank_command =
        |rank| make_rank_command(run_checked_collectives, if rank == 1 { "tcp" } else { "quic,tcp" });
    ensure!(
        assert_all_succeed(cluster.spawn_job_with(&[1; 3], make_rank_command)?)?
            .concat()
            .contains("UDP is blocked")
    );
    assert_survivors_report_death(
        cluster.spawn_job(&[1; 3], (), run_all_reduce_loop)?,
        1,
        make_signal_sender(Signal::KILL),
        "connection closed",
    )
}

fn conformance_passes_on_link(link: &str) -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_LINK", link);
    let run_rank = || {
        ringleader::join().and_then(|comm| {
            conformance::check_all_operations(&comm).map(|()| assert_expected_links(&comm))
        })?
    };
    assert_all_succeed(cluster.spawn_job(&[2, 1], link, run_rank)?).map(drop)
}

fn tcp_is_plaintext_only_if_both_peers_request_it() -> Result<()> {
    for (peer_link, expected_link, is_plaintext) in
        [("auto", "tcp", false), ("tcp", "tcp", false), ("tcp-plain", "tcp-plain", true)]
    {
        let cluster = Cluster::new(2)?;
        // Count TCP packets that contain 4 plaintext message bytes at offset 150 from the TCP header.
        let chain =
            "add table inet plaintext; add chain inet plaintext in { type filter hook input priority 0; }";
        cluster.get_host(1).run_script(&format!(
            "nft '{chain}; add rule inet plaintext in meta l4proto tcp @th,1200,32 0x53535353 counter'"
        ))?;
        let run_rank = || {
            let comm = ringleader::join()?;
            comm.broadcast(&mut [b'S'; 1000], 0)?;
            assert_expected_links(&comm)
        };
        let make_rank_command = |rank| {
            let mut command = make_rank_command(run_rank, expected_link);
            command.env("RINGLEADER_LINK", if rank == 0 { "tcp-plain" } else { peer_link });
            command
        };
        assert_all_succeed(cluster.spawn_job_with(&[1, 1], make_rank_command)?)?;
        ensure!(
            cluster.get_host(1).run_script("nft list ruleset")?.contains("packets 0 ") != is_plaintext,
            "expected is_plaintext={is_plaintext} with peer link {peer_link}"
        );
    }
    Ok(())
}

fn outbound_only_tcp_rank_receives_message() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_LINK", "tcp");
    cluster.get_host(1).drop_incoming_packets("iifname eth0 meta l4proto { tcp, udp } ct state new")?;
    assert_all_succeed(cluster.spawn_job(&[1, 1], (), || {
        let comm = ringleader::join()?;
        // The send must complete before rank 1 posts the receive that would make it connect.
        (comm.rank() == 0).then(|| comm.send(&[7u8], 1, 0)).transpose()?;
        comm.barrier()?;
        ensure!(comm.rank() == 0 || comm.receive_vec::<u8>(0, 0)?.0 == [7]);
        Ok(())
    })?)
    .map(drop)
}

fn assert_all_report_unreachable_peer(ranks: Vec<Process>) -> Result<()> {
    let pid_fragments: Vec<_> = ranks.iter().map(|rank| format!("pid {})", rank.get_pid())).collect();
    ranks.into_iter().try_for_each(|rank| {
        rank.assert_failure_contains(&[
            "cannot reach",
            &pid_fragments[0],
            &pid_fragments[1],
            "tried 10.77.0.",
        ])
        .map(drop)
    })
}

fn tcp_link_failure_is_reported() -> Result<()> {
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_LINK", "tcp");
    let mut ranks = cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?;
    wait_for_progress(&mut ranks)?;
    cluster.get_host(1).drop_incoming_packets("ip saddr 10.77.0.1")?;
    assert_all_report_unreachable_peer(ranks)
}

fn unreachable_peer_is_reported_within_15_seconds() -> Result<()> {
    let cluster = Cluster::new(2)?;
    cluster.get_host(1).drop_incoming_packets("ip saddr 10.77.0.1")?;
    let (started, auto_link_ranks) = (Instant::now(), cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?);
    let cluster = cluster.with_env("RINGLEADER_LINK", "tcp").with_env("RINGLEADER_JOB", "tcp");
    [cluster.spawn_job(&[1, 1], (), run_all_reduce_loop)?, auto_link_ranks]
        .into_iter()
        .try_for_each(assert_all_report_unreachable_peer)?;
    ensure!(started.elapsed() < Duration::from_secs(15));
    Ok(())
}

fn job_runs_without_dev_shm() -> Result<()> {
    let cluster = Cluster::new(2)?;
    for script in ["mount -t tmpfs -o size=4k none /dev/shm", "mount -t tmpfs none /dev"] {
        assert_all_succeed(cluster.spawn_job_with(&[3], |_| {
            wrap_in_namespaces(script, &make_rank_command(run_checked_collectives, "shm"))
        })?)?;
    }
    Ok(())
}

/// Ranks alternate between two zones, so a ring in rank order would cross zones on every hop.
fn ring_enters_each_zone_once() -> Result<()> {
    let measure_cross_zone_bytes = |has_zones: bool| {
        let network = Network::new(4)?;
        network.split_sites()?;
        let cluster = Cluster::from_network(Some(network))?;
        let make_rank_command = |rank: usize| {
            let mut command = make_rank_command(
                || Ok(ringleader::join()?.all_reduce(&mut vec![1.0f32; 4 << 20], Op::Sum)?),
                (),
            );
            command.envs(has_zones.then_some(("RINGLEADER_ZONE", ["east", "west"][rank % 2])));
            command
        };
        assert_all_succeed(cluster.spawn_job_with(&[1; 4], make_rank_command)?)?;
        anyhow::Ok(cluster.network.as_ref().unwrap().switch.get_device_bytes_sent("east") as f64)
    };
    let ratio = measure_cross_zone_bytes(false)? / measure_cross_zone_bytes(true)?;
    ensure!(
        (1.7..2.3).contains(&ratio),
        "zones reduced cross-zone traffic by a factor of {ratio}, expected 2"
    );
    Ok(())
}

fn start_all_to_all_with_descriptor_limit(
    descriptor_limit: u64,
    world_size: usize,
    link: &str,
) -> Result<Vec<Process>> {
    let mut launcher = crate::joining::make_cli_command(&format!(
        "run -n {world_size} --link {link} --dead-after 60 -- prlimit --nofile={descriptor_limit}"
    ));
    let rank_program = make_rank_command(
        || {
            let comm = ringleader::join()?;
            let mut output = vec![0u32; 100 * comm.size()];
            comm.all_to_all(&vec![comm.rank() as u32; output.len()], &mut output)?;
            ensure!(
                output.iter().enumerate().all(|(index, &source_rank)| source_rank as usize == index / 100)
            );
            Ok(())
        },
        (),
    );
    launcher.arg(rank_program.get_program()).args(rank_program.get_args());
    Ok(vec![Process::spawn_command(launcher)?])
}

fn job_of_64_ranks_runs_with_256_descriptors() -> Result<()> {
    ["auto", "quic", "tcp"].iter().try_for_each(|link| {
        assert_all_succeed(start_all_to_all_with_descriptor_limit(256, 64, link)?).map(drop)
    })
}

fn descriptor_exhaustion_reports_limit() -> Result<()> {
    ["auto", "tcp"].iter().try_for_each(|link| {
        start_all_to_all_with_descriptor_limit(30, 24, link)?
            .remove(0)
            .assert_failure_contains(&["ulimit -n"])
            .map(drop)
    })
}

/// With 270 ranks, peer addresses are looked up on demand. Ranks are threads of one process per host.
fn large_job_resolves_peers_on_demand() -> Result<()> {
    const HOST_COUNT: usize = 10;
    const RANKS_PER_HOST: usize = 27;
    let cluster = Cluster::new(HOST_COUNT)?
        .with_env("RINGLEADER_WORLD_SIZE", HOST_COUNT * RANKS_PER_HOST)
        .with_env("RINGLEADER_DEAD_AFTER", 100);
    fn run_rank_thread() -> Result<()> {
        let comm = ringleader::join()?;
        CollectiveCase { comm: &comm, memory: &UnalignedHostMemory, dtype: DType::I32, count: 7, seed: 200 }
            .check_broadcast()?;
        comm.barrier()?;
        // A rank that waits for a peer must learn that the peer left, although the event is not broadcast.
        match comm.rank() {
            0 => ensure!(
                comm.receive(&mut [0u8], 150, 0).is_err_and(|error| error.to_string().contains("rank 150"))
            ),
            _ => comm.close()?,
        }
        Ok(())
    }
    fn run_host_process() -> Result<()> {
        let threads: Vec<_> = (0..RANKS_PER_HOST).map(|_| std::thread::spawn(run_rank_thread)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    }
    assert_all_succeed(
        (0..HOST_COUNT)
            .map(|index| cluster.spawn_command(index, make_rank_command(run_host_process, ())))
            .collect::<Result<Vec<_>>>()?,
    )
    .map(drop)
}
