"""Tests the image, the Compose cluster and the Kubernetes example on a real Docker engine."""

import json
import secrets
import shutil
import subprocess
from functools import partial
from pathlib import Path

import mock_images
import pytest
import yaml
from coordinator import parse_assignments
from http_client import fetch_url, query_prometheus
from prerequisites import ROOT, require_programs, skip_or_fail
from processes import TIMEOUT_SECONDS, run_command, wait_until


def is_command_successful(*command):
    return subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS).returncode == 0


def make_unique_name():
    return f"ringleader-test-{secrets.token_hex(4)}"


@pytest.fixture(scope="module")
def base_images():
    require_programs("docker", "prometheus")
    if not is_command_successful("docker", "info"):
        skip_or_fail("`docker info` failed: the Docker engine is unreachable")
    name = make_unique_name()
    try:
        yield mock_images.create_base_images(name)
    finally:
        mock_images.remove_images(name)


@pytest.fixture(scope="module")
def image(base_images):
    name = make_unique_name()
    arguments = [f"--build-arg={base}={base_images[base]}" for base in ("BUILD_IMAGE", "RUNTIME_IMAGE")]
    run_command("docker", "build", *arguments, "--file", ROOT / "deploy/Dockerfile", "--tag", name, ROOT)
    return name


@pytest.fixture
def compose_runner(base_images):
    program = (
        ["docker", "compose"] if is_command_successful("docker", "compose", "version") else ["docker-compose"]
    )
    if not shutil.which(program[0]):
        skip_or_fail("Docker Compose is not installed")
    command = [*program, "--file", ROOT / "docker-compose.yml", "--project-name", make_unique_name()]
    compose_runner = partial(run_command, *command, **base_images, STATUS_PORT=0, PROMETHEUS_PORT=0)
    yield compose_runner
    compose_runner("down", "--volumes", "--timeout", 1)


@pytest.fixture
def network(image):
    name = make_unique_name()
    run_command("docker", "network", "create", "--internal", name)
    yield name
    if containers := run_command("docker", "ps", "--all", "--quiet", f"--filter=network={name}").split():
        run_command("docker", "rm", "--force", *containers)
    run_command("docker", "network", "rm", name)


def inspect_containers(containers):
    return json.loads(run_command("docker", "inspect", *containers))


def get_latest_assignments(workers):
    return sorted(
        assignment
        for worker in workers
        for assignment in parse_assignments(run_command("docker", "logs", worker))[-1:]
    )


def wait_for_ring(workers, prometheus):
    """Waits until exactly the `workers` containers form one job, and Prometheus shows their calls."""
    expected_assignments = [(rank, len(workers)) for rank in range(len(workers))]
    wait_until(lambda: get_latest_assignments(workers) == expected_assignments, f"a ring of {len(workers)}")

    hosts = sorted(worker["Config"]["Hostname"] for worker in inspect_containers(workers))
    active_ranks_query = "ringleader_rank_up == 1 and on (rank, host) irate(ringleader_calls_total[10s]) > 0"
    wait_until(
        lambda: (
            sorted(labels["host"] for labels, _ in query_prometheus(prometheus, active_ranks_query)) == hosts
        ),
        "the workers' metrics",
    )


def test_compose_cluster_starts_recovers_scales_and_stops(compose_runner):
    compose_runner("up", "--detach")
    prometheus = f"http://{compose_runner('port', 'prometheus', 9090)}"
    workers = compose_runner("ps", "--quiet", "worker").split()
    assert len(workers) == 4
    wait_for_ring(workers, prometheus)
    assert fetch_url(f"http://{compose_runner('port', 'coordinator', 29701)}/healthz") == "ok\n"
    assert "RingleaderRankDead" in fetch_url(f"{prometheus}/api/v1/rules")

    token = compose_runner("exec", "-T", "coordinator", "ringleader", "token")
    containers = inspect_containers(compose_runner("ps", "--quiet").split())
    assert len(containers) == 6
    assert token not in json.dumps(containers) + compose_runner("logs")
    for container in containers:
        assert Path(f"/proc/{container['State']['Pid']}").stat().st_uid != 0

    run_command("docker", "kill", workers.pop(0))
    wait_for_ring(workers, prometheus)

    # Scaling up also restarts the killed worker.
    compose_runner("up", "--detach", "--scale", "worker=5")
    scaled_workers = compose_runner("ps", "--quiet", "worker").split()
    assert len(scaled_workers) == 5 and set(workers) < set(scaled_workers)
    wait_for_ring(scaled_workers, prometheus)

    compose_runner("stop")
    assert [container["State"]["ExitCode"] for container in inspect_containers(scaled_workers)] == [0] * 5


def test_compose_binds_only_loopback_and_mounts_only_existing_paths():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    sources = [volume.split(":")[0] for service in services for volume in service["volumes"]]
    assert [path for path in sources if path.startswith(".") and not (ROOT / path).exists()] == []


def test_image_contains_no_token(image):
    assert (
        len({run_command("docker", "run", "--rm", "--network=none", image, "token") for _ in range(2)}) == 2
    )


@pytest.mark.parametrize("restriction", ["--shm-size=4k", "--ipc=none"])
def test_ranks_in_one_container_share_memory_without_dev_shm(image, restriction):
    script = """
        ringleader bench -n 2 --sizes 16M --time 20ms --json
        while read -r line; do echo "$line"; done < /proc/net/dev
    """
    output = run_command(
        "docker", "run", "--rm", "--network=none", restriction, "--entrypoint=sh", image, "-ec", script
    )
    lines = [line.strip() for line in output.splitlines()]
    (result,) = [json.loads(line) for line in lines if line.startswith("{")]
    assert (result["world"], result["bytes"], result["wrong"]) == (2, 16 << 20, 0)
    (loopback_bytes,) = [int(line.split()[1]) for line in lines if line.startswith("lo:")]
    assert loopback_bytes < 1 << 20, f"expected under 1 MiB on loopback, got {loopback_bytes} bytes"


def test_kubernetes_example_runs_in_containers_with_pod_hostnames(image, network, process_factory):
    service, job = yaml.safe_load_all((ROOT / "deploy/kubernetes.yml").read_text())
    name, world_size, pod = (
        job["metadata"]["name"],
        job["spec"]["completions"],
        job["spec"]["template"]["spec"],
    )
    assert service["spec"]["selector"] == {"job-name": name}
    assert job["spec"]["parallelism"] == world_size
    (container,) = pod["containers"]
    # An entry without `value` (the secret token) is inherited from this test's environment.
    variables = [
        f"--env={variable['name']}={variable['value']}"
        if "value" in variable
        else f"--env={variable['name']}"
        for variable in container["env"]
    ]
    pods = [
        process_factory(
            *["docker", "run", "--rm", f"--network={network}", *variables],
            f"--env=JOB_COMPLETION_INDEX={index}",
            f"--hostname={name}-{index}",
            f"--domainname={pod['subdomain']}.default.svc.cluster.local",
            f"--network-alias={name}-{index}.{service['metadata']['name']}.default.svc.cluster.local",
            image,
            *[argument.replace("60s", "300ms") for argument in container["args"]],
        )
        for index in range(world_size)
    ]
    assert [parse_assignments(pod.wait_for_success()) for pod in pods] == [
        [(index, world_size)] for index in range(world_size)
    ]
