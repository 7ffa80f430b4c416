"""Tests that a program joins a job under third-party launchers, with only RINGLEADER_TOKEN set."""

import re
import time

import pytest
import slurm
from coordinator import parse_assignments
from prerequisites import ROOT, find_free_port, require_programs
from processes import run_command, wait_until

# For each launcher: its command template (`{}` is the rank count), and its rank environment variable.
LAUNCHERS = {
    "torchrun": ("torchrun --standalone --local-addr=127.0.0.1 --no-python --nproc-per-node={}", "RANK"),
    "openmpi": ("mpirun.openmpi --allow-run-as-root --oversubscribe -n {}", "OMPI_COMM_WORLD_RANK"),
    "mpich": ("mpirun.mpich -n {}", "PMI_RANK"),
    "slurm": ("srun --ntasks={}", "SLURM_PROCID"),
}


@pytest.fixture(scope="module")
def slurm_conf():
    with slurm.start_cluster() as path:
        yield path


def make_worker_command(rank_variable, setup_script=":"):
    """Returns a worker command whose output lines are prefixed with the value of `rank_variable`."""
    prefix_command = f'sed "s/^/launched=${rank_variable} /"'
    return [
        "bash",
        "-o",
        "pipefail",
        "-c",
        f"{setup_script}; ringleader worker --duration 300ms --size 8K | {prefix_command}",
    ]


def assert_ranks_match_launcher(output, world_size):
    matches = re.findall(r"launched=(\d+) (.*world=.*)", output)
    ranks = sorted((int(launcher_rank), parse_assignments(line)) for launcher_rank, line in matches)
    assert ranks == [(rank, [(rank, world_size)]) for rank in range(world_size)], output
    assert output.count("wrong=0") == world_size, output


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_concurrent_jobs_use_launcher_assigned_ranks(launcher, process_factory, request, tmp_path):
    command, rank_variable = LAUNCHERS[launcher]
    require_programs(command.split()[0])
    variables = {"SLURM_CONF": request.getfixturevalue("slurm_conf")} if launcher == "slurm" else {}
    # Block rank 1 of each job until `release_file` exists, so that both rank 0s wait concurrently.
    release_file = tmp_path / "gate"
    wait_script = f"mktemp {tmp_path}/XXXXXX.started; "
    wait_script += f"while [ ${rank_variable} = 1 -a ! -e {release_file} ]; do sleep 0.05; done"
    launches = {}
    for world_size in (2, 3):
        # Start the jobs sequentially, because Open MPI launchers race to create a directory in TMPDIR.
        launches[world_size] = process_factory(
            *command.format(world_size).split(), *make_worker_command(rank_variable, wait_script), **variables
        )
        wait_until(lambda: len(list(tmp_path.glob("*.started"))) == sum(launches), "the ranks to start")
    time.sleep(0.5)  # Allow the second job's rank 0 to bind its port.
    release_file.touch()
    for world_size, launch in launches.items():
        assert_ranks_match_launcher(launch.wait_for_success(), world_size)


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("outer_command", ["env RANK=0 WORLD_SIZE=1", "ringleader run -n 1 --raw-output --"])
def test_inherited_world_of_one_does_not_split_job(launcher, outer_command, request):
    command, rank_variable = LAUNCHERS[launcher]
    require_programs(command.split()[0])
    variables = {"SLURM_CONF": request.getfixturevalue("slurm_conf")} if launcher == "slurm" else {}
    arguments = [*outer_command.split(), *command.format(2).split(), *make_worker_command(rank_variable)]
    if launcher == "slurm":
        # slurmstepd sets the inherited variables and its own at once, so their order is unknown.
        output = run_command("sh", "-c", '! "$@" 2>&1', "sh", *arguments, **variables)
        assert "WORLD_SIZE=1" in output and "SLURM_STEP_NUM_TASKS=2" in output, output
    else:
        assert_ranks_match_launcher(run_command(*arguments, **variables), 2)


@pytest.mark.parametrize("launcher", ["torchrun", "openmpi", "mpich"])
def test_launcher_inside_slurm_step_takes_precedence(launcher, slurm_conf):
    command, rank_variable = LAUNCHERS[launcher]
    require_programs(command.split()[0])
    arguments = ["srun", "--ntasks=1", *command.format(2).split(), *make_worker_command(rank_variable)]
    if launcher == "mpich":
        arguments[3:3] = ["-launcher", "fork"]
    assert_ranks_match_launcher(run_command(*arguments, SLURM_CONF=slurm_conf), 2)


def test_two_torchrun_nodes_join_one_job(process_factory):
    require_programs("torchrun")
    torchrun = ["torchrun", "--no-python", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    port = f"--master-port={find_free_port()}"
    nodes = [
        process_factory(*torchrun, port, f"--node-rank={node}", *make_worker_command("RANK"))
        for node in (1, 0)
    ]
    assert_ranks_match_launcher("".join(node.wait_for_success() for node in nodes), 4)


def test_slurm_example_runs(slurm_conf, tmp_path, monkeypatch):
    monkeypatch.delenv("RINGLEADER_TOKEN")
    log = tmp_path / "log"
    script = ROOT / "deploy/slurm.sbatch"
    run_command(
        "sbatch",
        "--nodes=1",
        f"--output={log}",
        script,
        *make_worker_command("SLURM_PROCID"),
        SLURM_CONF=slurm_conf,
    )
    # Poll squeue, because `sbatch --wait` polls only every few seconds.
    wait_until(lambda: not run_command("squeue", "--noheader", SLURM_CONF=slurm_conf), "the job to end")
    assert_ranks_match_launcher(log.read_text(), 4)
