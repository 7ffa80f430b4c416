#!/usr/bin/env python3
"""Run PyTorch's bundled distributed tests on CPU against the backend named BACKEND.

    torch_suite.py BACKEND [--import MODULE] [--list-file F]

Exits non-zero if any listed test fails or is skipped. Needs fork(), and the
numpy and expecttest packages that PyTorch's test modules import.

The suite selects the tests to skip from the backend name at import time. It is
therefore imported with "gloo" and switched to BACKEND afterwards. Two more sets
are enabled: the CPU all-to-all tests, which the suite restricts to MPI, and the
subgroup tests, which it restricts to 8 ranks although 3 are sufficient.
"""

import argparse
import importlib
import os
import signal
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

SKIPPED_EXIT_CODE = 200  # distinct from the exit codes that the suite uses


def load_suite(backend, world_size):
    """Import the suite once, so that each test requires only a fork."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size), CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("PYTORCH_PRINT_REPRO_ON_FAILURE", "0")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    import torch._dynamo  # noqa: F401  (DDP would import it in every rank)
    from torch.testing._internal import common_distributed

    if world_size >= 3:
        common_distributed.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test as suite

    suite.BACKEND = os.environ["BACKEND"] = backend
    for feature in ("ddp", "subgroup", "plugin"):
        suite.DistTestCases.backend_feature[feature].add(backend)

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    return suite, Case


def get_static_skip_reason(test):
    reason = getattr(test, "__unittest_skip_why__", None) or getattr(test, "_skipped_reason", None)
    return None if reason and reason.startswith("Only MPI supports") else reason


def run_rank(suite, case_class, args, name, rank, temp_directory):
    """Run one rank of one test and return its exit status."""
    import torch.distributed as dist
    from torch.testing._internal.common_utils import set_rng_seed

    try:
        # Imported after the fork: a backend may start threads when it loads.
        for module in args.modules:
            importlib.import_module(module)
        case = case_class(name)
        case.rank, case.file_name = rank, str(temp_directory / "store")
        timeout_seconds = suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)
        dist.init_process_group(
            args.backend,
            init_method=case.init_method,
            rank=rank,
            world_size=args.world_size,
            timeout=timedelta(seconds=timeout_seconds),
        )
        case._barrier()
        set_rng_seed()
        if name.startswith("test_accumulate_gradients_no_sync"):
            # These tests select a CPU model by backend name, then use the default process group.
            suite.BACKEND = "gloo"
        getattr(case, name)()
        case._barrier()
        dist.destroy_process_group()
        return 0
    except unittest.SkipTest as reason:
        print(reason)
        return SKIPPED_EXIT_CODE
    except SystemExit as exit_error:
        for skip in suite.TEST_SKIPS.values():
            if exit_error.code == skip.exit_code:
                print(skip.message)
                return SKIPPED_EXIT_CODE
        traceback.print_exc()
    except BaseException:
        traceback.print_exc()
    return 1


def run_test(suite, case_class, args, name, temp_directory):
    """Return ("passed" | "failed" | "skipped", detail)."""
    if not hasattr(case_class, name):
        return "failed", "no such test in this PyTorch"
    if reason := get_static_skip_reason(getattr(case_class, name)):
        return "skipped", reason

    for directory in ("barrier", "test_dir"):
        (temp_directory / directory).mkdir()
    os.environ["TEMP_DIR"] = str(temp_directory)
    sys.stdout.flush()
    rank_by_pid = {}
    try:
        for rank in range(args.world_size):
            pid = os.fork()
            if pid == 0:
                status = 1
                try:
                    log = os.open(temp_directory / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
                    os.dup2(log, 1)
                    os.dup2(log, 2)
                    status = run_rank(suite, case_class, args, name, rank, temp_directory)
                    sys.stdout.flush()
                    sys.stderr.flush()
                finally:
                    os._exit(status)
            rank_by_pid[pid] = rank

        deadline = time.monotonic() + args.timeout
        while rank_by_pid:
            if time.monotonic() > deadline:
                return (
                    "failed",
                    f"ranks {sorted(rank_by_pid.values())} still running after {args.timeout:g} s",
                )
            time.sleep(0.005)
            for pid in list(rank_by_pid):
                exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
                if not exited_pid:
                    continue
                rank, status = rank_by_pid.pop(pid), os.waitstatus_to_exitcode(wait_status)
                if status:
                    lines = (temp_directory / f"{rank}.log").read_text(errors="replace").strip().splitlines()
                    if status == SKIPPED_EXIT_CODE:
                        return "skipped", lines[-1] if lines else ""
                    return "failed", "\n    ".join([f"rank {rank} exited with {status}", *lines[-12:]])
        return "passed", ""
    finally:
        for pid in rank_by_pid:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend")
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="module that registers the backend",
    )
    parser.add_argument(
        "--list-file",
        type=Path,
        default=Path(__file__).with_name("suite_tests.txt"),
        metavar="F",
        help="one test name per line; # starts a comment",
    )
    parser.add_argument("--all", action="store_true", help="ignore the list and try every test")
    parser.add_argument("--world-size", type=int, default=3, help="the subgroup tests need at least 3")
    parser.add_argument("--timeout", type=float, default=120, help="seconds allowed per test")
    parser.add_argument("-v", "--verbose", action="store_true", help="also print the tests that pass")
    args = parser.parse_args()

    if not args.all:
        lines = args.list_file.read_text().splitlines()
        names = [name for line in lines if (name := line.partition("#")[0].strip())]
        if not names:
            parser.error(f"{args.list_file} lists no tests")
    suite, case_class = load_suite(args.backend, args.world_size)
    if args.all:
        names = unittest.defaultTestLoader.getTestCaseNames(case_class)

    counts = {"passed": 0, "failed": 0, "skipped": 0}
    for name in names:
        start_time = time.monotonic()
        with tempfile.TemporaryDirectory() as temp_directory:
            result, detail = run_test(suite, case_class, args, name, Path(temp_directory))
        counts[result] += 1
        if result != "passed" or args.verbose:
            print(
                f"{result.upper()} {name} ({time.monotonic() - start_time:.1f} s) {detail}".rstrip(),
                flush=True,
            )
    print(", ".join(f"{count} {result}" for result, count in counts.items()))
    return 1 if counts["failed"] or counts["skipped"] else 0


if __name__ == "__main__":
    sys.exit(main())
