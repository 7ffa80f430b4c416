"""Tests of the wheel's command, imports and type stubs."""

import json
import signal
import sys

import ringleader
from ranks import COMMAND, make_script_command, run_command, start_process, wait_for_process


def test_command_is_installed():
    assert run_command(COMMAND, "--version")[0] == f"ringleader {ringleader.__version__}\n"
    assert "Usage: ringleader" in run_command(COMMAND, "no-such-command", expected_status=2)[1]


def test_bench_command_spawns_rank_processes():
    output, _ = run_command(COMMAND, "bench", "-n", 2, "--sizes", 8, "--json")
    result = json.loads(output.splitlines()[0])
    assert (result["world"], result["wrong"]) == (2, 0)


def test_sigint_terminates_command():
    coordinator = start_process(COMMAND, "coordinator", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
    assert "Listening" in coordinator.stdout.readline()
    coordinator.send_signal(signal.SIGINT)
    assert "Traceback" not in wait_for_process(coordinator)[1]


def test_import_does_not_load_torch_or_numpy():
    output, _ = run_command(
        *make_script_command("import sys, ringleader; print({'torch', 'numpy'} & set(sys.modules))")
    )
    assert output == "set()\n"


def test_type_stubs_match_extension_module(tmp_path):
    assert (
        "Success" in run_command(sys.executable, "-m", "mypy.stubtest", "ringleader._native", cwd=tmp_path)[0]
    )
