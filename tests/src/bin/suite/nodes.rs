//! Tests of multi-node launches, and of joining under third-party launchers. `tests/deploy` runs those
//! launchers; these tests only set their environment variables.

use std::process::Command;

use anyhow::{Result, ensure};
use ringleader::Op;
use ringleader_tests::{
    Network, Process, RankProgram, TOKEN, assert_all_succeed, get_binary_path, get_rank_arguments,
    make_rank_command,
};
use rustix::process::Signal;

use crate::joining::make_cli_command;
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: nodes_start_with_identical_command_in_any_order,
        node_failure_terminates_or_restarts_all_nodes, elastic_nodes_join_and_leave,
        output_lines_are_prefixed_and_not_interleaved, ranks_join_with_third_party_launcher_env,
        incomplete_launcher_env_fails, ranks_join_with_ring_config_file,
        token_mismatch_is_distinguished_from_another_job, ambiguous_unnamed_nodes_are_refused,
        running_unnamed_job_refuses_node_of_another_job, named_jobs_share_a_launchers_coordinator,
        restarting_unnamed_job_refuses_node_on_another_host, unnamed_single_node_jobs_are_isolated,
        default_job_names_include_rank_0_host, duplicate_default_job_name_is_refused,
        conflicting_launcher_variables_are_refused, innermost_launcher_takes_precedence,
        invalid_ring_config_file_is_refused, fixed_node_count_limits_elastic_job,
        scheduler_job_ids_distinguish_unnamed_launches, ranks_with_different_master_addresses_form_one_job);
}

fn start_on_host(network: &Network, host: usize, mut command: Command) -> Result<Process> {
    network.hosts[host].set_command_namespace(command.env("RINGLEADER_TOKEN", TOKEN));
    Process::spawn_command(command)
}

fn start_node_launcher(
    network: &Network,
    host: usize,
    options: &str,
    program: RankProgram,
) -> Result<Process> {
    let (mut command, rank_program) = (
        make_cli_command(&format!("run --coordinator 10.77.0.2 {options} --")),
        make_rank_command(program, ()),
    );
    command.arg(rank_program.get_program()).args(rank_program.get_args());
    start_on_host(network, host, command)
}

fn nodes_start_with_identical_command_in_any_order() -> Result<()> {
    let network = Network::new(3)?;
    let run_rank = || {
        let (comm, get_env_variable) = (ringleader::join()?, |name| std::env::var(name).unwrap());
        ensure!(
            [comm.rank(), comm.local_rank(), comm.size()].map(|value| value.to_string())
                == ["RANK", "LOCAL_RANK", "WORLD_SIZE"].map(get_env_variable)
        );
        // Bind and connect to MASTER_ADDR:MASTER_PORT, as PyTorch's TCPStore does.
        let store_address =
            format!("{}:{}", get_env_variable("MASTER_ADDR"), get_env_variable("MASTER_PORT"));
        let _listener =
            (comm.rank() == 0).then(|| std::net::TcpListener::bind(&store_address)).transpose()?;
        comm.barrier()?;
        std::net::TcpStream::connect(store_address)?;
        comm.barrier()?;
        println!("one of {}", comm.size());
        Ok(())
    };
    let mut first_node = start_node_launcher(&network, 0, "--nodes 3 -n 2", run_rank)?;
    first_node.wait_for_line("waiting")?;
    let outputs = assert_all_succeed([
        first_node,
        start_node_launcher(&network, 2, "--nodes 3 -n 2", run_rank)?,
        start_node_launcher(&network, 1, "--nodes 3 -n 2", run_rank)?,
    ])?
    .concat();
    ensure!((0..6).all(|rank| outputs.contains(&format!("[{rank}] one of 6"))), "{outputs}");
    Process::spawn_command(make_cli_command("run --nodes 2 -n 1 -- true"))?
        .assert_failure_contains(&["--nodes needs --coordinator"])
        .map(drop)
}

fn node_failure_terminates_or_restarts_all_nodes() -> Result<()> {
    let network = Network::new(2)?;
    // The other ranks make no call that could report the failure, so the launchers must stop them.
    let run_rank = || {
        let comm = ringleader::join()?;
        if std::env::var("TORCHELASTIC_RESTART_COUNT")? == "0" {
            if comm.rank() == 3 {
                std::process::exit(9);
            }
            std::thread::sleep(std::time::Duration::from_secs(600));
        }
        Ok(comm.barrier()?)
    };
    let start_nodes =
        |options| [0, 1].map(|host| start_node_launcher(&network, host, options, run_rank).unwrap());
    let [(status, output), (_, master_output)] =
        start_nodes("--nodes 2 -n 2").map(|node| node.wait_for_exit().unwrap());
    ensure!(
        status.code() == Some(9)
            && output.contains("rank 3 (pid")
            && master_output.contains("ringleader: rank 3 "),
        "{output}{master_output}"
    );
    assert_all_succeed(start_nodes("--nodes 2 -n 2 --max-restarts 1")).map(drop)
}

fn elastic_nodes_join_and_leave() -> Result<()> {
    let network = Network::new(3)?;
    let start_node = |host| {
        let mut command = make_cli_command("run --coordinator 10.77.0.2 --nodes 1:3 -n 2 --");
        command.arg(get_binary_path("ringleader")).args(["worker", "--pause", "5ms", "--size", "4K"]);
        start_on_host(&network, host, command)
    };
    let (mut master, mut second) = (start_node(1)?, start_node(0)?);
    master.wait_for_line("world=4")?;
    let mut third = start_node(2)?;
    third.wait_for_line("world=6")?;
    second.send_signal(Signal::KILL);
    third.wait_for_line("world=4")?;
    third.send_signal(Signal::TERM);
    third.assert_success()?;
    master.skip_output();
    master.send_signal(Signal::TERM);
    master.assert_success().map(drop)
}

fn output_lines_are_prefixed_and_not_interleaved() -> Result<()> {
    let mut command = make_cli_command("run -n 4 -- sh -c");
    command.arg("for i in $(seq 200); do printf 'rank '; printf $RANK; printf ' stdout\\n'; echo $RANK stderr >&2; done; printf 'a\\r\\nlast'");
    let output = Process::spawn_command(command)?.assert_success()?;
    for rank in 0..4 {
        let count_lines =
            |line: &str| output.lines().filter(|actual| *actual == format!("[{rank}] {line}")).count();
        ensure!(
            [&*format!("rank {rank} stdout"), &format!("{rank} stderr"), "a", "last"].map(count_lines)
                == [200, 200, 1, 1],
            "{output}"
        );
    }
    ensure!(
        Process::spawn_command(make_cli_command("run -n 1 --raw-output -- echo plain"))?.assert_success()?
            == "plain\n"
    );
    Ok(())
}

/// The program argument is the expected rank and a `job_id` that is unique to this job.
fn run_three_rank_sum() -> Result<()> {
    let ((rank, job_id), comm) = (get_rank_arguments::<(usize, u32)>(), ringleader::join()?);
    let mut sum = [job_id];
    comm.all_reduce(&mut sum, Op::Sum)?;
    ensure!((comm.rank(), comm.size(), sum) == (rank, 3, [3 * job_id]));
    Ok(())
}

/// `variables` is a space-separated list of `NAME=VALUE` pairs, in which `#` is replaced by `rank`.
fn make_command_with_launcher_env(rank: usize, job_id: u32, variables: &str) -> Command {
    let mut command = make_rank_command(run_three_rank_sum, (rank, job_id));
    command.envs(variables.replace('#', &rank.to_string()).split(' ').map(|assignment| {
        assignment.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).unwrap()
    }));
    command
}

/// Runs one job per launcher concurrently, with every rank 0 on the same host.
fn ranks_join_with_third_party_launcher_env() -> Result<()> {
    let (network, hosts_file) = (Network::new(3)?, tempfile::NamedTempFile::new()?);
    std::fs::write(
        &hosts_file,
        "10.77.0.1 gpu07 train-0.ring.default.svc\n10.77.0.2 train-1.ring.default.svc train-1\n10.77.0.3 train-2.ring.default.svc train-2\n",
    )?;
    let launcher_envs = [
        "RANK=# WORLD_SIZE=3 MASTER_ADDR=10.77.0.1 MASTER_PORT=29500",
        "RANK=# WORLD_SIZE=3 MASTER_ADDR=10.77.0.1 MASTER_PORT=29501",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_NAMESPACE=17 MASTER_ADDR=gpu07",
        "PMI_RANK=# PMI_SIZE=3 MPI_LOCALNRANKS=1 MASTER_ADDR=10.77.0.1",
        "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[07-09]",
        "JOB_COMPLETION_INDEX=# RINGLEADER_WORLD_SIZE=3",
    ];
    let mut ranks = Vec::new();
    for (job_id, variables) in (1..).zip(launcher_envs) {
        for rank in (0..3).rev() {
            let script =
                format!("hostname train-{rank}; mount --bind '{}' /etc/hosts", hosts_file.path().display());
            ranks.push(start_on_host(
                &network,
                rank,
                crate::networks::wrap_in_namespaces(
                    &script,
                    &make_command_with_launcher_env(rank, job_id, variables),
                ),
            )?);
        }
    }
    assert_all_succeed(ranks).map(drop)
}

fn incomplete_launcher_env_fails() -> Result<()> {
    for (variables, fragment) in [
        ("RANK=1", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=3", "RANK is not set"),
        ("RANK=one WORLD_SIZE=3", "RANK is \"one\""),
        ("RANK=1 WORLD_SIZE=3", "set MASTER_ADDR"),
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=1",
            "mpirun does not provide the address of rank 0",
        ),
        ("PMI_SIZE=3", "PMI_RANK is not set"),
        ("SLURM_STEP_NUM_TASKS=3", "SLURM_PROCID is not set"),
        ("JOB_COMPLETION_INDEX=1", "set RINGLEADER_WORLD_SIZE"),
        ("RING_CONFIG=/nonexistent", "cannot use RING_CONFIG"),
    ] {
        Process::spawn_command(make_command_with_launcher_env(1, 0, variables))?
            .assert_failure_contains(&[fragment])?;
    }
    Ok(())
}

fn ranks_join_with_ring_config_file() -> Result<()> {
    let (network, directory) = (Network::new(3)?, tempfile::tempdir()?);
    let start_rank = |rank: usize| {
        let master_field = if rank == 0 { "" } else { r#""master_ip": "10.77.0.1","# };
        let right_neighbor_fields =
            format!(r#""right_ip": "10.77.0.{}", "right_port": 12345"#, (rank + 1) % 3 + 1);
        let path = directory.path().join(format!("{rank}.json"));
        // Include a byte order mark and CRLF line endings, as Windows editors do.
        std::fs::write(
            &path,
            format!(
                "\u{feff}{{\r\n{master_field} \"master_port\": 1234, \"port\": 12345,\r\n{right_neighbor_fields}, \"rank\": {rank}, \"world_size\": 3}}\r\n"
            ),
        )?;
        network.hosts[rank].drop_incoming_packets(
            "iifname eth0 meta l4proto { tcp, udp } ct state new th dport != { 1234, 12345 }",
        )?;
        start_on_host(
            &network,
            rank,
            make_command_with_launcher_env(rank, 1, &format!("RING_CONFIG={}", path.display())),
        )
    };
    assert_all_succeed([start_rank(2)?, start_rank(0)?, start_rank(1)?]).map(drop)
}

/// Another job's coordinator listens on the first candidate port of this job.
fn token_mismatch_is_distinguished_from_another_job() -> Result<()> {
    let network = Network::new(1)?;
    let start_rank = |rank| {
        start_on_host(
            &network,
            0,
            make_command_with_launcher_env(rank, 1, "RANK=# WORLD_SIZE=3 LOCAL_WORLD_SIZE=3"),
        )
    };
    let mut rank_1 = start_rank(1)?;
    let ports_line = rank_1.wait_for_line("one of the ports ")?;
    let port = ports_line.split_once("one of the ports ").unwrap().1.split(',').next().unwrap();
    let mut other_coordinator =
        start_on_host(&network, 0, make_cli_command(&format!("coordinator --listen {port} --http 0")))?;
    other_coordinator.wait_for_line("Listening")?;
    let rank_0 = start_rank(0)?;
    let mut wrong_token_command =
        make_command_with_launcher_env(2, 1, "RANK=# WORLD_SIZE=3 LOCAL_WORLD_SIZE=3");
    network.hosts[0].set_command_namespace(wrong_token_command.env("RINGLEADER_TOKEN", "x".repeat(40)));
    Process::spawn_command(wrong_token_command)?.assert_failure_contains(&["uses a different token"])?;
    assert_all_succeed([rank_0, rank_1, start_rank(2)?])?;
    ensure!(!other_coordinator.get_output().contains("job "), "{}", other_coordinator.get_output());
    Ok(())
}

/// Starts a launcher of one rank that runs `script`, with the coordinator on host 1.
fn start_script_node(network: &Network, host: usize, options: &str, script: &str) -> Result<Process> {
    let mut command = make_cli_command(&format!("run --coordinator 10.77.0.2 -n 1 {options} -- sh -c"));
    command.arg(script).env("CLI", get_binary_path("ringleader"));
    start_on_host(network, host, command)
}

fn start_standalone_coordinator(network: &Network) -> Result<Process> {
    let mut coordinator = start_on_host(network, 1, make_cli_command("coordinator --http 0"))?;
    coordinator.wait_for_line("Listening")?;
    Ok(coordinator)
}

const WORKER_SCRIPT: &str = "$CLI worker --pause 20ms --size 4K";

fn ambiguous_unnamed_nodes_are_refused() -> Result<()> {
    let cases = [
        ("--nodes 2", &[(0, "a"), (1, "b")][..], "different commands"),
        ("--nodes 2:3", &[(0, "a"), (1, "b")], "different commands"),
        ("--nodes 2", &[(0, "a"), (2, "a"), (1, "a")], "more than 2 nodes"),
        ("--nodes 2", &[(1, "a"), (1, "a")], "two of its nodes are on the host"),
    ];
    let mut launches = Vec::new();
    for (options, nodes, reason) in cases {
        let (network, mut processes) = (Network::new(3)?, Vec::new());
        for &(host, comment) in nodes {
            let mut node =
                start_script_node(&network, host, options, &format!("{WORKER_SCRIPT} # {comment}"))?;
            if host != 1 {
                node.wait_for_line("waiting")?;
            }
            processes.push(node);
        }
        launches.push((network, processes, reason));
    }
    for (_network, processes, reason) in launches {
        for node in processes {
            let output = node.assert_failure_contains(&[reason, "--job"])?;
            ensure!(!output.contains("world="), "{output}");
        }
    }
    Ok(())
}

fn running_unnamed_job_refuses_node_of_another_job() -> Result<()> {
    for (options, other_script) in [("--nodes 2", WORKER_SCRIPT), ("--nodes 2:3", "$CLI worker --size 4K")] {
        let network = Network::new(3)?;
        let mut nodes = [1, 0].map(|host| start_script_node(&network, host, options, WORKER_SCRIPT).unwrap());
        nodes[0].wait_for_line("world=2")?;
        start_script_node(&network, 2, options, other_script)?.assert_failure_contains(&["--job"])?;
        ensure!(nodes.iter_mut().all(|node| node.is_running() && !node.get_output().contains("epoch=2")));
    }
    Ok(())
}

fn fixed_node_count_limits_elastic_job() -> Result<()> {
    let network = Network::new(3)?;
    let start_node = |host| {
        let mut command = make_cli_command("run --coordinator 10.77.0.2 --nodes 2 -n 1:2 --");
        command.arg(get_binary_path("ringleader")).args(["worker", "--pause", "20ms", "--size", "4K"]);
        start_on_host(&network, host, command)
    };
    let (mut master, mut second) = (start_node(1)?, start_node(0)?);
    second.wait_for_line("world=4")?;
    start_node(2)?.assert_failure_contains(&["more than 2 nodes", "--job"])?;
    // A node that has left can be replaced.
    master.skip_output();
    second.send_signal(Signal::TERM);
    second.assert_success()?;
    master.wait_for_line("world=2")?;
    start_node(2)?.wait_for_line("world=4").map(drop)
}

fn scheduler_job_ids_distinguish_unnamed_launches() -> Result<()> {
    let mut launches = Vec::new();
    for (variable, nodes, job_ids, expected) in [
        ("SLURM_JOB_ID", "2", ["7", "8"], "batch scheduler"),
        ("PBS_JOBID", "2", ["7", "8"], "batch scheduler"),
        ("LSB_JOBID", "2", ["7", "8"], "batch scheduler"),
        ("SLURM_JOB_ID", "2", ["7", ""], "world=2"),
        ("SLURM_JOB_ID", "2:3", ["7", "8"], "world=2"),
    ] {
        let network = Network::new(2)?;
        let nodes = [0, 1].map(|host| {
            let mut command =
                make_cli_command(&format!("run --coordinator 10.77.0.2 --nodes {nodes} -n 1 --"));
            command.arg(get_binary_path("ringleader")).args(["worker", "--duration", "50ms", "--size", "4K"]);
            command.env(variable, job_ids[host]);
            start_on_host(&network, host, command)
        });
        launches.push((network, nodes, expected));
    }
    for (_network, nodes, expected) in launches {
        for node in nodes {
            let (status, output) = node?.wait_for_exit()?;
            ensure!(output.contains(expected) && status.success() == (expected == "world=2"), "{output}");
        }
    }
    Ok(())
}

/// Rank 0 is on host 0, and the coordinator on host 1.
fn ranks_with_different_master_addresses_form_one_job() -> Result<()> {
    let (network, directory) = (Network::new(2)?, tempfile::tempdir()?);
    let _coordinator = start_standalone_coordinator(&network)?;
    std::fs::write(directory.path().join("hosts"), "127.0.0.1 localhost\n10.77.0.1 first\n")?;
    let mut ranks = Vec::new();
    for (job_id, (variables, hosts, master_addresses)) in (1..).zip([
        (
            "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=17",
            [0, 0, 1],
            ["first", "first", ""],
        ),
        ("RANK=# WORLD_SIZE=3 LOCAL_WORLD_SIZE=1", [0, 1, 1], ["localhost", "10.77.0.1", "10.77.0.1"]),
        ("RING_CONFIG=3-#.json", [0, 0, 0], ["", "127.0.0.1", "first"]),
        ("RING_CONFIG=4-#.json", [0, 1, 1], ["", "first", "10.77.0.1"]),
    ]) {
        for (rank, address) in master_addresses.into_iter().enumerate() {
            std::fs::write(
                directory.path().join(format!("{job_id}-{rank}.json")),
                format!(
                    r#"{{"master_ip": "{address}", "master_port": {job_id}, "rank": {rank}, "world_size": 3}}"#
                ),
            )?;
            let mut command = crate::networks::wrap_in_namespaces(
                "mount --bind hosts /etc/hosts",
                &make_command_with_launcher_env(rank, job_id, variables),
            );
            command.current_dir(&directory).env("RINGLEADER_COORDINATOR", "10.77.0.2");
            command.envs((!address.is_empty()).then_some(("MASTER_ADDR", address)));
            ranks.push(start_on_host(&network, hosts[rank], command)?);
        }
    }
    assert_all_succeed(ranks).map(drop)
}

/// The launcher that hosts the coordinator exits while the other job waits. Each job's commands differ.
fn named_jobs_share_a_launchers_coordinator() -> Result<()> {
    let network = Network::new(2)?;
    let start_node = |host, job| {
        let script = format!("{WORKER_SCRIPT} --duration 100ms # {host}");
        start_script_node(&network, host, &format!("--nodes 2 --job {job}"), &script)
    };
    let mut first_master = start_node(1, "first")?;
    first_master.wait_for_line("has 1 of 2")?;
    let mut second_master = start_node(1, "second")?;
    second_master.wait_for_line("has 1 of 2")?;
    assert_all_succeed([first_master, start_node(0, "first")?])?;
    assert_all_succeed([second_master, start_node(0, "second")?]).map(drop)
}

fn restarting_unnamed_job_refuses_node_on_another_host() -> Result<()> {
    let network = Network::new(3)?;
    let start_node = |host| {
        start_script_node(&network, host, "--nodes 2 --max-restarts 1", "echo rank-is-running; sleep 600")
    };
    let (mut master, mut lost_node) = (start_node(1)?, start_node(0)?);
    master.wait_for_line("rank-is-running")?;
    lost_node.wait_for_line("rank-is-running")?;
    lost_node.send_signal(Signal::KILL);
    master.wait_for_line("restarting all ranks")?;
    start_node(2)?.assert_failure_contains(&["restarting", "--job"])?;
    master.assert_failure_contains(&["--job"]).map(drop)
}

fn unnamed_single_node_jobs_are_isolated() -> Result<()> {
    let network = Network::new(2)?;
    let _coordinator = start_standalone_coordinator(&network)?;
    let mut jobs = [0, 1].map(|host| start_script_node(&network, host, "--nodes 1", WORKER_SCRIPT).unwrap());
    jobs.iter_mut().try_for_each(|job| job.wait_for_line("world=1").map(drop))
}

/// Two jobs at one coordinator differ only in rank 0's host or in their namespace. Rank 0 of the first and the
/// other ranks of the second start first, so they would form a job if the names were equal.
fn default_job_names_include_rank_0_host() -> Result<()> {
    let (network, directory) = (Network::new(3)?, tempfile::tempdir()?);
    let _coordinator = start_standalone_coordinator(&network)?;
    let launcher_envs = [
        "RANK=# WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=# MASTER_ADDR=@ MASTER_PORT=29500",
        "RANK=# WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=29501",
        "RANK=# WORLD_SIZE=3 MASTER_ADDR=train-master-0 MASTER_PORT=23456",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=17 OMPI_MCA_orte_hnp_uri=tcp://@:4000",
        "PMI_RANK=# PMI_SIZE=3 MPI_LOCALNRANKS=1 MASTER_ADDR=@",
        "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=@",
        "JOB_COMPLETION_INDEX=# RINGLEADER_WORLD_SIZE=3",
        "RING_CONFIG=@-#.json",
    ];
    let start_rank = |variables: &str, host: usize, rank: usize| {
        let ip = format!("10.77.0.{}", host + 1);
        let master_field = if rank == 0 { String::new() } else { format!(r#""master_ip": "{ip}","#) };
        let ring_config =
            format!(r#"{{{master_field} "master_port": 1234, "rank": {rank}, "world_size": 3}}"#);
        let command = make_command_with_launcher_env(rank, host as u32, &variables.replace('@', &ip));
        let script = format!(
            "hostname train-{}; echo 'search team-{host}.svc.cluster.local' > $$; mount --bind $$ /etc/resolv.conf; echo '{ring_config}' > $$.json; mv $$.json {ip}-{rank}.json",
            if variables.starts_with("JOB") { rank } else { 0 }
        );
        let mut command = crate::networks::wrap_in_namespaces(&script, &command);
        command.current_dir(&directory).env("RINGLEADER_COORDINATOR", "10.77.0.2");
        start_on_host(&network, host, command)
    };
    let mut ranks = Vec::new();
    for (is_first_round, placements) in [(true, [(0, 0), (2, 1), (2, 2)]), (false, [(2, 0), (0, 1), (0, 2)])]
    {
        for variables in launcher_envs {
            for (host, rank) in placements {
                ranks.push(start_rank(variables, host, rank)?);
            }
        }
        if is_first_round {
            ranks.iter_mut().try_for_each(|rank| rank.wait_for_line(" of 3 ranks").map(drop))?;
        }
    }
    assert_all_succeed(ranks)?;
    start_rank("PMI_RANK=# PMI_SIZE=3 MPI_LOCALNRANKS=1", 0, 1)?
        .assert_failure_contains(&["--job", "MASTER_ADDR"])
        .map(drop)
}

fn duplicate_default_job_name_is_refused() -> Result<()> {
    let network = Network::new(1)?;
    let variables = "RANK=# WORLD_SIZE=3 MASTER_ADDR=10.77.0.1";
    let start_rank_0 =
        |job_id| start_on_host(&network, 0, make_command_with_launcher_env(0, job_id, variables));
    let mut first = start_rank_0(1)?;
    first.wait_for_line("has 1 of 3")?;
    start_rank_0(2)?.assert_failure_contains(&["also called torchrun", "--job"]).map(drop)
}

/// Runs `ringleader worker` below one shell for each of `levels`, outermost first. Each sets its variables.
fn start_nested_worker(levels: &[&str]) -> Result<Process> {
    let mut command = Command::new("env");
    command.env("RINGLEADER_TOKEN", TOKEN);
    for variables in levels {
        command.args(variables.split(' ')).args(["sh", "-c", "env \"$@\"; exit $?", "sh"]);
    }
    command.arg(get_binary_path("ringleader")).args(["worker", "--duration", "50ms", "--size", "4K"]);
    Process::spawn_command(command)
}

const OPEN_MPI_ENV: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2";

fn conflicting_launcher_variables_are_refused() -> Result<()> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let explicit_settings =
        format!("RINGLEADER_COORDINATOR={} RINGLEADER_WORLD_SIZE=2", listener.local_addr()?);
    for (levels, fragments) in [
        (
            &["RANK=0 WORLD_SIZE=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"][..],
            ["RANK=0 WORLD_SIZE=1", "SLURM_PROCID=1"],
        ),
        (
            &[&explicit_settings, "RANK=0 WORLD_SIZE=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"],
            ["RANK=0 WORLD_SIZE=1", "SLURM_PROCID=1"],
        ),
        (&["RANK=5 WORLD_SIZE=8 PMI_RANK=1 PMI_SIZE=2"], ["RANK=5 WORLD_SIZE=8", "PMI_RANK=1"]),
        (&[OPEN_MPI_ENV, "RANK=0 WORLD_SIZE=1"], ["RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=2"]),
        (&["RANK=5 WORLD_SIZE=8", "PMI_RANK=0 PMI_SIZE=1"], ["RANK=5 WORLD_SIZE=8", "PMI_SIZE=1"]),
        (&["RINGLEADER_WORLD_SIZE=1", OPEN_MPI_ENV], ["RINGLEADER_WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=2"]),
        (&["RINGLEADER_RANK=0", OPEN_MPI_ENV], ["RINGLEADER_RANK=0", "OMPI_COMM_WORLD_RANK=1"]),
    ] {
        start_nested_worker(levels)?.assert_failure_contains(&fragments)?;
    }
    Ok(())
}

fn innermost_launcher_takes_precedence() -> Result<()> {
    let launcher_envs = [
        "RANK=# WORLD_SIZE=@ LOCAL_WORLD_SIZE=@ MASTER_PORT=$",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=@ OMPI_COMM_WORLD_LOCAL_SIZE=@ PMIX_NAMESPACE=$",
        "PMI_RANK=# PMI_SIZE=@ MPI_LOCALNRANKS=@ MASTER_PORT=$",
        "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=@ SLURM_STEP_TASKS_PER_NODE=@ SLURM_JOB_ID=$",
    ];
    let job_id = std::process::id().to_string();
    let format_env = |template: &str, rank: &str, size| {
        template.replace('#', rank).replace('@', size).replace('$', &job_id)
    };
    for inner in launcher_envs {
        for outer in launcher_envs.into_iter().filter(|&outer| outer != inner) {
            let start_rank =
                |rank| start_nested_worker(&[&format_env(outer, "0", "3"), &format_env(inner, rank, "2")]);
            let outputs = assert_all_succeed([start_rank("0")?, start_rank("1")?])?;
            ensure!(
                outputs.iter().all(|output| output.contains("world=2")),
                "{inner} in {outer}: {outputs:?}"
            );
        }
    }
    Ok(())
}

fn invalid_ring_config_file_is_refused() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let assert_refused = |path: &str, fragment| {
        start_nested_worker(&[&format!("RING_CONFIG={path}")])?
            .assert_failure_contains(&["RING_CONFIG", fragment])
    };
    assert_refused("/dev/zero", "limit of 65536 bytes")?;
    for (contents, fragment) in [
        (r#"{"master_port": 1234, "rank": 2, "world_size": 2}"#, "got `rank` 2 and `world_size` 2"),
        (r#"{"master_port": 0, "rank": 0, "world_size": 2}"#, "`master_port` must be"),
    ] {
        std::fs::write(&file, contents)?;
        assert_refused(&file.path().display().to_string(), fragment)?;
    }
    Ok(())
}
