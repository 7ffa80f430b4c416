"""Runs PyTorch's distributed test suite and end-to-end training."""

import json
import sys
from pathlib import Path

import pytest

from ranks import make_launcher_command, run_command

TEST_DIRECTORY = Path(__file__).parent


@pytest.mark.parametrize(
    ("world_size", "list_file"), [(3, "suite_tests.txt"), (4, "suite_tests_4_ranks.txt")]
)
def test_pytorch_distributed_suite_passes(world_size, list_file):
    suite = [
        TEST_DIRECTORY / "torch_suite.py",
        "ringleader",
        "--world-size",
        world_size,
        "--list-file",
        TEST_DIRECTORY / list_file,
    ]
    output, _ = run_command(sys.executable, *suite, timeout=900)
    assert output.endswith(" passed, 0 failed, 0 skipped\n")


@pytest.mark.parametrize("world_size", [2, 3])
def test_ddp_fsdp2_and_tensor_parallelism_match_one_process(world_size):
    output, _ = run_command(
        *make_launcher_command(world_size, sys.executable, TEST_DIRECTORY / "train_parity.py", "ringleader")
    )
    assert [line.split()[:2] for line in output.splitlines()] == [
        ["ddp", "ok"],
        ["fsdp2", "ok"],
        ["tp", "ok"],
    ]


@pytest.mark.slow
def test_distilgpt2_losses_match_gloo():
    def measure_losses(backend):
        output, _ = run_command(
            *make_launcher_command(2, sys.executable, TEST_DIRECTORY / "fine_tune.py", backend), timeout=900
        )
        return json.loads(output)

    actual_losses = measure_losses("ringleader")
    assert actual_losses == measure_losses("gloo")
    assert actual_losses[-1] < actual_losses[0]
