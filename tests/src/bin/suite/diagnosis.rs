//! The status output and the metrics identify the culprit ranks, and report none for a healthy job.

use std::time::Duration;

use anyhow::{Result, ensure};
use ringleader::Op;
use ringleader::report::{Finding, JobReport, LinkHealth, Report};
use ringleader_tests::{
    Cluster, Process, assert_all_succeed, get_rank_arguments, make_rank_command, wait_until,
};
use rustix::process::Signal;

use crate::joining::make_cli_command;
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: stalled_rank_is_diagnosed, stall_is_traced_across_groups, straggler_is_diagnosed,
        call_mismatch_is_diagnosed, deadlock_across_groups_is_diagnosed, throttled_link_is_diagnosed,
        lossy_link_is_diagnosed, call_history_of_dead_rank_is_retained, launcher_prints_stall_diagnosis,
        special_characters_in_names_are_escaped, status_discovers_embedded_coordinators,
        application_recorder_receives_rank_metrics, doctor_checks_host_and_ring_links,
        cli_prints_json_logs_completions_and_help);
    tests.add_layout_tests("healthy_job_has_no_culprits", &[&[4], &[3, 1, 2]], healthy_job_has_no_culprits);
}

fn run_status_command(cluster: &Cluster, options: &str) -> Result<String> {
    cluster.spawn_cli(0, format!("status {options}").trim())?.assert_success()
}

pub fn get_job_report(cluster: &Cluster) -> Option<JobReport> {
    serde_json::from_str::<Report>(&run_status_command(cluster, "--json").ok()?).ok()?.jobs.pop()
}

/// Fetches `path` from the coordinator's HTTP server, which listens on loopback in its network namespace.
fn fetch_http_path(cluster: &Cluster, path: &str) -> Result<String> {
    let mut command = std::process::Command::new("curl");
    command.args(["-sf", "--noproxy", "*", &format!("http://{}{path}", cluster.http_address)]);
    cluster.network.iter().for_each(|network| network.switch.set_command_namespace(&mut command));
    Process::spawn_command(command)?.assert_success()
}

/// Returns the `finding` and `rank` labels of each `ringleader_rank_culprit` series.
fn get_culprits_from_metrics(cluster: &Cluster) -> Vec<(String, u32)> {
    let parse_label = |line: &str, name: &str| {
        Some(line.split_once(&format!("{name}=\""))?.1.split('"').next()?.to_owned())
    };
    let metrics = fetch_http_path(cluster, "/metrics").unwrap();
    let lines = metrics.lines().filter(|line| line.starts_with("ringleader_rank_culprit{"));
    lines
        .filter_map(|line| Some((parse_label(line, "finding")?, parse_label(line, "rank")?.parse().ok()?)))
        .collect()
}

/// Waits for `finding`, and asserts that the status and the metrics attribute it to exactly `culprits`.
fn wait_for_finding(cluster: &Cluster, finding: Finding, culprits: &[u32]) -> Result<JobReport> {
    let mut last_report = None;
    let result = wait_until(&finding.to_string(), || {
        last_report = get_job_report(cluster);
        last_report
            .clone()
            .filter(|job| job.diagnosis.finding == finding && job.diagnosis.culprits.len() == culprits.len())
    });
    let job = result.map_err(|error| error.context(format!("{last_report:#?}")))?;
    ensure!(job.diagnosis.culprits.iter().map(|rank| &rank.0).eq(culprits), "{:?}", job.diagnosis);
    let mut expected: Vec<_> = culprits.iter().map(|&rank| (finding.to_string(), rank)).collect();
    expected.sort();
    wait_until("the metrics to match the status", || {
        (get_culprits_from_metrics(cluster) == expected).then_some(())
    })?;
    Ok(job)
}

fn block_thread_forever() -> Result<()> {
    loop {
        std::thread::park();
    }
}

fn run_until_rank_2_stalls() -> Result<()> {
    let comm = ringleader::join()?;
    for round in 0.. {
        (round == 39 && comm.rank() == 2).then(block_thread_forever);
        comm.all_reduce(&mut [1.0f32; 100], Op::Sum)?;
    }
    Ok(())
}

fn stalled_rank_is_diagnosed() -> Result<()> {
    let cluster = Cluster::new(2)?;
    let ranks = cluster.spawn_job(&[2, 2], (), run_until_rank_2_stalls)?;
    wait_for_finding(&cluster, Finding::Stalled, &[2])?;
    let culprit_description = format!("pid {}), which is alive and last finished #40", ranks[2].get_pid());
    let output = wait_until("three waiting ranks", || {
        run_status_command(&cluster, "")
            .ok()
            .filter(|output| output.contains("ranks 0, 1 and 3 have waited "))
    })?;
    let fragments = [
        " s in all_reduce #41 for rank 2 (",
        &culprit_description,
        "ring: [0 2] > [1 3]",
        "last calls of rank 2",
        "all_reduce #40 (100 x f32, sum)",
        "shm,quic",
    ];
    ensure!(fragments.iter().all(|fragment| output.contains(fragment)), "{output}");
    Ok(())
}

/// Rank 0 waits for rank 1, which waits for a message from rank 2.
fn stall_is_traced_across_groups() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let _ranks = cluster.spawn_job(&[3], (), || {
        let comm = ringleader::join()?;
        match (comm.group("pair", [0, 1])?, comm.rank()) {
            (Some(pair), 0) => Ok(pair.barrier()?),
            (_, 1) => Ok(comm.receive(&mut [0u8], 2, 0).map(drop)?),
            _ => block_thread_forever(),
        }
    })?;
    std::thread::sleep(Duration::from_secs(3));
    wait_for_finding(&cluster, Finding::Stalled, &[2]).map(drop)
}

/// Runs all-reduce steps. The rank given as the program argument sleeps 80 ms per step, the others 20 ms.
fn run_steps_with_straggler() -> Result<()> {
    let comm = ringleader::join()?;
    loop {
        std::thread::sleep(Duration::from_millis(if get_rank_arguments::<usize>() == comm.rank() {
            80
        } else {
            20
        }));
        comm.all_reduce(&mut vec![1.0f32; 1 << 19], Op::Sum)?;
    }
}

fn straggler_is_diagnosed() -> Result<()> {
    let cluster = Cluster::new(2)?;
    let _ranks = cluster.spawn_job(&[2, 2], 3, run_steps_with_straggler)?;
    ensure!(
        wait_for_finding(&cluster, Finding::Straggler, &[3])?.diagnosis.sentence.contains("habitually late")
    );
    Ok(())
}

fn healthy_job_has_no_culprits(layout: &[usize]) -> Result<()> {
    let cluster = Cluster::new(layout.len())?;
    let _ranks = cluster.spawn_job(layout, usize::MAX, run_steps_with_straggler)?;
    wait_for_finding(&cluster, Finding::Healthy, &[])?;
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(300));
        let diagnosis = get_job_report(&cluster).unwrap().diagnosis;
        ensure!(
            diagnosis.finding == Finding::Healthy && get_culprits_from_metrics(&cluster).is_empty(),
            "{diagnosis:?}"
        );
    }
    ensure!(
        get_job_report(&cluster)
            .unwrap()
            .ranks
            .iter()
            .all(|rank| rank.time_in_calls.is_some() && rank.bytes > 0)
    );
    Ok(())
}

fn call_mismatch_is_diagnosed() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let ranks = cluster.spawn_job(&[4], (), || {
        let comm = ringleader::join()?;
        ensure!(comm.all_reduce(&mut vec![1u8; if comm.rank() == 1 { 6 } else { 5 }], Op::Sum).is_err());
        block_thread_forever()
    })?;
    let sentence = wait_for_finding(&cluster, Finding::Mismatch, &[1])?.diagnosis.sentence;
    ensure!(sentence.contains("rank 1 called all_reduce #2 (6 x u8"), "{sentence}");
    // After the job ends, its status report is retained and its metric series are removed.
    drop(ranks);
    wait_until("the job to end", || {
        get_job_report(&cluster).filter(|job| job.ended && job.diagnosis.finding == Finding::Mismatch)
    })?;
    let metrics = fetch_http_path(&cluster, "/metrics")?;
    ensure!(
        !metrics.contains("job_name") && metrics.contains("ringleader_jobs_failed_total{} 1"),
        "{metrics}"
    );
    Ok(())
}

fn deadlock_across_groups_is_diagnosed() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let _ranks = cluster.spawn_job(&[4], (), || {
        let comm = ringleader::join()?;
        let (data, tensor) = (comm.group("data", [1, 2])?, comm.group("tensor", [1, 2])?);
        // Ranks 0 and 3 wait for ranks 1 and 2, but are not part of the cycle.
        Ok([data, tensor].into_iter().flatten().nth(comm.rank() % 2).as_ref().unwrap_or(&comm).barrier()?)
    })?;
    let sentence = wait_for_finding(&cluster, Finding::Deadlock, &[1, 2])?.diagnosis.sentence;
    ensure!(
        sentence.contains("of group data for rank 1") && sentence.contains("of group tensor for rank 2"),
        "{sentence}"
    );
    Ok(())
}

fn throttled_link_is_diagnosed() -> Result<()> {
    for link in ["quic", "tcp"] {
        let cluster = Cluster::new(4)?.with_env("RINGLEADER_LINK", link);
        // Throttle only traffic to rank 2. Throttled acknowledgements would also slow the link from rank 0.
        cluster.get_host(1).run_script(
            "tc qdisc add dev eth0 root handle 1: htb
             tc class add dev eth0 parent 1: classid 1:1 htb rate 40mbit burst 128k quantum 60000
             tc filter add dev eth0 parent 1: protocol ip u32 match ip dst 10.77.0.3 flowid 1:1",
        )?;
        let _ranks = cluster.spawn_job(&[1; 4], usize::MAX, run_steps_with_straggler)?;
        let job = wait_for_finding(&cluster, Finding::SlowLink, &[1, 2])?;
        ensure!(
            job.ranks
                .iter()
                .flat_map(|rank| &rank.links)
                .filter(|link| link.health == LinkHealth::Slow)
                .count()
                == 1
        );
    }
    Ok(())
}

fn lossy_link_is_diagnosed() -> Result<()> {
    let cluster = Cluster::new(3)?;
    cluster.get_host(0).run_script("ip link set eth0 gso_max_segs 1")?;
    cluster
        .get_host(1)
        .drop_incoming_packets("ip saddr 10.77.0.1 meta l4proto udp numgen random mod 100 < 8")?;
    let _ranks = cluster.spawn_job(&[1; 3], (), || {
        let comm = ringleader::join()?;
        loop {
            comm.all_reduce(&mut [1.0f32; 2000], Op::Sum)?;
            std::thread::sleep(Duration::from_millis(5));
        }
    })?;
    wait_for_finding(&cluster, Finding::LossyLink, &[0, 1]).map(drop)
}

fn call_history_of_dead_rank_is_retained() -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", "1:3");
    let mut ranks = crate::elastic::start_workers(&cluster, &[0; 3])?;
    wait_until("heartbeats", || {
        get_job_report(&cluster)
            .filter(|job| job.ranks.len() == 3 && job.ranks.iter().all(|rank| rank.calls > 8))
    })?;
    ranks[0].send_signal(Signal::STOP);
    wait_until("the stopped rank to be reported", || {
        get_job_report(&cluster).filter(|job| job.diagnosis.finding == Finding::Silent || job.epoch > 1)
    })?;
    let job =
        wait_until("the next epoch", || get_job_report(&cluster).filter(|job| !job.casualties.is_empty()))?;
    ensure!(
        job.casualties[0].pid == ranks[0].get_pid()
            && job.casualties[0].recent.len() == 8
            && job.ranks.len() == 2
    );
    ensure!(run_status_command(&cluster, "")?.contains(&format!("pid {}, dead):", ranks[0].get_pid())));
    let metrics = fetch_http_path(&cluster, "/metrics")?;
    ensure!(
        metrics.contains(r#"cause="death"} 1"#) && metrics.contains("ringleader_job_recovery_seconds{"),
        "{metrics}"
    );
    Ok(())
}

fn launcher_prints_stall_diagnosis() -> Result<()> {
    let (mut command, rank_program) =
        (make_cli_command("run -n 4 --"), make_rank_command(run_until_rank_2_stalls, ()));
    command.arg(rank_program.get_program()).args(rank_program.get_args());
    let line =
        Process::spawn_command(command)?.wait_for_line("ringleader: ranks 0, 1 and 3 have waited 3")?;
    ensure!(line.contains("for rank 2 ("), "{line}");
    Ok(())
}

fn special_characters_in_names_are_escaped() -> Result<()> {
    const JOB_NAME: &str = "a\"b'\\<script>x</script>\n# TYPE\x1b[2J\u{9b}";
    let cluster = Cluster::new(2)?.with_env("RINGLEADER_JOB", JOB_NAME);
    let script = "printf '\\033]0;\"<b>' > /proc/sys/kernel/hostname";
    let _ranks = cluster.spawn_job_with(&[2, 2], |_| {
        crate::networks::wrap_in_namespaces(script, &make_rank_command(run_until_rank_2_stalls, ()))
    })?;
    wait_for_finding(&cluster, Finding::Stalled, &[2])?;
    let status_json = fetch_http_path(&cluster, "/api/status")?;
    let outputs = [
        run_status_command(&cluster, "")?,
        fetch_http_path(&cluster, "/metrics")?,
        status_json,
        cluster.coordinator.as_ref().unwrap().get_output(),
    ];
    for output in &outputs {
        ensure!(
            output.contains("<script>")
                && output.chars().all(|character| character == '\n' || !character.is_control()),
            "{output}"
        );
        ensure!(!output.contains(ringleader_tests::TOKEN) && !output.contains("\n# TYPE\\"));
    }
    let mut promtool = std::process::Command::new("sh");
    promtool.args(["-c", "printf %s \"$0\" | promtool check metrics", &outputs[1]]);
    Process::spawn_command(std::process::Command::new("promtool"))
        .map_err(|_| ringleader_tests::Skip("needs `promtool`"))?;
    Process::spawn_command(promtool)?.assert_success()?;
    // The HTTP server rejects methods other than GET.
    let post_script = format!(
        "curl -s -o /dev/null -w '%{{http_code}}' --noproxy '*' -d x http://{}/api/status",
        cluster.http_address
    );
    ensure!(cluster.network.as_ref().unwrap().switch.run_script(&post_script)?.starts_with('4'));
    Ok(())
}

/// Uses a separate network namespace, so that the coordinators of other tests are not discovered.
fn status_discovers_embedded_coordinators() -> Result<()> {
    let network = ringleader_tests::Network::new(1)?;
    let start_process = |mut command: std::process::Command| {
        network.hosts[0].set_command_namespace(command.env("RINGLEADER_TOKEN", ringleader_tests::TOKEN));
        Process::spawn_command(command)
    };
    ensure!(start_process(make_cli_command("status"))?.assert_success()? == "no jobs\n");
    let (mut launcher, rank_program) =
        (make_cli_command("run -n 3 --job launched --"), make_rank_command(run_until_rank_2_stalls, ()));
    launcher.arg(rank_program.get_program()).args(rank_program.get_args());
    let mut processes = vec![start_process(launcher)?];
    for rank in ["0", "1", "2"] {
        let mut command = make_rank_command(run_until_rank_2_stalls, ());
        command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "3"),
            ("LOCAL_WORLD_SIZE", "3"),
            ("MASTER_PORT", "29500"),
        ]);
        processes.push(start_process(command)?);
    }
    let mut status_watcher = start_process(make_cli_command("status --watch"))?;
    for job in ["job launched:", "job torchrun-29500:"] {
        while !status_watcher
            .wait_for_line(job)
            .and_then(|_| status_watcher.wait_for_line("  "))?
            .contains("stalled: ranks 0 and 1 have waited")
        {}
    }
    Ok(())
}

fn application_recorder_receives_rank_metrics() -> Result<()> {
    assert_all_succeed(Cluster::new(1)?.spawn_job(&[2], (), || {
        let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
        let handle = recorder.handle();
        metrics::set_global_recorder(recorder)?;
        let comm = ringleader::join()?;
        (0..3).try_for_each(|_| comm.all_reduce(&mut [0u8; 100], Op::Sum))?;
        let series = format!(r#"ringleader_bytes_total{{job_name="default",rank="{}",operation="all_reduce",backend="native"}} 300"#, comm.rank());
        wait_until(&series, || handle.render().contains(&series).then_some(()))
    })?)
    .map(drop)
}

fn doctor_checks_host_and_ring_links() -> Result<()> {
    let mut cluster = Cluster::new(3)?;
    cluster.get_host(1).run_script("tc qdisc add dev eth0 root tbf rate 40mbit burst 128k latency 50ms")?;
    let run_doctor_job = |cluster: &Cluster| {
        assert_all_succeed(cluster.spawn_job_with(&[1; 3], |_| make_cli_command("doctor"))?)
    };
    let output = run_doctor_job(&cluster)?.remove(0);
    for link in ["quic", "tcp"] {
        let find_line = |source_rank| {
            output
                .lines()
                .find(|line| line.contains(&format!("{link} from rank {source_rank} ")))
                .unwrap_or_default()
        };
        ensure!(
            find_line(1).contains("much slower than the fastest link")
                && find_line(0).contains("MB/s")
                && find_line(2).contains("round trip"),
            "{output}"
        );
    }
    ensure!(
        ["token's fingerprint", "descriptors", "rmem_max", "GPU", "coordinator responded"]
            .iter()
            .all(|fragment| output.contains(fragment)),
        "{output}"
    );
    ensure!(output.matches("remediation: ").count() == output.matches("note   ").count());

    cluster.kill_coordinator();
    let mut limited_command = std::process::Command::new("prlimit");
    limited_command.arg("--nofile=100").arg(ringleader_tests::get_binary_path("ringleader")).arg("doctor");
    cluster
        .spawn_command(0, limited_command)?
        .assert_failure_contains(&[
            "FAULT  the coordinator at",
            "remediation: start",
            "remediation: ulimit -n",
        ])
        .map(drop)
}

fn cli_prints_json_logs_completions_and_help() -> Result<()> {
    let mut command = make_cli_command("worker --world-size 2 --coordinator 127.0.0.1:1");
    command.env("RINGLEADER_LOG", "info,JSON");
    let line: serde_json::Value =
        serde_json::from_str(&Process::spawn_command(command)?.wait_for_line("waiting")?)?;
    ensure!(
        line["level"] == "WARN"
            && line["message"].as_str().is_some_and(|message| message.contains("127.0.0.1:1"))
    );
    ensure!(Process::spawn_command(make_cli_command("run -n 2 -- true"))?.assert_success()?.is_empty());
    ensure!(
        Process::spawn_command(make_cli_command("completions bash"))?
            .assert_success()?
            .contains("--max-restarts")
    );
    for command in ["coordinator", "run", "worker", "bench", "status", "doctor"] {
        ensure!(
            Process::spawn_command(make_cli_command(&format!("{command} --help")))?
                .assert_success()?
                .contains("Example")
        );
    }
    Ok(())
}
